// How a lane's 128 codes lie in its words, the upper row first, and how they become floats.
//
// A pattern n below 2^24, read as a float, is exactly n * 2^-149. So masking a code in place makes it a float
// with no shift and no conversion. Flushing denormals to zero would silently ruin this.
//
// Each coding has a Pack from the file, and a Read of the four codes from a column on. Read's `row` and
// `col` must be known at compile time.
#pragma once

#include "kernels/cuda/formats/lane.cuh"

namespace tandem::cuda {

template <int kWords>
struct alignas(16) TableWords {
  uint32_t words[kWords];
};

template <typename Entry>
TANDEM_DEVICE uint32_t LookUp(const uint32_t* table, uint32_t byte_offset) {
  return *reinterpret_cast<const Entry*>(reinterpret_cast<const uint8_t*>(table) + byte_offset);
}

TANDEM_DEVICE float Masked(uint32_t word, int bits, int index) {
  return __uint_as_float(word & ((1U << bits) - 1) << index * bits);
}

struct CodeBits {
  uint32_t word;
  int first;  // The code's lowest bit.

  TANDEM_DEVICE CodeBits MovedTo(int bit) const {
    return {first > bit ? word >> (first - bit) : word << (bit - first), bit};
  }
};

// Evenly spaced levels: one AND per weight, and at most one shift per window.
template <DType kType>
struct LinearCodes {
  static constexpr int kStepBits = LayoutOf(kType).bits;
  static constexpr int kZero = LayoutOf(kType).zero;
  // Codes are taken this many at a time: the largest power of two that fits in 24 bits.
  static constexpr int kWindow = kStepBits <= 3 ? 8 : (kStepBits <= 6 ? 4 : 2);
  static constexpr int kWords = 4 * kStepBits;
  static constexpr int kTableWords = 0;
  static constexpr int kWindowBits = kWindow * kStepBits;

  // Windows follow each other, except those of 24 bits: three start a word each, and the fourth is made of
  // those words' top bytes.
  template <typename Lane>
  static TANDEM_DEVICE void Pack(const Lane& file, uint32_t (&words)[kWords]) {
#pragma unroll 1
    for (int index = 0; index < 2 * kLaneCols / kWindow; ++index) {
      uint32_t window = 0;
      for (int i = 0; i < kWindow; ++i)
        window |= file.Code(index * kWindow / kLaneCols, index * kWindow % kLaneCols + i) << i * kStepBits;
      if (kWindowBits != 24) {
        WriteBits(window, index * kWindowBits, words);
      } else if (index % 4 < 3) {
        words[index / 4 * 3 + index % 4] = window;
      } else {
        for (int i = 0; i < 3; ++i) words[index / 4 * 3 + i] |= window >> 8 * i << 24;
      }
    }
  }

  static TANDEM_DEVICE uint32_t Window(const uint32_t (&words)[kWords], int index) {
    if (kWindowBits != 24) return ReadBits(words, index * kWindowBits, kWindowBits);
    const int first = index / 4 * 3;
    if (index % 4 < 3) return words[first + index % 4];
    return __byte_perm(__byte_perm(words[first], words[first + 1], 0x0073), words[first + 2], 0x0710);
  }

  static TANDEM_DEVICE CodeBits Find(const uint32_t (&words)[kWords], int index) {
    if (kWindowBits == 24) return {Window(words, index / kWindow), index % kWindow * kStepBits};
    const int bit = index * kStepBits;
    if (bit % 32 + kStepBits <= 32) return {words[bit / 32], bit % 32};
    return {ReadBits(words, bit, kStepBits), 0};
  }

  template <typename Loaded>
  static TANDEM_DEVICE float4 Read(const uint32_t (&words)[kWords], const Loaded& /*side*/,
                                   const uint32_t* /*table*/, int row, int col) {
    const auto one = [&](int at) {
      return Masked(Window(words, (row * kLaneCols + at) / kWindow), kStepBits, at % kWindow);
    };
    return {one(col), one(col + 1), one(col + 2), one(col + 3)};
  }
};

// Sixteen uneven levels, looked up weight by weight in a table of bytes that spans four banks and so has no
// conflicts. A word's low nibbles are four codes, and its high nibbles the next four.
template <DType kType>
struct BookCodes {
  static constexpr int kStepBits = 0;
  static constexpr int kZero = LayoutOf(kType).zero;
  static constexpr int kWindow = 1;
  static constexpr int kWords = 16;
  static constexpr int kTableWords = 4;

  static constexpr TableWords<kTableWords> MakeTable() {
    constexpr Book kBook = BookOf<kType>();
    TableWords<kTableWords> table = {};
    for (int i = 0; i < 16; ++i) table.words[i / 4] |= static_cast<uint32_t>(kBook[i] + kZero) << i % 4 * 8;
    return table;
  }

  template <typename Lane>
  static TANDEM_DEVICE void Pack(const Lane& file, uint32_t (&words)[kWords]) {
#pragma unroll 1
    for (int i = 0; i < 2 * kLaneCols; ++i)
      words[i / 8] |= file.Code(i / kLaneCols, i % kLaneCols) << (i % 4 * 8 + i / 4 % 2 * 4);
  }

  template <typename Loaded>
  static TANDEM_DEVICE float4 Read(const uint32_t (&words)[kWords], const Loaded& /*side*/,
                                   const uint32_t* table, int row, int col) {
    const uint32_t codes = words[(row * kLaneCols + col) / 8] >> col % 8 & 0x0F0F0F0FU;
    const auto one = [&](int i) {
      return __uint_as_float(LookUp<uint8_t>(table, __byte_perm(codes, 0, 0x4440 + i)));
    };
    return {one(0), one(1), one(2), one(3)};
  }
};

}  // namespace tandem::cuda

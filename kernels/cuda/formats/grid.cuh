// IQ3_XXS and IQ3_S. One look-up gives a window of four 6-bit codes, each 32 plus a magnitude. The signs are
// then applied to the whole window at once, which leaves one AND per weight as for the linear types.
#pragma once

#include "kernels/cuda/formats/codes.cuh"
#include "kernels/cuda/formats/sides.cuh"

namespace tandem::cuda {

constexpr int kGridStepBits = 6;
constexpr uint32_t kGridLowBits = 0x041041;  // The lowest bit of each code of a window.

// A row of a lane has two words of signs, one for the first window of each eight columns and one for the
// second. Rotated right by this, a word has a window's signs at kGridLowBits; the eight rotations tile it.
TANDEM_DEVICE int SignRotation(int col) { return col / 16 * 8 + col / 8 % 2; }

template <typename Lane>
TANDEM_DEVICE uint2 PackSigns(const Lane& file, int row) {
  uint2 words = {};
#pragma unroll 1
  for (int col = 0; col < kLaneCols; col += 8) {
    const uint32_t signs = file.Signs(row, col);
    for (int i = 0; i < 4; ++i) {
      const int bit = (SignRotation(col) + i * kGridStepBits) % 32;
      words.x |= (signs >> i & 1) << bit;
      words.y |= (signs >> (4 + i) & 1) << bit;
    }
  }
  return words;
}

// Signs, an odd 5-bit scale for each 32 weights, and a half for each row.
template <DType kType>
struct Iq3SSide : SideOf<kType> {
  uint4 signs[kWarp];
  uint16_t inner[kWarp];
  uint32_t units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    const uint2 upper = PackSigns(file, 0);
    const uint2 lower = PackSigns(file, 1);
    signs[file.lane] = {upper.x, upper.y, lower.x, lower.y};
    uint32_t nibbles = 0;
    for (int i = 0; i < 4; ++i) nibbles |= file.Scale(i % 2, i / 2) / 2 << 4 * i;
    inner[file.lane] = static_cast<uint16_t>(nibbles);
    if (file.lane % 4 == 0) units[file.lane / 4] = file.Units();
  }
  struct Loaded {
    uint4 signs;
    uint32_t inner, units;

    TANDEM_DEVICE uint2 Signs(int row) const {
      return row == 0 ? uint2{signs.x, signs.y} : uint2{signs.z, signs.w};
    }
  };
  TANDEM_DEVICE Loaded Load(int lane) const {
    return {__ldcs(&signs[lane]), __ldcs(&inner[lane]), __ldcs(&units[lane / 4])};
  }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    const uint32_t bytes = ShiftAndAdd<1>((loaded.inner | loaded.inner << 12) & 0x0F0F0F0FU, 0x01010101U);
    Scales scales = OuterScales(loaded.units);
#pragma unroll
    for (int i = 0; i < 4; ++i) scales.inner[i / 2][i % 2] = UnsignedByte(bytes, i);
    return scales;
  }
};

// The same, but eight signs have even parity, so one of them gives up its place to a bit of a scale.
template <DType kType>
struct Iq3XxsSide : SideOf<kType> {
  static constexpr float kUnit = Block<kType>::kUnitFactor;
  static constexpr uint32_t kScaleBits = 0x03030303;  // Of a row's second word.
  uint4 signs[kWarp];
  uint32_t units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    const auto with_scales = [&](int row) {
      uint2 words = PackSigns(file, row);
      words.y &= ~kScaleBits;
      for (int i = 0; i < 4; ++i) words.y |= (file.Scale(row, i / 2) / 2 >> i % 2 * 2 & 3) << 8 * i;
      return words;
    };
    const uint2 upper = with_scales(0);
    const uint2 lower = with_scales(1);
    signs[file.lane] = {upper.x, upper.y, lower.x, lower.y};
    if (file.lane % 4 == 0) units[file.lane / 4] = file.Units();
  }
  struct Loaded {
    uint4 signs;
    uint32_t units;

    // Flips the borrowed places where parity is odd, for all of a row at once.
    TANDEM_DEVICE uint2 Signs(int row) const {
      const uint2 words = row == 0 ? uint2{signs.x, signs.y} : uint2{signs.z, signs.w};
      uint32_t parity = words.x ^ words.y;
      parity ^= RotateRight(parity, kGridStepBits);
      parity ^= RotateRight(parity, 2 * kGridStepBits);
      return {words.x, words.y ^ (parity & kScaleBits)};
    }
  };
  TANDEM_DEVICE Loaded Load(int lane) const { return {__ldcs(&signs[lane]), __ldcs(&units[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    Scales scales = OuterScales(loaded.units);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Joins the pairs of bits in bytes 1 and 3, as twice the stored number plus one.
      const uint32_t bytes =
          ((row == 0 ? loaded.signs.y : loaded.signs.w) & kScaleBits) * 0x208U + 0x01000100U;
      scales.inner[row][0] = UnsignedByte(bytes, 1);
      scales.inner[row][1] = UnsignedByte(bytes, 3);
    }
    return scales;
  }
};

// From Maxwell on, the XOR and the AND are one instruction. Left alone, the compiler shares the XOR instead.
template <int kIndex>
TANDEM_DEVICE float FlippedCode(uint32_t window, uint32_t flips) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 500
  uint32_t code;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 ^ 0xCC) & 0xAA;"
      : "=r"(code)
      : "r"(window), "r"(flips), "n"(63 << kIndex * kGridStepBits));
  return __uint_as_float(code);
#else
  return Masked(window ^ flips, kGridStepBits, kIndex);
#endif
}

// The words are a ring of the points' indices. It starts at bit 2, so that masking one gives its byte offset.
template <DType kType>
struct GridCodes {
  static constexpr int kStepBits = kGridStepBits;
  static constexpr int kZero = 32;
  static constexpr int kWindow = 4;
  static constexpr int kIndexBits = kType == DType::kIQ3_S ? 9 : 8;
  static constexpr int kWords = kIndexBits;
  static constexpr int kTableWords = 1 << kIndexBits;

  static constexpr TableWords<kTableWords> MakeTable() {
    constexpr Book kBook = BookOf<kType>();
    constexpr auto kPoints = ListPoints<kType>();
    TableWords<kTableWords> table = {};
    for (int index = 0; index < kTableWords; ++index) {
      for (int i = 0; i < 4; ++i)
        table.words[index] |= static_cast<uint32_t>(kZero + kBook[DigitOf(kPoints[index], i)])
                              << i * kStepBits;
    }
    return table;
  }

  template <typename Lane>
  static TANDEM_DEVICE void Pack(const Lane& file, uint32_t (&words)[kWords]) {
#pragma unroll 1
    for (int i = 0; i < 2 * kLaneCols; i += 4)
      WriteBits(file.Code(i / kLaneCols, i % kLaneCols), 2 + i / 4 * kIndexBits, words);
  }

  template <typename Loaded>
  static TANDEM_DEVICE float4 Read(const uint32_t (&words)[kWords], const Loaded& side, const uint32_t* table,
                                   int row, int col) {
    const uint32_t index = ReadBits(words, (row * kLaneCols + col) / 4 * kIndexBits, 2 + kIndexBits);
    const uint32_t positive = LookUp<uint32_t>(table, index & (kTableWords - 1) << 2);
    const uint2 signs = side.Signs(row);
    const uint32_t negative = RotateRight(col % 8 == 0 ? signs.x : signs.y, SignRotation(col)) & kGridLowBits;
    // 32 - m is the complement of 32 + m - 1. IQ3_S's magnitudes are odd, so there the low bit just stays.
    const uint32_t window = kType == DType::kIQ3_S ? positive : positive - negative;
    const uint32_t flips = negative * (kType == DType::kIQ3_S ? 62 : 63);
    return {FlippedCode<0>(window, flips), FlippedCode<1>(window, flips), FlippedCode<2>(window, flips),
            FlippedCode<3>(window, flips)};
  }
};

}  // namespace tandem::cuda

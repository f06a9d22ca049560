// Where each quantised type keeps what in a block of a file. Encoders, decoders and both backends' loaders
// all work from this. nvcc compiles it too; what is constexpr may run on the device.
//
// Every type reduces to
//     weight = unit * scale * level(code) - min_unit * min
// with the units per block, and the scale and minimum per group of columns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <type_traits>

#include "kernels/base/dtype.h"
#include "kernels/base/half.h"
#include "kernels/quant/books.h"

namespace tandem {

enum class Coding : uint8_t {
  kLinear,  // level = code - zero
  kBook,    // level = BookOf()[code]
  kGrid,    // The same, but a code is a digit of a grid's point, plus 8 if its sign bit is set.
};

struct BlockLayout {
  Coding coding = Coding::kLinear;
  int bits = 0;  // Of a code.
  int zero = 0;  // A power of two, or 0, that makes no level negative when it is added.
  int group_cols = 0;
  int unit_at = 0;  // The byte where the half is. MXFP4 has an exponent instead.
  bool has_min = false;

  constexpr int min_unit_at() const { return unit_at + 2; }
};

constexpr BlockLayout LayoutOf(DType type) {
  switch (type) {
    case DType::kQ4_0:
      return {Coding::kLinear, 4, 8, 32, 0};
    case DType::kQ4_1:
      return {Coding::kLinear, 4, 0, 32, 0, true};
    case DType::kQ5_0:
      return {Coding::kLinear, 5, 16, 32, 0};
    case DType::kQ5_1:
      return {Coding::kLinear, 5, 0, 32, 0, true};
    case DType::kQ8_0:
      return {Coding::kLinear, 8, 128, 32, 0};
    case DType::kQ2_K:
      return {Coding::kLinear, 2, 0, 16, 80, true};
    case DType::kQ3_K:
      return {Coding::kLinear, 3, 4, 16, 108};
    case DType::kQ4_K:
      return {Coding::kLinear, 4, 0, 32, 0, true};
    case DType::kQ5_K:
      return {Coding::kLinear, 5, 0, 32, 0, true};
    case DType::kQ6_K:
      return {Coding::kLinear, 6, 32, 16, 208};
    case DType::kIQ3_XXS:
      return {Coding::kGrid, 4, 32, 32, 0};
    case DType::kIQ3_S:
      return {Coding::kGrid, 4, 16, 32, 0};
    case DType::kIQ4_NL:
    case DType::kIQ4_XS:
      return {Coding::kBook, 4, 128, 32, 0};
    case DType::kMXFP4:
      return {Coding::kBook, 4, 16, 32, 0};
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      break;
  }
  return {};
}

// Returns visit(std::integral_constant<DType, type>).
template <size_t kIndex = 0, typename Visit>
auto WithType(DType type, Visit visit) {
  if constexpr (kIndex + 1 < std::size(kDTypes)) {
    if (type != kDTypes[kIndex].type) return WithType<kIndex + 1>(type, visit);
  }
  return visit(std::integral_constant<DType, kDTypes[kIndex].type>());
}

// Some bits of one byte of a block.
struct BitField {
  int byte = 0;
  int shift = 0;
  int width = 0;

  constexpr uint32_t mask() const { return (1U << width) - 1; }
  constexpr uint32_t Read(const uint8_t* block) const { return block[byte] >> shift & mask(); }

  // This field of eight bytes in a row, one to a byte.
  uint64_t ReadEight(const uint8_t* block) const {
    uint64_t bytes = 0;
    std::memcpy(&bytes, block + byte, sizeof(bytes));
    return bytes >> shift & 0x0101010101010101U * mask();
  }
};

// A number, whose high bits may lie apart from the others.
struct BitPlace {
  BitField low;
  BitField high = {};

  constexpr uint32_t Read(const uint8_t* block) const {
    return low.Read(block) | high.Read(block) << low.width;
  }

  // The place must hold zeros.
  constexpr void Write(uint32_t value, uint8_t* block) const {
    block[low.byte] |= (value & low.mask()) << low.shift;
    block[high.byte] |= (value >> low.width & high.mask()) << high.shift;
  }
};

// One block of a file. It needs no alignment.
template <DType kType>
struct Block {
  static constexpr BlockLayout kLayout = LayoutOf(kType);
  static constexpr int kWeights = InfoOf(kType).block_weights;
  static constexpr int kBytes = InfoOf(kType).block_bytes;
  static constexpr int kGroupCols = kLayout.group_cols;
  static constexpr int kGroups = kWeights / kGroupCols;
  static constexpr bool kIsGrid = kLayout.coding == Coding::kGrid;
  static constexpr uint32_t kCodeFlip = kType == DType::kQ8_0 ? 128 : 0;  // Its file has two's complement.

  const uint8_t* bytes;

  // Of weight i. A grid type has the index of its point there.
  static constexpr BitPlace CodePlace(int i) {
    const auto nibble = [i](int at) { return BitField{at + i / 32 * 16 + i % 16, i / 16 % 2 * 4, 4}; };
    const auto k_nibble = [i](int at) { return BitField{at + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4}; };
    const auto k_pair = [i](int at) { return BitField{at + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2}; };
    if (kType == DType::kQ4_0 || kType == DType::kIQ4_NL) return {nibble(2)};
    if (kType == DType::kQ4_1) return {nibble(4)};
    if (kType == DType::kQ5_0) return {nibble(6), {2 + i / 8, i % 8, 1}};
    if (kType == DType::kQ5_1) return {nibble(8), {4 + i / 8, i % 8, 1}};
    if (kType == DType::kQ8_0) return {{2 + i, 0, 8}};
    if (kType == DType::kMXFP4) return {nibble(1)};
    if (kType == DType::kIQ4_XS) return {nibble(8)};
    if (kType == DType::kQ2_K) return {k_pair(16)};
    if (kType == DType::kQ3_K) return {k_pair(32), {i % 32, i / 32, 1}};
    if (kType == DType::kQ4_K) return {k_nibble(16)};
    if (kType == DType::kQ5_K) return {k_nibble(48), {16 + i % 32, i / 32, 1}};
    if (kType == DType::kQ6_K) return {{i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4}, k_pair(128)};
    if (kType == DType::kIQ3_XXS) return {{2 + i / 4, 0, 8}};
    return {{2 + i / 4, 0, 8}, {66 + i / 32, i / 4 % 8, 1}};
  }

  // Of the eight weights from i on, in a grid type. IQ3_XXS leaves out the last: it makes their parity even.
  static constexpr BitPlace SignsPlace(int i) {
    if (kType == DType::kIQ3_S) return {{74 + i / 8, 0, 8}};
    const int bit = 8 * 66 + i / 32 * 32 + i / 8 % 4 * 7;
    const int width = bit % 8 == 0 ? 7 : 8 - bit % 8;
    return {{bit / 8, bit % 8, width}, {bit / 8 + 1, 0, 7 - width}};
  }

  // Of group g, in a block of several groups.
  static constexpr BitPlace ScalePlace(int g) {
    if (kType == DType::kQ2_K) return {{g, 0, 4}};
    if (kType == DType::kQ3_K) return {{96 + g % 8, g / 8 * 4, 4}, {104 + g % 4, g / 4 * 2, 2}};
    if (kType == DType::kQ6_K) return {{192 + g, 0, 8}};
    if (kType == DType::kIQ4_XS) return {{4 + g / 2, g % 2 * 4, 4}, {2 + g / 4, g % 4 * 2, 2}};
    if (kType == DType::kIQ3_XXS) return {{69 + 4 * g, 4, 4}};
    if (kType == DType::kIQ3_S) return {{106 + g / 2, g % 2 * 4, 4}};
    return g < 4 ? BitPlace{{4 + g, 0, 6}} : BitPlace{{8 + g, 0, 4}, {g, 6, 2}};
  }

  static constexpr BitPlace MinPlace(int g) {
    if (kType == DType::kQ2_K) return {{g, 4, 4}};
    return g < 4 ? BitPlace{{8 + g, 0, 6}} : BitPlace{{8 + g, 4, 4}, {4 + g, 6, 2}};
  }

  constexpr uint32_t Half(int at) const { return bytes[at] | bytes[at + 1] << 8; }
  constexpr uint32_t Code(int i) const { return CodePlace(i).Read(bytes) ^ kCodeFlip; }

  constexpr uint32_t Signs(int i) const {
    const uint32_t signs = SignsPlace(i).Read(bytes);
    if (kType == DType::kIQ3_S) return signs;
    constexpr uint32_t kNibbleParities = 0x6996;
    return signs | (kNibbleParities >> ((signs ^ signs >> 4) & 15) & 1) << 7;
  }

  constexpr int Scale(int g) const {
    if (kGroups == 1) return 1;
    const auto stored = static_cast<int>(ScalePlace(g).Read(bytes));
    if (kType == DType::kQ3_K || kType == DType::kIQ4_XS) return stored - 32;
    if (kType == DType::kQ6_K) return (stored ^ 128) - 128;
    return kIsGrid ? 2 * stored + 1 : stored;
  }

  constexpr int Min(int g) const { return kGroups == 1 ? -1 : static_cast<int>(MinPlace(g).Read(bytes)); }

  // What the stored half is multiplied by, since the book's levels are halved.
  static constexpr float kUnitFactor = kType == DType::kIQ3_XXS ? 0.5F : 1.0F;

  // MXFP4's unit, 2^(exponent - 128), as the bits of a float.
  static constexpr uint32_t PowerBits(uint32_t exponent) {
    return exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23;
  }

  float Unit() const {
    if (kType == DType::kMXFP4) return BitCast<float>(PowerBits(bytes[0]));
    return HalfToFloat(Half(kLayout.unit_at)) * kUnitFactor;
  }

  float MinUnit() const { return HalfToFloat(Half(kLayout.min_unit_at())); }

  // The codes of the eight weights from i on, one to a byte.
  __attribute__((always_inline)) uint64_t EightCodes(int i) const {
    const auto one_to_a_byte = [](uint64_t bits) {
      return ((bits * 0x0101010101010101U & 0x8040201008040201U) + 0x7F7F7F7F7F7F7F7FU) >> 7 &
             0x0101010101010101U;
    };
    if constexpr (kIsGrid) {
      uint64_t digits = kGridPoints<kType>[Code(i)] | uint64_t{kGridPoints<kType>[Code(i + 4)]} << 32;
      digits = (digits | digits << 10) & 0x003F003F003F003FU;
      return ((digits | digits << 5) & 0x0707070707070707U) | one_to_a_byte(Signs(i)) << 3;
    } else {
      const BitPlace place = CodePlace(i);
      const uint64_t high = kGroups == 1 && kLayout.bits == 5 ? one_to_a_byte(bytes[place.high.byte])
                                                              : place.high.ReadEight(bytes);
      return (place.low.ReadEight(bytes) | high << place.low.width) ^ 0x0101010101010101U * kCodeFlip;
    }
  }
};

}  // namespace tandem

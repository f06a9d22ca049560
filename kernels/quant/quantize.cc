// Block encoders; dequantize.cc states the layouts. The K types take two passes: fit each group's grid
// freely, then choose among the neighbouring grids that the block's stored multipliers can express.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "kernels/base/half.h"
#include "kernels/quant/group.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

using Levels = std::array<uint8_t, 256>;

void Store16(uint16_t bits, uint8_t* bytes) {
  bytes[0] = bits & 0xFF;
  bytes[1] = bits >> 8;
}

// Stores a multiplier as a finite half, and returns what a reader will see.
float StoreScale(float scale, uint8_t* bytes) {
  constexpr float kLargestHalf = 65504;
  const uint16_t half = FloatToHalf(std::clamp(scale, -kLargestHalf, kLargestHalf));
  Store16(half, bytes);
  return HalfToFloat(half);
}

// As StoreScale, but away from zero: small multipliers are coarse, and the largest group must stay in reach.
float StoreUnit(float unit, uint8_t* bytes) {
  constexpr float kHalfOfSmallestHalf = 0x1p-25F;
  return StoreScale(unit == 0 ? 0 : unit + std::copysign(kHalfOfSmallestHalf, unit), bytes);
}

// The lower of the two codes in [low, high] that enclose value / unit.
int CodeBelow(float value, float unit, int low, int high) {
  const float code = unit == 0 ? 0 : std::floor(value / unit);
  return code > static_cast<float>(low) ? static_cast<int>(std::min(code, static_cast<float>(high - 1)))
                                        : low;
}

void EncodeF16(const float* values, uint8_t* block) { Store16(FloatToHalf(*values), block); }
void EncodeBf16(const float* values, uint8_t* block) { Store16(FloatToBf16(*values), block); }

void EncodeQ4_0(const float* values, uint8_t* block) {
  const Group<32, -8, 7> group(values);
  std::array<uint8_t, 32> levels;
  group.Round({StoreScale(group.FitStep(), block), 0}, levels.data());
  for (int i = 0; i < 16; ++i) block[2 + i] = levels[i] | levels[16 + i] << 4;
}

// Level -128 stays unused, because other runtimes' integer kernels negate weights.
void EncodeQ8_0(const float* values, uint8_t* block) {
  const Group<32, -127, 127> group(values);
  group.Round({StoreUnit(std::fabs(group.Extreme()) / 127, block), 0}, block + 2);
  for (int i = 0; i < 32; ++i) block[2 + i] -= 127;
}

// Sixteen groups of 16 with levels from -kLevels and scale codes from -kCodes. Returns the scale codes.
template <int kLevels, int kCodes>
std::array<int, 16> FitSymmetricK(const float* values, uint8_t* stored_unit, Levels& levels) {
  using Sixteen = Group<16, -kLevels, kLevels - 1>;
  std::array<float, 16> steps;
  for (size_t g = 0; g < 16; ++g) steps[g] = Sixteen(values + 16 * g).FitStep();
  const float unit = StoreUnit(Sixteen(steps.data()).Extreme() / -kCodes, stored_unit);

  std::array<int, 16> codes;
  for (size_t g = 0; g < 16; ++g) {
    const Sixteen group(values + 16 * g);
    const auto grid = [&](int code) { return Grid{unit * static_cast<float>(code), 0}; };
    const int below = CodeBelow(steps[g], unit, -kCodes, kCodes - 1);
    codes[g] = group.Error(grid(below + 1)) < group.Error(grid(below)) ? below + 1 : below;
    group.Round(grid(codes[g]), &levels[16 * g]);
  }
  return codes;
}

void EncodeQ3_K(const float* values, uint8_t* block) {
  std::memset(block, 0, 108);
  Levels levels;
  const std::array<int, 16> codes = FitSymmetricK<4, 32>(values, block + 108, levels);
  for (int g = 0; g < 16; ++g) {
    block[96 + g % 8] |= ((codes[g] + 32) & 15) << (g / 8 * 4);
    block[104 + g % 4] |= ((codes[g] + 32) >> 4) << (g / 4 * 2);
  }
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) {
      block[i] |= (levels[32 * run + i] >> 2) << run;
      block[32 + run / 4 * 32 + i] |= (levels[32 * run + i] & 3) << (run % 4 * 2);
    }
  }
}

void EncodeQ6_K(const float* values, uint8_t* block) {
  std::memset(block, 0, 192);
  Levels levels;
  const std::array<int, 16> codes = FitSymmetricK<32, 128>(values, block + 208, levels);
  for (int g = 0; g < 16; ++g) block[192 + g] = static_cast<uint8_t>(codes[g]);
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) {
      block[run / 4 * 64 + run % 2 * 32 + i] |= (levels[32 * run + i] & 15) << (run / 2 % 2 * 4);
      block[128 + run / 4 * 32 + i] |= (levels[32 * run + i] >> 4) << (run % 4 * 2);
    }
  }
}

void PackAffineCodes(int g, int step_code, int offset_code, uint8_t* block) {
  if (g < 4) {
    block[4 + g] |= step_code;
    block[8 + g] |= offset_code;
  } else {
    block[8 + g] = (step_code & 15) | (offset_code & 15) << 4;
    block[g] |= (step_code >> 4) << 6;
    block[4 + g] |= (offset_code >> 4) << 6;
  }
}

template <bool kFifthBit>
void EncodeAffineK(const float* values, uint8_t* block) {
  using ThirtyTwo = Group<32, 0, kFifthBit ? 31 : 15>;
  constexpr int kNibbles = kFifthBit ? 48 : 16;
  std::memset(block, 0, kNibbles + 128);
  std::array<Grid, 8> fits;
  Grid largest;
  for (size_t g = 0; g < 8; ++g) {
    fits[g] = ThirtyTwo(values + 32 * g).FitGrid();
    largest = {std::max(largest.step, fits[g].step), std::max(largest.offset, fits[g].offset)};
  }
  const Grid unit = {StoreUnit(largest.step / 63, block), StoreUnit(largest.offset / 63, block + 2)};
  const auto grid = [&](int step_code, int offset_code) {
    return Grid{unit.step * static_cast<float>(step_code), unit.offset * static_cast<float>(offset_code)};
  };

  for (int g = 0; g < 8; ++g, values += 32) {
    const ThirtyTwo group(values);
    const int step_below = CodeBelow(fits[g].step, unit.step, 0, 63);
    const int offset_below = CodeBelow(fits[g].offset, unit.offset, 0, 63);
    std::array<float, 4> errors;
    for (int i = 0; i < 4; ++i) errors[i] = group.Error(grid(step_below + i / 2, offset_below + i % 2));
    const auto best = static_cast<int>(std::min_element(errors.begin(), errors.end()) - errors.begin());
    PackAffineCodes(g, step_below + best / 2, offset_below + best % 2, block);

    std::array<uint8_t, 32> levels;
    group.Round(grid(step_below + best / 2, offset_below + best % 2), levels.data());
    for (int i = 0; i < 32; ++i) {
      block[kNibbles + g / 2 * 32 + i] |= (levels[i] & 15) << (g % 2 * 4);
      if constexpr (kFifthBit) block[16 + i] |= (levels[i] >> 4) << g;
    }
  }
}

template <DType kType, void (*kEncode)(const float*, uint8_t*)>
void EncodeBlocks(const float* values, int64_t count, uint8_t* row) {
  constexpr DTypeInfo kInfo = InfoOf(kType);
  for (int64_t i = 0; i < count; i += kInfo.block_weights, row += kInfo.block_bytes) kEncode(values + i, row);
}

}  // namespace

void QuantizeRow(DType type, const float* values, int64_t count, uint8_t* row) {
  switch (type) {
    case DType::kF32:
      std::memcpy(row, values, RowBytes(type, count));
      return;
    case DType::kF16:
      return EncodeBlocks<DType::kF16, EncodeF16>(values, count, row);
    case DType::kBF16:
      return EncodeBlocks<DType::kBF16, EncodeBf16>(values, count, row);
    case DType::kQ4_0:
      return EncodeBlocks<DType::kQ4_0, EncodeQ4_0>(values, count, row);
    case DType::kQ8_0:
      return EncodeBlocks<DType::kQ8_0, EncodeQ8_0>(values, count, row);
    case DType::kQ3_K:
      return EncodeBlocks<DType::kQ3_K, EncodeQ3_K>(values, count, row);
    case DType::kQ4_K:
      return EncodeBlocks<DType::kQ4_K, EncodeAffineK<false>>(values, count, row);
    case DType::kQ5_K:
      return EncodeBlocks<DType::kQ5_K, EncodeAffineK<true>>(values, count, row);
    case DType::kQ6_K:
      return EncodeBlocks<DType::kQ6_K, EncodeQ6_K>(values, count, row);
    default:
      std::abort();
  }
}

}  // namespace tandem

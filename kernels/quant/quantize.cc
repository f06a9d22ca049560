// Block encoders; blocks.h states the layouts. The K types take two passes: fit each group's grid
// freely, then choose among the neighbouring grids that the block's stored multipliers can express.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/base/half.h"
#include "kernels/quant/blocks.h"
#include "kernels/quant/book_group.h"
#include "kernels/quant/group.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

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

// Writes the codes of weights `first` to `first + count` into a zeroed block.
template <DType kType>
void StoreCodes(const uint8_t* codes, int first, int count, uint8_t* block) {
  using File = Block<kType>;
  for (int i = 0; i < count; i += 8) {
    if constexpr (File::kIsGrid) {
      uint32_t signs = 0;
      for (int j = 0; j < 8; ++j) signs |= (codes[i + j] >> 3) << j;
      File::SignsPlace(first + i).Write(signs, block);
      for (const int j : {i, i + 4}) File::CodePlace(first + j).Write(PointIndex<kType>(codes + j), block);
    } else {
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) File::CodePlace(first + i + j).Write(codes[i + j] ^ File::kCodeFlip, block);
    }
  }
}

// Rounds group `g` of a block to `grid`.
template <DType kType, typename Weights>
void StoreGroup(const Weights& group, Grid grid, int g, uint8_t* block) {
  constexpr int kCols = LayoutOf(kType).group_cols;
  std::array<uint8_t, kCols> codes;
  group.Round(grid, codes.data());
  StoreCodes<kType>(codes.data(), g * kCols, kCols, block);
}

template <DType kType, int kZero = LayoutOf(kType).zero>
using GroupOf =
    std::conditional_t<LayoutOf(kType).coding == Coding::kLinear,
                       Group<LayoutOf(kType).group_cols, -kZero, (1 << LayoutOf(kType).bits) - 1 - kZero>,
                       BookGroup<kType>>;

// Level -128 stays unused, because other runtimes' integer kernels negate weights.
void EncodeQ8_0(const float* values, uint8_t* block) {
  const Group<32, -127, 127> group(values);
  group.Round({StoreUnit(std::fabs(group.Extreme()) / 127, block), 0}, block + 2);
  for (int i = 0; i < 32; ++i) block[2 + i] -= 127;
}

// Of the two powers of two around the step that just holds the largest weight, the better.
void EncodeMxfp4(const float* values, uint8_t* block) {
  constexpr DType kType = DType::kMXFP4;
  const BookGroup<kType> group(values);
  const auto grid = [](uint32_t exponent) {
    return Grid{BitCast<float>(Block<kType>::PowerBits(exponent)), 0};
  };
  const uint32_t below = std::min(BitCast<uint32_t>(std::fabs(group.Extreme()) / 12) >> 23, 252U) + 1;
  block[0] = group.Error(grid(below + 1)) < group.Error(grid(below)) ? below + 1 : below;
  StoreGroup<kType>(group, grid(block[0]), 0, block);
}

// A block that is one group.
template <DType kType>
void EncodeGroup(const float* values, uint8_t* block) {
  const GroupOf<kType> group(values);
  if constexpr (LayoutOf(kType).has_min) {
    const Grid fit = group.FitGrid();
    StoreGroup<kType>(group, {StoreScale(fit.step, block), -StoreScale(-fit.offset, block + 2)}, 0, block);
  } else {
    StoreGroup<kType>(group, {StoreScale(group.FitStep(), block), 0}, 0, block);
  }
}

// Groups with a signed scale each.
template <DType kType>
void EncodeSigned(const float* values, uint8_t* block) {
  using File = Block<kType>;
  constexpr int kScales = kType == DType::kQ6_K ? 128 : 32;  // On each side of zero.
  std::array<float, File::kGroups> steps;
  for (size_t g = 0; g < steps.size(); ++g)
    steps[g] = GroupOf<kType>(values + g * File::kGroupCols).FitStep();
  const float unit =
      StoreUnit(Group<File::kGroups, 0, 0>(steps.data()).Extreme() / -kScales, block + File::kLayout.unit_at);
  const auto grid = [&](int scale) { return Grid{unit * static_cast<float>(scale), 0}; };

  for (int g = 0; g < File::kGroups; ++g, values += File::kGroupCols) {
    const GroupOf<kType> group(values);
    const int below = CodeBelow(steps[g], unit, -kScales, kScales - 1);
    const int scale = group.Error(grid(below + 1)) < group.Error(grid(below)) ? below + 1 : below;
    File::ScalePlace(g).Write(kType == DType::kQ6_K ? scale : scale + kScales, block);
    StoreGroup<kType>(group, grid(scale), g, block);
  }
}

// The grid types' groups, whose scales are the odd numbers up to 31.
template <DType kType>
void EncodeOdd(const float* values, uint8_t* block) {
  using File = Block<kType>;
  std::array<float, File::kGroups> steps;
  for (size_t g = 0; g < steps.size(); ++g)
    steps[g] = GroupOf<kType>(values + g * File::kGroupCols).FitStep();
  const float largest = *std::max_element(steps.begin(), steps.end());
  const float unit = StoreUnit(largest / 31 / File::kUnitFactor, block) * File::kUnitFactor;
  const auto grid = [&](int code) { return Grid{unit * static_cast<float>(2 * code + 1), 0}; };

  for (int g = 0; g < File::kGroups; ++g, values += File::kGroupCols) {
    const GroupOf<kType> group(values);
    const int below = CodeBelow(steps[g] - unit, 2 * unit, 0, 15);
    const int code = group.Error(grid(below + 1)) < group.Error(grid(below)) ? below + 1 : below;
    File::ScalePlace(g).Write(code, block);
    StoreGroup<kType>(group, grid(code), g, block);
  }
}

// Groups with a scale and a minimum each.
template <DType kType>
void EncodeAffine(const float* values, uint8_t* block) {
  using File = Block<kType>;
  constexpr int kTop = kType == DType::kQ2_K ? 15 : 63;
  std::array<Grid, File::kGroups> fits;
  Grid largest;
  for (size_t g = 0; g < fits.size(); ++g) {
    fits[g] = GroupOf<kType>(values + g * File::kGroupCols).FitGrid();
    largest = {std::max(largest.step, fits[g].step), std::max(largest.offset, fits[g].offset)};
  }
  const Grid unit = {StoreUnit(largest.step / kTop, block + File::kLayout.unit_at),
                     StoreUnit(largest.offset / kTop, block + File::kLayout.min_unit_at())};
  const auto grid = [&](int step_code, int offset_code) {
    return Grid{unit.step * static_cast<float>(step_code), unit.offset * static_cast<float>(offset_code)};
  };

  for (int g = 0; g < File::kGroups; ++g, values += File::kGroupCols) {
    const GroupOf<kType> group(values);
    const int step_below = CodeBelow(fits[g].step, unit.step, 0, kTop);
    const int offset_below = CodeBelow(fits[g].offset, unit.offset, 0, kTop);
    std::array<float, 4> errors;
    for (int i = 0; i < 4; ++i) errors[i] = group.Error(grid(step_below + i / 2, offset_below + i % 2));
    const auto best = static_cast<int>(std::min_element(errors.begin(), errors.end()) - errors.begin());
    File::ScalePlace(g).Write(step_below + best / 2, block);
    File::MinPlace(g).Write(offset_below + best % 2, block);
    StoreGroup<kType>(group, grid(step_below + best / 2, offset_below + best % 2), g, block);
  }
}

template <DType kType>
void EncodeBlock(const float* values, uint8_t* block) {
  if constexpr (kType == DType::kF32) {
    std::memcpy(block, values, sizeof(float));
  } else if constexpr (!IsQuantized(kType)) {
    Store16(kType == DType::kF16 ? FloatToHalf(*values) : FloatToBf16(*values), block);
  } else if constexpr (kType == DType::kQ8_0) {
    EncodeQ8_0(values, block);
  } else if constexpr (kType == DType::kMXFP4) {
    EncodeMxfp4(values, block);
  } else if constexpr (Block<kType>::kGroups == 1) {
    EncodeGroup<kType>(values, block);
  } else if constexpr (Block<kType>::kIsGrid) {
    EncodeOdd<kType>(values, block);
  } else if constexpr (LayoutOf(kType).has_min) {
    EncodeAffine<kType>(values, block);
  } else {
    EncodeSigned<kType>(values, block);
  }
}

template <DType kType>
void EncodeRow(const float* values, int64_t count, uint8_t* row) {
  constexpr DTypeInfo kInfo = InfoOf(kType);
  if (IsQuantized(kType)) std::fill_n(row, RowBytes(kType, count), 0);
  for (int64_t i = 0; i < count; i += kInfo.block_weights, row += kInfo.block_bytes)
    EncodeBlock<kType>(values + i, row);
}

}  // namespace

void QuantizeRow(DType type, const float* values, int64_t count, uint8_t* row) {
  WithType(type, [](auto known) { return &EncodeRow<known.value>; })(values, count, row);
}

}  // namespace tandem

// The CPU's layout of a matrix. Rows are interleaved in panels of 8, so that each 32-bit lane of a vector
// belongs to one row. A product then needs no sum across lanes, and no row depends on its neighbours.
//
// A float panel is [column][row], padded with zeros to whole runs of 8 columns.
// A quantised panel is a series of blocks, each as wide as the file's:
//
//   f16     unit[row]                      a bfloat16 for MXFP4
//   f16     min_unit[row]                  if the type has minima
//   int8    scales[pair][row][2]           a pair for each slice, or for two slices; see Scaling
//   uint8   codes[slice][plane][row][run]
//
// A slice is 32 columns, or 4 runs. The 8 codes of a run form one little-endian string of `bits` bytes,
// and byte k of it is in plane k. One rule thus unpacks every type. The IQ3 types' grid points and signs are
// spelt out as 4-bit codes, since a byte shuffle looks those up much faster than a gather finds a point.
// Codes of 8 bits are signed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/base/dtype.h"
#include "kernels/ops.h"
#include "kernels/quant/blocks.h"

namespace tandem::cpu {

inline constexpr int kPanelRows = 8;
inline constexpr int kRunCols = 8;
inline constexpr int kSliceRuns = 4;
inline constexpr int kSliceCols = kSliceRuns * kRunCols;
inline constexpr size_t kPlaneBytes = size_t{kPanelRows} * kSliceRuns;
inline constexpr size_t kPairsBytes = size_t{kPanelRows} * 2;  // Of units, or of pairs of scales.

// What a pair of scales means in the formula of blocks.h.
enum class Scaling : uint8_t {
  kNone,           // A block is one slice.
  kPerSlice,       // The scales of two slices.
  kPerHalf,        // The scales of a slice's halves.
  kScaleAndMin,    // A slice's scale and minimum.
  kNibblesPerHalf  // For each half of a slice, the scale in the low nibble and the minimum in the high one.
};

struct BlockFormat : BlockLayout {
  Scaling scaling = Scaling::kNone;

  constexpr int slices() const { return scaling == Scaling::kNone ? 1 : 8; }
  constexpr int slices_per_pair() const { return scaling == Scaling::kPerSlice ? 2 : 1; }
  constexpr size_t scales_at(int slice) const {
    return ((has_min ? 2 : 1) + slice / slices_per_pair()) * kPairsBytes;
  }
  constexpr size_t codes_at() const { return scales_at(scaling == Scaling::kNone ? 0 : slices()); }
  constexpr size_t slice_bytes() const { return bits * kPlaneBytes; }
  constexpr size_t bytes() const { return codes_at() + slices() * slice_bytes(); }
};

constexpr BlockFormat FormatOf(DType type) {
  const BlockLayout layout = LayoutOf(type);
  if (InfoOf(type).block_weights == kSliceCols) return {layout, Scaling::kNone};
  if (layout.group_cols == kSliceCols)
    return {layout, layout.has_min ? Scaling::kScaleAndMin : Scaling::kPerSlice};
  return {layout, layout.has_min ? Scaling::kNibblesPerHalf : Scaling::kPerHalf};
}

constexpr size_t PanelBytes(DType type, int cols) {
  if (!IsQuantized(type)) return kPanelRows * RowBytes(type, RoundUp(cols, kRunCols));
  return cols / InfoOf(type).block_weights * FormatOf(type).bytes();
}

// Where the panel that starts with `row` lies in a matrix. Each expert is padded to whole panels.
constexpr size_t PanelOffset(const Matrix& matrix, int expert, int row) {
  const size_t panel = static_cast<size_t>(expert) * CeilDiv(matrix.rows, kPanelRows) + row / kPanelRows;
  return panel * PanelBytes(matrix.type, matrix.cols);
}

// Turns `count` rows in file layout into zeroed `panels`.
void PackPanels(DType type, const uint8_t* rows, int count, int cols, uint8_t* panels);

}  // namespace tandem::cpu

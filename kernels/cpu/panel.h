// The CPU's layout of a matrix. Rows are interleaved in panels of 8, so that each 32-bit lane of a vector
// belongs to one row. A product then needs no sum across lanes, and no row depends on its neighbours.
//
// A float panel is [column][row], padded with zeros to whole runs of 8 columns.
// A quantised panel is a series of blocks, each as wide as the file's:
//
//   f16     d[row]
//   f16     dmin[row]                      Scaling::kScaleAndMin only
//   int8    scales[slice][row][2]          not for Scaling::kNone
//   uint8   codes[slice][plane][row][run]
//
// A slice is 32 columns, or 4 runs. The 8 codes of a run form one little-endian string of `bits` bytes,
// and byte k of it is in plane k. One rule thus unpacks every type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/base/dtype.h"
#include "kernels/ops.h"

namespace tandem::cpu {

inline constexpr int kPanelRows = 8;
inline constexpr int kRunCols = 8;
inline constexpr int kSliceRuns = 4;
inline constexpr int kSliceCols = kSliceRuns * kRunCols;
inline constexpr size_t kPlaneBytes = size_t{kPanelRows} * kSliceRuns;
inline constexpr size_t kPairsBytes = size_t{kPanelRows} * 2;  // Of d, of dmin, or of a slice's scales.

// What the two scales of a slice mean.
enum class Scaling : uint8_t {
  kNone,         // weight = d * (code - offset)
  kPerHalf,      // weight = d * scales[column / 16] * (code - offset)
  kScaleAndMin,  // weight = d * scales[0] * code - dmin * scales[1]
};

struct BlockFormat {
  int bits = 0;  // Codes of 8 bits are signed, the others unsigned.
  int offset = 0;
  Scaling scaling = Scaling::kNone;

  constexpr int slices() const { return scaling == Scaling::kNone ? 1 : 8; }
  constexpr size_t scales_at() const { return (scaling == Scaling::kScaleAndMin ? 2 : 1) * kPairsBytes; }
  constexpr size_t codes_at() const {
    return scales_at() + (scaling == Scaling::kNone ? 0 : slices() * kPairsBytes);
  }
  constexpr size_t slice_bytes() const { return bits * kPlaneBytes; }
  constexpr size_t bytes() const { return codes_at() + slices() * slice_bytes(); }
};

constexpr BlockFormat FormatOf(DType type) {
  switch (type) {
    case DType::kQ4_0:
      return {4, 8, Scaling::kNone};
    case DType::kQ8_0:
      return {8, 0, Scaling::kNone};
    case DType::kQ3_K:
      return {3, 4, Scaling::kPerHalf};
    case DType::kQ4_K:
      return {4, 0, Scaling::kScaleAndMin};
    case DType::kQ5_K:
      return {5, 0, Scaling::kScaleAndMin};
    case DType::kQ6_K:
      return {6, 32, Scaling::kPerHalf};
    default:
      break;
  }
  return {};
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

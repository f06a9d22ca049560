// A lane's share of a slab, read from the CPU's panels. It answers as a FileLane of the same weights would.
#pragma once

#include <type_traits>

#include "kernels/cpu/panel.h"
#include "kernels/cuda/formats/formats.cuh"

namespace tandem::cuda {

static_assert(kSlabRows == 2 * cpu::kPanelRows, "a lane's two rows lie at one place of two panels");

// A matrix in the CPU's layout.
struct Panels {
  const uint8_t* data;
  size_t bytes;  // Of one panel.
  int per_expert;
  int cols;

  static constexpr Panels Of(const Matrix& matrix, const uint8_t* data) {
    return {data, cpu::PanelBytes(matrix.type, matrix.cols), CeilDiv(matrix.rows, cpu::kPanelRows),
            matrix.cols};
  }

  // The upper or the lower panel of a tile, which is counted through all experts. Null past an expert's rows.
  TANDEM_DEVICE const uint8_t* At(int tile, int half) const {
    const int tiles = (per_expert + 1) / 2;
    const int panel = tile % tiles * 2 + half;
    return panel < per_expert ? data + (static_cast<size_t>(tile / tiles) * per_expert + panel) * bytes
                              : nullptr;
  }
};

template <DType kType>
struct PanelLane {
  TANDEM_DEVICE PanelLane(const Panels& panels, int tile, int slab, int lane)
      : upper(panels.At(tile, 0)),
        lower(panels.At(tile, 1)),
        first_col(slab * kSlabCols + lane % 4 * kLaneCols),
        cols(panels.cols),
        lane(lane) {}

  TANDEM_DEVICE uint32_t Code(int row, int col) const {
    if constexpr (Block<kType>::kIsGrid) {
      uint32_t point = 0;
      for (int i = 0; i < 4; ++i) point |= (Stored(row, col + i) & 7) << 3 * i;
      return IndexOf(point);
    } else {
      return Stored(row, col) ^ Block<kType>::kCodeFlip;
    }
  }

  TANDEM_DEVICE uint32_t Signs(int row, int col) const {
    uint32_t signs = 0;
    for (int i = 0; i < cpu::kRunCols; ++i) signs |= Stored(row, col + i) >> 3 << i;
    return signs;
  }

  TANDEM_DEVICE uint32_t Scale(int row, int group) const {
    const uint32_t byte = ScaleByte(row, group, 0);
    return kScaling == cpu::Scaling::kNibblesPerHalf ? byte & 15 : (byte ^ 128) - 128;
  }

  TANDEM_DEVICE uint32_t Min(int row, int group) const {
    return kScaling == cpu::Scaling::kNibblesPerHalf ? ScaleByte(row, group, 0) >> 4
                                                     : ScaleByte(row, group, 1);
  }

  TANDEM_DEVICE uint32_t Unit(int row, int col, int which = 0) const {
    const size_t at = which * cpu::kPairsBytes + 2 * (lane / 4);
    return Byte(row, col, at) | Byte(row, col, at + 1) << 8;
  }

  // Undoes Block::PowerBits, of which a panel has the high half.
  TANDEM_DEVICE uint32_t Exponent(int row, int col) const {
    const uint32_t unit = Unit(row, col);
    return unit < 0x80 ? unit >> 6 : (unit >> 7) + 1;
  }

  TANDEM_DEVICE uint32_t Units(int which = 0) const { return Unit(0, 0, which) | Unit(1, 0, which) << 16; }

  const uint8_t* upper;
  const uint8_t* lower;
  int first_col;
  int cols;
  int lane;

 private:
  static constexpr cpu::Scaling kScaling = cpu::FormatOf(kType).scaling;
  static constexpr int kWeights = Block<kType>::kWeights;

  // Of the block that has this column; 0 outside the matrix.
  TANDEM_DEVICE uint32_t Byte(int row, int col, size_t at) const {
    constexpr size_t kBytes = cpu::FormatOf(kType).bytes();
    const uint8_t* panel = row == 0 ? upper : lower;
    if (panel == nullptr || first_col + col >= cols) return 0;
    return __ldg(panel + (first_col + col) / kWeights * kBytes + at);
  }

  TANDEM_DEVICE int Slice(int col) const { return (first_col + col) % kWeights / cpu::kSliceCols; }

  TANDEM_DEVICE uint32_t Stored(int row, int col) const {
    constexpr cpu::BlockFormat kFormat = cpu::FormatOf(kType);
    const int bit = col % cpu::kRunCols * kFormat.bits;
    const size_t at = kFormat.codes_at() + Slice(col) * kFormat.slice_bytes() + bit / 8 * cpu::kPlaneBytes +
                      lane / 4 * cpu::kSliceRuns + col / cpu::kRunCols % cpu::kSliceRuns;
    uint32_t bits = Byte(row, col, at);
    if (bit % 8 + kFormat.bits > 8) bits |= Byte(row, col, at + cpu::kPlaneBytes) << 8;
    return bits >> bit % 8 & ((1U << kFormat.bits) - 1);
  }

  // The byte with a group's scale, or the one after it.
  TANDEM_DEVICE uint32_t ScaleByte(int row, int group, int after) const {
    constexpr cpu::BlockFormat kFormat = cpu::FormatOf(kType);
    const int col = group * kFormat.group_cols;
    const int in_pair = kScaling == cpu::Scaling::kScaleAndMin ? after : group % 2;
    return Byte(row, col, kFormat.scales_at(Slice(col)) + 2 * (lane / 4) + in_pair);
  }

  static constexpr int kPoints = kType == DType::kIQ3_S ? 512 : 256;

  static constexpr TableWords<kPoints> MakePoints() {
    constexpr auto kList = ListPoints<kType>();
    TableWords<kPoints> table = {};
    for (int index = 0; index < kPoints; ++index) table.words[index] = kList[index];
    return table;
  }

  // A panel spells a grid's points out. They are indexed in ascending order.
  static TANDEM_DEVICE uint32_t IndexOf(uint32_t point) {
    static constexpr TableWords<kPoints> kTable = MakePoints();
    uint32_t index = 0;
    for (int step = kPoints / 2; step > 0; step /= 2) index += kTable.words[index + step] <= point ? step : 0;
    return index;
  }
};

// Writes one lane's part of a slab of a float type, whose rows stay rows. `Element` has the size of one.
template <typename Element>
TANDEM_DEVICE void PackFloats(const Panels& panels, int tile, int slab, int slabs, int lane,
                              Element* matrix) {
  for (int half = 0; half < 2; ++half) {
    const auto* panel = reinterpret_cast<const Element*>(panels.At(tile, half));
    const int row = lane % cpu::kPanelRows;
    Element* out =
        matrix + (static_cast<size_t>(tile) * kSlabRows + half * cpu::kPanelRows + row) * slabs * kSlabCols;
    for (int col = slab * kSlabCols + lane / cpu::kPanelRows; col < (slab + 1) * kSlabCols;
         col += kWarp / cpu::kPanelRows)
      out[col] = panel != nullptr && col < panels.cols ? panel[col * cpu::kPanelRows + row] : Element{0};
  }
}

// Writes one lane's part of slab `index` of a matrix that is `slabs` wide.
template <typename Format>
TANDEM_DEVICE void PackFromPanels(const Panels& panels, int index, int slabs, int lane, std::byte* matrix) {
  using Type = typename Format::Source;
  if constexpr (Format::kQuantized) {
    reinterpret_cast<Slab<Type>*>(matrix)[index].Pack(
        PanelLane<Type::kType>(panels, index / slabs, index % slabs, lane));
  } else {
    using Element = std::conditional_t<std::is_same_v<Type, F32>, uint32_t, uint16_t>;
    PackFloats(panels, index / slabs, index % slabs, slabs, lane, reinterpret_cast<Element*>(matrix));
  }
}

}  // namespace tandem::cuda

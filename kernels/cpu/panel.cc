#include "kernels/cpu/panel.h"

#include <cstring>

namespace tandem::cpu {
namespace {

// Byte `which` (0 or 1) of the pair of scales that starts with `slice`.
template <DType kType>
int ScaleByte(Block<kType> block, int slice, int which) {
  constexpr Scaling kScaling = FormatOf(kType).scaling;
  if (kScaling == Scaling::kPerSlice) return block.Scale(slice + which);
  if (kScaling == Scaling::kScaleAndMin) return which == 0 ? block.Scale(slice) : block.Min(slice);
  const int half = 2 * slice + which;
  return kScaling == Scaling::kPerHalf ? block.Scale(half) : block.Scale(half) | block.Min(half) << 4;
}

// Closes the gaps between 8 codes.
template <int kBits>
uint64_t Concatenate(uint64_t codes) {
  codes = (codes & 0x00FF00FF00FF00FFU) | (codes & 0xFF00FF00FF00FF00U) >> (8 - kBits);
  codes = (codes & 0x0000FFFF0000FFFFU) | (codes & 0xFFFF0000FFFF0000U) >> (16 - 2 * kBits);
  return (codes & 0x00000000FFFFFFFFU) | (codes & 0xFFFFFFFF00000000U) >> (32 - 4 * kBits);
}

template <DType kType>
void PackQuantizedRow(const uint8_t* from, int cols, size_t row, uint8_t* to) {
  constexpr BlockFormat kFormat = FormatOf(kType);
  constexpr DTypeInfo kFile = InfoOf(kType);
  for (int col = 0; col < cols;
       col += kFile.block_weights, from += kFile.block_bytes, to += kFormat.bytes()) {
    const Block<kType> block = {from};
    const uint16_t unit =
        kType == DType::kMXFP4 ? block.PowerBits(from[0]) >> 16 : block.Half(kFormat.unit_at);
    std::memcpy(to + 2 * row, &unit, 2);
    if (kFormat.has_min) std::memcpy(to + kPairsBytes + 2 * row, from + kFormat.min_unit_at(), 2);
    for (int slice = 0; slice < kFormat.slices(); ++slice) {
      if (kFormat.scaling != Scaling::kNone && slice % kFormat.slices_per_pair() == 0) {
        uint8_t* scales = to + kFormat.scales_at(slice) + 2 * row;
        scales[0] = ScaleByte(block, slice, 0);
        scales[1] = ScaleByte(block, slice, 1);
      }
      uint8_t* planes = to + kFormat.codes_at() + slice * kFormat.slice_bytes() + kSliceRuns * row;
#pragma GCC unroll 4
      for (int run = 0; run < kSliceRuns; ++run) {
        const uint64_t codes = block.EightCodes(slice * kSliceCols + run * kRunCols);
        const uint64_t string =
            Concatenate<kFormat.bits>(kFormat.bits == 8 ? codes ^ 0x8080808080808080U : codes);
#pragma GCC unroll 8
        for (int plane = 0; plane < kFormat.bits; ++plane) {
          planes[plane * kPlaneBytes + run] = string >> (8 * plane);
        }
      }
    }
  }
}

template <size_t kBytes>
void PackFloatRow(const uint8_t* from, int cols, size_t row, uint8_t* to) {
  for (int col = 0; col < cols; ++col, from += kBytes, to += kPanelRows * kBytes) {
    std::memcpy(to + row * kBytes, from, kBytes);
  }
}

}  // namespace

void PackPanels(DType type, const uint8_t* rows, int count, int cols, uint8_t* panels) {
  const auto pack = WithType(type, [](auto known) {
    if constexpr (IsQuantized(known.value)) {
      return &PackQuantizedRow<known.value>;
    } else {
      return &PackFloatRow<InfoOf(known.value).block_bytes>;
    }
  });
  const size_t row_bytes = RowBytes(type, cols);
  const size_t panel_bytes = PanelBytes(type, cols);
  for (int row = 0; row < count; ++row) {
    pack(rows + row * row_bytes, cols, row % kPanelRows, panels + row / kPanelRows * panel_bytes);
  }
}

}  // namespace tandem::cpu

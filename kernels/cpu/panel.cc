#include "kernels/cpu/panel.h"

#include <cstring>

namespace tandem::cpu {
namespace {

// `width` bits, from bit `at`, of each of 8 bytes.
uint64_t Fields(const uint8_t* bytes, size_t at, int width) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word >> at & 0x0101010101010101U * ((1U << width) - 1);
}

// The codes of the run of a file's block that starts at column `i`, one to a byte.
template <DType kType>
inline uint64_t ReadRun(const uint8_t* block, size_t i) {
  const auto two_bits = [&](size_t at) {
    return Fields(&block[at + i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2);
  };
  const auto four_bits = [&](size_t at) {
    return Fields(&block[at + i / 64 * 32 + i % 32], i / 32 % 2 * 4, 4);
  };
  const auto high_bit = [&](size_t at) { return Fields(&block[at + i % 32], i / 32, 1); };
  if constexpr (kType == DType::kQ4_0) return Fields(&block[2 + i % 16], i / 16 * 4, 4);
  if constexpr (kType == DType::kQ8_0) return Fields(&block[2 + i], 0, 8);
  if constexpr (kType == DType::kQ3_K) return two_bits(32) | high_bit(0) << 2;
  if constexpr (kType == DType::kQ4_K) return four_bits(16);
  if constexpr (kType == DType::kQ5_K) return four_bits(48) | high_bit(16) << 4;
  return Fields(&block[i / 128 * 64 + i % 64], i / 64 % 2 * 4, 4) | two_bits(128) << 4;
}

// Scale `which` (0 or 1) of a slice of a file's block.
template <DType kType>
inline int ReadScale(const uint8_t* block, size_t slice, size_t which) {
  const size_t half = 2 * slice + which;
  if constexpr (kType == DType::kQ3_K) {
    const int low = block[96 + half % 8] >> (half / 8 * 4) & 15;
    const int high = block[104 + half % 4] >> (half / 4 * 2) & 3;
    return low + 16 * high - 32;
  }
  if constexpr (kType == DType::kQ6_K) return block[192 + half];
  if (slice < 4) return block[4 + 4 * which + slice] & 63;
  return (block[8 + slice] >> (4 * which) & 15) + 16 * (block[4 * which + slice] >> 6);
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
  constexpr int kFileD = kFormat.scaling == Scaling::kPerHalf ? kFile.block_bytes - 2 : 0;
  for (int col = 0; col < cols;
       col += kFile.block_weights, from += kFile.block_bytes, to += kFormat.bytes()) {
    std::memcpy(to + 2 * row, from + kFileD, 2);
    if (kFormat.scaling == Scaling::kScaleAndMin) std::memcpy(to + kPairsBytes + 2 * row, from + 2, 2);
    for (size_t slice = 0; slice < kFormat.slices(); ++slice) {
      if constexpr (kFormat.scaling != Scaling::kNone) {
        uint8_t* scales = to + kFormat.scales_at() + slice * kPairsBytes + 2 * row;
        scales[0] = ReadScale<kType>(from, slice, 0);
        scales[1] = ReadScale<kType>(from, slice, 1);
      }
      uint8_t* planes = to + kFormat.codes_at() + slice * kFormat.slice_bytes() + kSliceRuns * row;
#pragma GCC unroll 4
      for (size_t run = 0; run < kSliceRuns; ++run) {
        const uint64_t string =
            Concatenate<kFormat.bits>(ReadRun<kType>(from, slice * kSliceCols + run * kRunCols));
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

using RowPacker = void (*)(const uint8_t* from, int cols, size_t row, uint8_t* to);

RowPacker PackerOf(DType type) {
  switch (type) {
    case DType::kQ4_0:
      return PackQuantizedRow<DType::kQ4_0>;
    case DType::kQ8_0:
      return PackQuantizedRow<DType::kQ8_0>;
    case DType::kQ3_K:
      return PackQuantizedRow<DType::kQ3_K>;
    case DType::kQ4_K:
      return PackQuantizedRow<DType::kQ4_K>;
    case DType::kQ5_K:
      return PackQuantizedRow<DType::kQ5_K>;
    case DType::kQ6_K:
      return PackQuantizedRow<DType::kQ6_K>;
    case DType::kF16:
    case DType::kBF16:
      return PackFloatRow<2>;
    default:
      break;
  }
  return PackFloatRow<4>;
}

}  // namespace

void PackPanels(DType type, const uint8_t* rows, int count, int cols, uint8_t* panels) {
  const RowPacker pack = PackerOf(type);
  const size_t row_bytes = RowBytes(type, cols);
  const size_t panel_bytes = PanelBytes(type, cols);
  for (int row = 0; row < count; ++row) {
    pack(rows + row * row_bytes, cols, row % kPanelRows, panels + row / kPanelRows * panel_bytes);
  }
}

}  // namespace tandem::cpu

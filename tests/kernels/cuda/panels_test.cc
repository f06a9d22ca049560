// The GPU's repacking of the CPU's panels, run on the host lane by lane against the CPU's decoder.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "kernels/cuda/formats/panel_lane.cuh"
#include "kernels/quant/quant.h"

namespace tandem::cuda {
namespace {

// Each of the matrix's weights, with the device's padding: [expert][padded row][padded column].
template <typename Format>
std::vector<float> RepackAndRead(const Matrix& shape, const std::vector<uint8_t>& panels) {
  const int slabs = SlabCount(shape);
  const int tiles = shape.count * TileCount(shape);
  std::vector<uint4> memory(ExpertBytes(shape) * shape.count / sizeof(uint4), {~0U, ~0U, ~0U, ~0U});
  auto* matrix = reinterpret_cast<std::byte*>(memory.data());
  for (int index = 0; index < tiles * slabs; ++index) {
    for (int lane = 0; lane < kWarp; ++lane)
      PackFromPanels<Format>(Panels::Of(shape, panels.data()), index, slabs, lane, matrix);
  }
  std::vector<float> weights(size_t{kSlabRows} * kSlabCols * tiles * slabs);
  for (int index = 0; index < tiles * slabs * kWarp; ++index) {
    const int tile = index / kWarp / slabs;
    const int slab = index / kWarp % slabs;
    const int lane = index % kWarp;
    Format format;
    format.Load(matrix, tile, slab, slabs, lane);
    for (int i = 0; i < 2 * kLaneCols; ++i) {
      const size_t row = tile * kSlabRows + lane / 4 + i / kLaneCols * 8;
      const int col = i % kLaneCols;
      const int in_slab = lane % 4 * kLaneCols + col;
      weights[(row * slabs + slab) * kSlabCols + in_slab] =
          BitCast<std::array<float, 4>>(format.Weights(i / kLaneCols, col / 4 * 4))[col % 4];
    }
  }
  return weights;
}

class PanelsTest : public testing::TestWithParam<DTypeInfo> {};

TEST_P(PanelsTest, EveryWeightArrivesAndThePaddingIsZero) {
  const DType type = GetParam().type;
  std::mt19937 random(5);
  for (const int rows : {32, 21, 27}) {  // Whole tiles, half of one, and a part of its lower panel.
    const int odd_cols = IsQuantized(type) ? kSlabCols + GetParam().block_weights : kSlabCols + 5;
    const Matrix shape = {nullptr, type, rows, rows == 32 ? kSlabCols : odd_cols, /*count=*/3};
    const size_t row_bytes = RowBytes(type, shape.cols);
    std::vector<uint8_t> file(row_bytes * rows * shape.count);
    for (uint8_t& byte : file) byte = random();
    // The largest exponents are beyond the room that Weights needs.
    for (size_t at = 0; type == DType::kMXFP4 && at < file.size(); at += 17)
      file[at] %= at % 2 == 0 ? 220 : 3;
    std::vector<uint8_t> panels(cpu::PanelOffset(shape, shape.count, 0));
    for (int expert = 0; expert < shape.count; ++expert) {
      cpu::PackPanels(type, &file[row_bytes * rows * expert], rows, shape.cols,
                      &panels[cpu::PanelOffset(shape, expert, 0)]);
    }
    std::vector<float> got;
    WithFormat(type, [&](auto tag) { got = RepackAndRead<typename decltype(tag)::Type>(shape, panels); });

    const int padded_rows = TileCount(shape) * kSlabRows;
    const size_t padded_cols = static_cast<size_t>(SlabCount(shape)) * kSlabCols;
    size_t compared = 0;
    for (int row = 0; row < shape.count * padded_rows; ++row) {
      std::vector<float> want(padded_cols);
      if (row % padded_rows < rows) {
        DequantizeRow(type, &file[row_bytes * (row / padded_rows * rows + row % padded_rows)], shape.cols,
                      want.data());
      }
      for (size_t col = 0; col < padded_cols; ++col) {
        if (!std::isfinite(want[col])) continue;
        ++compared;
        ASSERT_EQ(got[row * padded_cols + col], want[col]) << rows << " rows: " << row << ", " << col;
      }
    }
    EXPECT_GT(compared, got.size() * 3 / 4);
  }
}

INSTANTIATE_TEST_SUITE_P(All, PanelsTest, testing::ValuesIn(kDTypes),
                         [](const auto& info) { return std::string(info.param.name); });

}  // namespace
}  // namespace tandem::cuda

// Weights from the CPU's layout to the device's, for experts that stay in host memory between prompts.
#include "kernels/cuda/formats/panel_lane.cuh"

namespace tandem::cuda {
namespace {

constexpr int kPanelWarps = 4;

// A warp per slab.
template <typename Format>
__global__ void __launch_bounds__(kPanelWarps* kWarp)
    RepackPanels(Panels panels, int all_slabs, int slabs, std::byte* matrix) {
  AwaitPrevious();
  const int index = static_cast<int>(blockIdx.x) * kPanelWarps + WarpId();
  if (index < all_slabs) PackFromPanels<Format>(panels, index, slabs, LaneId(), matrix);
}

}  // namespace

void LaunchRepackPanels(Queue& queue, const Matrix& matrix, const std::byte* panels) {
  const int all_slabs = matrix.count * TileCount(matrix) * SlabCount(matrix);
  WithFormat(matrix.type, [&](auto tag) {
    Launch(queue, RepackPanels<typename decltype(tag)::Type>,
           {CeilDiv(all_slabs, kPanelWarps), kPanelWarps * kWarp},
           Panels::Of(matrix, reinterpret_cast<const uint8_t*>(panels)), all_slabs, SlabCount(matrix),
           const_cast<std::byte*>(matrix.data));
  });
}

}  // namespace tandem::cuda

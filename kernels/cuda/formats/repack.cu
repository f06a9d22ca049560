// Weights from file layout to the device's, and from there to plain floats or halves.
#include "kernels/cuda/formats/halves.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;

// Some whole tiles of a matrix, whose rows are in file layout without gaps.
struct TileRange {
  const uint8_t* source;
  int row_bytes;  // It may be odd.
  int rows;       // Of one expert.
  int expert_tiles;
  int slabs;
  int first_tile;
  int tiles;

  TANDEM_DEVICE int64_t FirstRow(int tile) const {
    return static_cast<int64_t>(tile / expert_tiles) * rows + tile % expert_tiles * kSlabRows;
  }

  // Copies a slab's rows, each `bytes` long, to `out`, with zeros for what lies outside the matrix.
  TANDEM_DEVICE void Read(int tile, int slab, int bytes, uint8_t* out, size_t out_pitch) const {
    const uint8_t* first = source + (FirstRow(tile) - FirstRow(first_tile)) * row_bytes;
    const int present_rows = rows - tile % expert_tiles * kSlabRows;
    for (int i = LaneId(); i < kSlabRows * bytes; i += kWarp) {
      const int row = i / bytes;
      const int at = slab * bytes + i % bytes;
      const bool present = row < present_rows && at < row_bytes;
      out[row * out_pitch + i % bytes] = present ? first[static_cast<size_t>(row) * row_bytes + at] : 0;
    }
  }
};

// A warp per slab.
template <typename Format>
__global__ void __launch_bounds__(kWarps* kWarp) Repack(TileRange piece, std::byte* matrix) {
  using Type = typename Format::Source;
  AwaitPrevious();
  const int index = static_cast<int>(blockIdx.x) * kWarps + WarpId();
  if (index >= piece.tiles * piece.slabs) return;
  const int tile = piece.first_tile + index / piece.slabs;
  const int slab = index % piece.slabs;

  if constexpr (Format::kQuantized) {
    constexpr int kBytes = sizeof(Slab<Type>) / kSlabRows;
    __shared__ uint8_t staged[kWarps][kSlabRows][kBytes];
    piece.Read(tile, slab, kBytes, staged[WarpId()][0], kBytes);
    __syncwarp();
    const int lane = LaneId();
    reinterpret_cast<Slab<Type>*>(matrix)[static_cast<size_t>(tile) * piece.slabs + slab].Pack(
        {staged[WarpId()][lane / 4], staged[WarpId()][lane / 4 + 8], lane});
  } else {
    constexpr int kBytes = kSlabCols / 4 * sizeof(typename Type::Four);
    const size_t pitch = static_cast<size_t>(piece.slabs) * kBytes;
    piece.Read(tile, slab, kBytes,
               reinterpret_cast<uint8_t*>(matrix) + pitch * kSlabRows * tile + slab * kBytes, pitch);
  }
}

// A warp per slab.
template <typename Format, bool kHalves>
__global__ void __launch_bounds__(kWarps* kWarp)
    Expand(const std::byte* matrix, int first_tile, int tiles, int slabs, std::byte* out) {
  constexpr int kChunkCols = kHalves ? 8 : 4;  // In 16 bytes.
  AwaitPrevious();
  const int index = static_cast<int>(blockIdx.x) * kWarps + WarpId();
  if (index >= tiles * slabs) return;
  Format weights;
  weights.Load(matrix, first_tile + index / slabs, index % slabs, slabs);
  const size_t pitch = static_cast<size_t>(slabs) * (kSlabCols / kChunkCols);
  const size_t first =
      (index / slabs * kSlabRows + LaneId() / 4) * pitch + index % slabs * (kSlabCols / kChunkCols);
#pragma unroll
  for (int i = 0; i < 2 * kLaneCols; i += kChunkCols) {
    const int row = i / kLaneCols;
    const int col = i % kLaneCols;
    const size_t at = first + row * 8 * pitch;
    if constexpr (!kHalves) {
      reinterpret_cast<float4*>(out)[at + LaneId() % 4 * (kLaneCols / 4) + col / 4] =
          weights.Weights(row, col);
    } else if constexpr (kHasHalves) {
      reinterpret_cast<uint4*>(out)[at + LaneId() % 4 + EightAt(col)] = HalfWeights(weights, row, col);
    }
  }
}

}  // namespace

cudaError_t CompiledArchitecture(int* architecture) {
  cudaFuncAttributes attributes = {};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, Repack<Plain<F32>>);
  *architecture = attributes.ptxVersion;
  return error;
}

void LaunchRepack(Queue& queue, const Matrix& matrix, int first_tile, int tiles, const uint8_t* rows) {
  const TileRange piece = {rows,
                           static_cast<int>(RowBytes(matrix.type, matrix.cols)),
                           matrix.rows,
                           TileCount(matrix),
                           SlabCount(matrix),
                           first_tile,
                           tiles};
  WithFormat(matrix.type, [&](auto tag) {
    Launch(queue, Repack<typename decltype(tag)::Type>,
           {CeilDiv(tiles * piece.slabs, kWarps), kWarps * kWarp}, piece,
           const_cast<std::byte*>(matrix.data));
  });
}

void LaunchExpand(Queue& queue, const Matrix& matrix, int first_row, int rows, bool halves, std::byte* out) {
  const int tiles = CeilDiv(rows, kSlabRows);
  WithFormat(matrix.type, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    Launch(queue, halves ? Expand<Format, true> : Expand<Format, false>,
           {CeilDiv(tiles * SlabCount(matrix), kWarps), kWarps * kWarp}, matrix.data, first_row / kSlabRows,
           tiles, SlabCount(matrix), out);
  });
}

}  // namespace tandem::cuda

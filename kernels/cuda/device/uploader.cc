#include "kernels/cuda/device/uploader.h"

#include <algorithm>

#include "kernels/base/parallel.h"
#include "kernels/cuda/device/errors.h"
#include "kernels/cuda/scratch.h"

namespace tandem::cuda {
namespace {

// One thread copies from the page cache more slowly than the bus carries.
void Gather(RowSource source, int64_t first, int64_t count, size_t row_bytes, uint8_t* out) {
  constexpr size_t kBytesPerThread = size_t{2} << 20;
  InParallel(
      count, static_cast<int64_t>(count * row_bytes / kBytesPerThread),
      [&](int64_t begin, int64_t end) { source(first + begin, end - begin, out + begin * row_bytes); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Uploader>> Uploader::Create(Die& die) {
  auto uploader = std::make_unique<Uploader>();
  ASSIGN_OR_RETURN(uploader->on_device_, die.Allocate(kUploadPieceBytes));
  for (Buffer& buffer : uploader->buffers_) {
    ASSIGN_OR_RETURN(buffer.pinned, die.AllocateHost(kUploadPieceBytes));
    ASSIGN_OR_RETURN(buffer.copied, Die::CreateEvent());
  }
  return uploader;
}

absl::Status Uploader::Upload(Die& die, const Matrix& matrix, RowSource source) {
  const size_t row_bytes = RowBytes(matrix.type, matrix.cols);
  const int expert_tiles = TileCount(matrix);
  const int all_tiles = expert_tiles * matrix.count;
  const int piece_tiles = static_cast<int>(kUploadPieceBytes / (row_bytes * kSlabRows));
  if (piece_tiles == 0) return absl::InternalError("a matrix is too wide to upload");
  const auto first_row = [&](int64_t tile) {
    return tile / expert_tiles * matrix.rows + tile % expert_tiles * kSlabRows;
  };

  for (int tile = 0; tile < all_tiles; tile += piece_tiles) {
    const int tiles = std::min(piece_tiles, all_tiles - tile);
    const int64_t rows = first_row(tile + tiles) - first_row(tile);
    const Buffer& buffer = buffers_[next_ ^= 1];
    RETURN_IF_CUDA_ERROR(cudaEventSynchronize(buffer.copied.get()));
    Gather(source, first_row(tile), rows, row_bytes, reinterpret_cast<uint8_t*>(buffer.pinned.get()));
    RETURN_IF_ERROR(die.Copy(on_device_.get(), buffer.pinned.get(), rows * row_bytes));
    RETURN_IF_CUDA_ERROR(cudaEventRecord(buffer.copied.get(), die.stream()));
    LaunchRepack(die.queue(), matrix, tile, tiles, reinterpret_cast<const uint8_t*>(on_device_.get()));
    RETURN_IF_ERROR(die.TakeLaunchError());
  }
  die.queue().follows_kernel = false;  // Kernels fetch weights before the previous kernel has ended.
  return absl::OkStatus();
}

}  // namespace tandem::cuda

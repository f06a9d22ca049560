// Where weights and temporaries lie in device memory. Plain arithmetic, for host and device code alike.
//
// A matrix is padded with zeros to whole slabs of 16 rows by 256 columns. Float types stay row-major.
// A quantised matrix is [expert][tile of 16 rows][slab], each slab as large as in the file and laid out
// for one warp (formats.cuh).
#pragma once

#include <cstddef>

#include "kernels/base/arithmetic.h"
#include "kernels/ops.h"

namespace tandem::cuda {

inline constexpr int kSlabRows = 16;
inline constexpr int kSlabCols = 256;
// The matvec works in rounds: a block multiplies at most this many slabs before it adds their products up.
inline constexpr int kRoundSlabs = 128;
inline constexpr int kMaxStaged = 32;  // Slabs of its input in shared memory.

inline constexpr int kMaxDeltaHeadDim = 128;
inline constexpr int kMaxExperts = 1024;

// How many launch shapes a tuner chooses among.
inline constexpr int kMatVecShapes = 5;
inline constexpr int kOverlappedMatVecShapes = 9;  // The same and more, under Queue::dependent_launch.
inline constexpr int kDeltaShapes = 3;

constexpr int TileCount(const Matrix& matrix) { return CeilDiv(matrix.rows, kSlabRows); }
constexpr int SlabCount(const Matrix& matrix) { return CeilDiv(matrix.cols, kSlabCols); }
constexpr size_t SlabBytes(DType type) { return RowBytes(type, kSlabCols) * kSlabRows; }

constexpr size_t ExpertBytes(const Matrix& matrix) {
  return SlabBytes(matrix.type) * SlabCount(matrix) * TileCount(matrix);
}

// Weights are multiplied by this when they become halves, which keeps the least scale of every type exact.
inline constexpr float kHalfWeightFactor = 4;

// The size of the fewest batches of up to `most` that hold `count`, as even as whole groups of eight allow.
constexpr int EvenBatch(int count, int most) { return RoundUp(CeilDiv(count, CeilDiv(count, most)), 8); }

}  // namespace tandem::cuda

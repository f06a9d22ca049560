// Which kernels a product takes. Plain arithmetic, which launches and predictions share.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cuda/layout.h"
#include "kernels/die_info.h"
#include "kernels/quant/blocks.h"

namespace tandem::cuda {

enum class Method : uint8_t {
  kMatVec,      // In floats, it gives each row the bits that it has alone.
  kFloatTiles,  // Unpacks a weight once for up to 16 rows.
  kHalfTiles,   // Likewise for up to 48, on tensor cores.
  kFloatBlas,   // Expands the weights to memory.
  kHalfBlas,
};

constexpr bool UsesBlas(Method method) { return method == Method::kFloatBlas || method == Method::kHalfBlas; }

constexpr bool UsesHalves(Method method) {
  return method == Method::kHalfTiles || method == Method::kHalfBlas;
}

// What the choice depends on, besides the product: these parts of a DieInfo.
struct Arithmetic {
  bool exact = false;
  bool half_blas = false;
  bool tensor_cores = false;
  int multiprocessors = 0;
  double bytes_per_us = 0;
  double instructions_per_us = 0;

  static Arithmetic Of(const DieInfo& die) {
    return {die.exact,           die.half_blas || die.tensor_cores, die.tensor_cores,
            die.multiprocessors, 1e3 * die.read_gb_per_s,           die.instructions_per_us()};
  }
};

// Up to so many rows take the matvec: always; without tensor cores; there also in a dense product; and under
// exact math, or with weights in F32. No more ever do.
inline constexpr int kFewRows = 2;
inline constexpr int kFewFloatRows = 4;
inline constexpr int kFewDenseFloatRows = 10;
inline constexpr int kMaxMatVecRows = 64;

// Codes that come from a table one by one cost more to pair than tensor cores save.
constexpr bool HasLinearCodes(DType type) {
  return IsQuantized(type) && LayoutOf(type).coding == Coding::kLinear;
}

// A single row waits on latency, which rounding its input would add to.
constexpr bool MatVecUsesHalves(const Arithmetic& die, int rows) { return die.tensor_cores && rows > 1; }
constexpr bool MatVecUsesHalves(const Arithmetic& die, DType type, int rows) {
  return MatVecUsesHalves(die, rows) && HasLinearCodes(type);
}

// Rows of a dense product that share the matvec's blocks, and so the unpacking of each weight.
inline constexpr int kMaxMatVecGroup = 4;
inline constexpr int kMaxHalfGroup = 2;
constexpr int MatVecGroup(int rows, bool halves) {
  return rows <= 2 ? rows : (halves ? kMaxHalfGroup : kMaxMatVecGroup);
}

// The most tokens in a batch of tiles: in float32, and in the smallest and the largest kernel for tensor
// cores.
inline constexpr int kFloatTileTokens = 16;
inline constexpr int kLeastTileTokens = 8;
inline constexpr int kMostTileTokens = 48;

// Fewer rows of the matrix do not repay its expansion, and nor do fewer rows of the step, unless our kernels
// are slow with it.
inline constexpr int kMinBlasMatrixRows = 1024;
inline constexpr int kMinBlasRows = 256;

// The last rows of a dense product in floats, if they cost less in a matvec of their own than in a group or
// a batch that is not full.
constexpr int SpareRows(const Arithmetic& die, int rows) {
  if (die.tensor_cores || rows > kMaxMatVecRows) return 0;
  const int size = die.exact || rows <= kFewDenseFloatRows ? kMaxMatVecGroup : kFloatTileTokens;
  return rows > size && rows % size <= 2 ? rows % size : 0;
}

// A warp's instructions for a slab of Q3_K in tiles on tensor cores, and those that would take as long as a
// token's product with it.
inline constexpr int kHalfTileSlab = 380;
inline constexpr int kHalfTileToken = 8;

// Tiles unpack a weight once for many rows, but take further launches.
inline bool TakesMatVec(const Arithmetic& die, const ProjectOp& op, int rows) {
  if (rows > kMaxMatVecRows) return false;
  if (die.exact || rows <= kFewRows) return true;
  if (!die.tensor_cores) return rows <= kFewDenseFloatRows;
  // Fitted to times, as instructions: for a group's slab of weights, and for one of inputs in each block.
  constexpr int kGroupSlab = 515, kStagedSlab = 600;
  constexpr double kTilesUs = 7;
  const int width = SlabCount(op.targets[0].matrix);
  if (width * kMaxHalfGroup > kMaxStaged) return false;
  double slabs = 0;
  for (int i = 0; i < op.target_count; ++i) {
    const Matrix& matrix = op.targets[i].matrix;
    if (matrix.type != DType::kF32 && !HasLinearCodes(matrix.type)) return false;
    slabs += TileCount(matrix) * width;
  }
  return slabs * CeilDiv(rows, kMaxHalfGroup) * kGroupSlab +
             die.multiprocessors * width * kMaxHalfGroup * kStagedSlab <=
         slabs * (kHalfTileSlab + RoundUp(rows, 8) * kHalfTileToken) + kTilesUs * die.instructions_per_us;
}

// For a matrix that the matvec does not take.
inline Method MethodFor(const Arithmetic& die, const Matrix& matrix, int rows) {
  if (matrix.type == DType::kF32) return Method::kFloatBlas;
  const bool slow = !die.tensor_cores && (die.half_blas || !IsQuantized(matrix.type));
  if (matrix.rows >= kMinBlasMatrixRows && rows >= (slow ? kMaxMatVecRows + 1 : kMinBlasRows))
    return die.half_blas ? Method::kHalfBlas : Method::kFloatBlas;
  return die.tensor_cores ? Method::kHalfTiles : Method::kFloatTiles;
}

// How many experts the rows choose among them, if at random.
inline double ChosenExperts(int experts, int used, int rows) {
  return experts * (1 - std::pow(1 - static_cast<double>(used) / experts, rows));
}

// A half of a mixture of experts, whose matrices all take the same kernels.
struct ExpertsWork {
  Matrix routed;
  int matrices;  // Like that one.
  int used;
  bool has_f32;
  double tiles_us;  // What the launches around the tiles take.
};

// The matvec reads an expert for each row that chose it. Tiles read it once, but take more launches and, in
// float32, more instructions to unpack it.
inline Method MethodFor(const Arithmetic& die, const ExpertsWork& work, int rows) {
  const bool halves = die.tensor_cores && !work.has_f32;
  const Method tiles = halves ? Method::kHalfTiles : Method::kFloatTiles;
  if (rows > kMaxMatVecRows) return tiles;
  if (die.exact || rows <= (halves ? kFewRows : kFewFloatRows)) return Method::kMatVec;
  constexpr double kMatVecSlab = 340, kFloatSlab = 600, kFloatToken = 140, kHalfSlab = 400;  // Instructions.
  const double slabs = static_cast<double>(work.matrices) * TileCount(work.routed) * SlabCount(work.routed);
  const auto microseconds = [&](double reads, double instructions) {
    return slabs * std::max(reads * static_cast<double>(SlabBytes(work.routed.type)) / die.bytes_per_us,
                            instructions / die.instructions_per_us);
  };
  const double pairs = rows * work.used;
  const double experts = ChosenExperts(work.routed.count, work.used, rows);
  const double tiles_us =
      work.tiles_us +
      microseconds(experts, halves ? experts * kHalfSlab : experts * kFloatSlab + pairs * kFloatToken);
  return microseconds(pairs, pairs * kMatVecSlab) <= tiles_us ? Method::kMatVec : tiles;
}

constexpr bool IsF32(const Matrix& matrix) {
  return matrix.type == DType::kF32 && matrix.rows > 0 && matrix.cols > 0;
}

inline Method MethodFor(const Arithmetic& die, const ExpertsUpOp& op, int rows) {
  const bool has_f32 = IsF32(op.gate) || IsF32(op.up) || IsF32(op.shared_gate) || IsF32(op.shared_up);
  return MethodFor(die, ExpertsWork{op.gate, 2, op.used, has_f32, /*tiles_us=*/3}, rows);
}

inline Method MethodFor(const Arithmetic& die, const ExpertsDownOp& op, int rows) {
  return MethodFor(
      die, ExpertsWork{op.down, 1, op.used, IsF32(op.down) || IsF32(op.shared_down), /*tiles_us=*/12}, rows);
}

// For a run of so many tokens.
constexpr bool TakesChunkedDelta(const Arithmetic& die, int rows) {
  return die.tensor_cores && rows > kMaxBatchRows;
}

// An op's targets, by the form in which they take its input.
struct ProjectParts {
  ProjectParts(const Arithmetic& die, const ProjectOp& op, int rows) : matvec(op), floats(op), halves(op) {
    matvec.target_count = floats.target_count = halves.target_count = 0;
    const bool all_few = TakesMatVec(die, op, rows);
    for (int i = 0; i < op.target_count; ++i) {
      const Matrix& matrix = op.targets[i].matrix;
      const bool few = all_few || (matrix.type == DType::kF32 && rows <= kMaxMatVecRows);
      ProjectOp& part = few ? matvec : (UsesHalves(MethodFor(die, matrix, rows)) ? halves : floats);
      part.targets[part.target_count++] = op.targets[i];
    }
  }
  ProjectOp matvec, floats, halves;
};

}  // namespace tandem::cuda

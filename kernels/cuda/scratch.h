// How each op divides its scratch memory. Launchers take their addresses from here and the footprint
// its sizes, so the two cannot disagree.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/base/arena.h"
#include "kernels/cuda/method.h"
#include "kernels/footprint.h"

namespace tandem::cuda {

// Weights are expanded for cuBLAS this many rows at a time: up to 64 MiB, in even pieces.
inline int ExpandedRows(const Matrix& matrix, bool halves) {
  const int most = std::max(1, 4096 * (halves ? 2 : 1) / SlabCount(matrix));
  const int tiles = CeilDiv(TileCount(matrix), CeilDiv(TileCount(matrix), most));
  return std::min({most, RoundUp(tiles, 16), TileCount(matrix)}) * kSlabRows;
}

// Rows of an Input, padded with zeros to whole slabs. They are floats, or halves in the order of halves.cuh.
struct PreparedInput {
  PreparedInput() = default;
  PreparedInput(Arena& arena, size_t rows, int cols)
      : values(arena.Take<float>(rows * RoundUp(cols, kSlabCols))), divisors(arena.Take<float>(rows)) {}
  void* values = nullptr;
  float* divisors = nullptr;  // What each row of halves has been divided by.
};

struct ProjectScratch {
  static constexpr int kMaxSplits = 16;  // Of a matrix's columns, among the blocks of a product by tiles.

  static size_t PartialFloats(const Matrix& matrix, int rows) {
    return std::min(size_t{1} << 21, static_cast<size_t>(kMaxSplits) * rows * matrix.rows);
  }

  ProjectScratch(Arena& arena, const ProjectOp& op, int rows)
      : input(arena, rows, op.targets[0].matrix.cols) {
    size_t floats = 0;
    for (int i = 0; i < op.target_count; ++i)
      floats = std::max(floats, PartialFloats(op.targets[i].matrix, rows));
    partials = arena.Take<float>(floats);
    size_t bytes = 0;
    for (int i = 0; i < op.target_count && rows > kMaxMatVecRows; ++i) {
      const Matrix& matrix = op.targets[i].matrix;
      if (matrix.type == DType::kF32 || matrix.rows < kMinBlasMatrixRows) continue;
      const size_t col_bytes = std::max(4 * ExpandedRows(matrix, false), 2 * ExpandedRows(matrix, true));
      bytes = std::max(bytes, col_bytes * SlabCount(matrix) * kSlabCols);
    }
    expanded = arena.Take<std::byte>(bytes);
  }
  PreparedInput input;
  float* partials;  // [split][row][width], of a target that is multiplied alone.
  std::byte* expanded;
};

// A pair is one of a row's choices, numbered row * used + slot. A batch is pairs of one expert.
struct alignas(16) ExpertBatch {
  int32_t expert;
  int32_t first;  // Into ExpertOrder::pairs.
  int32_t pairs;  // 0 in the batches past the last.
};

struct ExpertOrder {
  static constexpr int MostBatches(int experts, int pairs, int batch_tokens) {
    return std::min(pairs, pairs / batch_tokens + experts);
  }

  ExpertOrder() = default;
  ExpertOrder(Arena& arena, int experts, int pair_count)
      : pairs(arena.Take<int32_t>(pair_count)),
        batches(arena.Take<ExpertBatch>(MostBatches(experts, pair_count, kLeastTileTokens))) {}
  int32_t* pairs = nullptr;  // Sorted by expert.
  ExpertBatch* batches = nullptr;
};

struct ExpertsUpScratch {
  ExpertsUpScratch(Arena& arena, const ExpertsUpOp& op, int rows)
      : order(arena, op.gate.count, rows * op.used),
        input(arena, rows, std::max(op.gate.cols, op.shared_gate.cols)) {}
  ExpertOrder order;
  PreparedInput input;
};

struct ExpertsDownScratch {
  ExpertsDownScratch(Arena& arena, const ExpertsDownOp& op, size_t rows)
      : order(arena, op.down.count, static_cast<int>(rows) * op.used),
        hidden(arena, rows * op.used, op.down.cols),
        shared_hidden(arena, rows, op.shared_down.cols),
        routed(arena.Take<float>(rows * op.used * op.down.rows)),
        shared(arena.Take<float>(rows * op.shared_down.rows)) {}
  ExpertOrder order;
  PreparedInput hidden, shared_hidden;
  float* routed;  // [pair][width].
  float* shared;
};

// For runs of several rows.
struct DeltaScratch {
  static constexpr int kChunk = 16;                   // Tokens.
  static constexpr int kRateFloats = 2 * kChunk + 2;  // For a token of a chunk. Token by token, two are used.

  DeltaScratch(Arena& arena, const DeltaOp& op, size_t rows)
      : keys(arena.Take<float>(RoundUp(rows, kChunk) * op.key_heads * 2 * kMaxDeltaHeadDim)),
        norms(arena.Take<float>(rows * op.key_heads * 4)),
        rates(arena.Take<float>(RoundUp(rows, kChunk) * op.value_heads * kRateFloats)) {}
  float* keys;   // By row or chunk, and key head: the convolved queries and keys, padded with zeros.
  float* norms;  // Likewise.
  float* rates;  // By row or chunk, and value head.
};

struct AttentionScratch {
  static constexpr int kQueriesPerWarp = 8;
  // Keys are split only as long as the queries' partial results are no more than this.
  static constexpr int MostPartials(int head_dim) { return (1 << 22) / RoundUp(head_dim, 128); }

  AttentionScratch(Arena& arena, const AttentionOp& op, size_t rows)
      : queries(arena.Take<float>(rows * op.heads * op.head_dim)),
        divisors(arena.Take<float>(rows * op.heads)),
        sums(arena.Take<float>(static_cast<size_t>(MostPartials(op.head_dim)) * op.head_dim)),
        stats(arena.Take<float>(static_cast<size_t>(MostPartials(op.head_dim)) * 2)) {}
  float* queries;   // Normalised, rotated and scaled. For tensor cores they are halves,
  float* divisors;  // each divided by this.
  float* sums;      // [row][head][split][head_dim].
  float* stats;     // [row][head][split]: the largest score, and the sum of exponentials relative to it.
};

struct CandidatesScratch {
  static constexpr int kSegments = 1024;
  static constexpr int kAdjustThreads = 4096;  // For each row.
  CandidatesScratch(Arena& arena, size_t rows) : maxima(arena.Take<uint32_t>(rows * kSegments)) {}
  uint32_t* maxima;
};

inline constexpr size_t kBlasWorkspaceBytes = size_t{32} << 20;
inline constexpr size_t kUploadPieceBytes = size_t{16} << 20;

// No call tells the size of a context. Most of it is stack space for every thread of the card.
constexpr size_t ContextBytes(int card_sms) { return (size_t{64} << 20) + card_sms * (size_t{7} << 19); }

// DieInfo::overhead_bytes, for one of `sharers` dies of a card.
constexpr size_t OverheadBytes(int card_sms, size_t sharers) {
  constexpr size_t kLibraryBytes = size_t{96} << 20;  // cuBLAS's own, kernels and graphs.
  return ContextBytes(card_sms) / sharers + kLibraryBytes + kBlasWorkspaceBytes + kUploadPieceBytes;
}

const Footprint& CudaFootprint();

}  // namespace tandem::cuda

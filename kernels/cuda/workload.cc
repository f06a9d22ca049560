// Instructions are per warp, counted in the sm_37 machine code of CUDA 11.8. Newer cards' differ by a few
// percent. Most counts are generated, into kepler_counts.h.
#include "kernels/cuda/workload.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "kernels/cuda/kepler_counts.h"
#include "kernels/cuda/scratch.h"

namespace tandem::cuda {
namespace {

static_assert(std::size(kTypeCounts) == std::size(kDTypes));

// Around the matvec's loop. tools/checks/issued.py compares whole launches with the K80 build's.
constexpr int kWarpsPerBlock = 16;
constexpr int kBlocksPerSm = 3;
constexpr int kEveryWarp = 190;   // Entry, dispatch and exit.
constexpr int kLaterRound = 110;  // Likewise, between two rounds of a block.
constexpr int kListItems = 130;   // For 32 slabs.
constexpr int kWriteRows = 200;   // For two tiles.
constexpr int kStageSlab = 125;   // And as many again for a gate.
constexpr int kChoose = 600;

// Tiles. A warp takes two in float32.
constexpr int kFloatTileToken = 8 * 17;  // For each eight columns, a load and 16 multiply-adds.

// Attention on tensor cores, and the delta rule in chunks, as the instructions that would take as long.
constexpr double kHalfAttendElement = 1.0 / 70;  // For a query, a key and a dimension.
constexpr int kDeltaTileChunk = 2500;            // For 16 rows of the state.

constexpr double kFloat = sizeof(float);

TypeCounts CountsOf(DType type) {
  return *std::find_if(std::begin(kTypeCounts), std::end(kTypeCounts),
                       [&](const TypeCounts& counts) { return counts.type == type; });
}

AttendCounts AttendCountsOf(int head_dim) {
  return *std::find_if(std::begin(kAttendCounts), std::end(kAttendCounts) - 1,
                       [&](const AttendCounts& counts) { return 32 * counts.dims >= head_dim; });
}

double Slabs(const Matrix& matrix) { return CeilDiv(matrix.rows_in_range(), kSlabRows) * SlabCount(matrix); }
double Bytes(const Matrix& matrix) { return Slabs(matrix) * static_cast<double>(SlabBytes(matrix.type)); }

// A matrix of a decode step's product, and how many of its experts a row uses, if it is routed.
struct Factor {
  Matrix matrix;
  int used = 0;
};

class Workload {
 public:
  Workload(const StepShape& step, const DieInfo& die)
      : step_(step), die_(die), arithmetic_(Arithmetic::Of(die)), rows_(step.rows) {}

  std::vector<KernelWork> kernels;

  void Add(const ProjectOp& op) {
    if (const int spare = SpareRows(arithmetic_, step_.rows); spare > 0) {
      for (const int rows : {step_.rows - spare, spare}) {
        StepShape part = step_;
        part.rows = rows;
        for (const KernelWork& kernel : WorkloadOf(op, part, die_)) kernels.push_back(kernel);
      }
      return;
    }
    const ProjectParts parts(arithmetic_, op, step_.rows);
    if (parts.matvec.target_count > 0) {
      std::vector<Factor> factors;
      for (int i = 0; i < parts.matvec.target_count; ++i) factors.push_back({parts.matvec.targets[i].matrix});
      const Matrix& first = parts.matvec.targets[0].matrix;
      AddMatVec(MatVecGroup(step_.rows, MatVecUsesHalves(arithmetic_, first.type, step_.rows)), op.input.kind,
                SlabCount(first), factors);
    }
    AddProducts(parts.floats);
    AddProducts(parts.halves);
    if (op.cap > 0) AddElementWise(2.0 * op.targets[0].matrix.rows);
  }

  void Add(const ExpertsUpOp& op) {
    const int cols = std::max(op.gate.cols, op.shared_gate.cols);
    const std::vector<Factor> factors = {
        {op.gate, op.used}, {op.up, op.used}, {op.shared_gate}, {op.shared_up}};
    if (const Method method = MethodFor(arithmetic_, op, step_.rows); method != Method::kMatVec) {
      if (step_.rows > kMaxBatchRows) kernels.push_back({0, rows_ * op.gate.count * kFloat, rows_ * kChoose});
      AddElementWise(3.0 * cols);
      return AddTiles(factors, UsesHalves(method));
    }
    AddMatVec(1, op.input.kind, CeilDiv(cols, kSlabCols), factors);
    kernels.back().instructions += Blocks(step_.rows) * 2 * kChoose;
  }

  void Add(const ExpertsDownOp& op) {
    const std::vector<Factor> factors = {{op.down, op.used}, {op.shared_down}};
    if (const Method method = MethodFor(arithmetic_, op, step_.rows); method != Method::kMatVec) {
      AddElementWise(3.0 * (op.used * op.down.cols + op.shared_down.cols));
      AddTiles(factors, UsesHalves(method));
      return AddElementWise((op.used + 3.0) * op.down.rows);
    }
    const int routed_slabs = op.used * SlabCount(op.down);
    const int shared_slabs = SlabCount(op.shared_down);
    if (op.down.cols > 0 && op.shared_down.cols > 0 && op.down.type != op.shared_down.type) {
      AddMatVec(1, op.activation, routed_slabs, {factors[0]}, /*summed=*/true);
      AddMatVec(1, op.activation, shared_slabs, {factors[1]});
    } else {
      AddMatVec(1, op.activation, routed_slabs + shared_slabs, factors, /*summed=*/true);
    }
  }

  void Add(const AttentionOp& op) {
    const double heads = op.heads + op.kv_heads;
    kernels.push_back(
        {0, rows_ * (heads + op.kv_heads) * 2 * op.head_dim * kFloat, rows_ * heads * kPrepareHead});
    if (op.heads == 0) return;

    // A warp takes eight queries of one KV head, four keys at a time.
    const AttendCounts attend = AttendCountsOf(op.head_dim);
    const int run_rows = step_.single_rows || step_.rows <= kMaxBatchRows ? 1 : step_.rows;
    const double groups =
        rows_ / run_rows * op.kv_heads *
        CeilDiv(run_rows * std::min(op.group_size, op.heads), AttentionScratch::kQueriesPerWarp);
    const double splits = std::max(1.0, std::floor(8 * die_.multiprocessors / groups));
    const double depth = op.window > 0 ? std::min<double>(step_.depth, op.window) : step_.depth;
    const double warps = groups * std::min(splits, std::ceil(depth / 8));
    const double cache_bytes = 2.0 * static_cast<double>(RowBytes(op.cache_type, op.head_dim)) * op.kv_heads *
                               depth * rows_ / run_rows;
    const double attending = die_.tensor_cores && op.cache_type != DType::kF32
                                 ? rows_ * op.heads * depth * op.head_dim * kHalfAttendElement
                                 : groups * std::ceil(depth / 4) * attend.keys + warps * attend.warp;
    kernels.push_back({0, cache_bytes + 3 * rows_ * op.heads * op.head_dim * kFloat, attending});
    if (splits == 1) return;
    kernels.push_back({0, warps * AttentionScratch::kQueriesPerWarp * op.head_dim * kFloat,
                       rows_ * op.heads * CeilDiv(op.head_dim, 32) * 8 * kJoinWarp});
  }

  void Add(const DeltaOp& op) {
    const double state_bytes = 2.0 * op.value_heads * op.head_dim * op.head_dim * kFloat;
    const double row_bytes = (op.channels() + op.value_heads * op.head_dim) * kFloat;
    if (step_.single_rows) {
      kernels.push_back({0, rows_ * (state_bytes + row_bytes + 2.0 * op.taps * op.channels() * kFloat),
                         rows_ * op.value_heads * kWarpsPerBlock * kDeltaDecodeWarp});
      return;
    }
    const double chunks = CeilDiv(step_.rows, DeltaScratch::kChunk);
    kernels.push_back({0, 2 * rows_ * op.channels() * kFloat, chunks * op.channels() / 32 * kDeltaConvolve});
    const double state_rows = op.value_heads * op.head_dim;
    kernels.push_back({0, state_bytes + rows_ * row_bytes,
                       TakesChunkedDelta(arithmetic_, step_.rows)
                           ? state_rows / 16 * chunks * kDeltaTileChunk
                           : state_rows / 8 * (rows_ * kDeltaToken + chunks * kDeltaChunk)});
  }

  void Add(const CandidatesOp& op) {
    AddElementWise(CandidatesScratch::kAdjustThreads);
    AddElementWise(op.width);
    AddElementWise(CandidatesScratch::kSegments);
  }

  void Add(const NormOp& op) { AddElementWise(4.0 * op.width); }
  void Add(const ClearOp& op) { AddElementWise(op.width); }

  template <typename Exchange>
  void Add(const Exchange& /*op*/) {}

 private:
  // Of a matvec with so many groups of rows.
  double Blocks(int groups) const { return std::max(die_.multiprocessors * kBlocksPerSm, 2 * groups); }

  // Each group of rows is taken to read its weights for itself. The products of `summed` factors make one
  // result. On tensor cores, a group takes about as long as one row does in floats.
  void AddMatVec(int group, Input::Kind kind, int input_slabs, const std::vector<Factor>& factors,
                 bool summed = false) {
    const int groups = CeilDiv(step_.rows, group);
    const double blocks = Blocks(groups);
    const double staging = kStageSlab * (kind == Input::kPlain || kind == Input::kRmsNorm ? 1 : 2);
    KernelWork product = {0, 2 * rows_ * input_slabs * kSlabCols * kFloat,
                          blocks * (kWarpsPerBlock * kEveryWarp + input_slabs * group * staging)};
    double results = 0;
    double slabs = 0;
    for (const auto& [matrix, used] : factors) {
      const double times = groups * std::max(used, 1);
      product.weight_bytes += times * Bytes(matrix);
      const int per_slab =
          CountsOf(matrix.type)
              .multiply[MatVecUsesHalves(arithmetic_, matrix.type, step_.rows) ? 0 : group / 2];
      product.instructions += times * Slabs(matrix) * (per_slab + kListItems / 32.0);
      results += times * matrix.rows_in_range();
      slabs += times * Slabs(matrix);
    }
    if (summed) results = static_cast<double>(groups) * factors[0].matrix.rows_in_range();
    product.other_bytes += results * group * kFloat;
    const double later_rounds = std::floor(slabs * group / blocks / kRoundSlabs);
    product.instructions += results / 32 * kWriteRows + later_rounds * blocks * kWarpsPerBlock * kLaterRound;
    kernels.push_back(product);
  }

  // A kernel that moves so many floats for each row.
  void AddElementWise(double floats) { kernels.push_back({0, rows_ * floats * kFloat}); }

  // Of one of ProjectParts, other than the matvec's.
  void AddProducts(const ProjectOp& op) {
    if (op.target_count == 0) return;
    AddElementWise(3.0 * op.targets[0].matrix.cols);
    std::vector<Factor> tiled;
    Method method = Method::kMatVec;
    for (int i = 0; i < op.target_count; ++i) {
      const Matrix& matrix = op.targets[i].matrix;
      method = MethodFor(arithmetic_, matrix, step_.rows);
      UsesBlas(method) ? AddExpanded(matrix, UsesHalves(method)) : tiled.push_back({matrix});
    }
    if (!tiled.empty()) AddTiles(tiled, UsesHalves(method));
  }

  void AddExpanded(const Matrix& matrix, bool halves) {
    if (matrix.rows == 0 || matrix.cols == 0) return;
    const bool expands = matrix.type != DType::kF32;
    const int pieces = expands ? CeilDiv(matrix.rows, ExpandedRows(matrix, halves)) : 1;
    const double weights = static_cast<double>(matrix.rows) * matrix.cols / pieces;
    const double bytes = weights * (halves ? kFloat / 2 : kFloat);
    const double activations = rows_ * (matrix.cols + static_cast<double>(matrix.rows) / pieces) * kFloat;
    for (int piece = 0; piece < pieces; ++piece) {
      if (expands)
        kernels.push_back(
            {Bytes(matrix) / pieces, bytes, Slabs(matrix) / pieces * CountsOf(matrix.type).expand});
      kernels.push_back({expands ? 0 : bytes, activations + (expands ? bytes : 0), 0, 2 * weights * rows_});
    }
  }

  // Tokens are taken to choose their experts evenly and at random.
  void AddTiles(const std::vector<Factor>& factors, bool halves) {
    KernelWork work;
    for (const auto& [matrix, used] : factors) {
      if (matrix.rows == 0 || matrix.cols == 0) continue;
      const double pairs = rows_ * std::max(used, 1);
      const double chosen = used > 0 ? ChosenExperts(matrix.count, used, step_.rows) : 1;
      const auto runs_of = [&, routed = used > 0](double size) {
        return routed ? std::max(chosen, (pairs + chosen * (size - 1) / 2) / size) : std::ceil(pairs / size);
      };
      const double batches = runs_of(halves ? kMostTileTokens : kFloatTileTokens);
      const TypeCounts counts = CountsOf(matrix.type);
      work.weight_bytes += batches * Bytes(matrix);
      work.other_bytes += pairs * (matrix.rows + matrix.cols) * kFloat;
      work.instructions +=
          halves ? Slabs(matrix) * (batches * kHalfTileSlab + 8 * runs_of(8) * kHalfTileToken)
                 : Slabs(matrix) * (batches * counts.tile_slab + 3 * runs_of(3) * kFloatTileToken) +
                       batches * TileCount(matrix) * counts.tile_rest;
    }
    kernels.push_back(work);
  }

  const StepShape& step_;
  const DieInfo& die_;
  const Arithmetic arithmetic_;
  const double rows_;
};

}  // namespace

std::vector<KernelWork> WorkloadOf(const Op& op, const StepShape& step, const DieInfo& die) {
  Workload workload(step, die);
  std::visit([&](const auto& known) { workload.Add(known); }, op);
  return std::move(workload.kernels);
}

}  // namespace tandem::cuda

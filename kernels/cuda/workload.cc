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

// A batch's kernels.
constexpr int kBatchWarps = 8;  // Of a block, which share the staging of their inputs.
constexpr int kAddRows = 150;   // For two tiles.

// Prefill's experts take 16 tokens per pass over a slab, in groups of 8.
constexpr int kExpertGroup = 8 * 16 * 9;  // For each token and four columns, a load and 8 multiply-adds.

// A block, for 32 rows and 16 tokens. Of its 9 warps, 8 have rows.
constexpr int kDeltaPrefillChunk = 9 * kDeltaChunk + 16 * kDeltaNorms + 8 * 16 * kDeltaToken;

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
  Workload(const StepShape& step, const DieInfo& die) : step_(step), die_(die), rows_(step.rows) {}

  std::vector<KernelWork> kernels;

  void Add(const ProjectOp& op) {
    const int cols = op.targets[0].matrix.cols;
    if ((step_.rows <= 4)) {
      std::vector<Factor> factors;
      for (int i = 0; i < op.target_count; ++i) factors.push_back({op.targets[i].matrix});
      AddMatVec(op.input.kind, SlabCount(op.targets[0].matrix), factors);
      return;
    }
    AddInput(op.input.kind, cols);
    for (int i = 0; i < op.target_count; ++i) {
      if (op.targets[i].bias != nullptr) AddElementWise(op.targets[i].matrix.rows);
      AddDense(op.targets[i].matrix);
    }
  }

  void Add(const ExpertsUpOp& op) {
    const int cols = std::max(op.gate.cols, op.shared_gate.cols);
    if ((step_.rows <= 4)) {
      if (step_.rows > 1) AddChoose(op);
      AddMatVec(op.input.kind, CeilDiv(cols, kSlabCols),
                {{op.gate, op.used}, {op.up, op.used}, {op.shared_gate}, {op.shared_up}});
      if (step_.rows == 1) kernels.back().instructions += Blocks() * 2 * kChoose;
      return;
    }
    AddInput(op.input.kind, cols);
    AddChoose(op);
    if (op.gate.rows > 0) AddElementWise(4.0 * op.used);  // The sort.
    for (const Matrix* routed : {&op.gate, &op.up}) AddRouted(*routed, op.used);
    for (const Matrix* shared : {&op.shared_gate, &op.shared_up}) AddDense(*shared);
  }

  void Add(const ExpertsDownOp& op) {
    const int routed_slabs = op.used * SlabCount(op.down);
    if ((step_.rows <= 4)) {
      const bool apart = op.down.cols > 0 && op.shared_down.cols > 0 && op.down.type != op.shared_down.type;
      const int shared_slabs = SlabCount(op.shared_down);
      if (apart) {
        AddMatVec(Input::kSwiGlu, routed_slabs, {{op.down, op.used}}, /*summed=*/true);
        AddMatVec(Input::kSwiGlu, shared_slabs, {{op.shared_down}});
      } else {
        AddMatVec(Input::kSwiGlu, routed_slabs + shared_slabs, {{op.down, op.used}, {op.shared_down}},
                  /*summed=*/true);
      }
      return;
    }
    if (op.down.cols > 0) {
      AddInput(Input::kSwiGlu, op.used * op.down.cols);
      AddElementWise(4.0 * op.used);
      AddRouted(op.down, op.used);
    }
    if (op.shared_down.cols > 0) {
      AddInput(Input::kSwiGlu, op.shared_down.cols);
      AddDense(op.shared_down);
    }
    AddElementWise((op.used + 3.0) * op.down.rows);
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
    const double warps = groups * std::min(splits, std::ceil(step_.depth / 8));
    const double cache_bytes = 2.0 * static_cast<double>(RowBytes(op.cache_type, op.head_dim)) * op.kv_heads *
                               step_.depth * rows_ / run_rows;
    kernels.push_back({0, cache_bytes + 3 * rows_ * op.heads * op.head_dim * kFloat,
                       groups * std::ceil(step_.depth / 4) * attend.keys + warps * attend.warp});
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
    const double blocks = op.value_heads * CeilDiv(op.head_dim, 32);
    kernels.push_back(
        {0, state_bytes + rows_ * row_bytes, blocks * CeilDiv(step_.rows, 16) * kDeltaPrefillChunk});
    kernels.push_back({0, 2.0 * op.taps * op.channels() * kFloat});
  }

  void Add(const CandidatesOp& op) {
    AddElementWise(CandidatesScratch::kAdjustThreads);
    AddElementWise(op.width);
    AddElementWise(CandidatesScratch::kSegments);
  }

  void Add(const ClearOp& op) { AddElementWise(op.width); }

  template <typename Exchange>
  void Add(const Exchange& /*op*/) {}

 private:
  double Blocks() const { return die_.multiprocessors * kBlocksPerSm; }

  void AddChoose(const ExpertsUpOp& op) {
    kernels.push_back({0, rows_ * op.gate.count * kFloat, rows_ * kChoose});
  }

  // Rows are taken to choose their experts at random. What a batch saves by unpacking a code once is left
  // out. The products of `summed` factors make one result.
  void AddMatVec(Input::Kind kind, int input_slabs, const std::vector<Factor>& factors, bool summed = false) {
    const bool is_batch = step_.rows > 1;
    const double staging = kStageSlab * (kind == Input::kSwiGlu || kind == Input::kGatedHeadNorm ? 2 : 1);
    KernelWork product = {0, rows_ * input_slabs * kSlabCols * 2 * kFloat,
                          Blocks() * (kWarpsPerBlock * kEveryWarp + (is_batch ? 0 : input_slabs * staging))};
    double results = 0;
    double slabs = 0;
    for (const auto& [matrix, used] : factors) {
      const double times = rows_ * std::max(used, 1);
      const double unchosen = used > 0 ? std::pow(1 - static_cast<double>(used) / matrix.count, rows_) : 0;
      product.weight_bytes += (used > 0 ? matrix.count : 1) * (1 - unchosen) * Bytes(matrix);
      product.instructions +=
          times * Slabs(matrix) *
          (CountsOf(matrix.type).multiply + (is_batch ? staging / kBatchWarps : kListItems / 32.0));
      results += times * matrix.rows_in_range();
      slabs += times * Slabs(matrix);
    }
    if (summed && !is_batch) results = factors[0].matrix.rows_in_range();
    product.other_bytes += results * kFloat;
    if (!is_batch) {
      const double later_rounds = std::floor(slabs / Blocks() / kRoundSlabs);
      product.instructions +=
          results / 32 * kWriteRows + later_rounds * Blocks() * kWarpsPerBlock * kLaterRound;
    }
    kernels.push_back(product);
    if (is_batch) kernels.push_back({0, 2 * results * kFloat, results / 32 * kAddRows});
  }

  // A kernel that moves so many floats for each row.
  void AddElementWise(double floats) { kernels.push_back({0, rows_ * floats * kFloat}); }

  void AddInput(Input::Kind kind, int cols) {
    if (kind != Input::kPlain) AddElementWise(3.0 * cols);
  }

  void AddDense(const Matrix& matrix) {
    if (matrix.rows == 0 || matrix.cols == 0) return;
    const bool expands = matrix.type != DType::kF32;
    const int pieces = expands ? CeilDiv(matrix.rows, ExpandedRows(matrix, false)) : 1;
    const double weights = static_cast<double>(matrix.rows) * matrix.cols / pieces;
    const double activations = rows_ * (matrix.cols + static_cast<double>(matrix.rows) / pieces) * kFloat;
    for (int piece = 0; piece < pieces; ++piece) {
      if (expands) {
        kernels.push_back({Bytes(matrix) / pieces, weights * kFloat,
                           Slabs(matrix) / pieces * CountsOf(matrix.type).expand});
      }
      kernels.push_back({expands ? 0 : weights * kFloat, activations + (expands ? weights * kFloat : 0), 0,
                         2 * weights * rows_});
    }
  }

  // Tokens are taken to choose their experts evenly and at random.
  void AddRouted(const Matrix& matrix, int used) {
    if (matrix.rows == 0 || matrix.cols == 0) return;
    const double tokens = rows_ * used / matrix.count;
    const auto runs_of = [&](double size) {
      return matrix.count *
             std::min(tokens, std::max(1 - std::exp(-tokens), (tokens + (size - 1) / 2) / size));
    };
    const double passes = runs_of(die_.tensor_cores ? 48 : 16);
    const double group = die_.tensor_cores ? 100 : kExpertGroup;
    const TypeCounts counts = CountsOf(matrix.type);
    kernels.push_back(
        {passes * Bytes(matrix), rows_ * used * (matrix.rows + matrix.cols) * kFloat,
         Slabs(matrix) * (passes * (counts.expert_slab - 2 * kExpertGroup) + runs_of(8) * group) +
             passes * TileCount(matrix) * counts.expert_warp});
  }

  const StepShape& step_;
  const DieInfo& die_;
  const double rows_;
};

}  // namespace

std::vector<KernelWork> WorkloadOf(const Op& op, const StepShape& step, const DieInfo& die) {
  Workload workload(step, die);
  std::visit([&](const auto& known) { workload.Add(known); }, op);
  return std::move(workload.kernels);
}

}  // namespace tandem::cuda

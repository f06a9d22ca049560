// The operations that a die's program is made of. A backend implements them for any number of rows
// (tokens), so there is one forward pass: the one that runtime/plan/lower.cc writes.
//
// Activations are dense row-major floats, [rows][width]; a buffer starts on a 256-byte edge, a row
// anywhere. No op has an empty dimension. nvcc compiles this header too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <variant>

#include "kernels/base/dtype.h"
#include "kernels/base/token.h"

namespace tandem {

// A step of up to so many rows is short: its launches depend on no more than Step::rows and
// Step::single_rows, so a graph can hold them.
inline constexpr int kMaxBatchRows = 16;

inline constexpr int kPageTokens = 64;  // Positions in a page of the KV cache.

// A step's rows are runs: consecutive tokens of one sequence. A sequence has at most one run in a step.
struct RowInfo {
  int32_t sequence;
  int32_t position;
  int32_t run_rows = 1;  // Of the run that starts at this row; 0 in its later rows.
};

// When an op ran, in nanoseconds of its die's own clock, which may tick coarsely. An op with a folded
// all-reduce ends when its last part has been sent: the exchange lasts from then to the next op's begin.
struct OpTimes {
  uint64_t begin;
  uint64_t end;
};

// What changes from one token to the next is read from die memory, so a captured graph is never patched.
struct Step {
  int rows = 1;
  bool single_rows = true;                 // Every run has one row.
  const RowInfo* row_info = nullptr;       // [rows].
  const RowInfo* host_row_info = nullptr;  // The same in host memory, for a step that is not short.
  const uint32_t* first_tag = nullptr;     // Numbers this step's exchanges; see kernels/mailbox.h.
  std::byte* scratch = nullptr;            // Footprint::ScratchBytes of the op; holds nothing between ops.
  OpTimes* times =
      nullptr;  // In die memory. If set, Backend::Run fills it in; in short steps of single rows.

  // All its kernels have run before. If not, a launch may have to load one, and so wait for running ones.
  bool rehearsed = true;

  int rows_ahead = 0;  // Of the longest step before it, in which later stages may still be.

  constexpr bool is_short() const { return rows <= kMaxBatchRows; }
};

// `count` matrices (one per expert) of [rows = outputs][cols = inputs], in the backend's own layout.
struct Matrix {
  const std::byte* data = nullptr;
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;
  int count = 1;

  // In a short step, an op computes only these rows of each matrix, with the bits that they have in the whole
  // product and in the same places; it leaves the other outputs alone. The range may be empty. Its ends
  // are multiples of kRowCut, or lie at or past the last row. `data` may be in another die's memory.
  static constexpr int kRowCut = 16;
  int first_row = 0;
  int end_row = std::numeric_limits<int>::max();
  constexpr int rows_in_range() const { return std::max(0, std::min(rows, end_row) - first_row); }
};

// The vector that an op multiplies by: an element-wise step folded into it.
struct Input {
  enum Kind : uint8_t {
    kPlain,          // x
    kRmsNorm,        // weight * x / sqrt(mean(x^2) + eps)
    kSwiGlu,         // silu(gate) * x
    kGatedHeadNorm,  // kRmsNorm of each run of `head_dim` (weight is [head_dim]), times silu(gate)
    kGeGlu,          // gelu(gate) * x, in the tanh form
    kClampedSwiGlu,  // g * sigmoid(1.702 * g) * (clamp(x, -7, 7) + 1), where g = min(gate, 7)
  };
  Kind kind = kPlain;
  const float* x = nullptr;
  const float* gate = nullptr;
  const float* weight = nullptr;
  float eps = 0;
  int head_dim = 0;
};

inline constexpr int kNoBarrier = -1;

// out_i = matrix_i * input + bias_i for up to four matrices of one width and any mix of types.
struct ProjectOp {
  static constexpr int kMaxTargets = 4;
  struct Target {
    Matrix matrix;
    const float* bias = nullptr;  // Optional.
    float* out = nullptr;         // [rows][matrix.rows].
  };
  Input input;
  Target targets[kMaxTargets];
  int target_count = 0;
  bool accumulate = false;   // Add to `out` instead of replacing it.
  int barrier = kNoBarrier;  // An AllReduceOp of the single target, folded in. For one row, with a Mailbox.
  float cap = 0;             // If above 0, each y that is left in `out` becomes cap * tanh(y / cap).
};

// One of a token's chosen experts.
struct ExpertChoice {
  int32_t expert;
  float weight;
};

// First half of a mixture of experts. Chooses each row's `used` experts with the largest router logits
// (best first, the lower index on a tie), weighted by a softmax over the chosen; then applies their gate
// and up matrices, and the shared expert's. A die may hold no share of the routed or of the shared
// experts: those matrices then have no rows, here, and no columns in ExpertsDownOp.
struct ExpertsUpOp {
  Input input;                           // kRmsNorm.
  const float* router_logits = nullptr;  // [rows][gate.count].
  int used = 0;
  Matrix gate, up;
  Matrix shared_gate, shared_up;
  ExpertChoice* choices = nullptr;   // Out: [rows][used].
  float* gate_out = nullptr;         // [rows][used][gate.rows].
  float* up_out = nullptr;           // Likewise.
  float* shared_gate_out = nullptr;  // [rows][shared_gate.rows].
  float* shared_up_out = nullptr;    // Likewise.

  const float* gate_bias = nullptr;      // Optional: [gate.count][gate.rows].
  const float* up_bias = nullptr;        // Likewise.
  const float* expert_scales = nullptr;  // Optional: [gate.count], a factor for each expert's weight.
};

// Second half: out = sum of weight_e * down_e * (silu(gate_e) * up_e) over the choices, plus
// sigmoid(shared_logit) * shared_down * (silu(shared_gate) * shared_up).
struct ExpertsDownOp {
  const ExpertChoice* choices = nullptr;
  int used = 0;
  // down.rows is the width of `out`, and down's range of rows is that of both, even if it has no columns.
  Matrix down, shared_down;
  const float* gate = nullptr;
  const float* up = nullptr;
  const float* shared_gate = nullptr;
  const float* shared_up = nullptr;
  const float* shared_logit = nullptr;  // [rows].
  float* out = nullptr;
  bool accumulate = false;
  int barrier = kNoBarrier;  // As in ProjectOp.

  Input::Kind activation = Input::kSwiGlu;  // In place of silu(gate) * up: also kGeGlu or kClampedSwiGlu.
  const float* bias = nullptr;  // Optional: [down.count][down.rows], added to each expert's product.
};

// Normalises and rotates q and k, appends k and v to the cache, attends causally, applies the gate.
// If `k` and `v` are null, nothing is appended: an earlier op of the step has filled the same cache.
struct AttentionOp {
  int heads = 0;  // With none, it only appends to the cache.
  int kv_heads = 0;
  int head_dim = 0;
  // Query head h reads KV head (h + group_offset) / group_size. The offset is not 0 on a die whose
  // first query head is in the middle of a group.
  int group_size = 1;
  int group_offset = 0;
  bool gated = false;  // Each head of q is followed by as many gate values; out *= sigmoid(gate).

  const float* q = nullptr;       // [rows][heads][head_dim], or [rows][heads][2][head_dim] if gated.
  const float* k = nullptr;       // [rows][kv_heads][head_dim].
  const float* v = nullptr;       // Likewise.
  const float* q_norm = nullptr;  // Optional RMS norm weights, [head_dim].
  const float* k_norm = nullptr;
  float eps = 0;

  // Pair j < rope_pairs turns by position * rope_frequencies[j] radians and is scaled by rope_scale.
  // It is elements (2j, 2j + 1) if rope_adjacent, else (j, j + rope_pairs).
  const float* rope_frequencies = nullptr;
  int rope_pairs = 0;
  float rope_scale = 1;
  bool rope_adjacent = false;

  // kF16, kF32 or kQ8_0. Under kQ8_0, head_dim is a multiple of 32; each 32 elements are round(x / d) as
  // signed bytes, with d = max |x| / 127 kept as a half; and a backend may arrange the bytes of a page's head
  // as it likes.
  DType cache_type = DType::kF16;
  std::byte* k_cache = nullptr;  // In page 0: [kv_heads][kPageTokens][head_dim].
  std::byte* v_cache = nullptr;
  size_t page_bytes = 0;                // From one page to the next.
  const int32_t* page_table = nullptr;  // [sequence][table_pitch]: the page of each kPageTokens positions.
  int table_pitch = 0;

  float* out = nullptr;  // [rows][heads][head_dim].

  int window = 0;                // If above 0, a row attends only to so many positions, its own the last.
  float score_scale = 0;         // If above 0, it takes the place of 1 / sqrt(head_dim).
  bool norms_values = false;     // Each head of v gets an RMS norm without weights.
  const float* sinks = nullptr;  // Optional: [heads], a score that joins the softmax and has no value.

  // If the period is above 0, queries are multiplied by 1 + query_growth * ln(1 + floor(position / period)).
  float query_growth = 0;
  int growth_period = 0;

  constexpr size_t page_head_bytes() const { return RowBytes(cache_type, head_dim) * kPageTokens; }
};

// The gated delta rule: convolution, SiLU, q and k norms, state update and read-out. Value head h uses
// key head h % key_heads. Position 0 starts from zeros whatever `history` and `state` hold.
struct DeltaOp {
  int key_heads = 0;
  int value_heads = 0;
  int head_dim = 0;
  int taps = 0;
  float eps = 0;

  const float* qkv = nullptr;      // [rows][channels]: query, key, then value heads.
  const float* alpha = nullptr;    // [rows][value_heads].
  const float* beta = nullptr;     // Likewise.
  const float* conv = nullptr;     // [channels][taps]; the last tap takes the current token.
  const float* decay = nullptr;    // [value_heads], negative.
  const float* dt_bias = nullptr;  // [value_heads].

  float* history = nullptr;    // Of sequence 0: [taps][channels]. The qkv of position p is at p % taps.
  float* state = nullptr;      // Likewise: [value_heads][value index][key index].
  size_t sequence_floats = 0;  // From one sequence to the next, in both.
  float* out = nullptr;        // [rows][value_heads][head_dim].

  constexpr int channels() const { return (2 * key_heads + value_heads) * head_dim; }
};

// out = *scale * (addend + weight * x / sqrt(mean(x^2) + eps)): a norm that has to wait for a whole sum.
struct NormOp {
  const float* x = nullptr;  // [rows][width].
  int width = 0;
  const float* weight = nullptr;
  float eps = 0;
  const float* addend = nullptr;  // Optional: [rows][addend_pitch]. It may be `out`.
  int addend_pitch = 0;
  const float* scale = nullptr;  // Optional.
  float* out = nullptr;          // [rows][width].
};

// x = 0: the contribution of a die that has no share of a block.
struct ClearOp {
  float* x = nullptr;
  int width = 0;
};

// Adjusts each row's logits in place. Then lists, in any order, a superset of its `*wanted` largest, with
// all that tie with the last of those. A NaN counts as larger than any number.
struct CandidatesOp {
  static constexpr int kMaxWanted = kMaxCandidates;
  float* logits = nullptr;  // [rows][width].
  int width = 0;
  Token first_token = 0;  // The token of column 0.

  // In host memory: [rows][width], of which `adjustment_counts` are read. A row names a token at most once.
  LogitAdjustment* adjustments = nullptr;
  const int32_t* adjustment_counts = nullptr;  // In die memory: [rows].

  const int32_t* wanted = nullptr;  // In die memory, 1 to kMaxWanted.
  Candidate* candidates = nullptr;  // In host memory: [rows][width], of which `counts` are written.
  int32_t* counts = nullptr;        // In host memory: [rows].

  // If any bit is set, the op repeats an earlier one, whose adjustments stand. Row r has a mask if bit r is
  // set, and its logits that the mask forbids become minus infinity. Those are listed in no row.
  uint32_t masked_rows = 0;
  uint32_t* masks =
      nullptr;  // In die memory: [rows][mask_words()], from TokenMask's word of `first_token` on.

  constexpr int mask_words() const { return (first_token % 32 + width + 31) / 32; }
  constexpr bool Allows(int row, int column) const {
    const int bit = first_token % 32 + column;
    return (masked_rows >> row & 1) == 0 || (masks[row * mask_words() + bit / 32] >> (bit % 32) & 1) != 0;
  }
};

// The remaining ops are exchanges, which a Transport runs. `barrier` names one in errors.

// x = the sum of x over the die's tensor-parallel group, with the same bits on all its dies.
struct AllReduceOp {
  float* x = nullptr;
  int width = 0;
  int barrier = 0;  // Counts the group's all-reduces of one step from 0.
};

// Segments of a die's memory that travel together, as 4-byte words with their bits unchanged.
struct Message {
  static constexpr int kMaxSegments = 8;
  // `runs_per_row` runs for each row of the step (0: one run in all), `width` long and `pitch` apart.
  struct Segment {
    float* data = nullptr;
    int width = 0;
    int pitch = 0;
    int runs_per_row = 1;
    constexpr int runs(int rows) const { return runs_per_row == 0 ? 1 : runs_per_row * rows; }
  };
  Segment segments[kMaxSegments];
  int segment_count = 0;

  constexpr size_t floats(int rows) const {
    size_t total = 0;
    for (int i = 0; i < segment_count; ++i)
      total += static_cast<size_t>(segments[i].runs(rows)) * segments[i].width;
    return total;
  }
};

// Messages from one die to another arrive in order. The two ends agree on all but `data` and `pitch`.
// A send may wait for its receive, so two dies never send to each other at once.
struct SendOp {
  Message message;
  int to = 0;
  int barrier = 0;
};

struct ReceiveOp {
  Message message;
  int from = 0;
  int barrier = 0;
};

using Op = std::variant<ProjectOp, ExpertsUpOp, ExpertsDownOp, AttentionOp, DeltaOp, NormOp, ClearOp,
                        CandidatesOp, AllReduceOp, SendOp, ReceiveOp>;

constexpr bool IsExchange(const Op& op) {
  return std::holds_alternative<AllReduceOp>(op) || std::holds_alternative<SendOp>(op) ||
         std::holds_alternative<ReceiveOp>(op);
}

}  // namespace tandem

// What one die runs: a flat list of ops, and the memory that they refer to.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/base/arithmetic.h"
#include "kernels/ops.h"
#include "models/spec.h"
#include "runtime/config.h"
#include "runtime/plan/label.h"
#include "runtime/plan/placement.h"
#include "runtime/plan/ring.h"

namespace tandem {

// What the buffers are sized for.
struct Capacity {
  int context = 0;    // The most tokens in a sequence.
  int sequences = 1;  // Each has a recurrent state and a page table.
  int chunk = 0;
  DType cache_type = DType::kF16;
  int pages = 0;        // Of the KV pool.
  bool drafts = false;  // Whether steps may verify any.
  bool mtp = false;     // Whether the MTP block makes them.
  Ring ring = {};       // Without pages, windowed layers are in the pool like the others.

  // With experts in host memory: the threads that compute a die's share of them, and the rows from which a
  // step has the die fetch that share and compute it instead.
  int host_threads = 0;
  int fetch_rows = 0;

  bool fetches(int rows) const { return fetch_rows > 0 && rows >= fetch_rows; }
  int step_rows() const { return std::max(chunk, sequences); }
  int decode_rows() const { return std::min(sequences, kMaxBatchRows); }
  int short_rows() const { return std::min(step_rows(), kMaxBatchRows); }
  int candidate_rows() const { return drafts ? kHeadRows : decode_rows(); }
  int table_pitch() const { return CeilDiv(context, kPageTokens); }

  // The logits of a whole chunk would be too large, so the head takes this many rows at a time. It picks
  // candidates for candidate_rows() of them.
  static constexpr int kHeadRows = kMaxBatchRows;

  // The sequences' recurrent states, and then a spare one for each run with drafts that a short step can
  // hold.
  int states() const { return sequences + (drafts ? std::min(sequences, kMaxBatchRows / 2) : 0); }
};

// A die's memory comes in six blocks. T is their size, or their address.
template <typename T>
struct Regions {
  T weights{};
  T pages{};   // Program::kv_pools and ring_pools.
  T states{};  // [Capacity::states]: each has the recurrent state of all of the die's layers.
  T work{};
  T host{};     // Pinned on the host: a step's input on its way in, and its results.
  T experts{};  // Also on the host: the weights of HostProgram.
};

// The residual follows this directly, so one copy brings a die all that a short step needs.
struct alignas(256) StepHeader {
  uint32_t first_tag;
  int32_t wanted;
  RowInfo rows[kMaxBatchRows];
  int32_t adjustment_counts[Capacity::kHeadRows];
};

// The same buffers exist on the host, where the executor fills them, and on the die.
struct StepInput {
  StepHeader* header = nullptr;
  float* residual = nullptr;
  RowInfo* long_rows = nullptr;  // Of a step that is not short.
  int32_t* page_table = nullptr;
  int32_t* ring_table = nullptr;  // The same for the rings, if there are any. It never changes.

  // Only if the layers have inputs of their own: each token's row of the two embeddings, scaled.
  float* embeddings = nullptr;
  float* layer_embeddings = nullptr;
};

// A weight's piece, and where it goes: in the backend's layout if it is a matrix, else as floats.
struct WeightLoad {
  WeightId weight = kAbsent;
  Shard shard;
  Matrix destination;
};

// One attention layer's part of every page. Layers lie apart, since a GPU would have to translate an address
// afresh for each page if they were interleaved.
struct KvPool {
  std::byte* first;
  size_t page_bytes;
};

// The MTP block. Each die with a share of the head has all of it, so it needs no exchange. Its keys and
// values for a token lie at that token's position, and so depend on no later token, as sharing a page
// requires.
struct MtpProgram {
  // One of these comes first, and makes the state that a row follows: from a residual of the model, which is
  // to be put in as `x`, or from that of the last draft.
  NormOp after_model, after_draft;
  std::vector<Op> draft;   // From that and `embeddings` to the candidates.
  std::vector<Op> follow;  // Only as far as the keys and values.

  float* embeddings = nullptr;  // [rows][width].
  float* last = nullptr;        // [width], in sequence 0's recurrent state: the residual at its last token.
};

// As the other end of a SendOp or a ReceiveOp, whose `barrier` then is an index into HostProgram::layers.
inline constexpr int kHost = -1;

// One layer's routed experts in host memory, in the CPU's layout.
struct HostLayer {
  // For host threads. The die sends the residual and the router's logits, and receives `result`, to which it
  // adds its shared expert.
  Message inputs;
  ExpertsUpOp up;
  ExpertsDownOp down;
  const float* result = nullptr;

  // Gate, up and down: on the host, and on a die that has fetched them.
  std::array<Matrix, 3> held() const { return {up.gate, up.up, down.down}; }
  std::array<Matrix, 3> fetched;
};

struct HostProgram {
  std::vector<HostLayer> layers;
  std::vector<WeightLoad> loads;
  std::byte* scratch = nullptr;

  // Program::layers for a step that fetches. The die receives each layer's weights, and no result.
  std::vector<Op> fetching;
  std::vector<Label> fetching_labels;
  // In die memory. A layer's three matrices arrive here while those before are at work.
  std::array<std::byte*, 3> inboxes = {};
};

struct Program {
  // From the residual that the host or the stage before gives, to the one that this stage leaves or sends.
  std::vector<Op> layers;
  // The same for a short step. If it may have drafts, each delta layer's inputs lie in buffers of their own,
  // which outlast the step.
  std::vector<Op> short_layers;
  std::vector<Op> rollback;  // Its DeltaOps in that case, which run again for the rows before a wrong draft.
  // For a short step in which every run is one row and wants a prediction: `layers`, followed by the head and
  // the candidates. Under streaming it also has the die's part of the other die's ops.
  std::vector<Op> decode;
  std::vector<Label> layer_labels;  // One for each op.
  std::vector<Label> decode_labels;
  bool takes_embedding = false;
  int all_reduces = 0;
  size_t message_floats = 0;  // At least the largest message that it sends or takes for helping.

  ProjectOp head;  // Residual to this die's logits. No targets if it has no share of the vocabulary.
  CandidatesOp candidates;
  float* gathered = nullptr;  // For rows of the residual that go to the head, but do not lie side by side.
  float* host_logits = nullptr;
  uint32_t* host_masks = nullptr;  // On their way to CandidatesOp::masks.

  std::optional<MtpProgram> mtp;
  HostProgram host;  // It has no layers if all of the die's weights are on the die.

  StepInput input;
  StepInput host_input;
  std::byte* scratch = nullptr;

  std::vector<WeightLoad> loads;
  Capacity capacity;
  std::vector<KvPool> kv_pools;
  size_t page_bytes = 0;   // Of one page, over those.
  size_t state_bytes = 0;  // Of one sequence.
  std::vector<KvPool> ring_pools;
  size_t ring_page_bytes = 0;
  Regions<size_t> bytes;
};

}  // namespace tandem

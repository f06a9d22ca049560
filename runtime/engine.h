// A model loaded on its dies: tokens in, logits out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/progress.h"
#include "kernels/base/token_mask.h"
#include "kernels/die_info.h"
#include "models/checkpoint.h"
#include "runtime/config.h"
#include "runtime/trace/trace.h"

namespace tandem {

class SequenceStore;
class StepRunner;

struct DieUsage {
  DieInfo die;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;        // The KV pool, and the rings and recurrent states of all sequences.
  size_t work_bytes = 0;         // Activations, scratch and the transport's buffers.
  size_t total_bytes = 0;        // With the driver's and the libraries' own, as planned.
  std::string pci_address = {};  // As "0000:04:00.0". Empty for a CPU die; partitions have their GPU's.

  // Only when recording: its plain rate of reading, measured at start-up with all dies reading at once.
  std::optional<double> memory_gb_per_s = {};

  std::optional<int> rank = {};  // The process that has it, if there are several.
};

// What the helping die does for one decoded token under `stream`.
struct StreamUsage {
  size_t remote_bytes = 0;  // Weights that it reads across the link.
  int handoffs = 0;         // Products in which it takes part. Each costs a message there and one back.

  // Measured at start-up under --stream-share auto: the owner's matvec and the helper's, both at once.
  std::optional<double> local_gb_per_s = {};
  std::optional<double> remote_gb_per_s = {};
};

struct EngineInfo {
  RunConfig config;  // As in effect: nothing is left on auto.
  std::vector<DieUsage> dies;
  int ranks = 1;  // The processes that have those. config.dies and config.threads are the first's.
  int vocabulary = 0;
  size_t bytes_per_token = 0;  // Weights that one decoded token reads, summed over the dies.
  std::string route;           // How exchanges travel, where the transport decides that itself (NCCL).
  std::optional<double> migration_ms;  // Moving managed weights to the dies at start-up.
  bool rewindable = true;              // False if sequences have recurrent states or rings.
  size_t snapshot_bytes = 0;           // The most that it takes to save those of one.
  int pages = 0;                       // In the KV pool.
  size_t page_bytes = 0;               // Of one, over all dies.
  StreamUsage stream;
  size_t state_bytes = 0;  // The recurrent state of one sequence.

  // Windowed layers keep each sequence's last keys and values in a ring. All 0 if the pool has those too.
  int window = 0;
  int ring_pages = 0;
  size_t ring_page_bytes = 0;

  double remote_share() const {
    return bytes_per_token == 0
               ? 0
               : static_cast<double>(stream.remote_bytes) / static_cast<double>(bytes_per_token);
  }
};

// What the model expects next: `candidates` or `logits`, as was asked for.
struct Prediction {
  std::vector<Candidate> candidates;  // Best first; the lower token first on a tie.
  std::vector<float> logits;          // One per token of the vocabulary.
  bool adjusted = false;              // The logits came in place of candidates, and have had the adjustments.
  std::vector<float> hidden = {};  // Under kHiddenOf..., in place of both: the residual after the final norm.
};

// A mask that is being computed while the dies work.
using FutureMask = std::shared_future<absl::StatusOr<TokenMask>>;

// Used by one thread at a time. A refused argument changes nothing; after a die has failed, every call
// returns that error. Logits that are not numbers are an error.
class Engine {
 public:
  // For `candidates` below: 1 to kMaxCandidates picks that many on the dies, kAllLogits copies all.
  static constexpr int kAllLogits = 0;
  static constexpr int kMaxCandidates = tandem::kMaxCandidates;

  enum class Predict : uint8_t { kNothing, kAfterLast, kAfterEach, kHiddenOfLast, kHiddenOfEach };

  // Tokens to append to one sequence.
  struct Run {
    int sequence;
    absl::Span<const Token> tokens;
    Predict predict = Predict::kAfterLast;
    int candidates = 1;
    // In ascending order of token. The dies apply them before they pick candidates; logits come unchanged.
    absl::Span<const LogitAdjustment> adjustments = {};
    // Only the tokens that it allows become candidates. No step waits for one: if it is not there soon after
    // the logits, or has failed, those come instead.
    const FutureMask* mask = nullptr;

    // The last so many of `tokens`, but not the first, are guesses. The token before them and each of them
    // gets a prediction, and the run is held only once Accept has been called. This needs RunConfig::drafts
    // and a step of up to most_draft_rows() tokens.
    int drafts = 0;
    // For the prediction after each draft. Empty: `adjustments` for all.
    absl::Span<const std::vector<LogitAdjustment>> draft_adjustments = {};
    absl::Span<const FutureMask> draft_masks = {};  // Likewise, but a run with a mask needs them.
  };

  struct Next {
    int sequence;
    Token token;
    bool all_logits = false;  // This row alone gets logits in place of candidates.
    absl::Span<const LogitAdjustment> adjustments = {};
  };

  // Logs what each `auto` chose, and why. The engine does not refer to `checkpoint` or its files afterwards.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Checkpoint& checkpoint, const RunConfig& config,
                                                        const Progress& progress = {});
  ~Engine();

  const EngineInfo& info() const { return info_; }

  // Tokens that `sequence` holds.
  int Length(int sequence) const;

  // Forgets all but the first `length` tokens, and returns how many are left: none, if anything had to
  // go and the model has recurrent state, which cannot be rewound. A ring keeps the window of any length
  // within a chunk of the greatest that the sequence has had; from further back, none may be left either.
  int Truncate(int sequence, int length);

  // Appends runs to different sequences in one pass over the weights, and hands their predictions to `sink`,
  // each run's in order. More tokens than a chunk take several passes. Before each but the first it asks
  // `go_on`, and Length then tells how far each run has come. kResourceExhausted means that the KV pool is
  // too full.
  using Sink = absl::FunctionRef<absl::Status(size_t run, Prediction prediction)>;
  absl::Status Step(absl::Span<const Run> runs, Sink sink, absl::FunctionRef<bool()> go_on = Always);

  // Follows a step, for each of its runs with drafts: the first `drafts` of them were right. The sequence
  // then holds the run up to there. After a failed step, Truncate the sequence instead.
  absl::Status Accept(int sequence, int drafts);
  int most_draft_rows() const;

  // Under Draft::kMtp, what the MTP block expects after `run`, and after each of its own best tokens: `count`
  // predictions in all. The run is the sequence's next token. What the sequence holds does not change.
  absl::StatusOr<std::vector<Prediction>> PredictDrafts(const Run& run, int count);

  // Steps of the usual shapes: a prompt, and what follows its last token;
  absl::StatusOr<Prediction> Prefill(int sequence, absl::Span<const Token> tokens, int candidates);

  // the logits after each of its tokens;
  absl::Status PrefillAll(int sequence, absl::Span<const Token> tokens,
                          absl::FunctionRef<absl::Status(absl::Span<const float>)> sink);

  // and one token for each of several sequences.
  absl::StatusOr<std::vector<Prediction>> Decode(absl::Span<const Next> batch, int candidates);

  // Of the last step, if it succeeded; valid until the next. It has no dies unless RunConfig::recording is
  // on.
  const StepTrace& trace();

  // The error of a die that has failed, which is final; else OK.
  absl::Status failure() const;

 private:
  friend struct EngineInternals;

  explicit Engine(std::unique_ptr<StepRunner> dies);

  static bool Always() { return true; }

  bool IsSequence(int sequence) const { return sequence >= 0 && sequence < info_.config.sequences; }
  absl::Status Check(absl::Span<const Run> runs) const;

  const std::unique_ptr<StepRunner> dies_;
  const EngineInfo& info_;
  const std::unique_ptr<SequenceStore> store_;
};

}  // namespace tandem

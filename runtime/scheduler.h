// Serves many requests at once from one Engine, on a thread of its own. See docs/scheduler.md.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/pooling.h"
#include "runtime/engine.h"
#include "runtime/generate/sampler.h"

namespace tandem {

struct Request {
  static constexpr int kMaxTopLogprobs = 20;

  std::vector<Token> prompt;
  SamplerConfig sampler;
  int max_tokens = std::numeric_limits<int>::max();  // With 0, it runs only if it reads its prompt.
  std::vector<Token> end_tokens;                     // Empty to ignore the end of generation.
  bool logprobs = false;
  int top_logprobs = 0;  // Only with `logprobs`.
  // Two ways to read the prompt. The first needs `logprobs`, and the second `max_tokens` of 0.
  bool prompt_logprobs = false;      // For Listener::on_prompt_token. None of the prompt is reused.
  Pooling pooling = Pooling::kNone;  // For Outcome::embedding.
  // Lengths of the prompt's prefixes that later prompts are likely to share: ChatPrompt::snapshot_at.
  std::vector<int> snapshot_at;
  std::string cache_salt;    // Only requests with the same one reuse each other's tokens.
  bool cache_prompt = true;  // If false, none of the prompt is reused.
  MaskSource masks;          // If set, it constrains the reply. It is called on a thread of its own.
};

// By the model's own distribution, before the sampler changes it.
struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

struct TokenEvent {
  Token token = 0;
  bool is_end = false;  // One of the request's end tokens, and so its last.
  int index = 0;        // In the reply, from 0.
  int position = 0;     // In the sequence: the prompt's length plus `index`.
  int step = 0;         // Counts the steps that gave the reply tokens, from 0.
  int burst = 1;        // The tokens that this one gave it: more than one if drafts were right.
  // Since the request's previous step, divided among `burst`; for the first token, since Submit, so with
  // queueing and the prompt.
  double latency_ms = 0;
  std::optional<float> logprob;
  std::vector<TokenLogprob> top_logprobs;  // Best first.
  // The step that gave this token, which other requests may share. Never null, and valid during the
  // call. It has no dies unless the engine is recording.
  const StepTrace* trace = nullptr;
};

struct Outcome {
  enum class Reason : uint8_t {
    kEndToken,
    kStopped,  // By the listener.
    kTokenLimit,
    kContextFull,
    kCancelled,
    kShutdown,
    kFailed,
  };
  static constexpr size_t kReasons = static_cast<size_t>(Reason::kFailed) + 1;

  Reason reason = Reason::kFailed;
  absl::Status error;  // Why, under kFailed.
  int prompt_tokens = 0;
  int cached_tokens = 0;              // Those of the prompt that were reused, not computed.
  int generated_tokens = 0;           // With the end token.
  double queue_ms = 0;                // From Submit until it had a sequence.
  double prompt_ms = 0;               // From then to the first token.
  double decode_ms = 0;               // From the first token to the last.
  std::vector<float> embedding = {};  // Not normalised.
  int drafted_tokens = 0;             // Those that a step verified.
  int accepted_tokens = 0;            // Of those.
};

// Called on the scheduler's thread, between two steps of all requests, so none may wait or throw: hand
// the event to another thread. They may call Submit, Cancel and statistics. Any may be empty.
struct Listener {
  // Each token, also an end token. Returning false ends the request at once.
  std::function<bool(const TokenEvent&)> on_token;
  // Last, and exactly once for each request that Submit accepted.
  std::function<void(const Outcome&)> on_end;
  // Each step that took a part of the prompt and gave no token.
  std::function<void(const StepTrace&)> on_prompt_step = {};
  // Under Request::prompt_logprobs, each token of the prompt, with no trace. The first has no logprob.
  std::function<void(const TokenEvent&)> on_prompt_token = {};
};

// Guesses how one request's text goes on. A wrong guess costs time, and changes no reply. It is called on the
// scheduler's thread.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Up to `most` tokens of the vocabulary. `text` is the prompt and the reply so far, so it only grows.
  virtual std::vector<Token> Draft(absl::Span<const Token> text, int most) = 0;

  // If so, it is asked only for the drafts that will be verified, and now and then for one more.
  virtual bool is_costly() const { return false; }
};

struct SchedulerOptions {
  int queue = 64;  // Requests that may wait while all sequences are busy.
  // Host memory for the pages and states that leave the dies. Empty: a quarter of what is free, up to 8 GiB,
  // and 16 windows more if there are rings.
  std::optional<size_t> host_bytes;
  int snapshot_interval = 2048;  // Tokens between the saved states that no prompt asked for.
  // Which tokens of a prompt the sampler's penalties spare: Tokenizer::IsControl, since a penalty on the
  // template's own tokens keeps a model from ending its turn. May be empty.
  std::function<bool(Token)> spared_by_penalties;
  // If set, it makes each request's drafter, in place of the one that RunConfig::draft names. Unused if that
  // is off.
  std::function<std::unique_ptr<Drafter>()> make_drafter = {};
};

struct SchedulerStatistics {
  int queued = 0;   // Waiting for a sequence, or for room in the KV pool.
  int running = 0;  // In prefill or decode.
  int snapshots = 0;
  size_t snapshot_bytes = 0;
  size_t host_bytes = 0;  // Those, and the pages that have left the dies.
  int used_pages = 0;     // Of the KV pool, by running requests.
  int idle_pages = 0;     // Kept there for later prompts.

  // The rest count from the start. They include a request before its on_end is called.
  uint64_t accepted = 0;
  uint64_t refused = 0;                                // Because the queue was full.
  std::array<uint64_t, Outcome::kReasons> ended = {};  // By reason.
  uint64_t prompt_tokens = 0;                          // Of the requests that began to run.
  uint64_t cached_tokens = 0;                          // Of those.
  uint64_t cache_hits = 0;                             // Requests with a cached token.
  uint64_t generated_tokens = 0;
  uint64_t drafted_tokens = 0;
  uint64_t accepted_tokens = 0;
  uint64_t preemptions = 0;   // Times that a request went back to the queue, since the pool was full.
  uint64_t decode_steps = 0;  // Those with no piece of a prompt.
  uint64_t decode_rows = 0;   // Summed over the steps.
  double decode_ms = 0;
  double prefill_ms = 0;

  // Summed over decode steps, for each die. Zero unless the engine is recording.
  struct Die {
    double compute_ms = 0;
    double transfer_ms = 0;
    double wait_ms = 0;
  };
  std::vector<Die> dies;
};

// What Scheduler::Submit would say of a prompt of this size.
absl::Status CheckPromptSize(size_t tokens, int context);

// Requests get the engine's sequences in order of arrival. All methods are safe from any thread, and only
// Shutdown waits for the engine.
class Scheduler {
 public:
  using RequestId = uint64_t;  // Never 0.

  static absl::StatusOr<std::unique_ptr<Scheduler>> Start(std::unique_ptr<Engine> engine,
                                                          SchedulerOptions options = {});
  virtual ~Scheduler() = default;  // Shuts down.

  virtual const EngineInfo& info() const = 0;

  // The listener may be called before this returns, and never if it returns an error:
  //   kInvalidArgument    an empty prompt, a token outside the vocabulary, or a setting out of range
  //   kOutOfRange         a prompt longer than the context: "the maximum context length is N tokens, but
  //                       the prompt has M; ..."
  //   kResourceExhausted  the queue is full
  //   kUnavailable        a die has failed, or Shutdown was called
  virtual absl::StatusOr<RequestId> Submit(Request request, Listener listener) = 0;

  // The request ends as kCancelled within one token or chunk, unless it has ended already.
  virtual void Cancel(RequestId id) = 0;

  // Refuses new requests and ends open ones as kShutdown, within one token or chunk. Returns once every
  // listener has been told. May be called again, but not from a listener.
  virtual void Shutdown() = 0;

  // The error of the die that has failed, if one has. All open requests then end as kFailed.
  virtual absl::Status failure() const = 0;

  virtual SchedulerStatistics statistics() const = 0;
};

}  // namespace tandem

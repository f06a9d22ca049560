// Messages in, events out: the one way from a chat to its reply. See docs/architecture.md.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/text/chat_prompt.h"
#include "models/text/grammar/grammar_compiler.h"
#include "runtime/generate/sampling_defaults.h"
#include "runtime/scheduler.h"

namespace tandem {

// All that a chat needs of a model but its weights, so that a bad prompt shows before they load. Threads may
// share it.
struct ChatModel {
  // With the model's own template and sampling settings.
  static absl::StatusOr<ChatModel> Create(const Metadata& metadata);

  // `request` has "messages", and perhaps "tools", as PrepareChat describes.
  absl::StatusOr<ChatPrompt> Prepare(const nlohmann::ordered_json& request,
                                     const ReplyRules& rules = {}) const;

  Tokenizer tokenizer;
  absl::StatusOr<ChatTemplate> chat_template;  // A base model has none, and continues ChatPrompt::tokens.
  SamplingDefaults sampling = {};
};

struct ReplySettings {
  SamplingSettings sampling;          // What is left open comes from ChatModel::sampling.
  std::optional<int> penalty_window;  // If nothing else gives one.
  std::map<Token, float> logit_bias;
  uint64_t seed = 0;
  bool repeatable = false;  // As in SamplerConfig.

  int max_tokens = std::numeric_limits<int>::max();
  std::vector<std::string> stop;
  std::vector<Token> stop_tokens;
  bool ignore_eos = false;  // The model's own end tokens do not end the reply.
  bool one_call = false;    // It ends with its first tool call.

  // For code. Once the reply has a line break, it ends after so long, or at a line that is indented less.
  std::optional<double> most_ms;
  int least_indent = 0;

  Pooling pooling = Pooling::kNone;  // As in Request.
  std::string cache_salt;            // As in Request.
  bool cache_prompt = true;

  // What the deltas hold.
  bool keep_stop = false;  // The stop string or token that ends the reply.
  bool keep_control_tokens = false;
  bool keep_reasoning = true;
  bool logprobs = false;
  int top_logprobs = 0;
  bool prompt_logprobs = false;  // Needs `logprobs`.
  bool token_timings = false;
  bool token_ids = false;
};

// What is kept of a token, if the settings ask for more than text.
struct TokenRecord {
  Token token = 0;
  bool is_text = false;
  bool in_prompt = false;
  std::optional<float> logprob;  // An end token has none, nor has the prompt's first.
  double latency_ms = 0;
  std::vector<TokenLogprob> top_logprobs;
  std::vector<SchedulerStatistics::Die> dies;
};

// What some tokens have added to a reply.
struct ReplyDelta {
  ReplyParts parts;
  std::vector<TokenRecord> tokens;
  size_t withheld_bytes = 0;  // Text that is not settled yet, such as a call that is being written.
  bool reasons = false;       // Whether the token gave reasoning, kept or not.
};

// For measuring. These are called as those of a Listener are, and may be empty.
struct ReplyObserver {
  std::function<void(const TokenEvent&, bool is_text)> on_token;
  std::function<void(const StepTrace&)> on_prompt_step;
};

// Likewise, but neither may be empty.
struct ReplyListener {
  std::function<void(ReplyDelta)> on_delta;                     // For each token.
  std::function<void(const Outcome&, ReplyDelta rest)> on_end;  // With what was held back.
};

struct Reply {
  ReplyParts parts;
  Outcome outcome;
};

// Safe from any thread. Replies that are open together share the engine's steps.
class Chat {
 public:
  // The server's settings: up to four sequences, which share the spare memory.
  static RunConfig DefaultConfig();

  // `model` is a path or hf:OWNER/NAME, as for OpenCheckpoint.
  static absl::StatusOr<std::unique_ptr<Chat>> Open(const std::string& model,
                                                    const RunConfig& config = DefaultConfig());
  static absl::StatusOr<std::unique_ptr<Chat>> Start(ChatModel model, std::unique_ptr<Engine> engine,
                                                     SchedulerOptions options = {});

  const ChatModel& model() const { return model_; }
  const EngineInfo& info() const { return scheduler_->info(); }

  // For cancelling, statistics and shutting down.
  Scheduler& scheduler() { return *scheduler_; }

  // Begins to compile the prompt's grammar, if it has one, and says whether that is over within `patience`.
  bool Compile(ChatPrompt& prompt, std::chrono::milliseconds patience);

  // Returns at once, unless it must wait for Compile, with that one's errors and those of Scheduler::Submit.
  absl::StatusOr<Scheduler::RequestId> Submit(ChatPrompt prompt, const ReplySettings& settings,
                                              ReplyListener listener, ReplyObserver observer = {});

  // Returns the whole reply. Meanwhile `sink` gets its deltas on the caller's thread, and an empty one
  // whenever a moment passes without any. Its error ends the reply, and is returned; unless it is kCancelled,
  // after which the reply is returned as far as it came.
  using Sink = std::function<absl::Status(const ReplyDelta&)>;
  absl::StatusOr<Reply> Generate(ChatPrompt prompt, const ReplySettings& settings, const Sink& sink = {},
                                 ReplyObserver observer = {});

 private:
  Chat(ChatModel model, int vocabulary) : model_(std::move(model)), grammars_(model_.tokenizer, vocabulary) {}

  const ChatModel model_;
  GrammarCompiler grammars_;
  std::unique_ptr<Scheduler> scheduler_;  // Last, since its thread uses the model.
};

}  // namespace tandem

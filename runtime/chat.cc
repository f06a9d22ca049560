#include "runtime/chat.h"

#include <chrono>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <utility>

#include "kernels/base/status.h"
#include "runtime/generate/reply_reader.h"

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kMoment(20);

Request MakeRequest(const ChatModel& model, ChatPrompt& prompt, const ReplySettings& settings) {
  Request request;
  request.prompt = std::move(prompt.tokens);
  request.snapshot_at = std::move(prompt.snapshot_at);
  request.sampler = model.sampling.For(settings.sampling, prompt.thinks);
  if (!request.sampler.penalty_window) request.sampler.penalty_window = settings.penalty_window;
  request.sampler.logit_bias = settings.logit_bias;
  for (const Token token : model.tokenizer.suppressed())
    request.sampler.logit_bias[token] = -std::numeric_limits<float>::infinity();
  request.sampler.seed = settings.seed;
  request.sampler.repeatable = settings.repeatable;
  request.max_tokens = settings.max_tokens;
  request.logprobs = settings.logprobs;
  request.top_logprobs = settings.top_logprobs;
  request.prompt_logprobs = settings.prompt_logprobs;
  request.pooling = settings.pooling;
  request.cache_salt = settings.cache_salt;
  request.cache_prompt = settings.cache_prompt;

  std::vector<Token>& ends = request.end_tokens = settings.stop_tokens;
  const std::vector<Token>& own = model.tokenizer.end_of_generation();
  if (!settings.ignore_eos) ends.insert(ends.end(), own.begin(), own.end());
  // A control token is no part of the text, where stop strings are sought.
  for (const std::string& stop : settings.stop) {
    const std::optional<Token> token = model.tokenizer.FindSpecial(stop);
    if (token && !IsReplyText(*token, model.tokenizer)) ends.push_back(*token);
  }
  return request;
}

// Carries a reply from the scheduler's thread to the one that waits for it.
class Inbox {
 public:
  void Put(ReplyDelta delta, std::optional<Outcome> outcome = {}) {
    const std::lock_guard lock(mutex_);
    deltas_.push_back(std::move(delta));
    outcome_ = std::move(outcome);
    changed_.notify_one();
  }

  // At least one delta, and the outcome if they are the last.
  std::pair<std::vector<ReplyDelta>, std::optional<Outcome>> Take() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kMoment, [this] { return !deltas_.empty(); })) deltas_.emplace_back();
    return {std::exchange(deltas_, {}), outcome_};
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ReplyDelta> deltas_;
  std::optional<Outcome> outcome_;
};

}  // namespace

absl::StatusOr<ChatModel> ChatModel::Create(const Metadata& metadata) {
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Create(metadata));
  return ChatModel{std::move(tokenizer), ChatTemplate::Create(metadata), SamplingDefaults({}, metadata)};
}

absl::StatusOr<ChatPrompt> ChatModel::Prepare(const nlohmann::ordered_json& request,
                                              const ReplyRules& rules) const {
  RETURN_IF_ERROR(chat_template.status());
  return PrepareChat(*chat_template, tokenizer, request, rules);
}

RunConfig Chat::DefaultConfig() {
  RunConfig config;
  config.sequences = 0;
  config.cache_tokens = 0;
  return config;
}

absl::StatusOr<std::unique_ptr<Chat>> Chat::Open(const std::string& model, const RunConfig& config) {
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, OpenCheckpoint(model));
  ASSIGN_OR_RETURN(ChatModel text, ChatModel::Create(checkpoint.metadata));
  ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, Engine::Create(checkpoint, config));
  return Start(std::move(text), std::move(engine));
}

absl::StatusOr<std::unique_ptr<Chat>> Chat::Start(ChatModel model, std::unique_ptr<Engine> engine,
                                                  SchedulerOptions options) {
  std::unique_ptr<Chat> chat(new Chat(std::move(model), engine->info().vocabulary));
  options.spared_by_penalties = [&tokenizer = chat->model_.tokenizer](Token token) {
    return tokenizer.IsControl(token);
  };
  ASSIGN_OR_RETURN(chat->scheduler_, Scheduler::Start(std::move(engine), std::move(options)));
  return chat;
}

bool Chat::Compile(ChatPrompt& prompt, std::chrono::milliseconds patience) {
  if (!prompt.grammar) return true;
  std::shared_ptr<GrammarCompilation>& compilation = prompt.grammar->compilation;
  if (!compilation) compilation = grammars_.Start(prompt.grammar->tree);
  return compilation->Wait(patience);
}

// The text is taken apart on the scheduler's thread, since a stop string must end the request at once.
absl::StatusOr<Scheduler::RequestId> Chat::Submit(ChatPrompt prompt, const ReplySettings& settings,
                                                  ReplyListener listener, ReplyObserver observer) {
  Request request = MakeRequest(model_, prompt, settings);
  while (!Compile(prompt, kMoment)) continue;
  if (prompt.grammar) {
    std::vector<Token>& ends =
        request.end_tokens;  // Under ignore_eos too, where the grammar can go no further.
    const std::vector<Token>& own = model_.tokenizer.end_of_generation();
    if (settings.ignore_eos) ends.insert(ends.end(), own.begin(), own.end());
    ASSIGN_OR_RETURN(request.masks,
                     prompt.grammar->compilation->NewReply(prompt.grammar->field, ends, settings.ignore_eos));
  }
  // A stop string cuts such a reply short, as a limit does.
  const auto at_stop = prompt.grammar && prompt.grammar->must_be_whole ? Outcome::Reason::kTokenLimit
                                                                       : Outcome::Reason::kStopped;
  const auto reader = std::make_shared<ReplyReader>(std::move(prompt.reply), settings, model_.tokenizer);
  Listener tokens;
  if (settings.prompt_logprobs) {
    tokens.on_prompt_token = [reader, on_delta = listener.on_delta](const TokenEvent& event) {
      on_delta(reader->PushPrompt(event));
    };
  }
  tokens.on_token = [reader, on_delta = std::move(listener.on_delta),
                     observe = std::move(observer.on_token)](const TokenEvent& event) {
    if (observe) observe(event, reader->IsText(event));
    on_delta(reader->Push(event));
    return reader->wants_more();
  };
  tokens.on_end = [reader, at_stop, on_end = std::move(listener.on_end)](Outcome outcome) {
    ReplyDelta rest = reader->Finish();
    if (reader->met_stop() && outcome.reason < Outcome::Reason::kCancelled) outcome.reason = at_stop;
    on_end(outcome, std::move(rest));
  };
  tokens.on_prompt_step = std::move(observer.on_prompt_step);
  return scheduler_->Submit(std::move(request), std::move(tokens));
}

absl::StatusOr<Reply> Chat::Generate(ChatPrompt prompt, const ReplySettings& settings, const Sink& sink,
                                     ReplyObserver observer) {
  const auto inbox = std::make_shared<Inbox>();
  ReplyListener listener = {
      [inbox](ReplyDelta delta) { inbox->Put(std::move(delta)); },
      [inbox](const Outcome& outcome, ReplyDelta rest) { inbox->Put(std::move(rest), outcome); }};
  ASSIGN_OR_RETURN(const Scheduler::RequestId id,
                   Submit(std::move(prompt), settings, std::move(listener), std::move(observer)));
  Reply reply;
  absl::Status refusal;
  while (true) {
    auto [deltas, outcome] = inbox->Take();
    for (ReplyDelta& delta : deltas) {
      const absl::Status status = sink && refusal.ok() ? sink(delta) : absl::OkStatus();
      if (!status.ok()) scheduler_->Cancel(id);
      if (!absl::IsCancelled(status)) refusal.Update(status);
      reply.parts.Append(std::move(delta.parts));
    }
    if (!outcome) continue;
    RETURN_IF_ERROR(refusal);
    RETURN_IF_ERROR(outcome->error);
    reply.outcome = *std::move(outcome);
    return reply;
  }
}

}  // namespace tandem

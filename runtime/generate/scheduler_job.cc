#include "runtime/generate/scheduler_job.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

// How long a step's drafts may hold up the scheduler for their masks, in all.
constexpr std::chrono::milliseconds kMaskPatience(1);
constexpr int kTokensAfterLateMask = 32;

absl::Status Check(const Request& request, const EngineInfo& info) {
  RETURN_IF_ERROR(CheckPromptSize(request.prompt.size(), info.config.context));
  for (const Token token : request.prompt) {
    if (token >= 0 && token < info.vocabulary) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("the prompt has token %d, but ids run from 0 to %d", token, info.vocabulary - 1));
  }
  if (request.max_tokens < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("max_tokens must be 0 or more, not %d", request.max_tokens));
  }
  if (request.prompt_logprobs && (!request.logprobs || request.pooling != Pooling::kNone))
    return absl::InvalidArgumentError("prompt_logprobs must come with logprobs, and without a pooling");
  if (request.pooling != Pooling::kNone && request.max_tokens > 0)
    return absl::InvalidArgumentError("max_tokens must be 0 for an embedding");
  if (request.top_logprobs < 0 || request.top_logprobs > Request::kMaxTopLogprobs) {
    return absl::InvalidArgumentError(absl::StrFormat("top_logprobs must be 0 to %d, not %d",
                                                      Request::kMaxTopLogprobs, request.top_logprobs));
  }
  return absl::OkStatus();
}

// At least one, with logits for log-probabilities. The lower token wins a tie.
std::vector<TokenLogprob> BestOf(const std::vector<float>& logits, size_t count) {
  std::vector<TokenLogprob> best;
  for (size_t token = 0; token < logits.size(); ++token) {
    const float logit = logits[token];
    if (best.size() == count) {
      if (logit <= best.back().logprob) continue;
      best.pop_back();
    }
    const auto worse = std::find_if(best.begin(), best.end(), [&](auto one) { return one.logprob < logit; });
    best.insert(worse, {static_cast<Token>(token), logit});
  }
  return best;
}

void AddLogprobs(const std::vector<float>& logits, size_t top, TokenEvent& event) {
  constexpr float kNegligible = -32;  // A million such terms are below a float's precision.
  std::vector<TokenLogprob> best = BestOf(logits, std::max<size_t>(top, 1));
  const float largest = best[0].logprob;
  double sum = 0;
  for (const float logit : logits) {
    if (logit - largest > kNegligible) sum += std::exp(logit - largest);
  }
  const double log_sum = largest + std::log(sum);
  best.resize(std::min(top, best.size()));
  for (TokenLogprob& one : best) one.logprob = static_cast<float>(one.logprob - log_sum);
  event.logprob = static_cast<float>(logits[event.token] - log_sum);
  event.top_logprobs = std::move(best);
}

}  // namespace

absl::Status CheckPromptSize(size_t tokens, int context) {
  if (tokens == 0) return absl::InvalidArgumentError("the prompt is empty; give some text");
  if (tokens <= static_cast<size_t>(context)) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("the maximum context length is ", context,
                                            " tokens, but the prompt has ", tokens, "; shorten it or raise ",
                                            Option("ctx")));
}

absl::StatusOr<std::unique_ptr<SchedulerJob>> SchedulerJob::Create(Request request, Listener listener,
                                                                   const EngineInfo& info,
                                                                   const SchedulerOptions& options) {
  RETURN_IF_ERROR(Check(request, info));
  ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(request.sampler, info.vocabulary));
  for (const Token end : request.end_tokens) {
    if (end >= 0 && end < info.vocabulary) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("an end token is %d, but ids run from 0 to %d", end, info.vocabulary - 1));
  }
  sampler.Observe(request.prompt, options.spared_by_penalties);
  return std::unique_ptr<SchedulerJob>(
      new SchedulerJob(std::move(request), std::move(listener), std::move(sampler), info.config.context));
}

SchedulerJob::SchedulerJob(Request request, Listener listener, Sampler sampler, int context)
    : tokens_(std::exchange(request.prompt, {})),
      masks_(request.masks ? std::make_optional<MaskThread>(std::exchange(request.masks, {})) : std::nullopt),
      request_(std::move(request)),
      listener_(std::move(listener)),
      context_(context),
      sampler_(std::move(sampler)) {
  outcome_.prompt_tokens = static_cast<int>(tokens_.size());
}

void SchedulerJob::LeaveQueue() {
  if (outcome_.generated_tokens == 0) outcome_.queue_ms = MsSince(latest_);
}

bool SchedulerJob::reads_every_row() const {
  const bool pools_early_rows = request_.pooling == Pooling::kMean || request_.pooling == Pooling::kFirst;
  return (request_.prompt_logprobs || pools_early_rows) && rows_read_ < outcome_.prompt_tokens;
}

Engine::Run SchedulerJob::NextRun(int sequence, int position, int count) {
  using Predict = Engine::Predict;
  Engine::Run run = {sequence, tokens().subspan(position, count), Predict::kNothing};
  const bool each = reads_every_row();
  next_row_ = each ? position : position + count - 1;
  if (!each && position + count < static_cast<int>(tokens_.size())) return run;
  if (request_.pooling != Pooling::kNone) {
    run.predict = each ? Predict::kHiddenOfEach : Predict::kHiddenOfLast;
    return run;
  }
  if (masks_ && !mask_.valid()) mask_ = masks_->After(tokens().subspan(outcome_.prompt_tokens));
  return {sequence,
          run.tokens,
          each ? Predict::kAfterEach : Predict::kAfterLast,
          request_.logprobs ? Engine::kAllLogits : sampler_.candidates(),
          sampler_.adjustments(),
          masks_ ? &mask_ : nullptr};
}

std::optional<Prediction> SchedulerJob::Take(Prediction result) {
  const int row = next_row_++;
  const bool is_last = row + 1 == static_cast<int>(tokens_.size());
  if (row >= rows_read_ && row < outcome_.prompt_tokens) {
    rows_read_ = row + 1;
    if (request_.pooling != Pooling::kNone) Pool(row, result.hidden);
    for (int position = row == 0 ? 0 : row + 1;
         request_.prompt_logprobs && position <= row + (is_last ? 0 : 1); ++position) {
      TokenEvent event;
      event.token = tokens_[position];
      event.position = position;
      if (position > 0) AddLogprobs(result.logits, request_.top_logprobs, event);
      if (listener_.on_prompt_token) listener_.on_prompt_token(event);
    }
  }
  if (!is_last) return std::nullopt;
  if (request_.max_tokens > 0) return result;
  outcome_.prompt_ms = MsSince(latest_) - outcome_.queue_ms;
  End(Outcome::Reason::kTokenLimit);
  return std::nullopt;
}

void SchedulerJob::Pool(int row, const std::vector<float>& hidden) {
  std::vector<float>& embedding = outcome_.embedding;
  if (request_.pooling == Pooling::kFirst && row > 0) return;
  const auto count = static_cast<float>(request_.pooling == Pooling::kMean ? outcome_.prompt_tokens : 1);
  embedding.resize(hidden.size());
  for (size_t i = 0; i < hidden.size(); ++i) embedding[i] += hidden[i] / count;
}

bool SchedulerJob::lacks_mask() const {
  return masks_ && mask_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

absl::Status SchedulerJob::AwaitMask() const {
  const Clock::time_point deadline = Clock::now() + kMaskTimeLimit;
  while (mask_.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    if (!ended_ && Clock::now() < deadline) continue;
    return absl::InvalidArgumentError(absl::StrCat("the reply's grammar took over ", kMaskTimeLimit.count(),
                                                   " s for one token; make it less ambiguous"));
  }
  return mask_.get().status();
}

void SchedulerJob::Choose(const Prediction& prediction) {
  if (masks_ && !(choice_error_ = AwaitMask()).ok()) return;
  const Clock::time_point start = Clock::now();
  const TokenMask* mask = masks_ ? &*mask_.get() : nullptr;
  event_.token = sampler_.Sample(prediction, mask);
  if (mask != nullptr && !mask->Allows(event_.token))
    choice_error_ =
        absl::InternalError("a die picked a token that the reply's grammar forbids; run tandem doctor");
  if (request_.logprobs) AddLogprobs(prediction.logits, request_.top_logprobs, event_);
  last_choice_ms_ = MsSince(start);
}

void SchedulerJob::ChooseAside(Prediction prediction, StepTrace trace) {
  aside_trace_ = std::move(trace);
  // Deferred only if no thread can be had.
  aside_ = std::async(std::launch::async | std::launch::deferred,
                      [this, prediction = std::move(prediction)] { Choose(prediction); });
}

void SchedulerJob::DeliverAside(std::chrono::milliseconds patience) {
  if (!choosing() || ended_ || aside_.wait_for(patience) == std::future_status::timeout) return;
  aside_.get();
  Deliver(aside_trace_);
}

void SchedulerJob::Deliver(const StepTrace& trace) {
  if (!choice_error_.ok()) return End(Outcome::Reason::kFailed, choice_error_);
  Emit(trace, /*burst=*/1, EndStep());
}

int SchedulerJob::DraftRoom() const {
  if (outcome_.generated_tokens == 0) return 0;
  return std::min(request_.max_tokens - outcome_.generated_tokens - 1,
                  context_ - static_cast<int>(tokens_.size()));
}

double SchedulerJob::DraftChance(DraftRecord& record) {
  acceptance_.NoteText(tokens_, record);
  return outcome_.generated_tokens < drafts_pay_from_ ? 0 : acceptance_.chance(record);
}

int SchedulerJob::Propose(Drafter& drafter, int most) {
  drafts_ = drafter.Draft(tokens_, most);
  drafts_.resize(std::min<size_t>(drafts_.size(), most));
  acceptance_.NoteDrafts(tokens_.size(), drafts_);
  return static_cast<int>(drafts_.size());
}

Engine::Run SchedulerJob::WithDrafts(Engine::Run run, int count) {
  drafts_.resize(count);
  draft_run_.assign(run.tokens.begin(), run.tokens.end());
  draft_run_.insert(draft_run_.end(), drafts_.begin(), drafts_.end());
  if (run.candidates != Engine::kAllLogits) draft_adjustments_ = sampler_.AdjustmentsAfter(drafts_);
  if (masks_) draft_masks_ = masks_->AfterDrafts(drafts_);
  run.tokens = draft_run_;
  run.drafts = count;
  run.draft_adjustments = draft_adjustments_;
  run.draft_masks = draft_masks_;
  return run;
}

// Drafts whose masks come late are wasted, so none seems worth having for a while.
bool SchedulerJob::MaskComesBy(Clock::time_point deadline) {
  if (!masks_ || mask_.wait_until(deadline) == std::future_status::ready) return true;
  drafts_pay_from_ = outcome_.generated_tokens + kTokensAfterLateMask;
  return false;
}

// The sampler draws just as it would without drafts: once for each token, in order.
int SchedulerJob::Verify(absl::Span<Prediction> predictions, const StepTrace& trace) {
  const Clock::time_point deadline = Clock::now() + kMaskPatience;
  outcome_.drafted_tokens += static_cast<int>(drafts_.size());
  if (!MaskComesBy(deadline)) {
    ChooseAside(std::move(predictions[0]), trace);
    return 0;
  }
  std::vector<TokenEvent> burst;
  for (size_t row = 0;; ++row) {
    Choose(predictions[row]);
    if (!choice_error_.ok()) break;
    burst.push_back(event_);
    if (row == drafts_.size() || event_.token != drafts_[row] || IsEnd(event_.token)) break;
    if (masks_) mask_ = draft_masks_[row];
    if (!MaskComesBy(deadline)) break;
  }
  const double step_ms = EndStep();
  int delivered = 0;
  for (TokenEvent& event : burst) {
    event_ = std::move(event);
    Emit(trace, static_cast<int>(burst.size()), step_ms);
    ++delivered;
    if (ended_ || cancelled_) break;
  }
  if (!choice_error_.ok() && !cancelled_) End(Outcome::Reason::kFailed, choice_error_);
  const int accepted = std::max(delivered - 1, 0);
  outcome_.accepted_tokens += accepted;
  return accepted;
}

bool SchedulerJob::IsEnd(Token token) const {
  const std::vector<Token>& ends = request_.end_tokens;
  return std::find(ends.begin(), ends.end(), token) != ends.end();
}

// Returns the time since the step before.
double SchedulerJob::EndStep() {
  const Clock::time_point before = std::exchange(latest_, Clock::now());
  const double ms = std::chrono::duration<double, std::milli>(latest_ - before).count();
  if (steps_++ == 0) {
    outcome_.prompt_ms = ms - outcome_.queue_ms;
  } else {
    outcome_.decode_ms += ms;
  }
  return ms;
}

void SchedulerJob::Emit(const StepTrace& trace, int burst, double step_ms) {
  event_.is_end = IsEnd(event_.token);
  mask_ = {};
  tokens_.push_back(event_.token);
  event_.index = outcome_.generated_tokens++;
  event_.position = outcome_.prompt_tokens + event_.index;
  event_.step = steps_ - 1;
  event_.burst = burst;
  event_.latency_ms = step_ms / burst;
  event_.trace = &trace;

  const bool wanted = !listener_.on_token || listener_.on_token(event_);
  if (event_.is_end) End(Outcome::Reason::kEndToken);
  if (!wanted) End(Outcome::Reason::kStopped);
  if (outcome_.generated_tokens >= request_.max_tokens) End(Outcome::Reason::kTokenLimit);
  if (event_.position >= context_) End(Outcome::Reason::kContextFull);
}

void SchedulerJob::ReportPromptStep(const StepTrace& trace) const {
  if (listener_.on_prompt_step) listener_.on_prompt_step(trace);
}

void SchedulerJob::End(Outcome::Reason reason, absl::Status error) {
  if (ended_.exchange(true)) return;
  outcome_.reason = reason;
  outcome_.error = std::move(error);
}

void SchedulerJob::ReportEnd() const {
  if (listener_.on_end) listener_.on_end(outcome_);
}

}  // namespace tandem

// One request inside the scheduler: its sampler, its tokens and its times. It never touches the engine.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <limits>
#include <memory>
#include <vector>

#include "runtime/generate/draft_budget.h"
#include "runtime/generate/mask_thread.h"
#include "runtime/scheduler.h"

namespace tandem {

// All but Create and Cancel are for the scheduler's thread.
class SchedulerJob {
 public:
  using Clock = std::chrono::steady_clock;

  // Refuses what Scheduler::Submit says of a request.
  static absl::StatusOr<std::unique_ptr<SchedulerJob>> Create(Request request, Listener listener,
                                                              const EngineInfo& info,
                                                              const SchedulerOptions& options);

  // The longest that a request waits for one mask.
  static constexpr std::chrono::seconds kMaskTimeLimit{5};

  const Request& request() const { return request_; }
  const Outcome& outcome() const { return outcome_; }

  void Cancel() { cancelled_ = true; }
  bool repeatable() const { return request_.sampler.repeatable; }
  bool cancelled() const { return cancelled_; }

  void LeaveQueue();
  void set_cached_tokens(int tokens) { outcome_.cached_tokens = tokens; }

  // The prompt, and the reply so far. Request::prompt is empty.
  absl::Span<const Token> tokens() const { return tokens_; }

  // Whether it has anything to compute.
  bool runs() const {
    return request_.max_tokens > 0 || request_.prompt_logprobs || request_.pooling != Pooling::kNone;
  }

  // Whether it still wants results from rows that reuse would skip.
  bool reads_every_row() const;

  // The run of `count` tokens from `position` on.
  Engine::Run NextRun(int sequence, int position, int count);

  // Takes that run's results in order. Returns the one that the next token is to be chosen from.
  std::optional<Prediction> Take(Prediction result);

  // Choosing from all logits can take longer than a decode step, and so can waiting for a mask. On a thread
  // of its own, it holds up only this request.
  bool lacks_mask() const;
  void Choose(const Prediction& prediction);
  void ChooseAside(Prediction prediction, StepTrace trace);
  double last_choice_ms() const { return last_choice_ms_; }
  bool choosing() const { return aside_.valid(); }

  // Tells the listener of the chosen token, and sets the reason if that was the last.
  void Deliver(const StepTrace& trace);
  // Likewise after ChooseAside, if that is done within `patience`.
  void DeliverAside(std::chrono::milliseconds patience);

  // The most drafts that the next step could use.
  int DraftRoom() const;
  // That the next draft is right. Call it before each Propose.
  double DraftChance(DraftRecord& record);
  // Asks `drafter` for up to `most`, and returns how many it gave.
  int Propose(Drafter& drafter, int most);
  // `run` ends with the latest token. The result is valid until the next Propose.
  Engine::Run WithDrafts(Engine::Run run, int count);
  // Chooses a token from each prediction of that run for as long as they equal the drafts, and delivers them.
  // Returns the drafts that the sequence is to keep. If the first mask is late, it chooses one token aside.
  int Verify(absl::Span<Prediction> predictions, const StepTrace& trace);

  void ReportPromptStep(const StepTrace& trace) const;

  // The first reason stays.
  void End(Outcome::Reason reason, absl::Status error = absl::OkStatus());
  bool ended() const { return ended_; }
  void ReportEnd() const;

 private:
  SchedulerJob(Request request, Listener listener, Sampler sampler, int context);

  absl::Status AwaitMask() const;
  bool MaskComesBy(Clock::time_point deadline);
  void Pool(int row, const std::vector<float>& hidden);
  bool IsEnd(Token token) const;
  double EndStep();
  void Emit(const StepTrace& trace, int burst, double step_ms);

  std::vector<Token> tokens_;
  std::optional<MaskThread> masks_;
  FutureMask mask_;  // For the next token.
  const Request request_;
  const Listener listener_;
  const int context_;
  Sampler sampler_;

  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> ended_ = false;
  Outcome outcome_;
  Clock::time_point latest_ = Clock::now();  // Of Submit, then of each step that gave tokens.

  int next_row_ = 0;   // The position of the next result.
  int rows_read_ = 0;  // Of the prompt. A request that is preempted may compute them again.

  std::vector<Token> drafts_;
  std::vector<Token> draft_run_;
  std::vector<std::vector<LogitAdjustment>> draft_adjustments_;
  std::vector<FutureMask> draft_masks_;
  Acceptance acceptance_;
  int drafts_pay_from_ = 0;  // A count of generated tokens.

  int steps_ = 0;  // That gave tokens.
  TokenEvent event_;
  absl::Status choice_error_;
  double last_choice_ms_ = std::numeric_limits<double>::infinity();
  StepTrace aside_trace_;
  std::future<void> aside_;  // Last, as its destructor waits for the thread.
};

inline double MsSince(SchedulerJob::Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(SchedulerJob::Clock::now() - start).count();
}

}  // namespace tandem

#include "runtime/execute/die_group.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "runtime/execute/stall_watch.h"

namespace tandem {
namespace {

absl::Status NotANumber() {
  return absl::DataLossError(
      absl::StrCat("the model produced logits that are not numbers. Its weights are probably damaged: "
                   "download or convert it again. If they are sound, try ",
                   Option("math"), " exact"));
}

}  // namespace

DieGroup::~DieGroup() {
  // The caller may report the failure only after this.
  last_words_ = failure_.ok() ? std::string(Watchdog::kDriverHung)
                              : absl::StrCat("it does not stop, after: ", failure_.message());
  if (!dies_.backends.empty() && dies_.backends[0]->info().kind != DieKind::kCpu)
    closing_.emplace(3 * hooks_.driver_patience, "closing the dies", last_words_);
  if (!workers_) return;
  // NCCL's kernels can be stopped only by an abort, which also frees memory that those still queued behind a
  // stall would use. So a stall gets some more time to end by itself.
  const absl::Duration grace =
      std::min(hooks_.driver_patience / 3, absl::Seconds(std::max(5.0, info_.config.timeout_s)));
  const auto disconnect = [&](int die) {
    const Watchdog watchdog(hooks_.driver_patience, dies_.backends[die]->info().name, last_words_);
    if (absl::IsDeadlineExceeded(failure_)) {
      Deadline deadline(grace);
      dies_.backends[die]
          ->Finish([&] { return deadline.Passed() ? failure_ : absl::OkStatus(); })
          .IgnoreError();
    }
    if (!dies_.trials.empty()) dies_.trials[die]->DropGraphs();
    executors_[die]->Disconnect();
    return absl::OkStatus();
  };
  workers_->RunOnAll(disconnect).IgnoreError();
}

absl::Status DieGroup::RunJobs(Job job, const Job* wait) {
  RETURN_IF_ERROR(failure_);
  StallWatch watch(executors_, info_.config, hooks_);
  const auto first = [&](int die) { return watch.Note(*executors_[die], job(*executors_[die])); };
  const auto second = [&](int die) { return watch.Note(*executors_[die], (*wait)(*executors_[die])); };
  const auto release = [this] {
    for (const auto& executor : executors_) executor->Abort();
  };
  absl::Status status =
      wait != nullptr ? workers_->LaunchOnAll(first, second, release) : workers_->RunOnAll(first, release);
  return failure_ = watch.Explain(std::move(status), *workers_);
}

// A short step's exchanges do not wait for the dies' threads to meet, so it starts only once a long one
// before it has left every stage.
absl::StatusOr<size_t> DieGroup::Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) {
  size_t done = 0;
  for (size_t end = 0; done == end && end < steps.size() && (done == 0 || go_on());) {
    for (++end; end < steps.size() && steps[end].is_short() == steps[done].is_short();) ++end;
    ASSIGN_OR_RETURN(const size_t count, RunOverlapped(steps.subspan(done, end - done), go_on));
    done += count;
  }
  for (const StepPlan& step : steps.first(done)) {
    trace_.rows += step.rows;
    trace_.prefill |= !step.is_reply();
  }
  trace_.ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began_).count();
  trace_is_due_ = info_.config.recording != Recording::kOff;
  return done;
}

// Each die goes through the steps at its own pace, so the stages of a pipeline overlap. A stage begins a step
// once the stage before last has finished it, so that the timeout must cover one stage, not all.
absl::StatusOr<size_t> DieGroup::RunOverlapped(absl::Span<const StepPlan> steps,
                                               absl::FunctionRef<bool()> go_on) {
  // Only a whole graph is launched so quickly that one thread can serve several dies.
  if (steps.size() == 1 && steps[0].is_short() && info_.config.graphs == Graphs::kWhole) {
    const auto wait = [](Executor& die) { return die.Wait(); };
    const Job wait_job = wait;
    RETURN_IF_ERROR(RunJobs([&](Executor& die) { return die.Launch(steps[0]); }, &wait_job));
    return 1;
  }
  Executor& leader = *executors_[0];
  std::atomic<size_t> decided = 0;         // The last step on which the first die has decided.
  std::atomic<size_t> end = steps.size();  // Where all dies stop.
  RETURN_IF_ERROR(OnAllDies([&](Executor& die) {
    const int earlier = die.index() - 2 * GroupSize(info_.config);
    for (size_t step = 0; step < steps.size(); ++step) {
      if (&die == &leader && step > 0) {
        if (!go_on()) end = step;
        decided = step;
        leader.Announce();
      }
      leader.Await([&] { return decided >= step; });
      if (step >= end) break;
      if (earlier >= 0 && !steps[step].is_decode()) die.WaitBehind(*executors_[earlier]);
      RETURN_IF_ERROR(die.Run(steps[step]));
    }
    return absl::OkStatus();
  }));
  return end.load();
}

absl::Status DieGroup::RunMtp(const StepPlan& step, bool follows_draft) {
  return OnAllDies([&](Executor& die) { return die.RunMtp(step, follows_draft); });
}

absl::Status DieGroup::Predict(const StepPlan& step, Sink sink) {
  for (size_t first = 0; first < step.outputs.size();) {
    const Outputs outputs = HeadBatch(executors_[0]->program().capacity, step, first);
    if (first > 0) RETURN_IF_ERROR(OnAllDies([&](Executor& die) { return die.RunHead(outputs); }));
    ASSIGN_OR_RETURN(const auto late, ApplyMasks(outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      ASSIGN_OR_RETURN(Prediction prediction,
                       Collect(i, late[i] ? Engine::kAllLogits : outputs[i].candidates));
      prediction.adjusted = late[i];
      RETURN_IF_ERROR(sink(std::move(prediction)));
    }
    first += outputs.size();
  }
  return step.hidden.empty() ? absl::OkStatus() : HandOutHidden(step, sink);
}

absl::Status DieGroup::HandOutHidden(const StepPlan& step, Sink sink) {
  const auto has_head = [](const auto& die) { return die->program().head.target_count > 0; };
  const Executor* first = std::find_if(executors_.begin(), executors_.end(), has_head)->get();
  std::vector<std::vector<float>> rows;
  RETURN_IF_ERROR(OnAllDies([&](Executor& die) -> absl::Status {
    if (&die != first) return absl::OkStatus();
    ASSIGN_OR_RETURN(rows, die.Hidden(step.hidden));
    return absl::OkStatus();
  }));
  for (std::vector<float>& row : rows) {
    if (!std::all_of(row.begin(), row.end(), [](float value) { return std::isfinite(value); }))
      return NotANumber();
    Prediction prediction;
    prediction.hidden = std::move(row);
    RETURN_IF_ERROR(sink(std::move(prediction)));
  }
  return absl::OkStatus();
}

// The dies pick their candidates again, so a step's graph is the same with masks and without. Returns the
// outputs whose masks were late, and whose logits were copied instead.
absl::StatusOr<std::bitset<Capacity::kHeadRows>> DieGroup::ApplyMasks(Outputs outputs) {
  constexpr std::chrono::microseconds kPatience(500);  // About what sampling from all logits would take.
  std::bitset<Capacity::kHeadRows> late;
  if (std::none_of(outputs.begin(), outputs.end(), [](const auto& one) { return one.mask != nullptr; }))
    return late;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  std::vector<const TokenMask*> masks;
  std::vector<StepPlan::Output> copies;
  for (const StepPlan::Output& output : outputs) {
    const FutureMask* mask = output.mask;
    const bool is_there = mask != nullptr && mask->wait_until(deadline) == std::future_status::ready &&
                          mask->get().ok() &&
                          mask->get()->words.size() * 32 >= static_cast<size_t>(spec_.vocabulary);
    late[masks.size()] = mask != nullptr && !is_there;
    copies.push_back({output.row, late[masks.size()] ? Engine::kAllLogits : 1});
    masks.push_back(is_there ? &*mask->get() : nullptr);
  }
  const auto finish = [](Executor& die) {
    const Watchdog watchdog = die.limits().Guard();
    return die.Finish();
  };
  const Job finish_job = finish;
  RETURN_IF_ERROR(RunJobs([&](Executor& die) { return die.LaunchMasks(copies, masks); }, &finish_job));
  return late;
}

// Joins the dies' shares of one row's result.
absl::StatusOr<Prediction> DieGroup::Collect(size_t output, int candidates) const {
  Prediction prediction;
  if (candidates == Engine::kAllLogits) {
    std::vector<float>& logits = prediction.logits;
    logits.reserve(spec_.vocabulary);
    for (const auto& die : executors_)
      logits.insert(logits.end(), die->Logits(output).begin(), die->Logits(output).end());
    if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); }))
      return NotANumber();
    return prediction;
  }
  std::vector<Candidate>& best = prediction.candidates;
  for (const auto& die : executors_)
    best.insert(best.end(), die->Candidates(output).begin(), die->Candidates(output).end());
  if (!std::all_of(best.begin(), best.end(), [](Candidate one) { return std::isfinite(one.logit); }))
    return NotANumber();
  const auto end = best.begin() + std::min<ptrdiff_t>(candidates, best.end() - best.begin());
  std::partial_sort(best.begin(), end, best.end(), [](Candidate a, Candidate b) {
    return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
  });
  best.erase(end, best.end());
  return prediction;
}

absl::Status DieGroup::Copy(const Transfer& transfer) {
  return OnAllDies([&](Executor& die) {
    Transfer part = transfer;
    for (int before = 0; before < die.index() && part.host != nullptr; ++before) {
      const Program& program = executors_[before]->program();
      const size_t page_bytes = transfer.is_ring_page() ? program.ring_page_bytes : program.page_bytes;
      part.host += transfer.is_state() ? program.state_bytes : page_bytes;
    }
    return die.Copy(part);
  });
}

absl::Status DieGroup::RollBack(int sequence, int spare_state, int rows) {
  return OnAllDies([&](Executor& die) { return die.RollBack(sequence, spare_state, rows); });
}

void DieGroup::BeginTrace() {
  for (const auto& die : executors_) die->recorder().ClearLog();
  trace_.rows = 0;
  trace_.prefill = trace_is_due_ = false;
  began_ = std::chrono::steady_clock::now();
}

const StepTrace& DieGroup::trace() {
  if (!std::exchange(trace_is_due_, false)) return trace_;
  std::vector<const DieLog*> logs;
  logs.reserve(executors_.size());
  for (const auto& die : executors_) logs.push_back(&die->recorder().log());
  Analyze(logs, static_cast<int>(spec_.layers.size()), trace_);
  return trace_;
}

}  // namespace tandem

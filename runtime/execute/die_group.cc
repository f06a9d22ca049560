#include "runtime/execute/die_group.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/mpi/world.h"
#include "kernels/base/deadline.h"
#include "kernels/base/status.h"
#include "runtime/execute/stall_watch.h"

namespace tandem {
namespace {

// Ends a die's wait for another rank once a die of its own rank has failed.
struct Released {
  const std::atomic<bool>& releasing;
  absl::Status operator()() const {
    return releasing ? absl::AbortedError("another die failed") : absl::OkStatus();
  }
};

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
  StallWatch watch(executors_, info_, hooks_);
  const auto first = [&](int die) { return watch.Note(*executors_[die], job(*executors_[die])); };
  const auto second = [&](int die) { return watch.Note(*executors_[die], (*wait)(*executors_[die])); };
  const auto release = [this] {
    releasing_ = true;
    for (const auto& executor : executors_) executor->Abort();
  };
  absl::Status status =
      wait != nullptr ? workers_->LaunchOnAll(first, second, release) : workers_->RunOnAll(first, release);
  return failure_ = watch.Explain(std::move(status), *workers_);
}

// A short step's exchanges do not wait for the dies' threads to meet, so it starts only once a long one
// before it has left every stage.
absl::StatusOr<size_t> DieGroup::RunSteps(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) {
  size_t done = 0;
  for (size_t end = 0; done == end && end < steps.size();) {
    if (done > 0) {
      ASSIGN_OR_RETURN(const bool goes_on, Decide(go_on));
      if (!goes_on) break;
    }
    for (++end; end < steps.size() && steps[end].is_short() == steps[done].is_short();) ++end;
    ASSIGN_OR_RETURN(const size_t count, RunOverlapped(steps.subspan(done, end - done), go_on));
    done += count;
  }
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
    int rows_ahead = 0;
    for (size_t step = 0; step < steps.size(); ++step) {
      if (&die == &leader && step > 0) {
        ASSIGN_OR_RETURN(const bool goes_on, Decide(go_on));
        if (!goes_on) end = step;
        decided = step;
        leader.Announce();
      }
      leader.Await([&] { return decided >= step; });
      if (step >= end) break;
      RETURN_IF_ERROR(steps[step].is_decode() ? die.Run(steps[step])
                                              : RunInTurn(die, steps[step], rows_ahead));
      rows_ahead = std::max(rows_ahead, steps[step].rows);
    }
    return absl::OkStatus();
  }));
  return end.load();
}

absl::StatusOr<bool> DieGroup::Decide(absl::FunctionRef<bool()> go_on) {
  if (ranks_.own != 0) {
    ASSIGN_OR_RETURN(const Payload answer,
                     ranks_.world->Receive(0, {MessageTag::kGoOn}, Released{releasing_}));
    return !answer.empty();
  }
  const bool goes_on = go_on();
  if (ranks_.world != nullptr)
    RETURN_IF_ERROR(ranks_.world->SendToOthers({MessageTag::kGoOn}, Payload(goes_on ? 1 : 0)));
  return goes_on;
}

absl::Status DieGroup::RunInTurn(Executor& die, const StepPlan& step, int rows_ahead) {
  const int distance = 2 * GroupSize(info_.config);
  if (const int earlier = die.index() - distance; earlier >= 0 && ranks_.IsOwn(earlier)) {
    die.WaitBehind(*executors_[earlier - ranks_.first_own()]);
  } else if (earlier >= 0) {
    const MessageTag tag = {MessageTag::kStepDone, earlier};
    RETURN_IF_ERROR(ranks_.world->Receive(ranks_.of_die[earlier], tag, Released{releasing_}).status());
  }
  RETURN_IF_ERROR(die.Run(step, rows_ahead));
  const int later = die.index() + distance;
  if (later >= static_cast<int>(info_.dies.size()) || ranks_.IsOwn(later)) return absl::OkStatus();
  return ranks_.world->Send(ranks_.of_die[later], {MessageTag::kStepDone, die.index()}, {},
                            Released{releasing_});
}

absl::Status DieGroup::MeetRanks() const {
  return ranks_.world != nullptr ? ranks_.world->Agree(absl::OkStatus()) : absl::OkStatus();
}

absl::Status DieGroup::RunMtp(const StepPlan& step, bool follows_draft) {
  return OnAllDies([&](Executor& die) { return die.RunMtp(step, follows_draft); });
}

absl::Status DieGroup::RunHead(Outputs outputs) {
  return OnAllDies([&](Executor& die) { return die.RunHead(outputs); });
}

absl::Status DieGroup::RunMasks(Outputs outputs, Masks masks) {
  const auto finish = [](Executor& die) {
    const Watchdog watchdog = die.limits().Guard();
    return die.Finish();
  };
  const Job finish_job = finish;
  return RunJobs([&](Executor& die) { return die.LaunchMasks(outputs, masks); }, &finish_job);
}

void DieGroup::AddShares(size_t output, int candidates, Prediction& prediction) const {
  const auto append = [](auto& all, auto share) { all.insert(all.end(), share.begin(), share.end()); };
  for (const auto& die : executors_) {
    if (candidates == Engine::kAllLogits) {
      append(prediction.logits, die->Logits(output));
    } else {
      append(prediction.candidates, die->Candidates(output));
    }
  }
}

absl::StatusOr<std::vector<std::vector<float>>> DieGroup::Hidden(absl::Span<const int> rows) {
  std::vector<std::vector<float>> hidden;
  RETURN_IF_ERROR(OnAllDies([&](Executor& die) -> absl::Status {
    if (die.index() != FirstWithHead()) return absl::OkStatus();
    ASSIGN_OR_RETURN(hidden, die.Hidden(rows));
    return absl::OkStatus();
  }));
  return hidden;
}

int DieGroup::FirstWithHead() const {
  const auto has_head = [](const Holdings& die) { return die.has_head; };
  return static_cast<int>(std::find_if(holdings_.begin(), holdings_.end(), has_head) - holdings_.begin());
}

size_t DieGroup::BytesOf(const Transfer& transfer, int first_die, int end_die) const {
  size_t bytes = 0;
  for (int die = first_die; die < end_die; ++die) {
    const Holdings& held = holdings_[die];
    const size_t page_bytes = transfer.is_ring_page() ? held.ring_page_bytes : held.page_bytes;
    bytes += transfer.is_state() ? held.state_bytes : page_bytes;
  }
  return bytes;
}

absl::Status DieGroup::Copy(const Transfer& transfer) {
  return OnAllDies([&](Executor& die) {
    Transfer part = transfer;
    if (part.host != nullptr) part.host += BytesOf(transfer, ranks_.first_own(), die.index());
    return die.Copy(part);
  });
}

absl::Status DieGroup::RollBack(int sequence, int spare_state, int rows) {
  return OnAllDies([&](Executor& die) { return die.RollBack(sequence, spare_state, rows); });
}

std::vector<const DieLog*> DieGroup::Logs() const {
  std::vector<const DieLog*> logs;
  logs.reserve(executors_.size());
  for (const auto& die : executors_) logs.push_back(&die->recorder().log());
  return logs;
}

void DieGroup::ClearLogs() {
  for (const auto& die : executors_) die->recorder().ClearLog();
}

}  // namespace tandem

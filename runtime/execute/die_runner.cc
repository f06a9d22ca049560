#include "runtime/execute/die_runner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

absl::Status NotANumber() {
  return absl::DataLossError(
      absl::StrCat("the model produced logits that are not numbers. Its weights are probably damaged: "
                   "download or convert it again. If they are sound, try ",
                   Option("math"), " exact"));
}

}  // namespace

absl::StatusOr<size_t> DieRunner::Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) {
  ASSIGN_OR_RETURN(const size_t done, RunSteps(steps, go_on));
  for (const StepPlan& step : steps.first(done)) {
    trace_.rows += step.rows;
    trace_.prefill |= !step.is_reply();
  }
  trace_.ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began_).count();
  trace_is_due_ = info().config.recording != Recording::kOff;
  return done;
}

absl::Status DieRunner::Predict(const StepPlan& step, Sink sink) {
  for (size_t first = 0; first < step.outputs.size();) {
    const Outputs outputs = HeadBatch(capacity(), step, first);
    if (first > 0) RETURN_IF_ERROR(RunHead(outputs));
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

absl::Status DieRunner::HandOutHidden(const StepPlan& step, Sink sink) {
  ASSIGN_OR_RETURN(std::vector<std::vector<float>> rows, Hidden(step.hidden));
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
absl::StatusOr<std::bitset<Capacity::kHeadRows>> DieRunner::ApplyMasks(Outputs outputs) {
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
                          mask->get()->words.size() * 32 >= static_cast<size_t>(info().vocabulary);
    late[masks.size()] = mask != nullptr && !is_there;
    copies.push_back({output.row, late[masks.size()] ? Engine::kAllLogits : 1});
    masks.push_back(is_there ? &*mask->get() : nullptr);
  }
  RETURN_IF_ERROR(RunMasks(copies, masks));
  return late;
}

// Joins the dies' shares of one row's result.
absl::StatusOr<Prediction> DieRunner::Collect(size_t output, int candidates) const {
  Prediction prediction;
  if (candidates == Engine::kAllLogits) prediction.logits.reserve(info().vocabulary);
  AddShares(output, candidates, prediction);
  if (candidates == Engine::kAllLogits) {
    const std::vector<float>& logits = prediction.logits;
    if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); }))
      return NotANumber();
    return prediction;
  }
  std::vector<Candidate>& best = prediction.candidates;
  if (!std::all_of(best.begin(), best.end(), [](Candidate one) { return std::isfinite(one.logit); }))
    return NotANumber();
  const auto end = best.begin() + std::min<ptrdiff_t>(candidates, best.end() - best.begin());
  std::partial_sort(best.begin(), end, best.end(), [](Candidate a, Candidate b) {
    return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
  });
  best.erase(end, best.end());
  return prediction;
}

void DieRunner::BeginTrace() {
  ClearLogs();
  trace_.rows = 0;
  trace_.prefill = trace_is_due_ = false;
  began_ = std::chrono::steady_clock::now();
}

const StepTrace& DieRunner::trace() {
  if (!std::exchange(trace_is_due_, false)) return trace_;
  Analyze(Logs(), layers(), trace_);
  return trace_;
}

}  // namespace tandem

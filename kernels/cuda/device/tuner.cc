#include "kernels/cuda/device/tuner.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/deadline.h"
#include "kernels/base/status.h"

namespace tandem::cuda {
namespace {

constexpr absl::Duration kBudget = absl::Seconds(4);
constexpr double kLeastGain = 0.001;  // Of a step. Less is noise.

std::string Describe(const Matrix& matrix) {
  return absl::StrCat(" ", std::string(InfoOf(matrix.type).name), ":", matrix.rows_in_range(), "x",
                      matrix.cols);
}

// Ops with one description share a shape. Empty if the op has only one.
std::string Describe(const Op& op) {
  if (const auto* project = std::get_if<ProjectOp>(&op)) {
    std::string text = absl::StrCat("project", project->input.kind);
    for (int i = 0; i < project->target_count; ++i) text += Describe(project->targets[i].matrix);
    return text;
  }
  if (const auto* up = std::get_if<ExpertsUpOp>(&op))
    return absl::StrCat("up", up->used, Describe(up->gate), Describe(up->shared_gate));
  if (const auto* down = std::get_if<ExpertsDownOp>(&op))
    return absl::StrCat("down", down->used, Describe(down->down), Describe(down->shared_down));
  if (const auto* delta = std::get_if<DeltaOp>(&op))
    return absl::StrCat("delta ", delta->value_heads, "x", delta->head_dim);
  return "";
}

// The whole step is timed, since a kernel's shape also decides how the next one overlaps it.
absl::StatusOr<absl::Duration> TimeStep(Backend& die, absl::Span<const Op> ops, const Step& step) {
  const auto enqueue = [&]() -> absl::Status {
    for (const Op& op : ops) RETURN_IF_ERROR(die.Run(op, step));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<Graph> graph, die.Capture(enqueue));
  const absl::Time first = absl::Now();
  absl::Duration best = absl::InfiniteDuration();
  for (int run = 0; run < 3 || absl::Now() - first < absl::Milliseconds(6); ++run) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(graph->Launch());
    Deadline deadline(absl::Minutes(1));
    RETURN_IF_ERROR(die.Finish([&] {
      if (!deadline.Passed()) return absl::OkStatus();
      return absl::DeadlineExceededError(
          "a step took over a minute; look for errors in dmesg and nvidia-smi");
    }));
    best = std::min(best, absl::Now() - start);
    if (best > kBudget / 8) break;
  }
  return best;
}

}  // namespace

int Tuner::Shapes(const Op& op) const {
  if (std::holds_alternative<DeltaOp>(op)) return kDeltaShapes;
  return dependent_launch_ ? kOverlappedMatVecShapes : kMatVecShapes;
}

// Choice 0 is the rule of thumb; each shape follows, and then each with Tuning::early.
int Tuner::Choices(const Op& op) const { return 1 + Shapes(op) * (dependent_launch_ ? 2 : 1); }

Tuning Tuner::For(const Op& op, const Step& step) const {
  int choice = forced_choice_ > 0 ? (forced_choice_ - 1) % (Choices(op) - 1) + 1 : 0;
  if (!chosen_.empty() && step.rows == 1) {
    const auto found = chosen_.find(Describe(op));
    if (found != chosen_.end()) choice = found->second;
  }
  return choice > 0 ? Tuning{(choice - 1) % Shapes(op) + 1, choice > Shapes(op)} : Tuning{};
}

absl::Status Tuner::Tune(Backend& die, absl::Span<const Op> ops, const Step& step, LaunchShapes& known) {
  struct Kind {
    std::string name;
    int choices;
    int uses;
  };
  const auto key = [&](const std::string& name) {
    return absl::StrCat(card_, dependent_launch_ ? ", overlapped: " : ": ", name);
  };
  std::vector<Kind> open;
  for (const Op& op : ops) {
    const std::string name = Describe(op);
    if (name.empty()) continue;
    const auto stored = known.find(key(name));
    if (stored != known.end() && stored->second >= 0 && stored->second < Choices(op)) {
      chosen_[name] = stored->second;
      continue;
    }
    auto kind = std::find_if(open.begin(), open.end(), [&](const Kind& other) { return other.name == name; });
    if (kind == open.end()) kind = open.insert(kind, {name, Choices(op), 0});
    ++kind->uses;
  }
  if (open.empty()) return absl::OkStatus();
  std::stable_sort(open.begin(), open.end(), [](const Kind& a, const Kind& b) { return a.uses > b.uses; });

  const absl::Time start = absl::Now();
  RETURN_IF_ERROR(TimeStep(die, ops, step).status());  // An idle card raises its clocks only under load.
  ASSIGN_OR_RETURN(absl::Duration best, TimeStep(die, ops, step));
  absl::Duration saved;  // Counted within turns, since the card's own speed drifts.
  // A kind's best shape depends on its neighbours', so they take turns until none gains, or time is up.
  size_t turns = 0;
  for (size_t since_gain = 0; since_gain < open.size(); ++turns, ++since_gain) {
    const Kind& kind = open[turns % open.size()];
    if (absl::Now() - start + 3 * best * kind.choices >= kBudget) break;
    int& choice = chosen_[kind.name];
    const int holder = choice;
    int winner = holder;
    for (int step_on = 0; step_on < kind.choices; ++step_on) {
      choice = (holder + step_on) % kind.choices;
      ASSIGN_OR_RETURN(const absl::Duration time, TimeStep(die, ops, step));
      if (choice != holder && time > best * (1 - kLeastGain)) continue;
      if (choice != holder) saved += best - time;
      best = time;
      winner = choice;
    }
    known[key(kind.name)] = choice = winner;
    if (winner != holder) since_gain = 0;
  }
  spdlog::info(
      "{}: timed the launch shapes of {} of {} kinds of op in {:.1f} s; a step by itself takes {:.2f} ms, "
      "{:.2f} less than untuned",
      die.info().name, std::min(turns, open.size()), open.size(), absl::ToDoubleSeconds(absl::Now() - start),
      absl::ToDoubleMilliseconds(best), absl::ToDoubleMilliseconds(saved));
  return absl::OkStatus();
}

}  // namespace tandem::cuda

#include "runtime/startup/warm_up.h"

#include <algorithm>
#include <iterator>

#include "kernels/base/status.h"
#include "runtime/plan/lower.h"
#include "runtime/startup/read_rate.h"
#include "runtime/startup/tuning.h"

namespace tandem {
namespace {

// Its sequences all write to page 0, whose contents nothing reads later.
StepPlan TrialStep(int runs, int rows) {
  static constexpr Token kTokens[kMaxBatchRows] = {};
  static constexpr int32_t kPages[1] = {};
  StepPlan step;
  for (int run = 0; run < runs; ++run) {
    step.Add({run, 0, absl::MakeSpan(kTokens, (rows - step.rows) / (runs - run)), kPages});
    step.outputs.push_back({step.rows - 1, /*candidates=*/1});
  }
  return step;
}

// A one-row step has just been rehearsed.
absl::Status Tune(Executor& die) {
  constexpr size_t kWorthTuning = size_t{32} << 20;  // A smaller step is all launches, whatever their shape.
  const std::vector<Op>& all = die.program().decode;
  std::vector<Op> ops;
  std::remove_copy_if(all.begin(), all.end(), std::back_inserter(ops), IsExchange);
  size_t bytes = 0;
  for (const Op& op : ops) bytes += WeightBytes(op);
  if (bytes < kWorthTuning) return absl::OkStatus();
  const Watchdog watchdog = die.limits().Guard();
  return TuneWithCache(die.backend(), ops, die.MakeStep(1), TuningFile());
}

}  // namespace

absl::StatusOr<double> MeasureLastProduct(Executor& die) {
  const std::vector<Op>& ops = die.program().decode;
  const auto last = std::find_if(ops.rbegin(), ops.rend(),
                                 [](const Op& op) { return std::holds_alternative<ProjectOp>(op); });
  if (last == ops.rend()) return 0;
  const Watchdog watchdog = die.limits().Guard();
  const Step step = die.MakeStep(1);
  RETURN_IF_ERROR(die.backend().Run(*last, step));  // Loads its kernel.
  RETURN_IF_ERROR(die.Finish());
  return MeasureProduct(die.backend(), std::get<ProjectOp>(*last), step, [&] { return die.Finish(); });
}

// Loading a kernel can wait for a running one, so each is first run while no die is waiting for another.
absl::Status WarmUp(DieGroup& dies, const Capacity& capacity, const Hooks& hooks) {
  RETURN_IF_ERROR(dies.OnAllDies([](Executor& die) { return die.Prepare(); }));
  if (dies.info().config.dies.kind == DieKind::kCpu) return absl::OkStatus();

  const int batch = capacity.decode_rows();
  const int most_rows = std::min(capacity.short_rows(), batch * capacity.context);
  // Its one output makes it no decode step, even if its runs are single rows.
  const auto with_runs = [&](int rows) {
    StepPlan step = TrialStep(std::min(batch, rows), rows);
    step.outputs.resize(1);
    return step;
  };
  const StepPlan steps[] = {with_runs(most_rows), TrialStep(batch, batch), TrialStep(1, 1)};
  RETURN_IF_ERROR(dies.OnAllDies([&](Executor& die) {
    // Steps of different sizes take different kernels.
    for (int rows = most_rows; rows > 0; --rows) {
      if (rows > 1) RETURN_IF_ERROR(die.Rehearse(with_runs(rows)));
      if (rows <= batch) RETURN_IF_ERROR(die.Rehearse(TrialStep(rows, rows)));
    }
    if (capacity.drafts) RETURN_IF_ERROR(die.RehearseHead());
    return hooks.kernels_run ? Tune(die) : absl::OkStatus();
  }));
  RETURN_IF_ERROR(dies.MeetRanks());
  for (const StepPlan& step : steps)
    RETURN_IF_ERROR(dies.OnAllDies([&](Executor& die) { return die.Run(step); }));
  RETURN_IF_ERROR(dies.OnAllDies([](Executor& die) { return die.Capture(); }));
  RETURN_IF_ERROR(dies.MeetRanks());
  return dies.OnAllDies([&](Executor& die) { return die.Run(TrialStep(1, 1)); });
}

}  // namespace tandem

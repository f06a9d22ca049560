// Copies between the dies, from 1 KB up.
#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "tools/measure/probe/sections.h"

namespace tandem::probe {
namespace {

constexpr size_t kSmallestBytes = 1024;

// Copies that are only issued cost about the same, so which of two is dearer would be left to chance.
constexpr double kLeastCostRatio = 1.5;

// The smallest copy takes microseconds, unless it waits for another program's time slice.
constexpr double kBusyUs = 200;

class Sweep {
 public:
  explicit Sweep(Rig& rig) : rig_(rig), capacity_(rig.settings().largest_copy_bytes) {}

  absl::Status Prepare() {
    for (int die = 0; die < 2; ++die) {
      RETURN_IF_ERROR(rig_.RequireRoom(die, 2 * capacity_));
      patterns_[die] = Pattern(capacity_, die);
      ASSIGN_OR_RETURN(sources_[die], rig_.Allocate(die, capacity_));
      ASSIGN_OR_RETURN(targets_[die], rig_.Allocate(die, capacity_));
      RETURN_IF_ERROR(rig_.Move(die, sources_[die].get(), patterns_[die].data(), capacity_));
    }
    return absl::OkStatus();
  }

  // One copy at a time, and the best of several, so that neither amortising nor a busy host can hide it.
  absl::Status CheckDraining(int from) {
    constexpr int kTries = 5;
    double best_us[2] = {std::numeric_limits<double>::max(), std::numeric_limits<double>::max()};
    RETURN_IF_ERROR(rig_.Clear(1 - from, targets_[1 - from].get(), capacity_));
    for (int attempt = 0; attempt < 2 * kTries; ++attempt) {
      const int large = attempt / kTries;
      ASSIGN_OR_RETURN(const Timing timing, rig_.Time(Copies(from, large != 0 ? capacity_ : kSmallestBytes)));
      best_us[large] = std::min(best_us[large], timing.us);
    }
    RETURN_IF_ERROR(Verify(from, capacity_, 1));
    if (best_us[1] > kLeastCostRatio * best_us[0]) return absl::OkStatus();
    const std::string times = absl::StrFormat("a copy of %d bytes took %.1f us and one of %d bytes %.1f",
                                              capacity_, best_us[1], kSmallestBytes, best_us[0]);
    if (best_us[0] > kBusyUs)
      return GuardError(times + ": the dies are busy", "close other programs that use them");
    return GuardError(times + ": the clock stopped before the copy had ended");
  }

  absl::StatusOr<SweepResult> Measure(size_t bytes) {
    std::vector<Load> loads = {Copies(0, bytes), Copies(1, bytes)};
    for (Load& load : loads) {
      RETURN_IF_ERROR(rig_.Calibrate(load, static_cast<int>(std::min<size_t>(kDepth, capacity_ / bytes))));
    }
    Samples ways[3];  // From die 0, from die 1, and both.
    for (int repeat = 0; repeat < rig_.settings().repeats; ++repeat) {
      for (int turn = 0; turn < 3; ++turn) {
        const int way = repeat % 2 == 0 ? turn : 2 - turn;
        RETURN_IF_ERROR(Sample(way < 2 ? std::vector{loads[way]} : loads, bytes, ways[way]));
      }
    }
    return SweepResult{bytes, ways[0].Medians(), ways[1].Medians(), ways[2].Medians()};
  }

 private:
  struct Samples {
    SweepResult::Way Medians() const { return {Median(gb_per_s), Median(us), Median(issue_us)}; }
    std::vector<double> gb_per_s, us, issue_us;
  };

  // Each copy has a place of its own, so that each can be checked.
  Load Copies(int from, size_t bytes) {
    return {from, 1, [this, from, bytes](int index) {
              return rig_.pair().Copy(from, 1 - from, targets_[1 - from].get() + index * bytes,
                                      sources_[from].get() + index * bytes, bytes);
            }};
  }

  absl::Status Verify(int from, size_t bytes, int count) {
    return rig_.Expect(1 - from, targets_[1 - from].get(), patterns_[from].data(), bytes * count,
                       absl::StrFormat("a copy of %d bytes from die %d did not arrive intact", bytes, from));
  }

  absl::Status Sample(const std::vector<Load>& loads, size_t bytes, Samples& samples) {
    for (const Load& load : loads) {
      RETURN_IF_ERROR(rig_.Clear(1 - load.die, targets_[1 - load.die].get(), bytes * load.count));
    }
    std::vector<Timing> timings(1);
    if (loads.size() == 1) {
      ASSIGN_OR_RETURN(timings[0], rig_.Time(loads[0]));
    } else {
      ASSIGN_OR_RETURN(timings, rig_.TimeTogether(loads));
    }
    SweepResult::Way way;
    for (size_t index = 0; index < loads.size(); ++index) {
      const Timing& timing = timings[index];
      RETURN_IF_ERROR(Verify(loads[index].die, bytes, loads[index].count));
      RETURN_IF_ERROR(rig_.CheckRate(timing.GbPerS(bytes), absl::StrFormat("a copy of %d bytes", bytes)));
      way = {way.gb_per_s + timing.GbPerS(bytes), std::max(way.us, timing.us),
             std::max(way.issue_us, timing.issue_us)};
    }
    samples.gb_per_s.push_back(way.gb_per_s);
    samples.us.push_back(way.us);
    samples.issue_us.push_back(way.issue_us);
    return absl::OkStatus();
  }

  Rig& rig_;
  const size_t capacity_;
  std::vector<uint32_t> patterns_[2];
  Memory sources_[2], targets_[2];
};

}  // namespace

absl::Status MeasureSweep(Rig& rig, Results& results) {
  Sweep sweep(rig);
  RETURN_IF_ERROR(sweep.Prepare());
  for (int from = 0; from < 2; ++from) RETURN_IF_ERROR(sweep.CheckDraining(from));
  std::vector<SweepResult> sizes;
  const Settings& settings = rig.settings();
  for (size_t bytes = kSmallestBytes; bytes <= settings.largest_copy_bytes; bytes *= settings.sweep_factor) {
    ASSIGN_OR_RETURN(sizes.emplace_back(), sweep.Measure(bytes));
  }
  results.sweep = std::move(sizes);
  return absl::OkStatus();
}

}  // namespace tandem::probe

// Runs the arms of `tandem ab`, and keeps what was measured. docs/measuring.md has the method.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/scheduler.h"
#include "tools/measure/ab/arms.h"
#include "tools/measure/report/breakdown.h"
#include "tools/measure/report/sensor_watch.h"
#include "tools/measure/sensors/sensors.h"

namespace tandem {

struct Experiment {
  std::vector<Arm> arms;
  std::vector<Token> prompt;
  int tokens = 64;             // Decoded in each turn.
  int rounds = 12;             // At least 2.
  bool one_at_a_time = false;  // Even if all arms would fit in memory together.
  bool may_add_arm = false;    // One that streams every product, if `stream` turns out to stream little.

  std::function<absl::StatusOr<std::unique_ptr<Engine>>(const RunConfig&)> load;
  std::function<bool(Token)> ends_reply = [](Token) { return false; };
};

// One arm's part of one round.
struct Turn {
  double start_ms = 0;  // Since the first round began.
  double ms = 0;
  std::vector<double> token_ms = {};
  std::vector<SensorRecord> sensors = {};
  std::optional<Outcome> reply = {};  // If the arm generated its own text.

  // The median token; of a reply the mean, since most of its tokens may come in a few quick bursts.
  double typical_ms() const;
};

struct ArmResult {
  Arm arm;
  EngineInfo info = {};
  std::vector<double> divergences = {};  // KL from the first arm, at some of the tokens. Empty for that arm.
  std::vector<Turn> turns = {};
  Breakdown breakdown = {};
};

struct SkippedArm {
  std::string name;
  std::string reason;
  bool failed;  // It loaded, so it should have run.
};

struct Findings {
  std::vector<ArmResult> arms;  // Those that ran in every round; at least one.
  std::vector<SkippedArm> skipped;
  std::vector<int> order;  // Into `arms`.
  bool one_at_a_time = false;
};

// If so, each arm generates its own reply: drafts can be judged only on text that the model itself writes.
bool ComparesDrafts(const std::vector<Arm>& arms);

// An error if no arm can run, or if the one that the others are compared with fails later.
absl::StatusOr<Findings> RunExperiment(const Experiment& experiment, Sensors& sensors);

}  // namespace tandem

// Collects the tokens of one reply, and gives its tandem.run report.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.h"
#include "tools/measure/report/breakdown.h"
#include "tools/measure/report/sensor_watch.h"
#include "tools/measure/sensors/sensors.h"

namespace tandem {

// Used by one thread at a time. The engine needs RunConfig::recording for anything but the latencies.
class RunRecorder {
 public:
  // Both must outlive it. The sensors are read from the first token until Finish.
  RunRecorder(const EngineInfo& info, Sensors& sensors) : info_(info), sensors_(sensors) {}

  // `reused` of the prompt's tokens were in the engine already.
  void SetPrompt(int tokens, int reused);

  // An engine call for this reply that gave no token, such as a part of the prompt. It counts to the next.
  void AddStep(const StepTrace& step);

  // `ms` runs from the step before, or from the request, and covers `step` and those added since. A step that
  // gave a `burst` of tokens comes with each of them, and `ms` is then that token's share.
  void AddToken(Token token, std::string text, double ms, const StepTrace& step, int burst = 1);

  void SetDrafts(int drafted, int accepted);

  // Call it once. `report` is from StartReport("tandem.run", ...).
  nlohmann::ordered_json Finish(nlohmann::ordered_json report);

 private:
  struct Parts {
    double compute_ms = 0, transfer_ms = 0, wait_ms = 0;

    Parts Times(double factor) const { return {compute_ms * factor, transfer_ms * factor, wait_ms * factor}; }
  };
  struct Entry {
    Token token;
    int batch;
    int step;
    double ms;
    std::string text;
    std::vector<Parts> lanes;
  };
  struct Detail {
    size_t index = 0;
    std::vector<std::vector<TraceSpan>> lanes;
  };

  void CloseBurst();
  void KeepDetail(const StepTrace& step);
  nlohmann::ordered_json DescribeToken(size_t index) const;
  nlohmann::ordered_json Summarize() const;

  const EngineInfo& info_;
  Sensors& sensors_;
  int prompt_tokens_ = 0;
  int reused_tokens_ = 0;
  int drafted_ = 0;
  int accepted_ = 0;
  int burst_ = 0;    // Of the latest step.
  int awaited_ = 0;  // Of its tokens.
  std::vector<Parts> pending_;
  std::vector<Entry> entries_;
  Breakdown breakdown_;
  std::optional<SensorWatch> watch_;

  // Every span is kept of a few tokens, spread evenly over the reply, and of the slowest.
  std::vector<Detail> details_;
  size_t detail_stride_ = 1;
  Detail slowest_;
};

}  // namespace tandem

// What /metrics shows. Safe from any thread.
#pragma once

#include <prometheus/histogram.h>

#include <string>

#include "runtime/scheduler.h"

namespace tandem {

class Metrics {
 public:
  Metrics();

  void Observe(const TokenEvent& event);

  // In Prometheus's text format.
  std::string Text(const SchedulerStatistics& statistics, const EngineInfo& info) const;

 private:
  prometheus::Histogram first_token_;
  prometheus::Histogram next_token_;
};

// As the metrics and the log name it.
const char* ToString(Outcome::Reason reason);

}  // namespace tandem

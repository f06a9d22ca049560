// Where the time of an average step of a reply goes: by die, by kind of op and by layer.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "runtime/trace/trace.h"

namespace tandem {

// To a tenth of a microsecond. Parts are rounded down and wholes up, so that parts never exceed their whole.
double RoundPart(double ms);
double RoundWhole(double ms);

// Where a lane's entry goes in `owner`: at the end of "dies", or as "host" after those of so many dies.
nlohmann::ordered_json& LaneIn(nlohmann::ordered_json& owner, size_t lane, size_t dies);

class Breakdown {
 public:
  // Leaves out a step that recorded nothing.
  void Add(const StepTrace& step);

  // Of the mean step, summed over the dies.
  double TransferMs() const;

  // Sets "breakdown" in `owner`, unless nothing was recorded.
  void WriteTo(nlohmann::ordered_json& owner) const;

 private:
  // A step with drafts has only some kinds of op, and tells the bytes of none.
  struct KindSteps {
    int with_op = 0;
    int with_bytes = 0;
  };

  int steps_ = 0;
  double ms_ = 0;
  std::vector<DieTrace> sums_;                               // Of each lane, without spans.
  std::vector<std::array<KindSteps, kOpKinds>> kind_steps_;  // Of each lane.
  size_t dies_ = 0;
};

// Sets the median, the tail and the rate in `owner`; the median under `median_name`. Needs one token.
void WriteLatency(const std::vector<double>& token_ms, const char* median_name,
                  nlohmann::ordered_json& owner);

}  // namespace tandem

// Measures tokens per second on random tokens.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/engine.h"

namespace tandem {

struct ThroughputTest {
  enum class Kind : uint8_t {
    kPrompt,      // Each sequence in turn prefills `tokens`.
    kGeneration,  // All sequences decode together, `tokens` times.
    kVerify,      // kVerifySteps steps of one sequence, each of a token and `tokens` - 1 drafts.
  };
  static constexpr int kVerifySteps = 8;

  int kept_tokens() const { return rejects ? tokens - 1 : tokens; }  // Of a step under kVerify.
  int length() const { return kind == Kind::kVerify ? kept_tokens() * kVerifySteps : tokens; }

  // As "pp512", "tg128", "tg128+sample", "verify4", "reject4" or "round4".
  std::string name() const {
    if (kind == Kind::kVerify)
      return (drafts ? "round" : (rejects ? "reject" : "verify")) + std::to_string(tokens);
    return (kind == Kind::kPrompt ? "pp" : "tg") + std::to_string(tokens) + (sample ? "+sample" : "");
  }

  Kind kind = Kind::kPrompt;
  int tokens = 0;
  int depth = 0;     // Tokens that each sequence holds beforehand. Filling them is not timed.
  int parallel = 1;  // Sequences.

  // Each step also draws a token, at temperature 0.7, top-k 20 and top-p 0.8, with a presence penalty of 1.5.
  // It is still fed random ones.
  bool sample = false;

  bool drafts =
      false;  // Under kVerify, the MTP block first makes as many drafts. Random ones are still verified.
  bool rejects = false;  // Under kVerify, the last draft is taken as wrong. Else all are accepted.
};

// Of the timed calls of the engine.
struct ThroughputDetail {
  std::vector<double> call_ms;
  // As StepTrace's, summed, without layers and spans. Empty unless the engine records.
  std::vector<DieTrace> lanes;
};

// The rate of each repetition, over all sequences, after a warm-up of one whole prompt or one step.
absl::StatusOr<std::vector<double>> MeasureThroughput(Engine& engine, const ThroughputTest& test,
                                                      int repetitions, ThroughputDetail* detail = nullptr);

}  // namespace tandem

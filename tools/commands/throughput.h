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
  };

  // As "pp512" or "tg128".
  std::string name() const { return (kind == Kind::kPrompt ? "pp" : "tg") + std::to_string(tokens); }

  Kind kind = Kind::kPrompt;
  int tokens = 0;
  int depth = 0;     // Tokens that each sequence holds beforehand. Filling them is not timed.
  int parallel = 1;  // Sequences.
};

// The rate of each repetition, over all sequences, after a warm-up of one whole prompt or one token.
absl::StatusOr<std::vector<double>> MeasureThroughput(Engine& engine, const ThroughputTest& test,
                                                      int repetitions);

}  // namespace tandem

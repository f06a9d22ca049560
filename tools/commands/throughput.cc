#include "tools/commands/throughput.h"

#include <chrono>
#include <random>

#include "kernels/base/status.h"

namespace tandem {
namespace {

class Workload {
 public:
  Workload(Engine& engine, const ThroughputTest& test) : engine_(engine), test_(test) {}

  // A model with recurrent state cannot go back, so it is filled again each time.
  absl::Status GoToDepth() {
    for (int sequence = 0; sequence < test_.parallel; ++sequence) {
      const int missing = test_.depth - engine_.Truncate(sequence, test_.depth);
      if (missing > 0) RETURN_IF_ERROR(Prefill(sequence, missing));
    }
    return absl::OkStatus();
  }

  absl::Status Run(int tokens) {
    if (test_.kind == ThroughputTest::Kind::kPrompt) {
      for (int sequence = 0; sequence < test_.parallel; ++sequence)
        RETURN_IF_ERROR(Prefill(sequence, tokens));
      return absl::OkStatus();
    }
    std::vector<Engine::Next> batch(test_.parallel);
    for (int step = 0; step < tokens; ++step) {
      for (int sequence = 0; sequence < test_.parallel; ++sequence)
        batch[sequence] = {sequence, RandomToken()};
      RETURN_IF_ERROR(engine_.Decode(batch, 1).status());
    }
    return absl::OkStatus();
  }

 private:
  Token RandomToken() { return static_cast<Token>(random_() % engine_.info().vocabulary); }

  absl::Status Prefill(int sequence, int count) {
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = RandomToken();
    return engine_.Prefill(sequence, tokens, 1).status();
  }

  Engine& engine_;
  const ThroughputTest& test_;
  std::mt19937 random_;  // Its default seed gives every configuration the same tokens.
};

}  // namespace

absl::StatusOr<std::vector<double>> MeasureThroughput(Engine& engine, const ThroughputTest& test,
                                                      int repetitions) {
  Workload workload(engine, test);
  for (int sequence = 0; sequence < test.parallel; ++sequence) engine.Truncate(sequence, 0);
  RETURN_IF_ERROR(workload.Run(test.kind == ThroughputTest::Kind::kPrompt ? test.tokens : 1));
  std::vector<double> rates;
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    RETURN_IF_ERROR(workload.GoToDepth());
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(workload.Run(test.tokens));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(static_cast<double>(test.tokens) * test.parallel / seconds.count());
  }
  return rates;
}

}  // namespace tandem

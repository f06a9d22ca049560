#include "tools/cli/throughput.h"

#include <chrono>
#include <random>
#include <utility>

#include "kernels/base/status.h"
#include "runtime/generate/sampler.h"

namespace tandem {
namespace {

class Workload {
 public:
  Workload(Engine& engine, const ThroughputTest& test) : engine_(engine), test_(test) {}

  // A sequence that cannot go back so far, as with recurrent state, is filled again each time.
  absl::Status GoToDepth() {
    for (int sequence = 0; sequence < test_.parallel; ++sequence) {
      const int missing = test_.depth - engine_.Truncate(sequence, test_.depth);
      if (missing > 0) RETURN_IF_ERROR(Prefill(sequence, missing));
    }
    return absl::OkStatus();
  }

  absl::Status Run(int tokens, ThroughputDetail* detail) {
    if (test_.kind == ThroughputTest::Kind::kPrompt) {
      for (int sequence = 0; sequence < test_.parallel; ++sequence)
        RETURN_IF_ERROR(Timed(detail, [&] { return Prefill(sequence, tokens); }));
      return absl::OkStatus();
    }
    if (test_.kind == ThroughputTest::Kind::kVerify) {
      for (int done = 0; done < tokens; done += test_.kept_tokens())
        RETURN_IF_ERROR(Timed(detail, [&] { return Verify(); }));
      return absl::OkStatus();
    }
    samplers_.clear();
    for (int sequence = 0; test_.sample && sequence < test_.parallel; ++sequence) {
      SamplerConfig config;
      config.temperature = 0.7, config.top_k = 20, config.top_p = 0.8, config.presence_penalty = 1.5;
      ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(config, engine_.info().vocabulary));
      samplers_.push_back(std::move(sampler));
    }
    for (int step = 0; step < tokens; ++step) RETURN_IF_ERROR(Timed(detail, [&] { return Decode(); }));
    return absl::OkStatus();
  }

 private:
  Token RandomToken() { return static_cast<Token>(random_() % engine_.info().vocabulary); }

  absl::Status Prefill(int sequence, int count) {
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = RandomToken();
    return engine_.Prefill(sequence, tokens, 1).status();
  }

  absl::Status Verify() {
    std::vector<Token> tokens(test_.tokens);
    for (Token& token : tokens) token = RandomToken();
    if (test_.drafts)
      RETURN_IF_ERROR(engine_.PredictDrafts({0, {tokens.data(), 1}}, test_.tokens - 1).status());
    Engine::Run run = {0, tokens};
    run.drafts = test_.tokens - 1;
    RETURN_IF_ERROR(engine_.Step({run}, [](size_t, const Prediction&) { return absl::OkStatus(); }));
    return run.drafts > 0 ? engine_.Accept(0, test_.kept_tokens() - 1) : absl::OkStatus();
  }

  absl::Status Decode() {
    std::vector<Engine::Next> batch(test_.parallel);
    for (int sequence = 0; sequence < test_.parallel; ++sequence) batch[sequence] = {sequence, RandomToken()};
    for (size_t row = 0; row < samplers_.size(); ++row) batch[row].adjustments = samplers_[row].adjustments();
    ASSIGN_OR_RETURN(const std::vector<Prediction> predictions,
                     engine_.Decode(batch, samplers_.empty() ? 1 : samplers_[0].candidates()));
    for (size_t row = 0; row < samplers_.size(); ++row) samplers_[row].Sample(predictions[row]);
    return absl::OkStatus();
  }

  // The analysis of the trace is timed too.
  absl::Status Timed(ThroughputDetail* detail, absl::FunctionRef<absl::Status()> call) {
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(call());
    if (detail == nullptr) return absl::OkStatus();
    const StepTrace& trace = engine_.trace();
    detail->lanes.resize(trace.lanes());
    for (size_t index = 0; index < trace.lanes(); ++index) {
      const DieTrace& lane = trace.lane(index);
      DieTrace& sum = detail->lanes[index];
      sum.compute_ms += lane.compute_ms;
      sum.transfer_ms += lane.transfer_ms;
      sum.wait_ms += lane.wait_ms;
      for (int kind = 0; kind < kOpKinds; ++kind) sum.by_kind[kind] += lane.by_kind[kind];
    }
    detail->call_ms.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    return absl::OkStatus();
  }

  Engine& engine_;
  std::vector<Sampler> samplers_;  // One for each sequence, or none.
  const ThroughputTest& test_;
  std::mt19937 random_;  // Its default seed gives every configuration the same tokens.
};

}  // namespace

absl::StatusOr<std::vector<double>> MeasureThroughput(Engine& engine, const ThroughputTest& test,
                                                      int repetitions, ThroughputDetail* detail) {
  Workload workload(engine, test);
  for (int sequence = 0; sequence < test.parallel; ++sequence) engine.Truncate(sequence, 0);
  RETURN_IF_ERROR(workload.Run(test.kind == ThroughputTest::Kind::kPrompt ? test.tokens : 1, nullptr));
  std::vector<double> rates;
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    RETURN_IF_ERROR(workload.GoToDepth());
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(workload.Run(test.length(), detail));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(static_cast<double>(test.length()) * test.parallel / seconds.count());
  }
  return rates;
}

}  // namespace tandem

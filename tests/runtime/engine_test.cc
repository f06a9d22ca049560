// Holds every configuration of the engine to the float64 reference.
//
// A GPU configuration is skipped where it is unavailable; with TANDEM_REQUIRE_GPU=1, only one that needs two
// GPUs is. TANDEM_TEST_MODEL=TEXT keeps the models of engine_cases.cc whose names hold TEXT.
#include "runtime/engine.h"

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/runtime/engine_cases.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tiny_model.h"

namespace tandem {
namespace {

struct Variant {
  std::string name;
  std::map<std::string, std::string> options;
  int dies = 1;
};

void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

std::vector<Variant> AllVariants() {
  std::vector<Variant> variants = {
      {"cpu_single", {{"dies", "cpu:1"}, {"scheme", "single"}, {"threads", "2"}}, 1},
      {"cpu_tp2", {{"dies", "cpu:2"}, {"scheme", "tp"}, {"threads", "2"}}, 2},
      {"cpu_tp3", {{"dies", "cpu:3"}, {"scheme", "tp"}, {"threads", "3"}}, 3}};
  const std::vector<std::string> modes = {"off", "fragments", "whole"};
  for (const std::string& graphs : modes) {
    variants.push_back(
        {"cuda_single_" + graphs, {{"dies", "cuda:0"}, {"scheme", "single"}, {"graphs", graphs}}});
  }
  for (const auto& [name, dies] : {std::pair{"split", "split:0:8"}, std::pair{"pair", "cuda:0,1"}}) {
    for (const char* comm : {"peer", "nccl"}) {
      for (const std::string& graphs : modes) {
        variants.push_back({absl::StrFormat("cuda_%s_%s_%s", name, comm, graphs),
                            {{"dies", dies}, {"scheme", "tp"}, {"comm", comm}, {"graphs", graphs}},
                            2});
      }
    }
  }
  return variants;
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Every weight that a die holds is cut on an axis that divides by both 2 and 3, or is small.
const EngineCase& EvenCase() {
  static const EngineCase even = [] {
    EngineCase test{"even", TinyModel("qwen35moe")};
    TinyModel& m = test.model;
    m.width = 64, m.heads = 12, m.kv_heads = 6, m.key_heads = 6, m.value_heads = 12, m.state_dim = 64;
    m.experts = 4, m.expert_ffn = 1536, m.shared_ffn = 1536, m.mtp = true;
    test.tokens = 256;
    return test;
  }();
  return even;
}

// `checkpoint` with every weight of one F32 tensor replaced.
Checkpoint Overwritten(Checkpoint checkpoint, const std::string& name, float value) {
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.name != name) continue;
    tensor.row = [row = std::vector<float>(tensor.cols, value)](int64_t, uint8_t*) {
      return reinterpret_cast<const uint8_t*>(row.data());
    };
  }
  return checkpoint;
}

class EngineTest : public testing::TestWithParam<Variant> {
 protected:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Checkpoint& checkpoint, const EngineCase& test,
                                                        Math math) {
    RunConfig config;
    for (const auto& [name, value] : GetParam().options) RETURN_IF_ERROR(SetOption(config, name, value));
    config.math = math;
    config.context = test.tokens;
    config.chunk = test.chunk;
    config.sequences = test.sequences;
    config.timeout_s = 10;
    return Engine::Create(checkpoint, config);
  }

  // Ends the test as skipped or failed, for the error that kept its engine from being created.
  static void GiveUp(const absl::Status& status) {
    const std::string& dies = GetParam().options.at("dies");
    const bool required =
        dies.rfind("cpu", 0) == 0 || (Environment("TANDEM_REQUIRE_GPU") == "1" && dies != "cuda:0,1");
    if (absl::IsUnavailable(status) && !required) GTEST_SKIP() << status.message();
    FAIL() << status;
  }

  static void CheckAllCases(Math math) {
    std::vector<std::string> failures;
    double error = 0;
    int checked = 0;
    for (const EngineCase& test : EngineCases()) {
      if (test.name.find(Environment("TANDEM_TEST_MODEL")) == std::string::npos) continue;
      if (math == Math::kFast && !test.also_fast) continue;
      const auto engine = Create(CheckpointOf(test), test, math);
      if (absl::IsUnavailable(engine.status()) && checked == 0) return GiveUp(engine.status());
      ++checked;
      const EngineVerdict verdict =
          engine.ok()
              ? CheckEngine(**engine, test)
              : EngineVerdict{{test.name + " create: " + engine.status().ToString()}, 0, engine.status()};
      failures.insert(failures.end(), verdict.failures.begin(), verdict.failures.end());
      error = std::max(error, verdict.error);
      if (absl::IsDeadlineExceeded(verdict.fault)) break;  // The rest would each wait as long.
    }
    if (checked == 0) GTEST_SKIP() << "TANDEM_TEST_MODEL matches no model";
    if (!failures.empty()) FAIL() << absl::StrJoin(failures, "\n");
    std::cout << absl::StrFormat("%d models, largest error %.2g\n", checked, error);
  }
};

TEST_P(EngineTest, ExactMathMatchesReference) { CheckAllCases(Math::kExact); }

TEST_P(EngineTest, FastMathIsNearReference) { CheckAllCases(Math::kFast); }

TEST_P(EngineTest, EachDieHoldsItsShareAndReportsNaN) {
  const EngineCase& test = EvenCase();
  const TinyModel& m = test.model;
  const Checkpoint checkpoint = Overwritten(CheckpointOf(test), "blk.0.ssm_out.weight", NAN);
  const auto engine = Create(checkpoint, test, Math::kExact);
  if (!engine.ok()) return GiveUp(engine.status());

  double weights = 0;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.rfind("blk.3.", 0) != 0) weights += static_cast<double>(tensor.bytes());  // Not MTP's.
  }
  const double keys_and_values = 2.0 * test.tokens * m.kv_heads * m.head_dim;
  const double state =
      m.state_dim * (m.value_heads * m.state_dim + (m.conv_taps - 1.0) * (2 * m.key_heads + m.value_heads));
  const double caches = (keys_and_values + 2 * state) * test.sequences * sizeof(float);

  const EngineInfo& info = (*engine)->info();
  const int dies = GetParam().dies;
  EXPECT_EQ(info.vocabulary, m.vocabulary);
  EXPECT_EQ(info.config.context, test.tokens);
  ASSERT_EQ(info.dies.size(), dies);
  for (const DieUsage& die : info.dies) {
    EXPECT_NEAR(static_cast<double>(die.weight_bytes) * dies / weights, 1, 0.05) << die.die.name;
    EXPECT_NEAR(static_cast<double>(die.cache_bytes) * dies / caches, 1, 0.1) << die.die.name;
  }

  // The NaN also reaches a router, which must not turn it into a wild index.
  EXPECT_FALSE((*engine)->Decode({{0, 1}}, 1).ok());
  EXPECT_FALSE((*engine)->Prefill(1, RandomTokens(20, m.vocabulary, 1), Engine::kAllLogits).ok());
}

TEST_P(EngineTest, TiedLogitsGiveTheLowestTokens) {
  const EngineCase& test = EngineCases().front();
  const auto engine = Create(Overwritten(CheckpointOf(test), "output.weight", 0), test, Math::kExact);
  if (!engine.ok()) return GiveUp(engine.status());
  ASSERT_OK_AND_ASSIGN(const Prediction next, (*engine)->Prefill(0, {5, 6}, 3));
  std::vector<Token> tokens;
  for (const Candidate& candidate : next.candidates) tokens.push_back(candidate.token);
  EXPECT_EQ(tokens, (std::vector<Token>{0, 1, 2}));
}

INSTANTIATE_TEST_SUITE_P(All, EngineTest, testing::ValuesIn(AllVariants()),
                         testing::PrintToStringParamName());

// The comparisons above can only notice a step that moves the logits by far more than their tolerance.
TEST(TinyModelTest, EveryTensorMovesTheLogits) {
  for (const char* architecture : {"qwen2", "qwen35moe"}) {
    TinyModel model(architecture);
    model.layers = 2, model.width = 32, model.head_dim = 16, model.state_dim = 16;
    model.ffn = model.expert_ffn = model.shared_ffn = 32;
    model.rope_freqs = true;
    const Checkpoint checkpoint = model.Build();
    const std::vector<Token> tokens = RandomTokens(8, model.vocabulary, 1);
    const std::vector<double> logits = ReferenceLogits(checkpoint, tokens).back();
    double squares = 0;
    for (const double logit : logits) squares += logit * logit;
    EXPECT_NEAR(std::sqrt(squares / model.vocabulary), 2.5, 0.6) << architecture;

    for (const Tensor& tensor : checkpoint.tensors) {
      const float flat = tensor.name == "rope_freqs.weight" || tensor.name.find("norm") != std::string::npos;
      const std::vector<double> moved =
          ReferenceLogits(Overwritten(checkpoint, tensor.name, flat), tokens).back();
      double largest = 0;
      for (size_t i = 0; i < logits.size(); ++i) largest = std::max(largest, std::abs(moved[i] - logits[i]));
      EXPECT_GT(largest, 0.02) << architecture << " " << tensor.name;
    }
  }
}

}  // namespace
}  // namespace tandem

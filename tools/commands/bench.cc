// tandem bench: prompt and generation throughput.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "tools/commands/command.h"
#include "tools/commands/destination.h"
#include "tools/commands/model_flags.h"
#include "tools/commands/throughput.h"
#include "tools/report/provenance.h"
#include "tools/report/statistics.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxTokens = 1 << 22;
constexpr int kMaxRepetitions = 100000;

Json ResultOf(const ThroughputTest& test, const std::vector<double>& rates) {
  Json result = {{"test", test.name()},
                 {"depth", test.depth},
                 {"parallel", test.parallel},
                 {"tokens_per_s", Mean(rates)}};
  if (rates.size() > 1) result["stddev"] = StandardDeviation(rates);
  result["samples_tokens_per_s"] = rates;
  return result;
}

std::string RowOf(const ThroughputTest& test, const std::vector<double>& rates) {
  return absl::StrFormat("%-10s %7d %8d %12.2f %10s\n", test.name(), test.depth, test.parallel, Mean(rates),
                         rates.size() > 1 ? absl::StrFormat("%.2f", StandardDeviation(rates)) : "-");
}

class BenchCommand final : public Command {
 public:
  About about() const override {
    return {
        "bench",
        "Measure tokens per second, for prompts (pp) and generation (tg)",
        {"tandem bench model.gguf", "tandem bench model.gguf --pp 512,2048 --depth 0,8192 --json bench.json",
         "tandem bench model.gguf --pp 0 --parallel 1,8 --dies cuda:0,1 --comm peer"}};
  }

  void Declare(Flags& flags) override {
    flags.Integers("--pp", "Prompt lengths; 0 for none. Default: 512", 0, kMaxTokens, &prompts_);
    flags.Integers("--tg", "Tokens to generate; 0 for none. Default: 128", 0, kMaxTokens, &generations_);
    flags.Integers("--depth", "Tokens in the context beforehand. Default: 0", 0, kMaxTokens, &depths_);
    flags.Integers("--parallel", "Sequences at once. Default: 1", 1, RunConfig::kMaxSequences, &parallels_);
    flags.Integer("--reps", "Repetitions of each test. Default: 5", 1, kMaxRepetitions, &repetitions_);
    flags.Path("--json", "Save the report; - prints it in place of the table", &json_path_);
    model_.Declare(flags);
  }

  absl::Status Run() override {
    const std::vector<ThroughputTest> tests = ListTests();
    RETURN_IF_ERROR(SizeEngine(tests));
    if (!model_.chat_template.empty()) spdlog::warn("--chat-template has no effect on bench");
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
    ASSIGN_OR_RETURN(Destination json, Destination::Open(json_path_, {model_.model}));
    ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, model_.Load(checkpoint));

    Json report = StartReport("tandem.bench", model_.model, checkpoint, engine->info());
    report["reps"] = repetitions_;
    report["bytes_per_token"] = engine->info().bytes_per_token;
    RETURN_IF_ERROR(
        json.PrintBeside(absl::StrFormat("%s\n%-10s %7s %8s %12s %10s\n", DescribeDies(engine->info()),
                                         "test", "depth", "parallel", "tok/s", "stddev")));
    for (const ThroughputTest& test : tests) {
      ASSIGN_OR_RETURN(const std::vector<double> rates, MeasureThroughput(*engine, test, repetitions_));
      report["results"].push_back(ResultOf(test, rates));
      RETURN_IF_ERROR(json.PrintBeside(RowOf(test, rates)));
    }
    RETURN_IF_ERROR(json.Write(ReportText(report)));
    return json.Commit();
  }

 private:
  std::vector<ThroughputTest> ListTests() const {
    std::vector<ThroughputTest> tests;
    for (const int depth : depths_) {
      for (const int parallel : parallels_) {
        for (const int tokens : prompts_) {
          if (tokens > 0) tests.push_back({ThroughputTest::Kind::kPrompt, tokens, depth, parallel});
        }
        for (const int tokens : generations_) {
          if (tokens > 0) tests.push_back({ThroughputTest::Kind::kGeneration, tokens, depth, parallel});
        }
      }
    }
    return tests;
  }

  absl::Status SizeEngine(const std::vector<ThroughputTest>& tests) {
    if (tests.empty()) return UsageError("--pp 0 and --tg 0 leave nothing to measure");
    RunConfig& config = model_.config;
    int needed = 0;
    for (const ThroughputTest& test : tests) {
      needed = std::max(needed, test.depth + test.tokens);
      config.sequences = std::max(config.sequences, test.parallel);
    }
    if (config.context == 0) {
      config.context = needed;
      spdlog::info("auto: --ctx {} (what the tests need)", needed);
    }
    if (config.context >= needed) return absl::OkStatus();
    return UsageError(absl::StrFormat("the tests need a context of %d tokens, but --ctx is %d; leave it out",
                                      needed, config.context));
  }

  ModelFlags model_;
  std::vector<int> prompts_ = {512};
  std::vector<int> generations_ = {128};
  std::vector<int> depths_ = {0};
  std::vector<int> parallels_ = {1};
  int repetitions_ = 5;
  std::string json_path_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace tandem

// tandem bench: prompt and generation throughput.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "models/spec.h"
#include "tools/cli/command.h"
#include "tools/cli/destination.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/throughput.h"
#include "tools/measure/report/breakdown.h"
#include "tools/measure/report/provenance.h"
#include "tools/measure/report/statistics.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxTokens = 1 << 22;
constexpr int kMaxRepetitions = 100000;

// For one call of the engine, on average.
Json DieOf(const DieTrace& sum, double calls, bool ops) {
  Json die = {{"compute_ms", sum.compute_ms / calls},
              {"transfer_ms", sum.transfer_ms / calls},
              {"wait_ms", sum.wait_ms / calls}};
  for (int kind = 0; kind < kOpKinds && ops; ++kind) {
    const OpCost& cost = sum.by_kind[kind];
    if (cost.count == 0 && cost.ms == 0) continue;
    Json op = {{"name", ToString(static_cast<OpKind>(kind))}, {"ms", cost.ms / calls}};
    if (cost.count > 0) op["launches"] = cost.count / calls;
    const auto bytes = static_cast<double>(cost.weight_bytes);
    if (bytes > 0) op["bytes"] = bytes / calls;
    if (bytes > 0 && cost.ms > 0) op["gb_per_s"] = bytes / cost.ms / 1e6;
    die["ops"].push_back(std::move(op));
  }
  return die;
}

Json ResultOf(const ThroughputTest& test, const std::vector<double>& rates, const ThroughputDetail& detail,
              size_t dies, bool ops) {
  Json result = {{"test", test.name()},
                 {"depth", test.depth},
                 {"parallel", test.parallel},
                 {"tokens_per_s", Mean(rates)}};
  if (rates.size() > 1) result["stddev"] = StandardDeviation(rates);
  result["samples_tokens_per_s"] = rates;
  if (test.kind != ThroughputTest::Kind::kPrompt) {
    result["p50_ms"] = Percentile(detail.call_ms, 50);
    result["p99_ms"] = Percentile(detail.call_ms, 99);
  }
  if (!detail.lanes.empty()) result["mean_ms"] = Mean(detail.call_ms);
  for (size_t lane = 0; lane < detail.lanes.size(); ++lane)
    LaneIn(result, lane, dies) = DieOf(detail.lanes[lane], static_cast<double>(detail.call_ms.size()), ops);
  return result;
}

std::string Decimal(const Json& object, const char* field, int decimals) {
  return object.contains(field) ? absl::StrFormat("%.*f", decimals, object[field].get<double>()) : "-";
}

std::string RowsOf(const Json& result, const EngineInfo& info) {
  std::string text = absl::StrFormat("%-13s %7s %8s %12s %10s %9s %9s\n", result["test"].get<std::string>(),
                                     Decimal(result, "depth", 0), Decimal(result, "parallel", 0),
                                     Decimal(result, "tokens_per_s", 2), Decimal(result, "stddev", 2),
                                     Decimal(result, "p50_ms", 3), Decimal(result, "p99_ms", 3));
  const size_t lanes = (result.contains("dies") ? info.dies.size() : 0) + result.count("host");
  for (size_t index = 0; index < lanes; ++index) {
    const bool is_host = index == info.dies.size();
    const Json& die = is_host ? result["host"] : result["dies"][index];
    absl::StrAppendFormat(&text, "  %s: of %s ms, compute %s, transfer %s, wait %s\n",
                          is_host ? "The host's experts" : info.dies[index].die.name,
                          Decimal(result, "mean_ms", 3), Decimal(die, "compute_ms", 3),
                          Decimal(die, "transfer_ms", 3), Decimal(die, "wait_ms", 3));
    if (!die.contains("ops")) continue;
    constexpr char kRow[] = "    %-14s %8s %10s %8s\n";
    absl::StrAppendFormat(&text, kRow, "op", "count", "ms", "GB/s");
    for (const Json& op : die["ops"]) {
      absl::StrAppendFormat(&text, kRow, op["name"].get<std::string>(), Decimal(op, "launches", 0),
                            Decimal(op, "ms", 4), Decimal(op, "gb_per_s", 1));
    }
    if (is_host) continue;
    absl::StrAppendFormat(&text, kRow, "(plain read)", "-", "-",
                          absl::StrFormat("%.1f", info.dies[index].memory_gb_per_s.value_or(0)));
  }
  return text;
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
    flags.TokenCounts("--pp", "Prompt lengths; 0 for none. Default: 512", 0, kMaxTokens, &prompts_);
    flags.TokenCounts("--tg", "Tokens to generate; 0 for none. Default: 128", 0, kMaxTokens, &generations_);
    flags.Integers("--verify",
                   "Tokens in a step that verifies drafts, with the one before them. Default: none", 1,
                   RunConfig::kMaxDraftTokens + 1, &verifications_);
    flags.TokenCounts("--depth", "Tokens in the context beforehand. Default: 0", 0, kMaxTokens, &depths_);
    flags.Integers("--parallel", "Sequences at once. Default: 1", 1, RunConfig::kMaxSequences, &parallels_);
    flags.Integer("--reps", "Repetitions of each test. Default: 5", 1, kMaxRepetitions, &repetitions_);
    flags.Switch("--ops", "Add each kind of op's count, time and GB/s", &ops_);
    flags.Switch("--record", "Measure with recording on, as under run --report", &record_);
    flags.Switch("--sample", "Repeat each generation test with sampling", &sample_);
    flags.Path("--json", "Save the report; - prints it in place of the table", &json_path_);
    model_.Declare(flags);
  }

  const ModelFlags* shared_model() const override { return &model_; }

  absl::Status Run() override {
    RETURN_IF_ERROR(SizeEngine(ListTests()));
    if (ops_ || record_) model_.config.recording = ops_ ? Recording::kFine : Recording::kOn;
    if (!model_.chat_template.empty()) spdlog::warn("--chat-template has no effect on bench");
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
    if (model_.config.draft == Draft::kAuto) RETURN_IF_ERROR(ChooseDrafter(checkpoint));
    ASSIGN_OR_RETURN(Destination json, Destination::Open(json_path_, {model_.model}));
    ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, model_.Load(checkpoint));

    Json report = StartReport("tandem.bench", model_.model, checkpoint, engine->info());
    report["reps"] = repetitions_;
    report["bytes_per_token"] = engine->info().bytes_per_token;
    report["recording"] = record_ || ops_;
    RETURN_IF_ERROR(json.PrintBeside(absl::StrFormat("%s\n%-13s %7s %8s %12s %10s %9s %9s\n",
                                                     DescribeDies(engine->info()), "test", "depth",
                                                     "parallel", "tok/s", "stddev", "p50 ms", "p99 ms")));
    for (const ThroughputTest& test : ListTests()) {
      ThroughputDetail detail;
      ASSIGN_OR_RETURN(const std::vector<double> rates,
                       MeasureThroughput(*engine, test, repetitions_, &detail));
      report["results"].push_back(ResultOf(test, rates, detail, engine->info().dies.size(), ops_));
      RETURN_IF_ERROR(json.PrintBeside(RowsOf(report["results"].back(), engine->info())));
    }
    RETURN_IF_ERROR(json.Write(ReportText(report)));
    return json.Commit();
  }

 private:
  absl::Status ChooseDrafter(const Checkpoint& checkpoint) {
    Draft& draft = model_.config.draft;
    if (verifications_.empty()) {
      if (model_.config.leaves_drafts_open()) draft = Draft::kOff;
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(checkpoint));
    draft = spec.mtp ? Draft::kMtp : Draft::kLookup;
    spdlog::info("auto: --draft {} (for --verify)", ToString(draft));
    return absl::OkStatus();
  }

  std::vector<ThroughputTest> ListTests() const {
    std::vector<ThroughputTest> tests;
    for (const int depth : depths_) {
      for (const int parallel : parallels_) {
        for (const int tokens : prompts_) {
          if (tokens > 0) tests.push_back({ThroughputTest::Kind::kPrompt, tokens, depth, parallel});
        }
        for (const int tokens : generations_) {
          if (tokens == 0) continue;
          tests.push_back({ThroughputTest::Kind::kGeneration, tokens, depth, parallel});
          if (sample_) tests.push_back({ThroughputTest::Kind::kGeneration, tokens, depth, parallel, true});
        }
      }
      for (const int tokens : verifications_) {
        tests.push_back({ThroughputTest::Kind::kVerify, tokens, depth});
        if (tokens == 1) continue;
        tests.emplace_back(ThroughputTest{ThroughputTest::Kind::kVerify, tokens, depth}).rejects = true;
        if (model_.config.draft == Draft::kMtp)
          tests.push_back(
              {ThroughputTest::Kind::kVerify, tokens, depth, 1, /*sample=*/false, /*drafts=*/true});
      }
    }
    return tests;
  }

  absl::Status SizeEngine(const std::vector<ThroughputTest>& tests) {
    if (tests.empty()) return UsageError("--pp 0 and --tg 0 leave nothing to measure");
    RunConfig& config = model_.config;
    if (!verifications_.empty() && config.draft == Draft::kOff)
      return UsageError("--verify measures drafts; leave --draft off out");
    for (const int tokens : verifications_) {
      if (config.chunk == 0 || config.chunk >= tokens) continue;
      return UsageError(absl::StrFormat(
          "--verify %d needs steps of %d tokens, but --chunk is %d; raise it, or leave it out", tokens,
          tokens, config.chunk));
    }
    int needed = 0;
    for (const ThroughputTest& test : tests) {
      needed = std::max(needed, test.depth + test.length());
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
  std::vector<int> verifications_;
  std::vector<int> depths_ = {0};
  std::vector<int> parallels_ = {1};
  int repetitions_ = 5;
  bool ops_ = false;
  bool record_ = false;
  bool sample_ = false;
  std::string json_path_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace tandem

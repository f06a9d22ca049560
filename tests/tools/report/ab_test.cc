// tandem ab: its statistics, its conduct of an experiment, and its verdicts.
#include <atomic>
#include <chrono>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <thread>

#include "models/formats/gguf_writer.h"
#include "tests/models/formats/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/toy_dies.h"
#include "tools/cli/ab.h"
#include "tools/convert/tiny_model.h"
#include "tools/measure/ab/judgement.h"
#include "tools/measure/ab/rounds.h"
#include "tools/measure/report/statistics.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(OrderTest, EveryArmRunsOncePerRoundAndNoPlaceIsFavoured) {
  for (int arms = 1; arms <= 6; ++arms) {
    for (int rounds = 2; rounds <= 24; ++rounds) {
      SCOPED_TRACE(testing::Message() << arms << " arms, " << rounds << " rounds");
      const std::vector<int> order = BalancedOrder(arms, rounds);
      ASSERT_EQ(order.size(), static_cast<size_t>(arms * rounds));
      std::vector<int> in_round(order.size());
      std::vector<int> in_place(static_cast<size_t>(arms) * arms);
      std::vector<int> time_sums(arms);
      for (int at = 0; at < arms * rounds; ++at) {
        ++in_round[at / arms * arms + order[at]];
        ++in_place[at % arms * arms + order[at]];
        time_sums[order[at]] += at;
      }
      EXPECT_THAT(in_round, Each(1));
      if (rounds % arms == 0) {
        EXPECT_THAT(in_place, Each(rounds / arms));
      }
      if (rounds % 2 == 0) {
        EXPECT_THAT(time_sums, Each(time_sums[0]));
      }
    }
  }
}

TEST(RatioTest, StudentsTMatchesItsTable) {
  for (const auto& [degrees, t] : std::map<int, double>{
           {1, 12.706}, {2, 4.303}, {3, 3.182}, {4, 2.776}, {11, 2.201}, {30, 2.042}, {1000, 1.962}}) {
    EXPECT_NEAR(StudentT95(degrees), t, 0.0005) << degrees;
  }
}

TEST(RatioTest, IsPairedByRound) {
  // The rounds' ratios are 2, 4 and 8, however the rounds themselves differ.
  const Ratio ratio = CompareRounds({2, 400, 80}, {1, 100, 10});
  EXPECT_NEAR(ratio.value, 4, 1e-12);
  EXPECT_NEAR(ratio.high, 4 * std::exp2(4.30265 / std::sqrt(3)), 1e-3);
  EXPECT_NEAR(ratio.low * ratio.high, 16, 1e-9);
  EXPECT_EQ(ratio.verdict(), Verdict::kNoDifference);
  EXPECT_EQ(CompareRounds({5, 7}, {5, 7}).verdict(), Verdict::kNoDifference);
}

TEST(RatioTest, NeighboursThatAgreeCountAsOne) {
  // Both have the logarithms 1, 1, 3 and 3. Their pairs' means are 2 and 2, or 1 and 3.
  EXPECT_NEAR(std::log2(CompareRounds({2, 8, 2, 8}, {1, 1, 1, 1}).high), 2 + 3.18245 / std::sqrt(3), 1e-4);
  EXPECT_NEAR(std::log2(CompareRounds({2, 2, 8, 8}, {1, 1, 1, 1}).high), 2 + 3.18245, 1e-4);
}

// A card whose clocks sink as it warms up and wander from turn to turn. Tokens scatter, and some stall.
class DriftingCard {
 public:
  DriftingCard(std::mt19937& random, double sinking) : random_(random), sinking_(sinking) {}

  double MedianOfTurn(double slowdown) {
    wander_ = 0.8 * wander_ + 0.015 * Normal();
    const double level =
        20 * slowdown * (1 + sinking_ * (1 - std::exp(-turns_++ / 12.0))) * std::exp(wander_);
    std::vector<double> tokens(15);
    for (double& ms : tokens) ms = level * (1 + 0.02 * Normal()) * (random_() % 30 == 0 ? 5 : 1);
    return Percentile(tokens, 50);
  }

 private:
  // Near enough, and the same with any standard library.
  double Normal() {
    double sum = 0;
    for (int i = 0; i < 3; ++i) sum += static_cast<double>(random_()) / 0x1p31 - 1;
    return sum;
  }

  std::mt19937& random_;
  double sinking_;
  double wander_ = 0;
  int turns_ = 0;
};

// The share of simulated experiments in which the last arm gets `verdict`.
double ShareOf(Verdict verdict, const std::vector<int>& order, double slowdown, double sinking,
               int runs = 500) {
  const int arms = *std::max_element(order.begin(), order.end()) + 1;
  std::mt19937 random(4);
  int count = 0;
  for (int run = 0; run < runs; ++run) {
    DriftingCard card(random, sinking);
    std::vector<std::vector<double>> medians(arms);
    for (const int arm : order) medians[arm].push_back(card.MedianOfTurn(arm == arms - 1 ? slowdown : 1));
    count += CompareRounds(medians.back(), medians[0]).verdict() == verdict ? 1 : 0;
  }
  return static_cast<double>(count) / runs;
}

TEST(SimulationTest, IdenticalArmsAreSeldomCalledDifferentAndASlowdownOfFivePercentIsFound) {
  for (const int arms : {2, 4}) {
    for (const double sinking : {0.0, 0.39}) {
      const std::vector<int> order = BalancedOrder(arms, Experiment().rounds);
      const double false_alarms = 1 - ShareOf(Verdict::kNoDifference, order, 1, sinking, 4000);
      const double found = ShareOf(Verdict::kSlower, order, 1.05, sinking);
      std::printf("%d arms, clocks sinking by %.2f: %.3f false alarms, %.3f found\n", arms, sinking,
                  false_alarms, found);
      EXPECT_LE(false_alarms, 0.05);
      EXPECT_GE(found, 0.95);
    }
  }
}

TEST(SimulationTest, TheRoundsThatAreAdvisedMostlySettleIt) {
  std::mt19937 random(5);
  const auto compare = [&](int rounds) {
    DriftingCard card(random, 0);
    std::vector<double> medians[2];
    for (const int arm : BalancedOrder(2, rounds))
      medians[arm].push_back(card.MedianOfTurn(arm == 1 ? 1.01 : 1));
    return CompareRounds(medians[1], medians[0]);
  };
  int open = 0;
  int settled = 0;
  int settled_by_repeating = 0;
  while (open < 100) {
    const Ratio first = compare(12);
    if (first.verdict() != Verdict::kNoDifference) continue;
    ++open;
    settled += compare(RoundsToSettle(first, 12).value()).verdict() == Verdict::kSlower ? 1 : 0;
    settled_by_repeating += compare(12).verdict() == Verdict::kSlower ? 1 : 0;
  }
  std::printf("of 100, the advised rounds settle %d, and 12 more %d\n", settled, settled_by_repeating);
  EXPECT_GE(settled, 75);
  EXPECT_LT(settled_by_repeating, 50);
}

TEST(RatioTest, RoundsToSettleMatchATableOfSampleSizes) {
  // A difference of half a standard deviation takes 34 pairs.
  const double margin = StudentT95(3) * 0.2 / 2;
  EXPECT_EQ(RoundsToSettle({std::exp(0.1), std::exp(0.1 - margin), std::exp(0.1 + margin)}, 4), 34);
  EXPECT_EQ(RoundsToSettle({1, 0.5, 2}, 12), std::nullopt);
}

TEST(SimulationTest, OneArmAfterTheOtherIsFooledByTheSameCard) {
  std::vector<int> order(12, 0);
  order.resize(24, 1);
  EXPECT_GT(ShareOf(Verdict::kSlower, order, 1, 0.39), 0.95);
}

TEST(ArmsTest, APieceWithoutAnEqualsSignContinuesTheValue) {
  RunConfig base;
  base.math = Math::kExact;
  ASSERT_OK_AND_ASSIGN(const std::vector<Arm> arms,
                       ParseArms({"dies=cuda:0,1,scheme=layer,layer-split=3,1", "nccl-lib=/my libs/it's.so",
                                  "nccl-lib=/my libs/it's.so"},
                                 base));
  EXPECT_EQ(arms[0].flags, "--dies cuda:0,1 --scheme layer --layer-split 3,1 --math exact");
  EXPECT_EQ(arms[1].flags, "--math exact --nccl-lib '/my libs/it'\\''s.so'");
  EXPECT_EQ(arms[2].name, arms[1].name + " #2");
}

TEST(ArmsTest, AFirstPieceWithoutAKeyIsAScheme) {
  ASSERT_OK_AND_ASSIGN(const std::vector<Arm> arms, ParseArms({"tp", "stream,stream-share=0.1"}, {}));
  EXPECT_EQ(arms[0].name, "tp");
  EXPECT_EQ(arms[0].flags, "--scheme tp");
  EXPECT_EQ(arms[1].flags, "--scheme stream --stream-share 0.1");
  EXPECT_THAT(ErrorOf(ParseArms({"tp,scheme=layer"}, {})), HasSubstr("twice"));
}

TEST(ArmsTest, AnArmStreamsEveryProductOnlyIfTheAutomaticShareStreamsLittle) {
  const Arm arm = ParseArms({"stream"}, {})->front();
  EngineInfo info;
  info.config = arm.config;
  info.config.stream_share = 0.06249;
  info.bytes_per_token = 100;
  info.stream.remote_bytes = 1;
  EXPECT_EQ(ArmThatStreamsAll(arm, info).value().flags, "--scheme stream --stream-share 0.062");
  EXPECT_FALSE(ArmThatStreamsAll({"by hand", info.config, ""}, info));
  info.stream.remote_bytes = 40;
  EXPECT_FALSE(ArmThatStreamsAll(arm, info));
}

TEST(ArmsTest, FaultsNameTheArmAndTheRemedy) {
  EXPECT_THAT(ErrorOf(ParseArms({"fast"}, {})), HasSubstr("give KEY=VALUE"));
  EXPECT_THAT(ErrorOf(ParseArms({""}, {})), HasSubstr("give KEY=VALUE"));
  EXPECT_THAT(ErrorOf(ParseArms({"shceme=tp"}, {})), AllOf(HasSubstr("shceme"), HasSubstr("dies, scheme")));
  EXPECT_THAT(ErrorOf(ParseArms({"scheme=tp,layer"}, {})), HasSubstr("--scheme cannot be 'tp,layer'"));
  EXPECT_THAT(ErrorOf(ParseArms({"kv=f16,kv=f32"}, {})), HasSubstr("twice"));
}

// Arms, told apart by --threads, on one GPU of 100 bytes whose clock depends on the arm that ran last.
class FakeGpu final : public Sensors {
 public:
  struct Load {
    int arm;
    std::vector<Token> decoded = {};
    int copies_of_logits = 0;
  };

  absl::StatusOr<Findings> Run(int arms) {
    for (int arm = 1; arm <= arms; ++arm) {
      experiment.arms.push_back({std::string(1, static_cast<char>('A' + arm - 1)), {}, ""});
      experiment.arms.back().config.threads = arm;
    }
    experiment.prompt = {1, 2};
    experiment.tokens = 5;
    experiment.rounds = 4;
    experiment.load = [this](const RunConfig& config) -> absl::StatusOr<std::unique_ptr<Engine>> {
      if (config.threads == unloadable_arm || resident == room)
        return absl::ResourceExhaustedError("no room");
      return EngineInternals::Over(std::make_unique<FakeDies>(*this, config));
    };
    return RunExperiment(experiment, *this);
  }

  Json Report(const Findings& findings) const {
    Json report;
    WriteJudgement(experiment, findings, report);
    return report;
  }

  SensorReading Read(const std::string&) override {
    SensorReading reading;
    reading.sm_mhz = sm_mhz.at(running_ - 1);
    reading.memory_mhz = 2505;
    return reading;
  }

  Experiment experiment;
  size_t arm_bytes = 10;
  int room = 100;  // For this many engines, whatever their bytes.
  int unloadable_arm = 0;
  int failing_arm = 0;  // In its third turn.
  std::vector<int> sm_mhz = {875, 875, 875};

  int resident = 0;
  int most_resident = 0;
  std::vector<Load> loads;

 private:
  class FakeDies final : public ToyDies {
   public:
    FakeDies(FakeGpu& gpu, const RunConfig& config) : ToyDies(InfoOf(gpu, config)), gpu_(gpu) {
      gpu.most_resident = std::max(gpu.most_resident, ++gpu.resident);
      during_step = [this, load = gpu.loads.size()](const StepPlan& step) {
        return step.is_decode() ? Note(step, gpu_.loads[load]) : absl::OkStatus();
      };
      gpu.loads.push_back({config.threads});
    }
    ~FakeDies() override { --gpu_.resident; }

    const StepTrace& trace() override { return no_trace_; }

   private:
    static EngineInfo InfoOf(const FakeGpu& gpu, const RunConfig& config) {
      EngineInfo info = Describe(1, 64, 64, /*hybrid=*/false);
      info.config.threads = config.threads;
      info.config.kv = DType::kF16;
      info.dies[0].die.free_bytes = 100;
      info.dies[0].total_bytes = gpu.arm_bytes;
      info.dies[0].pci_address = "0000:04:00.0";
      return info;
    }

    absl::Status Note(const StepPlan& step, Load& load) {
      // Slow enough for a reading at the start of the turn to see the clocks of the arm before.
      if (gpu_.running_ != load.arm) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      gpu_.running_ = load.arm;
      if (load.arm == gpu_.failing_arm && load.decoded.size() > 15)
        return absl::DeadlineExceededError("timed out");
      load.decoded.push_back(step.runs[0].tokens[0]);
      load.copies_of_logits += calls.back().all_logits;
      return absl::OkStatus();
    }

    FakeGpu& gpu_;
    StepTrace no_trace_;
  };

  std::atomic<int> running_ = 1;
};

TEST(ExperimentTest, AllArmsDecodeTheSameTokensAndNoTimedTokenCopiesLogits) {
  FakeGpu gpu;
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(3));
  EXPECT_FALSE(findings.one_at_a_time);
  EXPECT_EQ(findings.order, BalancedOrder(3, 4));
  ASSERT_EQ(gpu.loads.size(), 6U);
  const std::vector<Token> script = gpu.loads[0].decoded;
  ASSERT_EQ(script.size(), 5U);
  EXPECT_NE(std::count(script.begin(), script.end(), script[0]), 5);
  for (size_t index = 0; index < 6; ++index) {
    const FakeGpu::Load& load = gpu.loads[index];
    EXPECT_EQ(load.copies_of_logits, index < 3 ? 5 : 0);
    ASSERT_EQ(load.decoded.size(), index < 3 ? 5U : 25U);  // The check; or a warm-up and four turns.
    for (size_t at = 0; at < load.decoded.size(); ++at) EXPECT_EQ(load.decoded[at], script[at % 5]);
  }
}

TEST(ExperimentTest, ArmsThatDoNotFitTogetherAreLoadedAndWarmedUpInTurn) {
  FakeGpu gpu;
  gpu.arm_bytes = 60;
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(2));
  EXPECT_TRUE(findings.one_at_a_time);
  EXPECT_EQ(gpu.most_resident, 1);
  ASSERT_THAT(findings.order, ElementsAre(0, 1, 1, 0, 1, 0, 0, 1));
  std::vector<size_t> passes;
  for (const FakeGpu::Load& load : gpu.loads) passes.push_back(load.decoded.size() / 5);
  EXPECT_THAT(passes,
              ElementsAre(1, 1, 2, 3, 2, 2, 3, 2));  // Two checks; then a warm-up and one or two turns.
}

TEST(ExperimentTest, ALoadThatFailsBesideTheOthersIsTriedAlone) {
  FakeGpu gpu;
  gpu.room = 2;
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(3));
  EXPECT_TRUE(findings.one_at_a_time);
  EXPECT_EQ(findings.arms.size(), 3U);
}

TEST(ExperimentTest, AnArmThatCannotLoadIsListedAndTheNextIsTheBaseline) {
  FakeGpu gpu;
  gpu.unloadable_arm = 1;
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(3));
  const Json report = gpu.Report(findings);
  EXPECT_EQ(report["skipped"].dump(), R"([{"name":"A","reason":"no room","failed":false}])");
  EXPECT_EQ(report["arms"][0]["name"], "B");
  EXPECT_THAT(report["warnings"].dump(), HasSubstr("compared with B"));
  EXPECT_OK(CheckSound(findings));
}

TEST(ExperimentTest, AnArmThatFailsMidwayDoesNotCostTheOthersResults) {
  FakeGpu gpu;
  gpu.failing_arm = 2;
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(3));
  EXPECT_EQ(findings.arms[1].arm.name, "C");
  EXPECT_THAT(findings.order, ElementsAre(0, 1, 1, 0, 1, 0, 0, 1));
  EXPECT_EQ(ErrorOf(CheckSound(findings)), "arm B failed: timed out");
}

class FaultyDrafts final : public ToyDies {
 public:
  enum Fault : uint8_t { kNone, kVerify, kRollBack };

  FaultyDrafts(Draft draft, Fault fault) : ToyDies(InfoOf(draft)), fault_(fault) {}

  absl::Status Predict(const StepPlan& step, Sink sink) override {
    int row = 0;
    return ToyDies::Predict(step, [&](Prediction next) {
      if (fault_ == kVerify && row++ > 0) std::reverse(next.logits.begin(), next.logits.end());
      return sink(std::move(next));
    });
  }
  absl::Status RollBack(int sequence, int spare_state, int rows) override {
    return fault_ == kRollBack ? absl::OkStatus() : ToyDies::RollBack(sequence, spare_state, rows);
  }
  const StepTrace& trace() override { return no_trace_; }

 private:
  static EngineInfo InfoOf(Draft draft) {
    EngineInfo info = Describe(1, 128, 64, /*hybrid=*/true);
    info.config.draft = draft;
    info.config.kv = DType::kF16;
    info.dies[0].die.free_bytes = 100;
    return info;
  }

  const Fault fault_;
  StepTrace no_trace_;
};

TEST(ExperimentTest, AWrongVerifyOrRollbackIsFoundInTheFirstArmOrALaterOne) {
  for (const auto fault : {FaultyDrafts::kNone, FaultyDrafts::kVerify, FaultyDrafts::kRollBack}) {
    for (const bool first : {false, true}) {
      FakeGpu sensors;
      Experiment experiment;
      experiment.arms = ParseArms({"draft=off", "draft=lookup"}, {}).value();
      if (first) std::swap(experiment.arms[0], experiment.arms[1]);
      experiment.prompt = {1, 2};
      experiment.rounds = 2;
      experiment.load = [&](const RunConfig& config) {
        return EngineInternals::Over(std::make_unique<FaultyDrafts>(config.draft, fault));
      };
      ASSERT_OK_AND_ASSIGN(const Findings findings, RunExperiment(experiment, sensors));
      if (fault != FaultyDrafts::kNone) {
        EXPECT_THAT(ErrorOf(CheckSound(findings)), AllOf(HasSubstr("arm draft=lookup"), HasSubstr("differ")));
        continue;
      }
      EXPECT_OK(CheckSound(findings));
      EXPECT_THAT(findings.arms.at(1).divergences, AllOf(testing::SizeIs(64), Each(testing::Lt(1e-9))));
    }
  }
}

TEST(ExperimentTest, ClocksThatDifferBetweenArmsBringTheCommandThatPinsThem) {
  FakeGpu steady;
  ASSERT_OK_AND_ASSIGN(const Findings even, steady.Run(2));
  EXPECT_EQ(steady.Report(even)["warnings"].dump(), "[]");

  FakeGpu gpu;
  gpu.sm_mhz = {562, 875};
  ASSERT_OK_AND_ASSIGN(const Findings findings, gpu.Run(2));
  const Json report = gpu.Report(findings);
  for (const int arm : {0, 1}) {
    for (const Json& round : report["arms"][arm]["rounds"])
      EXPECT_EQ(round["sensors"][0]["sm_mhz"]["median"], gpu.sm_mhz[arm]);
  }
  EXPECT_THAT(report["warnings"].dump(),
              AllOf(HasSubstr("4 of 4 rounds, by up to 56% (875 MHz under B against 562 MHz under A)"),
                    HasSubstr("nvidia-smi -ac 2505,562 -i 0000:04:00.0")));
}

TEST(JudgementTest, RecommendsTheQuickestArmThatAgrees) {
  FakeGpu gpu;
  ASSERT_OK_AND_ASSIGN(Findings findings, gpu.Run(3));
  const auto set_times = [&](int arm, const std::vector<double>& medians) {
    for (int round = 0; round < 4; ++round) findings.arms[arm].turns[round].token_ms = {medians[round]};
  };
  set_times(0, {10, 20, 10, 20});
  set_times(1, {8, 16, 8, 16});
  set_times(2, {5, 10, 5, 10});
  findings.arms[1].arm.flags = "--scheme layer";
  EXPECT_EQ(gpu.Report(findings)["recommended"], "C");

  findings.arms[2].divergences = {0, 1, 1};
  findings.arms[1].divergences = {0, 0, 1};  // One token's experts flipped.
  Json report = gpu.Report(findings);
  EXPECT_EQ(report["arms"][2]["verdict"], "faster");
  EXPECT_EQ(report["conclusion"],
            "B takes 20.0% less time per token than A (95% interval: 20.0% to 20.0%). Use:");
  EXPECT_EQ(report["flags"], "--scheme layer");

  set_times(1, {5, 22, 11, 18});
  report = gpu.Report(findings);
  EXPECT_EQ(report["arms"][1]["verdict"], "no_difference");
  EXPECT_EQ(report["recommended"], "A");
  EXPECT_THAT(report["conclusion"].dump(), HasSubstr("cannot tell it from B"));
  EXPECT_GT(report["rounds_to_settle"], 4);
  EXPECT_THAT(report["conclusion"].dump(), HasSubstr("(--rounds " + report["rounds_to_settle"].dump() + ")"));
}

TEST(JudgementTest, AStreamingArmIsExplainedByTheLinkAndTheHandOffs) {
  FakeGpu gpu;
  ASSERT_OK_AND_ASSIGN(Findings findings, gpu.Run(3));
  for (const int arm : {0, 1, 2}) {
    ArmResult& result = findings.arms[arm];
    result.info.config.scheme = arm == 0 ? Scheme::kLayer : Scheme::kStream;
    result.info.config.layer_split = {20, 20};
    result.info.bytes_per_token = 1'600'000'000;
    for (Turn& turn : result.turns) turn.token_ms = {10.0 + 3 * arm};
  }
  findings.arms[1].info.stream = {0, 0, 150, 10};
  findings.arms[2].info.stream = {100'000'000, 200};
  StepTrace step;
  step.dies.resize(2);
  for (DieTrace& die : step.dies) die.transfer_ms = 2;
  findings.arms[2].breakdown.Add(step);
  const Json arms = gpu.Report(findings)["arms"];
  EXPECT_FALSE(arms[0].contains("remote_share"));
  EXPECT_THAT(arms[1]["explanation"].dump(), HasSubstr("Nothing was streamed"));
  EXPECT_EQ(arms[2]["remote_share"], 0.0625);
  EXPECT_THAT(
      arms[2]["explanation"].dump(),
      testing::MatchesRegex(".*95.4 MiB.* 200 hand-offs.* 10.0+ GB/s that takes 10.0+ ms.* 0.667 ms, at 150.*"
                            " 4.0+ ms in all, or 20.0+ us.* 6.0+ ms more than under A.*"));
}

// Passes the trial at start-up, and then leaves out one of each token's all-reduces.
class DroppingTransport final : public Transport {
 public:
  DroppingTransport(std::unique_ptr<Transport> end, const std::atomic<bool>& started)
      : end_(std::move(end)), started_(started) {}

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    return started_ && op.barrier == 2 ? absl::OkStatus() : end_->AllReduce(op, step);
  }
  absl::Status Send(const SendOp& op, const Step& step) override { return end_->Send(op, step); }
  absl::Status Receive(const ReceiveOp& op, const Step& step) override { return end_->Receive(op, step); }
  absl::Status Health() override { return end_->Health(); }
  void Abort() override { end_->Abort(); }

 private:
  std::unique_ptr<Transport> end_;
  const std::atomic<bool>& started_;
};

class AbCommandTest : public ScratchFolderTest {
 protected:
  // Runs the command on a real engine. Arms with --comm host drop an all-reduce.
  absl::Status RunAb(const std::vector<std::string>& arms) {
    TinyModel model("qwen3moe");
    model.expert_ffn = 64;
    RETURN_IF_ERROR(WriteGguf(model.Build(), Path("model.gguf")));
    const std::unique_ptr<Command> command = MakeAbCommand([this](const RunConfig& config) {
      Hooks hooks;
      if (config.comm != Comm::kHost) return hooks;
      started_ = false;
      hooks.before_op = [this](int, const Op& op, const Step&) {
        if (std::holds_alternative<AttentionOp>(op)) started_ = true;
      };
      hooks.wrap_transport = [this](Comm, int, std::unique_ptr<Transport> end) {
        return std::make_unique<DroppingTransport>(std::move(end), started_);
      };
      return hooks;
    });
    std::multimap<std::string, std::string> given = {
        {"MODEL", Path("model.gguf")}, {"--json", Path("ab.json")},
        {"--dies", "cpu:2"},           {"--threads", "2"},
        {"-n,--tokens", "12"},         {"--rounds", "2"}};
    for (const std::string& arm : arms) given.emplace("--arm", arm);
    Flags flags;
    command->Declare(flags);
    for (const auto& [name, value] : given) {
      for (const Flag& flag : flags.all())
        RETURN_IF_ERROR(flag.names == name ? flag.set(value) : absl::OkStatus());
    }
    return command->Run();
  }

  std::atomic<bool> started_ = false;
};

TEST_F(AbCommandTest, RoundingPasses) {
  EXPECT_OK(RunAb({"scheme=single,math=exact", "scheme=tp", "scheme=layer,kv=q8_0"}));
  const Json arms = Json::parse(Load("ab.json"))["arms"];
  for (const int arm : {1, 2}) {
    EXPECT_EQ(arms[arm]["outputs_agree"], true);
    EXPECT_GT(arms[arm]["median_kl"], 0);
  }
}

TEST_F(AbCommandTest, ADroppedAllReduceIsReportedAndFails) {
  const absl::Status status = RunAb({"scheme=tp,comm=peer", "scheme=tp,comm=host"});
  EXPECT_THAT(ErrorOf(status), HasSubstr("outputs of arm scheme=tp,comm=host differ"));
  EXPECT_FALSE(IsUsageError(status));  // So the exit status is 1.
  const Json report = Json::parse(Load("ab.json"));
  EXPECT_EQ(report["arms"][1]["outputs_agree"], false);
  EXPECT_EQ(report["recommended"], "scheme=tp,comm=peer");
}

}  // namespace
}  // namespace tandem

// The analysis of readings and of stalls, on simulated dies.
#include "runtime/trace/timeline.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "runtime/execute/stall.h"
#include "tools/measure/sensors/sensors.h"

namespace tandem {
namespace {

constexpr int kLayers = 40;

struct Clock {
  uint64_t offset_ns;
  double rate;
  uint64_t tick_ns;

  uint64_t Read(double us) const { return (offset_ns + std::llround(us * 1e3 * rate)) / tick_ns * tick_ns; }
};

struct Clocks {
  const char* name;
  Clock of[2];
};

void PrintTo(const Clocks& clocks, std::ostream* out) { *out << clocks.name; }

// Two dies' intervals, at true times in microseconds.
class Simulation {
 public:
  explicit Simulation(const Clocks& clocks) : clocks_(clocks) {}

  void Add(int die, const Interval& interval, double begin, double end, const HostTimes& host = {}) {
    const Clock& clock = clocks_.of[die];
    logs_[die].push_back({&interval, clock.Read(begin), clock.Read(end), logs_[die].empty(), host});
  }

  StepTrace Trace(double ms) const {
    StepTrace trace;
    trace.ms = ms;
    Analyze({&logs_[0], &logs_[1]}, kLayers, trace);
    return trace;
  }

 private:
  Clocks clocks_;
  DieLog logs_[2];
};

class TimelineTest : public testing::TestWithParam<Clocks> {
 protected:
  static double TickMs() { return static_cast<double>(GetParam().of[0].tick_ns) / 1e6; }

  // For a time of `ms` that is made of so many differences of readings. Their errors are independent, but
  // the shorter of two stays is biased by up to a quarter of a tick.
  static double Tolerance(double ms, int differences) {
    return 1e-5 + ms * std::abs(GetParam().of[1].rate - 1) * 2 +
           TickMs() * (2 * std::sqrt(differences) + differences / 4.0);
  }
};

INSTANTIATE_TEST_SUITE_P(
    All, TimelineTest,
    testing::Values(Clocks{"same", {{0, 1, 1}, {0, 1, 1}}},
                    Clocks{"offset", {{uint64_t{1} << 62, 1, 1}, {12345, 1, 1}}},
                    Clocks{"drifting", {{999, 1, 1}, {uint64_t{1} << 61, 1.001, 1}}},
                    Clocks{"microsecond", {{777, 1, 1000}, {uint64_t{1} << 60, 0.9999, 1000}}},
                    Clocks{"coarse", {{5000, 1, 32000}, {uint64_t{3} << 59, 1.0001, 32000}}}),
    testing::PrintToStringParamName());

// As when another process has the GPU, from the copy of the experts' inputs until their result is ready.
TEST_P(TimelineTest, TheHostsWorkCountsInFullIfItsDieReadsTheClockLate) {
  const Interval to_host = {{OpKind::kToHost, 0}};
  const Interval from_host = {{OpKind::kFromHost, 0}};
  for (const double sent_us : {100, 600, 1100, 4990}) {
    Simulation simulation(GetParam());
    simulation.Add(0, to_host, 0, sent_us);
    simulation.Add(0, from_host, sent_us, std::max(sent_us, 1100.0) + 10,
                   {/*up_begin=*/200'000, /*down_begin=*/700'000, /*end=*/1'000'000});
    const StepTrace trace = simulation.Trace(6);
    ASSERT_TRUE(trace.host.has_value());
    const DieTrace& host = *trace.host;
    const DieTrace& die = trace.dies[0];
    EXPECT_NEAR(host.by_kind[static_cast<int>(OpKind::kExpertsUp)].ms, 0.5, 1e-6) << sent_us;
    EXPECT_NEAR(host.by_kind[static_cast<int>(OpKind::kExpertsDown)].ms, 0.3, 1e-6) << sent_us;
    EXPECT_NEAR(host.compute_ms + host.wait_ms, die.compute_ms + die.transfer_ms + die.wait_ms, 1e-6);
  }
}

TEST_P(TimelineTest, TheEarlyDieWaitsAtEachSum) {
  constexpr double kTransferUs = 10;
  constexpr double kLateStartUs = 400;
  constexpr double kDelayUs = 20000;
  std::vector<Interval> intervals;
  for (int i = 0; i < 2 * kLayers; ++i) {
    intervals.push_back({{OpKind::kMlpDown, i / 2}, kNoBarrier, 0, /*weight_bytes=*/1000});
    intervals.push_back({{OpKind::kAllReduce, i / 2}, i, 0});
  }
  std::mt19937 random(1);
  Simulation simulation(GetParam());
  double now[2] = {0, kLateStartUs};
  double compute_ms[2] = {};
  for (size_t i = 0; i < intervals.size(); i += 2) {
    for (const int die : {0, 1}) {
      const double us =
          70 + static_cast<double>(random() % 3000) / 100 + (die == 1 && i == 28 ? kDelayUs : 0);
      simulation.Add(die, intervals[i], now[die], now[die] + us);
      now[die] += us;
      compute_ms[die] += us / 1e3;
    }
    const double leave = std::max(now[0], now[1]) + kTransferUs;
    for (const int die : {0, 1}) simulation.Add(die, intervals[i + 1], std::exchange(now[die], leave), leave);
  }

  const double total_ms = now[0] / 1e3;
  const double transfer_ms = 2 * kLayers * kTransferUs / 1e3;
  const double tolerance = Tolerance(total_ms, 2 * kLayers);
  const StepTrace trace = simulation.Trace(total_ms + 1);
  for (const int die : {0, 1}) {
    const DieTrace& got = trace.dies[die];
    EXPECT_NEAR(got.compute_ms, compute_ms[die], tolerance);
    EXPECT_NEAR(got.transfer_ms, transfer_ms, Tolerance(transfer_ms, 2 * kLayers));
    EXPECT_NEAR(got.wait_ms, total_ms - compute_ms[die] - transfer_ms, tolerance);
    EXPECT_NEAR(got.compute_ms + got.transfer_ms + got.wait_ms, total_ms, Tolerance(total_ms, 1));
    EXPECT_EQ(got.barriers, 2 * kLayers);
    EXPECT_NEAR(got.barrier_ms + got.by_kind[static_cast<int>(OpKind::kIdle)].ms,
                got.transfer_ms + got.wait_ms, 1e-9);
    EXPECT_GT(got.by_layer[7].ms, kDelayUs / 1e3);
    EXPECT_EQ(got.by_layer[7].weight_bytes, 2000);
    EXPECT_EQ(got.by_kind[static_cast<int>(OpKind::kMlpDown)].count, 2 * kLayers);
  }
  const TraceSpan& first = trace.dies[1].spans[0];
  EXPECT_EQ(first.kind, OpKind::kIdle);
  EXPECT_NEAR(first.end_ms, kLateStartUs / 1e3, Tolerance(total_ms, 1));

  const DieTrace squeezed = simulation.Trace(total_ms / 2).dies[1];
  EXPECT_LE(squeezed.compute_ms + squeezed.transfer_ms + squeezed.wait_ms, total_ms / 2);
  EXPECT_NEAR(squeezed.compute_ms, compute_ms[1] / 2, tolerance);
}

TEST_P(TimelineTest, APipelinesIdleTimeIsWaiting) {
  const Interval work = {{OpKind::kMlpUp, 0}};
  const Interval send = {{OpKind::kSend, 0}, 0, 1};
  const Interval receive = {{OpKind::kReceive, 1}, 0, 0};
  Simulation simulation(GetParam());
  simulation.Add(0, work, 0, 3000);
  simulation.Add(0, send, 3000, 3500);
  simulation.Add(1, receive, 1000, 3500);
  simulation.Add(1, work, 3500, 8500);
  const StepTrace trace = simulation.Trace(9);
  const double tolerance = Tolerance(9, 2);
  for (const int die : {0, 1}) {
    EXPECT_NEAR(trace.dies[die].compute_ms, die == 0 ? 3 : 5, tolerance);
    EXPECT_NEAR(trace.dies[die].transfer_ms, 0.5, tolerance);
    EXPECT_NEAR(trace.dies[die].wait_ms, die == 0 ? 5 : 3, tolerance);
  }
  EXPECT_NEAR(trace.dies[1].spans.back().begin_ms, 3.5, tolerance);
}

// As under `stream`, when the helper is done before the owner.
TEST_P(TimelineTest, NobodyWaitsForAMessageThatWasSentEarly) {
  const Interval work = {{OpKind::kHead}};
  const Interval sends[2] = {{{OpKind::kSend}, 0, 1}, {{OpKind::kSend}, 1, 0}};
  const Interval receives[2] = {{{OpKind::kReceive}, 1, 1}, {{OpKind::kReceive}, 0, 0}};
  Simulation simulation(GetParam());
  simulation.Add(0, work, 0, 2000);
  simulation.Add(0, sends[0], 2000, 2500);
  simulation.Add(0, work, 2500, 7000);
  simulation.Add(0, receives[0], 7000, 7100);
  simulation.Add(1, receives[1], 0, 2500);
  simulation.Add(1, work, 2500, 4000);
  simulation.Add(1, sends[1], 4000, 5000);
  const StepTrace trace = simulation.Trace(8);
  const double tolerance = Tolerance(8, 2);
  EXPECT_NEAR(trace.dies[0].transfer_ms, 0.6, tolerance);
  EXPECT_NEAR(trace.dies[0].wait_ms, 0, tolerance);
  EXPECT_NEAR(trace.dies[1].transfer_ms, 1.5, tolerance);
  EXPECT_NEAR(trace.dies[1].wait_ms, 2 + 2.1, tolerance);
}

TEST_P(TimelineTest, AHoldUpAfterAReceiveDoesNotShiftTheOtherDie) {
  const Interval to_helper = {{OpKind::kSend, 0}, 0, 1};
  const Interval from_helper = {{OpKind::kReceive, 0}, 1, 1};
  const Interval from_owner = {{OpKind::kReceive, 0}, 0, 0};
  const Interval to_owner = {{OpKind::kSend, 0}, 1, 0};
  Simulation simulation(GetParam());
  for (const double at : {0, 40200}) {
    simulation.Add(0, to_helper, at, at + 20);
    simulation.Add(0, from_helper, at + 50, at == 0 ? 40200 : at + 100);
    simulation.Add(1, from_owner, at == 0 ? 0 : 150, at + 20);
    simulation.Add(1, to_owner, at + 80, at + 100);
  }
  const StepTrace trace = simulation.Trace(40.4);
  for (const DieTrace& die : trace.dies) EXPECT_NEAR(die.barrier_ms, 40.2, 0.1 + Tolerance(40, 4));
}

TEST(ItineraryTest, OnlyAnExchangeWithNoOpBesideItNeedsAStamp) {
  ProjectOp product;
  product.targets[product.target_count++].matrix = {nullptr, DType::kF32, 16, 8};
  ProjectOp folded = product;
  folded.barrier = 1;
  const std::vector<Label> labels = {{OpKind::kReceive, 4}, {OpKind::kMlpDown, 4},   {OpKind::kAllReduce, 4},
                                     {OpKind::kMlpDown, 5}, {OpKind::kAllReduce, 5}, {OpKind::kSend, 5}};
  const MarkLayout layout =
      LayOutMarks({ReceiveOp{{}, 0, 20}, product, AllReduceOp{nullptr, 8, 0}, folded, SendOp{{}, 4, 21}},
                  labels, 2, Timing::kByOps);
  std::vector<int> stamps;
  for (const MarkLayout::OpMarks& marks : layout.ops) stamps.push_back(marks.before);
  EXPECT_THAT(stamps, testing::ElementsAre(0, -1, -1, -1, 5));
  EXPECT_EQ(layout.last, 6);
  std::vector<std::vector<int>> intervals;
  for (const Interval& interval : layout.intervals)
    intervals.push_back({interval.begin, interval.end, interval.barrier, interval.peer});
  EXPECT_EQ(intervals,
            (std::vector<std::vector<int>>{
                {0, 1, 20, 0}, {1, 2, -1, 0}, {2, 3, 0, 2}, {3, 4, -1, 0}, {4, 5, 1, 2}, {5, 6, 21, 4}}));
}

TEST(DescribeStallTest, BlamesTheDieThatIsBehind) {
  const std::vector<Interval> intervals = {{{OpKind::kAttention, 0}},
                                           {{OpKind::kAllReduce, 0}, 0},
                                           {{OpKind::kAttention, 1}},
                                           {{OpKind::kAllReduce, 1}, 1}};
  const auto describe = [&](std::optional<size_t> a, std::optional<size_t> b) {
    return DescribeStall({{"A", intervals, a}, {"B", intervals, b}}, 2);
  };
  EXPECT_EQ(describe(3, std::nullopt), "B did not reach barrier 1 (a sum of layer 1)");
  EXPECT_EQ(describe(2, 3), "A did not reach barrier 1 (a sum of layer 1)");
  EXPECT_EQ(describe(1, 3), "A did not reach barrier 1 (a sum of layer 1)");
  EXPECT_EQ(describe(1, 1), "A did not get past barrier 0 (a sum of layer 0)");
  EXPECT_EQ(describe(std::nullopt, std::nullopt), "");
  EXPECT_EQ(DescribeStall({{"A", {}, {}, /*passes=*/1}, {"B", intervals, 2}}, 2),
            "B did not get past layer 1");
}

TEST(DescribeStallTest, FollowsAPipelineBackToItsCause) {
  const std::vector<Interval> first = {{{OpKind::kAttention, 0}}, {{OpKind::kSend, 0}, 0, 1}};
  const std::vector<Interval> second = {{{OpKind::kReceive, 1}, 0, 0}, {{OpKind::kSend, 1}, 1, 2}};
  const std::vector<Interval> third = {{{OpKind::kReceive, 2}, 1, 1}};
  EXPECT_EQ(DescribeStall({{"A", first, 0}, {"B", second, 0}, {"C", third, 0}}, 1),
            "A did not reach barrier 0 (a message of layer 1)");
  EXPECT_EQ(DescribeStall({{"A"}, {"B"}, {"C", third, 0}}, 1),
            "B, or a stage before it, did not reach barrier 1 (a message of layer 2)");
}

TEST(SensorsTest, ReadsTheDieAtAnAddressAndLeavesOutWhatItLacks) {
  const std::unique_ptr<Sensors> sensors = OpenSensors(TANDEM_FAKE_NVML);
  const SensorReading second = sensors->Read("0000:05:00.0");
  EXPECT_EQ(second.sm_mhz, 705);
  EXPECT_EQ(second.memory_mhz, 2505);
  EXPECT_EQ(second.power_w, 148.5);
  EXPECT_THAT(second.throttle_reasons, testing::Optional(testing::ElementsAre("power cap")));
  ASSERT_TRUE(second.application_clocks.has_value());
  EXPECT_EQ(second.application_clocks.value_or(ApplicationClocks()).sm_mhz, 562);
  EXPECT_EQ(second.temperature_c, std::nullopt);  // The call fails.
  EXPECT_EQ(second.power_limit_w, std::nullopt);  // The library lacks it.
  EXPECT_EQ(sensors->Read("0000:04:00.0").sm_mhz, 875);
  EXPECT_EQ(sensors->Read("0000:06:00.0").sm_mhz, std::nullopt);
  EXPECT_EQ(OpenSensors("/no such library")->Read("0000:04:00.0").sm_mhz, std::nullopt);
}

}  // namespace
}  // namespace tandem

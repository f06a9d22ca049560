#include "comm/thread_transport.h"

#include <chrono>
#include <cmath>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr absl::Duration kPatience = absl::Seconds(60);
constexpr int kMaxFloats = 300;

void OnEachDie(int dies, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(dies);
  for (int die = 0; die < dies; ++die) threads.emplace_back(body, die);
  for (std::thread& thread : threads) thread.join();
}

absl::Status Reduce(Transport& end, std::vector<float>& x, int barrier, int rows = 1) {
  Step step;
  step.rows = rows;
  return end.AllReduce({x.data(), static_cast<int>(x.size()) / rows, barrier}, step);
}

int RowsAt(int barrier) { return 1 + barrier % 3; }

// The sizes vary widely, so that the order of a sum shows in its bits.
std::vector<float> Part(int die, int barrier) {
  std::minstd_rand random(1000 * die + barrier + 1);
  std::vector<float> part(static_cast<size_t>(RowsAt(barrier)) * (1 + barrier % 100));
  for (float& value : part) {
    value = static_cast<float>(random() % 2001) / 7 - 140;
    value = std::ldexp(value, static_cast<int>(random() % 12));
  }
  return part;
}

std::vector<float> SumInRankOrder(int dies, int barrier) {
  std::vector<float> sum = Part(0, barrier);
  for (int die = 1; die < dies; ++die) {
    const std::vector<float> part = Part(die, barrier);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += part[i];
  }
  return sum;
}

TEST(ThreadTransportTest, EveryDieGetsTheSumInRankOrderWhateverTheDelays) {
  for (int dies = 1; dies <= 4; ++dies) {
    const auto ends = CreateThreadTransports(dies, kMaxFloats, kPatience);
    OnEachDie(dies, [&](int die) {
      std::minstd_rand random(die + 1);
      int wrong = 0;
      for (int barrier = 0; barrier < 300; ++barrier) {
        // Long enough, at times, to put the others to sleep.
        if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 1500));
        std::vector<float> x = Part(die, barrier);
        ASSERT_OK(Reduce(*ends[die], x, barrier, RowsAt(barrier)));
        wrong += x == SumInRankOrder(dies, barrier) ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0) << "die " << die << " of " << dies;
      EXPECT_OK(ends[die]->Health());
    });
  }
}

TEST(ThreadTransportTest, ATimeoutNamesTheStalledDieAndTheBarrierAndIsFinal) {
  const auto ends = CreateThreadTransports(2, kMaxFloats, absl::Milliseconds(20));
  std::vector<float> x = {1, 2};
  const absl::Status status = Reduce(*ends[0], x, 17);
  EXPECT_EQ(status.code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(ErrorOf(status), AllOf(HasSubstr("die 0 waited 20ms for die 1"), HasSubstr("barrier 17")));
  EXPECT_EQ(ends[0]->Health(), status);
  EXPECT_EQ(Reduce(*ends[0], x, 18), status);
}

TEST(ThreadTransportTest, AbortWakesSleepingDiesAndIsFinal) {
  const auto ends = CreateThreadTransports(3, kMaxFloats, absl::InfiniteDuration());
  OnEachDie(3, [&](int die) {
    if (die == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      ends[0]->Abort();
      ends[1]->Abort();
      return;
    }
    std::vector<float> x = {1, 2};
    EXPECT_EQ(Reduce(*ends[die], x, 0).code(), absl::StatusCode::kAborted);
    EXPECT_EQ(ends[die]->Health().code(), absl::StatusCode::kAborted);
    EXPECT_EQ(Reduce(*ends[die], x, 1).code(), absl::StatusCode::kAborted);
  });
  EXPECT_OK(ends[2]->Health());
}

TEST(ThreadTransportTest, AbortEndsLaterWaitsToo) {
  const auto ends = CreateThreadTransports(2, kMaxFloats, kPatience);
  ends[1]->Abort();
  std::vector<float> x = {1};
  EXPECT_EQ(Reduce(*ends[1], x, 0).code(), absl::StatusCode::kAborted);
}

TEST(ThreadTransportTest, RefusesMoreThanItWasMadeFor) {
  const auto ends = CreateThreadTransports(2, kMaxFloats, kPatience);
  std::vector<float> x(kMaxFloats + 2);
  EXPECT_THAT(ErrorOf(Reduce(*ends[0], x, 0, 2)), HasSubstr("302 floats, but the link was made for 300"));
}

TEST(ThreadTransportTest, NoticesDiesThatDisagreeOnTheSize) {
  const auto ends = CreateThreadTransports(2, kMaxFloats, kPatience);
  OnEachDie(2, [&](int die) {
    std::vector<float> x(4 + die);
    EXPECT_THAT(ErrorOf(Reduce(*ends[die], x, 3)), HasSubstr("out of step at barrier 3"));
  });
}

}  // namespace
}  // namespace tandem

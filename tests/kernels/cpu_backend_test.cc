// What CPU dies promise beyond the contract of every backend.
#include "kernels/cpu/cpu_backend.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/op_test.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using naive::Floats;
using naive::Weights;
using testing::HasSubstr;

constexpr int kCols = 512;

class CpuOpTest : public OpTest {
 protected:
  Floats Project(const Weights& weights, const Floats& x) {
    const Batch batch = Batch::Prefill(static_cast<int>(x.size()) / kCols);
    const size_t count = batch.size() * weights.shape.rows;
    ProjectOp op;
    op.input.x = Constant(x);
    op.targets[op.target_count++] = {Load(weights), nullptr, Poisoned(count)};
    Execute(op, batch);
    return Read(op.targets[0].out, count);
  }
};

INSTANTIATE_TEST_SUITE_P(All, CpuOpTest, testing::ValuesIn(CpuDevices()), testing::PrintToStringParamName());

// So cutting a matrix by rows over dies, or a prompt into chunks, changes no bit.
TEST_P(CpuOpTest, AProductDependsOnNoOtherRowOrToken) {
  constexpr ptrdiff_t kRows = 45;
  constexpr ptrdiff_t kSkipped = 11;
  for (const DTypeInfo& info : kDTypes) {
    const Weights& whole = naive::RandomWeights(info.type, kRows, kCols);
    Weights part = whole;
    part.shape.rows -= kSkipped;
    part.file_bytes.erase(part.file_bytes.begin(),
                          part.file_bytes.begin() + kSkipped * static_cast<int>(RowBytes(info.type, kCols)));
    const Floats x = random().Bell(size_t{19} * kCols);
    const Floats all = Project(whole, x);
    EXPECT_EQ(Project(part, Floats(x.end() - kCols, x.end())),
              Floats(all.end() - (kRows - kSkipped), all.end()))
        << info.name;
  }
}

TEST_P(CpuOpTest, RoundingKeepsZerosAndDoesNotHideOverflow) {
  for (const DTypeInfo& info : kDTypes) {
    const Weights& weights = naive::RandomWeights(info.type, 9, kCols);
    Floats x(kCols);
    EXPECT_EQ(Project(weights, x), Floats(9)) << info.name;
    for (const float bad : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
      x[77] = bad;
      const Floats out = Project(weights, x);
      EXPECT_TRUE(std::none_of(out.begin(), out.end(), [](float y) { return std::isfinite(y); }))
          << info.name;
    }
  }
}

// All codes and all activations at their largest: the 16-bit partial sums must hold them.
TEST_P(CpuOpTest, ExtremeCodesDoNotOverflow) {
  for (const DTypeInfo& info : kDTypes) {
    if (!IsQuantized(info.type)) continue;
    for (const uint8_t byte : {0x00, 0x77, 0x80, 0xFF}) {
      const Weights weights = naive::ConstantWeights(info.type, kCols, byte);
      const double sum = std::accumulate(weights.values.begin(), weights.values.end(), 0.0);
      for (const float value : {1.0F, -1.0F}) {
        BeginCase(std::string(info.name));
        Expect("out", Project(weights, Floats(kCols, value)),
               naive::Expected(naive::Doubles{sum * value}, 1e-5));
      }
    }
  }
}

TEST(CpuBackendTest, RefusesWhatItCannotDo) {
  EXPECT_THAT(ErrorOf(CreateCpuBackend({0, 1, 0})), HasSubstr("at least one"));
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateCpuBackend({}));
  EXPECT_THAT(ErrorOf(backend->Allocate(size_t{1} << 60)), HasSubstr("cannot allocate"));
  for (const Op& exchange : {Op(AllReduceOp{}), Op(SendOp{}), Op(ReceiveOp{})}) {
    EXPECT_THAT(ErrorOf(backend->Run(exchange, {})), HasSubstr("Transport"));
  }
  EXPECT_THAT(ErrorOf(backend->Run(DeltaOp{1, 1, 12, 4}, {})), HasSubstr("12 wide"));
  EXPECT_THAT(ErrorOf(backend->Run(AttentionOp{1, 1, 1024}, {})), HasSubstr("1024 wide"));
  AttentionOp attention = {1, 1, 64};
  attention.table_pitch = 1;
  const RowInfo row = {0, 64};
  EXPECT_THAT(ErrorOf(backend->Run(attention, {1, true, &row})), HasSubstr("outside the context of 64"));
  attention.head_dim = 80;
  attention.cache_type = DType::kQ8_0;
  EXPECT_THAT(ErrorOf(backend->Run(attention, {})), HasSubstr("multiple of 32 wide, not 80"));
  EXPECT_THAT(
      ErrorOf(backend->LoadMatrix({nullptr, DType::kQ3_K, 1, 576}, [](int64_t, int64_t, uint8_t*) {})),
      HasSubstr("multiple of 256"));
}

TEST(ThreadPoolTest, RunsEachItemOnceWithMoreThreadsThanCores) {
  cpu::ThreadPool pool;
  ASSERT_OK(pool.Start(std::min(UsableProcessors() + 3, 32)));
  for (int loop = 0; loop < 2000; ++loop) {
    if (loop % 200 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));  // The helpers fall asleep.
    std::vector<int> calls(loop % 37);
    pool.For(loop % 37, [&](int item) {
      if (loop % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
      ++calls[item];
    });
    ASSERT_EQ(calls, std::vector<int>(calls.size(), 1));
  }
}

class HostLimitsTest : public testing::Test {
 protected:
  void SetUp() override { Write("/proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:  8000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root()); }

  static std::string root() { return testing::TempDir() + "tandem_host_" + std::to_string(getpid()); }
  static void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root() + path).parent_path());
    std::ofstream(root() + path) << text;
  }
};

TEST_F(HostLimitsTest, NoneWithoutControlGroups) {
  EXPECT_FALSE(cpu::ProcessorQuota(root()).has_value());
  EXPECT_EQ(cpu::AvailableMemoryBytes(root()), 8192000);
}

TEST_F(HostLimitsTest, AThreadIsSlowerIfItSharesItsCoreOrLacksAvx2) {
  EXPECT_EQ(cpu::ThreadSpeed(InstructionSet::kAvx2, root()), 1);
  Write("/sys/devices/system/cpu/smt/active", "1\n");
  const double shared = cpu::ThreadSpeed(InstructionSet::kAvx2, root());
  EXPECT_LT(shared, 1);
  EXPECT_LT(cpu::ThreadSpeed(InstructionSet::kAvx, root()), shared);
}

TEST_F(HostLimitsTest, TheTightestAncestorCounts) {
  Write("/proc/self/cgroup", "0::/a/b\n");
  Write("/sys/fs/cgroup/a/cpu.max", "250000 100000\n");
  Write("/sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  Write("/sys/fs/cgroup/a/memory.max", "max\n");
  Write("/sys/fs/cgroup/a/b/memory.max", "5000\n");
  Write("/sys/fs/cgroup/a/b/memory.stat", "file 3000\nanon 1000\n");
  EXPECT_EQ(cpu::ProcessorQuota(root()).value_or(0), 3);
  EXPECT_EQ(cpu::AvailableMemoryBytes(root()), 4000);
}

TEST_F(HostLimitsTest, VersionOneIsRead) {
  Write("/proc/self/cgroup", "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  Write("/sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\n");
  EXPECT_EQ(cpu::ProcessorQuota(root()).value_or(0), 2);
  EXPECT_EQ(cpu::AvailableMemoryBytes(root()), 6500);
}

}  // namespace
}  // namespace tandem

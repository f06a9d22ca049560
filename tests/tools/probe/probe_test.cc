// The measurements and their guards, on CPU dies whose clock is simulated.
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "tests/models/formats/scratch_folder.h"
#include "tests/runtime/flags.h"
#include "tests/tools/probe/small_probe.h"

namespace tandem::probe {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

enum class Lie : uint8_t {
  kNone,
  kCopiesNothing,
  kDropsLastWord,  // Of copies above the size that the links are first tested with.
  kDoesNotDrain,
  kShared,  // With another program.
  kRemoteZeros,
  kAllZeros,
  kSkipsSums,
  kHangs,
};

constexpr double kIssueUs = 1;
constexpr double kDrainUs = 4;
constexpr double kTimeSliceUs = 2000;
constexpr double kCopyGbPerS = 10;
constexpr double kRemoteGbPerS = 8;
constexpr double kLocalGbPerS = 100;
constexpr int kReadsPerFigure = 2;  // A warm-up, and one that is timed.

double Us(size_t bytes, double gb_per_s) { return static_cast<double>(bytes) / gb_per_s / 1e3; }

// An all-reduce that leaves x alone, in the last place of a batch.
class LazyEnd final : public Transport {
 public:
  explicit LazyEnd(std::unique_ptr<Transport> end) : end_(std::move(end)) {}
  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    return op.barrier == kDepth - 1 ? absl::OkStatus() : end_->AllReduce(op, step);
  }
  absl::Status Send(const SendOp& op, const Step& step) override { return end_->Send(op, step); }
  absl::Status Receive(const ReceiveOp& op, const Step& step) override { return end_->Receive(op, step); }
  absl::Status Health() override { return end_->Health(); }
  void Abort() override { end_->Abort(); }

 private:
  std::unique_ptr<Transport> end_;
};

// Work is done at once, but its time passes only when the die is drained, as on a GPU.
class SimulatedPair final : public Pair {
 public:
  SimulatedPair(const std::vector<Backend*>& dies, Lie lie) : Pair(dies, absl::Minutes(1)), lie_(lie) {}

  double NowUs() override { return Clock(); }

  absl::Status Copy(int die, int to_die, void* to, const void* from, size_t bytes) override {
    Queue(die, Us(bytes, kCopyGbPerS));
    const bool large = bytes > (64 << 10);
    hung_ = lie_ == Lie::kHangs && large;
    if (lie_ == Lie::kCopiesNothing) return absl::OkStatus();
    return Pair::Copy(die, to_die, to, from, lie_ == Lie::kDropsLastWord && large ? bytes - 4 : bytes);
  }

  absl::Status Multiply(int die, const ProjectOp& given, const Step& step) override {
    ProjectOp op = given;
    Matrix& matrix = op.targets[0].matrix;
    if (die == 0) Note(matrix.data);
    const bool remote = die == 1 && Seen(matrix.data);
    Queue(die, Us(RowBytes(matrix.type, matrix.cols) * matrix.rows, remote ? kRemoteGbPerS : kLocalGbPerS));
    if (lie_ == Lie::kAllZeros || (lie_ == Lie::kRemoteZeros && remote)) matrix.data = zeros_.data();
    return Pair::Multiply(die, op, step);
  }

  // Each die's memory is read by its owner first, and then by the other die.
  absl::Status Read(int die, const std::byte* data, size_t bytes, uint32_t* sum) override {
    const bool remote = reads_++ / kReadsPerFigure % 2 == 1;
    Queue(die, Us(bytes, remote ? kRemoteGbPerS : kLocalGbPerS));
    return Pair::Read(die, lie_ == Lie::kRemoteZeros && remote ? zeros_.data() : data, bytes, sum);
  }

  absl::Status Drain(int die, Transport* transport) override {
    if (hung_) return absl::DeadlineExceededError("the work did not end");
    const double pending_us = std::exchange(pending_us_[die], 0);
    Clock() += kDrainUs + (lie_ == Lie::kDoesNotDrain ? 0 : pending_us);
    if (lie_ == Lie::kShared) Clock() += kTimeSliceUs;
    return Pair::Drain(die, transport);
  }

  absl::StatusOr<Transports> Connect(Comm comm, const LinkShape& shape, const absl::Status& access) override {
    ASSIGN_OR_RETURN(Transports ends, Pair::Connect(comm, shape, access));
    for (auto& end : ends) {
      if (lie_ == Lie::kSkipsSums) end = std::make_unique<LazyEnd>(std::move(end));
    }
    return ends;
  }

  size_t BuffersSeen() const { return seen_.size(); }

 private:
  static double& Clock() {
    thread_local double us = 0;
    return us;
  }

  void Queue(int die, double us) {
    Clock() += kIssueUs;
    pending_us_[die] += us;
  }

  void Note(const std::byte* data) {
    const std::lock_guard<std::mutex> lock(mutex_);
    seen_.insert(data);
  }

  bool Seen(const std::byte* data) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return seen_.count(data) > 0;
  }

  const Lie lie_;
  const std::vector<std::byte> zeros_ = std::vector<std::byte>(size_t{4} << 20);
  double pending_us_[2] = {};
  std::atomic<bool> hung_ = false;
  int reads_ = 0;
  std::mutex mutex_;
  std::set<const std::byte*> seen_;  // Die 0's weights.
};

class ProbeTest : public testing::Test {
 protected:
  void SetUp() override {
    RunConfig config = ConfigOf("dies=cpu:2 threads=2");
    ASSERT_OK_AND_ASSIGN(subject_, OpenSubject(ModelSpec(), config));
    settings_.matrix_rows = {256};
    settings_.window_us = 1;
  }

  // Measures the named sections, or all.
  Results Run(Lie lie, const std::set<std::string>& only = {}) {
    settings_.skip.clear();
    for (const std::string& name : SectionNames()) {
      if (!only.empty() && only.count(name) == 0) settings_.skip.insert(name);
    }
    pair_.emplace(subject_->pair->dies(), lie);
    return Measure(*pair_, subject_->topology, settings_, SmallWeights());
  }

  std::unique_ptr<Subject> subject_;
  std::optional<SimulatedPair> pair_;
  Settings settings_ = SmallSettings();
};

std::vector<std::string> Lines(const std::vector<Gap>& gaps) {
  std::vector<std::string> lines;
  lines.reserve(gaps.size());
  for (const Gap& gap : gaps) lines.push_back(absl::StrCat(gap.what, ": ", gap.reason));
  return lines;
}

// The rate that is seen when `count` items are issued and then drained.
double Seen(size_t bytes, double gb_per_s, int count) {
  return static_cast<double>(bytes) / (kIssueUs + Us(bytes, gb_per_s) + kDrainUs / count) / 1e3;
}

TEST_F(ProbeTest, SweepsGiveTheSimulatedTimes) {
  const Results results = Run(Lie::kNone, {"sweep"});
  EXPECT_THAT(Lines(results.errors), IsEmpty());
  ASSERT_THAT(results.sweep, SizeIs(3));
  EXPECT_EQ(results.sweep[0].bytes, 1024);
  const SweepResult& largest = results.sweep[2];
  ASSERT_EQ(largest.bytes, 1 << 20);
  const double rate = Seen(largest.bytes, kCopyGbPerS, 1);
  EXPECT_NEAR(largest.forward.gb_per_s, rate, 1e-6);
  EXPECT_NEAR(largest.reverse.gb_per_s, rate, 1e-6);
  EXPECT_NEAR(largest.both.gb_per_s, 2 * rate, 1e-6);
  EXPECT_NEAR(largest.forward.issue_us, kIssueUs, 1e-6);
}

TEST_F(ProbeTest, BarriersAreDrainedOncePerBatchOrOnceEach) {
  settings_.repeats = 2;
  settings_.iterations = 100;
  const Results results = Run(Lie::kNone, {"barriers"});
  EXPECT_THAT(Lines(results.errors), IsEmpty());
  ASSERT_THAT(results.barriers, SizeIs(2));
  for (const BarrierResult& barrier : results.barriers) {
    EXPECT_NEAR(barrier.single_us, kDrainUs, 1e-6);
    EXPECT_NEAR(barrier.pipelined_us, kDrainUs / 64, 1e-6);
  }
  EXPECT_THAT(Lines(results.gaps), AllOf(Contains(HasSubstr("barrier nccl: CPU dies")),
                                         Contains(HasSubstr("barrier peer_graph: CPU dies"))));
}

TEST_F(ProbeTest, StreamingGivesTheSimulatedRatesOverRotatingBuffers) {
  const Results results = Run(Lie::kNone, {"streaming"});
  EXPECT_THAT(Lines(results.errors), IsEmpty());
  ASSERT_THAT(results.streaming, SizeIs(1));
  const StreamingResult& shape = results.streaming[0];
  ASSERT_EQ(shape.bytes, 256 * 8 * 110);
  EXPECT_EQ(shape.buffers, 5);
  EXPECT_EQ(pair_->BuffersSeen(), 5);
  EXPECT_NEAR(shape.local_gb_per_s, Seen(shape.bytes, kLocalGbPerS, 5), 1e-6);
  EXPECT_NEAR(shape.contended_local_gb_per_s.value_or(0), shape.local_gb_per_s, 1e-6);
  // A copy moves the die's own layout, which may be larger than the weights that its rate counts.
  const size_t stored =
      subject_->pair->dies()[0]->footprint().MatrixBytes({nullptr, DType::kQ3_K, 256, 2048});
  const double copy_gb_per_s =
      Seen(stored, kCopyGbPerS, 5) * static_cast<double>(shape.bytes) / static_cast<double>(stored);
  for (const StreamingResult::Helper& helper : {shape.idle, shape.contended}) {
    EXPECT_NEAR(helper.remote_gb_per_s.value_or(0), Seen(shape.bytes, kRemoteGbPerS, 5), 1e-6);
    EXPECT_NEAR(helper.copy_gb_per_s, copy_gb_per_s, 1e-6);
    EXPECT_NEAR(helper.copied_gb_per_s, shape.local_gb_per_s, 1e-6);
  }
}

TEST_F(ProbeTest, ReadsGiveTheSimulatedRates) {
  const Results results = Run(Lie::kNone, {"reads"});
  ASSERT_THAT(results.reads, SizeIs(2));
  for (const ReadResult& read : results.reads) {
    EXPECT_NEAR(read.local_gb_per_s, Seen(1 << 20, kLocalGbPerS, 1), 1e-6);
    EXPECT_NEAR(read.remote_gb_per_s.value_or(0), Seen(1 << 20, kRemoteGbPerS, 1), 1e-6);
  }
}

TEST_F(ProbeTest, ACopyThatDoesNothingTripsEveryGuardOnCopies) {
  const Results results = Run(Lie::kCopiesNothing, {"sweep", "streaming"});
  EXPECT_THAT(Lines(results.errors),
              testing::ElementsAre(HasSubstr("the link from die 0 to die 1: a copy did not arrive"),
                                   HasSubstr("the link from die 1 to die 0: a copy did not arrive"),
                                   HasSubstr("sweep: a copy of 1048576 bytes from die 0 did not arrive"),
                                   HasSubstr("on a copy of die 0's weights is not identical")));
  EXPECT_FALSE(results.topology.directions[0].test.ok());
  EXPECT_THAT(results.sweep, IsEmpty());
  EXPECT_THAT(results.streaming, IsEmpty());
}

TEST_F(ProbeTest, ACopyThatIsOneWordShortTripsItsGuard) {
  EXPECT_THAT(Lines(Run(Lie::kDropsLastWord, {"sweep"}).errors),
              testing::ElementsAre(HasSubstr("sweep: a copy of 1048576 bytes from die 0 did not arrive")));
}

TEST_F(ProbeTest, AnUndrainedCopyTripsItsGuard) {
  const Results results = Run(Lie::kDoesNotDrain, {"sweep"});
  EXPECT_THAT(Lines(results.errors),
              testing::ElementsAre(HasSubstr("the clock stopped before the copy had ended")));
  EXPECT_THAT(results.sweep, IsEmpty());
}

TEST_F(ProbeTest, DiesThatAnotherProgramUsesAreCalledBusy) {
  const Results results = Run(Lie::kShared, {"sweep"});
  EXPECT_THAT(Lines(results.errors),
              testing::ElementsAre(HasSubstr("one of 1024 bytes 2005.1: the dies are busy, so this is no "
                                             "result; close other programs that use them")));
  EXPECT_THAT(results.sweep, IsEmpty());
}

TEST_F(ProbeTest, ARemoteReadOfZerosTripsItsGuards) {
  const Results results = Run(Lie::kRemoteZeros, {"reads", "streaming", "sweep"});
  EXPECT_THAT(Lines(results.errors),
              testing::ElementsAre(HasSubstr("reads: die 1 read other data than the memory holds"),
                                   HasSubstr("on the weights in die 0's memory is not identical")));
  EXPECT_THAT(results.reads, IsEmpty());
  EXPECT_THAT(results.streaming, IsEmpty());
  EXPECT_THAT(results.sweep, Not(IsEmpty()));
}

TEST_F(ProbeTest, TwoDiesThatAgreeOnZerosTripTheHostsCheck) {
  EXPECT_THAT(Lines(Run(Lie::kAllZeros, {"streaming"}).errors),
              testing::ElementsAre(HasSubstr("die 0's matvec gave")));
}

TEST_F(ProbeTest, OneSkippedSumInABatchTripsItsGuard) {
  const Results results = Run(Lie::kSkipsSums, {"barriers"});
  EXPECT_THAT(Lines(results.errors), testing::ElementsAre(HasSubstr("the payload of the barrier peer")));
  EXPECT_THAT(results.barriers, IsEmpty());
}

TEST_F(ProbeTest, ARateAboveTheLinksLimitIsAnError) {
  const std::set<std::string> sections = {"sweep", "reads", "streaming"};
  subject_->topology.limit = {kCopyGbPerS, "a test"};
  EXPECT_THAT(Lines(Run(Lie::kNone, sections).errors), IsEmpty());
  subject_->topology.limit = {5, "a test"};
  EXPECT_THAT(Lines(Run(Lie::kNone, sections).errors),
              AllOf(SizeIs(3), testing::Each(HasSubstr("above the link's physical limit of 5 (a test)"))));
}

TEST_F(ProbeTest, ADieThatHangsEndsTheProbeAndKeepsWhatCameBefore) {
  const Results results = Run(Lie::kHangs);
  EXPECT_THAT(Lines(results.errors), testing::ElementsAre("sweep: the work did not end"));
  EXPECT_THAT(results.barriers, SizeIs(2));
  EXPECT_THAT(Lines(results.gaps), Contains("streaming: a die had failed before"));
}

TEST_F(ProbeTest, WhatDoesNotFitIsNotMeasured) {
  settings_.largest_copy_bytes = size_t{1} << 50;
  const Results results = Run(Lie::kNone, {"sweep"});
  EXPECT_THAT(Lines(results.errors), IsEmpty());
  EXPECT_THAT(Lines(results.gaps), Contains(HasSubstr("sweep: it needs 2147483648 MiB")));
}

TEST(ReusesTest, ACopyPaysOnceTheTimeSavedExceedsIt) {
  EXPECT_EQ(ReusesToRepayCopy({/*remote=*/8, /*copy=*/10, /*copied=*/100}), 1);  // 0.1 + 0.01 < 0.125.
  EXPECT_EQ(ReusesToRepayCopy({10, 10, 100}), 2);
  EXPECT_EQ(ReusesToRepayCopy({64, 4, 128}), 33);  // A tie at 32.
  EXPECT_EQ(ReusesToRepayCopy({100, 10, 100}), std::nullopt);
  EXPECT_EQ(ReusesToRepayCopy({216.0, 280.3, 216.2}), std::nullopt);  // One rate, measured twice.
  EXPECT_EQ(ReusesToRepayCopy({120, 10, 100}), std::nullopt);
  EXPECT_EQ(ReusesToRepayCopy({std::nullopt, 10, 100}), std::nullopt);
}

TEST(TopologyTest, TheLimitIsThatOfTheSlowerEnd) {
  GpuFacts k80;
  k80.info.capability = 37;
  k80.memory_gb_per_s = 240;
  GpuFacts narrow = k80;
  narrow.pci_max = {5, 8};
  EXPECT_NEAR(LimitBetween(k80, k80, /*nvlink=*/false).gb_per_s, 15.754, 1e-3);
  EXPECT_DOUBLE_EQ(LimitBetween(k80, narrow, /*nvlink=*/false).gb_per_s, 4);
  EXPECT_EQ(LimitBetween(narrow, k80, /*nvlink=*/false).source, "PCIe at 5 GT/s x8");
  EXPECT_EQ(LimitBetween(k80, narrow, /*nvlink=*/true).gb_per_s, 240);
}

using PciTest = ScratchFolderTest;

TEST_F(PciTest, ReadsTheLinkAndTheSwitchAsLinuxShowsThem) {
  namespace fs = std::filesystem;
  const fs::path root = folder();
  const auto add = [&](const char* above, const char* address, const char* speed, const char* width) {
    const fs::path folder = root / "pci0000:00" / above / address;
    fs::create_directories(folder);
    fs::create_directory_symlink(folder, root / address);
    std::ofstream(folder / "max_link_speed") << speed << "\n";
    std::ofstream(folder / "max_link_width") << width << "\n";
    GpuInfo gpu;
    gpu.pci_address = address;
    return gpu;
  };
  const GpuInfo a = add("0000:00:02.0/0000:02:00.0/0000:03:08.0", "0000:0a:00.0", "8.0 GT/s PCIe", "16");
  const GpuInfo b = add("0000:00:02.0/0000:02:00.0/0000:03:10.0", "0000:0b:00.0", "Unknown", "16");
  const GpuInfo c = add("0000:00:03.0", "0000:0c:00.0", "2.5 GT/s", "255");
  EXPECT_EQ(ReadPciLink("0000:0A:00.0", "max", root).value_or(PciLink()).ToString(), "8 GT/s x16");
  EXPECT_FALSE(ReadPciLink(a.pci_address, "current", root));
  EXPECT_FALSE(ReadPciLink(b.pci_address, "max", root));
  EXPECT_FALSE(ReadPciLink(c.pci_address, "max", root));
  EXPECT_EQ(SharedSwitch(a, b, root), "0000:02:00.0");
  EXPECT_EQ(SharedSwitch(a, c, root), "");
  fs::create_directory(root / a.pci_address / "iommu_group");
  for (const std::string type : {"DMA", "DMA-FQ", "identity"}) {
    std::ofstream(root / a.pci_address / "iommu_group" / "type") << type << "\n";
    EXPECT_EQ(IommuTranslates("0000:0A:00.0", root), type != "identity");
  }
  EXPECT_FALSE(IommuTranslates(b.pci_address, root));
}

}  // namespace
}  // namespace tandem::probe

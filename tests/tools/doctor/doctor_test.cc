#include "tools/measure/doctor/doctor.h"

#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/portable_only.h"
#include "kernels/cuda/method.h"
#include "tests/runtime/flags.h"
#include "tools/measure/doctor/diagnosis.h"
#include "tools/measure/doctor/kernel_checks.h"
#include "tools/measure/doctor/transport_checks.h"

namespace tandem::doctor {
namespace {

using testing::HasSubstr;
using testing::Not;

#define EXPECT_FINDING(made, kind, in_detail, in_remedy)                            \
  do {                                                                              \
    const Finding& found = made;                                                    \
    EXPECT_STREQ(ToString(found.verdict), ToString(Verdict::kind)) << found.detail; \
    EXPECT_THAT(found.detail, HasSubstr(in_detail));                                \
    EXPECT_THAT(found.remedy, HasSubstr(in_remedy));                                \
  } while (false)

GpuInfo K80(int ordinal) { return {ordinal, "Tesla K80", 37, size_t{11441} << 20, 0, "0000:04:00.0", true}; }

Facts SoundK80() {
  return {
      {{{"0000:04:00.0", PciGpu::kK80, "nvidia"}, {"0000:05:00.0", PciGpu::kK80, "nvidia"}}, "470.256.02"},
      Toolkit{11080, "37-real", 11040},
      std::vector<GpuInfo>{K80(0), K80(1)}};
}

Facts UnusableK80() {
  Facts facts = SoundK80();
  facts.gpus = absl::UnavailableError("no GPU can be used");
  return facts;
}

TEST(DiagnosisTest, PassesASoundK80AndAMachineWithoutGpus) {
  EXPECT_FINDING(JudgeDriver(SoundK80()), kOk, "470.256.02 (CUDA 11.4) offers 2", "");
  EXPECT_FINDING(JudgeToolkit(SoundK80()), kOk, "CUDA 11.8 for 37-real", "");
  const Facts bare = {{}, std::nullopt, absl::UnavailableError("none")};
  EXPECT_FINDING(JudgeDriver(bare), kNotChecked, "no NVIDIA GPU", "Above 4G");
  EXPECT_FINDING(JudgeToolkit(bare), kNotChecked, "no CUDA", "");
}

TEST(DiagnosisTest, TellsWhyTheDriverOffersNoK80) {
  Facts facts = UnusableK80();
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "no GPU can be used", "power cable");
  facts.toolkit->driver_version = 0;
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "libcuda.so.1", "libraries");
  facts.system.driver_release = "";
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "not loaded", "driver 470");
  facts.system.gpus[0].driver = "nouveau";
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "nouveau", "blacklist");

  facts = UnusableK80();
  facts.system.driver_release = "450.80";
  facts.toolkit->driver_version = 11000;
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "too old", "driver 470");
  facts.system.driver_release = "535.1";
  facts.toolkit->driver_version = 12020;
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "too new for the K80", "driver 470");
  facts.gpus = std::vector<GpuInfo>{{0, "GeForce RTX 3060", 86, 1, 0, "", true}};
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "too new for the K80", "driver 470");
  facts = SoundK80();
  facts.gpus->pop_back();
  EXPECT_FINDING(JudgeDriver(facts), kWarning, "1 of the 2", "CUDA_VISIBLE_DEVICES");
}

Facts WithoutUsableGpu(int device_id, const char* release, int driver_cuda) {
  return {{{{"0000:04:00.0", device_id}}, release},
          Toolkit{12090, "61-real", driver_cuda},
          absl::UnavailableError("no GPU can be used")};
}

TEST(DiagnosisTest, NamesTheDriverOfEachGeneration) {
  constexpr int kK40 = 0x1023;
  constexpr int kGt710 = 0x128B;
  constexpr int kM40 = 0x17FD;
  constexpr int kP40 = 0x1B38;
  constexpr int kV100 = 0x1DB4;
  constexpr int kRtx2080Ti = 0x1E04;
  constexpr int kRtx5090 = 0x2B85;
  const std::pair<int, const char*> drivers[] = {
      {kK40, "driver 470, the last"}, {kM40, "to 580, the last"},          {kP40, "to 580, the last"},
      {kV100, "to 580, the last"},    {kRtx2080Ti, "driver 525 or later"}, {kRtx5090, "driver 570 or later"}};
  for (const auto& [card, driver] : drivers) {
    EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(card, "", 0)), kFailed, "not loaded", driver);
    EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(card, "450.80", 11000)), kFailed, "too old", driver);
  }
  EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(kK40, "535.1", 12020)), kFailed, "too new", "driver 470");
  EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(kP40, "", 13010)), kFailed, "too new", "to 580");
  EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(kP40, "580.1", 13000)), kFailed, "no GPU", "proprietary");
  EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(kRtx5090, "550.1", 12040)), kFailed, "too old", "570 or later");
  EXPECT_FINDING(JudgeDriver(WithoutUsableGpu(kRtx5090, "570.1", 12080)), kFailed, "no GPU", "open kernel");

  Facts facts = WithoutUsableGpu(kP40, "590.1", 13010);
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "too new for the Maxwell, Pascal or Volta card at 0000:04",
                 "580");
  facts.system.gpus.insert(facts.system.gpus.begin(), {"0000:01:00.0", kRtx2080Ti});
  facts.gpus = std::vector<GpuInfo>{{0, "GeForce RTX 2080 Ti", 75, 1, 0, "", true}};
  EXPECT_FINDING(JudgeDriver(facts), kWarning, "too new", "to 580");
  facts.system.gpus.push_back({"0000:05:00.0", kGt710});
  facts.system.driver_release = "580.1";
  EXPECT_FINDING(JudgeDriver(facts), kOk, "offers", "");
  facts.system.driver_release = "";
  facts.toolkit->driver_version = 0;
  EXPECT_FINDING(JudgeDriver(facts), kFailed, "not loaded", "to 580");
}

TEST(DiagnosisTest, NamesTheCommandForAWrongBuild) {
  Facts facts = UnusableK80();
  facts.toolkit = {12040, "90-real", 11040};
  EXPECT_FINDING(JudgeToolkit(facts), kFailed, "CUDA 12.4", "run tools/start.sh --k80,");
  EXPECT_FINDING(JudgeDriver(facts), kNotChecked, "this build cannot use it", "");
  facts.system = {};
  EXPECT_FINDING(JudgeToolkit(facts), kFailed, "too new", "run tools/start.sh --k80,");
  facts = UnusableK80();
  facts.toolkit.reset();
  EXPECT_FINDING(JudgeToolkit(facts), kFailed, "no CUDA", "tools/start.sh --k80");
  facts.system = {{{"0000:01:00.0", 0x2330, "nvidia"}}, "580.1"};
  EXPECT_FINDING(JudgeToolkit(facts), kFailed, "no CUDA", "tools/start.sh, ");
  facts.system = {{{"0000:01:00.0", 0x1B38, "nvidia"}}, "550.1"};
  facts.toolkit = {13000, "75-real", 12040};
  EXPECT_FINDING(JudgeToolkit(facts), kFailed, "too new", "tools/start.sh, ");

  GpuInfo gpu = K80(0);
  gpu.has_code = false;
  EXPECT_FINDING(JudgeCode(gpu, false), kFailed, "no code for the Tesla K80 (sm_37)", "tools/start.sh --k80");
  gpu.capability = 35;
  EXPECT_FINDING(JudgeCode(gpu, true), kFailed, "sm_35", "tools/start.sh, ");
  gpu.capability = 30;
  EXPECT_FINDING(JudgeCode(gpu, true), kFailed, "sm_30", "sm_35 or later");
  gpu.capability = 86;
  EXPECT_FINDING(JudgeCode(gpu, true), kFailed, "sm_86", "tools/start.sh, ");
  EXPECT_FINDING(JudgeCode(gpu, false), kWarning, "sm_86", "tools/start.sh, ");
}

TEST(DiagnosisTest, NeedsCublasAndOnlyAnNcclThatWasNamed) {
  const absl::Status missing = absl::UnavailableError("no such file");
  EXPECT_FINDING(JudgeCublas(missing), kFailed, "no such file", "LD_LIBRARY_PATH");
  EXPECT_FINDING(JudgeNccl(missing, false), kWarning, "no such file", "2.14 to 2.22");
  EXPECT_FINDING(JudgeNccl(missing, true), kFailed, "no such file", "2.14 to 2.22");
}

TEST(DiagnosisTest, JudgesEccClocksAndMemory) {
  EXPECT_FINDING(JudgeEcc(K80(0), {}), kNotChecked, "NVML", "");
  EXPECT_FINDING(JudgeClocks(K80(0), {}), kNotChecked, "NVML", "");
  SensorReading reading = OpenSensors(TANDEM_FAKE_NVML)->Read(K80(0).pci_address);
  EXPECT_FINDING(JudgeEcc(K80(0), reading), kFailed, "3 uncorrected", "reboot");
  reading.uncorrected_errors = 0;
  EXPECT_FINDING(JudgeEcc(K80(0), reading), kWarning, "on, and a change is pending", "reboot");
  reading.ecc_after_reboot = true;
  EXPECT_FINDING(JudgeEcc(K80(0), reading), kOk, "-e 0", "");

  EXPECT_FINDING(JudgeClocks(K80(0), reading), kWarning, "held back by power cap", "power cable");
  reading.throttle_reasons->clear();
  EXPECT_FINDING(JudgeClocks(K80(0), reading), kOk, "875 MHz now; not throttled", "");
  reading.default_application_clocks = {2505, 600};
  EXPECT_FINDING(JudgeClocks(K80(0), reading), kWarning, "set to 2505,562", "-rac");
  reading.temperature_c = 85;
  EXPECT_FINDING(JudgeClocks(K80(0), reading), kWarning, "85 °C", "air");

  EXPECT_FINDING(JudgeMemory(K80(0), size_t{11400} << 20), kOk, "11400 of 11441 MiB", "");
  EXPECT_FINDING(JudgeMemory(K80(0), size_t{5000} << 20), kWarning, "5000 of", "close");
  EXPECT_FINDING(JudgeMemory(K80(0), absl::InternalError("busy")), kFailed, "busy", "compute mode");
}

TEST(DiagnosisTest, JudgesTheLink) {
  probe::Topology topology;
  probe::GpuFacts& gpu = topology.gpus.emplace_back();
  gpu.pci_now = {2.5, 16};
  gpu.pci_max = {8, 16};
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kOk, "both ways", "");
  gpu.pci_now->lanes = 4;
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kWarning, "4 of its 16", "slot");
  gpu.pci_now->lanes = 16;
  topology.pci_switch = "0000:02:00.0";
  topology.switch_now = topology.switch_max = {8, 16};
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kOk, "behind the switch at 0000:02:00.0", "");
  topology.switch_now->lanes = 1;
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kWarning, "the switch has 1 of its 16", "riser");
  topology.switch_now->lanes = 16;
  gpu.behind_iommu = true;
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kWarning, "an IOMMU translates", "iommu=pt");
  topology.pci_switch.clear();
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kWarning, "an IOMMU translates", "iommu=pt");
  topology.nvlink = true;
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kOk, "both ways", "");
  topology.peer_access = absl::UnavailableError("not offered");
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kWarning, "not offered", "IOMMU");
  topology.peer_access = absl::DataLossError("lost");
  EXPECT_FINDING(JudgeLink(K80(0), K80(1), topology), kFailed, "lost", "IOMMU");
}

TEST(FactsTest, FindsNvidiaGpusOnTheBus) {
  namespace fs = std::filesystem;
  std::string folder = testing::TempDir() + "doctor-XXXXXX";
  const fs::path sys = mkdtemp(folder.data());
  const auto add = [&](const char* address, const char* vendor, const char* kind) {
    fs::path device = sys / "bus/pci/devices" / address;
    fs::create_directories(device);
    std::ofstream(device / "vendor") << vendor << "\n";
    std::ofstream(device / "class") << kind << "\n";
    std::ofstream(device / "device") << "0x102d\n";
    return device;
  };
  add("0000:00:02.0", "0x8086", "0x030000");
  add("0000:01:00.1", "0x10de", "0x040300");  // Sound.
  add("0000:05:00.0", "0x10de", "0x030200");
  fs::create_symlink("../../drivers/nouveau", add("0000:04:00.0", "0x10de", "0x030200") / "driver");
  fs::create_directories(sys / "module/nvidia");
  std::ofstream(sys / "module/nvidia/version") << "470.256.02\n";
  const System system = ReadSystem(sys);
  fs::remove_all(sys);
  EXPECT_EQ(system.driver_release, "470.256.02");
  ASSERT_EQ(system.gpus.size(), 2);
  EXPECT_EQ(system.gpus[0].device_id, PciGpu::kK80);
  EXPECT_EQ(system.gpus[0].driver, "nouveau");
  EXPECT_EQ(system.gpus[1].driver, "");
  EXPECT_TRUE(ReadSystem(sys).gpus.empty());
}

TEST(ExerciseTest, AMissingValueOrANanIsAnInfiniteError) {
  EXPECT_DOUBLE_EQ(LargestError({1, -2}, {1, -1}), 0.5);
  EXPECT_EQ(LargestError({1}, {1, 1}), INFINITY);
  EXPECT_EQ(LargestError({NAN, 1}, {1, 1}), INFINITY);
}

TEST(ExerciseTest, TheReferenceLeavesOtherDiesTheirKernels) {
  const InstructionSet best = BestInstructionSet();
  {
    const PortableOnly portable;
    EXPECT_EQ(BestInstructionSet(), InstructionSet::kPortable);
  }
  EXPECT_EQ(BestInstructionSet(), best);
}

// A CPU die's memory is the host's, so a hook can spoil what an op is about to read.
Finding CheckSpoiled(const std::string& check, const std::function<void(const Op&, const Step&)>& spoil) {
  Hooks hooks;
  hooks.before_op = [&](int, const Op& op, const Step& step) { spoil(op, step); };
  for (const KernelCase& test : KernelCases()) {
    if (test.check == check) return CheckKernels(test, ConfigOf("dies=cpu:1 threads=1"), hooks);
  }
  return {};
}

void Scale(const float* values, int count, float factor) {
  for (int i = 0; i < count; ++i) const_cast<float*>(values)[i] *= factor;
}

TEST(KernelCheckTest, NamesTheTypeTheOpAndThePassThatAreOnePercentOff) {
  const auto spoil = [](const Op& op, const Step& step) {
    const auto* down = std::get_if<ExpertsDownOp>(&op);
    if (down != nullptr && down->down.type == DType::kQ4_0 && step.rows == 4)
      Scale(down->up, step.rows * down->used * down->down.cols, 1.01F);
  };
  const Finding finding = CheckSpoiled("weights Q4_0", spoil);
  EXPECT_FINDING(finding, kFailed, "--math exact: wrong results", "report");
  EXPECT_THAT(finding.detail, testing::EndsWith("from the experts' down in decode of 4 rows"));
  EXPECT_FINDING(CheckSpoiled("weights Q8_0", spoil), kOk, "largest error", "");
}

TEST(KernelCheckTest, AWrongKernelFailsOnlyItsOwnCheck) {
  const auto spoil = [](const Op& op, const Step& step) {
    if (const auto* attention = std::get_if<AttentionOp>(&op))
      Scale(attention->v, step.rows * attention->kv_heads * attention->head_dim, -1);
  };
  EXPECT_FINDING(CheckSpoiled("attention q8_0, heads of 256", spoil), kFailed, "attention in prefill of 70",
                 "");
  EXPECT_FINDING(CheckSpoiled("delta rule", spoil), kOk, "", "");
}

TEST(KernelCheckTest, CatchesTheDeltaRuleTheRoutingAndTheCandidates) {
  const auto spoil = [](const Op& op, const Step& step) {
    if (step.rows != 2) return;
    if (const auto* delta = std::get_if<DeltaOp>(&op)) Scale(delta->beta, delta->value_heads, NAN);
    if (const auto* up = std::get_if<ExpertsUpOp>(&op)) Scale(up->router_logits, up->gate.count, 2);
    if (const auto* best = std::get_if<CandidatesOp>(&op)) Scale(best->logits, best->width / 2, 0);
  };
  EXPECT_FINDING(CheckSpoiled("delta rule", spoil), kFailed, "the delta rule in decode of 2 rows", "");
  EXPECT_FINDING(CheckSpoiled("routing", spoil), kFailed, "the choice of experts in decode of 2 rows", "");
  EXPECT_FINDING(CheckSpoiled("candidates", spoil), kFailed, "candidates in decode of 2 rows", "");
}

TEST(KernelCheckTest, JudgesTheHeadOfTheLongProducts) {
  const auto spoil = [](const Op& op, const Step& step) {
    const auto* project = std::get_if<ProjectOp>(&op);
    if (project != nullptr && project->targets[0].matrix.rows > 20000 && step.rows == 2)
      Scale(project->input.x, project->targets[0].matrix.cols / 2, 1.05F);
  };
  EXPECT_FINDING(CheckSpoiled("long products", spoil), kFailed, "the matrix product in decode of 2 rows", "");
}

TEST(KernelCheckTest, JudgesAPromptLongEnoughForCublas) {
  const auto spoil = [](const Op& op, const Step& step) {
    const auto* project = std::get_if<ProjectOp>(&op);
    if (project == nullptr) return;
    const Matrix& matrix = project->targets[0].matrix;
    if (cuda::UsesBlas(cuda::MethodFor({}, matrix, step.rows)))
      Scale(project->input.x, matrix.cols / 2, 1.05F);
  };
  EXPECT_FINDING(CheckSpoiled("long prompts", spoil), kFailed, "the matrix product in prefill of 256 rows",
                 "");
}

// Passes its trial, which has at most three rows, and then spoils sums or messages of four.
class Spoiler final : public Transport {
 public:
  Spoiler(std::unique_ptr<Transport> end, bool sums) : end_(std::move(end)), sums_(sums) {}
  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    if (sums_ && step.rows == 4) op.x[5] += 1;
    return end_->AllReduce(op, step);
  }
  absl::Status Send(const SendOp& op, const Step& step) override {
    if (!sums_ && step.rows == 4) op.message.segments[0].data[5] += 1;
    return end_->Send(op, step);
  }
  absl::Status Receive(const ReceiveOp& op, const Step& step) override { return end_->Receive(op, step); }
  absl::Status Health() override { return end_->Health(); }
  void Abort() override { end_->Abort(); }

 private:
  std::unique_ptr<Transport> end_;
  bool sums_;
};

TEST(TransportCheckTest, NamesTheTransportAndTheSchemeThatSpoilOneValue) {
  for (const bool sums : {true, false}) {
    Hooks hooks;
    hooks.wrap_transport = [&](Comm comm, int, std::unique_ptr<Transport> end) -> std::unique_ptr<Transport> {
      if (comm != Comm::kHost) return end;
      return std::make_unique<Spoiler>(std::move(end), sums);
    };
    const TransportChecker checker(ConfigOf("dies=cpu:2"), hooks);
    for (const TransportCase& test : TransportCases(DieKind::kCpu)) {
      if (test.comm != Comm::kHost) {
        EXPECT_FINDING(checker.Check(test), kOk, "largest error", "");
        continue;
      }
      const Finding finding = checker.Check(test);
      EXPECT_FINDING(finding, kFailed, sums ? "under tp: wrong" : "under layer: wrong", "--comm");
      EXPECT_THAT(finding.detail, HasSubstr("decode of 4 rows"));
    }
  }
}

TEST(ExamineTest, GpusThatWereAskedForAreNotReplacedByTheCpu) {
  for (const char* flags : {"dies=cuda:0,1", "kernels=kepler"}) {
    const auto examination = Examine(UnusableK80(), *OpenSensors(), ConfigOf(flags),
                                     [](const Finding&) { return absl::OkStatus(); });
    ASSERT_OK(examination.status());
    EXPECT_FINDING(examination->findings.back(), kFailed, "needs GPUs", "leave the flag out");
    EXPECT_THAT(ToString(examination->selection), Not(HasSubstr("cpu")));
  }
}

}  // namespace
}  // namespace tandem::doctor

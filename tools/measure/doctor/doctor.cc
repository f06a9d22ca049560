#include "tools/measure/doctor/doctor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/cuda/transports.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "runtime/plan/gpu_choice.h"
#include "tools/measure/doctor/diagnosis.h"
#include "tools/measure/doctor/kernel_checks.h"
#include "tools/measure/doctor/transport_checks.h"

namespace tandem::doctor {
namespace {

constexpr char kHostOnly[] = "--comm host leaves it out";

using Backends = std::vector<std::unique_ptr<Backend>>;

absl::StatusOr<Backends> Open(const DieSelection& dies) {
  return CreateCudaBackends({dies.devices, dies.kind == DieKind::kPartition, dies.partition_sms});
}

absl::StatusOr<probe::Topology> TestLink(int first, int second, bool kernels_run) {
  ASSIGN_OR_RETURN(const Backends backends, Open({DieKind::kCuda, {first, second}}));
  const std::vector<Backend*> dies = {backends[0].get(), backends[1].get()};
  ASSIGN_OR_RETURN(const auto access, TryPeerAccess(dies, {{0, 1}, {1, 0}}, kernels_run));
  return probe::DescribeTopology(dies, access->status(), /*try_directions=*/false);
}

class Examiner {
 public:
  Examiner(const Facts& facts, Sensors& sensors, RunConfig config,
           const std::function<absl::Status(const Finding&)>& show, const Hooks& hooks)
      : facts_(facts), sensors_(sensors), config_(std::move(config)), show_(show), hooks_(hooks) {}

  absl::StatusOr<Examination> Run() && {
    if (config_.dies.kind == DieKind::kCpu) {
      Skip("GPUs", "--dies names CPU dies");
    } else {
      Add(JudgeDriver(facts_));
      Add(JudgeToolkit(facts_));
      const bool by_hand = config_.dies.kind.has_value();
      if (!ExamineGpus()) {
        Skip("GPUs",
             "none can be used, so their ECC, clocks, memory, link, kernels and transports are untested");
        if (by_hand || config_.kernels != KernelSet::kAuto) {
          Add({"dies", Verdict::kFailed,
               (by_hand ? "--dies " + ToString(config_.dies)
                        : "--kernels " + std::string(ToString(config_.kernels))) +
                   " needs GPUs that cannot be used",
               "mend what failed above, name GPUs that nvidia-smi -L lists, or leave the flag out"});
          return std::move(*this).Result();
        }
        config_.dies = {DieKind::kCpu, {}, 0, 2};
        config_.nccl_lib.clear();
      }
    }
    ExamineKernels();
    ExamineTransports();
    return std::move(*this).Result();
  }

 private:
  absl::StatusOr<Examination> Result() && {
    RETURN_IF_ERROR(shown_);
    return std::move(examination_);
  }

  bool OnCpu() const { return config_.dies.kind == DieKind::kCpu; }
  bool HostOnly() const { return config_.comm == Comm::kHost; }

  Verdict Add(const Finding& finding) {
    if (shown_.ok()) shown_ = show_(finding);
    examination_.findings.push_back(finding);
    return finding.verdict;
  }

  void Skip(const std::string& check, const std::string& reason) {
    Add({check, Verdict::kNotChecked, reason});
  }

  // Longer than the deadlines of all that a check calls, so that those speak first.
  Watchdog Guard(std::string_view check) const {
    return {absl::Minutes(5) + 4 * absl::Seconds(config_.timeout_s), check, Watchdog::kDriverHung};
  }

  // Those that were named; otherwise all that the build has code for and that are like the ones a run takes.
  std::vector<GpuInfo> ChosenGpus() const {
    if (!facts_.gpus.ok()) return {};
    const std::vector<GpuInfo>& all = *facts_.gpus;
    std::vector<int> devices = config_.dies.devices;
    if (!config_.dies.kind) {
      const absl::StatusOr<GpuChoice> choice =
          ChooseGpus(all, *DescribeModel(TinyModel("llama").Build()), RunConfig());
      if (!choice.ok()) return {};
      std::vector<GpuInfo> alike;
      std::copy_if(all.begin(), all.end(), std::back_inserter(alike),
                   [&](const GpuInfo& gpu) { return gpu.name == all[choice->devices[0]].name; });
      devices = OrderByTopology(alike);
      devices.resize(std::min<size_t>(devices.size(), RunConfig::kMaxDies));
    }
    std::vector<GpuInfo> chosen;
    for (const int device : devices) {
      if (device >= static_cast<int>(all.size())) return {};
      chosen.push_back(all[device]);
    }
    return chosen;
  }

  // All that comes before the kernels. Settles config_.dies, unless no GPU can be used.
  bool ExamineGpus() {
    const std::vector<GpuInfo> chosen = ChosenGpus();
    bool ready = !chosen.empty();
    for (const GpuInfo& gpu : facts_.gpus.value_or(std::vector<GpuInfo>())) {
      const bool taken = std::any_of(chosen.begin(), chosen.end(),
                                     [&](const GpuInfo& other) { return other.ordinal == gpu.ordinal; });
      Add(JudgeCode(gpu, taken || (chosen.empty() && !config_.dies.kind)));
      if (taken && !gpu.has_code) ready = false;
      if (!taken && gpu.has_code) Skip(NameOf(gpu), "it is not among the dies; name it with --dies");
    }
    if (ready) ready = Add(JudgeCublas(FindCublas())) == Verdict::kOk;
    if (ready || !config_.nccl_lib.empty())
      has_nccl_ =
          Add(JudgeNccl(FindNccl(config_.nccl_lib, chosen), !config_.nccl_lib.empty())) == Verdict::kOk;
    if (!ready) return false;

    std::vector<GpuInfo> gpus;
    for (const GpuInfo& gpu : chosen) {
      if (ExamineCard(gpu)) gpus.push_back(gpu);
    }
    if (gpus.empty()) return false;
    if (config_.dies.kind != DieKind::kPartition) {
      config_.dies = {DieKind::kCuda, {}};
      for (const GpuInfo& gpu : gpus) config_.dies.devices.push_back(gpu.ordinal);
    } else if (const absl::Status status = Open(config_.dies).status(); !status.ok()) {
      Add({"partitions", Verdict::kFailed, std::string{status.message()}, "leave --dies out"});
      return false;
    }
    if (gpus.size() == 1) Skip("link", "it takes two GPUs");
    if (gpus.size() > 1 && HostOnly()) Skip("link", kHostOnly);
    for (size_t i = 1; i < gpus.size() && !HostOnly(); ++i) {
      const Watchdog watchdog = Guard("link");
      const auto topology = TestLink(gpus[i - 1].ordinal, gpus[i].ordinal, hooks_.kernels_run);
      Add(JudgeLink(gpus[i - 1], gpus[i], topology));
      has_peer_access_ = has_peer_access_ && topology.ok() && topology->peer_access.ok();
    }
    return true;
  }

  // Whether it can be opened.
  bool ExamineCard(const GpuInfo& gpu) {
    const std::string name = NameOf(gpu);
    const Watchdog watchdog = Guard(name);
    const SensorReading reading = sensors_.Read(gpu.pci_address);
    Add(JudgeEcc(gpu, reading));
    Add(JudgeClocks(gpu, reading));
    const absl::StatusOr<Backends> opened = Open({DieKind::kCuda, {gpu.ordinal}});
    if (!opened.ok()) {
      Add(JudgeMemory(gpu, opened.status()));
      return false;
    }
    examination_.dies.push_back(opened->front()->info());
    Add(JudgeMemory(gpu, examination_.dies.back().free_bytes));
    return true;
  }

  // A fault in a kernel spoils the process, and every later check would only repeat its error.
  void Try(const std::string& check, absl::FunctionRef<Finding()> run) {
    if (!shown_.ok()) return;
    if (!spoiled_by_.empty())
      return Skip(check, absl::StrCat("the GPU is unusable since the failure of '", spoiled_by_, "'"));
    const Watchdog watchdog = Guard(check);
    if (Add(run()) == Verdict::kFailed && !OnCpu() && !Open(config_.dies).ok()) spoiled_by_ = check;
  }

  void ExamineKernels() {
    examination_.selection = config_.dies;
    RunConfig config = config_;
    config.nccl_lib.clear();
    for (const KernelCase& test : KernelCases())
      Try(test.check, [&] { return CheckKernels(test, config, hooks_); });
  }

  void ExamineTransports() {
    RunConfig config = config_;
    if (DieCount(config.dies) == 1) {
      if (OnCpu()) return Skip("transports", "they take two dies");
      config.dies.kind = DieKind::kPartition;
      const Watchdog watchdog = Guard("partitions");
      if (const absl::Status status = Open(config.dies).status(); !status.ok())
        return Skip("transports",
                    absl::StrCat("they take two GPUs, or partitions of one: ", status.message()));
    }
    const TransportChecker checker(config, hooks_);
    for (const TransportCase& test : TransportCases(*config.dies.kind)) {
      if (HostOnly() && test.comm != Comm::kHost) {
        Skip(test.check, kHostOnly);
      } else if (test.uses_nccl() && !has_nccl_) {
        Skip(test.check, "there is no NCCL for these dies");
      } else if (test.needs_peer_access() && !has_peer_access_) {
        Skip(test.check, "it needs peer access");
      } else {
        Try(test.check, [&] { return checker.Check(test); });
      }
    }
  }

  const Facts& facts_;
  Sensors& sensors_;
  RunConfig config_;
  const std::function<absl::Status(const Finding&)>& show_;
  const Hooks& hooks_;
  Examination examination_;
  absl::Status shown_;
  bool has_nccl_ = false;
  bool has_peer_access_ = true;
  std::string spoiled_by_;
};

}  // namespace

absl::StatusOr<Examination> Examine(const Facts& facts, Sensors& sensors, const RunConfig& config,
                                    const std::function<absl::Status(const Finding&)>& show,
                                    const Hooks& hooks) {
  return Examiner(facts, sensors, config, show, hooks).Run();
}

}  // namespace tandem::doctor

#include "tools/measure/probe/saved_probe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/cuda/scratch.h"
#include "models/text/text_file.h"
#include "tools/measure/probe/results.h"
#include "tools/measure/report/field.h"
#include "tools/measure/report/reader.h"

namespace tandem::probe {
namespace {

// The cost model divides by these.
double Positive(const Field& field) {
  constexpr double kLeast = 1e-6;
  constexpr double kMost = 1e9;
  const double value = field.Number();
  if (value >= kLeast && value <= kMost) return value;
  field.Refuse("is not a number from 1e-6 to 1e9");
  return 1;
}

std::optional<double> OptionalPositive(const Field& field) {
  return field.present() ? std::optional(Positive(field)) : std::nullopt;
}

RunConfig ParseOption(const char* name, const Field& field) {
  RunConfig config;
  if (!SetOption(config, name, field.Text()).ok()) field.Refuse(absl::StrCat("is no value of --", name));
  return config;
}

DieInfo ParseDie(const Field& field, DieKind kind) {
  constexpr double kMost = 1 << 14;
  DieInfo die;
  die.kind = kind;
  die.name = field["name"].Text();
  die.free_bytes = static_cast<size_t>(field["free_bytes"].Number());
  die.can_page = field["can_page"].Bool();
  const Field assumed = field["assumed"];
  die.overhead_bytes = static_cast<size_t>(assumed["overhead_bytes"].OptionalNumber().value_or(0));
  die.prefill_rows = static_cast<int>(std::clamp(assumed["prefill_rows"].Number(), 1.0, kMost));
  die.read_gb_per_s = Positive(assumed["read_gb_per_s"]);
  die.launch_us = Positive(assumed["launch_us"]);
  die.prefill_tflops = Positive(assumed["prefill_tflops"]);
  if (assumed["multiprocessors"].present()) {
    die.multiprocessors = static_cast<int>(std::clamp(assumed["multiprocessors"].Number(), 1.0, kMost));
    die.gigahertz = Positive(assumed["gigahertz"]);
    die.tensor_cores = assumed["tensor_cores"].Bool();
    die.half_blas = assumed["half_blas"].present() ? assumed["half_blas"].Bool() : die.tensor_cores;
  }
  return die;
}

// Without what tells like dies apart: "Tesla K80", "NVIDIA H100, 8 SMs)", "(AVX2, 4 threads)".
std::string HardwareOf(const DieInfo& die) {
  const std::string& name = die.name;
  const size_t bracket = std::min(name.rfind(" ("), name.size());
  if (die.kind == DieKind::kCpu) return name.substr(bracket);
  const size_t comma = std::min(name.find(',', bracket), name.size());
  return name.substr(0, bracket) + name.substr(comma);
}

// The entries with the least and the most bytes.
std::pair<Field, Field> Extremes(const std::vector<Field>& entries) {
  const auto [least, most] = std::minmax_element(
      entries.begin(), entries.end(),
      [](const Field& a, const Field& b) { return a["bytes"].Number() < b["bytes"].Number(); });
  return {*least, *most};
}

}  // namespace

absl::StatusOr<SavedProbe> SavedProbe::Read(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFileBytes(path));
  RETURN_IF_ERROR(ReadReport(bytes, path).status());  // Names the faults of any report.
  ASSIGN_OR_RETURN(const std::string text, NormalizeText(bytes));
  return Parse(text, path);
}

absl::StatusOr<SavedProbe> SavedProbe::Parse(std::string_view text, const std::string& source) {
  const auto refuse = [&](absl::string_view fault) {
    return absl::InvalidArgumentError(
        absl::StrCat(source, " ", fault, "; make one with tandem probe --json FILE"));
  };
  ASSIGN_OR_RETURN(const JsonView root, JsonView::Parse(text, source));
  if (root["format"].Text() != "tandem.probe") return refuse("is not a probe's report");
  absl::Status fault;
  const Field report(root, &fault);

  SavedProbe probe;
  const RunConfig config = ParseOption("dies", report["config"]["dies"]);
  probe.selection_ = config.dies;
  const DieKind kind = config.dies.kind.value_or(DieKind::kCpu);
  for (const Field& die : report["dies"].Items()) probe.dies_.push_back(ParseDie(die, kind));
  if (!config.dies.kind || DieCount(config.dies) != 2 || !Validate(config).ok() || probe.dies_.size() != 2)
    report["dies"].Refuse("are not two");
  if (report["topology"]["no_peer_access"].present())
    probe.peer_access_ = absl::UnavailableError("the saved probe had none");

  for (const Field& barrier : report["barriers"].Items()) {
    if (!barrier["comm"].present()) continue;
    probe.barriers_.push_back({ParseOption("comm", barrier["comm"]).comm, barrier["graph"].Bool(),
                               Positive(barrier["pipelined_us"])});
  }
  if (const std::vector<Field> sizes = report["sweep"].Items(); !sizes.empty()) {
    probe.copy_gb_per_s_ = Positive(Extremes(sizes).second["gb_per_s"]);
  }
  if (const std::vector<Field> shapes = report["streaming"].Items(); !shapes.empty()) {
    const auto [small, large] = Extremes(shapes);
    const double rate = Positive(large["local_gb_per_s"]);
    probe.read_gb_per_s_ = rate;
    probe.remote_gb_per_s_ = OptionalPositive(large["contended"]["remote_gb_per_s"]);
    // A CPU die's matvec takes milliseconds, whose noise would be a thousand times the answer.
    if (kind != DieKind::kCpu)
      probe.matvec_us_ = small["bytes"].Number() / 1e3 * (1 / Positive(small["local_gb_per_s"]) - 1 / rate);
  }
  for (const Field& split : report["fragments"].Items()) {
    if (split["count"].Number() != 1) continue;
    probe.graph_launch_us_ = Positive(split["ms"]) * 1e3 / kFragmentKernels;
    probe.raw_launch_us_ = Positive(report["graphs"]["raw_ms"]) * 1e3 / kFragmentKernels;
  }
  if (!fault.ok()) return refuse(absl::StrCat("is damaged: ", fault.message()));
  return probe;
}

bool SavedProbe::Describes(const DieInfo& die) const {
  return std::any_of(dies_.begin(), dies_.end(), [&](const DieInfo& probed) {
    return probed.kind == die.kind && HardwareOf(probed) == HardwareOf(die);
  });
}

Machine SavedProbe::Gpus() const {
  Machine machine;
  machine.dies = dies_;
  machine.footprint = &cuda::CudaFootprint();
  return machine;
}

std::vector<std::string> SavedProbe::ApplyTo(Machine& machine, Graphs graphs, bool link_too) const {
  const bool in_graph = graphs != Graphs::kOff;
  std::optional<double> launch_us = in_graph ? graph_launch_us_ : raw_launch_us_;
  if (launch_us) launch_us = std::max(*launch_us, matvec_us_.value_or(0));
  for (DieInfo& die : machine.dies) {
    die.read_gb_per_s = read_gb_per_s_.value_or(die.read_gb_per_s);
    die.launch_us = launch_us.value_or(die.launch_us);
  }
  if (link_too) machine.peer_access = peer_access_;
  machine.measured = {{}, copy_gb_per_s_, remote_gb_per_s_};
  for (const Barrier& barrier : barriers_) {
    // NCCL's calls lie between fragments. A transport that has no figure in a graph keeps its other one.
    const bool nccl = barrier.comm == Comm::kNccl || barrier.comm == Comm::kNcclSendRecv;
    if (!barrier.in_graph) {
      machine.measured.barrier_us.emplace(barrier.comm, barrier.us);
    } else if (in_graph && !(nccl && graphs == Graphs::kFragments)) {
      machine.measured.barrier_us[barrier.comm] = barrier.us;
    }
  }

  std::vector<std::string> names;
  if (read_gb_per_s_) names.emplace_back("the matvec's rate");
  if (launch_us) names.emplace_back("the time per kernel");
  if (!barriers_.empty()) names.emplace_back("barriers");
  if (copy_gb_per_s_) names.emplace_back("the rate of copies");
  if (remote_gb_per_s_) names.emplace_back("the rate of remote reads");
  return names;
}

}  // namespace tandem::probe

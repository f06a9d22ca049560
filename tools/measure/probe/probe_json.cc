#include "tools/measure/probe/probe_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"
#include "runtime/plan/cost.h"
#include "tools/measure/probe/saved_probe.h"
#include "tools/measure/report/provenance.h"

namespace tandem::probe {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
void SetIf(Json& object, const char* key, const std::optional<T>& value) {
  if (value) object[key] = *value;
}

void AddDies(const Results& results, const Machine& machine, Json& report) {
  for (size_t index = 0; index < machine.dies.size(); ++index) {
    const DieInfo& info = machine.dies[index];
    Json& die = report["dies"][index];
    die["free_bytes"] = info.free_bytes;
    die["can_page"] = info.can_page;
    die["assumed"] = {{"prefill_rows", info.prefill_rows},
                      {"read_gb_per_s", info.read_gb_per_s},
                      {"launch_us", info.launch_us},
                      {"prefill_tflops", info.prefill_tflops}};
    if (info.overhead_bytes > 0) die["assumed"]["overhead_bytes"] = info.overhead_bytes;
    if (info.multiprocessors > 0) {
      die["assumed"].update({{"multiprocessors", info.multiprocessors},
                             {"gigahertz", info.gigahertz},
                             {"tensor_cores", info.tensor_cores},
                             {"half_blas", info.half_blas}});
    }
    if (!results.reads.empty()) {
      die["read_gb_per_s"] = results.reads[index].local_gb_per_s;
      SetIf(die, "remote_read_gb_per_s", results.reads[index].remote_gb_per_s);
    }
    if (results.topology.gpus.empty()) continue;
    const GpuFacts& gpu = results.topology.gpus[index];
    die["pci_address"] = gpu.info.pci_address;
    if (gpu.pci_now) die["pci_link"] = gpu.pci_now->ToString();
    if (gpu.pci_max) die["pci_link_max"] = gpu.pci_max->ToString();
    die["managed_memory"] = gpu.managed_memory;
    die["memory_pools"] = gpu.memory_pools;
  }
}

void AddTopology(const Results& results, Json& report) {
  const Topology& topology = results.topology;
  report["cross_device"] = topology.cross_device;
  Json& facts = report["topology"] = Json::object();
  if (topology.cross_device) facts["same_board"] = topology.gpus[0].info.board == topology.gpus[1].info.board;
  if (!topology.pci_switch.empty()) facts["pci_switch"] = topology.pci_switch;
  if (topology.limit) {
    facts["limit_gb_per_s"] = topology.limit->gb_per_s;
    facts["limit_source"] = topology.limit->source;
  }
  if (!topology.peer_access.ok()) {
    facts["no_peer_access"] = std::string{topology.peer_access.message()};
    report["warnings"].push_back(absl::StrCat("Peer access is off, so copies went through host memory: ",
                                              topology.peer_access.message()));
  }
  if (!results.nccl.empty()) facts["nccl"] = results.nccl;
  for (const Direction& direction : topology.directions) {
    Json link = {
        {"from", direction.route.from}, {"to", direction.route.to}, {"verified", direction.test.ok()}};
    SetIf(link, "peer_access", direction.peer_access);
    SetIf(link, "native_atomics", direction.native_atomics);
    report["links"].push_back(std::move(link));
  }
}

void AddBarriers(const Results& results, Json& report) {
  for (const BarrierResult& result : results.barriers) {
    Json barrier = {{"name", result.name},
                    {"label", result.label},
                    {"pipelined_us", result.pipelined_us},
                    {"single_us", result.single_us},
                    {"pipelined_ms_per_token", result.pipelined_us * kBarriersPerToken / 1e3},
                    {"single_ms_per_token", result.single_us * kBarriersPerToken / 1e3}};
    if (result.comm) barrier.update({{"comm", ToString(*result.comm)}, {"graph", result.in_graph}});
    report["barriers"].push_back(std::move(barrier));
  }
}

void AddSweep(const Results& results, Json& report) {
  const auto describe = [](const SweepResult::Way& way) -> Json {
    return {{"gb_per_s", way.gb_per_s}, {"us", way.us}, {"issue_us", way.issue_us}};
  };
  for (const SweepResult& result : results.sweep) {
    Json size = {{"bytes", result.bytes}};
    size.update(describe(result.forward));
    size.update({{"verified", true}, {"reverse", describe(result.reverse)}, {"both", describe(result.both)}});
    report["sweep"].push_back(std::move(size));
  }
}

Json DescribeHelper(const StreamingResult::Helper& helper) {
  Json json = {{"copy_gb_per_s", helper.copy_gb_per_s}, {"copied_gb_per_s", helper.copied_gb_per_s}};
  SetIf(json, "remote_gb_per_s", helper.remote_gb_per_s);
  SetIf(json, "reuses_to_repay_copy", ReusesToRepayCopy(helper));
  return json;
}

void AddStreaming(const Results& results, Json& report) {
  for (const StreamingResult& result : results.streaming) {
    Json shape = {{"rows", result.rows},
                  {"cols", result.cols},
                  {"bytes", result.bytes},
                  {"buffers", result.buffers},
                  {"local_gb_per_s", result.local_gb_per_s}};
    SetIf(shape, "remote_gb_per_s", result.idle.remote_gb_per_s);
    if (result.contended_local_gb_per_s && result.contended.remote_gb_per_s)
      shape["both_gb_per_s"] = *result.contended_local_gb_per_s + *result.contended.remote_gb_per_s;
    shape["identical"] = true;
    shape["idle"] = DescribeHelper(result.idle);
    shape["contended"] = DescribeHelper(result.contended);
    SetIf(shape["contended"], "local_gb_per_s", result.contended_local_gb_per_s);
    report["streaming"].push_back(std::move(shape));
  }
}

void AddFragments(const FragmentResults& results, Json& report) {
  for (const FragmentResults::Split& split : results.splits) {
    report["fragments"].push_back({{"count", split.count}, {"ms", split.ms}});
  }
  Json& graphs = report["graphs"] = {{"kernels", kFragmentKernels},
                                     {"raw_ms", results.raw_ms},
                                     {"peer_copy_captured", results.peer_copy_captured}};
  SetIf(graphs, "plain_copy_captured", results.plain_copy_captured);
}

// From the report itself, so that `plan --probe` cannot come to another answer.
absl::Status AddPredictions(const RunConfig& probed, Machine machine, const ModelSpec& spec, Json& report,
                            std::vector<Gap>& gaps) {
  ASSIGN_OR_RETURN(const SavedProbe saved, SavedProbe::Parse(ReportText(report), "the report"));
  const std::vector<std::string> measured = saved.ApplyTo(machine, Graphs::kAuto, /*link_too=*/false);
  std::vector<std::pair<double, Comm>> comms;
  comms.reserve(machine.measured.barrier_us.size());
  for (const auto& [comm, us] : machine.measured.barrier_us) comms.emplace_back(us, comm);
  std::sort(comms.begin(), comms.end());
  if (comms.empty() || !saved.has_matvec())
    return absl::FailedPreconditionError("they need the figures of streaming and of a transport");

  std::vector<std::pair<Scheme, Comm>> arms = {
      {Scheme::kSingle, Comm::kAuto}, {Scheme::kLayer, comms[0].second}, {Scheme::kStream, comms[0].second}};
  for (const auto& [us, comm] : comms) arms.emplace_back(Scheme::kTp, comm);
  report["predicted_from"] = measured;
  for (const auto& [scheme, comm] : arms) {
    RunConfig config;
    config.dies = probed.dies;
    config.scheme = scheme;
    config.comm = comm;
    config.context = kPredictedPromptTokens;
    const absl::StatusOr<Plan> plan = MakePlan(spec, config, machine);
    if (!plan.ok()) {
      gaps.push_back(
          {"the prediction for " + std::string(ToString(scheme)), std::string{plan.status().message()}});
      continue;
    }
    Json prediction = {{"scheme", ToString(scheme)},
                       {"predicted_ms", plan->predicted_ms},
                       {"barriers_per_token", plan->barriers_per_token},
                       {"fits", plan->fit.ok()}};
    if (comm != Comm::kAuto) prediction["comm"] = ToString(comm);
    report["predictions"].push_back(std::move(prediction));
  }
  return absl::OkStatus();
}

}  // namespace

Json MakeReport(const Results& results, const Settings& settings, const RunConfig& config,
                const Machine& machine, const ModelSpec& spec) {
  Json report = StartReport("tandem.probe", ToString(config.dies), machine.dies);
  report["model"] = {{"source", "Qwen3.5-35B-A3B's shape at Q3_K, with random weights"}};
  report["config"] = {{"dies", ToString(config.dies)},
                      {"comm", ToString(config.comm)},
                      {"kernels", ToString(config.kernels)},
                      {"threads", config.threads},
                      {"timeout_s", config.timeout_s},
                      {"repeats", settings.repeats},
                      {"iterations", RoundUp(settings.iterations, kDepth)},
                      {"rate_repeats", settings.rate_repeats}};
  for (const Gap& error : results.errors) {
    report["errors"].push_back({{"what", error.what}, {"reason", error.reason}});
    report["warnings"].push_back(absl::StrCat("Failed: ", error.what, ": ", error.reason));
  }
  AddDies(results, machine, report);
  AddTopology(results, report);
  AddBarriers(results, report);
  AddSweep(results, report);
  AddStreaming(results, report);
  if (results.fragments) AddFragments(*results.fragments, report);
  for (const MemoryResult& kind : results.memory) {
    report["memory"].push_back(
        {{"name", kind.name}, {"label", kind.label}, {"bytes", kind.bytes}, {"gb_per_s", kind.gb_per_s}});
  }
  std::vector<Gap> gaps = results.gaps;
  if (const absl::Status status = AddPredictions(config, machine, spec, report, gaps); !status.ok()) {
    gaps.push_back({"predictions", std::string{status.message()}});
  }
  for (const Gap& gap : gaps) report["not_measured"].push_back({{"what", gap.what}, {"reason", gap.reason}});
  return report;
}

}  // namespace tandem::probe

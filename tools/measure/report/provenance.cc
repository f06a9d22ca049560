#include "tools/measure/report/provenance.h"

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

Json DescribeHardware(const std::string& summary) {
  Json hardware = {{"summary", summary}, {"processors", std::thread::hardware_concurrency()}};
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (!absl::StartsWith(line, "model name")) continue;
    hardware["cpu"] = std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    break;
  }
  return hardware;
}

Json DescribeWeights(const std::string& model, const Checkpoint& checkpoint) {
  int64_t parameters = 0;
  std::map<std::string, size_t> bytes_by_type;
  for (const Tensor& tensor : checkpoint.tensors) {
    parameters += tensor.count * tensor.rows * tensor.cols;
    bytes_by_type[std::string(InfoOf(tensor.type).name)] += tensor.bytes();
  }
  return {{"source", model},
          {"architecture", checkpoint.metadata.String("general.architecture").value_or("")},
          {"parameters", parameters},
          {"bytes_by_type", bytes_by_type}};
}

// Two levels are spread over lines, so that each token of a long reply takes one.
void AppendJson(const Json& value, size_t depth, std::string& text) {
  if (depth == 2 || !value.is_structured() || value.empty() || (value.is_array() && value[0].is_number())) {
    text += value.dump(-1, ' ', false, Json::error_handler_t::replace);  // A file's name need not be UTF-8.
    return;
  }
  text += value.is_array() ? '[' : '{';
  for (auto item = value.begin(); item != value.end(); ++item) {
    text.append(item == value.begin() ? "\n" : ",\n").append(2 * depth + 2, ' ');
    if (value.is_object()) text += Json(item.key()).dump() + ": ";
    AppendJson(*item, depth + 1, text);
  }
  text.append("\n").append(2 * depth, ' ') += value.is_array() ? ']' : '}';
}

}  // namespace

Json DescribeConfig(const RunConfig& config) {
  Json json = {{"dies", ToString(config.dies)},
               {"scheme", ToString(config.scheme)},
               {"comm", ToString(config.comm)},
               {"graphs", ToString(config.graphs)},
               {"math", ToString(config.math)},
               {"kernels", ToString(config.kernels)},
               {"kv", absl::AsciiStrToLower(std::string(InfoOf(config.kv.value()).name))},
               {"ctx", config.context},
               {"chunk", config.chunk},
               {"memory", ToString(config.memory)},
               {"timeout_s", config.timeout_s},
               {"sequences", config.sequences},
               {"draft", ToString(config.draft)}};
  if (config.draft_tokens > 0) json["draft_tokens"] = config.draft_tokens;
  if (config.host_experts > 0) json["host_experts"] = *config.host_experts;
  if (config.threads > 0) json["threads"] = config.threads;
  if (config.tp_size > 0) json["tp_size"] = config.tp_size;
  if (!config.layer_split.empty()) json["layer_split"] = config.layer_split;
  if (config.stream_share) json["stream_share"] = *config.stream_share;
  if (!config.nccl_lib.empty()) json["nccl_lib"] = config.nccl_lib;
  if (config.die_memory > 0) json["die_memory_bytes"] = config.die_memory;
  return json;
}

Json DescribeDie(const DieUsage& usage) {
  Json die = {{"name", usage.die.name},
              {"kind", ToString(usage.die.kind)},
              {"weights_bytes", usage.weight_bytes},
              {"cache_bytes", usage.cache_bytes},
              {"work_bytes", usage.work_bytes},
              {"total_bytes", usage.total_bytes}};
  if (usage.rank) die["rank"] = *usage.rank;
  if (!usage.pci_address.empty()) die["pci_address"] = usage.pci_address;
  if (usage.memory_gb_per_s) die["memory_gb_per_s"] = *usage.memory_gb_per_s;
  return die;
}

std::string DescribeDies(const EngineInfo& info) {
  const RunConfig& config = info.config;
  const char* one =
      config.dies.kind != DieKind::kPartition && DieCount(config.dies) > 1 ? " on the first of " : " on ";
  const std::string dies = info.ranks > 1 ? absl::StrCat(info.dies.size(), " dies of ", info.ranks, " ranks")
                                          : ToString(config.dies);
  std::string text =
      absl::StrCat(std::string(ToString(config.scheme)), info.dies.size() > 1 ? " over " : one, dies);
  if (config.dies.kind == DieKind::kPartition) {
    text += info.dies.size() > 1 ? ", partitions of one GPU with no link between them"
                                 : ", one of a GPU's partitions";
  }
  return config.host_experts > 0 ? text + ", with experts in host memory" : text;
}

Json StartReport(const std::string& format, const std::string& summary, const std::vector<DieInfo>& dies) {
  Json report = {{"format", format},
                 {"version", 1},
                 {"program_version", TANDEM_VERSION},
                 {"hardware", DescribeHardware(summary)},
                 {"dies", Json::array()}};
  for (const DieInfo& die : dies)
    report["dies"].push_back({{"name", die.name}, {"kind", ToString(die.kind)}});
  return report;
}

Json StartReport(const std::string& format, const std::string& model, const Checkpoint& checkpoint,
                 const EngineInfo& info) {
  Json report = StartReport(format, DescribeDies(info), std::vector<DieInfo>());
  for (const DieUsage& usage : info.dies) report["dies"].push_back(DescribeDie(usage));
  report["model"] = DescribeWeights(model, checkpoint);
  report["config"] = DescribeConfig(info.config);
  if (info.ranks > 1) report["ranks"] = info.ranks;
  if (!info.route.empty()) report["route"] = info.route;
  if (info.migration_ms) report["migration_ms"] = *info.migration_ms;
  return report;
}

std::string ReportText(const Json& report) {
  std::string text;
  AppendJson(report, 0, text);
  return text + "\n";
}

}  // namespace tandem

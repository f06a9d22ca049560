#include "runtime/config.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace tandem {
namespace {

constexpr int kMaxDies = 16;
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxChunk = 8192;
constexpr int kMaxThreads = 1024;
constexpr double kMaxTimeoutSeconds = 86400;

template <typename T>
using Name = std::pair<T, std::string_view>;

constexpr Name<Scheme> kSchemes[] = {
    {Scheme::kAuto, "auto"}, {Scheme::kTp, "tp"}, {Scheme::kSingle, "single"}};
constexpr Name<Comm> kComms[] = {{Comm::kAuto, "auto"}, {Comm::kNccl, "nccl"}, {Comm::kPeer, "peer"}};
constexpr Name<Graphs> kGraphs[] = {{Graphs::kAuto, "auto"},
                                    {Graphs::kWhole, "whole"},
                                    {Graphs::kFragments, "fragments"},
                                    {Graphs::kOff, "off"}};
constexpr Name<Math> kMaths[] = {{Math::kFast, "fast"}, {Math::kExact, "exact"}};
constexpr Name<DType> kCacheTypes[] = {{DType::kF16, "f16"}, {DType::kF32, "f32"}};
constexpr Name<DieKind> kDieKinds[] = {
    {DieKind::kCpu, "cpu"}, {DieKind::kCuda, "cuda"}, {DieKind::kPartition, "partition"}};

template <typename T, size_t N>
std::string_view NameOf(T value, const Name<T> (&names)[N]) {
  for (const auto& [known, name] : names) {
    if (known == value) return name;
  }
  return "none";
}

// The parsers return what is allowed if `text` is not, and nothing on success.

template <typename T, size_t N, typename Field>
std::string ParseName(const std::string& text, const Name<T> (&names)[N], Field& field) {
  std::string allowed;
  for (const auto& [value, name] : names) {
    if (name == text) {
      field = value;
      return "";
    }
    absl::StrAppend(&allowed, allowed.empty() ? "one of " : ", ", std::string(name));
  }
  return allowed;
}

std::string ParseCount(const std::string& text, int least, int most, int& field) {
  int value = 0;
  if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
    return absl::StrCat("a whole number from ", least, " to ", most);
  }
  field = value;
  return "";
}

std::string ParseSeconds(const std::string& text, double& field) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !(value > 0 && value <= kMaxTimeoutSeconds)) {
    return absl::StrCat("seconds above 0 and up to ", kMaxTimeoutSeconds);
  }
  field = value;
  return "";
}

std::string ParseDies(const std::string& text, DieSelection& field) {
  const std::vector<std::string> parts = absl::StrSplit(text, ':');
  DieSelection dies;
  bool valid = text == "auto";
  if (parts[0] == "cpu" && parts.size() == 2) {
    dies.kind = DieKind::kCpu;
    valid = ParseCount(parts[1], 1, kMaxDies, dies.cpu_dies).empty();
  } else if (parts[0] == "cuda" && parts.size() == 2) {
    dies.kind = DieKind::kCuda;
    const std::vector<std::string> ordinals = absl::StrSplit(parts[1], ',');
    valid = ordinals.size() <= kMaxDies;
    for (const std::string& ordinal : ordinals) {
      valid &= ParseCount(ordinal, 0, 1023, dies.devices.emplace_back()).empty();
    }
  } else if (parts[0] == "split" && (parts.size() == 2 || parts.size() == 3)) {
    dies.kind = DieKind::kPartition;
    valid = ParseCount(parts[1], 0, 1023, dies.devices.emplace_back()).empty() &&
            (parts.size() == 2 || ParseCount(parts[2], 1, 1024, dies.partition_sms).empty());
  }
  if (!valid) return absl::StrCat("auto, cuda:0,1, split:0, split:0:8 or cpu:2 (up to ", kMaxDies, " dies)");
  field = std::move(dies);
  return "";
}

struct Option {
  EngineOption description;
  std::string (*parse)(const std::string& text, RunConfig& config);
};

constexpr Option kOptions[] = {
    {{"dies", "auto; cuda:0,1 (GPUs); split:0[:SMS] (two partitions of one GPU); cpu:N (host dies)"},
     [](const std::string& text, RunConfig& config) { return ParseDies(text, config.dies); }},
    {{"scheme", "auto; tp (every layer cut over all dies); single (the first die alone)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kSchemes, config.scheme); }},
    {{"comm", "auto; peer (direct writes between dies); nccl (NCCL's all-reduce)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kComms, config.comm); }},
    {{"graphs", "auto; whole (one CUDA graph per token); fragments (one between barriers); off"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kGraphs, config.graphs); }},
    {{"math", "fast; exact (activations, sums and caches in float32)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kMaths, config.math); }},
    {{"kv", "Type of the KV cache: f16; f32 (the default under --math exact)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kCacheTypes, config.kv); }},
    {{"ctx", "Tokens per sequence. Default: the model's own, cut to what fits and to 32768"},
     [](const std::string& text, RunConfig& config) {
       return ParseCount(text, 1, kMaxContext, config.context);
     }},
    {{"chunk", "Prompt tokens per pass. Default: what suits the dies"},
     [](const std::string& text, RunConfig& config) { return ParseCount(text, 1, kMaxChunk, config.chunk); }},
    {{"threads", "Host threads in all. Default: one per processor"},
     [](const std::string& text, RunConfig& config) {
       return ParseCount(text, 1, kMaxThreads, config.threads);
     }},
    {{"timeout", "Seconds that one die may wait for another. Default: 30"},
     [](const std::string& text, RunConfig& config) { return ParseSeconds(text, config.timeout_s); }},
};

absl::Status Refuse(const std::string& reason) { return absl::InvalidArgumentError(reason); }

}  // namespace

int DieCount(const DieSelection& dies) {
  if (dies.kind == DieKind::kPartition) return 2;
  return dies.kind == DieKind::kCpu ? dies.cpu_dies : static_cast<int>(dies.devices.size());
}

absl::Span<const EngineOption> EngineOptions() {
  static const std::vector<EngineOption> descriptions = [] {
    std::vector<EngineOption> all;
    for (const Option& option : kOptions) all.push_back(option.description);
    return all;
  }();
  return descriptions;
}

absl::Status SetOption(RunConfig& config, std::string_view name, std::string_view value) {
  for (const Option& option : kOptions) {
    if (option.description.name != name) continue;
    const std::string allowed = option.parse(absl::AsciiStrToLower(std::string(value)), config);
    if (allowed.empty()) return absl::OkStatus();
    return Refuse(
        absl::StrCat("--", std::string(name), " cannot be '", std::string(value), "'; give ", allowed));
  }
  return Refuse(absl::StrCat("there is no engine flag --", std::string(name), "; see --help"));
}

absl::Status Validate(const RunConfig& config) {
  const DieSelection& dies = config.dies;
  if (config.sequences < 1 || config.sequences > RunConfig::kMaxSequences) {
    return Refuse(absl::StrCat("1 to ", RunConfig::kMaxSequences, " sequences can be decoded together, not ",
                               config.sequences));
  }
  if (std::set<int>(dies.devices.begin(), dies.devices.end()).size() != dies.devices.size()) {
    return Refuse("--dies names a GPU twice; for two dies on one GPU, use --dies split:0");
  }
  if (config.scheme == Scheme::kTp && dies.kind && DieCount(dies) < 2) {
    return Refuse(
        "--scheme tp needs two dies or more; use --dies cuda:0,1, split:0 or cpu:2, or --scheme single");
  }
  if (dies.kind == DieKind::kCpu) {
    if (config.comm == Comm::kNccl) return Refuse("--comm nccl needs GPUs; CPU dies have --comm peer");
    if (config.graphs == Graphs::kWhole || config.graphs == Graphs::kFragments) {
      return Refuse("graphs need GPUs; CPU dies have --graphs off");
    }
    if (config.threads > 0 && config.threads < dies.cpu_dies && config.scheme != Scheme::kSingle) {
      return Refuse(absl::StrCat("each CPU die needs a thread; use --threads ", dies.cpu_dies,
                                 " or more, or --dies cpu:", config.threads));
    }
  }
  return absl::OkStatus();
}

std::string ToString(const DieSelection& dies) {
  if (!dies.kind) return "auto";
  if (dies.kind == DieKind::kCpu) return absl::StrCat("cpu:", dies.cpu_dies);
  if (dies.kind == DieKind::kCuda) return absl::StrCat("cuda:", absl::StrJoin(dies.devices, ","));
  return absl::StrCat("split:", dies.devices[0],
                      dies.partition_sms > 0 ? absl::StrCat(":", dies.partition_sms) : "");
}

std::string_view ToString(Scheme scheme) { return NameOf(scheme, kSchemes); }
std::string_view ToString(Comm comm) { return NameOf(comm, kComms); }
std::string_view ToString(Graphs graphs) { return NameOf(graphs, kGraphs); }
std::string_view ToString(Math math) { return NameOf(math, kMaths); }
std::string_view ToString(DieKind kind) { return NameOf(kind, kDieKinds); }

}  // namespace tandem

#include "runtime/config.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "runtime/token_count.h"

namespace tandem {
namespace {

constexpr int kMaxDies = RunConfig::kMaxDies;
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxChunk = 8192;
constexpr int kMaxThreads = 1024;
constexpr int kMaxHostLayers = 1024;
constexpr double kMaxTimeoutSeconds = 86400;
constexpr double kMaxLayerShare = 1e9;
constexpr double kMaxDieBytes = 0x1p50;

template <typename T>
using Name = std::pair<T, std::string_view>;

constexpr Name<Scheme> kSchemes[] = {{Scheme::kAuto, "auto"},
                                     {Scheme::kTp, "tp"},
                                     {Scheme::kStream, "stream"},
                                     {Scheme::kLayer, "layer"},
                                     {Scheme::kSingle, "single"}};
constexpr Name<Comm> kComms[] = {
    {Comm::kAuto, "auto"}, {Comm::kNccl, "nccl"}, {Comm::kNcclSendRecv, "nccl-sendrecv"},
    {Comm::kPeer, "peer"}, {Comm::kCopy, "copy"}, {Comm::kHost, "host"}};
constexpr Name<Graphs> kGraphs[] = {{Graphs::kAuto, "auto"},
                                    {Graphs::kWhole, "whole"},
                                    {Graphs::kFragments, "fragments"},
                                    {Graphs::kOff, "off"}};
constexpr Name<Math> kMaths[] = {{Math::kFast, "fast"}, {Math::kExact, "exact"}};
constexpr Name<DType> kCacheTypes[] = {{DType::kF16, "f16"}, {DType::kQ8_0, "q8_0"}, {DType::kF32, "f32"}};
constexpr Name<MemoryKind> kMemoryKinds[] = {{MemoryKind::kDevice, "device"},
                                             {MemoryKind::kManaged, "managed"}};
constexpr Name<KernelSet> kKernelSets[] = {{KernelSet::kAuto, "auto"},
                                           {KernelSet::kKepler, "kepler"},
                                           {KernelSet::kVolta, "volta"},
                                           {KernelSet::kTuring, "turing"}};
constexpr Name<Draft> kDrafts[] = {
    {Draft::kAuto, "auto"}, {Draft::kOff, "off"}, {Draft::kLookup, "lookup"}, {Draft::kMtp, "mtp"}};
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

std::string ParseTokens(const std::string& text, int most, int& field) {
  const std::optional<int> count = ParseTokenCount(text, 1, most);
  if (!count) return absl::StrCat("a whole number from 1 to ", most, kTokenCountHint);
  field = *count;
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

std::string ParseStreamShare(const std::string& text, std::optional<double>& field) {
  double value = 0;
  if (text == "auto") {
    field.reset();
  } else if (absl::SimpleAtod(text, &value) && value >= 0 && value <= 1) {
    field = value;
  } else {
    return "auto, or a fraction from 0 to 1";
  }
  return "";
}

std::string ParseDraftTokens(const std::string& text, int& field) {
  if (text == "auto") {
    field = 0;
    return "";
  }
  const std::string allowed = ParseCount(text, 1, RunConfig::kMaxDraftTokens, field);
  return allowed.empty() ? "" : "auto, or " + allowed;
}

std::string ParseHostExperts(const std::string& text, std::optional<int>& field) {
  int layers = 0;
  if (text != "auto" && text != "off") {
    const std::string allowed = ParseCount(text, 0, kMaxHostLayers, layers);
    if (!allowed.empty()) return "auto, off, or " + allowed;
  }
  field = text == "auto" ? std::nullopt : std::optional(layers);
  return "";
}

bool AreShares(const std::vector<double>& shares) {
  return shares.size() <= kMaxDies &&
         std::all_of(shares.begin(), shares.end(),
                     [](double one) { return one >= 0 && one <= kMaxLayerShare; }) &&
         std::any_of(shares.begin(), shares.end(), [](double one) { return one > 0; });
}

std::string ParseLayerSplit(const std::string& text, std::vector<double>& field) {
  const std::vector<std::string> parts = absl::StrSplit(text, ',');
  std::vector<double> shares;
  bool valid = true;
  for (const std::string& part : parts) valid &= absl::SimpleAtod(part, &shares.emplace_back());
  if (!valid || !AreShares(shares)) {
    return absl::StrCat("one share for each of up to ", kMaxDies,
                        " stages, as 3,1: none negative, and not all 0");
  }
  field = std::move(shares);
  return "";
}

std::string ParseBytes(const std::string& text, size_t& field) {
  // "b" comes last, since every unit ends in it.
  constexpr Name<double> kUnits[] = {{0x1p10, "kib"}, {0x1p20, "mib"}, {0x1p30, "gib"},
                                     {0x1p40, "tib"}, {1e3, "kb"},     {1e6, "mb"},
                                     {1e9, "gb"},     {1e12, "tb"},    {1, "b"}};
  for (const auto& [unit, name] : kUnits) {
    if (!absl::EndsWith(text, std::string(name))) continue;
    double count = 0;
    if (!absl::SimpleAtod(text.substr(0, text.size() - name.size()), &count)) break;
    if (!(count * unit >= 1 && count * unit <= kMaxDieBytes)) break;
    field = static_cast<size_t>(count * unit);
    return "";
  }
  return "a size above 0 with its unit, as 11441MiB or 8GiB";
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

std::string ParsePath(const std::string& text, std::string& field) {
  if (text.empty()) return "a file's path";
  field = text;
  return "";
}

// The printers return nothing for a value that is not set.

template <typename T>
std::string Word(T value) {
  return std::string(ToString(value));
}

std::string Count(int count) { return count > 0 ? std::to_string(count) : ""; }

std::string Numbers(const std::vector<double>& numbers) {
  return absl::StrJoin(numbers, ",", [](std::string* out, double number) {
    // With the fewest digits that give the same number back.
    char text[32];
    out->append(text, std::to_chars(text, std::end(text), number).ptr);
  });
}

std::string Bytes(size_t bytes) {
  if (bytes == 0) return "";
  return bytes % (1 << 20) == 0 ? absl::StrCat(bytes >> 20, "MiB") : absl::StrCat(bytes, "B");
}

struct OptionEntry {
  EngineOption description;
  std::string (*parse)(const std::string& text, RunConfig& config);
  std::string (*print)(const RunConfig& config);
  bool is_path = false;
};

constexpr OptionEntry kOptions[] = {
    {{"dies", "auto; cuda:0,1 (GPUs); split:0[:SMS] (two partitions of one GPU); cpu:N (host dies)"},
     [](const std::string& text, RunConfig& config) { return ParseDies(text, config.dies); },
     [](const RunConfig& config) { return ToString(config.dies); }},
    {{"scheme",
      "auto; tp (every layer cut over a group of dies); stream (each of two dies also computes with the "
      "other's weights); layer (whole layers, in stages); single (the first die alone)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kSchemes, config.scheme); },
     [](const RunConfig& config) { return Word(config.scheme); }},
    {{"comm",
      "auto; peer (direct writes between dies); nccl (NCCL's all-reduce); nccl-sendrecv (its grouped send "
      "and receive); copy (peer copies and events); host (through host memory)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kComms, config.comm); },
     [](const RunConfig& config) { return config.comm == Comm::kNone ? "" : Word(config.comm); }},
    {{"graphs", "auto; whole (one CUDA graph per token); fragments (one between barriers); off"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kGraphs, config.graphs); },
     [](const RunConfig& config) { return Word(config.graphs); }},
    {{"tp-size",
      "Dies per tensor-parallel group; groups form a pipeline. Default: 2 for an even number, else all"},
     [](const std::string& text, RunConfig& config) { return ParseCount(text, 1, kMaxDies, config.tp_size); },
     [](const RunConfig& config) { return Count(config.tp_size); }},
    {{"layer-split", "Each stage's share of the layers, as 3,1. Default: by free memory"},
     [](const std::string& text, RunConfig& config) { return ParseLayerSplit(text, config.layer_split); },
     [](const RunConfig& config) { return Numbers(config.layer_split); }},
    {{"stream-share", "auto; or the fraction of rows that the helping die computes, 0 to 1"},
     [](const std::string& text, RunConfig& config) { return ParseStreamShare(text, config.stream_share); },
     [](const RunConfig& config) { return config.stream_share ? Numbers({*config.stream_share}) : ""; }},
    {{"math", "fast; exact (activations, sums and caches in float32)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kMaths, config.math); },
     [](const RunConfig& config) { return Word(config.math); }},
    {{"kernels",
      "auto; or an older card's code path, on a newer GPU: kepler (the K80's, also up to Pascal); volta; "
      "turing (also up to Ada)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kKernelSets, config.kernels); },
     [](const RunConfig& config) { return Word(config.kernels); }},
    {{"kv", "Type of the KV cache: f16; q8_0; f32 (the default under exact math)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kCacheTypes, config.kv); },
     [](const RunConfig& config) { return std::string(config.kv ? NameOf(*config.kv, kCacheTypes) : ""); }},
    {{"ctx", "Tokens per sequence, as 32768 or 32k. Default: as much of the model's own as fits"},
     [](const std::string& text, RunConfig& config) {
       return ParseTokens(text, kMaxContext, config.context);
     },
     [](const RunConfig& config) { return Count(config.context); }},
    {{"chunk", "Prompt tokens per pass. Default: what suits the dies"},
     [](const std::string& text, RunConfig& config) { return ParseTokens(text, kMaxChunk, config.chunk); },
     [](const RunConfig& config) { return Count(config.chunk); }},
    {{"draft",
      "What guesses the next tokens, which one step then verifies: auto; off; mtp (the model's own block for "
      "that); lookup (earlier text that the reply repeats)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kDrafts, config.draft); },
     [](const RunConfig& config) { return Word(config.draft); }},
    {{"draft-tokens",
      "auto (as many as repay their cost); or the most that a step verifies for a reply, 1 to 15"},
     [](const std::string& text, RunConfig& config) { return ParseDraftTokens(text, config.draft_tokens); },
     [](const RunConfig& config) { return Count(config.draft_tokens); }},
    {{"memory", "device; managed (weights in unified memory, which a newer card can page)"},
     [](const std::string& text, RunConfig& config) { return ParseName(text, kMemoryKinds, config.memory); },
     [](const RunConfig& config) { return Word(config.memory); }},
    {{"die-memory", "A cap on all that one die holds, as 11441MiB or 8GiB. Default: its free memory"},
     [](const std::string& text, RunConfig& config) { return ParseBytes(text, config.die_memory); },
     [](const RunConfig& config) { return Bytes(config.die_memory); }},
    {{"host-experts",
      "auto (only if the dies are too small); off; or the number of layers whose routed experts stay in host "
      "memory"},
     [](const std::string& text, RunConfig& config) { return ParseHostExperts(text, config.host_experts); },
     [](const RunConfig& config) {
       return config.host_experts == 0 ? "off" : Count(config.host_experts.value_or(0));
     }},
    {{"threads", "Host threads in all. Default: one per processor"},
     [](const std::string& text, RunConfig& config) {
       return ParseCount(text, 1, kMaxThreads, config.threads);
     },
     [](const RunConfig& config) { return Count(config.threads); }},
    {{"timeout", "Seconds that one die may wait for another. Default: 30"},
     [](const std::string& text, RunConfig& config) { return ParseSeconds(text, config.timeout_s); },
     [](const RunConfig& config) { return Numbers({config.timeout_s}); }},
    {{"nccl-lib", "The NCCL library to load. Default: libnccl.so.2, wherever the loader finds it"},
     [](const std::string& text, RunConfig& config) { return ParsePath(text, config.nccl_lib); },
     [](const RunConfig& config) { return config.nccl_lib; },
     /*is_path=*/true},
};

absl::Status Refuse(const std::string& reason) { return absl::InvalidArgumentError(reason); }

// SetOption gives only such values, but a program may fill in a RunConfig itself.
absl::Status CheckRanges(const RunConfig& config) {
  if (config.sequences < 0 || config.sequences > RunConfig::kMaxSequences) {
    return Refuse(absl::StrCat("1 to ", RunConfig::kMaxSequences, " sequences can be decoded together, not ",
                               config.sequences));
  }
  if (const int pool = config.cache_tokens.value_or(0); pool < 0 || pool > RunConfig::kMaxCacheTokens) {
    return Refuse(
        absl::StrCat(Option("cache-tokens"), " takes up to ", RunConfig::kMaxCacheTokens, ", not ", pool));
  } else if (pool > 0 && pool < config.context) {
    return Refuse(absl::StrCat(Option("cache-tokens"), " ", pool, " cannot hold one sequence of ",
                               Option("ctx"), " ", config.context, "; raise the one or lower the other"));
  }
  if (config.dies.kind && (DieCount(config.dies) < 1 || DieCount(config.dies) > kMaxDies)) {
    return Refuse(
        absl::StrCat(Option("dies"), " takes 1 to ", kMaxDies, " dies, not ", DieCount(config.dies)));
  }
  if (config.draft_tokens < 0 || config.draft_tokens > RunConfig::kMaxDraftTokens) {
    return Refuse(absl::StrCat(Option("draft-tokens"), " takes up to ", RunConfig::kMaxDraftTokens, ", not ",
                               config.draft_tokens));
  }
  if (config.tp_size < 0) return Refuse(absl::StrCat(Option("tp-size"), " cannot be negative"));
  if (config.host_experts.value_or(0) < 0)
    return Refuse(absl::StrCat(Option("host-experts"), " cannot be negative"));
  if (config.stream_share && !(*config.stream_share >= 0 && *config.stream_share <= 1)) {
    return Refuse(absl::StrCat(Option("stream-share"), " is a fraction from 0 to 1"));
  }
  if (!config.layer_split.empty() && !AreShares(config.layer_split)) {
    return Refuse(
        absl::StrCat(Option("layer-split"), " takes one share for each stage: none negative, and not all 0"));
  }
  return absl::OkStatus();
}

absl::Status CheckDraftOptions(const RunConfig& config) {
  if (config.draft == Draft::kOff && config.draft_tokens > 0) {
    return Refuse(absl::StrCat(Option("draft-tokens"), " has no effect under ", Option("draft"),
                               " off; leave one out"));
  }
  const int drafts = std::max(config.draft_tokens, config.drafts() ? 1 : 0);
  // A plan cuts the chunk to the context, which then is the only limit.
  if (config.chunk == 0 || config.chunk > drafts || config.chunk == config.context) return absl::OkStatus();
  const std::string wish = config.draft_tokens > 0 ? absl::StrCat(Option("draft-tokens"), " ", drafts)
                                                   : absl::StrCat(Option("draft"), " ", Word(config.draft));
  return Refuse(absl::StrCat(wish, " needs steps of ", drafts + 1, " tokens, but ", Option("chunk"), " is ",
                             config.chunk, "; raise it, or leave one out"));
}

absl::Status CheckCpuDies(const RunConfig& config) {
  const int dies = config.dies.cpu_dies;
  if (config.comm == Comm::kNccl || config.comm == Comm::kNcclSendRecv || config.comm == Comm::kCopy) {
    return Refuse(absl::StrCat(Option("comm"), " ", Word(config.comm), " needs GPUs; CPU dies have ",
                               Option("comm"), " peer and host"));
  }
  if (config.graphs == Graphs::kWhole || config.graphs == Graphs::kFragments) {
    return Refuse(absl::StrCat("graphs need GPUs; CPU dies have ", Option("graphs"), " off"));
  }
  if (config.memory == MemoryKind::kManaged) {
    return Refuse(
        absl::StrCat(Option("memory"), " managed needs GPUs; CPU dies have ", Option("memory"), " device"));
  }
  if (config.kernels != KernelSet::kAuto) {
    return Refuse(absl::StrCat(Option("kernels"), " ", Word(config.kernels), " needs GPUs; CPU dies have ",
                               Option("kernels"), " auto"));
  }
  if (!config.nccl_lib.empty())
    return Refuse(absl::StrCat(Option("nccl-lib"), " needs GPUs; leave it out for CPU dies"));
  if (config.threads > 0 && config.threads < dies && config.scheme != Scheme::kSingle) {
    return Refuse(absl::StrCat("each CPU die needs a thread; use ", Option("threads"), " ", dies,
                               " or more, or ", Option("dies"), " cpu:", config.threads));
  }
  return absl::OkStatus();
}

// For a scheme other than auto.
absl::Status CheckScheme(const RunConfig& config) {
  const Scheme scheme = config.scheme;
  const int shares = static_cast<int>(config.layer_split.size());
  if (config.tp_size > 0 && scheme != Scheme::kTp) {
    return Refuse(absl::StrCat(Option("tp-size"), " belongs to ", Option("scheme"), " tp, not ", Word(scheme),
                               "; leave one out"));
  }
  if (config.stream_share && scheme != Scheme::kStream) {
    return Refuse(absl::StrCat(Option("stream-share"), " belongs to ", Option("scheme"), " stream, not ",
                               Word(scheme), "; leave one out"));
  }
  if (scheme == Scheme::kSingle) {
    if (shares <= 1) return absl::OkStatus();
    return Refuse(absl::StrCat(Option("scheme"), " single has one stage; leave ", Option("layer-split"),
                               " out, or use ", Option("scheme"), " layer"));
  }
  if (scheme == Scheme::kStream && shares > 2) {
    return Refuse(absl::StrCat(Option("scheme"), " stream has one stage or two, but ", Option("layer-split"),
                               " has ", shares, " shares; give one share per stage"));
  }
  if (!config.dies.kind) return absl::OkStatus();

  const int dies = DieCount(config.dies);
  if (scheme == Scheme::kStream) {
    if (dies == 2) return absl::OkStatus();
    return Refuse(absl::StrCat(Option("scheme"), " stream takes exactly two dies, not ", dies, "; use ",
                               Option("dies"), " cuda:0,1, split:0 or cpu:2, or another scheme"));
  }
  if (dies < 2) {
    return Refuse(absl::StrCat(Option("scheme"), " ", Word(scheme), " needs two dies or more; use ",
                               Option("dies"), " cuda:0,1, split:0 or cpu:2, or ", Option("scheme"),
                               " single"));
  }
  const int group_size = GroupSize(config);
  if (dies % group_size != 0) {
    return Refuse(absl::StrCat(Option("tp-size"), " ", group_size, " does not divide ", dies,
                               " dies into equal groups; give a divisor of ", dies, ", or other ",
                               Option("dies")));
  }
  if (shares == 0 || shares == dies / group_size) return absl::OkStatus();
  return Refuse(absl::StrCat(
      Option("layer-split"), " needs one share per stage: ", Option("scheme"), " ", Word(scheme), " over ",
      dies, " dies", scheme == Scheme::kTp ? absl::StrCat(" with ", Option("tp-size"), " ", group_size) : "",
      " has ", dies / group_size, ", not ", shares));
}

// Under auto, some scheme must suit the dies and --layer-split.
absl::Status CheckSomeScheme(RunConfig config) {
  config.scheme = ImpliedScheme(config);
  if (config.scheme != Scheme::kAuto) return CheckScheme(config);
  if (!config.dies.kind) return absl::OkStatus();
  for (const Scheme scheme : {Scheme::kTp, Scheme::kStream}) {
    config.scheme = scheme;
    if (CheckScheme(config).ok()) return absl::OkStatus();
  }
  config.scheme = DieCount(config.dies) == 1 ? Scheme::kSingle : Scheme::kLayer;
  return CheckScheme(config);
}

}  // namespace

int DieCount(const DieSelection& dies) {
  if (dies.kind == DieKind::kPartition) return 2;
  return dies.kind == DieKind::kCpu ? dies.cpu_dies : static_cast<int>(dies.devices.size());
}

absl::Span<const EngineOption> EngineOptions() {
  static const std::vector<EngineOption> descriptions = [] {
    std::vector<EngineOption> all;
    for (const OptionEntry& option : kOptions) all.push_back(option.description);
    return all;
  }();
  return descriptions;
}

absl::Status SetOption(RunConfig& config, std::string_view name, std::string_view value) {
  for (const OptionEntry& option : kOptions) {
    if (option.description.name != name) continue;
    const std::string text(value);
    const std::string allowed = option.parse(option.is_path ? text : absl::AsciiStrToLower(text), config);
    if (allowed.empty()) return absl::OkStatus();
    return Refuse(absl::StrCat(Option(name), " cannot be '", std::string(value), "'; give ", allowed));
  }
  return Refuse(absl::StrCat("the engine has no ", Option(name)));
}

std::vector<OptionValue> OptionValues(const RunConfig& config) {
  std::vector<OptionValue> values;
  for (const OptionEntry& option : kOptions) {
    std::string value = option.print(config);
    if (!value.empty()) values.push_back({std::string(option.description.name), std::move(value)});
  }
  return values;
}

void LeaveSchemeOpen(RunConfig& config) {
  config.scheme = Scheme::kAuto;
  config.tp_size = 0;
  config.stream_share.reset();
  config.layer_split.clear();
}

Scheme ImpliedScheme(const RunConfig& config) {
  if (config.scheme != Scheme::kAuto) return config.scheme;
  if (config.tp_size > 0) return Scheme::kTp;
  return config.stream_share ? Scheme::kStream : Scheme::kAuto;
}

int GroupSize(const RunConfig& config) {
  if (config.scheme != Scheme::kTp) return 1;
  if (config.tp_size > 0) return config.tp_size;
  const int dies = DieCount(config.dies);
  return dies % 2 == 0 ? 2 : dies;
}

absl::Status Validate(const RunConfig& config) {
  RETURN_IF_ERROR(CheckRanges(config));
  RETURN_IF_ERROR(CheckDraftOptions(config));
  const DieSelection& dies = config.dies;
  if (std::set<int>(dies.devices.begin(), dies.devices.end()).size() != dies.devices.size()) {
    return Refuse(absl::StrCat(Option("dies"), " names a GPU twice; for two dies on one GPU, use ",
                               Option("dies"), " split:0"));
  }
  if (config.scheme == Scheme::kAuto && config.tp_size > 0 && config.stream_share) {
    return Refuse(absl::StrCat(Option("tp-size"), " belongs to ", Option("scheme"), " tp and ",
                               Option("stream-share"), " to stream; leave one out"));
  }
  RETURN_IF_ERROR(CheckSomeScheme(config));
  if (dies.kind == DieKind::kCpu) RETURN_IF_ERROR(CheckCpuDies(config));
  if (config.comm == Comm::kCopy && config.graphs == Graphs::kWhole) {
    return Refuse(absl::StrCat(Option("comm"), " copy cannot go with ", Option("graphs"),
                               " whole: its copies and events lie between graphs. Use ", Option("graphs"),
                               " fragments or off, or another ", Option("comm")));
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
std::string_view ToString(MemoryKind memory) { return NameOf(memory, kMemoryKinds); }
std::string_view ToString(KernelSet kernels) { return NameOf(kernels, kKernelSets); }
std::string_view ToString(Draft draft) { return NameOf(draft, kDrafts); }
std::string_view ToString(DieKind kind) { return NameOf(kind, kDieKinds); }

}  // namespace tandem

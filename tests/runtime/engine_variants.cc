#include "tests/runtime/engine_variants.h"
#include "runtime/startup/startup.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"

namespace tandem {

std::vector<Variant> AllVariants() {
  struct Dies {
    const char* name;
    DieSelection selection;
    int gpus;
  };
  const Dies all_dies[] = {
      {"cpu1", {DieKind::kCpu, {}, 0, 1}, 0},    {"cpu2", {DieKind::kCpu, {}, 0, 2}, 0},
      {"cpu3", {DieKind::kCpu, {}, 0, 3}, 0},    {"cpu4", {DieKind::kCpu, {}, 0, 4}, 0},
      {"cuda_one", {DieKind::kCuda, {0}}, 1},    {"cuda_split", {DieKind::kPartition, {0}, 8}, 1},
      {"cuda_pair", {DieKind::kCuda, {0, 1}}, 2}};
  std::vector<Variant> variants;
  for (const Dies& dies : all_dies) {
    for (const Scheme scheme : {Scheme::kSingle, Scheme::kTp, Scheme::kLayer, Scheme::kStream}) {
      for (const Comm comm :
           {Comm::kAuto, Comm::kPeer, Comm::kHost, Comm::kCopy, Comm::kNccl, Comm::kNcclSendRecv}) {
        for (const Graphs graphs : {Graphs::kOff, Graphs::kFragments, Graphs::kWhole}) {
          Variant variant = {"", {}, dies.gpus};
          RunConfig& config = variant.config;
          config.dies = dies.selection;
          config.scheme = scheme;
          config.comm = comm;
          config.graphs = graphs;
          config.threads = std::max(2, DieCount(config.dies));
          variant.name =
              absl::StrFormat("%s_%s_%s_%s", dies.name, ToString(scheme),
                              comm == Comm::kNcclSendRecv ? "sendrecv" : ToString(comm), ToString(graphs));
          variants.push_back(variant);
          if (scheme != Scheme::kTp || DieCount(config.dies) != 4) continue;
          config.tp_size = 4;  // The default is 2.
          variant.name += "_size4";
          variants.push_back(variant);
        }
      }
    }
  }
  return variants;
}

std::vector<Variant> SupportedVariants(absl::FunctionRef<bool(const Variant&)> wanted) {
  std::vector<Variant> variants;
  for (const Variant& variant : AllVariants()) {
    const RunConfig& config = variant.config;
    const bool repeats = config.scheme == Scheme::kSingle
                             ? config.comm != Comm::kAuto || DieCount(config.dies) > 2
                             : config.comm == Comm::kAuto;
    if (Validate(config).ok() && !repeats && wanted(variant)) variants.push_back(variant);
  }
  return variants;
}

bool IsUsual(const Variant& variant) {
  const RunConfig& config = variant.config;
  if (variant.gpus > 0 && config.graphs != Graphs::kWhole) return false;
  if (config.scheme == Scheme::kSingle) return DieCount(config.dies) == 1;
  return config.comm == Comm::kPeer && config.tp_size == 0 &&
         (config.scheme == Scheme::kTp || variant.dies() == 2);
}

absl::StatusOr<std::unique_ptr<Engine>> VariantTest::Create(const EngineCase& test, const Flags& flags,
                                                            const Hooks& hooks, Recording recording) {
  return Create(CheckpointOf(test), test, flags, hooks, recording);
}

absl::StatusOr<std::unique_ptr<Engine>> VariantTest::Create(const Checkpoint& checkpoint,
                                                            const EngineCase& test, const Flags& flags,
                                                            const Hooks& hooks, Recording recording) {
  RunConfig config = GetParam().config;
  config.recording = recording;
  config.math = Math::kExact;
  config.context = test.tokens;
  config.chunk = test.chunk;
  config.sequences = test.sequences;
  if (test.cache_tokens > 0) config.cache_tokens = test.cache_tokens;
  config.timeout_s = 10;
  config.draft = Draft::kOff;
  if (GetParam().gpus > 0) config.kernels = static_cast<KernelSet>(NewestArchitectureWanted());
  for (const auto& [name, value] : flags) RETURN_IF_ERROR(SetOption(config, name, value));
  // Left to itself, a tiny model's matrices would all stay with their owner.
  if (config.scheme == Scheme::kStream && flags.count("stream-share") == 0) config.stream_share = 0.3;

  const spdlog::level::level_enum level = spdlog::get_level();
  spdlog::set_level(spdlog::level::warn);
  auto engine = StartEngine(checkpoint, config, {}, hooks);
  spdlog::set_level(level);
  return engine;
}

void VariantTest::CheckCases(const std::vector<const EngineCase*>& cases, const Flags& flags,
                             const Hooks& hooks) {
  constexpr size_t kMaxLines = 6;
  std::vector<std::string> failures;
  double error = 0;
  int checked = 0;
  for (size_t i = 0; i < cases.size() && failures.size() < kMaxLines; ++i) {
    const EngineCase& test = *cases[i];
    if (test.name.find(Environment("TANDEM_TEST_MODEL")) == std::string::npos) continue;
    Flags all_flags = flags;
    if (scheme() == Scheme::kStream && i % 2 == 1) all_flags.emplace("layer-split", "1,1");
    const auto engine = Create(test, all_flags, hooks);
    if (!engine.ok() && checked == 0) return GiveUp(engine.status(), GetParam().gpus);
    ++checked;
    const EngineVerdict verdict =
        engine.ok()
            ? CheckEngine(**engine, test)
            : EngineVerdict{{test.name + " create: " + engine.status().ToString()}, 0, engine.status()};
    failures.insert(failures.end(), verdict.failures.begin(), verdict.failures.end());
    error = std::max(error, verdict.error);
    if (absl::IsDeadlineExceeded(verdict.fault)) break;  // The rest would each wait as long.
  }
  if (checked == 0) GTEST_SKIP() << "TANDEM_TEST_MODEL matches no model";
  failures.resize(std::min(failures.size(), kMaxLines));
  if (!failures.empty()) FAIL() << absl::StrJoin(failures, "\n");
  std::cout << absl::StrFormat("%d models, largest error %.2g\n", checked, error);
}

absl::StatusOr<Transcript> Transcribe(Engine& engine, bool prefill) {
  const int sequences = engine.info().config.sequences;
  const std::vector<Token> tokens = RandomTokens(200, engine.info().vocabulary, 3);
  for (int sequence = 0; sequence < sequences; ++sequence) engine.Truncate(sequence, 0);
  Transcript transcript;
  if (prefill) {
    ASSIGN_OR_RETURN(Prediction next, engine.Prefill(0, {tokens.data(), 27}, Engine::kAllLogits));
    transcript.push_back(std::move(next.logits));
  }
  auto token = tokens.rbegin();
  for (const int rows : {1, 1, sequences, 1, 2, sequences, 1}) {
    std::vector<Engine::Next> batch(std::min(rows, sequences));
    for (size_t i = 0; i < batch.size(); ++i) batch[i] = {static_cast<int>(batch.size() - 1 - i), *token++};
    ASSIGN_OR_RETURN(std::vector<Prediction> predictions, engine.Decode(batch, Engine::kAllLogits));
    for (Prediction& next : predictions) transcript.push_back(std::move(next.logits));
  }
  return transcript;
}

std::string Difference(Engine& engine, bool prefill, const Transcript& want) {
  const absl::StatusOr<Transcript> got = Transcribe(engine, prefill);
  if (!got.ok()) return got.status().ToString();
  for (size_t row = 0; row < want.size(); ++row) {
    const std::vector<float>& logits = got->at(row);
    if (logits.size() != want[row].size())
      return absl::StrCat("row ", row, " has ", logits.size(), " logits");
    if (std::memcmp(logits.data(), want[row].data(), logits.size() * sizeof(float)) == 0) continue;
    int count = 0;
    float largest = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
      count += logits[i] != want[row][i] ? 1 : 0;
      largest = std::max(largest, std::abs(logits[i] - want[row][i]));
    }
    return absl::StrFormat("first in row %d of %d: %d of %d logits differ, by up to %.2g", row, want.size(),
                           count, logits.size(), largest);
  }
  return "";
}

}  // namespace tandem

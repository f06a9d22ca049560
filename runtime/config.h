// The engine's settings, and the one place that knows their names and which combinations exist.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "comm/link.h"
#include "kernels/base/dtype.h"
#include "kernels/die_info.h"

namespace tandem {

enum class Scheme : uint8_t { kAuto, kTp, kStream, kLayer, kSingle };
enum class Graphs : uint8_t { kAuto, kWhole, kFragments, kOff };

enum class MemoryKind : uint8_t { kDevice, kManaged };
// Each is the architecture whose kernels run, or the card's own if that is older.
enum class KernelSet : uint8_t { kAuto = 255, kKepler = 37, kVolta = 70, kTuring = 75 };
enum class Draft : uint8_t { kAuto, kOff, kLookup, kMtp };

// What Engine::trace holds.
enum class Recording : uint8_t {
  kOff,
  kOn,    // Every op of decode; prefill by layers and barriers.
  kFine,  // Also every op of prefill, at the cost of a small kernel after each.
};

struct DieSelection {
  std::optional<DieKind> kind;  // Empty: auto.
  std::vector<int> devices;     // CUDA ordinals; for partitions, the one GPU.
  int partition_sms = 0;        // 0: half of the GPU each.
  int cpu_dies = 0;
};

// Dies that a selection other than auto names.
int DieCount(const DieSelection& dies);

struct RunConfig {
  static constexpr int kMaxDies = 16;
  static constexpr int kMaxSequences = 256;
  static constexpr int kMaxCacheTokens = 1 << 30;
  static constexpr int kMaxDraftTokens = 15;

  DieSelection dies;
  Scheme scheme = Scheme::kAuto;
  Comm comm = Comm::kAuto;
  Graphs graphs = Graphs::kAuto;
  Math math = Math::kFast;
  std::optional<DType> kv;  // Empty: F16, or F32 under Math::kExact.
  int context = 0;          // Tokens per sequence. 0: as much of the model's own as fits.
  int chunk = 0;            // Prompt tokens per pass. 0: what suits the dies.
  int sequences = 1;        // Sequences that can be decoded together. 0: up to 4, as memory allows.
  int threads = 0;          // Host threads in all. 0: one per processor.
  double timeout_s = 30;    // How long one die may wait for another.

  // The KV pool that all sequences share. Empty: a whole context for each. 0: what the spare memory holds.
  std::optional<int> cache_tokens;

  int tp_size = 0;                     // Dies per tensor-parallel group. 0: 2 for an even number, else all.
  std::vector<double> layer_split;     // Each stage's share of the layers. Empty: by free memory.
  std::optional<double> stream_share;  // Of the rows, for the helping die. Empty: measured at start-up.
  MemoryKind memory = MemoryKind::kDevice;
  size_t die_memory = 0;  // A cap in bytes on all that one die holds. 0: none.
  // Layers whose routed experts stay in host memory. Empty: as few as the dies' memory allows.
  std::optional<int> host_experts;
  KernelSet kernels = KernelSet::kAuto;
  std::string nccl_lib;  // Empty: libnccl.so.2, wherever the loader finds it.

  Draft draft = Draft::kAuto;
  int draft_tokens = 0;  // The most for a reply in one step. 0: as many as repay their measured cost.

  Recording recording = Recording::kOff;  // Set by commands; it has no flag.

  bool drafts() const { return draft != Draft::kAuto && draft != Draft::kOff; }
  bool leaves_drafts_open() const { return draft == Draft::kAuto && draft_tokens == 0; }
};

// An engine flag, without its dashes.
struct EngineOption {
  std::string_view name;
  std::string_view help;
};
absl::Span<const EngineOption> EngineOptions();

// Parses one flag's value, in any letter case unless it is a path. The error lists what is allowed.
absl::Status SetOption(RunConfig& config, std::string_view name, std::string_view value);

// The inverse, in the order of EngineOptions: setting these on a default RunConfig gives the same flags.
// A flag that has no value is left out: one that is unset, or --comm where a single die needs none.
struct OptionValue {
  std::string name;
  std::string value;
};
std::vector<OptionValue> OptionValues(const RunConfig& config);

// Resets the scheme to auto, with the settings that belong to one scheme or one number of dies.
void LeaveSchemeOpen(RunConfig& config);

// config.scheme, unless that is auto and a flag that belongs to one scheme was given.
Scheme ImpliedScheme(const RunConfig& config);

// Dies per tensor-parallel group, once dies and scheme are not auto. 1 under every scheme but tp.
int GroupSize(const RunConfig& config);

// Refuses, with the reason, settings that cannot go together on any machine.
absl::Status Validate(const RunConfig& config);

// Values as SetOption takes them.
std::string ToString(const DieSelection& dies);
std::string_view ToString(Scheme scheme);
std::string_view ToString(Comm comm);
std::string_view ToString(Graphs graphs);
std::string_view ToString(Math math);
std::string_view ToString(MemoryKind memory);
std::string_view ToString(KernelSet kernels);
std::string_view ToString(Draft draft);
std::string_view ToString(DieKind kind);  // "cpu", "cuda" or "partition".

}  // namespace tandem

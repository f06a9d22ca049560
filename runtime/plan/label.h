// What an op is for, in the words of a report.
#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

namespace tandem {

enum class OpKind : uint8_t {
  kAttentionIn,
  kAttention,
  kAttentionOut,
  kDeltaIn,
  kDelta,
  kDeltaOut,
  kMlpUp,
  kMlpDown,
  kRouter,
  kExpertsUp,
  kExpertsDown,
  kNorm,
  kClear,
  kHead,
  kCandidates,
  kWholeLayer,  // Ops of a layer that were not timed one by one.
  kLaunch,      // From the end of one op to the start of the next.
  kAllReduce,
  kSend,
  kReceive,
  kToHost,    // The inputs of experts that stay in host memory.
  kFromHost,  // Their result, or else their weights.
  kIdle,      // The die has not begun, or has finished, while another works.
};

inline constexpr std::string_view kOpKindNames[] = {
    "attention in", "attention", "attention out", "delta in",    "delta rule",   "delta out",
    "mlp up",       "mlp down",  "router",        "experts up",  "experts down", "norm",
    "clear",        "head",      "candidates",    "whole layer", "launch",       "all-reduce",
    "send",         "receive",   "to host",       "from host",   "idle"};
inline constexpr int kOpKinds = static_cast<int>(OpKind::kIdle) + 1;
static_assert(std::size(kOpKindNames) == kOpKinds);

constexpr std::string_view ToString(OpKind kind) { return kOpKindNames[static_cast<int>(kind)]; }

inline constexpr int kNoLayer = -1;  // The head, and idle time.

struct Label {
  OpKind kind = OpKind::kIdle;
  int layer = kNoLayer;
};

}  // namespace tandem

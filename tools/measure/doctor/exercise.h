// What the checks of kernels and of transports share: a few passes of a tiny model, and how far off they are.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "runtime/engine.h"
#include "runtime/startup/hooks.h"

namespace tandem::doctor {

// The most that a value may be off, as a share of the sum of its own size and its neighbours' rms.
inline constexpr double kFloatTolerance = 1e-3;
inline constexpr double kRoundedTolerance = 0.1;  // With activations or caches of as few as 8 bits.

// The largest such share. Infinite if a value is missing or not a number.
double LargestError(absl::Span<const float> got, absl::Span<const float> want);

inline constexpr int kUsualChunk = 70;  // Too many rows for the matvec.

// `config`, with room for an Exercise that begins with a prompt of `chunk` tokens.
RunConfig ForExercise(RunConfig config, int chunk = kUsualChunk);

// The judge of all others: one CPU thread, in float32 and with the portable kernels.
absl::StatusOr<std::unique_ptr<Engine>> CreateReference(const Checkpoint& model, DType kv,
                                                        const Hooks& hooks = {}, int chunk = kUsualChunk);

std::string NameOfPass(bool single_rows, int rows);  // "decode of 4 rows".

struct PassResult {
  std::string name;
  std::vector<float> values;  // Of all rows: the logits, or each candidate's token and logit.
};

// Prefills a chunk and a few rows, and decodes one row and several. `candidates` is as for Engine.
absl::StatusOr<std::vector<PassResult>> Exercise(Engine& engine, int candidates);

}  // namespace tandem::doctor

// Predicts a plan's speed from the bytes, instructions, launches and barriers on its critical path.
// docs/planning.md has the assumptions and their sources.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/link.h"
#include "kernels/die_info.h"
#include "runtime/plan/planner.h"

namespace tandem {

// The prompt whose rate is predicted; or the context, if that is shorter.
inline constexpr int kPredictedPromptTokens = 2048;

// Predictions are too rough to tell a smaller ratio from 1.
inline constexpr double kAboutEqual = 1.1;

// Fills in the plan's bytes and barriers per token and its predictions, for the first of its comms.
void Predict(const ModelSpec& spec, const Machine& machine, Plan& plan);

// The speed of one sequence that holds `depth` tokens already.
struct Speed {
  double token_ms;
  double prefill_tokens_per_s;
};
Speed PredictAtDepth(const ModelSpec& spec, const Machine& machine, const Plan& plan, int depth);

// A step that verifies drafts of one sequence, and takes `tokens` with the one before them. Under
// Draft::kMtp, it comes with making them.
struct VerifyCost {
  double ms;
  // The chance of each draft to be right, at which that is as fast as plain steps, with the rollback
  // after a wrong one. Empty if no chance is enough.
  std::optional<double> break_even;
};
VerifyCost PredictVerify(const ModelSpec& spec, const Machine& machine, const Plan& plan, int depth,
                         int tokens);

// Experts in host memory cross the bus once for each chunk, so it is at least this long where that fits.
inline constexpr int kFetchingChunk = 2048;

// The rows from which a step is quicker if the experts of `host_layers` layers cross the bus, than if the
// host computes them with so many threads for each die of a group. At most kFetchingChunk: the bus's rate is
// known far better than the host's.
int FetchRows(const ModelSpec& spec, const Machine& machine, int group_size, int host_layers, int threads);

// The figures behind those predictions, a line each.
std::vector<std::string> Assumptions(const Machine& machine, const Plan& plan);

// The rate at which a die is assumed to read another's memory.
double RemoteGbPerS(const DieInfo& die);

// The share with which the owner and the helper of a matrix finish together, given the rates at which they
// read it, and the size from which that repays the hand-off.
Streaming StreamingFor(double local_gb_per_s, double remote_gb_per_s, DieKind kind, Comm comm);

// The same from the rates that are assumed for a machine's first two dies, or were measured on them.
Streaming PredictedStreaming(const Machine& machine, Comm comm);

}  // namespace tandem

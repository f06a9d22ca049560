// Where a short step's graph is cut, and what the pieces take of a die's memory.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/types/span.h"
#include "runtime/config.h"
#include "runtime/plan/program.h"

namespace tandem {

struct FragmentOps {
  absl::Span<const Op> ops;
  size_t first = 0;    // The number of its first op in the step.
  bool eager = false;  // It is an exchange that no graph can hold.
};

// At every barrier under Graphs::kFragments, and otherwise at the exchanges with the host. Never empty.
std::vector<FragmentOps> CutIntoFragments(absl::Span<const Op> ops, Graphs graphs);

// Of a GPU, for the short steps of all sizes. One graph for each step is part of DieInfo::overhead_bytes.
size_t FragmentBytes(const Program& program, Graphs graphs);

}  // namespace tandem

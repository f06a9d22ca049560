// Writes a step's input into a die's host buffers. It touches no device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "runtime/execute/step_plan.h"
#include "runtime/plan/program.h"

namespace tandem {

using Outputs = absl::Span<const StepPlan::Output>;

// The rows and their embeddings.
void StageRows(const ModelSpec& spec, const Program& program, const StepPlan& step);

// Brings the host's page table up to date, and returns the entries that have changed.
Range StagePages(const Program& program, const StepPlan::Run& run);

// Fills in the host's table of the rings, and returns the number of its entries.
size_t StageRings(const Program& program);

// The outputs from `first` on that the head takes at once.
Outputs HeadBatch(const Capacity& capacity, const StepPlan& step, size_t first);

// What the candidates op needs for those, in this die's share of the vocabulary.
void StageOutputs(const Program& program, Outputs outputs);

}  // namespace tandem

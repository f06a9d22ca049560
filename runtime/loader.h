// Brings a die's share of the weights from the mapped file to the die, a bounded piece at a time.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/backend.h"
#include "runtime/plan/program.h"

namespace tandem {

// What `loaded` is told over a whole LoadWeights.
size_t BytesToLoad(const Program& program);

absl::Status LoadWeights(const ModelSpec& spec, const Program& program, Backend& backend,
                         absl::FunctionRef<void(size_t bytes)> loaded);

// Has the system read a tensor that stays in its mapped file.
void PageIn(const Tensor& tensor);

}  // namespace tandem

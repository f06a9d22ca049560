// Streaming: cutting a decode product between the die that stores its weights and a die that helps.
#pragma once

#include <optional>

#include "kernels/base/arena.h"
#include "kernels/ops.h"
#include "runtime/plan/placement.h"

namespace tandem {

// The owner sends its inputs, both run their op, and the helper sends its outputs back.
struct Handoff {
  struct Side {
    Op op;
    Message inputs;
    Message outputs;
  };
  Side owner;
  Side helper;
};

// Empty if the op stays whole. The helper's copies of `rows` rows of activations come from its `arena`,
// and are taken whatever `streaming` says, so that sizes do not depend on it.
std::optional<Handoff> HandOff(const Op& op, const Streaming& streaming, int rows, Arena& arena);

}  // namespace tandem

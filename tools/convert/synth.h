#pragma once

#include "models/checkpoint.h"

namespace tandem {

inline constexpr int kSynthLayers = 40;

// A model of Qwen3.5-35B-A3B's shape whose rows are made on demand from a fixed seed. Its large matrices
// have `type`; routers and the delta rule's two small projections are F32.
Checkpoint SynthesizeModel(int layers, DType type);

}  // namespace tandem

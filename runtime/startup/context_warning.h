// The warning of a context beyond the model's own, for a run and for its plan.
#pragma once

#include <spdlog/spdlog.h>

#include "models/spec.h"

namespace tandem {

inline void WarnOfLongContext(const ModelSpec& spec, int context) {
  if (context > spec.context)
    spdlog::warn("the model was trained for {} tokens; expect poor text beyond them", spec.context);
}

}  // namespace tandem

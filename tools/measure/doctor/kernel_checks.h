// Runs a tiny model on a die and on the reference, and compares them op by op. Each result is then replaced
// by the reference's, so a wrong kernel fails only its own check, and no error builds up.
#pragma once

#include <string>
#include <vector>

#include "runtime/config.h"
#include "runtime/startup/hooks.h"
#include "tools/convert/tiny_model.h"
#include "tools/measure/doctor/exercise.h"
#include "tools/measure/doctor/finding.h"

namespace tandem::doctor {

struct KernelCase {
  std::string check;
  TinyModel model;
  std::vector<std::string> subjects;  // The results that count: of a weight type, or of another kind of op.
  DType kv = DType::kF32;
  int chunk = kUsualChunk;
  bool also_fast = false;    // Under --math fast too.
  bool every_shape = false;  // On GPUs, in each launch shape that tuning may choose too.
};

std::vector<KernelCase> KernelCases();

// On each GPU of config.dies in turn, or on one of its CPU dies or partitions.
Finding CheckKernels(const KernelCase& test, const RunConfig& config, const Hooks& hooks = {});

}  // namespace tandem::doctor

#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace tandem {

// The builds of the CPU kernels. A processor that runs one runs all before it.
enum class InstructionSet : uint8_t {
  kPortable,  // Any processor.
  kAvx,       // Sandy Bridge and Ivy Bridge.
  kAvx2,      // With FMA and F16C: Haswell, Zen and later.
};

InstructionSet BestInstructionSet();

struct CpuOptions {
  int index = 0;    // This die's number, for its name.
  int dies = 1;     // How many dies share the machine's memory.
  int threads = 1;  // Counting the one that calls the backend.
  Math math = Math::kFast;
  InstructionSet instructions = BestInstructionSet();
  // Its ops come with another die's work between them, which its threads wait out awake.
  bool bursts = false;
};

// A die made of host threads. Ops are done when Run returns; results do not depend on `threads`.
absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const CpuOptions& options);

// The name and the rates of such a die, without its free memory; and the memory that its ops need.
DieInfo DescribeCpuDie(const CpuOptions& options);
const Footprint& CpuFootprint();

// Processors that this process may use, after affinity masks and container quotas.
int UsableProcessors();

}  // namespace tandem

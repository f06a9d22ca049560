// Reads what a kernel needs from the machine code that nvcc embeds in an object file.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace tandem::fake {

struct KernelFacts {
  std::vector<size_t> parameters;  // Their sizes.
  size_t parameter_bytes = 0;      // With the gaps between them.
  size_t shared_bytes = 0;         // Static.
  int registers = 0;               // Per thread.
  int max_threads = 1024;          // From __launch_bounds__.
};

// By mangled name, for the oldest architecture in the fat binary that __cudaRegisterFatBinary was given.
// Empty if that holds no uncompressed machine code.
std::map<std::string, KernelFacts> ReadKernels(const void* fat_binary_wrapper);

}  // namespace tandem::fake

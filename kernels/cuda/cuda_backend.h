// The CUDA backend's face to the rest of the program. It needs no CUDA header.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace tandem {

struct GpuInfo {
  int ordinal = 0;
  std::string name;
  int capability = 0;  // 37 for a K80.
  size_t total_bytes = 0;
  int board = 0;            // Dies of one board have the same number.
  std::string pci_address;  // "0000:04:00.0".
  bool has_code = false;    // Whether this build has kernels that it can run.
};

// kUnavailable, with the reason, if there is no driver or no GPU.
absl::StatusOr<std::vector<GpuInfo>> ListGpus();

struct CudaOptions {
  std::vector<int> devices;
  bool partition = false;  // Make two dies of disjoint multiprocessors of the one device.
  int partition_sms = 0;   // Multiprocessors in each; 0 is half of them.
  Math math = Math::kFast;
  int newest_architecture =
      std::numeric_limits<int>::max();  // Run only what such a card would; 37 for a K80.
  bool managed = false;                 // Weights go in unified memory.
  bool watchdog = false;                // Treat the dies as if they drove a display.
  int launch_choice = 0;  // Above 0, every op takes this one of its launch shapes, counted round.
};

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> CreateCudaBackends(const CudaOptions& options);

}  // namespace tandem

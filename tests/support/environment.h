// The environment variables that steer the unit tests.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <string>

#include "absl/status/status.h"

namespace tandem {

inline std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline bool GpuRequired() { return Environment("TANDEM_REQUIRE_GPU") == "1"; }
inline bool SlowTestsWanted() { return Environment("TANDEM_TEST_FULL") == "1"; }

// TANDEM_TEST_KERNELS is a value of --kernels.
inline int NewestArchitectureWanted() {
  const std::map<std::string, int> known = {
      {"", 255}, {"auto", 255}, {"kepler", 37}, {"volta", 70}, {"turing", 75}};
  return known.at(Environment("TANDEM_TEST_KERNELS"));
}

// Marks the test as skipped or failed, for the error that kept it from setting up `gpus` GPUs (two
// partitions are one). Only what is unavailable is skipped, and if a GPU is required, only what needs two.
inline void GiveUp(const absl::Status& status, int gpus) {
  const bool required = gpus == 0 || (gpus == 1 && GpuRequired());
  if (absl::IsUnavailable(status) && !required) GTEST_SKIP() << status.message();
  FAIL() << status;
}

}  // namespace tandem

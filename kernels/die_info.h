// What the planner knows of a die. It may be a real one, or a profile of a card that is not here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tandem {

enum class DieKind : uint8_t { kCpu, kCuda, kPartition };

enum class Math : uint8_t {
  kFast,   // May round activations, by no more than to 8 bits, where the weights are not F32.
  kExact,  // Activations and sums stay in float32.
};

struct DieInfo {
  DieKind kind = DieKind::kCpu;
  std::string name;           // For people: "Tesla K80 (cuda:1)".
  size_t free_bytes = 0;      // What other programs have left, before `overhead_bytes`.
  size_t overhead_bytes = 0;  // What the driver's context, cuBLAS and loading take, whatever the model.
  bool can_page = false;      // Managed memory may exceed the die's.
  bool has_watchdog = false;  // It drives a display, so the driver ends any kernel that runs for seconds.
  int prefill_rows = 0;       // The prompt chunk that keeps it busy.

  // Rough rates from the die's attributes, for predictions.
  double read_gb_per_s = 0;
  double launch_us = 0;  // Added by each kernel.
  double prefill_tflops = 0;
  int multiprocessors = 0;  // Of a GPU, as are the rest.
  double gigahertz = 0;
  bool tensor_cores = false;  // Our kernels use them, as from Turing on.
  bool half_blas = false;     // cuBLAS does, as from Volta on.
  bool exact = false;         // Under Math::kExact.
  int launch_choices = 0;     // The most ways to launch an op that tuning chooses among.

  // Leaves the arithmetic that `math` allows, in the code of an `architecture` such as 37 or 90.
  void LimitArithmetic(Math math, int architecture) {
    exact = math == Math::kExact;
    half_blas &= !exact && architecture >= 70;
    tensor_cores &= !exact && architecture >= 75;
  }

  // Each multiprocessor has four schedulers. Kepler's can issue two at once, which is not counted on.
  double instructions_per_us() const { return 4e3 * multiprocessors * gigahertz; }
};

}  // namespace tandem

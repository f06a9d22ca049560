#include "runtime/plan/memory.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/plan/lower.h"

namespace tandem {
namespace {

constexpr int kDefaultContextLimit = 32768;
constexpr int kSmallestContext = 256;
constexpr int kSmallestChunk = 128;

struct Planner {
  const ModelSpec& spec;
  const Placement& placement;
  const std::vector<DieBudget>& dies;

  // Describes the first die that is too small, if any is.
  std::optional<std::string> Shortfall(Capacity capacity) const {
    capacity.prefill_rows = std::min(capacity.prefill_rows, capacity.context);
    for (int die = 0; die < placement.dies(); ++die) {
      const Regions<size_t> bytes = Lower(spec, placement, die, capacity, *dies[die].footprint).bytes;
      // Two slots for each other die's part of a chunk.
      const size_t inbox = sizeof(float) * capacity.prefill_rows * spec.width * 2 * (placement.dies() - 1);
      const size_t total = bytes.weights + bytes.caches + bytes.work + inbox;
      if (total <= dies[die].info.free_bytes) continue;
      return absl::StrFormat(
          "%s has %d MiB free and needs %d MiB (weights %d, caches for %d tokens %d, work %d)",
          dies[die].info.name, dies[die].info.free_bytes >> 20, (total >> 20) + 1, bytes.weights >> 20,
          capacity.context, bytes.caches >> 20, (bytes.work + inbox) >> 20);
    }
    return std::nullopt;
  }

  // The largest multiple of kSmallestContext that fits, up to capacity.context; 0 if none does.
  int LargestContext(Capacity capacity) const {
    int fits = 0;
    int too_large = capacity.context / kSmallestContext + 1;
    while (too_large - fits > 1) {
      const int middle = (fits + too_large) / 2;
      capacity.context = middle * kSmallestContext;
      (Shortfall(capacity) ? too_large : fits) = middle;
    }
    return fits * kSmallestContext;
  }
};

}  // namespace

absl::StatusOr<Capacity> FitCapacity(const ModelSpec& spec, const Placement& placement,
                                     const RunConfig& config, const std::vector<DieBudget>& dies) {
  const Planner planner = {spec, placement, dies};
  Capacity capacity;
  capacity.context = config.context > 0 ? config.context : std::min(spec.context, kDefaultContextLimit);
  capacity.sequences = config.sequences;
  capacity.prefill_rows = config.chunk > 0 ? config.chunk : dies[0].info.prefill_rows;
  capacity.cache_type = config.kv.value_or(config.math == Math::kExact ? DType::kF32 : DType::kF16);

  // A smaller chunk only costs some speed, so it gives way before the context does.
  while (config.chunk == 0 && capacity.prefill_rows > kSmallestChunk && planner.Shortfall(capacity)) {
    capacity.prefill_rows /= 2;
  }
  if (const std::optional<std::string> shortfall = planner.Shortfall(capacity)) {
    const int largest = planner.LargestContext(capacity);
    if (largest == 0 || config.context > 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the model does not fit: ", *shortfall, ". ",
                       largest > 0 ? absl::StrCat("The largest context that fits is --ctx ", largest)
                                   : "Use more dies with --scheme tp, or a smaller file of the model"));
    }
    capacity.context = largest;
  }
  capacity.prefill_rows = std::min(capacity.prefill_rows, capacity.context);
  return capacity;
}

}  // namespace tandem

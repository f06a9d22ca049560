// The router's choice, by one warp. Every product of an expert waits for it, so few steps depend on each
// other.
#pragma once

#include "kernels/cuda/device/device.cuh"

namespace tandem::cuda {

// A whole warp calls each of these. Its lanes hold a list, the best first.
struct Ranked {
  uint32_t key;  // The OrderKey of a logit, or 0 for none.
  int expert;

  TANDEM_DEVICE bool Beats(Ranked other) const {
    return key > other.key || (key == other.key && expert < other.expert);
  }

  TANDEM_DEVICE Ranked From(int lane) const {
    return {__shfl_sync(kAllLanes, key, lane), __shfl_sync(kAllLanes, expert, lane)};
  }

  // For lanes whose experts rise.
  TANDEM_DEVICE Ranked Sorted() const {
    const int lane = LaneId();
    int rank = 0;
#pragma unroll
    for (int other = 0; other < kWarp; ++other)
      rank += __shfl_sync(kAllLanes, key, other) > key - (other < lane && key > 0 ? 1 : 0);
    uint32_t holders = kAllLanes;  // Of the rank that is this lane's number.
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2)
      holders &= __ballot_sync(kAllLanes, (rank & bit) != 0) ^ ((lane & bit) != 0 ? 0 : kAllLanes);
    const Ranked sorted = From(__ffs(static_cast<int>(holders)) - 1);
    return holders != 0 ? sorted : Ranked{};
  }

  TANDEM_DEVICE void Insert(Ranked added) {
    const Ranked better = From(LaneId() - 1);
    if (added.Beats(*this)) *this = LaneId() > 0 && added.Beats(better) ? better : added;
  }

  // The softmax over the first `used`, times each expert's scale if there are any.
  TANDEM_DEVICE ExpertChoice Weighted(int used, const float* scales) const {
    const float top = FromOrderKey(From(0).key);
    const float weight = LaneId() < used ? __expf(FromOrderKey(key) - top) : 0;
    return {expert, __fdividef(weight, WarpSum(weight)) *
                        (scales != nullptr && LaneId() < used ? scales[expert] : 1)};
  }
};

// A lane's eight of the logits that a warp takes at once.
struct Logits {
  static constexpr int kPerLane = 8;
  static constexpr int kPerWarp = kPerLane * kWarp;
  float values[kPerLane];

  static TANDEM_DEVICE Logits From(float4 low, float4 high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  TANDEM_DEVICE float Of(int expert) const {
    float found = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float value = __shfl_sync(kAllLanes, values[i], expert / kPerLane);
      found = expert % kPerLane == i ? value : found;
    }
    return found;
  }

  // Zeros past the last expert.
  static TANDEM_DEVICE Logits Load(const float* logits, int first, int experts) {
    const int own = first + LaneId() * kPerLane;
    return From(LoadFour(logits, own, experts), LoadFour(logits, own + 4, experts));
  }
};

// In fewer steps, given a warp's maximum in one instruction. An expert's number takes the place of the
// last eight bits of its key, so this gives up, with a key of 0, if those bits might matter.
TANDEM_DEVICE Ranked ChooseQuickly([[maybe_unused]] const Logits& logits, [[maybe_unused]] int experts,
                                   [[maybe_unused]] int used) {
#if __CUDA_ARCH__ >= 900
  constexpr int kCount = Logits::kPerLane;
  constexpr uint32_t kNumber = Logits::kPerWarp - 1;
  const int lane = LaneId();
  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int expert = lane * kCount + i;
    keys[i] = expert < experts ? (OrderKey(logits.values[i]) & ~kNumber) | expert : 0;
  }
  // Batcher's sorting network.
#pragma unroll
  for (int sorted = 1; sorted < kCount; sorted *= 2) {
#pragma unroll
    for (int distance = sorted; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i + distance < kCount; ++i) {
        if (((i & distance) != 0) != (distance < sorted) || i / (2 * sorted) != (i + distance) / (2 * sorted))
          continue;
        const uint32_t low = min(keys[i], keys[i + distance]);
        keys[i] = max(keys[i], keys[i + distance]);
        keys[i + distance] = low;
      }
    }
  }
  uint32_t own = 0;
#pragma unroll 3
  for (int rank = 0; rank <= used; ++rank) {
    const uint32_t best = __reduce_max_sync(kAllLanes, keys[0]);
    const bool taken = keys[0] == best;
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = !taken ? keys[i] : (i + 1 < kCount ? keys[i + 1] : 0);
    if (rank == lane) own = best;
  }
  const bool is_close = (own ^ __shfl_down_sync(kAllLanes, own, 1)) <= kNumber;
  const int expert = static_cast<int>(own & kNumber);
  const uint32_t key = OrderKey(logits.Of(expert));
  if (!__any_sync(kAllLanes, lane < used && is_close)) return {key, expert};
#endif
  return {};
}

// Lane i below `used` gets the i-th choice; the lower index wins a tie. The list starts as the best of each
// lane's eight logits, which leaves one or two to insert.
TANDEM_DEVICE Ranked ChooseExperts(const float* all_logits, int experts, int used, bool quickly) {
  constexpr int kPerLane = Logits::kPerLane;
  Ranked list = {};
#pragma unroll 1
  for (int first = 0; first < experts; first += kPerLane * kWarp) {
    const int own = first + LaneId() * kPerLane;
    const Logits logits = Logits::Load(all_logits, first, experts);
    if (kCanOverlap && quickly && experts <= Logits::kPerWarp) {
      list = ChooseQuickly(logits, experts, used);
      if (__any_sync(kAllLanes, list.key != 0)) break;
    }
    uint32_t keys[kPerLane];
    Ranked best = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = own + i < experts ? OrderKey(logits.values[i]) : 0;
      if (keys[i] > best.key) best = {keys[i], own + i};
    }
    if (first == 0) list = best.Sorted();
    const uint32_t least = max(list.From(used - 1).key, 1U);
    uint32_t pending = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      pending |= keys[i] >= least && (first > 0 || own + i != best.expert) ? 1U << i : 0;
#pragma unroll 1
    for (uint32_t lanes; (lanes = __ballot_sync(kAllLanes, pending != 0)) != 0;) {
      const int from = __ffs(static_cast<int>(lanes)) - 1;
      Ranked next = {};
#pragma unroll
      for (int i = kPerLane - 1; i >= 0; --i)
        next = (pending >> i & 1) != 0 ? Ranked{keys[i], own + i} : next;
      list.Insert(next.From(from));
      if (LaneId() == from) pending &= pending - 1;
    }
  }
  return list;
}

}  // namespace tandem::cuda

// The router's choice, by one warp. Every product of an expert waits for it, so few steps depend on each
// other.
#pragma once

#include "kernels/cuda/device.cuh"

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

  // The softmax over the first `used`.
  TANDEM_DEVICE ExpertChoice Weighted(int used) const {
    const float top = FromOrderKey(From(0).key);
    const float weight = LaneId() < used ? __expf(FromOrderKey(key) - top) : 0;
    return {expert, __fdividef(weight, WarpSum(weight))};
  }
};

// Lane i below `used` gets the i-th choice; the lower index wins a tie. The list starts as the best of each
// lane's eight logits, which leaves one or two to insert.
TANDEM_DEVICE Ranked ChooseExperts(const float* logits, int experts, int used) {
  constexpr int kPerLane = 8;
  Ranked list = {};
#pragma unroll 1
  for (int first = 0; first < experts; first += kPerLane * kWarp) {
    const int own = first + LaneId() * kPerLane;
    const float4 low = LoadFour(logits, own, experts);
    const float4 high = LoadFour(logits, own + 4, experts);
    const float values[kPerLane] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t keys[kPerLane];
    Ranked best = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = own + i < experts ? OrderKey(values[i]) : 0;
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

// The element-wise steps that are folded into products, and the router's choice.
#pragma once

#include "kernels/cuda/device.cuh"

namespace tandem::cuda {

TANDEM_DEVICE float RmsScale(float squares, int count, float eps) {
  return rsqrtf(fmaf(squares, Reciprocal(static_cast<float>(count)), eps));
}

// The norm's weights that go with four columns under kGatedHeadNorm, and with those a multiple of 128 on.
TANDEM_DEVICE float4 HeadWeight(Input::Kind kind, const Input& input, int col) {
  if (kind != Input::kGatedHeadNorm) return {};
  return __ldcg(reinterpret_cast<const float4*>(input.weight + (col & (input.head_dim - 1))));
}

// Four columns of an Input, without kRmsNorm's division, which needs the whole row. `factor` is the gate or,
// under kRmsNorm, the weight. A whole warp calls this, for adjacent columns.
TANDEM_DEVICE float4 ApplyInput(Input::Kind kind, const Input& input, float4 x, float4 factor,
                                float4 head_weight) {
  if (kind == Input::kPlain) return x;
  if (kind == Input::kRmsNorm) return x * factor;
  const float4 gated = x * float4{Silu(factor.x), Silu(factor.y), Silu(factor.z), Silu(factor.w)};
  if (kind == Input::kSwiGlu) return gated;
  const int lanes = input.head_dim >> 2;
  const float squares = lanes == kWarp ? WarpSum(Dot(x, x)) : WarpSum(Dot(x, x), lanes);
  return gated * head_weight * RmsScale(squares, input.head_dim, input.eps);
}

// A whole block calls this, for an input of `cols` columns.
TANDEM_DEVICE void PrefetchWeights(const Input& input, int cols) {
  const int floats = input.kind == Input::kRmsNorm ? cols : input.head_dim;
  const int first = static_cast<int>(threadIdx.x) * 16;
  if (input.weight != nullptr && first < floats) PrefetchToL2(input.weight + first);
}

template <int kPerLane>
TANDEM_DEVICE ExpertChoice ChooseAmong(const float* logits, int experts, int used) {
  const int lane = LaneId();
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = i * kWarp + lane < experts ? OrderKey(__ldcg(logits + i * kWarp + lane)) : 0;
  }
  uint32_t my_key = 0;
  int my_expert = 0;
#pragma unroll 1
  for (int slot = 0; slot < used; ++slot) {
    // A tournament, in which the lower index wins a tie.
    uint32_t bests[kPerLane];
    uint32_t inverted[kPerLane];  // The largest inverted index is the lowest index.
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      bests[i] = keys[i];
      inverted[i] = ~(i * kWarp);
    }
#pragma unroll
    for (int distance = 1; distance < kPerLane; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kPerLane; i += 2 * distance) {
        inverted[i] = bests[i + distance] > bests[i] ? inverted[i + distance] : inverted[i];
        bests[i] = max(bests[i], bests[i + distance]);
      }
    }
    const uint32_t best = WarpMax(bests[0]);
    const int expert = static_cast<int>(~WarpMax(bests[0] == best ? inverted[0] - lane : 0));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarp == expert - lane ? 0 : keys[i];
    my_key = slot == lane ? best : my_key;
    my_expert = slot == lane ? expert : my_expert;
  }
  const float top = FromOrderKey(__shfl_sync(kAllLanes, my_key, 0));
  const float weight = lane < used ? __expf(FromOrderKey(my_key) - top) : 0;
  return {my_expert, __fdividef(weight, WarpSum(weight))};
}

// A whole warp calls this; lane i below `used` gets the i-th choice. Up to 1024 experts.
TANDEM_DEVICE ExpertChoice ChooseExperts(const float* logits, int experts, int used) {
  return experts <= 8 * kWarp ? ChooseAmong<8>(logits, experts, used)
                              : ChooseAmong<32>(logits, experts, used);
}

}  // namespace tandem::cuda

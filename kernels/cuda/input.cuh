// The element-wise steps that are folded into products, and the router's choice.
#pragma once

#include "kernels/cuda/device.cuh"

namespace tandem::cuda {

// Four columns of an Input. Loading is apart from using, so that several loads can be in flight.
struct InputFour {
  float4 x;
  float4 factor;  // The gate; under kRmsNorm, the weight.

  // `x_row` and `gate_row` stand for input.x and input.gate at one row.
  TANDEM_DEVICE void Load(const Input& input, const float* x_row, const float* gate_row, int col, int cols) {
    x = LoadFour(x_row, col, cols);
    if (input.kind != Input::kPlain)
      factor = LoadFour(input.kind == Input::kRmsNorm ? input.weight : gate_row, col, cols);
  }

  // All but kRmsNorm's division, which needs the whole row. A whole warp calls this, for adjacent columns.
  TANDEM_DEVICE float4 Apply(const Input& input, int col) const {
    if (input.kind == Input::kPlain) return x;
    if (input.kind == Input::kRmsNorm) return x * factor;
    const float4 gated = x * float4{Silu(factor.x), Silu(factor.y), Silu(factor.z), Silu(factor.w)};
    if (input.kind == Input::kSwiGlu) return gated;
    const float4 weight = __ldg(reinterpret_cast<const float4*>(input.weight + (col & (input.head_dim - 1))));
    return gated * weight * RmsScale(WarpSum(Dot(x, x), input.head_dim / 4), input.head_dim, input.eps);
  }

  static TANDEM_DEVICE float RmsScale(float squares, int count, float eps) {
    return rsqrtf(__fdividef(squares, static_cast<float>(count)) + eps);
  }
};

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
  for (int slot = 0; slot < used; ++slot) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    best = WarpMax(best);
    uint32_t inverted = 0;  // The largest inverted index is the lowest index.
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) inverted = keys[i] == best ? ~(i * kWarp + lane) : inverted;
    const int expert = static_cast<int>(~WarpMax(inverted));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarp + lane == expert ? 0 : keys[i];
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

// The element-wise steps that are folded into products.
#pragma once

#include "kernels/cuda/device/device.cuh"

namespace tandem::cuda {

TANDEM_DEVICE float RmsScale(float squares, int count, float eps) {
  return rsqrtf(fmaf(squares, Reciprocal(static_cast<float>(count)), eps));
}

// The norm's weights that go with four columns under kGatedHeadNorm, and with those a multiple of 128 on.
TANDEM_DEVICE float4 HeadWeight(Input::Kind kind, const Input& input, int col) {
  if (kind != Input::kGatedHeadNorm) return {};
  return __ldg(reinterpret_cast<const float4*>(input.weight + (col & (input.head_dim - 1))));
}

// Under kGatedHeadNorm, turns the squares of four columns into those of their head. A whole warp calls this,
// for adjacent columns.
template <int kCount>
TANDEM_DEVICE void SumOverHeads(Input::Kind kind, const Input& input, float (&squares)[kCount]) {
  if (kind != Input::kGatedHeadNorm) return;
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& sum : squares) {
      const float other = __shfl_xor_sync(kAllLanes, sum, distance);
      if (distance * 4 < input.head_dim) sum += other;
    }
  }
}

// The kinds that are x times a function of the gate, and no more. A `kind` of kSwiGlu below stands for all
// three.
constexpr bool IsGlu(Input::Kind kind) {
  return kind == Input::kSwiGlu || kind == Input::kGeGlu || kind == Input::kClampedSwiGlu;
}

// One of the other two. The tanh form of GELU is g * sigmoid(2 * sqrt(2 / pi) * (g + 0.044715 * g^3)).
TANDEM_DEVICE float OtherGlu(Input::Kind kind, float x, float gate) {
  const bool clamps = kind == Input::kClampedSwiGlu;
  if (clamps) {
    gate = gate > 7 ? 7 : gate;
    x = (fabsf(x) > 7 ? copysignf(7, x) : x) + 1;
  }
  return x * gate * Sigmoid(gate * (clamps ? 1.702F : fmaf(0.0713548163F * gate, gate, 1.5957691216F)));
}

// Four columns of an Input, without kRmsNorm's division, which needs the whole row. `factor` is the gate or,
// under kRmsNorm, the weight.
TANDEM_DEVICE float4 ApplyInput(Input::Kind kind, const Input& input, float4 x, float4 factor,
                                float4 head_weight, float head_squares) {
  if (kind == Input::kPlain) return x;
  if (kind == Input::kRmsNorm) return x * factor;
  if (IsGlu(kind) && input.kind != Input::kSwiGlu) {
    return {OtherGlu(input.kind, x.x, factor.x), OtherGlu(input.kind, x.y, factor.y),
            OtherGlu(input.kind, x.z, factor.z), OtherGlu(input.kind, x.w, factor.w)};
  }
  const float4 gated = x * float4{Silu(factor.x), Silu(factor.y), Silu(factor.z), Silu(factor.w)};
  if (kind == Input::kSwiGlu) return gated;
  return gated * head_weight * RmsScale(head_squares, input.head_dim, input.eps);
}

}  // namespace tandem::cuda

// The element-wise steps that are folded into products.
#pragma once

#include "kernels/cuda/device.cuh"

namespace tandem::cuda {

TANDEM_DEVICE float RmsScale(float squares, int count, float eps) {
  return rsqrtf(fmaf(squares, Reciprocal(static_cast<float>(count)), eps));
}

// The norm's weights that go with four columns under kGatedHeadNorm, and with those a multiple of 128 on.
TANDEM_DEVICE float4 HeadWeight(Input::Kind kind, const Input& input, int col) {
  if (kind != Input::kGatedHeadNorm) return {};
  return __ldg(reinterpret_cast<const float4*>(input.weight + (col & (input.head_dim - 1))));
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

// Brings the norm's weights to the multiprocessor's own cache, since reads of one line by all blocks queue up
// in the shared one. A whole block calls this, for an input of `cols` columns.
TANDEM_DEVICE void PrefetchWeights(const Input& input, int cols) {
  const int floats = input.kind == Input::kRmsNorm ? cols : input.head_dim;
  const int first = static_cast<int>(threadIdx.x) * 8;
  if (input.weight != nullptr && first < floats) PrefetchToL1(input.weight + first);
}

}  // namespace tandem::cuda

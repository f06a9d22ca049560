// A slab's weights as halves, for tensor cores.
//
// Codes four columns apart are the cheapest to pair, so each eight columns go in the order 0 4 1 5 2 6 3 7.
// In memory, the eights of a row of a slab are dealt out in turn from its four lanes (EightAt). Inputs are
// ordered alike, and a product does not care.
#pragma once

#include "kernels/cuda/device/tensor_core.cuh"
#include "kernels/cuda/formats/formats.cuh"

namespace tandem::cuda {

// Where a slab's eight columns from `col` on lie, in eights.
TANDEM_DEVICE int EightAt(int col) { return col % kLaneCols / 8 * 4 + col / kLaneCols; }

TANDEM_DEVICE uint4 PackEight(float4 low, float4 high) {
  return {PackHalves(low.x, high.x), PackHalves(low.y, high.y), PackHalves(low.z, high.z),
          PackHalves(low.w, high.w)};
}

// Eight columns of a row, from two lanes `distance` apart that hold four in each half of a slab. The first
// lane gets those of the first half.
struct Eight {
  float4 low, high;

  static TANDEM_DEVICE Eight Swapped(const float4 (&halves)[2], int lane, int distance) {
    const bool second = (lane & distance) != 0;
    const float4 kept = second ? halves[1] : halves[0];
    const float4 given = second ? halves[0] : halves[1];
    const auto swap = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    const float4 taken = {swap(given.x), swap(given.y), swap(given.z), swap(given.w)};
    return {second ? taken : kept, second ? kept : taken};
  }
};

// For each of two codes, the 16 bits that start with the byte in which it does.
TANDEM_DEVICE uint32_t PairOfBytes(CodeBits low, CodeBits high) {
  const auto two = [](int byte) { return byte | (byte % 4 < 3 ? byte + 1 : byte) << 4; };
  return __byte_perm(low.word, high.word, two(low.first / 8) | two(4 + high.first / 8) << 8);
}

// Two codes less their zero, exactly. Each is masked where it lies in a half's fraction, under the exponent
// that makes its lowest bit worth 1.
template <int kBits, int kZero>
TANDEM_DEVICE uint32_t CodePair(CodeBits low, CodeBits high) {
  uint32_t mask = 0;
  uint32_t exponents = 0;
  uint32_t zeros = 0;
  const auto place = [&](CodeBits& code, int half) {
    if (code.first % 8 + kBits > 10) code = code.MovedTo(code.first / 8 * 8);
    const int bit = code.first % 8;
    mask |= ((1U << kBits) - 1) << bit << 16 * half;
    exponents |= (25U - bit) << 10 << 16 * half;
    zeros |= static_cast<uint32_t>(kZero) << bit << 16 * half;
  };
  place(low, 0);
  place(high, 1);
  return MaskedHalves(PairOfBytes(low, high), mask, exponents, exponents | zeros);
}

// Eight weights from `col` on of the lane's upper or lower row, times kHalfWeightFactor.
template <typename Type>
TANDEM_DEVICE uint4 HalfWeights(const Packed<Type>& weights, int row, int col) {
  using Side = typename Type::Side;
  constexpr float kFactor = Side::kUnit * kHalfWeightFactor;
  constexpr uint32_t kMinusZeros = 0x80008000U;
  const Scales scales = Side::Decode(weights.side);
  const int sub = col / Side::kSubCols;
  const float scale = kFactor * scales.outer[row] * scales.inner[row][sub];
  const float offset = -kFactor * scales.outer_min[row] * scales.inner_min[row][sub];
  const auto pair = [&](int at) {
    const uint32_t codes = CodePair<(Type::kStepBits > 0 ? Type::kStepBits : 8), Type::kZero>(
        weights.Find(row, at), weights.Find(row, at + 4));
    return FmaHalves(codes, PackHalves(scale, scale),
                     Side::kHasMin ? PackHalves(offset, offset) : kMinusZeros);
  };
  return {pair(col), pair(col + 1), pair(col + 2), pair(col + 3)};
}

template <typename Type>
TANDEM_DEVICE uint4 HalfWeights(const Plain<Type>& weights, int row, int col) {
  const float4 low = weights.Weights(row, col);
  return PackEight(low * kHalfWeightFactor, weights.Weights(row, col + 4) * kHalfWeightFactor);
}

}  // namespace tandem::cuda

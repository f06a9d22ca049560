// The matvec's inputs in shared memory, as floats or as halves, and their products with a lane's codes.
//
// Either way a code is masked in place, which makes it a denormal, and the input has been scaled to undo that
// place. Each form has a Store, which a whole warp calls with four columns of each half of a slab. The rest
// is a lane's view of kInputs slabs, one after the other.
#pragma once

#include <type_traits>

#include "kernels/cuda/formats/halves.cuh"
#include "kernels/cuda/matvec/matvec_job.h"

namespace tandem::cuda::matvec {

constexpr int kStagedBytes = kSlabPitch * sizeof(float);

template <typename T>
TANDEM_DEVICE const T* Skip(const T* from, int bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(from) + bytes);
}

// One AND per weight, and one multiply-add per weight and input. The padding after a lane's 64 columns holds
// the sum of each 16 of them.
template <int kInputs>
struct FloatInputs {
  static constexpr int kDenormalExponent = 149;
  static constexpr int kInputExponent = 100;  // Keeps the products in the normal range.
  static constexpr int kLaneStride = 2;       // Between the threads that share a row.
  const float* x;                             // At the lane's first column.

  template <typename Format>
  static constexpr int Place(int col) {
    return col % Format::kWindow * Format::kStepBits;
  }

  static TANDEM_DEVICE void Store(const float4 (&values)[2], float4 unshift, float sum_factor, int lane,
                                  float* out) {
    float sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 value = values[half];
      *reinterpret_cast<float4*>(out + Padded(4 * lane) + half * kSlabPitch / 2) = value * unshift;
      sums[half] = value.x + value.y + (value.z + value.w);
    }
    const int group = (lane & 2) + (lane >> 4);
    out[group * kLanePitch + kLaneCols + (lane >> 2 & 3)] = SumEach<4>(sums) * sum_factor;
  }

  static TANDEM_DEVICE int Lane(int thread) { return SlabLane(thread); }
  static TANDEM_DEVICE FloatInputs Of(const float* staged, int lane) {
    return {staged + lane % 4 * kLanePitch};
  }
  TANDEM_DEVICE FloatInputs At(int bytes) const { return {Skip(x, bytes)}; }

  TANDEM_DEVICE float4 Sums(int input) const {
    return *reinterpret_cast<const float4*>(x + input * kSlabPitch + kLaneCols);
  }

  // Adds the products of 16 columns from `first` on, for the lane's upper and lower row.
  template <typename Format>
  TANDEM_DEVICE void Multiply(const Format& weights, int first, float (&dots)[kInputs][2]) const {
#pragma unroll
    for (int col = first; col < first + 16; col += 4) {
      const float4 codes[2] = {weights.Codes(0, col), weights.Codes(1, col)};
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const float4 four = *reinterpret_cast<const float4*>(x + input * kSlabPitch + col);
#pragma unroll
        for (int row = 0; row < 2; ++row) dots[input][row] = Dot(codes[row], four, dots[input][row]);
      }
    }
  }

  TANDEM_DEVICE float Finish(int /*input*/, float sum) const { return sum; }
};

// One AND for two weights, and tensor cores. Each lane has scales of its own, so its sums must stay apart: of
// a product's eight columns, 2t and 2t + 1 hold two inputs for lane t, and zeros for the other three.
template <int kInputs>
struct HalfInputs {
  static_assert(kInputs <= kMaxHalfGroup);
  static constexpr int kDenormalExponent = 24;
  static constexpr int kInputExponent = 0;
  static constexpr int kLaneStride = 1;

  // The padding gives each part of two inputs banks of its own.
  struct Part {
    uint4 eights[kLaneCols / 8];  // Each 16 columns are in the order 0 8 1 9 and so on.
    float sums[kLaneCols / 16];
    float divisor;  // Of the whole slab.
    float padding[15];
  };
  struct Staged {
    uint2 zeros[kWarp];  // A lane reads them in the banks where its part lies.
    Part parts[4];
  };
  static_assert(sizeof(Staged) == kStagedBytes);

  const Part* own;
  const uint4* column;  // What the lane gives the tensor cores.

  template <typename Format>
  static constexpr int Place(int col) {
    const int place = col * Format::kStepBits % 8;
    return place + Format::kStepBits <= 10 ? place : 0;
  }

  static TANDEM_DEVICE void Store(const float4 (&values)[2], float4 unshift, float sum_factor, int lane,
                                  float* out) {
    Staged& staged = *reinterpret_cast<Staged*>(out);
    const float largest = WarpLargest(fmaxf(Largest(values[0]), Largest(values[1])));
    const float divisor = PowerBelow(fminf(fmaxf(largest, 0x1p-60F), 0x1p120F)) * 0x1p-14F;
    const Eight eight = Eight::Swapped(values, lane, 2);
    const float4 scale = unshift * Reciprocal(divisor);
    const uint4 packed = PackEight(eight.low * scale, eight.high * scale);
    // The sums cancel a code's zero, so they are of what has been rounded.
    const auto both = [](uint32_t pair) { return HalfOf(pair, 0) + HalfOf(pair, 1); };
    const float sum =
        Dot({both(packed.x), both(packed.y), both(packed.z), both(packed.w)},
            {Reciprocal(unshift.x), Reciprocal(unshift.y), Reciprocal(unshift.z), Reciprocal(unshift.w)});
    Part& part = staged.parts[(lane & 2) + (lane >> 4)];
    part.eights[(lane >> 1 & 6) + lane % 2] = packed;
    staged.zeros[lane] = {};
    part.divisor = divisor;
    part.sums[lane >> 2 & 3] = WarpSum(sum, 2) * sum_factor;
  }

  static TANDEM_DEVICE int Lane(int thread) { return thread; }
  static TANDEM_DEVICE HalfInputs Of(const float* staged, int lane) {
    const auto* first = reinterpret_cast<const Staged*>(staged);
    const Part* own = first->parts + lane % 4;
    const uint4* zeros = Skip(reinterpret_cast<const uint4*>(first->zeros), lane % 4 * sizeof(Part) % 128);
    const uint4* column = lane / 8 == lane % 4 ? own->eights : zeros;
    return {own, Skip(column, kInputs > 1 ? lane / 4 % 2 * kStagedBytes : 0)};
  }
  TANDEM_DEVICE HalfInputs At(int bytes) const { return {Skip(own, bytes), Skip(column, bytes)}; }

  TANDEM_DEVICE float4 Sums(int input) const {
    return *reinterpret_cast<const float4*>(Skip(own, input * kStagedBytes)->sums);
  }

  template <typename Format>
  TANDEM_DEVICE void Multiply(const Format& weights, int first_col, float (&dots)[kInputs][2]) const {
    const auto fragment = [&](int col) {
      return uint4{Pair(weights, 0, col), Pair(weights, 1, col), Pair(weights, 0, col + 1),
                   Pair(weights, 1, col + 1)};
    };
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const uint4 fragments[2] = {fragment(first_col + 4 * eight), fragment(first_col + 4 * eight + 2)};
      const uint4 x = column[first_col / 8 + eight];
      float sums[4] = {dots[0][0], dots[kInputs - 1][0], dots[0][1], dots[kInputs - 1][1]};
      MultiplyHalves(sums, fragments[0], {x.x, x.y});
      MultiplyHalves(sums, fragments[1], {x.z, x.w});
#pragma unroll
      for (int i = 0; i < 2 * kInputs; ++i) dots[i / 2][i % 2] = sums[i % 2 * 2 + i / 2];
    }
  }

  TANDEM_DEVICE float Finish(int input, float sum) const {
    return sum * Skip(own, input * kStagedBytes)->divisor;
  }

 private:
  // The codes of `col` and of the column eight on, each at its Place in a half.
  template <typename Format>
  static TANDEM_DEVICE uint32_t Pair(const Format& weights, int row, int col) {
    constexpr uint32_t kMask = (1U << Format::kStepBits) - 1;
    const int place = Place<Format>(col);
    CodeBits low = weights.Find(row, col);
    CodeBits high = weights.Find(row, col + 8);
    if (low.first % 8 != high.first % 8 || low.first % 8 < place) {
      low = low.MovedTo(place);
      high = high.MovedTo(place);
    }
    return PairOfBytes(low, high) >> (low.first % 8 - place) & (kMask << place) * 0x10001U;
  }
};

template <DType kType, int kInputs, bool kHalves>
using InputsOf = std::conditional_t<kHalves && kHasTensorCores && HasLinearCodes(kType), HalfInputs<kInputs>,
                                    FloatInputs<kInputs>>;

}  // namespace tandem::cuda::matvec

// Decode's arithmetic: a warp multiplies a slab of weights by inputs that lie in shared memory.
//
// An input has the same bits however many share the slab.
#pragma once

#include "kernels/cuda/matvec/input.cuh"
#include "kernels/cuda/matvec/staged_inputs.cuh"

namespace tandem::cuda::matvec {

// A thread's place in its block. Read afresh for each phase of the kernel, so that the compiler cannot keep
// all that follows from it in registers through the hot loops.
struct Seat {
  int thread, lane, warp;
  TANDEM_DEVICE Seat() {
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    lane = thread & (kWarp - 1);
    warp = thread >> 5;
  }
};

template <int kInputs, template <int> class Inputs, typename Format, typename Store>
TANDEM_DEVICE void MultiplyCodes(const Format& weights, uint32_t own_unit, const Inputs<kInputs>& x,
                                 Store store) {
  using Side = typename Format::Side;
  static_assert(Format::kZero == 0 || !Side::kHasMin, "the staged sums serve one or the other");
  const Scales scales = Side::Decode(weights.side);
  float totals[kInputs][2] = {};
  float minima[kInputs][2] = {};
#pragma unroll
  for (int sub = 0; sub < kLaneCols / Side::kSubCols; ++sub) {
    float x_sums[kInputs];
    float dots[kInputs][2];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const float4 four = x.Sums(input);
      const float sixteens[4] = {four.x, four.y, four.z, four.w};
      x_sums[input] =
          Side::kSubCols == 16 ? sixteens[sub] : sixteens[sub % 2 * 2] + sixteens[sub % 2 * 2 + 1];
      dots[input][0] = dots[input][1] = Format::kZero != 0 ? x_sums[input] : 0;
    }
#pragma unroll
    for (int col = sub * Side::kSubCols; col < (sub + 1) * Side::kSubCols; col += 16)
      x.Multiply(weights, col, dots);
#pragma unroll
    for (int i = 0; i < 2 * kInputs; ++i) {
      const int input = i / 2;
      const int row = i % 2;
      totals[input][row] = fmaf(scales.inner[row][sub], dots[input][row], totals[input][row]);
      if constexpr (Side::kHasMin)
        minima[input][row] = fmaf(scales.inner_min[row][sub], x_sums[input], minima[input][row]);
    }
  }
#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
#pragma unroll
    for (int row = 0; row < 2 && !Side::kLoadsOneUnit; ++row) {
      float& total = totals[input][row];
      total *= scales.outer[row];
      if constexpr (Side::kHasMin) total = fmaf(-scales.outer_min[row], minima[input][row], total);
    }
    const float sum = SumEach<4, Inputs<kInputs>::kLaneStride>(totals[input]);
    store(input, x.Finish(input, Side::kLoadsOneUnit ? sum * HalfBits(own_unit) : sum));
  }
}

// Tells tools/checks, which counts the instructions per weight on a K80, whose loop this is.
template <int kInputs, DType kType>
TANDEM_DEVICE void MarkLoop() {
#if __CUDA_ARCH__ < 500
  asm volatile("pmevent.mask %0;" ::"n"(kInputs << 8 | static_cast<int>(kType)));
#endif
}

// A slab in a warp's registers; four rows of one, for float types. Multiply takes staged inputs, and
// calls store(input, sum) with the sum of the lane's row(), short of Team::result_factor. Several
// lanes have each row.
template <typename Format>
struct HeldSlab;

template <typename Type>
struct HeldSlab<Packed<Type>> {
  int lane;
  Packed<Type> weights;
  uint32_t own_unit = 0;

  TANDEM_DEVICE HeldSlab(int slab_lane, const uint32_t* table) : lane(slab_lane) { weights.table = table; }
  TANDEM_DEVICE int row() const { return lane / 4 + lane % 4 / 2 * 8; }

  TANDEM_DEVICE void Load(const std::byte* address, int /*row_pitch*/) {
    weights.Load(address, lane);
    if constexpr (Type::Side::kLoadsOneUnit)
      own_unit = reinterpret_cast<const Slab<Type>*>(address)->side.LoadUnit(lane);
  }

  template <typename Inputs, typename Store>
  TANDEM_DEVICE void Multiply(const Inputs& x, Store store) const {
    MultiplyCodes(weights, own_unit, x, store);
  }
};

template <typename Type>
struct HeldSlab<Plain<Type>> {
  int lane;
  typename Type::Four weights[kPlainRows][2] = {};

  TANDEM_DEVICE HeldSlab(int warp_lane, const uint32_t* /*table*/) : lane(warp_lane) {}
  TANDEM_DEVICE int row() const { return lane / (kWarp / kPlainRows); }
  TANDEM_DEVICE int first_col() const { return Padded(4 * lane); }

  TANDEM_DEVICE void Load(const std::byte* address, int row_pitch) {
#pragma unroll
    for (int row = 0; row < kPlainRows; ++row) {
      const auto* fours = reinterpret_cast<const typename Type::Four*>(address + row * row_pitch);
      weights[row][0] = __ldcs(fours + lane);
      weights[row][1] = __ldcs(fours + kWarp + lane);
    }
  }

  template <int kInputs, typename Store>
  TANDEM_DEVICE void Multiply(const float* x, Store store) const {
    float dots[kInputs][kPlainRows];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const float4 low = *reinterpret_cast<const float4*>(x + input * kSlabPitch);
      const float4 high = *reinterpret_cast<const float4*>(x + input * kSlabPitch + kSlabPitch / 2);
#pragma unroll
      for (int row = 0; row < kPlainRows; ++row)
        dots[input][row] = Dot(Type::Widen(weights[row][1]), high, Dot(Type::Widen(weights[row][0]), low));
    }
    float sums[kInputs];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) sums[input] = SumEach<kWarp>(dots[input]);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) store(input, sums[input]);
  }
};

// Turns the sum of a row's slabs into a row of the result.
struct Ending {
  float factor, norm, addend;

  // Both sums are taken in order.
  static TANDEM_DEVICE Ending Of(const Job& job, const Team& team, float squares, float addend) {
    const bool norms = job.input.kind == Input::kRmsNorm;
    return {team.result_factor, norms ? RmsScale(squares, job.parts[0].cols, job.input.eps) : 1, addend};
  }

  TANDEM_DEVICE float Apply(float sum) const { return sum * factor * norm + addend; }
};

// One for each row of a group.
template <int kGroup>
struct alignas(sizeof(float) * kGroup) Floats {
  float of[kGroup];
};

// Several loads are under way at once.
template <int kGroup, typename Load>
TANDEM_DEVICE Floats<kGroup> AddInOrder(Floats<kGroup> total, int count, Load load) {
  constexpr int kAtOnce = kGroup < 4 ? 8 : 4;
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
#pragma unroll
    for (int i = first; i < first + kAtOnce; ++i) {
      const Floats<kGroup> term = i < count ? load(i) : Floats<kGroup>{};
#pragma unroll
      for (int row = 0; row < kGroup; ++row) total.of[row] += term.of[row];
    }
  }
  return total;
}

}  // namespace tandem::cuda::matvec

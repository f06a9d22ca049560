// Brings what decode multiplies by to shared memory: slabs of input, and a type's table of codes.
#pragma once

#include "kernels/cuda/formats/table.cuh"
#include "kernels/cuda/matvec/slab_product.cuh"

namespace tandem::cuda::matvec {

// A whole block calls this.
TANDEM_DEVICE void CopyTable(const Team& team, uint32_t* table) {
  if (!team.has_table) return;
  WithFormat(team.type, [&](auto tag) { cuda::CopyTable(tag, table); });
}

// One slab of one input, before its element-wise step.
struct alignas(16) Source {
  const float* x;
  const float* factor;
  const float* weight;  // If parts lie side by side: its expert's, or the logit of the shared one.
  int cols;             // From here to the end of the row.
  bool shared;

  // Where parts are stacked.
  static TANDEM_DEVICE Source OfRow(const Job& job, int row, int slab) {
    const int col = slab * kSlabCols;
    const int at = row * job.parts[0].cols + col;
    const float* factor = job.input.kind == Input::kRmsNorm ? job.input.weight + col : job.input.gate + at;
    return {job.input.x + at, factor, nullptr, job.parts[0].cols - col, false};
  }

  // Where they lie side by side. `pair` is row * copies + copy, and `slab` counts within the copy.
  static TANDEM_DEVICE Source OfPair(const Job& job, const Part& part, bool shared, int pair, int slab) {
    const int at = pair * part.cols + slab * kSlabCols;
    return {part.x + at, part.gate + at, shared ? job.shared_logit + pair : &job.choices[pair].weight,
            part.cols - slab * kSlabCols, shared};
  }
};

// A whole warp calls this; a lane takes four columns of each half. Returns the sum of squares under kRmsNorm.
// It waits for the previous kernel as late as can be, and calls `meanwhile` with the input on its way.
template <bool kAligned, bool kHalves, typename Meanwhile>
TANDEM_DEVICE float StageSlab(Input::Kind kind, const Job& job, const Team& team, const Source& source,
                              int lane, float* out, Meanwhile meanwhile) {
  const int col = lane * 4;
  const auto load = [&](const float* row, int half) {
    const int at = col + half * kSlabCols / 2;
    return kAligned ? LoadAligned(row, at, source.cols) : LoadSingly(row, at, source.cols);
  };
  const bool has_weights = kAligned && kind == Input::kRmsNorm;
  float4 factors[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (const int at = col + half * kSlabCols / 2; has_weights && at < source.cols)
      factors[half] = __ldg(reinterpret_cast<const float4*>(source.factor + at));
  }
  const float4 head_weight = HeadWeight(kind, job.input, col);
  const float4 scale = team.unshift[lane % 2];
  const float sum_factor = team.sum_factor;
  const bool halves = kHalves && team.halves;
  const bool weighted = IsGlu(kind) && job.side_by_side;

  AwaitPrevious();
  float4 x[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    x[half] = load(source.x, half);
    if (!has_weights && kind != Input::kPlain) factors[half] = load(source.factor, half);
  }
  float weight = weighted ? __ldca(source.weight) : 1;
  meanwhile();
  if (weighted && source.shared) weight = Sigmoid(weight);

  // Both halves' shuffles are under way together.
  float squares[2] = {Dot(x[0], x[0]), Dot(x[1], x[1])};
  const float slab_squares = kind == Input::kRmsNorm ? WarpSum(squares[0] + squares[1]) : 0;
  SumOverHeads(kind, job.input, squares);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    x[half] = ApplyInput(kind, job.input, x[half], factors[half], head_weight, squares[half]);
    if (IsGlu(kind)) x[half] = x[half] * weight;
  }
  if (halves) {
    HalfInputs<1>::Store(x, scale, sum_factor, lane, out);
  } else {
    FloatInputs<1>::Store(x, scale, sum_factor, lane, out);
  }
  return slab_squares;
}

// Calls stage(aligned, kind) for the job, in a branch of its own for each usual case.
template <typename Stage>
TANDEM_DEVICE void WithInput(const Job& job, Stage stage) {
  if (!job.aligned) return stage(std::false_type(), job.input.kind);
  if (job.input.kind == Input::kRmsNorm) return stage(std::true_type(), Input::kRmsNorm);
  if (IsGlu(job.input.kind)) return stage(std::true_type(), Input::kSwiGlu);
  if (job.input.kind == Input::kGatedHeadNorm) return stage(std::true_type(), Input::kGatedHeadNorm);
  stage(std::true_type(), Input::kPlain);
}

}  // namespace tandem::cuda::matvec

#include "kernels/cuda/gemm/gemm.h"

#include <algorithm>

#include "kernels/base/status.h"

namespace tandem::cuda {
namespace {

// cuBLAS knows nothing of the inputs' divisors, so what it adds to is divided first, and all multiplied
// after.
absl::Status MultiplyExpanded(Queue& queue, Blas& blas, const ProjectOp::Target& target, bool accumulate,
                              int tokens, const ProjectScratch& scratch, bool halves) {
  const Matrix& matrix = target.matrix;
  const float* divisors = halves ? scratch.input.divisors : nullptr;
  if (halves && accumulate)
    LaunchAdjust(queue, {divisors, /*divides=*/true}, tokens, matrix.rows, target.out);
  const bool expands = matrix.type != DType::kF32;
  const int piece = expands ? ExpandedRows(matrix, halves) : matrix.rows;
  for (int first = 0; first < matrix.rows; first += piece) {
    const int rows = std::min(piece, matrix.rows - first);
    if (expands) LaunchExpand(queue, matrix, first, rows, halves, scratch.expanded);
    queue.follows_kernel = false;
    RETURN_IF_ERROR(
        blas.Multiply({expands ? scratch.expanded : matrix.data, rows, SlabCount(matrix) * kSlabCols,
                       scratch.input.values, tokens, target.out + first, matrix.rows, accumulate, halves}));
  }
  if (halves || target.bias != nullptr)
    LaunchAdjust(queue, {divisors, /*divides=*/false, target.bias}, tokens, matrix.rows, target.out);
  return absl::OkStatus();
}

void Add(TileProduct& product, const TileProduct::Factor& factor) {
  if (factor.matrix.rows > 0 && factor.matrix.cols > 0) product.factors[product.count++] = factor;
}

}  // namespace

absl::Status RunGemm(Queue& queue, Blas& blas, const ProjectOp& op, const Step& step, bool halves) {
  Arena arena(step.scratch);
  const ProjectScratch scratch(arena, op, step.rows);
  LaunchInputs(queue,
               {{{op.input, step.rows, op.targets[0].matrix.cols, scratch.input}}, halves, {}, step.times});
  TileProduct tiles = {halves, step.rows, op.accumulate, step.times};
  tiles.partials = op.target_count == 1 ? scratch.partials : nullptr;
  for (int i = 0; i < op.target_count; ++i) {
    const ProjectOp::Target& target = op.targets[i];
    if (UsesBlas(MethodFor(queue.arithmetic, target.matrix, step.rows))) {
      RETURN_IF_ERROR(MultiplyExpanded(queue, blas, target, op.accumulate, step.rows, scratch, halves));
    } else {
      Add(tiles, {target.matrix, scratch.input, target.out, target.bias});
    }
  }
  LaunchTiles(queue, tiles);
  return absl::OkStatus();
}

// Here and below the shared expert comes first, since its blocks have the most tokens.
void LaunchGemm(Queue& queue, const ExpertsUpOp& op, const Step& step, bool halves) {
  Arena arena(step.scratch);
  const ExpertsUpScratch scratch(arena, op, step.rows);
  TileProduct tiles = {halves, step.rows, /*accumulate=*/false, step.times, op.used, scratch.order};
  Add(tiles, {op.shared_gate, scratch.input, op.shared_gate_out});
  Add(tiles, {op.shared_up, scratch.input, op.shared_up_out});
  Add(tiles, {op.gate, scratch.input, op.gate_out, op.gate_bias, op.used});
  Add(tiles, {op.up, scratch.input, op.up_out, op.up_bias, op.used});
  Routing routing = Routing::Of(op, step.rows);
  routing.order = scratch.order;
  routing.batch_tokens = op.gate.rows > 0 ? TileTokens(queue, tiles) : 0;
  const int cols = tiles.count > 0 ? tiles.factors[0].matrix.cols : 0;
  LaunchInputs(queue, {{{op.input, step.rows, cols, scratch.input}}, halves, routing, step.times});
  LaunchTiles(queue, tiles);
}

void LaunchGemm(Queue& queue, const ExpertsDownOp& op, const Step& step, bool halves) {
  Arena arena(step.scratch);
  const ExpertsDownScratch scratch(arena, op, step.rows);
  Matrix shared_down = op.shared_down;
  shared_down.first_row = op.down.first_row;
  shared_down.end_row = op.down.end_row;
  TileProduct tiles = {halves, step.rows, /*accumulate=*/false, nullptr, op.used, scratch.order};
  Add(tiles, {shared_down, scratch.shared_hidden, scratch.shared});
  Add(tiles, {op.down, scratch.hidden, scratch.routed, /*bias=*/nullptr, /*pairs_per_input=*/1});
  Routing routing = {step.rows, op.down.count, op.used, op.choices};
  routing.order = scratch.order;
  routing.batch_tokens = op.down.cols > 0 ? TileTokens(queue, tiles) : 0;
  const Input hidden = {op.activation, op.up, op.gate};
  const Input shared_hidden = {op.activation, op.shared_up, op.shared_gate};
  LaunchInputs(queue, {{{hidden, step.rows * op.used, op.down.cols, scratch.hidden},
                        {shared_hidden, step.rows, shared_down.cols, scratch.shared_hidden}},
                       halves,
                       routing,
                       step.times});
  LaunchTiles(queue, tiles);
  LaunchMix(queue, op, step, scratch);
}

}  // namespace tandem::cuda

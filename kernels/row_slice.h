// An op or a step, for only the rows from `first` on. nvcc compiles this header too.
#pragma once

#include <cstddef>

#include "kernels/ops.h"

namespace tandem {

template <typename T>
void SkipRows(T*& buffer, size_t rows, size_t width) {
  if (buffer != nullptr) buffer += rows * width;
}

inline Input FromRow(Input input, size_t first, int cols) {
  SkipRows(input.x, first, cols);
  SkipRows(input.gate, first, cols);
  return input;
}

inline ProjectOp FromRow(ProjectOp op, size_t first) {
  op.input = FromRow(op.input, first, op.targets[0].matrix.cols);
  for (ProjectOp::Target& target : op.targets) SkipRows(target.out, first, target.matrix.rows);
  return op;
}

inline ExpertsDownOp FromRow(ExpertsDownOp op, size_t first) {
  SkipRows(op.choices, first, op.used);
  SkipRows(op.gate, first * op.used, op.down.cols);
  SkipRows(op.up, first * op.used, op.down.cols);
  SkipRows(op.shared_gate, first, op.shared_down.cols);
  SkipRows(op.shared_up, first, op.shared_down.cols);
  SkipRows(op.shared_logit, first, 1);
  SkipRows(op.out, first, op.down.rows);
  return op;
}

inline AttentionOp FromRow(AttentionOp op, size_t first) {
  SkipRows(op.q, first * op.heads * (op.gated ? 2 : 1), op.head_dim);
  SkipRows(op.k, first * op.kv_heads, op.head_dim);
  SkipRows(op.v, first * op.kv_heads, op.head_dim);
  SkipRows(op.out, first * op.heads, op.head_dim);
  return op;
}

inline DeltaOp FromRow(DeltaOp op, size_t first) {
  SkipRows(op.qkv, first, op.channels());
  SkipRows(op.alpha, first, op.value_heads);
  SkipRows(op.beta, first, op.value_heads);
  SkipRows(op.out, first * op.value_heads, op.head_dim);
  return op;
}

// Calls visit(op, step) for each part of a step that is not short: a run of several rows, or all the runs of
// one row that lie side by side.
template <typename SequenceOp, typename Visit>
void ForEachPart(const SequenceOp& op, const Step& step, Visit visit) {
  Step part = step;
  for (int first = 0; first < step.rows; first += part.rows) {
    part.row_info = step.row_info + first;
    part.host_row_info = step.host_row_info + first;
    part.rows = part.host_row_info->run_rows;
    part.single_rows = part.rows == 1;
    while (part.single_rows && first + part.rows < step.rows && part.host_row_info[part.rows].run_rows == 1)
      ++part.rows;
    visit(FromRow(op, first), part);
  }
}

}  // namespace tandem

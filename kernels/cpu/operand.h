// The two sides of a matrix product, shared by projections and experts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/cpu_ops.h"

namespace tandem::cpu {

// Rows of activations in scratch: as floats and, if a matrix can use that, rounded to 8 bits too.
class Operand {
 public:
  Operand(Scratch& scratch, int rows, int cols);

  // Call for each matrix that will multiply this, before Fill.
  void Serve(const Matrix& matrix, Math math) { round_ |= Rounds(matrix, math); }

  // `compute` writes the floats of one row.
  void Fill(const Context& context, absl::FunctionRef<void(size_t row, float* out)> compute) const;
  void Fill(const Context& context, const Input& input) const;

  // One expert of `matrix` times every row, into dense rows of `out`.
  Product Times(const Matrix& matrix, int expert, Math math, float* out) const;

 private:
  static bool Rounds(const Matrix& matrix, Math math) {
    return math == Math::kFast && IsQuantized(matrix.type);
  }

  int rows_;
  int cols_;
  size_t stride_;
  size_t slices_;
  float* floats_;
  RoundedSlice* rounded_;
  bool round_ = false;
};

// Cuts the range of rows that a matrix names into pieces for threads to claim.
struct RowPieces {
  // `sharers` is how many such matrices the threads have before them in one loop.
  RowPieces(const Matrix& matrix, int threads, int sharers = 1);

  // The part of `product` that lies in one piece.
  Product Narrow(Product product, int piece) const;

  int first_row;
  int end_row;
  int rows_each;
  int count;
};

}  // namespace tandem::cpu

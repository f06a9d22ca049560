#include "models/formats/tensor_views.h"

#include <cstring>
#include <memory>

#include "kernels/base/half.h"

namespace tandem {
namespace {

float WeightAt(DType type, const uint8_t* row, int64_t index) {
  uint32_t bits = 0;
  std::memcpy(&bits, row + RowBytes(type, index), RowBytes(type, 1));
  if (type == DType::kF32) return BitCast<float>(bits);
  return type == DType::kF16 ? HalfToFloat(bits) : Bf16ToFloat(bits);
}

}  // namespace

std::pair<Tensor, Tensor> SplitRows(const Tensor& fused, std::string first_name, std::string second_name) {
  const int64_t rows = fused.rows / 2;
  const auto half = [&](std::string name, int64_t first_row) {
    Tensor part = PermuteRows(fused, [=](int64_t i) { return i / rows * 2 * rows + first_row + i % rows; });
    part.name = std::move(name);
    part.rows = rows;
    return part;
  };
  return {half(std::move(first_name), 0), half(std::move(second_name), rows)};
}

Tensor Stack(std::vector<Tensor> matrices) {
  Tensor stack = matrices.front();
  stack.count = static_cast<int64_t>(matrices.size());
  stack.row = [parts = std::make_shared<const std::vector<Tensor>>(std::move(matrices)), rows = stack.rows](
                  int64_t index, uint8_t* scratch) {
    return (*parts)[index / rows].row(index % rows, scratch);
  };
  return stack;
}

bool CanStack(const Tensor& first, const Tensor& other) {
  return other.count == 1 && other.rows == first.rows && other.cols == first.cols && other.type == first.type;
}

Tensor PermuteRows(Tensor tensor, IndexMap source_row) {
  tensor.row = [row = std::move(tensor.row), source_row = std::move(source_row)](
                   int64_t index, uint8_t* scratch) { return row(source_row(index), scratch); };
  return tensor;
}

Tensor PickRows(Tensor tensor, int64_t rows, IndexMap source_row) {
  tensor.rows = rows;
  return PermuteRows(std::move(tensor), std::move(source_row));
}

Tensor InterleaveRows(const Tensor& first, const Tensor& second, int64_t run) {
  Tensor both = PickRows(Stack({first, second}), 2 * first.rows, [run, rows = first.rows](int64_t i) {
    return i / run % 2 * rows + i / (2 * run) * run + i % run;
  });
  both.count = 1;
  return both;
}

// In every type, bytes of zero stand for weights of zero.
Tensor ZerosLike(Tensor tensor) {
  tensor.row = [bytes = tensor.row_bytes()](int64_t, uint8_t* scratch) {
    std::memset(scratch, 0, bytes);
    return scratch;
  };
  return tensor;
}

Tensor PermuteColumns(Tensor tensor, int64_t run, IndexMap source_run) {
  tensor.row = [source = tensor, run, source_run = std::move(source_run)](int64_t index, uint8_t* scratch) {
    std::vector<uint8_t> made(source.row_bytes());
    const uint8_t* row = source.row(index, made.data());
    const size_t run_bytes = RowBytes(source.type, run);
    for (int64_t i = 0; i < source.cols / run; ++i) {
      std::memcpy(scratch + i * run_bytes, row + source_run(i) * run_bytes, run_bytes);
    }
    return scratch;
  };
  return tensor;
}

Tensor Transpose(const Tensor& tensor) {
  Tensor result = tensor;
  std::swap(result.rows, result.cols);
  result.row = [source = tensor](int64_t index, uint8_t* scratch) {
    std::vector<uint8_t> made(source.row_bytes());
    const size_t bytes = RowBytes(source.type, 1);
    const int64_t first = index / source.cols * source.rows;
    const size_t column = index % source.cols * bytes;
    for (int64_t i = 0; i < source.rows; ++i)
      std::memcpy(scratch + i * bytes, source.row(first + i, made.data()) + column, bytes);
    return scratch;
  };
  return result;
}

Tensor ToFloat(Tensor tensor, std::function<float(float)> function) {
  if (tensor.type == DType::kF32 && function == nullptr) return tensor;
  tensor.row = [source = tensor, function = std::move(function)](int64_t index, uint8_t* scratch) {
    const uint8_t* row = source.row(index, scratch);
    // Backwards, because `row` may be `scratch` and weights only grow.
    for (int64_t i = source.cols - 1; i >= 0; --i) {
      float weight = WeightAt(source.type, row, i);
      if (function != nullptr) weight = function(weight);
      std::memcpy(scratch + i * sizeof(weight), &weight, sizeof(weight));
    }
    return scratch;
  };
  tensor.type = DType::kF32;
  return tensor;
}

Tensor VectorOf(std::string name, std::vector<float> values) {
  Tensor tensor;
  tensor.name = std::move(name);
  tensor.cols = static_cast<int64_t>(values.size());
  tensor.row = [values = std::make_shared<const std::vector<float>>(std::move(values))](int64_t, uint8_t*) {
    return reinterpret_cast<const uint8_t*>(values->data());
  };
  return tensor;
}

}  // namespace tandem

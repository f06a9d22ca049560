// Tensors made of other tensors' rows. Nothing is read or copied until a row is asked for.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "models/checkpoint.h"

namespace tandem {

// Where the item that belongs at a position is found.
using IndexMap = std::function<int64_t(int64_t)>;

// Cuts each matrix, whose rows must be even in number, into its first and its last rows.
std::pair<Tensor, Tensor> SplitRows(const Tensor& fused, std::string first_name, std::string second_name);

// One tensor from single matrices of the same type and shape.
Tensor Stack(std::vector<Tensor> matrices);
bool CanStack(const Tensor& first, const Tensor& other);

Tensor PermuteRows(Tensor tensor, IndexMap source_row);

// A single matrix of `rows` rows, among which a row of the source may appear any number of times.
Tensor PickRows(Tensor tensor, int64_t rows, IndexMap source_row);

// A run of `run` rows from `first`, then one from `second`, and so on. They have the same type and shape.
Tensor InterleaveRows(const Tensor& first, const Tensor& second, int64_t run);

Tensor ZerosLike(Tensor tensor);

// Reorders each row in runs of `run` weights. Not for quantised types.
Tensor PermuteColumns(Tensor tensor, int64_t run, IndexMap source_run);

// Each matrix with its rows as columns. Not for quantised types.
Tensor Transpose(const Tensor& tensor);

// In F32, with `function` (if any) applied to every weight. Not for quantised types.
Tensor ToFloat(Tensor tensor, std::function<float(float)> function = nullptr);

// An F32 vector that owns its values.
Tensor VectorOf(std::string name, std::vector<float> values);

}  // namespace tandem

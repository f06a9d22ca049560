// Conversions between floats and rows in file layout. Rows need no alignment.
#pragma once

#include <cstdint>

#include "kernels/base/dtype.h"

namespace tandem {

// `count` must be whole blocks of `type`.
void DequantizeRow(DType type, const uint8_t* row, int64_t count, float* out);
void QuantizeRow(DType type, const float* values, int64_t count, uint8_t* row);

}  // namespace tandem

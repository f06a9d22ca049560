// A block is decoded one group at a time, so the inner loop has a fixed length and vectorises.
#include <cstring>

#include "kernels/base/half.h"
#include "kernels/quant/blocks.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

template <DType kType>
void DecodeBlock(Block<kType> block, float* __restrict out) {
  constexpr BlockLayout kLayout = LayoutOf(kType);
  static constexpr Book kBook = BookOf<kType>();
  const float unit = block.Unit();
  const float min_unit = kLayout.has_min ? block.MinUnit() : 0;
  for (int g = 0; g < block.kGroups; ++g, out += kLayout.group_cols) {
    uint8_t codes[kLayout.group_cols];
    for (int i = 0; i < kLayout.group_cols; i += 8) {
      const uint64_t eight = block.EightCodes(g * kLayout.group_cols + i);
      std::memcpy(codes + i, &eight, sizeof(eight));
    }
    const float scale = unit * static_cast<float>(block.Scale(g));
    const float min = kLayout.has_min ? min_unit * static_cast<float>(block.Min(g)) : 0;
    for (int i = 0; i < kLayout.group_cols; ++i) {
      const int level = kLayout.coding == Coding::kLinear ? codes[i] - kLayout.zero : kBook[codes[i]];
      out[i] = scale * static_cast<float>(level) - min;
    }
  }
}

template <DType kType>
void DecodeRow(const uint8_t* row, int64_t count, float* out) {
  constexpr DTypeInfo kInfo = InfoOf(kType);
  if constexpr (kType == DType::kF32) {
    std::memcpy(out, row, RowBytes(kType, count));
  } else {
    for (int64_t i = 0; i < count; i += kInfo.block_weights, row += kInfo.block_bytes) {
      if constexpr (kType == DType::kF16) out[i] = HalfToFloat(row[0] | row[1] << 8);
      if constexpr (kType == DType::kBF16) out[i] = Bf16ToFloat(row[0] | row[1] << 8);
      if constexpr (IsQuantized(kType)) DecodeBlock<kType>({row}, out + i);
    }
  }
}

}  // namespace

void DequantizeRow(DType type, const uint8_t* row, int64_t count, float* out) {
  WithType(type, [](auto known) { return &DecodeRow<known.value>; })(row, count, out);
}

}  // namespace tandem

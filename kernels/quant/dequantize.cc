// Each block decoder walks one scale group at a time, so its inner loop has a fixed length and vectorises.
#include <cstdlib>
#include <cstring>

#include "kernels/base/half.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

uint16_t Load16(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }
float LoadHalf(const uint8_t* bytes) { return HalfToFloat(Load16(bytes)); }

void DecodeF16(const uint8_t* block, float* out) { *out = LoadHalf(block); }
void DecodeBf16(const uint8_t* block, float* out) { *out = Bf16ToFloat(Load16(block)); }

// Half scale, then 16 bytes: low nibbles are weights 0-15, high nibbles 16-31.
void DecodeQ4_0(const uint8_t* __restrict block, float* __restrict out) {
  const float scale = LoadHalf(block);
  for (int i = 0; i < 16; ++i) {
    out[i] = scale * static_cast<float>((block[2 + i] & 15) - 8);
    out[16 + i] = scale * static_cast<float>((block[2 + i] >> 4) - 8);
  }
}

void DecodeQ8_0(const uint8_t* __restrict block, float* __restrict out) {
  const float scale = LoadHalf(block);
  for (int i = 0; i < 32; ++i) out[i] = scale * static_cast<float>(static_cast<int8_t>(block[2 + i]));
}

// High bits (32 B), low bit pairs (64 B), sixteen 6-bit scales (12 B), half multiplier.
void DecodeQ3_K(const uint8_t* __restrict block, float* __restrict out) {
  const float unit = LoadHalf(block + 108);
  for (int g = 0; g < 16; ++g, out += 16) {
    const int code = (block[96 + g % 8] >> (g / 8 * 4) & 15) | (block[104 + g % 4] >> (g / 4 * 2) & 3) << 4;
    const float scale = unit * static_cast<float>(code - 32);
    const int column = g % 2 * 16;
    const int low = 32 + g / 8 * 32 + column;
    for (int i = 0; i < 16; ++i) {
      const int level = (block[low + i] >> (g / 2 % 4 * 2) & 3) | (block[column + i] >> (g / 2) & 1) << 2;
      out[i] = scale * static_cast<float>(level - 4);
    }
  }
}

// Two half multipliers, eight 6-bit scales and offsets (12 B), fifth bits if any (32 B), nibbles (128 B).
template <bool kFifthBit>
void DecodeAffineK(const uint8_t* __restrict block, float* __restrict out) {
  const float scale_unit = LoadHalf(block);
  const float offset_unit = LoadHalf(block + 2);
  for (int g = 0; g < 8; ++g, out += 32) {
    const int scale_code = g < 4 ? block[4 + g] & 63 : (block[8 + g] & 15) | (block[g] >> 6) << 4;
    const int offset_code = g < 4 ? block[8 + g] & 63 : block[8 + g] >> 4 | (block[4 + g] >> 6) << 4;
    const float scale = scale_unit * static_cast<float>(scale_code);
    const float offset = offset_unit * static_cast<float>(offset_code);
    const int nibbles = (kFifthBit ? 48 : 16) + g / 2 * 32;
    for (int i = 0; i < 32; ++i) {
      int level = block[nibbles + i] >> (g % 2 * 4) & 15;
      if constexpr (kFifthBit) level |= (block[16 + i] >> g & 1) << 4;
      out[i] = scale * static_cast<float>(level) - offset;
    }
  }
}

// Nibbles (128 B), high bit pairs (64 B), sixteen signed 8-bit scales, half multiplier.
void DecodeQ6_K(const uint8_t* __restrict block, float* __restrict out) {
  const float unit = LoadHalf(block + 208);
  for (int g = 0; g < 16; ++g, out += 16) {
    const float scale = unit * static_cast<float>(static_cast<int8_t>(block[192 + g]));
    const int low = g / 8 * 64 + g % 4 * 16;
    const int high = 128 + g / 8 * 32 + g % 2 * 16;
    for (int i = 0; i < 16; ++i) {
      const int level = (block[low + i] >> (g / 4 % 2 * 4) & 15) | (block[high + i] >> (g / 2 % 4 * 2) & 3)
                                                                       << 4;
      out[i] = scale * static_cast<float>(level - 32);
    }
  }
}

template <DType kType, void (*kDecode)(const uint8_t*, float*)>
void DecodeBlocks(const uint8_t* row, int64_t count, float* out) {
  constexpr DTypeInfo kInfo = InfoOf(kType);
  for (int64_t i = 0; i < count; i += kInfo.block_weights, row += kInfo.block_bytes) kDecode(row, out + i);
}

}  // namespace

void DequantizeRow(DType type, const uint8_t* row, int64_t count, float* out) {
  switch (type) {
    case DType::kF32:
      std::memcpy(out, row, RowBytes(type, count));
      return;
    case DType::kF16:
      return DecodeBlocks<DType::kF16, DecodeF16>(row, count, out);
    case DType::kBF16:
      return DecodeBlocks<DType::kBF16, DecodeBf16>(row, count, out);
    case DType::kQ4_0:
      return DecodeBlocks<DType::kQ4_0, DecodeQ4_0>(row, count, out);
    case DType::kQ8_0:
      return DecodeBlocks<DType::kQ8_0, DecodeQ8_0>(row, count, out);
    case DType::kQ3_K:
      return DecodeBlocks<DType::kQ3_K, DecodeQ3_K>(row, count, out);
    case DType::kQ4_K:
      return DecodeBlocks<DType::kQ4_K, DecodeAffineK<false>>(row, count, out);
    case DType::kQ5_K:
      return DecodeBlocks<DType::kQ5_K, DecodeAffineK<true>>(row, count, out);
    case DType::kQ6_K:
      return DecodeBlocks<DType::kQ6_K, DecodeQ6_K>(row, count, out);
    default:
      std::abort();
  }
}

}  // namespace tandem

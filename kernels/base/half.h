// Conversions between float and the two 16-bit storage formats, for any processor.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace tandem {

template <typename To, typename From>
inline To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline float HalfToFloat(uint16_t half) {
  const uint32_t sign = static_cast<uint32_t>(half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  if (magnitude >= 0x7C00U) return BitCast<float>(sign | 0x7F800000U | magnitude << 13);
  if (magnitude >= 0x0400U) return BitCast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return BitCast<float>(sign | BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

// Rounds to nearest, ties to even; what is too large becomes infinite.
inline uint16_t FloatToHalf(float value) {
  const uint32_t sign = BitCast<uint32_t>(value) >> 16 & 0x8000U;
  const uint32_t magnitude = BitCast<uint32_t>(value) & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return sign | 0x7E00U;
  if (magnitude >= 0x477FF000U) return sign | 0x7C00U;
  // Floats in [0.5, 1) are spaced like subnormal halves, so the addition does the rounding.
  if (magnitude < 0x38800000U) return sign | (BitCast<uint32_t>(std::fabs(value) + 0.5F) - 0x3F000000U);
  return sign | (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
}

inline float Bf16ToFloat(uint16_t bits) { return BitCast<float>(static_cast<uint32_t>(bits) << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  if (std::isnan(value)) return bits >> 16 | 0x40U;
  return (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
}

}  // namespace tandem

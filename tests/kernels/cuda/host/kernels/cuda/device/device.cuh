// Stands in for the real header, so that the weight formats compile for the host. The functions do what
// CUDA's Math API documents for them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/base/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __host__
#define __device__
#define __forceinline__ inline
#define TANDEM_DEVICE inline

namespace tandem::cuda {

constexpr int kWarp = 32;

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <typename T>
T __ldcs(const T* address) {
  return *address;
}
template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline float __uint_as_float(uint32_t bits) { return BitCast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return BitCast<uint32_t>(value); }
inline float HalfBits(uint32_t bits) { return HalfToFloat(bits); }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

int LaneId();  // There is no warp here, so nothing may call it.

}  // namespace tandem::cuda

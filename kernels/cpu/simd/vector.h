// Vectors of 32-bit lanes, and the few operations on them that differ between instruction sets. The
// compiler's vector extensions supply the rest.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/target.h"

#if defined(TANDEM_SIMD_AVX2) || defined(TANDEM_SIMD_AVX)
#include <immintrin.h>
#endif

TANDEM_SIMD_BEGIN
namespace tandem::cpu::TANDEM_SIMD_NAMESPACE {

#if defined(TANDEM_SIMD_AVX2)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;  // AVX has no wider integers.
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));  // Two to a lane.

template <typename To, typename From>
TANDEM_INLINE To As(From from) {
  return reinterpret_cast<To>(from);
}

template <typename T = Floats>
TANDEM_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <typename T>
TANDEM_INLINE void Store(T value, void* to) {
  std::memcpy(to, &value, sizeof(value));
}

TANDEM_INLINE Floats Splat(float value) { return value - Floats{}; }
TANDEM_INLINE Floats ToFloats(Ints ints) { return __builtin_convertvector(ints, Floats); }

// Fma            a * b + c, fused if the processor can.
// LoadUint16     kLanes 16-bit numbers.
// LoadInt8       2 * kLanes signed bytes.
// LoadHalves     kLanes half-precision floats.
// DotBytes       Sums of two neighbouring products of unsigned `a` and signed `b`.
// DotSignedBytes The same with `a` signed. `b` is never -128.
// DotShorts      Sums of two neighbouring products.
// LookUpBytes    Each byte of `codes`, all below 16, replaced by that byte of `table`.
// Swap           Exchanges lanes i and i ^ kDistance.
// SumEach        Lane i is the sum of v[i].
// NOLINTBEGIN(portability-simd-intrinsics)
#if defined(TANDEM_SIMD_AVX2)

TANDEM_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TANDEM_INLINE Ints LoadUint16(const void* from) {
  return As<Ints>(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
TANDEM_INLINE Shorts LoadInt8(const void* from) {
  return As<Shorts>(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
TANDEM_INLINE Floats LoadHalves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
TANDEM_INLINE Shorts DotBytes(Ints a, Ints b) {
  return As<Shorts>(_mm256_maddubs_epi16(As<__m256i>(a), As<__m256i>(b)));
}
TANDEM_INLINE Shorts DotSignedBytes(Ints a, Ints b) {
  return As<Shorts>(_mm256_maddubs_epi16(_mm256_abs_epi8(As<__m256i>(a)),
                                         _mm256_sign_epi8(As<__m256i>(b), As<__m256i>(a))));
}
TANDEM_INLINE Ints DotShorts(Shorts a, Shorts b) {
  return As<Ints>(_mm256_madd_epi16(As<__m256i>(a), As<__m256i>(b)));
}
TANDEM_INLINE Ints LookUpBytes(const int8_t* table, Ints codes) {
  return As<Ints>(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
      As<__m256i>(codes)));
}
template <int kDistance>
TANDEM_INLINE Floats Swap(Floats v) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(v, v, 1);
  return _mm256_permute_ps(v, kDistance == 2 ? 0x4E : 0xB1);
}
TANDEM_INLINE Floats SumEach(const Floats* v) {
  const Floats low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const Floats high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xF0) + _mm256_permute2f128_ps(low, high, 0x21);
}

#else
#if defined(TANDEM_SIMD_AVX)

TANDEM_INLINE Ints LoadUint16(const void* from) { return As<Ints>(_mm_cvtepu16_epi32(_mm_loadu_si64(from))); }
TANDEM_INLINE Shorts LoadInt8(const void* from) {
  return As<Shorts>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}
TANDEM_INLINE Shorts DotBytes(Ints a, Ints b) {
  return As<Shorts>(_mm_maddubs_epi16(As<__m128i>(a), As<__m128i>(b)));
}
TANDEM_INLINE Shorts DotSignedBytes(Ints a, Ints b) {
  return As<Shorts>(
      _mm_maddubs_epi16(_mm_abs_epi8(As<__m128i>(a)), _mm_sign_epi8(As<__m128i>(b), As<__m128i>(a))));
}
TANDEM_INLINE Ints DotShorts(Shorts a, Shorts b) {
  return As<Ints>(_mm_madd_epi16(As<__m128i>(a), As<__m128i>(b)));
}
TANDEM_INLINE Ints LookUpBytes(const int8_t* table, Ints codes) {
  return As<Ints>(
      _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)), As<__m128i>(codes)));
}

#else

TANDEM_INLINE Ints LoadUint16(const void* from) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(Load<Narrow>(from), Ints);
}
TANDEM_INLINE Shorts LoadInt8(const void* from) {
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(Load<Narrow>(from), Shorts);
}
// Signed bytes hold every unsigned code that is used.
TANDEM_INLINE Shorts DotSignedBytes(Ints a, Ints b) {
  const auto x = As<Shorts>(a);
  const auto y = As<Shorts>(b);
  return (x << 8 >> 8) * (y << 8 >> 8) + (x >> 8) * (y >> 8);
}
TANDEM_INLINE Shorts DotBytes(Ints a, Ints b) { return DotSignedBytes(a, b); }
TANDEM_INLINE Ints DotShorts(Shorts a, Shorts b) {
  const auto x = As<Ints>(a);
  const auto y = As<Ints>(b);
  return (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}
TANDEM_INLINE Ints LookUpBytes(const int8_t* table, Ints codes) {
  int8_t bytes[sizeof(Ints)];
  Store(codes, bytes);
  for (int8_t& byte : bytes) byte = table[byte];
  return Load<Ints>(bytes);
}

#endif

TANDEM_INLINE Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }
TANDEM_INLINE Floats LoadHalves(const void* from) {
  const Ints half = LoadUint16(from);
  const Ints magnitude = half & 0x7FFF;
  const Ints normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
  const auto subnormal = As<Ints>(ToFloats(magnitude) * 0x1p-24F);
  return As<Floats>((magnitude < 0x0400 ? subnormal : normal) | (half ^ magnitude) << 16);
}
template <int kDistance>
TANDEM_INLINE Floats Swap(Floats v) {
  return Floats{v[kDistance], v[1 ^ kDistance], v[2 ^ kDistance], v[3 ^ kDistance]};
}
TANDEM_INLINE Floats SumPairs(Floats a, Floats b) {
  return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
}
TANDEM_INLINE Floats SumEach(const Floats* v) { return SumPairs(SumPairs(v[0], v[1]), SumPairs(v[2], v[3])); }

#endif
// NOLINTEND(portability-simd-intrinsics)

// The first `count` floats, or kLanes if there are more. Missing lanes are zero.
TANDEM_INLINE Floats LoadUpTo(const float* from, int count) {
  if (count >= kLanes) return Load(from);
  float lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return Load(lanes);
}

TANDEM_INLINE void StoreUpTo(Floats value, int count, float* to) {
  if (count >= kLanes) return Store(value, to);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

template <typename Vector>
TANDEM_INLINE Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

// The largest lane, in every lane.
template <int kDistance = kLanes / 2, typename Vector>
TANDEM_INLINE Vector MaxOfLanes(Vector v) {
  v = Max(v, As<Vector>(Swap<kDistance>(As<Floats>(v))));
  if constexpr (kDistance > 1) v = MaxOfLanes<kDistance / 2>(v);
  return v;
}

template <int kDistance = kLanes / 2>
TANDEM_INLINE float SumOfLanes(Floats v) {
  v += Swap<kDistance>(v);
  if constexpr (kDistance > 1) return SumOfLanes<kDistance / 2>(v);
  return v[0];
}

// Adding this rounds a small float to an integer, and leaves that in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;

// Good to about one unit in the last place. 0 below -87, and constant above 88.
TANDEM_INLINE Floats Exp(Floats x) {
  x = x > 88.0F ? Splat(88.0F) : x;
  const Floats rounded = Fma(x, Splat(1.44269504F), Splat(kRounder));
  const Floats power = rounded - kRounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Floats rest = Fma(power, Splat(-1.42860682e-6F), Fma(power, Splat(-0x1.62e4p-1F), x));
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  Floats series = Splat(1.0F / 5040);
  TANDEM_UNROLL
  for (const float coefficient : kTaylor) series = Fma(series, rest, Splat(coefficient));
  return x < -87.0F ? Floats{} : series * As<Floats>((As<Ints>(rounded) + 127) << 23);
}

}  // namespace tandem::cpu::TANDEM_SIMD_NAMESPACE
TANDEM_SIMD_END

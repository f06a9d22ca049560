// Chooses the instructions that the headers of this folder are built for. A source file defines
// TANDEM_SIMD_AVX2, TANDEM_SIMD_AVX or neither before it includes them.
//
// Only the code between TANDEM_SIMD_BEGIN and TANDEM_SIMD_END may use those instructions. With a compiler
// flag instead, an AVX2 copy of some inline library function could be linked into the whole program.
#pragma once

#define TANDEM_PRAGMA(text) _Pragma(#text)
#define TANDEM_UNROLL TANDEM_PRAGMA(GCC unroll 8)
#define TANDEM_INLINE inline __attribute__((always_inline))

#if defined(__clang__)
#define TANDEM_PUSH_TARGET(features) \
  TANDEM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TANDEM_POP_TARGET TANDEM_PRAGMA(clang attribute pop)
#else
#define TANDEM_PUSH_TARGET(features) TANDEM_PRAGMA(GCC push_options) TANDEM_PRAGMA(GCC target(features))
#define TANDEM_POP_TARGET TANDEM_PRAGMA(GCC pop_options)
#endif

#if defined(TANDEM_SIMD_AVX2)
#define TANDEM_SIMD_NAMESPACE avx2
#define TANDEM_SIMD_BEGIN TANDEM_PUSH_TARGET("avx2,fma,f16c")
#define TANDEM_SIMD_END TANDEM_POP_TARGET
#elif defined(TANDEM_SIMD_AVX)
#define TANDEM_SIMD_NAMESPACE avx
#define TANDEM_SIMD_BEGIN TANDEM_PUSH_TARGET("avx")
#define TANDEM_SIMD_END TANDEM_POP_TARGET
#else
#define TANDEM_SIMD_NAMESPACE portable
#define TANDEM_SIMD_BEGIN
#define TANDEM_SIMD_END
#endif

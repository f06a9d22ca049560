// A lane's share of a slab as the file has it, and the operations on bits that the formats share.
#pragma once

#include "kernels/cuda/device/device.cuh"
#include "kernels/quant/blocks.h"

namespace tandem::cuda {

constexpr int kLaneCols = 64;

// A lane's two rows in file layout. Columns and groups count from the lane's first.
template <DType kType>
struct FileLane {
  using File = Block<kType>;
  const uint8_t* upper;  // Where the slab's part of the row starts.
  const uint8_t* lower;
  int lane;

  TANDEM_DEVICE int InSlab(int col) const { return lane % 4 * kLaneCols + col; }
  TANDEM_DEVICE int InBlock(int col) const { return InSlab(col) % File::kWeights; }
  TANDEM_DEVICE int Group(int group) const { return InBlock(group * File::kGroupCols) / File::kGroupCols; }
  TANDEM_DEVICE File At(int row, int col) const {
    return {(row == 0 ? upper : lower) + InSlab(col) / File::kWeights * File::kBytes};
  }

  TANDEM_DEVICE uint32_t Code(int row, int col) const { return At(row, col).Code(InBlock(col)); }
  TANDEM_DEVICE uint32_t Signs(int row, int col) const { return At(row, col).Signs(InBlock(col)); }

  // For types whose block is as wide as a slab. A negative scale is in two's complement.
  TANDEM_DEVICE uint32_t Scale(int row, int group) const { return At(row, 0).Scale(Group(group)); }
  TANDEM_DEVICE uint32_t Min(int row, int group) const { return At(row, 0).Min(Group(group)); }

  // The half by which a block's weights are scaled; with `which` 1, that of its minima. MXFP4 has an
  // exponent.
  TANDEM_DEVICE uint32_t Unit(int row, int col, int which = 0) const {
    constexpr int kAt = LayoutOf(kType).unit_at;
    return At(row, col).Half(kAt + 2 * which);
  }
  TANDEM_DEVICE uint32_t Exponent(int row, int col) const { return At(row, col).bytes[0]; }

  // The upper row's unit, and above it the lower row's.
  TANDEM_DEVICE uint32_t Units(int which = 0) const { return Unit(0, 0, which) | Unit(1, 0, which) << 16; }
};

TANDEM_DEVICE uint32_t RotateRight(uint32_t word, int bits) {
  return bits % 32 == 0 ? word : __funnelshift_r(word, word, bits);
}

// A word that starts with the `width` bits from `bit` on of a ring of words.
template <int kWords>
TANDEM_DEVICE uint32_t ReadBits(const uint32_t (&words)[kWords], int bit, int width) {
  if (bit % 32 + width <= 32) return words[bit / 32] >> bit % 32;
  return __funnelshift_r(words[bit / 32], words[(bit / 32 + 1) % kWords], bit % 32);
}

// The bits must be zero before.
template <int kWords>
TANDEM_DEVICE void WriteBits(uint32_t value, int bit, uint32_t (&words)[kWords]) {
  const uint64_t shifted = uint64_t{value} << bit % 32;
  words[bit / 32] |= static_cast<uint32_t>(shifted);
  words[(bit / 32 + 1) % kWords] |= static_cast<uint32_t>(shifted >> 32);
}

// Kepler does (word << kBits) + addend in one instruction, unless the compiler turns the sum into an OR.
template <int kBits>
TANDEM_DEVICE uint32_t ShiftAndAdd(uint32_t word, uint32_t addend) {
#if defined(__CUDA_ARCH__)
  asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(addend) : "r"(word), "n"(1U << kBits));
  return addend;
#else
  return (word << kBits) + addend;
#endif
}

// These two are written so that choosing the byte folds into the conversion.
TANDEM_DEVICE float SignedByte(uint32_t word, int byte) {
#if defined(__CUDA_ARCH__)
  int value;
  asm("bfe.s32 %0, %1, %2, 8;" : "=r"(value) : "r"(word), "r"(8 * byte));
  return static_cast<float>(value);
#else
  return static_cast<int8_t>(word >> 8 * byte);
#endif
}

TANDEM_DEVICE float UnsignedByte(uint32_t word, int byte) {
  return static_cast<float>(word >> 8 * byte & 0xFF);
}

// The low or the high half of a word.
TANDEM_DEVICE float HalfOf(uint32_t word, int which) {
#if defined(__CUDACC__)
  float low;
  float high;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(low), "=f"(high)
      : "r"(word));
  return which == 0 ? low : high;
#else
  return HalfToFloat(word >> 16 * which);
#endif
}

}  // namespace tandem::cuda

// A slab's side data: what a type stores besides its codes. Each kind has a Pack from the file, a Load of a
// lane's part, and a Decode of what was loaded.
#pragma once

#include "kernels/cuda/formats/lane.cuh"

namespace tandem::cuda {

// A lane's scales. The first index is its upper or lower row, the second its sub-block of kSubCols columns.
struct Scales {
  float outer[2];
  float inner[2][4];
  float outer_min[2];
  float inner_min[2][4];
};

template <DType kType>
struct SideOf {
  // Whether LoadUnit gives one row's outer scale as a half, which saves the matvec converting both.
  static constexpr bool kLoadsOneUnit = false;
  static constexpr int kSubCols = LayoutOf(kType).group_cols;
  static constexpr bool kHasMin = LayoutOf(kType).has_min;
  static constexpr float kUnit = 1;  // A factor of every weight that Decode leaves out.
};

// Q4_0, Q5_0, Q8_0 and IQ4_NL: one half for each 32 weights.
template <DType kType>
struct HalfSide : SideOf<kType> {
  uint2 halves[kWarp];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    const auto pair = [&](int row) { return file.Unit(row, 0) | file.Unit(row, 32) << 16; };
    halves[file.lane] = {pair(0), pair(1)};
  }
  using Loaded = uint2;
  TANDEM_DEVICE Loaded Load(int lane) const { return __ldcs(&halves[lane]); }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    return {{1, 1},
            {{HalfOf(loaded.x, 0), HalfOf(loaded.x, 1)}, {HalfOf(loaded.y, 0), HalfOf(loaded.y, 1)}},
            {},
            {}};
  }
};

// Q4_1 and Q5_1: a scale and an addend for each 32 weights, both halves.
template <DType kType>
struct TwoHalvesSide : SideOf<kType> {
  uint4 halves[kWarp];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    const auto pair = [&](int row, int col) { return file.Unit(row, col) | file.Unit(row, col, 1) << 16; };
    halves[file.lane] = {pair(0, 0), pair(0, 32), pair(1, 0), pair(1, 32)};
  }
  using Loaded = uint4;
  TANDEM_DEVICE Loaded Load(int lane) const { return __ldcs(&halves[lane]); }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    return {{1, 1},
            {{HalfOf(loaded.x, 0), HalfOf(loaded.y, 0)}, {HalfOf(loaded.z, 0), HalfOf(loaded.w, 0)}},
            {-1, -1},
            {{HalfOf(loaded.x, 1), HalfOf(loaded.y, 1)}, {HalfOf(loaded.z, 1), HalfOf(loaded.w, 1)}}};
  }
};

// MXFP4: a power of two for each 32 weights.
template <DType kType>
struct ExponentSide : SideOf<kType> {
  uint32_t exponents[kWarp];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= file.Exponent(i / 2, i % 2 * 32) << 8 * i;
    exponents[file.lane] = word;
  }
  using Loaded = uint32_t;
  TANDEM_DEVICE Loaded Load(int lane) const { return __ldcs(&exponents[lane]); }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    const auto power = [&](int i) {
      return __uint_as_float(Block<kType>::PowerBits(loaded >> 8 * i & 0xFF));
    };
    return {{1, 1}, {{power(0), power(1)}, {power(2), power(3)}}, {}, {}};
  }
};

// Eight 6-bit values per lane, arranged so that five operations give eight bytes worth four times each.
struct SixBitPlanes {
  uint32_t words[kWarp];  // Values 0 to 3 in the top of each byte; below them, the low bits of 4 to 7.
  uint16_t highs[kWarp];  // The high four bits of values 4 to 7.

  TANDEM_DEVICE void Pack(int lane, const uint32_t (&values)[8]) {
    uint32_t word = 0;
    uint32_t high = 0;
    for (int i = 0; i < 4; ++i) {
      word |= ((values[i] & 63) << 2 | (values[4 + i] & 3)) << 8 * i;
      high |= (values[4 + i] >> 2 & 15) << (8 * (i % 2) + (i < 2 ? 4 : 0));
    }
    words[lane] = word;
    highs[lane] = static_cast<uint16_t>(high);
  }

  TANDEM_DEVICE uint2 Load(int lane) const { return {__ldcs(&words[lane]), __ldcs(&highs[lane])}; }

  static TANDEM_DEVICE uint2 Bytes(uint2 loaded) {
    return {loaded.x & 0xFCFCFCFCU,
            ShiftAndAdd<2>(loaded.x & 0x03030303U, ShiftAndAdd<20>(loaded.y, loaded.y) & 0xF0F0F0F0U)};
  }
};

// Scales with only their outer part set, from a half for each row.
TANDEM_DEVICE Scales OuterScales(uint32_t units) {
  return {{HalfOf(units, 0), HalfOf(units, 1)}, {}, {}, {}};
}

TANDEM_DEVICE Scales OuterScales(uint2 units, float min_factor = 1) {
  Scales scales = OuterScales(units.x);
  scales.outer_min[0] = HalfOf(units.y, 0) * min_factor;
  scales.outer_min[1] = HalfOf(units.y, 1) * min_factor;
  return scales;
}

// Q3_K and Q6_K: a signed scale for each 16 weights.
TANDEM_DEVICE Scales SignedScales(uint2 bytes, uint32_t units) {
  Scales scales = OuterScales(units);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    scales.inner[0][i] = SignedByte(bytes.x, i);
    scales.inner[1][i] = SignedByte(bytes.y, i);
  }
  return scales;
}

struct InnerAndUnits {
  uint2 inner;
  uint32_t units;
};

struct InnerAndTwoUnits {
  uint2 inner;
  uint2 units;
};

template <DType kType>
struct Q3KSide : SideOf<kType> {
  static constexpr float kUnit = 0.25F;
  static constexpr bool kLoadsOneUnit = true;
  SixBitPlanes inner;
  uint32_t units[kWarp / 4];

  // The upper row's in lanes 4g and 4g + 1, and the lower row's in the other two.
  TANDEM_DEVICE uint32_t LoadUnit(int lane) const {
    return __ldcs(reinterpret_cast<const uint16_t*>(units) + (lane >> 1));
  }

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t values[8];
    for (int i = 0; i < 8; ++i) values[i] = file.Scale(i / 4, i % 4);
    inner.Pack(file.lane, values);
    if (file.lane % 4 == 0) units[file.lane / 4] = file.Units();
  }
  using Loaded = InnerAndUnits;
  TANDEM_DEVICE Loaded Load(int lane) const { return {inner.Load(lane), __ldcs(&units[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    return SignedScales(SixBitPlanes::Bytes(loaded.inner), loaded.units);
  }
};

template <DType kType>
struct Q6KSide : SideOf<kType> {
  uint2 inner[kWarp];
  uint32_t units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t words[2] = {};
    for (int i = 0; i < 8; ++i) WriteBits(file.Scale(i / 4, i % 4) & 0xFF, 8 * i, words);
    inner[file.lane] = {words[0], words[1]};
    if (file.lane % 4 == 0) units[file.lane / 4] = file.Units();
  }
  using Loaded = InnerAndUnits;
  TANDEM_DEVICE Loaded Load(int lane) const { return {__ldcs(&inner[lane]), __ldcs(&units[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) { return SignedScales(loaded.inner, loaded.units); }
};

// A 4-bit scale and minimum for each 16 weights.
template <DType kType>
struct Q2KSide : SideOf<kType> {
  uint2 inner[kWarp];
  uint2 units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t words[2] = {};
    for (int i = 0; i < 8; ++i)
      WriteBits(file.Scale(i / 4, i % 4) | file.Min(i / 4, i % 4) << 4, 8 * i, words);
    inner[file.lane] = {words[0], words[1]};
    if (file.lane % 4 == 0) units[file.lane / 4] = {file.Units(), file.Units(1)};
  }
  using Loaded = InnerAndTwoUnits;
  TANDEM_DEVICE Loaded Load(int lane) const { return {__ldcs(&inner[lane]), __ldcs(&units[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    Scales scales = OuterScales(loaded.units, 0.0625F);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = i < 4 ? loaded.inner.x : loaded.inner.y;
      scales.inner[i / 4][i % 4] = UnsignedByte(word & 0x0F0F0F0FU, i % 4);
      scales.inner_min[i / 4][i % 4] = UnsignedByte(word & 0xF0F0F0F0U, i % 4);
    }
    return scales;
  }
};

// Q4_K and Q5_K: a 6-bit scale and minimum for each 32 weights.
template <DType kType>
struct MinSide : SideOf<kType> {
  static constexpr float kUnit = 0.25F;
  SixBitPlanes inner;  // Four scales, then four minima.
  uint2 units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t values[8];
    for (int i = 0; i < 4; ++i) {
      values[i] = file.Scale(i / 2, i % 2);
      values[4 + i] = file.Min(i / 2, i % 2);
    }
    inner.Pack(file.lane, values);
    if (file.lane % 4 == 0) units[file.lane / 4] = {file.Units(), file.Units(1)};
  }
  using Loaded = InnerAndTwoUnits;
  TANDEM_DEVICE Loaded Load(int lane) const { return {inner.Load(lane), __ldcs(&units[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    const uint2 bytes = SixBitPlanes::Bytes(loaded.inner);
    Scales scales = OuterScales(loaded.units);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales.inner[i / 2][i % 2] = UnsignedByte(bytes.x, i);
      scales.inner_min[i / 2][i % 2] = UnsignedByte(bytes.y, i);
    }
    return scales;
  }
};

// A signed 6-bit scale for each 32 weights. Three fill the tops of three bytes, and the fourth lies below
// them.
template <DType kType>
struct Iq4XsSide : SideOf<kType> {
  static constexpr float kUnit = 0.25F;
  uint16_t lows[kWarp];
  uint8_t highs[kWarp];
  uint32_t units[kWarp / 4];

  template <typename Lane>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t word = 0;
    for (int i = 0; i < 3; ++i)
      word |= ((file.Scale(i / 2, i % 2) & 63) << 2 | (file.Scale(1, 1) >> 2 * i & 3)) << 8 * i;
    lows[file.lane] = static_cast<uint16_t>(word);
    highs[file.lane] = static_cast<uint8_t>(word >> 16);
    if (file.lane % 4 == 0) units[file.lane / 4] = file.Units();
  }
  using Loaded = InnerAndUnits;
  TANDEM_DEVICE Loaded Load(int lane) const {
    return {{__ldcs(&lows[lane]), __ldcs(&highs[lane])}, __ldcs(&units[lane / 4])};
  }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    const uint32_t word = ShiftAndAdd<16>(loaded.inner.y, loaded.inner.x);
    Scales scales = OuterScales(loaded.units);
#pragma unroll
    for (int i = 0; i < 3; ++i) scales.inner[i / 2][i % 2] = SignedByte(word & 0xFCFCFCU, i);
    scales.inner[1][1] = SignedByte((word & 0x030303U) * (1U << 26 | 1U << 20 | 1U << 14), 3);
    return scales;
  }
};

}  // namespace tandem::cuda

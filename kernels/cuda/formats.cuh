// The weight types on the device: how a slab of 16 rows by 256 columns is packed, and read back.
//
// Lane 4g + t of a warp owns rows g and g + 8, columns 64t to 64t + 63: 128 weights. So all loads
// coalesce, each activation read serves two rows, and the weights are in the places where a tensor core
// wants them. Every quantised type reduces to
//     weight = outer * inner * (code - kZero) - outer_min * inner_min
// with an outer scale per row of the slab and an inner one per kSubCols columns.
#pragma once

#include "kernels/cuda/device.cuh"

namespace tandem::cuda {

constexpr int kLaneCols = 64;

// In shared memory, a slab's activations have four floats of padding after each lane's 64, which puts
// the four column groups in different banks.
constexpr int kLanePitch = kLaneCols + 4;
constexpr int kSlabPitch = 4 * kLanePitch;
TANDEM_DEVICE int Padded(int col) { return col + col / kLaneCols * 4; }

// A lane's scales; the first index is its upper or lower row.
struct Scales {
  float outer[2];
  float inner[2][4];
  float outer_min[2];
  float inner_min[2][2];
};

// One row's 256 weights in file layout.
struct FileRow {
  const uint8_t* bytes;
  TANDEM_DEVICE uint32_t Bits(int byte, int at, int count) const {
    return bytes[byte] >> at & ((1U << count) - 1);
  }
  TANDEM_DEVICE uint32_t Half(int byte) const { return bytes[byte] | bytes[byte + 1] << 8; }
  TANDEM_DEVICE uint32_t TwoBits(int first, int i) const {
    return Bits(first + 32 * (i / 128) + i % 32, 2 * (i / 32 % 4), 2);
  }
};

TANDEM_DEVICE float SignedByte(uint32_t word, int byte) {
  int value;  // Written so that it folds into the conversion.
  asm("bfe.s32 %0, %1, %2, 8;" : "=r"(value) : "r"(word), "r"(8 * byte));
  return static_cast<float>(value);
}

TANDEM_DEVICE float UnsignedByte(uint32_t word, int byte) {
  return static_cast<float>(word >> 8 * byte & 0xFF);
}

// Eight 6-bit values per lane, arranged so that six operations give eight bytes worth four times each.
struct SixBitPlanes {
  uint32_t words[kWarp];  // Values 0 to 3 in the top of each byte; below them, the low bits of 4 to 7.
  uint16_t highs[kWarp];  // The high four bits of values 4 to 7.

  TANDEM_DEVICE void Pack(int lane, const uint32_t (&values)[8]) {
    uint32_t word = 0;
    uint32_t high = 0;
    for (int i = 0; i < 4; ++i) {
      word |= (values[i] << 2 | (values[4 + i] & 3)) << 8 * i;
      high |= values[4 + i] >> 2 << (8 * (i % 2) + (i < 2 ? 4 : 0));
    }
    words[lane] = word;
    highs[lane] = static_cast<uint16_t>(high);
  }

  TANDEM_DEVICE uint2 Load(int lane) const { return {__ldcs(&words[lane]), __ldcs(&highs[lane])}; }

  static TANDEM_DEVICE uint2 Bytes(uint2 loaded) {
    return {loaded.x & 0xFCFCFCFCU,
            ((loaded.y | loaded.y << 20) & 0xF0F0F0F0U) | (loaded.x << 2 & 0x0C0C0C0CU)};
  }
};

// A type's side data has a Pack from the file, a Load of a lane's part, and a Decode of what was loaded.

// Q4_0 and Q8_0: one half for each 32 weights.
template <int kBlockBytes>
struct HalfSide {
  static constexpr int kSubCols = 32;
  static constexpr bool kHasMin = false;
  uint2 halves[kWarp];

  TANDEM_DEVICE void Pack(int lane, const FileRow (&rows)[2]) {
    const int first = lane % 4 * 2 * kBlockBytes;
    const auto pair = [&](const FileRow& row) {
      return row.Half(first) | row.Half(first + kBlockBytes) << 16;
    };
    halves[lane] = {pair(rows[0]), pair(rows[1])};
  }
  using Loaded = uint2;
  TANDEM_DEVICE Loaded Load(int lane) const { return __ldcs(&halves[lane]); }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    return {{1, 1},
            {{HalfBits(loaded.x), HalfBits(loaded.x >> 16)}, {HalfBits(loaded.y), HalfBits(loaded.y >> 16)}},
            {},
            {}};
  }
};

// Q3_K and Q6_K: a signed byte for each 16 weights, and a half for each row.
TANDEM_DEVICE Scales SignedScales(uint2 bytes, uint32_t halves, float unit) {
  Scales scales = {{HalfBits(halves) * unit, HalfBits(halves >> 16) * unit}, {}, {}, {}};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    scales.inner[0][i] = SignedByte(bytes.x, i);
    scales.inner[1][i] = SignedByte(bytes.y, i);
  }
  return scales;
}

struct SignedLoaded {
  uint2 inner;
  uint32_t outer;
};

struct Q3KSide {
  static constexpr int kSubCols = 16;
  static constexpr bool kHasMin = false;
  SixBitPlanes inner;
  uint32_t outer[kWarp / 4];

  TANDEM_DEVICE void Pack(int lane, const FileRow (&rows)[2]) {
    uint32_t values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const FileRow& row = rows[i / 4];
      const int sub = lane % 4 * 4 + i % 4;
      const uint32_t biased =
          row.Bits(96 + sub % 8, 4 * (sub / 8), 4) | row.Bits(104 + sub % 4, 2 * (sub / 4), 2) << 4;
      values[i] = biased ^ 32;
    }
    inner.Pack(lane, values);
    if (lane % 4 == 0) outer[lane / 4] = rows[0].Half(108) | rows[1].Half(108) << 16;
  }
  using Loaded = SignedLoaded;
  TANDEM_DEVICE Loaded Load(int lane) const { return {inner.Load(lane), __ldcs(&outer[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    return SignedScales(SixBitPlanes::Bytes(loaded.inner), loaded.outer, 0.25F);
  }
};

struct Q6KSide {
  static constexpr int kSubCols = 16;
  static constexpr bool kHasMin = false;
  uint2 inner[kWarp];
  uint32_t outer[kWarp / 4];

  TANDEM_DEVICE void Pack(int lane, const FileRow (&rows)[2]) {
    const int first = 192 + lane % 4 * 4;
    const auto four = [&](const FileRow& row) { return row.Half(first) | row.Half(first + 2) << 16; };
    inner[lane] = {four(rows[0]), four(rows[1])};
    if (lane % 4 == 0) outer[lane / 4] = rows[0].Half(208) | rows[1].Half(208) << 16;
  }
  using Loaded = SignedLoaded;
  TANDEM_DEVICE Loaded Load(int lane) const { return {__ldcs(&inner[lane]), __ldcs(&outer[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) { return SignedScales(loaded.inner, loaded.outer, 1); }
};

// Q4_K and Q5_K: a 6-bit scale and minimum for each 32 weights, and two halves for each row.
struct MinSide {
  static constexpr int kSubCols = 32;
  static constexpr bool kHasMin = true;
  SixBitPlanes inner;  // Four scales, then four minima.
  uint2 outer[kWarp / 4];

  TANDEM_DEVICE void Pack(int lane, const FileRow (&rows)[2]) {
    uint32_t values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const FileRow& row = rows[i / 2 % 2];
      const int sub = lane % 4 * 2 + i % 2;
      const int min = i / 4 * 4;
      values[i] = sub < 4 ? row.Bits(4 + min + sub, 0, 6)
                          : row.Bits(8 + sub, min, 4) | row.Bits(min + sub, 6, 2) << 4;
    }
    inner.Pack(lane, values);
    if (lane % 4 == 0)
      outer[lane / 4] = {rows[0].Half(0) | rows[1].Half(0) << 16, rows[0].Half(2) | rows[1].Half(2) << 16};
  }
  struct Loaded {
    uint2 inner, outer;
  };
  TANDEM_DEVICE Loaded Load(int lane) const { return {inner.Load(lane), __ldcs(&outer[lane / 4])}; }
  static TANDEM_DEVICE Scales Decode(Loaded loaded) {
    const uint2 bytes = SixBitPlanes::Bytes(loaded.inner);
    Scales scales = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales.outer[i / 2] = HalfBits(loaded.outer.x >> i / 2 * 16) * 0.25F;
      scales.outer_min[i / 2] = HalfBits(loaded.outer.y >> i / 2 * 16) * 0.25F;
      scales.inner[i / 2][i % 2] = UnsignedByte(bytes.x, i);
      scales.inner_min[i / 2][i % 2] = UnsignedByte(bytes.y, i);
    }
    return scales;
  }
};

// A type gives its codes' width and zero, its side data, and code i of a row in the file.
struct Q4_0 {
  static constexpr int kBits = 4, kZero = 8;
  using Side = HalfSide<18>;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.Bits(i / 32 * 18 + 2 + i % 16, i / 16 % 2 * 4, 4);
  }
};

struct Q8_0 {
  static constexpr int kBits = 8, kZero = 128;
  using Side = HalfSide<34>;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.bytes[i / 32 * 34 + 2 + i % 32] ^ 128U;
  }
};

struct Q3K {
  static constexpr int kBits = 3, kZero = 4;
  using Side = Q3KSide;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.TwoBits(32, i) | row.Bits(i % 32, i / 32, 1) << 2;
  }
};

struct Q4K {
  static constexpr int kBits = 4, kZero = 0;
  using Side = MinSide;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.Bits(16 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
  }
};

struct Q5K {
  static constexpr int kBits = 5, kZero = 0;
  using Side = MinSide;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.Bits(48 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4) | row.Bits(16 + i % 32, i / 32, 1) << 4;
  }
};

struct Q6K {
  static constexpr int kBits = 6, kZero = 32;
  using Side = Q6KSide;
  static TANDEM_DEVICE uint32_t Code(FileRow row, int i) {
    return row.Bits(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) | row.TwoBits(128, i) << 4;
  }
};

// Codes are taken this many at a time: the largest power of two that fits in 24 bits.
__host__ __device__ constexpr int WindowCodes(int bits) { return bits <= 3 ? 8 : (bits <= 6 ? 4 : 2); }

// A lane's 128 codes are one stream of bits, the upper row first, dealt out over kBits planes.
template <typename Type>
struct Slab {
  uint4 planes[Type::kBits][kWarp];
  typename Type::Side side;
};

// A lane's part of a quantised slab, in registers. The matvec uses only the constants, `table`, `side`,
// the Load of one slab, and Codes.
template <typename Type>
struct Packed {
  static constexpr bool kQuantized = true;
  static constexpr int kBits = Type::kBits;
  static constexpr int kZero = Type::kZero;
  static constexpr int kWindow = WindowCodes(kBits);
  static constexpr int kStepBits = kBits;  // Column c's code comes shifted up by c % kWindow * kStepBits.
  static constexpr int kTableWords = 0;    // Of a table that Codes looks up, at Table().
  using Source = Type;
  using Side = typename Type::Side;

  static TANDEM_DEVICE const uint32_t* Table() { return nullptr; }
  const uint32_t* table = Table();  // A kernel may point this at a copy in shared memory.
  uint32_t words[4 * kBits];
  typename Side::Loaded side;

  // The slab at (`tile`, `slab`) of a matrix that is `slabs` wide.
  TANDEM_DEVICE void Load(const std::byte* matrix, int tile, int slab, int slabs) {
    Load(matrix + (static_cast<size_t>(tile) * slabs + slab) * sizeof(Slab<Type>), LaneId());
  }

  TANDEM_DEVICE void Load(const std::byte* address, int lane) {
    const auto& slab = *reinterpret_cast<const Slab<Type>*>(address);
#pragma unroll
    for (int plane = 0; plane < kBits; ++plane) {
      const uint4 four = __ldcs(&slab.planes[plane][lane]);
      words[4 * plane] = four.x;
      words[4 * plane + 1] = four.y;
      words[4 * plane + 2] = four.z;
      words[4 * plane + 3] = four.w;
    }
    side = slab.side.Load(lane);
  }

  // A pattern n below 2^24, read as a float, is exactly n * 2^-149. So masking a code in place makes it
  // a float with no shift and no conversion: code * 2^(Shift(col) - 149). `row` and `col` must be known
  // at compile time. Flushing denormals to zero would silently ruin this.
  TANDEM_DEVICE float Tiny(int row, int col) const {
    const int bit = (row * kLaneCols + col / kWindow * kWindow) * kBits;
    const bool straddles = bit % 32 + kWindow * kBits > 32;
    const uint32_t low = words[bit / 32];
    const uint32_t window =
        straddles ? __funnelshift_r(low, words[bit / 32 + straddles], bit % 32) : low >> bit % 32;
    return __uint_as_float(window & ((1U << kBits) - 1) << Shift(col));
  }
  static TANDEM_DEVICE int Shift(int col) { return col % kWindow * kBits; }

  // The Tiny codes of four columns from `col` on.
  TANDEM_DEVICE float4 Codes(int row, int col) const {
    return {Tiny(row, col), Tiny(row, col + 1), Tiny(row, col + 2), Tiny(row, col + 3)};
  }

  // Four weights from `col` on, of the lane's upper or lower row.
  TANDEM_DEVICE float4 Weights(int row, int col) const {
    const Scales scales = Side::Decode(side);
    const int sub = col / Side::kSubCols;
    const float scale = scales.outer[row] * scales.inner[row][sub];
    const float offset =
        Side::kHasMin ? -scales.outer_min[row] * scales.inner_min[row][sub % 2] : -kZero * scale;
    const auto one = [&](int at) {
      const float unshift = __int_as_float((127 + 126 - Shift(at)) << 23);
      return fmaf(Tiny(row, at) * unshift, scale * 0x1p23F, offset);
    };
    return {one(col), one(col + 1), one(col + 2), one(col + 3)};
  }
};

struct F32 {
  using Four = float4;
  static TANDEM_DEVICE float4 Widen(Four four) { return four; }
};

struct F16 {
  using Four = uint2;
  static TANDEM_DEVICE float4 Widen(Four four) {
    return {HalfBits(four.x), HalfBits(four.x >> 16), HalfBits(four.y), HalfBits(four.y >> 16)};
  }
};

struct BF16 {
  using Four = uint2;
  static TANDEM_DEVICE float4 Widen(Four four) {
    return {__uint_as_float(four.x << 16), __uint_as_float(four.x & 0xFFFF0000U),
            __uint_as_float(four.y << 16), __uint_as_float(four.y & 0xFFFF0000U)};
  }
};

// The same view of a slab for the float types, which are read from their rows as they are needed.
template <typename Type>
struct Plain {
  static constexpr bool kQuantized = false;
  using Source = Type;
  using Four = typename Type::Four;

  const Four* upper;
  int row_pitch;

  TANDEM_DEVICE void Load(const std::byte* matrix, int tile, int slab, int slabs) {
    row_pitch = slabs * (kSlabCols / 4);
    upper = reinterpret_cast<const Four*>(matrix) +
            static_cast<size_t>(tile * kSlabRows + LaneId() / 4) * row_pitch +
            (slab * kSlabCols + LaneId() % 4 * kLaneCols) / 4;
  }

  TANDEM_DEVICE float4 Weights(int row, int col) const {
    return Type::Widen(__ldg(upper + row * 8 * row_pitch + col / 4));
  }
};

template <typename Format>
struct Tag {
  using Type = Format;
};

// Calls `visit` with the Tag of the type's view of a slab, in host or in device code.
#pragma nv_exec_check_disable
template <typename Visit>
__host__ __device__ __forceinline__ void WithFormat(DType type, Visit visit) {
  switch (type) {
    case DType::kF32:
      return visit(Tag<Plain<F32>>());
    case DType::kF16:
      return visit(Tag<Plain<F16>>());
    case DType::kBF16:
      return visit(Tag<Plain<BF16>>());
    case DType::kQ4_0:
      return visit(Tag<Packed<Q4_0>>());
    case DType::kQ8_0:
      return visit(Tag<Packed<Q8_0>>());
    case DType::kQ3_K:
      return visit(Tag<Packed<Q3K>>());
    case DType::kQ4_K:
      return visit(Tag<Packed<Q4K>>());
    case DType::kQ5_K:
      return visit(Tag<Packed<Q5K>>());
    case DType::kQ6_K:
      return visit(Tag<Packed<Q6K>>());
    default:
      return;
  }
}

static_assert(sizeof(Slab<Q4_0>) == SlabBytes(DType::kQ4_0) &&
              sizeof(Slab<Q8_0>) == SlabBytes(DType::kQ8_0) && sizeof(Slab<Q3K>) == SlabBytes(DType::kQ3_K) &&
              sizeof(Slab<Q4K>) == SlabBytes(DType::kQ4_K) && sizeof(Slab<Q5K>) == SlabBytes(DType::kQ5_K) &&
              sizeof(Slab<Q6K>) == SlabBytes(DType::kQ6_K));

}  // namespace tandem::cuda

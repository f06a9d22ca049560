// The weight types on the device: how a slab of 16 rows by 256 columns is packed, and read back.
//
// Lane 4g + t of a warp owns rows g and g + 8, columns 64t to 64t + 63: 128 weights. So all loads
// coalesce, each activation read serves two rows, and the weights are in the places where a tensor core
// wants them. Every quantised type reduces to
//     weight = kUnit * (outer * inner * (code - kZero) - outer_min * inner_min)
// with an outer scale per row of the slab and an inner one per kSubCols columns. formats/ has the bits.
#pragma once

#include "kernels/cuda/device/device.cuh"
#include "kernels/cuda/formats/codes.cuh"
#include "kernels/cuda/formats/grid.cuh"
#include "kernels/cuda/formats/sides.cuh"
#include "kernels/cuda/layout.h"

namespace tandem::cuda {

// In shared memory, a slab's activations have four floats of padding after each lane's 64, which puts
// the four column groups in different banks.
constexpr int kLanePitch = kLaneCols + 4;
constexpr int kSlabPitch = 4 * kLanePitch;
TANDEM_DEVICE int Padded(int col) { return col + col / kLaneCols * 4; }

// The lane whose part of a slab this thread takes. Neighbours take the same columns, since shared memory
// serves a 16-byte read twice as fast when pairs of lanes ask for one address.
TANDEM_DEVICE int SlabLane(int lane) { return (lane & 24) + (lane & 1) * 4 + (lane >> 1 & 3); }

// A quantised type is a coding and its side data.
template <DType kFileType, template <DType> class CodesOf, template <DType> class SideData>
struct Quantized : CodesOf<kFileType> {
  static constexpr DType kType = kFileType;
  using Side = SideData<kFileType>;
};

struct Q4_0 : Quantized<DType::kQ4_0, LinearCodes, HalfSide> {};
struct Q4_1 : Quantized<DType::kQ4_1, LinearCodes, TwoHalvesSide> {};
struct Q5_0 : Quantized<DType::kQ5_0, LinearCodes, HalfSide> {};
struct Q5_1 : Quantized<DType::kQ5_1, LinearCodes, TwoHalvesSide> {};
struct Q8_0 : Quantized<DType::kQ8_0, LinearCodes, HalfSide> {};
struct Q2K : Quantized<DType::kQ2_K, LinearCodes, Q2KSide> {};
struct Q3K : Quantized<DType::kQ3_K, LinearCodes, Q3KSide> {};
struct Q4K : Quantized<DType::kQ4_K, LinearCodes, MinSide> {};
struct Q5K : Quantized<DType::kQ5_K, LinearCodes, MinSide> {};
struct Q6K : Quantized<DType::kQ6_K, LinearCodes, Q6KSide> {};
struct IQ3XXS : Quantized<DType::kIQ3_XXS, GridCodes, Iq3XxsSide> {};
struct IQ3S : Quantized<DType::kIQ3_S, GridCodes, Iq3SSide> {};
struct IQ4XS : Quantized<DType::kIQ4_XS, BookCodes, Iq4XsSide> {};
struct IQ4NL : Quantized<DType::kIQ4_NL, BookCodes, HalfSide> {};
struct MXFP4 : Quantized<DType::kMXFP4, BookCodes, ExponentSide> {};

// Each lane's words of codes, dealt out four at a time. A last odd word has a narrow plane.
template <int kWords, int kOdd = kWords % 4>
struct Planes {
  uint4 fours[kWords / 4][kWarp];
};

template <int kWords>
struct Planes<kWords, 1> {
  uint4 fours[kWords / 4][kWarp];
  uint32_t last[kWarp];
};

template <typename Type>
struct Slab {
  Planes<Type::kWords> planes;
  typename Type::Side side;

  // Writes one lane's part, from a FileLane or a PanelLane.
  template <typename Lane = FileLane<Type::kType>>
  TANDEM_DEVICE void Pack(const Lane& file) {
    uint32_t words[Type::kWords] = {};
    Type::Pack(file, words);
    for (int i = 0; i + 4 <= Type::kWords; i += 4)
      planes.fours[i / 4][file.lane] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    if constexpr (Type::kWords % 4 != 0) planes.last[file.lane] = words[Type::kWords - 1];
    side.Pack(file);
  }
};

// A lane's part of a quantised slab, in registers. The matvec uses only the constants, `table`, `side`,
// the Load of one slab, and Codes.
template <typename Type>
struct Packed {
  static constexpr bool kQuantized = true;
  static constexpr int kZero = Type::kZero;
  static constexpr int kWindow = Type::kWindow;
  static constexpr int kStepBits = Type::kStepBits;
  static constexpr int kTableWords = Type::kTableWords;  // Of a table that Codes looks up, at Table().
  using Source = Type;
  using Side = typename Type::Side;
  static_assert(sizeof(Slab<Type>) == SlabBytes(Type::kType));

  static TANDEM_DEVICE const uint32_t* Table() {
    if constexpr (kTableWords == 0) {
      return nullptr;
    } else {
      static constexpr TableWords<kTableWords> kTable = Type::MakeTable();
      return kTable.words;
    }
  }
  const uint32_t* table = Table();  // A kernel may point this at a copy in shared memory.
  uint32_t words[Type::kWords];
  typename Side::Loaded side;

  // The slab at (`tile`, `slab`) of a matrix that is `slabs` wide.
  TANDEM_DEVICE void Load(const std::byte* matrix, int tile, int slab, int slabs, int lane = LaneId()) {
    Load(matrix + (static_cast<size_t>(tile) * slabs + slab) * sizeof(Slab<Type>), lane);
  }

  TANDEM_DEVICE void Load(const std::byte* address, int lane) {
    const auto& slab = *reinterpret_cast<const Slab<Type>*>(address);
#pragma unroll
    for (int i = 0; i + 4 <= Type::kWords; i += 4) {
      const uint4 four = __ldcs(&slab.planes.fours[i / 4][lane]);
      words[i] = four.x;
      words[i + 1] = four.y;
      words[i + 2] = four.z;
      words[i + 3] = four.w;
    }
    if constexpr (Type::kWords % 4 != 0) words[Type::kWords - 1] = __ldcs(&slab.planes.last[lane]);
    side = slab.side.Load(lane);
  }

  static TANDEM_DEVICE int Shift(int col) { return col % kWindow * kStepBits; }

  // The codes of four columns from `col` on, each as the denormal code * 2^(Shift(column) - 149). `row` and
  // `col` must be known at compile time.
  TANDEM_DEVICE float4 Codes(int row, int col) const { return Type::Read(words, side, table, row, col); }

  // One code, among other bits.
  TANDEM_DEVICE CodeBits Find(int row, int col) const {
    if constexpr (kTableWords == 0) {
      return Type::Find(words, row * kLaneCols + col);
    } else {
      const float4 four = Codes(row, col / 4 * 4);
      const float codes[4] = {four.x, four.y, four.z, four.w};
      return {__float_as_uint(codes[col % 4]), Shift(col)};
    }
  }

  // Four weights from `col` on, of the lane's upper or lower row.
  TANDEM_DEVICE float4 Weights(int row, int col) const {
    const Scales scales = Side::Decode(side);
    const int sub = col / Side::kSubCols;
    const float scale = scales.outer[row] * scales.inner[row][sub];
    const float offset = Side::kHasMin ? -Side::kUnit * scales.outer_min[row] * scales.inner_min[row][sub]
                                       : -kZero * Side::kUnit * scale;
    const auto one = [&](float code, int at) {
      const float unshift = __uint_as_float((127 + 126 - Shift(at)) << 23);
      return fmaf(code * unshift, scale * (Side::kUnit * 0x1p23F), offset);
    };
    const float4 codes = Codes(row, col);
    return {one(codes.x, col), one(codes.y, col + 1), one(codes.z, col + 2), one(codes.w, col + 3)};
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

  TANDEM_DEVICE void Load(const std::byte* matrix, int tile, int slab, int slabs, int lane = LaneId()) {
    row_pitch = slabs * (kSlabCols / 4);
    upper = reinterpret_cast<const Four*>(matrix) +
            static_cast<size_t>(tile * kSlabRows + lane / 4) * row_pitch +
            (slab * kSlabCols + lane % 4 * kLaneCols) / 4;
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
    case DType::kQ4_1:
      return visit(Tag<Packed<Q4_1>>());
    case DType::kQ5_0:
      return visit(Tag<Packed<Q5_0>>());
    case DType::kQ5_1:
      return visit(Tag<Packed<Q5_1>>());
    case DType::kQ8_0:
      return visit(Tag<Packed<Q8_0>>());
    case DType::kQ2_K:
      return visit(Tag<Packed<Q2K>>());
    case DType::kQ3_K:
      return visit(Tag<Packed<Q3K>>());
    case DType::kQ4_K:
      return visit(Tag<Packed<Q4K>>());
    case DType::kQ5_K:
      return visit(Tag<Packed<Q5K>>());
    case DType::kQ6_K:
      return visit(Tag<Packed<Q6K>>());
    case DType::kIQ3_XXS:
      return visit(Tag<Packed<IQ3XXS>>());
    case DType::kIQ3_S:
      return visit(Tag<Packed<IQ3S>>());
    case DType::kIQ4_XS:
      return visit(Tag<Packed<IQ4XS>>());
    case DType::kIQ4_NL:
      return visit(Tag<Packed<IQ4NL>>());
    case DType::kMXFP4:
      return visit(Tag<Packed<MXFP4>>());
  }
}

}  // namespace tandem::cuda

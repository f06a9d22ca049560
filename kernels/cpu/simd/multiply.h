// Products of panels (see panel.h) with a tile of tokens.
//
// Traffic: eight vectors of weights are unpacked into registers and then meet every token of the tile,
//          whose activations are broadcast. One loop thus serves decode and prefill.
// Order:   a lane sums its row from left to right, whatever else is in the panel or the tile.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/vector.h"

TANDEM_SIMD_BEGIN
namespace tandem::cpu::TANDEM_SIMD_NAMESPACE {

inline constexpr int kTileTokens = 16;
inline constexpr int kTileRows = 64;  // Their weights stay in the second-level cache from tile to tile.
inline constexpr size_t kPrefetchBytes = 2048;

// kLanes rows of a panel, from row `lane`, and the tokens that they multiply.
struct Strip {
  const uint8_t* panel;
  size_t lane;
  int cols;
  int tokens;
  const std::byte* inputs[kTileTokens];
};

// Adds each token's products to its vector of `sums`.
using StripKernel = void (*)(const Strip& strip, Floats* sums);

template <size_t kBytes>
TANDEM_INLINE void PrefetchAhead(const uint8_t* weights) {
  TANDEM_UNROLL
  for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(weights + kPrefetchBytes + line);
}

TANDEM_INLINE void AddRun(const Floats* weights, const Strip& strip, int col, Floats* sums) {
  for (int token = 0; token < strip.tokens; ++token) {
    const float* x = reinterpret_cast<const float*>(strip.inputs[token]) + col;
    Floats even = weights[0] * x[0];
    Floats odd = weights[1] * x[1];
    TANDEM_UNROLL
    for (int i = 2; i < kRunCols; i += 2) {
      even = Fma(weights[i], Splat(x[i]), even);
      odd = Fma(weights[i + 1], Splat(x[i + 1]), odd);
    }
    sums[token] += even + odd;
  }
}

template <DType kType>
void MultiplyFloats(const Strip& strip, Floats* __restrict sums) {
  constexpr size_t kBytes = InfoOf(kType).block_bytes;
  const uint8_t* column = strip.panel + strip.lane * kBytes;
  for (int col = 0; col < strip.cols; col += kRunCols) {
    PrefetchAhead<kBytes * kPanelRows * kRunCols>(column);
    Floats weights[kRunCols];
    TANDEM_UNROLL
    for (Floats& weight : weights) {
      if constexpr (kType == DType::kF32) weight = Load(column);
      if constexpr (kType == DType::kF16) weight = LoadHalves(column);
      if constexpr (kType == DType::kBF16) weight = As<Floats>(LoadUint16(column) << 16);
      column += kBytes * kPanelRows;
    }
    AddRun(weights, strip, col, sums);
  }
}

// A book's levels plus `offset`.
template <DType kType>
constexpr Book RaisedBook(int offset) {
  Book book = BookOf<kType>();
  for (int8_t& level : book) level = static_cast<int8_t>(level + offset);
  return book;
}

// One slice of a strip: weight = scale * factors[column / 16] * (code - kOffset) - min * min_factors[column /
// 16].
template <DType kType>
struct Slice {
  static constexpr BlockFormat kFormat = FormatOf(kType);
  static constexpr int kBits = kFormat.bits;
  static constexpr bool kSigned = kFormat.zero == 128;  // Unsigned, two products would overflow 16 bits.
  static constexpr int kOffset = kSigned ? 0 : kFormat.zero;
  static constexpr int kCodesBelow = std::max(1 << kBits, 2 * kFormat.zero);
  static constexpr Book kBook = RaisedBook<kType>(kOffset);

  TANDEM_INLINE Slice(const uint8_t* block, int slice, size_t lane) {
    scale = kType == DType::kMXFP4 ? As<Floats>(LoadUint16(block + 2 * lane) << 16)
                                   : LoadHalves(block + 2 * lane) * Block<kType>::kUnitFactor;
    if constexpr (kFormat.has_min) min = LoadHalves(block + kPairsBytes + 2 * lane);
    if constexpr (kFormat.scaling == Scaling::kNone) {
      min = -min;
    } else {
      const Shorts pair = LoadInt8(block + kFormat.scales_at(slice) + 2 * lane);
      if constexpr (kFormat.scaling == Scaling::kPerSlice) {
        scale *= ToFloats(Pick(pair, slice % 2));
      } else if constexpr (kFormat.scaling == Scaling::kPerHalf) {
        factors = pair;
      } else if constexpr (kFormat.scaling == Scaling::kScaleAndMin) {
        scale *= ToFloats(As<Ints>(pair) & 0xFFFF);
        min *= ToFloats(Pick(pair, 1));
      } else {
        factors = pair & 15;
        min_factors = pair >> 4 & 15;
      }
    }
    const uint8_t* planes = block + kFormat.codes_at() + slice * kFormat.slice_bytes() + kSliceRuns * lane;
    PrefetchAhead<kFormat.slice_bytes() + kPairsBytes>(planes);
    TANDEM_UNROLL
    for (int i = 0; i < kRunCols; ++i) {
      const uint8_t* plane = planes + i * kBits / 8 * kPlaneBytes;
      const int shift = i * kBits % 8;
      const int low_bits = shift + kBits > 8 ? 8 - shift : kBits;
      codes[i] = Load<Ints>(plane) >> shift & ByteMask(low_bits);
      if (low_bits < kBits)
        codes[i] |= (Load<Ints>(plane + kPlaneBytes) & ByteMask(kBits - low_bits)) << low_bits;
      if constexpr (kFormat.coding != Coding::kLinear) codes[i] = LookUpBytes(kBook.data(), codes[i]);
    }
  }

  static TANDEM_INLINE Ints Pick(Shorts pairs, int which) {
    return As<Ints>(pairs) << (16 - 16 * which) >> 16;
  }

  static TANDEM_INLINE int32_t ByteMask(int bits) {
    return static_cast<int32_t>(0x01010101U * ((1U << bits) - 1));
  }

  TANDEM_INLINE void ExpandRun(int run, Floats* weights) const {
    const Floats step = scale * ToFloats(Pick(factors, run / 2));
    const Floats base =
        -(kOffset == 0 ? min * ToFloats(Pick(min_factors, run / 2)) : step * static_cast<float>(kOffset));
    TANDEM_UNROLL
    for (int i = 0; i < kRunCols; ++i) {
      weights[i] = Fma(ToFloats(codes[i] << (24 - 8 * run) >> 24), step, base);
    }
  }

  TANDEM_INLINE Floats Dot(const RoundedSlice& x) const {
    // How many pairs of products fit in 16 bits. Each half of a lane has one half of the slice.
    constexpr int kShortTerms = kSigned ? 1 : std::min(kRunCols, 128 / kCodesBelow);
    const auto half_sums = As<Shorts>(Load<int32_t>(x.half_sums) + Ints{});
    Ints sum = {};
    if constexpr (kOffset != 0) sum = DotShorts(half_sums, factors * int16_t{-kOffset});
    Shorts terms = {};
    TANDEM_UNROLL
    for (int i = 0; i < kRunCols; ++i) {
      const Ints activations = Load<int32_t>(x.codes[i]) + Ints{};
      terms += kSigned ? DotSignedBytes(codes[i], activations) : DotBytes(codes[i], activations);
      if ((i + 1) % kShortTerms == 0) {
        sum += DotShorts(terms, factors);
        terms = Shorts{};
      }
    }
    const Floats product = ToFloats(sum) * (scale * x.scale);
    if constexpr (kFormat.scaling == Scaling::kNibblesPerHalf)
      return Fma(ToFloats(DotShorts(half_sums, min_factors)), min * -x.scale, product);
    return kFormat.has_min ? Fma(-min, Splat(x.sum), product) : product;
  }

  Ints codes[kRunCols];  // Byte `run` of a lane of codes[i] is column 8 * run + i.
  Shorts factors = Shorts{} + 1;
  Shorts min_factors = Shorts{} + 1;
  Floats scale;
  Floats min = {};
};

enum class Activations : uint8_t { kFloat, kRounded, kRoundedOneToken };

template <DType kType, Activations kActivations>
void MultiplyCodes(const Strip& strip, Floats* __restrict sums) {
  constexpr BlockFormat kFormat = FormatOf(kType);
  Floats single = {};  // One token's sum can stay in a register.
  const uint8_t* block = strip.panel;
  for (int first = 0; first < strip.cols / kSliceCols; first += kFormat.slices(), block += kFormat.bytes()) {
    for (int i = 0; i < kFormat.slices(); ++i) {
      const Slice<kType> slice(block, i, strip.lane);
      if constexpr (kActivations == Activations::kRoundedOneToken) {
        single += slice.Dot(reinterpret_cast<const RoundedSlice*>(strip.inputs[0])[first + i]);
      } else if constexpr (kActivations == Activations::kRounded) {
        for (int token = 0; token < strip.tokens; ++token) {
          sums[token] += slice.Dot(reinterpret_cast<const RoundedSlice*>(strip.inputs[token])[first + i]);
        }
      } else {
        for (int run = 0; run < kSliceRuns; ++run) {
          Floats weights[kRunCols];
          slice.ExpandRun(run, weights);
          AddRun(weights, strip, (first + i) * kSliceCols + run * kRunCols, sums);
        }
      }
    }
  }
  if constexpr (kActivations == Activations::kRoundedOneToken) sums[0] = single;
}

template <DType kType>
StripKernel KernelOf(const Product& product) {
  if constexpr (IsQuantized(kType)) {
    if (!product.rounded) return MultiplyCodes<kType, Activations::kFloat>;
    if (product.tokens == 1) return MultiplyCodes<kType, Activations::kRoundedOneToken>;
    return MultiplyCodes<kType, Activations::kRounded>;
  } else {
    return MultiplyFloats<kType>;
  }
}

template <typename Byte>
TANDEM_INLINE Byte* RowOf(const TokenRows<Byte>& rows, int token) {
  return rows.start + (rows.index == nullptr ? token : rows.index[token]) * rows.stride_bytes;
}

inline void Multiply(const Product& product) {
  const StripKernel kernel =
      WithType(product.type, [&](auto known) { return KernelOf<known.value>(product); });
  const size_t panel_bytes = PanelBytes(product.type, product.cols);
  Strip strip = {};
  strip.cols = product.cols;
  for (int first_row = 0; first_row < product.rows; first_row += kTileRows) {
    for (int first_token = 0; first_token < product.tokens; first_token += kTileTokens) {
      strip.tokens = std::min(kTileTokens, product.tokens - first_token);
      float* outputs[kTileTokens];
      for (int token = 0; token < strip.tokens; ++token) {
        strip.inputs[token] = RowOf(product.inputs, first_token + token);
        outputs[token] = reinterpret_cast<float*>(RowOf(product.outputs, first_token + token));
      }
      Floats sums[kTileTokens] = {};
      for (int row = first_row; row < std::min(product.rows, first_row + kTileRows); row += kLanes) {
        strip.panel = product.panels + row / kPanelRows * panel_bytes;
        strip.lane = row % kPanelRows;
        kernel(strip, sums);
        const int left = product.rows - row;
        const Floats bias = product.bias == nullptr ? Floats{} : LoadUpTo(product.bias + row, left);
        for (int token = 0; token < strip.tokens; ++token) {
          Floats result = sums[token] + bias;
          if (product.accumulate) result += LoadUpTo(outputs[token] + row, left);
          StoreUpTo(result, left, outputs[token] + row);
          sums[token] = Floats{};
        }
      }
    }
  }
}

}  // namespace tandem::cpu::TANDEM_SIMD_NAMESPACE
TANDEM_SIMD_END

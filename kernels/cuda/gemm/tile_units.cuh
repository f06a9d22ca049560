// The arithmetic of a product by tiles (tiles.cu): a warp's slabs, times a batch of staged inputs.
//
// A Unit keeps the sums of kTiles tiles for kTokens tokens. An input's slab is kChunks times 16 bytes, and
// kPitch of those apart when staged. A lane's results are [its token, from TokenOf][kLaneRows], whose
// rows lie 8 apart from FirstRow on.
#pragma once

#include <type_traits>

#include "kernels/cuda/formats/halves.cuh"

namespace tandem::cuda {

// Calls `visit` with `index`, one of kCount from kFirst on, as a constant.
template <int kFirst, int kCount, typename Visit>
TANDEM_DEVICE void WithIndex(int index, Visit visit) {
  if constexpr (kCount == 1) {
    visit(std::integral_constant<int, kFirst>());
  } else if (index < kFirst + kCount / 2) {
    WithIndex<kFirst, kCount / 2>(index, visit);
  } else {
    WithIndex<kFirst + kCount / 2, kCount / 2>(index, visit);
  }
}

// Hides from the compiler that a slab is what it was. Or it unpacks all codes ahead of a loop, into registers
// that it does not have.
template <typename Type>
TANDEM_DEVICE void KeepPacked(Packed<Type>& slab) {
#pragma unroll
  for (uint32_t& word : slab.words) asm volatile("" : "+r"(word));
}

template <typename Type>
TANDEM_DEVICE void KeepPacked(Plain<Type>& /*slab*/) {}

// Multiply-adds in float32. A lane sums its own columns, and four lanes' sums are joined at the end.
struct FloatUnit {
  static constexpr bool kHalves = false;
  static constexpr int kTiles = 2;  // Each read of an input serves four rows.
  static constexpr int kTokens = kFloatTileTokens;
  static constexpr int kGroup =
      4;  // Tokens are skipped or multiplied this many at a time; the first, half as many.
  static constexpr int kChunks = kSlabCols / 4;
  static constexpr int kPitch = kSlabPitch / 4;
  static constexpr int kMaxWarps = 4;  // Of a block.
  static constexpr int kStages = 1;
  static constexpr int kSpare = kGroup;
  static constexpr int kResults = kTokens;
  static constexpr int kLaneRows = 1;

  float sums[kTokens][2 * kTiles] = {};

  static TANDEM_DEVICE int Lane() { return SlabLane(LaneId()); }
  static TANDEM_DEVICE int TokenOf(int own) { return own; }
  static TANDEM_DEVICE int FirstRow() { return Lane() % 4 * 8 + Lane() / 4; }

  // A whole warp calls these two.
  static TANDEM_DEVICE void Stage(uint4* staged, const uint4* slab, int /*token*/) {
    const uint4 fours[2] = {__ldcg(slab + LaneId()), __ldcg(slab + kWarp + LaneId())};
    staged[Padded(4 * LaneId()) / 4] = fours[0];
    staged[Padded(4 * LaneId()) / 4 + kPitch / 2] = fours[1];
  }

  // Only the unpacking differs from eight columns to the next. Unrolled, the rest would overflow the cache of
  // instructions.
  template <typename Format>
  TANDEM_DEVICE void Multiply(Format (&weights)[kTiles], const uint4* staged, int tokens) {
    const auto* x = reinterpret_cast<const float4*>(staged) + Lane() % 4 * (kLanePitch / 4);
#pragma unroll 1
    for (int eight = 0; eight < kLaneCols / 8; ++eight, x += 2) {
      float4 rows[2][2 * kTiles];
      WithIndex<0, kLaneCols / 8>(eight, [&](auto known) {
        for (Format& slab : weights) KeepPacked(slab);
#pragma unroll
        for (int i = 0; i < 4 * kTiles; ++i)
          rows[i % 2][i / 2] = weights[i / 4].Weights(i / 2 % 2, 8 * known.value + i % 2 * 4);
      });
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token > 0 && (token % kGroup == 0 || token == kGroup / 2) && token >= tokens) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float4 four = x[token * kPitch + half];
#pragma unroll
          for (int row = 0; row < 2 * kTiles; ++row)
            sums[token][row] = Dot(rows[half][row], four, sums[token][row]);
        }
      }
    }
  }

  TANDEM_DEVICE void Finish(float (&results)[kResults]) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) results[token] = SumEach<4, 2>(sums[token]);
  }
};

// Tensor cores, to which a lane's weights are a valid fragment as they are.
template <int kTileCount, int kTokenCount>
struct HalfUnit {
  static constexpr bool kHalves = true;
  static constexpr int kTiles = kTileCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kGroup = 8;
  static constexpr int kChunks = kSlabCols / 8;
  static constexpr int kPitch = kChunks;
  static constexpr int kMaxWarps = 8;
  static constexpr int kStages = 2;
  static constexpr int kSpare =
      kTokens < 32 ? kTokens : 32;  // Inputs past the last that may be read, to no effect.
  static constexpr int kResults = kTiles * kTokens / 2;
  static constexpr int kLaneRows = 2 * kTiles;

  float sums[kTokens / kGroup][kTiles][4] = {};

  static TANDEM_DEVICE int Lane() { return LaneId(); }
  static TANDEM_DEVICE int TokenOf(int own) { return own / 2 * kGroup + LaneId() % 4 * 2 + own % 2; }
  static TANDEM_DEVICE int FirstRow() { return LaneId() / 4; }

  // Odd tokens swap the halves of each 128 bytes, so that two tokens' reads cover all banks.
  static TANDEM_DEVICE void Stage(uint4* staged, const uint4* slab, int token) {
    StartCopy(staged + (LaneId() ^ token % 2 * 4), slab + LaneId());
  }

  template <typename Format>
  TANDEM_DEVICE void Multiply(const Format (&weights)[kTiles], const uint4* staged, int tokens) {
    // A product that is skipped within the loop takes nearly as long as one that is made.
    if (kTokens > kSpare && tokens <= kSpare) return MultiplyGroups<kSpare / kGroup>(weights, staged);
    MultiplyGroups<kTokens / kGroup>(weights, staged);
  }

  template <int kGroups, typename Format>
  TANDEM_DEVICE void MultiplyGroups(const Format (&weights)[kTiles], const uint4* staged) {
    const int own = LaneId() / 4 * kPitch + LaneId() % 8;
#pragma unroll
    for (int col = 0; col < kLaneCols; col += 8) {
      uint4 fragments[2][kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 upper = HalfWeights(weights[tile], 0, col);
        const uint4 lower = HalfWeights(weights[tile], 1, col);
        fragments[0][tile] = {upper.x, lower.x, upper.y, lower.y};
        fragments[1][tile] = {upper.z, lower.z, upper.w, lower.w};
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 eight = staged[(own ^ col / 2 % 8) + (group * kGroup * kPitch + col / 16 * 8)];
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          MultiplyHalves(sums[group][i % kTiles], fragments[i / kTiles][i % kTiles],
                         i < kTiles ? uint2{eight.x, eight.y} : uint2{eight.z, eight.w});
        }
      }
    }
  }

  TANDEM_DEVICE void Finish(float (&results)[kResults]) const {
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const int token = i / kLaneRows;
      const int row = i % kLaneRows;
      results[i] = sums[token / 2][row / 2][row % 2 * 2 + token % 2];
    }
  }
};

// For few tokens, where memory is the limit and many warps keep it busy; and for many.
template <int kTokens>
using NarrowUnit = HalfUnit<1, kTokens>;
using WideUnit = HalfUnit<2, kMostTileTokens>;

}  // namespace tandem::cuda

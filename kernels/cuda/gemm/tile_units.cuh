// The arithmetic of a product by tiles (tiles.cu): a warp's slabs, times a batch of staged inputs.
//
// A Unit keeps the sums of kTiles tiles for kTokens tokens. An input's slab is kChunks times 16 bytes, and
// kPitch of those apart when staged. Result i of a lane belongs to TokenOf(i) and to RowOf(i) of the tiles.
#pragma once

#include "kernels/cuda/formats/halves.cuh"

namespace tandem::cuda {

// Multiply-adds in float32. A lane sums its own columns, and four lanes' sums are joined at the end.
struct FloatUnit {
  static constexpr bool kHalves = false;
  static constexpr int kTiles = 2;  // Each read of an input serves four rows.
  static constexpr int kTokens = kFloatTileTokens;
  static constexpr int kGroup = 2;  // Tokens are skipped or multiplied this many at a time.
  static constexpr int kChunks = kSlabCols / 4;
  static constexpr int kPitch = kSlabPitch / 4;
  static constexpr int kStages = 1;
  static constexpr int kResults = kTokens;

  float sums[kTokens][2 * kTiles] = {};

  static TANDEM_DEVICE int Lane() { return SlabLane(LaneId()); }
  static TANDEM_DEVICE int TokenOf(int result) { return result; }
  static TANDEM_DEVICE int RowOf(int /*result*/) { return Lane() % 4 * 8 + Lane() / 4; }

  // A whole warp calls these two.
  static TANDEM_DEVICE void Stage(uint4* staged, const uint4* slab) {
    const uint4 fours[2] = {__ldcg(slab + LaneId()), __ldcg(slab + kWarp + LaneId())};
    staged[Padded(4 * LaneId()) / 4] = fours[0];
    staged[Padded(4 * LaneId()) / 4 + kPitch / 2] = fours[1];
  }

  template <typename Format>
  TANDEM_DEVICE void Multiply(const Format (&weights)[kTiles], const uint4* staged, int tokens) {
    const auto* x = reinterpret_cast<const float4*>(staged) + Lane() % 4 * (kLanePitch / 4);
#pragma unroll
    for (int col = 0; col < kLaneCols; col += 4) {
      float4 rows[2 * kTiles];
#pragma unroll
      for (int row = 0; row < 2 * kTiles; ++row) rows[row] = weights[row / 2].Weights(row % 2, col);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token > 0 && token % (token < 4 ? kGroup : 2 * kGroup) == 0 && token >= tokens) break;
        const float4 four = x[token * kPitch + col / 4];
#pragma unroll
        for (int row = 0; row < 2 * kTiles; ++row) sums[token][row] = Dot(rows[row], four, sums[token][row]);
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
  static constexpr int kPitch = kChunks + 4;  // Two tokens' reads then cover all banks.
  static constexpr int kStages = 2;
  static constexpr int kResults = kTiles * kTokens / 2;

  float sums[kTokens / kGroup][kTiles][4] = {};

  static TANDEM_DEVICE int Lane() { return LaneId(); }
  static TANDEM_DEVICE int TokenOf(int result) {
    return result / (4 * kTiles) * kGroup + LaneId() % 4 * 2 + result % 2;
  }
  static TANDEM_DEVICE int RowOf(int result) { return result / 2 % (2 * kTiles) * 8 + LaneId() / 4; }

  static TANDEM_DEVICE void Stage(uint4* staged, const uint4* slab) {
    StartCopy(staged + LaneId(), slab + LaneId());
  }

  template <typename Format>
  TANDEM_DEVICE void Multiply(const Format (&weights)[kTiles], const uint4* staged, int tokens) {
    const uint4* x = staged + LaneId() / 4 * kPitch + LaneId() % 4;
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
      for (int group = 0; group < kTokens / kGroup; ++group) {
        if (group > 0 && group * kGroup >= tokens) continue;
        const uint4 eight = x[group * kGroup * kPitch + col / 2];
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
    for (int i = 0; i < kResults; ++i)
      results[i] = sums[i / (4 * kTiles)][i / 4 % kTiles][i % 4] * (1 / kHalfWeightFactor);
  }
};

// For few tokens, where memory is the limit and many warps keep it busy; and for many.
using NarrowUnit = HalfUnit<1, 16>;
using WideUnit = HalfUnit<2, 48>;

}  // namespace tandem::cuda

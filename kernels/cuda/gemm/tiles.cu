// Shares a product by tiles among blocks, and launches it.
#include "kernels/cuda/gemm/tiles.cuh"

#include <algorithm>

namespace tandem::cuda {
namespace {

using tiles::Job;
using tiles::Part;

template <typename Unit>
constexpr int kEntryBytes = Unit::kPitch * sizeof(uint4);

// The most slabs of inputs that a block stages at once. Where the die allows, 64 leave room for more blocks.
template <typename Unit>
int MostEntries(const Queue& queue) {
  constexpr int kOtherBytes = 3 << 10;
  if (!Unit::kHalves) return 2 * Unit::kTokens;
  return std::min(64,
                  ((queue.shared_bytes - kOtherBytes) / kEntryBytes<Unit> - Unit::kSpare) / Unit::kStages);
}

template <typename Unit>
int MostTokens(const Queue& queue) {
  return std::min(Unit::kTokens, MostEntries<Unit>(queue) / 8 * 8);
}

constexpr int kMostPassSlabs = 8;  // Longer blocks end too unevenly.

struct Sharing {
  Job job;
  int warps;  // Of all blocks that have work, if all of each matrix is computed.
};

// Every block reads all the inputs of its columns. With few tiles and many inputs, those reads would take
// longer than a launch that adds up splits. `warps` would take the product unshared.
template <typename Unit>
int SplitSlabs(const Queue& queue, const TileProduct& product, const Part& part, int warps) {
  constexpr int kLeastSplitInputs = 128;  // Slabs, of all rows.
  constexpr int kRowsPerSplitSlab = 32;   // A shorter split costs more to write and add than to multiply.
  const Matrix& matrix = part.factor.matrix;
  const int slabs = SlabCount(matrix);
  if (!Unit::kHalves || product.partials == nullptr || part.slab_bytes == 0 ||
      slabs * product.rows < kLeastSplitInputs)
    return slabs;
  const int resident = queue.sms * Unit::kMaxWarps * tiles::HalfBlocksPerSm<Unit>();
  const size_t room = ProjectScratch::PartialFloats(matrix, product.rows) / product.rows / matrix.rows;
  const int splits =
      std::min({resident / warps, static_cast<int>(room), kRowsPerSplitSlab * slabs / product.rows});
  return splits >= 3 ? CeilDiv(slabs, splits) : slabs;
}

// The order of a row's sum follows from this, so it must not depend on a matrix's range of rows.
template <typename Unit>
Sharing Share(const Queue& queue, const TileProduct& product) {
  Sharing sharing = {
      {{}, product.count, product.rows, product.accumulate, 0, 0, product.order, product.times}, 0};
  const int pairs = product.rows * product.used;
  const int most_tokens = MostTokens<Unit>(queue);
  int warps[TileProduct::kMaxFactors] = {};
  for (int i = 0; i < product.count; ++i) {
    Part& part = sharing.job.parts[i];
    part.factor = product.factors[i];
    const Matrix& matrix = part.factor.matrix;
    part.slab_bytes = IsQuantized(matrix.type) ? static_cast<int>(SlabBytes(matrix.type)) : 0;
    part.expert_bytes = ExpertBytes(matrix);
    part.tokens = std::min(product.rows, most_tokens);
    int busy_batches = 0;
    if (part.factor.pairs_per_input > 0) {
      part.batches = ExpertOrder::MostBatches(matrix.count, pairs, most_tokens);
      busy_batches = std::max(pairs / most_tokens, std::min(matrix.count, pairs));
    } else {
      part.tokens = std::min(part.tokens, EvenBatch(product.rows, most_tokens));
      busy_batches = part.batches = CeilDiv(product.rows, part.tokens);
    }
    warps[i] = busy_batches * CeilDiv(TileCount(matrix), Unit::kTiles);
    part.split_slabs = SplitSlabs<Unit>(queue, product, part, warps[i]);
    part.splits = CeilDiv(SlabCount(matrix), part.split_slabs);
    sharing.warps += warps[i] *= part.splits;
  }
  const int wanted = queue.sms * (Unit::kTiles == 1 ? 20 : 12);
  const int unshared = sharing.warps;
  for (int i = 0; i < product.count; ++i) {
    Part& part = sharing.job.parts[i];
    const int most =
        part.splits > 1
            ? 1
            : std::min({Unit::kMaxWarps, part.split_slabs, MostEntries<Unit>(queue) / part.tokens});
    while (2 << part.way_shift <= most && unshared << part.way_shift < wanted) ++part.way_shift;
    sharing.warps += (warps[i] << part.way_shift) - warps[i];
    sharing.job.entries = std::max(sharing.job.entries, part.tokens << part.way_shift);
  }
  // Room for more saves barriers, but an expert's few tokens seldom need it.
  const bool roomy = Unit::kHalves && Unit::kTiles == 1 && product.used == 0;
  sharing.job.entries = std::max(sharing.job.entries, roomy ? MostEntries<Unit>(queue) : 16);
  // A block of a narrow matrix is short, and needs its inputs only once for any number of tiles.
  for (int i = 0; i < product.count; ++i) {
    Part& part = sharing.job.parts[i];
    const int slabs = part.split_slabs;
    part.passes = 1;
    while (part.way_shift == 0 && slabs <= sharing.job.entries / part.tokens * Unit::kStages &&
           2 * part.passes * slabs <= kMostPassSlabs && sharing.warps >= 4 * part.passes * wanted &&
           2 * part.passes * Unit::kTiles * Unit::kMaxWarps <= TileCount(part.factor.matrix))
      part.passes *= 2;
  }
  return sharing;
}

// Launches the parts that have `Format`.
template <typename Format, typename Unit, typename HasFormat>
void LaunchParts(Queue& queue, const Job& whole, HasFormat has_format) {
  if (whole.part_count == 0) return;
  Job job = whole;
  job.part_count = 0;
  // A dense product starts before its input is there. Experts are known late, and more would hold up their
  // inputs.
  const bool routed = whole.parts[whole.part_count - 1].factor.pairs_per_input > 0;
  job.rounds_ahead = routed ? 1 : 2;
  int warps = routed && Unit::kTiles == 1 ? 4 : Unit::kMaxWarps;
  for (int i = 0; i < whole.part_count; ++i) warps = std::max(warps, 1 << whole.parts[i].way_shift);
  int blocks = 0;
  int bytes = (Unit::kStages * job.entries + Unit::kSpare) * kEntryBytes<Unit>;
  for (int i = 0; i < whole.part_count; ++i) {
    const Matrix& matrix = whole.parts[i].factor.matrix;
    if (matrix.rows_in_range() == 0 || !has_format(matrix.type)) continue;
    Part& part = job.parts[job.part_count++] = whole.parts[i];
    part.first_block = blocks;
    part.runs =
        CeilDiv(matrix.rows_in_range(), kSlabRows * Unit::kTiles * part.passes * (warps >> part.way_shift));
    blocks += part.runs * part.batches * part.splits;
    if (part.way_shift > 0)
      bytes = std::max(bytes, warps * kWarp * Unit::kResults * static_cast<int>(sizeof(float)));
  }
  if (blocks > 0)
    Launch(queue, tiles::Multiply<Format, Unit>, {dim3(blocks), warps * kWarp, static_cast<size_t>(bytes)},
           job);
}

// These units need all the registers that they can get, so each type has a kernel of its own.
template <typename Unit>
void LaunchByType(Queue& queue, const TileProduct& product, const Job& job) {
  for (int i = 0; i < product.count; ++i) {
    const DType type = product.factors[i].matrix.type;
    const auto same = [&](const TileProduct::Factor& factor) { return factor.matrix.type == type; };
    if (std::any_of(product.factors, product.factors + i, same)) continue;
    WithFormat(type, [&](auto tag) {
      using Format = typename decltype(tag)::Type;
      if constexpr (!Unit::kHalves || !std::is_same_v<Format, Plain<F32>>)
        LaunchParts<Format, Unit>(queue, job, [&](DType other) { return other == type; });
    });
  }
}

template <typename Unit>
void LaunchUnit(Queue& queue, const TileProduct& product) {
  Job job = Share<Unit>(queue, product).job;
  const int splits = job.parts[0].splits;
  if (splits > 1) {
    job.parts[0].factor.out = product.partials;
    job.parts[0].factor.bias = nullptr;
    job.accumulate = false;
  }
  if constexpr (Unit::kTiles == 1) {
    LaunchParts<tiles::AnyFormat, Unit>(queue, job, [](DType /*type*/) { return true; });
  } else {
    LaunchByType<Unit>(queue, product, job);
  }
  if (splits > 1) LaunchAddSplits(queue, product, splits);
}

}  // namespace

int TileTokens(const Queue& queue, const TileProduct& product) {
  if (!product.halves) return FloatUnit::kTokens;
  int usual = product.rows;  // Tokens of a matrix. A busy expert has twice the mean.
  for (int i = 0; i < product.count; ++i) {
    const TileProduct::Factor& factor = product.factors[i];
    if (factor.pairs_per_input > 0)
      usual = std::min(product.rows, 2 * product.rows * product.used / factor.matrix.count);
  }
  if (usual <= kLeastTileTokens) return kLeastTileTokens;
  if (usual <= 16) return 16;
  const bool wide =
      (usual > 32 || product.used > 0) && Share<WideUnit>(queue, product).warps >= 8 * queue.sms;
  return wide ? MostTokens<WideUnit>(queue) : 32;
}

void LaunchTiles(Queue& queue, const TileProduct& product) {
  if (!product.halves) return LaunchUnit<FloatUnit>(queue, product);
  switch (TileTokens(queue, product)) {
    case kLeastTileTokens:
      return LaunchUnit<NarrowUnit<kLeastTileTokens>>(queue, product);
    case 16:
      return LaunchUnit<NarrowUnit<16>>(queue, product);
    case 32:
      return LaunchUnit<NarrowUnit<32>>(queue, product);
    default:
      return LaunchUnit<WideUnit>(queue, product);
  }
}

}  // namespace tandem::cuda

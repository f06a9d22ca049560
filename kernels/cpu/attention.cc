// Attention in three passes: rotate and append; attend, with each KV head's queries together; merge.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/base/half.h"
#include "kernels/base/option.h"
#include "kernels/cpu/cpu_ops.h"

namespace tandem::cpu {
namespace {

// A short step has too few queries to occupy the threads, so a long sequence is cut into spans. Their length
// depends on the position alone, and a long step takes the same spans in turn, so a row has the same bits in
// any step.
constexpr int kMaxSpans = 32;
constexpr int kMinSpanPositions = 256;

CacheBlock RoundToBlock(const float* x) {
  float max = 0;
  for (int i = 0; i < CacheBlock::kElements; ++i) {
    if (std::isnan(x[i]) || std::fabs(x[i]) > max) max = std::fabs(x[i]);  // A NaN stays, and must show.
  }
  const float step = max / 127;
  CacheBlock block = {FloatToHalf(step), {}};
  if (!std::isnormal(step)) return block;
  for (int i = 0; i < CacheBlock::kElements; ++i)
    block.codes[i] = static_cast<int8_t>(std::lrint(x[i] / step));
  return block;
}

class Attention {
 public:
  Attention(Scratch& scratch, const AttentionOp& op, int rows)
      : op_(op),
        side_by_side_(rows <= kMaxBatchRows),
        width_(RoundUp(op.head_dim, kHeadPadding)),
        slots_(side_by_side_ ? kMaxSpans : 2),
        tiles_(scratch.Take<int>(rows + 1)),
        queries_(scratch.Take<float>(QueryIndex(rows, 0) * width_)),
        sums_(scratch.Take<float>(QueryIndex(rows, 0) * slots_ * width_)),
        softmax_(scratch.Take<Softmax>(QueryIndex(rows, 0) * slots_)) {}

  void Run(const Context& context) const {
    const int rows = context.step.rows;
    const RowInfo* infos = context.step.row_info;
    context.pool.For(rows, [&](int row) { RotateAndAppend(context, row); });

    const int tiles = CutTiles(context.step);
    int items = 1;  // For each tile and KV head.
    for (int tile = 0; side_by_side_ && tile < tiles; ++tile)
      items = std::max(items, EndSpan(infos[tiles_[tile + 1] - 1]) - FirstSpan(infos[tiles_[tile]]));
    context.pool.For(op_.kv_heads * tiles * items, [&](int item) {
      const int* tile = tiles_ + (tiles - 1 - item / items % tiles);  // The longest first.
      const int end = EndSpan(infos[tile[1] - 1]);
      const int first = FirstSpan(infos[tile[0]]) + item % items;
      for (int span = first; span < (side_by_side_ ? std::min(first + 1, end) : end); ++span)
        Attend(context, item / items / tiles, tile[0], tile[1], span);
    });

    context.pool.For(rows, [&](int row) {
      for (int head = 0; head < op_.heads; ++head) Finish(context, row, head);
    });
  }

 private:
  struct Softmax {
    float max;
    float total;
  };

  int FirstPosition(RowInfo info) const {
    return op_.window > 0 ? std::max(0, info.position + 1 - op_.window) : 0;
  }

  // Spans start at multiples of their length, so a window that has moved may touch one more.
  int SpanPositions(RowInfo info) const {
    const int first = FirstPosition(info);
    return RoundUp(CeilDiv(info.position + 1 - first, first > 0 ? kMaxSpans - 1 : kMaxSpans),
                   kMinSpanPositions);
  }
  int FirstSpan(RowInfo info) const { return FirstPosition(info) / SpanPositions(info); }
  int EndSpan(RowInfo info) const { return info.position / SpanPositions(info) + 1; }

  size_t QueryIndex(size_t row, int head) const { return row * op_.heads + head; }
  const float* RawQuery(size_t query) const { return op_.q + query * op_.head_dim * (op_.gated ? 2 : 1); }
  const int32_t* PagesOf(size_t sequence) const { return op_.page_table + sequence * op_.table_pitch; }

  size_t CacheOffset(RowInfo info, int kv_head) const {
    return PagesOf(info.sequence)[info.position / kPageTokens] * op_.page_bytes +
           kv_head * op_.page_head_bytes() +
           info.position % kPageTokens * RowBytes(op_.cache_type, op_.head_dim);
  }

  // A tile is some rows of one run that have spans of one length. Returns how many there are.
  int CutTiles(const Step& step) const {
    const int most_rows = std::max(1, QueryGroup::kMaxQueries / op_.group_size);
    int tiles = 0;
    for (int row = 0; row < step.rows; ++row) {
      const RowInfo info = step.row_info[row];
      if (info.run_rows > 0 || row - tiles_[tiles - 1] == most_rows ||
          SpanPositions(info) != SpanPositions(step.row_info[row - 1]))
        tiles_[tiles++] = row;
    }
    tiles_[tiles] = step.rows;
    return tiles;
  }

  void StoreInCache(const float* head, std::byte* cache) const {
    if (op_.cache_type == DType::kF32) {
      std::copy_n(head, op_.head_dim, reinterpret_cast<float*>(cache));
    } else if (op_.cache_type == DType::kQ8_0) {
      auto* block = reinterpret_cast<CacheBlock*>(cache);
      for (int i = 0; i < op_.head_dim; i += CacheBlock::kElements) *block++ = RoundToBlock(head + i);
    } else {
      std::transform(head, head + op_.head_dim, reinterpret_cast<uint16_t*>(cache), FloatToHalf);
    }
  }

  void RotateAndAppend(const Context& context, size_t row) const {
    const RowInfo info = context.step.row_info[row];
    const int dim = op_.head_dim;
    float cosines[kMaxHeadDim / 2] = {};
    float sines[kMaxHeadDim / 2] = {};
    for (int pair = 0; pair < op_.rope_pairs; ++pair) {
      const double angle = static_cast<double>(info.position) * op_.rope_frequencies[pair];
      cosines[pair] = static_cast<float>(std::cos(angle) * op_.rope_scale);
      sines[pair] = static_cast<float>(std::sin(angle) * op_.rope_scale);
    }
    const auto prepare = [&](const float* head, const float* norm, float* out) {
      if (norm != nullptr) {
        RmsNorm(context.kernels, head, norm, op_.eps, dim, out);
      } else {
        std::copy_n(head, dim, out);
      }
      const size_t stride = op_.rope_adjacent ? 2 : 1;
      float* partners = out + (op_.rope_adjacent ? 1 : op_.rope_pairs);
      for (int pair = 0; pair < op_.rope_pairs; ++pair) {
        const float a = out[pair * stride];
        const float b = partners[pair * stride];
        out[pair * stride] = a * cosines[pair] - b * sines[pair];
        partners[pair * stride] = a * sines[pair] + b * cosines[pair];
      }
    };
    float scale = op_.score_scale > 0 ? op_.score_scale : 1 / std::sqrt(static_cast<float>(dim));
    const int periods = op_.growth_period > 0 ? info.position / op_.growth_period : 0;
    scale *= 1 + op_.query_growth * std::log1p(static_cast<float>(periods));
    for (int head = 0; head < op_.heads; ++head) {
      float* query = queries_ + QueryIndex(row, head) * width_;
      prepare(RawQuery(QueryIndex(row, head)), op_.q_norm, query);
      context.kernels.scale(query, nullptr, scale, dim, query);
      std::fill(query + dim, query + width_, 0.0F);
    }
    for (int head = 0; op_.k != nullptr && head < op_.kv_heads; ++head) {
      const size_t from = (row * op_.kv_heads + head) * dim;
      const size_t to = CacheOffset(info, head);
      float prepared[kMaxHeadDim];
      prepare(op_.k + from, op_.k_norm, prepared);
      StoreInCache(prepared, op_.k_cache + to);
      if (op_.norms_values) RmsNorm(context.kernels, op_.v + from, nullptr, op_.eps, dim, prepared);
      StoreInCache(op_.norms_values ? prepared : op_.v + from, op_.v_cache + to);
    }
  }

  void Attend(const Context& context, int kv_head, int first_row, int end_row, int span) const {
    const RowInfo* infos = context.step.row_info;
    const int span_positions = SpanPositions(infos[first_row]);
    QueryGroup group;
    group.keys = op_.k_cache + kv_head * op_.page_head_bytes();
    group.values = op_.v_cache + kv_head * op_.page_head_bytes();
    group.pages = PagesOf(infos[first_row].sequence);
    group.page_bytes = op_.page_bytes;
    group.cache_type = op_.cache_type;
    group.head_dim = op_.head_dim;
    while (EndSpan(infos[first_row]) <= span) ++first_row;
    while (FirstSpan(infos[end_row - 1]) > span) --end_row;
    group.begin =
        std::max(span * span_positions, FirstPosition(infos[first_row]) / kBlockPositions * kBlockPositions);

    const int first_head = std::max(0, kv_head * op_.group_size - op_.group_offset);
    const int heads = std::min(op_.heads, (kv_head + 1) * op_.group_size - op_.group_offset) - first_head;
    const int total = (end_row - first_row) * heads;
    for (int first = 0; first < total; first += QueryGroup::kMaxQueries) {
      const int count = group.count = std::min(QueryGroup::kMaxQueries, total - first);
      size_t queries[QueryGroup::kMaxQueries];
      size_t slots[QueryGroup::kMaxQueries];
      for (int i = 0; i < count; ++i) {
        const int row = first_row + (first + i) / heads;
        const size_t query = queries[i] = QueryIndex(row, first_head + (first + i) % heads);
        const size_t slot = slots[i] = std::min<size_t>(span - FirstSpan(infos[row]), slots_ - 1);
        const int end = std::min(infos[row].position + 1, (span + 1) * span_positions);
        group.queries[i] = {queries_ + query * width_,
                            FirstPosition(infos[row]),
                            end,
                            sums_ + (query * slots_ + slot) * width_,
                            0,
                            0};
      }
      context.kernels.attend(group);
      for (int i = 0; i < count; ++i) {
        softmax_[queries[i] * slots_ + slots[i]] = {group.queries[i].max, group.queries[i].total};
        if (!side_by_side_ && slots[i] > 0) Merge(context, queries[i], slots[i]);
      }
    }
  }

  // Adds a span's slot to the query's first.
  void Merge(const Context& context, size_t query, size_t slot) const {
    Softmax& all = softmax_[query * slots_];
    const Softmax part = softmax_[query * slots_ + slot];
    const float max = std::max(all.max, part.max);
    const float all_share = std::exp(all.max - max);
    const float part_share = std::exp(part.max - max);
    all = {max, all.total * all_share + part.total * part_share};
    float* sum = sums_ + query * slots_ * width_;
    context.kernels.scale(sum, nullptr, all_share, op_.head_dim, sum);
    context.kernels.add_scaled(sum + slot * width_, nullptr, part_share, op_.head_dim, sum);
  }

  void Finish(const Context& context, int row, int head) const {
    const size_t query = QueryIndex(row, head);
    const RowInfo info = context.step.row_info[row];
    const int spans = side_by_side_ ? EndSpan(info) - FirstSpan(info) : 1;
    for (int span = 1; span < spans; ++span) Merge(context, query, span);
    float* out = op_.out + query * op_.head_dim;
    Softmax all = softmax_[query * slots_];
    if (op_.sinks != nullptr) all.total += std::exp(op_.sinks[head] - all.max);
    context.kernels.scale(sums_ + query * slots_ * width_, nullptr, 1 / all.total, op_.head_dim, out);
    if (op_.gated) context.kernels.sigmoid_gate(out, RawQuery(query) + op_.head_dim, op_.head_dim, out);
  }

  const AttentionOp& op_;
  bool side_by_side_;  // Each span has a slot and a thread. If not, it is merged as soon as it is done.
  size_t width_;
  size_t slots_;
  int* tiles_;        // The first row of each, and then the number of rows.
  float* queries_;    // [row][head][width]: rotated and scaled.
  float* sums_;       // [row][head][slot][width].
  Softmax* softmax_;  // [row][head][slot].
};

}  // namespace

size_t ScratchBytes(const AttentionOp& op, int rows) {
  size_t bytes = 0;
  for (const int count : {std::min(rows, kMaxBatchRows), rows}) {
    Scratch scratch;
    const Attention attention(scratch, op, count);
    bytes = std::max(bytes, scratch.bytes());
  }
  return bytes;
}

absl::Status Run(const AttentionOp& op, const Context& context) {
  if (op.head_dim > kMaxHeadDim) {
    return absl::UnimplementedError(
        absl::StrFormat("this model's attention heads are %d wide; CPU dies run models with up to %d",
                        op.head_dim, kMaxHeadDim));
  }
  if (op.cache_type == DType::kQ8_0 && op.head_dim % CacheBlock::kElements != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a q8_0 cache needs attention heads that are a multiple of %d wide, not %d; use %s",
                        CacheBlock::kElements, op.head_dim, Option("kv f16")));
  }
  for (int row = 0; row < context.step.rows; ++row) {
    const int position = context.step.row_info[row].position;
    if (position < 0 || position >= op.table_pitch * kPageTokens) {
      return absl::OutOfRangeError(
          absl::StrFormat("position %d is outside the context of %d; use a longer context", position,
                          op.table_pitch * kPageTokens));
    }
  }
  Scratch scratch(context.step.scratch);
  Attention(scratch, op, context.step.rows).Run(context);
  return absl::OkStatus();
}

}  // namespace tandem::cpu

// Attention in three passes: rotate and append; attend, with each KV head's queries together; merge.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/base/half.h"
#include "kernels/cpu/cpu_ops.h"

namespace tandem::cpu {
namespace {

// Decode has too few queries to occupy the threads, so a long sequence is cut into spans. Their length
// depends on the position alone.
constexpr int kMaxSpans = 32;
constexpr int kMinSpanPositions = 256;

int SpanPositions(int length) { return RoundUp(CeilDiv(length, kMaxSpans), kMinSpanPositions); }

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
  Attention(Scratch& scratch, const AttentionOp& op, Phase phase, int rows)
      : op_(op),
        decode_(phase == Phase::kDecode),
        width_(RoundUp(op.head_dim, kHeadPadding)),
        max_spans_(decode_ ? kMaxSpans : 1),
        queries_(scratch.Take<float>(QueryIndex(rows, 0) * width_)),
        sums_(scratch.Take<float>(QueryIndex(rows, 0) * max_spans_ * width_)),
        softmax_(scratch.Take<Softmax>(QueryIndex(rows, 0) * max_spans_)) {}

  void Run(const Context& context) const {
    const int rows = context.step.rows;
    context.pool.For(rows, [&](int row) { RotateAndAppend(context, row); });

    int spans = 1;
    for (int row = 0; row < rows; ++row) spans = std::max(spans, Spans(context.step.row_info[row]));
    const int tile_rows = decode_ ? 1 : std::max(1, QueryGroup::kMaxQueries / op_.group_size);
    const int tiles = CeilDiv(rows, tile_rows);
    context.pool.For(op_.kv_heads * tiles * spans, [&](int item) {
      const int first_row = (tiles - 1 - item / spans % tiles) * tile_rows;  // The longest first.
      Attend(context, item / spans / tiles, first_row, std::min(rows, first_row + tile_rows), item % spans);
    });

    context.pool.For(rows, [&](int row) {
      for (int head = 0; head < op_.heads; ++head) Merge(context, row, head);
    });
  }

 private:
  struct Softmax {
    float max;
    float total;
  };

  size_t QueryIndex(size_t row, int head) const { return row * op_.heads + head; }
  const float* RawQuery(size_t query) const { return op_.q + query * op_.head_dim * (op_.gated ? 2 : 1); }

  int Spans(RowInfo info) const {
    return decode_ ? CeilDiv(info.position + 1, SpanPositions(info.position + 1)) : 1;
  }

  size_t CacheOffset(size_t sequence, int kv_head, int position) const {
    return ((sequence * op_.kv_heads + kv_head) * op_.context + position) *
           RowBytes(op_.cache_type, op_.head_dim);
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
    for (int head = 0; head < op_.heads; ++head) {
      float* query = queries_ + QueryIndex(row, head) * width_;
      prepare(RawQuery(QueryIndex(row, head)), op_.q_norm, query);
      context.kernels.scale(query, nullptr, 1 / std::sqrt(static_cast<float>(dim)), dim, query);
      std::fill(query + dim, query + width_, 0.0F);
    }
    for (int head = 0; head < op_.kv_heads; ++head) {
      const size_t from = (row * op_.kv_heads + head) * dim;
      const size_t to = CacheOffset(info.sequence, head, info.position);
      float key[kMaxHeadDim];
      prepare(op_.k + from, op_.k_norm, key);
      StoreInCache(key, op_.k_cache + to);
      StoreInCache(op_.v + from, op_.v_cache + to);
    }
  }

  // The rows belong to one sequence.
  void Attend(const Context& context, int kv_head, int first_row, int end_row, int span) const {
    const RowInfo* infos = context.step.row_info;
    if (span >= Spans(infos[first_row])) return;
    const int span_positions = decode_ ? SpanPositions(infos[first_row].position + 1) : op_.context;
    QueryGroup group;
    group.keys = op_.k_cache + CacheOffset(infos[first_row].sequence, kv_head, 0);
    group.values = op_.v_cache + CacheOffset(infos[first_row].sequence, kv_head, 0);
    group.cache_type = op_.cache_type;
    group.head_dim = op_.head_dim;
    group.begin = span * span_positions;

    const int first_head = std::max(0, kv_head * op_.group_size - op_.group_offset);
    const int heads = std::min(op_.heads, (kv_head + 1) * op_.group_size - op_.group_offset) - first_head;
    const int total = (end_row - first_row) * heads;
    for (int first = 0; first < total; first += QueryGroup::kMaxQueries) {
      group.count = std::min(QueryGroup::kMaxQueries, total - first);
      size_t partials[QueryGroup::kMaxQueries];
      for (int i = 0; i < group.count; ++i) {
        const int row = first_row + (first + i) / heads;
        const size_t query = QueryIndex(row, first_head + (first + i) % heads);
        partials[i] = query * max_spans_ + span;
        const int end = std::min(infos[row].position + 1, group.begin + span_positions);
        group.queries[i] = {queries_ + query * width_, end, sums_ + partials[i] * width_, 0, 0};
      }
      const int count = group.count;
      context.kernels.attend(group);
      for (int i = 0; i < count; ++i) softmax_[partials[i]] = {group.queries[i].max, group.queries[i].total};
    }
  }

  void Merge(const Context& context, int row, int head) const {
    const size_t query = QueryIndex(row, head);
    const int spans = Spans(context.step.row_info[row]);
    const Softmax* parts = softmax_ + query * max_spans_;
    float max = parts[0].max;
    for (int span = 1; span < spans; ++span) max = std::max(max, parts[span].max);
    float* out = op_.out + query * op_.head_dim;
    std::fill_n(out, op_.head_dim, 0.0F);
    float total = 0;
    for (int span = 0; span < spans; ++span) {
      const float shrink = std::exp(parts[span].max - max);
      total += parts[span].total * shrink;
      context.kernels.add_scaled(sums_ + (query * max_spans_ + span) * width_, nullptr, shrink, op_.head_dim,
                                 out);
    }
    context.kernels.scale(out, nullptr, 1 / total, op_.head_dim, out);
    if (op_.gated) context.kernels.sigmoid_gate(out, RawQuery(query) + op_.head_dim, op_.head_dim, out);
  }

  const AttentionOp& op_;
  bool decode_;
  size_t width_;
  size_t max_spans_;
  float* queries_;    // [row][head][width]: rotated and scaled.
  float* sums_;       // [row][head][span][width].
  Softmax* softmax_;  // [row][head][span].
};

}  // namespace

size_t ScratchBytes(const AttentionOp& op, Phase phase, int rows) {
  Scratch scratch;
  const Attention attention(scratch, op, phase, rows);
  return scratch.bytes();
}

absl::Status Run(const AttentionOp& op, const Context& context) {
  if (op.head_dim > kMaxHeadDim) {
    return absl::UnimplementedError(
        absl::StrFormat("this model's attention heads are %d wide; CPU dies run models with up to %d",
                        op.head_dim, kMaxHeadDim));
  }
  if (op.cache_type == DType::kQ8_0 && op.head_dim % CacheBlock::kElements != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a q8_0 cache needs attention heads that are a multiple of %d wide, not %d; use --kv f16",
        CacheBlock::kElements, op.head_dim));
  }
  for (int row = 0; row < context.step.rows; ++row) {
    const int position = context.step.row_info[row].position;
    if (position < 0 || position >= op.context) {
      return absl::OutOfRangeError(absl::StrFormat(
          "position %d is outside the context of %d; use a longer context", position, op.context));
    }
  }
  Scratch scratch(context.step.scratch);
  Attention(scratch, op, context.step.phase, context.step.rows).Run(context);
  return absl::OkStatus();
}

}  // namespace tandem::cpu

#include "tests/kernels/naive_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "kernels/base/half.h"
#include "kernels/quant/blocks.h"
#include "kernels/quant/quant.h"

namespace tandem::naive {
namespace {

constexpr double kFloatTolerance = 5e-5;  // Of the root of the sum of a product's squared terms.

double Silu(double x) { return x * Sigmoid(x); }

double Dot(const double* a, const double* b, size_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void Normalize(double* x, size_t count, const float* weight, double eps) {
  const double root = std::sqrt(Dot(x, x, count) / static_cast<double>(count) + eps);
  for (size_t i = 0; i < count; ++i) x[i] *= weight[i] / root;
}

// Sets a block's units to what `next` gives. MXFP4 keeps only the power of two.
template <typename Next>
void SetUnits(DType type, uint8_t* block, Next next) {
  const BlockLayout layout = LayoutOf(type);
  if (type == DType::kMXFP4) {
    block[0] = std::ilogb(next()) + 128;
    return;
  }
  for (int at = layout.unit_at; at <= (layout.has_min ? layout.min_unit_at() : layout.unit_at); at += 2) {
    const uint16_t half = FloatToHalf(next());
    std::memcpy(block + at, &half, sizeof(half));
  }
}

// The unit that gives a random block weights of about 0.05.
float UsualUnit(DType type) {
  static const std::map<DType, float> kUnits = {
      {DType::kQ4_0, 1e-2F},   {DType::kQ4_1, 6e-3F},   {DType::kQ5_0, 5e-3F},    {DType::kQ5_1, 3e-3F},
      {DType::kQ8_0, 7e-4F},   {DType::kQ2_K, 3e-3F},   {DType::kQ3_K, 1e-3F},    {DType::kQ4_K, 2e-4F},
      {DType::kQ5_K, 2e-4F},   {DType::kQ6_K, 1.3e-4F}, {DType::kIQ3_XXS, 4e-4F}, {DType::kIQ3_S, 4e-4F},
      {DType::kIQ4_XS, 8e-5F}, {DType::kIQ4_NL, 7e-4F}, {DType::kMXFP4, 1e-2F}};
  return kUnits.at(type);
}

// Any bytes make a valid block, once its units are finite.
void FillRow(DType type, int cols, bool subnormal, Random& random, uint8_t* row) {
  if (!IsQuantized(type)) {
    QuantizeRow(type, random.Bell(cols, subnormal ? 2e-5F : 0.05F).data(), cols, row);
    return;
  }
  const size_t bytes = RowBytes(type, cols);
  for (size_t i = 0; i < bytes; ++i) row[i] = random.Next();
  const float size = subnormal ? 2e-5F : UsualUnit(type);
  for (size_t block = 0; block < bytes; block += InfoOf(type).block_bytes) {
    SetUnits(type, row + block, [&] {
      const float unit = random.Uniform(0.5F, 1.5F) * size;
      return random.Next() % 3 == 0 ? -unit : unit;
    });
  }
}

Doubles RotatedHead(const AttentionOp& op, const float* raw, const float* norm, int position) {
  Doubles head(raw, raw + op.head_dim);
  if (norm != nullptr) Normalize(head.data(), head.size(), norm, op.eps);
  for (int j = 0; j < op.rope_pairs; ++j) {
    const int a = op.rope_adjacent ? 2 * j : j;
    const int b = op.rope_adjacent ? a + 1 : a + op.rope_pairs;
    const double angle = static_cast<double>(position) * op.rope_frequencies[j];
    const double first = head[a] * op.rope_scale;
    const double second = head[b] * op.rope_scale;
    head[a] = first * std::cos(angle) - second * std::sin(angle);
    head[b] = first * std::sin(angle) + second * std::cos(angle);
  }
  return head;
}

// Steps 2 to 4 of the delta rule for one token: its query, key and value heads.
Doubles Convolve(const DeltaOp& op, const float* qkv, int position, double* history) {
  const size_t channels = op.channels();
  const size_t dim = op.head_dim;
  std::copy_n(qkv, channels, history + position % op.taps * channels);
  Doubles y(channels);
  for (size_t c = 0; c < channels; ++c) {
    for (int tap = 0; tap < op.taps; ++tap) {
      const int source = position - (op.taps - 1) + tap;
      if (source >= 0) y[c] += op.conv[c * op.taps + tap] * history[source % op.taps * channels + c];
    }
    y[c] = Silu(y[c]);
  }
  for (int head = 0; head < 2 * op.key_heads; ++head) {
    double* x = &y[head * dim];
    const double length = std::max<double>(std::sqrt(Dot(x, x, dim)), op.eps);
    for (size_t i = 0; i < dim; ++i) x[i] /= length * (head < op.key_heads ? std::sqrt(dim) : 1);
  }
  return y;
}

}  // namespace

uint64_t Random::Next() {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  return state_ >> 32;
}

float Random::Uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(Next() >> 8) * 0x1p-24F;
}

Floats Random::Uniform(size_t count, float low, float high) {
  Floats values(count);
  for (float& value : values) value = Uniform(low, high);
  return values;
}

Floats Random::Bell(size_t count, float deviation) {
  Floats values(count);
  for (float& value : values) {
    for (int term = 0; term < 3; ++term) value += Uniform(-deviation, deviation);
  }
  return values;
}

Expected::Expected(const Floats& exact) : values(exact.begin(), exact.end()), tolerances(exact.size()) {
  // Room for the roundings of adding to them.
  for (size_t i = 0; i < values.size(); ++i) tolerances[i] = 2e-6 * std::abs(values[i]);
}

Expected::Expected(Doubles rough, double relative) : values(std::move(rough)), tolerances(values.size()) {
  const size_t count = values.size();
  const double typical = std::sqrt(Dot(values.data(), values.data(), count) / static_cast<double>(count));
  for (size_t i = 0; i < count; ++i) tolerances[i] = relative * (std::abs(values[i]) + typical);
}

const Weights& RandomWeights(DType type, int rows, int cols, int count, int seed) {
  static std::map<std::tuple<DType, int, int, int, int>, Weights> made;
  const auto [entry, fresh] = made.try_emplace({type, rows, cols, count, seed});
  Weights& weights = entry->second;
  if (!fresh) return weights;
  Random random(((seed * 31 + static_cast<int>(type)) * 31 + rows) * 31 + cols);
  const size_t all_rows = static_cast<size_t>(rows) * count;
  weights.shape = {nullptr, type, rows, cols, count};
  weights.file_bytes.resize(all_rows * RowBytes(type, cols));
  weights.values.resize(all_rows * cols);
  for (size_t row = 0; row < all_rows && cols > 0; ++row) {
    uint8_t* bytes = &weights.file_bytes[row * RowBytes(type, cols)];
    FillRow(type, cols, row % 7 == 3, random, bytes);
    DequantizeRow(type, bytes, cols, &weights.values[row * cols]);
  }
  return weights;
}

Weights ConstantWeights(DType type, int cols, uint8_t byte) {
  Weights weights = {
      {nullptr, type, 1, cols}, std::vector<uint8_t>(RowBytes(type, cols), byte), Floats(cols)};
  for (size_t block = 0; block < weights.file_bytes.size(); block += InfoOf(type).block_bytes)
    SetUnits(type, &weights.file_bytes[block], [] { return 1.0F; });
  DequantizeRow(type, weights.file_bytes.data(), cols, weights.values.data());
  return weights;
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Doubles InputRow(const Input& input, size_t row, int cols) {
  Doubles x(input.x + row * cols, input.x + (row + 1) * cols);
  if (input.kind == Input::kRmsNorm || input.kind == Input::kGatedHeadNorm) {
    const int run = input.kind == Input::kRmsNorm ? cols : input.head_dim;
    for (int i = 0; i < cols; i += run) Normalize(&x[i], run, input.weight, input.eps);
  }
  if (input.kind == Input::kSwiGlu || input.kind == Input::kGatedHeadNorm) {
    for (int i = 0; i < cols; ++i) x[i] *= Silu(input.gate[row * cols + i]);
  }
  return x;
}

void AddProduct(const Weights& weights, int expert, const Doubles& x, double factor, bool fast, Expected& out,
                size_t at) {
  const size_t rows = weights.shape.rows;
  const size_t cols = weights.shape.cols;
  // A weight's square times these is its share of the squared tolerance.
  Doubles slack(cols);
  for (size_t first = 0; first < cols; first += 32) {
    const size_t end = std::min(cols, first + 32);
    double largest = 0;
    for (size_t i = first; i < end; ++i) largest = std::max(largest, std::abs(x[i]));
    const double noise = fast && weights.shape.type != DType::kF32 ? 6 * largest / 127 / std::sqrt(12) : 0;
    for (size_t i = first; i < end; ++i) slack[i] = noise * noise + std::pow(kFloatTolerance * x[i], 2);
  }
  for (size_t row = 0; row < rows; ++row) {
    const float* w = weights.values.data() + (expert * rows + row) * cols;
    double sum = 0;
    double variance = 0;
    for (size_t i = 0; i < cols; ++i) {
      sum += w[i] * x[i];
      variance += w[i] * slack[i] * w[i];
    }
    out.values[at + row] += factor * sum;
    out.tolerances[at + row] = std::hypot(out.tolerances[at + row], factor * std::sqrt(variance));
  }
}

std::vector<ExpertChoice> ChooseExperts(const Floats& logits, int experts, int used) {
  std::vector<ExpertChoice> choices;
  for (size_t first = 0; first < logits.size(); first += experts) {
    const float* row = &logits[first];
    std::vector<int> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return row[a] == row[b] ? a < b : row[a] > row[b]; });
    order.resize(used);
    double total = 0;
    for (const int expert : order) total += std::exp(static_cast<double>(row[expert]));
    for (const int expert : order) {
      choices.push_back({expert, static_cast<float>(std::exp(static_cast<double>(row[expert])) / total)});
    }
  }
  return choices;
}

Doubles Attention(const AttentionOp& op, const std::vector<RowInfo>& rows, Doubles& keys, Doubles& values) {
  const size_t dim = op.head_dim;
  const auto half = [](double x) { return HalfToFloat(FloatToHalf(static_cast<float>(x))); };
  const auto store = [&](const Doubles& head, double* cache) {
    for (size_t i = 0; i < dim; ++i) {
      cache[i] = op.cache_type == DType::kF16 ? half(head[i]) : head[i];
      if (op.cache_type != DType::kQ8_0) continue;
      double step = 0;
      for (size_t j = i / 32 * 32; j < i / 32 * 32 + 32; ++j) step = std::max(step, std::abs(head[j]) / 127);
      cache[i] = step == 0 ? 0 : std::round(head[i] / step) * half(step);
    }
  };
  Doubles out(rows.size() * op.heads * dim);
  for (size_t row = 0; row < rows.size(); ++row) {
    const RowInfo info = rows[row];
    const auto slot = [&](size_t head, size_t position) {
      const size_t context = static_cast<size_t>(op.table_pitch) * kPageTokens;
      return ((static_cast<size_t>(info.sequence) * op.kv_heads + head) * context + position) * dim;
    };
    for (int head = 0; head < op.kv_heads; ++head) {
      const size_t from = (row * op.kv_heads + head) * dim;
      store(RotatedHead(op, op.k + from, op.k_norm, info.position), &keys[slot(head, info.position)]);
      Doubles value(op.v + from, op.v + from + dim);
      if (op.norms_values) Normalize(value.data(), dim, Floats(dim, 1).data(), op.eps);
      store(value, &values[slot(head, info.position)]);
    }
    for (int head = 0; head < op.heads; ++head) {
      const float* raw = op.q + (row * op.heads + head) * dim * (op.gated ? 2 : 1);
      const Doubles query = RotatedHead(op, raw, op.q_norm, info.position);
      const int kv_head = (head + op.group_offset) / op.group_size;
      double* result = &out[(row * op.heads + head) * dim];
      double total = op.sinks != nullptr ? std::exp(static_cast<double>(op.sinks[head])) : 0;
      const int periods = op.growth_period > 0 ? info.position / op.growth_period : 0;
      const double divisor = (op.score_scale > 0 ? 1.0 / op.score_scale : std::sqrt(dim)) /
                             (1 + op.query_growth * std::log(1.0 + periods));
      for (int t = op.window > 0 ? std::max(0, info.position + 1 - op.window) : 0; t <= info.position; ++t) {
        const size_t at = slot(kv_head, t);
        const double weight = std::exp(Dot(query.data(), &keys[at], dim) / divisor);
        total += weight;
        for (size_t i = 0; i < dim; ++i) result[i] += weight * values[at + i];
      }
      for (size_t i = 0; i < dim; ++i) result[i] *= (op.gated ? Sigmoid(raw[dim + i]) : 1) / total;
    }
  }
  return out;
}

Doubles Delta(const DeltaOp& op, const std::vector<RowInfo>& rows, Doubles& history, Doubles& state) {
  const size_t dim = op.head_dim;
  const size_t channels = op.channels();
  Doubles out(rows.size() * op.value_heads * dim);
  for (size_t row = 0; row < rows.size(); ++row) {
    const RowInfo info = rows[row];
    const Doubles y =
        Convolve(op, op.qkv + row * channels, info.position, &history[info.sequence * channels * op.taps]);
    for (int head = 0; head < op.value_heads; ++head) {
      const size_t at = row * op.value_heads + head;
      const double* q = &y[head % op.key_heads * dim];
      const double* k = q + op.key_heads * dim;
      const double* v = &y[(2 * op.key_heads + head) * dim];
      const double softplus = std::log1p(std::exp(static_cast<double>(op.alpha[at]) + op.dt_bias[head]));
      const double decay = info.position == 0 ? 0 : std::exp(op.decay[head] * softplus);
      for (size_t i = 0; i < dim; ++i) {
        double* m = &state[((info.sequence * op.value_heads + head) * dim + i) * dim];
        for (size_t j = 0; j < dim; ++j) m[j] = decay == 0 ? 0 : m[j] * decay;
        const double error = Sigmoid(op.beta[at]) * (v[i] - Dot(m, k, dim));
        for (size_t j = 0; j < dim; ++j) m[j] += error * k[j];
        out[at * dim + i] = Dot(m, q, dim);
      }
    }
  }
  return out;
}

std::vector<std::byte> Encode(DType type, const Doubles& values) {
  const auto count = static_cast<int64_t>(values.size());
  std::vector<std::byte> bytes(RowBytes(type, count));
  QuantizeRow(type, Floats(values.begin(), values.end()).data(), count,
              reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

Floats Decode(DType type, const std::vector<std::byte>& bytes) {
  Floats values(bytes.size() / RowBytes(type, 1));
  DequantizeRow(type, reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int64_t>(values.size()),
                values.data());
  return values;
}

}  // namespace tandem::naive

// The ops that keep state along a sequence: attention and the delta rule.
#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/base/arithmetic.h"
#include "tests/kernels/op_test.h"

namespace tandem {
namespace {

using naive::Doubles;
using naive::Expected;
using naive::Floats;

constexpr int kSequences = 3;

// Uneven chunks, some shorter than a convolution; then the sequences decode together from different
// depths; then one of them starts afresh over its old state; then runs share short steps and long ones.
std::vector<Batch> Conversation() {
  return {Batch::Prefill(1, 0, 1),
          Batch::Prefill(2, 1, 1),
          Batch::Prefill(70, 3, 1),
          Batch::Prefill(7, 0, 2),
          Batch::Prefill(9, 73, 1),
          Batch::Decode({7, 82, 0}),
          Batch::Decode({8, 83, 1}),
          Batch::Decode({2}),
          Batch::Prefill(5, 0, 1),
          Batch::Decode({9, 5, 0}),
          Batch::Mixed({Batch::Prefill(1, 1, 0), Batch::Prefill(6, 10, 2), Batch::Prefill(2, 6, 1)}),
          Batch::Mixed({Batch::Prefill(1, 8, 1), Batch::Prefill(1, 2, 0), Batch::Prefill(45, 16, 2)}),
          Batch::Mixed({Batch::Prefill(5, 61, 2), Batch::Prefill(1, 3, 0), Batch::Prefill(20, 9, 1)}),
          Batch::Decode({66, 29, 4})};
}

struct AttentionCase {
  int heads;
  int head_dim;
  int group_size;
  int group_offset;
  int rope_pairs;
  bool adjacent;
  bool gated;
  bool norms;
  int window = 0;     // With one come sinks and a scale on the scores, and with `norms` one on the values.
  float outlier = 0;  // The last element of each query, where keys have 0. Without gates or norms.
};

class SequenceOpTest : public OpTest {
 protected:
  // The caches start with `depth` positions of each sequence filled, and junk in the rest. The layout of a
  // Q8_0 cache is the backend's own, so that one starts with junk alone and is seen only through the outputs.
  void CheckAttention(const AttentionCase& c, DType cache_type, int context, int depth,
                      const std::vector<Batch>& batches) {
    BeginCase(absl::StrFormat("%d heads of %d, groups of %d+%d, %d %s pairs%s%s, %s cache", c.heads,
                              c.head_dim, c.group_size, c.group_offset, c.rope_pairs,
                              c.adjacent ? "adjacent" : "split", c.gated ? ", gated" : "",
                              c.norms ? ", norms" : "", std::string(InfoOf(cache_type).name)));
    const size_t dim = c.head_dim;
    const Floats q_norm = random().Uniform(c.norms ? dim : 0, 1, 2);
    const Floats k_norm = random().Uniform(c.norms ? dim : 0, 0.5F, 1.5F);
    Floats frequencies(c.rope_pairs);
    for (int j = 0; j < c.rope_pairs; ++j)
      frequencies[j] = static_cast<float>(std::pow(1e4, -1.0 * j / c.rope_pairs));

    AttentionOp host = Shape(c, cache_type, context);
    AttentionOp op = host;
    host.q_norm = c.norms ? q_norm.data() : nullptr;
    host.k_norm = c.norms ? k_norm.data() : nullptr;
    host.rope_frequencies = frequencies.data();
    op.q_norm = Constant(q_norm);
    op.k_norm = Constant(k_norm);
    op.rope_frequencies = Constant(frequencies);
    const Floats sinks = random().Bell(c.window > 0 ? c.heads : 0, 2);
    host.sinks = c.window > 0 ? sinks.data() : nullptr;
    op.sinks = Constant(sinks);
    const bool coded = cache_type == DType::kQ8_0;
    Doubles keys = InitialCache(op, depth);
    Doubles values = InitialCache(op, depth);
    const size_t bytes = RowBytes(cache_type, static_cast<int64_t>(keys.size()));
    std::vector<int32_t> table(static_cast<size_t>(kSequences) * op.table_pitch);
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), std::mt19937(context));
    op.page_table = Constant(table);
    op.page_bytes = 2 * bytes / table.size();
    std::vector pool(2 * bytes, std::byte{0x3D});
    if (!coded) {
      std::vector<std::byte> caches[] = {naive::Encode(cache_type, keys), naive::Encode(cache_type, values)};
      ForEachPageHead(op, table, [&](int half, size_t plain, size_t paged) {
        std::copy_n(&caches[half][plain], op.page_head_bytes(), &pool[paged]);
      });
    }
    op.k_cache = Variable(pool);
    op.v_cache = op.k_cache + op.page_bytes / 2;

    // An angle may be a float product, and a key near the middle of two halves may round to either.
    const bool half = cache_type == DType::kF16;
    const double key_tolerance = (half ? 1e-3 : 2e-5) + 2e-7 * context;
    double tolerance = cache_type != DType::kF32 && fast() ? 5e-3 : 2 * key_tolerance;
    // A norm moves keys off the codes, and then some round either way.
    if (coded && c.norms) tolerance = 3e-2;
    for (const Batch& batch : batches) {
      Floats q = random().Bell(batch.size() * c.heads * dim * (c.gated ? 2 : 1), 1.5F);
      const size_t count = batch.size() * op.kv_heads * dim;
      Floats k = coded ? TurnedBack(host, batch, NearCodes(count)) : random().Bell(count);
      const Floats v = coded ? NearCodes(count) : random().Bell(count);
      if (c.outlier != 0) {
        for (size_t i = dim - 1; i < q.size(); i += dim) q[i] = c.outlier;
        for (size_t i = dim - 1; i < k.size(); i += dim) k[i] = 0;
      }
      host.q = q.data();
      host.k = k.data();
      host.v = v.data();
      op.q = Constant(q);
      op.k = Constant(k);
      op.v = Constant(v);
      op.out = Poisoned(batch.size() * c.heads * dim);
      Execute(op, batch);
      Expect(batch.Name(), op.out, Expected(naive::Attention(host, batch.rows, keys, values), tolerance));
    }
    if (coded) return;
    pool = Read(op.k_cache, pool.size());
    std::vector caches(2, std::vector<std::byte>(bytes));
    ForEachPageHead(op, table, [&](int half, size_t plain, size_t paged) {
      std::copy_n(&pool[paged], op.page_head_bytes(), &caches[half][plain]);
    });
    Expect("keys", naive::Decode(cache_type, caches[0]), Expected(keys, key_tolerance));
    Expect("values", naive::Decode(cache_type, caches[1]),
           Expected(values, op.norms_values ? key_tolerance : 0));
  }

  // With its offset in the naive keys (half 0) or values, [sequence][head][position], and that in the pool.
  template <typename Visit>
  static void ForEachPageHead(const AttentionOp& op, const std::vector<int32_t>& table, Visit visit) {
    for (size_t entry = 0; entry < table.size(); ++entry) {
      for (int head = 0; head < 2 * op.kv_heads; ++head) {
        const size_t plain = (entry / op.table_pitch * op.kv_heads + head % op.kv_heads) * op.table_pitch +
                             entry % op.table_pitch;
        visit(head / op.kv_heads, plain * op.page_head_bytes(),
              table[entry] * op.page_bytes + head * op.page_head_bytes());
      }
    }
  }

  // Blocks of 32 that lie off their Q8_0 codes, but too little to round either way. Some are all zeros.
  Floats NearCodes(size_t count) {
    Floats x(count);
    for (size_t block = 0; block < count; block += 32) {
      if (random().Next() % 16 == 0) continue;
      const float step =
          static_cast<float>(9 + random().Next() % 7) / (random().Next() % 2 == 0 ? 512 : 2048);
      for (size_t i = block; i < block + 32; ++i) {
        x[i] = step * (std::round(random().Uniform(-126, 126)) + random().Uniform(-0.35F, 0.35F));
      }
      x[block + random().Next() % 32] = step * (random().Next() % 2 == 0 ? 127 : -127);
    }
    return x;
  }

  // The keys that the rotation turns into `keys`.
  static Floats TurnedBack(const AttentionOp& op, const Batch& batch, Floats keys) {
    for (size_t head = 0; head < batch.size() * op.kv_heads; ++head) {
      const int position = batch.rows[head / op.kv_heads].position;
      for (int j = 0; j < op.rope_pairs; ++j) {
        float& a = keys[head * op.head_dim + (op.rope_adjacent ? 2 * j : j)];
        float& b = keys[head * op.head_dim + (op.rope_adjacent ? 2 * j + 1 : j + op.rope_pairs)];
        const double angle = 1.0 * position * op.rope_frequencies[j];
        const std::complex<double> key =
            std::complex<double>(a, b) / std::polar<double>(op.rope_scale, angle);
        a = static_cast<float>(key.real());
        b = static_cast<float>(key.imag());
      }
    }
    return keys;
  }

  static AttentionOp Shape(const AttentionCase& c, DType cache_type, int context) {
    AttentionOp op;
    op.heads = c.heads;
    op.kv_heads = (c.heads - 1 + c.group_offset) / c.group_size + 1;
    op.head_dim = c.head_dim;
    op.group_size = c.group_size;
    op.group_offset = c.group_offset;
    op.gated = c.gated;
    op.eps = 0.01F;
    op.rope_pairs = c.rope_pairs;
    op.rope_scale = c.norms ? 1.0F : 1.125F;
    op.rope_adjacent = c.adjacent;
    op.window = c.window;
    op.score_scale = c.window > 0 ? 0.07F : 0;
    op.norms_values = c.window > 0 && c.norms;
    op.query_growth = c.adjacent ? 0.05F : 0;
    op.growth_period = c.adjacent ? 37 : 0;
    op.cache_type = cache_type;
    op.table_pitch = CeilDiv(context, kPageTokens);
    return op;
  }

  Doubles InitialCache(const AttentionOp& op, size_t depth) {
    const size_t head_size = static_cast<size_t>(op.table_pitch) * kPageTokens * op.head_dim;
    Doubles cache(head_size * op.kv_heads * kSequences, 3);
    for (size_t head = 0; head < cache.size(); head += head_size) {
      const Floats filled = random().Bell(depth * op.head_dim);
      std::copy(filled.begin(), filled.end(), &cache[head]);
    }
    if (op.cache_type == DType::kQ8_0) return cache;
    const Floats stored = naive::Decode(op.cache_type, naive::Encode(op.cache_type, cache));
    return {stored.begin(), stored.end()};
  }

  // The state and the history start as NaN.
  void CheckDelta(int key_heads, int value_heads, int head_dim, int taps, const std::vector<Batch>& batches,
                  float value_size = 1) {
    BeginCase(
        absl::StrFormat("%d key and %d value heads of %d, %d taps", key_heads, value_heads, head_dim, taps));
    DeltaOp host = {key_heads, value_heads, head_dim, taps, 1e-6F};
    DeltaOp op = host;
    const size_t channels = op.channels();
    const Floats conv = random().Bell(channels * taps, 0.5F);
    const Floats decay = random().Uniform(value_heads, -0.3F, -0.01F);
    const Floats dt_bias = random().Bell(value_heads);
    Doubles history(channels * taps * kSequences, std::nan(""));
    Doubles state(size_t{kSequences} * value_heads * head_dim * head_dim, std::nan(""));
    host.conv = conv.data();
    host.decay = decay.data();
    host.dt_bias = dt_bias.data();
    op.conv = Constant(conv);
    op.decay = Constant(decay);
    op.dt_bias = Constant(dt_bias);
    const size_t state_floats = state.size() / kSequences;
    op.sequence_floats = RoundUp(state_floats + history.size() / kSequences, 64);
    op.state = Poisoned(op.sequence_floats * kSequences);
    op.history = op.state + state_floats;

    constexpr double kTolerance = 5e-5;
    for (const Batch& batch : batches) {
      Floats qkv = random().Bell(batch.size() * channels);
      for (size_t i = 0; i < qkv.size(); ++i)
        qkv[i] *= i % channels >= size_t{2} * key_heads * head_dim ? value_size : 1;
      Floats alpha = random().Bell(batch.size() * value_heads);
      const Floats beta = random().Bell(alpha.size(), 2);
      if (batch.size() > 3) alpha[alpha.size() / 2] = 100;  // A naive softplus overflows.
      if (batch.rows[0].position == 0) std::fill_n(qkv.begin(), head_dim, 0.0F);  // A query of no length.
      host.qkv = qkv.data();
      host.alpha = alpha.data();
      host.beta = beta.data();
      op.qkv = Constant(qkv);
      op.alpha = Constant(alpha);
      op.beta = Constant(beta);
      op.out = Poisoned(alpha.size() * head_dim);
      Execute(op, batch);
      Expect(batch.Name(), op.out, Expected(naive::Delta(host, batch.rows, history, state), kTolerance));
    }
    Floats states;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      const Floats own = Read(op.state + sequence * op.sequence_floats, state_floats);
      states.insert(states.end(), own.begin(), own.end());
    }
    Expect("state", states, Expected(state, kTolerance));
  }
};

INSTANTIATE_TEST_SUITE_P(All, SequenceOpTest, testing::ValuesIn(AllDevices()),
                         testing::PrintToStringParamName());

TEST_P(SequenceOpTest, AttentionWithQueriesThatOverflowHalves) {
  CheckAttention({8, 64, 4, 0, 16, false, false, false, /*window=*/0, /*outlier=*/1e6F}, DType::kF16, 84, 0,
                 Conversation());
}

TEST_P(SequenceOpTest, AttentionThroughPrefillAndDecode) {
  constexpr AttentionCase kCases[] = {
      // heads, head_dim, group_size, group_offset, rope_pairs, adjacent, gated, norms
      {2, 32, 1, 0, 16, true, false, false},    {9, 64, 3, 0, 32, true, false, false},
      {4, 64, 3, 2, 32, false, false, true},    {5, 80, 3, 0, 10, true, true, false},
      {16, 128, 16, 0, 64, false, false, true}, {3, 128, 8, 6, 64, false, true, false},
      {8, 256, 8, 0, 32, false, true, true},    {3, 328, 2, 1, 64, false, true, true},
  };
  for (const AttentionCase& c : kCases) {
    for (const DType type : {DType::kF32, DType::kF16}) CheckAttention(c, type, 84, 0, Conversation());
  }
}

TEST_P(SequenceOpTest, AttentionAtDepth) {
  const std::vector<Batch> batches = {Batch::Prefill(21, 1010, 1), Batch::Decode({255, 1031, 256}),
                                      Batch::Decode({1099})};
  for (const DType type : {DType::kF32, DType::kF16}) {
    CheckAttention({5, 64, 3, 1, 32, true, false, false}, type, 1100, 1100, batches);
    CheckAttention({8, 256, 8, 0, 32, false, true, true}, type, 1100, 1100, batches);
  }
  CheckAttention({2, 32, 2, 0, 16, false, false, true}, DType::kF16, 9000, 9000,
                 {Batch::Decode({8191, 3, 8999}), Batch::Prefill(3, 8190), Batch::Prefill(20, 8180)});
}

// Several blocks of queries, with and without a split of their keys.
TEST_P(SequenceOpTest, AttentionOverLongRuns) {
  if (!GetParam().cuda) GTEST_SKIP() << "it is about how a GPU shares out the work";
  for (const int window : {0, 100}) {
    CheckAttention({7, 128, 4, 0, 64, false, false, false, window}, DType::kF16, 400, 400,
                   {Batch::Prefill(150, 230, 1)});
    CheckAttention({8, 256, 8, 0, 32, false, true, false, window}, DType::kF16, 400, 400,
                   {Batch::Prefill(90, 45)});
    CheckAttention({4, 512, 4, 0, 64, false, false, true, window}, DType::kF16, 400, 400,
                   {Batch::Prefill(41, 290), Batch::Decode({399, 17})});
    CheckAttention({140, 40, 1, 0, 8, false, false, false, window}, DType::kF16, 200, 200,
                   {Batch::Prefill(33, 150)});
  }
}

TEST_P(SequenceOpTest, AttentionWithinAWindow) {
  for (const int window : {1, 7, 33}) {
    CheckAttention({4, 32, 3, 2, 16, false, false, true, window}, DType::kF32, 84, 0, Conversation());
    CheckAttention({4, 64, 3, 2, 16, false, false, false, window}, DType::kF16, 84, 0, Conversation());
  }
  CheckAttention({2, 512, 2, 0, 64, false, false, false, 20}, DType::kF16, 84, 0, Conversation());
  // The windows of one run start in different spans, in short steps and long ones.
  CheckAttention({2, 32, 1, 0, 16, false, false, true, 300}, DType::kF32, 1100, 1100,
                 {Batch::Prefill(12, 550), Batch::Prefill(40, 790, 1), Batch::Decode({299, 1031, 555})});
  CheckAttention({1, 32, 1, 0, 16, false, false, false, 8192}, DType::kF16, 9000, 9000,
                 {Batch::Decode({8191, 8192, 8999}), Batch::Prefill(3, 8190), Batch::Prefill(20, 8180)});
}

TEST_P(SequenceOpTest, AttentionWithAQ8Cache) {
  constexpr AttentionCase kCases[] = {
      {2, 32, 1, 0, 16, true, false, false},   {4, 64, 3, 2, 32, false, false, false},
      {5, 96, 3, 0, 10, true, true, false},    {16, 128, 16, 0, 64, false, false, false},
      {8, 256, 8, 0, 32, false, true, false},  {8, 256, 4, 0, 32, false, true, true},
      {2, 512, 2, 0, 64, false, false, false},
  };
  for (const AttentionCase& c : kCases) CheckAttention(c, DType::kQ8_0, 88, 0, Conversation());
  CheckAttention({3, 64, 2, 1, 32, true, false, false}, DType::kQ8_0, 600, 0,
                 {Batch::Prefill(255, 0, 1), Batch::Prefill(300), Batch::Prefill(297, 300),
                  Batch::Decode({255, 597}), Batch::Decode({256, 598}), Batch::Decode({599})});
}

TEST_P(SequenceOpTest, DeltaThroughPrefillAndDecode) {
  CheckDelta(3, 3, 32, 4, Conversation());
  CheckDelta(2, 6, 32, 3, Conversation());
  CheckDelta(2, 4, 64, 4, Conversation());
  CheckDelta(1, 3, 64, 2, Conversation());
  CheckDelta(2, 4, 128, 4, Conversation());
}

// Halves reach neither so high nor so low.
TEST_P(SequenceOpTest, DeltaOfHugeAndTinyValues) {
  for (const float size : {1e6F, 1e-7F})
    CheckDelta(1, 2, 64, 4, {Batch::Prefill(50), Batch::Prefill(40, 50), Batch::Decode({0, 0, 90})}, size);
}

TEST_P(SequenceOpTest, DeltaOverALongChunk) {
  CheckDelta(1, 2, 128, 4,
             {Batch::Prefill(300, 0, 2), Batch::Decode({300, 0, 0}), Batch::Decode({301, 1, 1})});
}

}  // namespace
}  // namespace tandem

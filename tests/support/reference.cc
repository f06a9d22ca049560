#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>

#include "kernels/quant/quant.h"

namespace tandem {
namespace {

using Vec = std::vector<double>;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Silu(double x) { return x * Sigmoid(x); }
double Gelu(double x) { return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2; }
double Softplus(double x) { return x > 20 ? x : std::log1p(std::exp(x)); }
double Dot(const Vec& a, const Vec& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// The `index`th run of `size` elements.
Vec Part(const Vec& x, int64_t index, int64_t size) {
  return {x.begin() + index * size, x.begin() + (index + 1) * size};
}

void AddTo(Vec& sum, const Vec& x, double weight = 1) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * x.at(i);
}

Vec Scaled(Vec x, double factor) {
  for (double& value : x) value *= factor;
  return x;
}

Vec Softmax(Vec x) {
  const double largest = *std::max_element(x.begin(), x.end());
  for (double& value : x) value = std::exp(value - largest);
  return Scaled(x, 1 / std::accumulate(x.begin(), x.end(), 0.0));
}

// Takes one token at a time.
class Reference {
 public:
  explicit Reference(const Checkpoint& checkpoint)
      : checkpoint_(checkpoint), architecture_(checkpoint.metadata.String("general.architecture").value()) {
    layers_.resize(Int("block_count") - Int("nextn_predict_layers", 0));
  }

  Vec Next(Token token) {
    prefix_ = "";
    Vec x = Rows("token_embd.weight").at(token);
    if (Gemma()) x = Scaled(x, std::sqrt(x.size()));
    for (size_t l = 0; l < layers_.size(); ++l) {
      prefix_ = "blk." + std::to_string(l) + ".";
      if (Gemma()) {
        AddTo(x, Rms(GemmaAttention(Rms(x, "attn_norm"), l), "post_attention_norm"));
        AddTo(x, Rms(Mlp(Rms(x, "ffn_norm"), ""), "post_ffw_norm"));
        continue;
      }
      const bool attention = !Hybrid() || (l + 1) % Int("full_attention_interval", 4) == 0;
      Vec u = Rms(x, "attn_norm");
      AddTo(x, attention ? Attention(u, layers_[l]) : DeltaRule(u, layers_[l]));
      u = Rms(x, Hybrid() ? "post_attention_norm" : "ffn_norm");
      AddTo(x, Int("expert_count", 0) > 0 ? Experts(u) : Mlp(u, ""));
    }
    prefix_ = "";
    ++position_;
    hidden_ = Rms(x, "output_norm");
    return Head();
  }

  // The token's entry is made from the normed state before it, which is zeros at first. Unless it `is_draft`,
  // the model then takes the token too.
  Vec NextOfMtp(Token token, bool is_draft) {
    prefix_ = "";
    const Vec embedding = Rows("token_embd.weight").at(token);
    hidden_.resize(embedding.size());
    prefix_ = "blk." + std::to_string(layers_.size()) + ".";
    Vec joined = Rms(embedding, "nextn.enorm");
    for (const double value : Rms(hidden_, "nextn.hnorm")) joined.push_back(value);
    Vec x = Times("nextn.eh_proj", joined);
    AddTo(x, Attention(Rms(x, "attn_norm"), mtp_));
    const Vec u = Rms(x, "post_attention_norm");
    AddTo(x, Int("expert_count", 0) > 0 ? Experts(u) : Mlp(u, ""));
    hidden_ = Rms(x, "nextn.shared_head_norm");
    prefix_ = "";
    Vec logits = Head();
    if (is_draft) {
      ++position_;
    } else {
      Next(token);
    }
    return logits;
  }

 private:
  struct LayerState {
    std::vector<std::vector<Vec>> keys, values;  // [KV head][position].
    std::vector<Vec> unconvolved;                // [position].
    std::vector<std::vector<Vec>> memory;        // [value head][value index].
  };

  Vec Head() { return Times(Find("output.weight") != nullptr ? "output" : "token_embd", hidden_); }

  bool Gemma() const { return architecture_ == "gemma4"; }
  bool Hybrid() const { return architecture_ == "qwen35" || architecture_ == "qwen35moe"; }

  int64_t Int(const std::string& key, std::optional<int64_t> fallback = {}) const {
    return checkpoint_.metadata.Int(architecture_ + "." + key, fallback).value();
  }
  double Float(const std::string& key, std::optional<double> fallback = {}) const {
    return checkpoint_.metadata.Float(architecture_ + "." + key, fallback).value();
  }
  double Epsilon() const { return Float("attention.layer_norm_rms_epsilon"); }

  const Tensor* Find(const std::string& name) const {
    const std::string full_name = prefix_ + name;
    for (const Tensor& tensor : checkpoint_.tensors) {
      if (tensor.name == full_name) return &tensor;
    }
    return nullptr;
  }

  // All rows of a tensor of the current layer, one expert after another.
  const std::vector<Vec>& Rows(const std::string& name) {
    std::vector<Vec>& rows = expanded_[prefix_ + name];
    if (!rows.empty()) return rows;
    const Tensor* tensor = Find(name);
    if (tensor == nullptr) throw std::runtime_error("the checkpoint has no " + prefix_ + name);
    std::vector<uint8_t> scratch(tensor->row_bytes());
    std::vector<float> row(tensor->cols);
    for (int64_t r = 0; r < tensor->count * tensor->rows; ++r) {
      DequantizeRow(tensor->type, tensor->row(r, scratch.data()), tensor->cols, row.data());
      rows.emplace_back(row.begin(), row.end());
    }
    return rows;
  }

  // W x, plus the bias if there is one.
  Vec Times(const std::string& name, const Vec& x, int64_t expert = 0) {
    const std::vector<Vec>& rows = Rows(name + ".weight");
    if (rows[0].size() != x.size()) throw std::runtime_error(prefix_ + name + " has the wrong width");
    Vec y(Find(name + ".weight")->rows);
    for (size_t r = 0; r < y.size(); ++r) y[r] = Dot(rows.at(expert * y.size() + r), x);
    if (Find(name + ".bias") != nullptr) AddTo(y, Rows(name + ".bias")[0]);
    return y;
  }

  double Root(const Vec& x) const { return std::sqrt(Dot(x, x) / static_cast<double>(x.size()) + Epsilon()); }

  Vec Rms(Vec x, const std::string& name) {
    const double root = Root(x);
    const Vec& weight = Rows(name + ".weight")[0];
    for (size_t i = 0; i < x.size(); ++i) x[i] *= weight.at(i) / root;
    return x;
  }

  Vec Rotated(Vec x, bool windowed) {
    const int64_t pairs = Int("rope.dimension_count", x.size()) / 2;
    const double dims = 2.0 * static_cast<double>(pairs);
    const double base = Float(windowed ? "rope.freq_base_swa" : "rope.freq_base", 10000);
    const std::string scaling =
        checkpoint_.metadata.String(architecture_ + ".rope.scaling.type", "linear").value();
    const double factor = scaling == "none" || windowed ? 1 : Float("rope.scaling.factor", 1);
    const auto trained =
        static_cast<double>(Int("rope.scaling.original_context_length", Int("context_length")));
    const auto pair_that_turns = [&](double times) {
      return dims * std::log(trained / (2 * M_PI * times)) / (2 * std::log(base));
    };
    const double low = std::max(0.0, std::floor(pair_that_turns(32)));
    const double high = std::min(dims - 1, std::ceil(pair_that_turns(1)));
    const double gain = scaling == "yarn" ? 1 + 0.1 * std::log(factor) : 1;

    for (int j = 0; j < pairs; ++j) {
      const double slowed =
          scaling == "yarn" ? std::clamp((j - low) / std::max(high - low, 0.001), 0.0, 1.0) : 1;
      double frequency = std::pow(base, -2 * j / dims) * (1 - slowed + slowed / factor);
      if (!divisors_.empty() && !windowed) frequency /= divisors_.at(j);
      const double cos = gain * std::cos(position_ * frequency);
      const double sin = gain * std::sin(position_ * frequency);
      double& a = x[architecture_ == "llama" ? 2 * j : j];
      double& b = x[architecture_ == "llama" ? 2 * j + 1 : j + pairs];
      const double turned_a = a * cos - b * sin;
      b = a * sin + b * cos;
      a = turned_a;
    }
    return x;
  }

  // The last layers read the keys and values of the last other layer of their kind.
  Vec GemmaAttention(const Vec& u, size_t layer) {
    const auto windowed = [&](size_t l) { return (l + 1) % Int("attention.sliding_window_pattern") != 0; };
    size_t source = std::min<size_t>(layer, layers_.size() - Int("attention.shared_kv_layers") - 1);
    while (windowed(source) != windowed(layer)) --source;
    return Attention(u, layers_.at(source), windowed(layer) ? Int("attention.sliding_window") : 0,
                     /*appends=*/source == layer);
  }

  Vec Attention(const Vec& u, LayerState& state, int64_t window = 0, bool appends = true) {
    const int64_t heads = Int("attention.head_count");
    const int64_t kv_heads = Int("attention.head_count_kv", heads);
    const int64_t size = Int("attention.key_length", Int("embedding_length") / heads);
    const auto prepared = [&](const Vec& head, const std::string& norm) {
      return Rotated(Find(norm + ".weight") != nullptr ? Rms(head, norm) : head, window > 0);
    };
    const Vec q = Times("attn_q", u);
    const Vec k = Times("attn_k", u);
    const Vec v = Times("attn_v", u);
    state.keys.resize(kv_heads);
    state.values.resize(kv_heads);
    for (int64_t g = 0; appends && g < kv_heads; ++g) {
      state.keys[g].push_back(prepared(Part(k, g, size), "attn_k_norm"));
      const Vec value = Part(v, g, size);
      state.values[g].push_back(Gemma() ? Scaled(value, 1 / Root(value)) : value);
    }

    Vec joined;
    for (int64_t h = 0; h < heads; ++h) {
      const int64_t g = h / (heads / kv_heads);
      const Vec query = prepared(Part(q, Hybrid() ? 2 * h : h, size), "attn_q_norm");
      Vec scores;
      for (const Vec& key : state.keys[g])
        scores.push_back(Dot(query, key) / (Gemma() ? 1 : std::sqrt(size)));
      for (int64_t t = 0; window > 0 && t <= position_ - window; ++t) scores[t] = -INFINITY;
      scores = Softmax(scores);
      Vec o(size);
      for (size_t t = 0; t < scores.size(); ++t) AddTo(o, state.values[g][t], scores[t]);
      for (int64_t i = 0; i < size; ++i) {
        joined.push_back(Hybrid() ? o[i] * Sigmoid(q[(2 * h + 1) * size + i]) : o[i]);
      }
    }
    return Times("attn_output", joined);
  }

  Vec DeltaRule(const Vec& u, LayerState& state) {
    const int64_t key_heads = Int("ssm.group_count");
    const int64_t value_heads = Int("ssm.time_step_rank");
    const int64_t size = Int("ssm.state_size");
    const int64_t taps = Int("ssm.conv_kernel");
    state.memory.resize(value_heads, std::vector<Vec>(size, Vec(size)));
    state.unconvolved.push_back(Times("attn_qkv", u));
    const Vec z = Times("attn_gate", u);
    const Vec a = Times("ssm_alpha", u);
    const Vec b = Times("ssm_beta", u);

    Vec y;
    for (const Vec& kernel : Rows("ssm_conv1d.weight")) {
      double sum = 0;
      for (int64_t i = 0; i < taps; ++i) {
        const int64_t t = position_ - (taps - 1) + i;
        if (t >= 0) sum += kernel.at(i) * state.unconvolved[t].at(y.size());
      }
      y.push_back(Silu(sum));
    }

    const auto unit = [&](const Vec& x) { return Scaled(x, 1 / std::max(std::sqrt(Dot(x, x)), Epsilon())); };
    Vec joined;
    for (int64_t h = 0; h < value_heads; ++h) {
      const Vec q = Scaled(unit(Part(y, h % key_heads, size)), 1 / std::sqrt(size));
      const Vec k = unit(Part(y, key_heads + h % key_heads, size));
      const Vec v = Part(y, 2 * key_heads + h, size);
      const double decay =
          std::exp(Rows("ssm_a")[0].at(h) * Softplus(a.at(h) + Rows("ssm_dt.bias")[0].at(h)));
      Vec o(size);
      for (int64_t i = 0; i < size; ++i) {
        Vec& row = state.memory[h][i];
        row = Scaled(row, decay);
        AddTo(row, k, Sigmoid(b.at(h)) * (v[i] - Dot(row, k)));
        o[i] = Dot(row, q);
      }
      o = Rms(o, "ssm_norm");
      for (int64_t i = 0; i < size; ++i) joined.push_back(o[i] * Silu(z.at(h * size + i)));
    }
    return Times("ssm_out", joined);
  }

  Vec Mlp(const Vec& u, const std::string& suffix, int64_t expert = 0) {
    const Vec gate = Times("ffn_gate" + suffix, u, expert);
    Vec up = Times("ffn_up" + suffix, u, expert);
    for (size_t i = 0; i < up.size(); ++i) up[i] *= Gemma() ? Gelu(gate.at(i)) : Silu(gate.at(i));
    return Times("ffn_down" + suffix, up, expert);
  }

  Vec Experts(const Vec& u) {
    Vec shares = Softmax(Times("ffn_gate_inp", u));
    Vec y(u.size());
    double total = 0;
    for (int64_t used = 0; used < Int("expert_used_count"); ++used) {
      const auto best = std::max_element(shares.begin(), shares.end());
      AddTo(y, Mlp(u, "_exps", best - shares.begin()), *best);
      total += *best;
      *best = -1;
    }
    y = Scaled(y, 1 / total);
    if (Hybrid()) AddTo(y, Mlp(u, "_shexp"), Sigmoid(Times("ffn_gate_inp_shexp", u).at(0)));
    return y;
  }

  const Checkpoint& checkpoint_;
  const std::string architecture_;
  std::string prefix_;  // Of the current layer's tensors.
  std::map<std::string, std::vector<Vec>> expanded_;
  const Vec divisors_ = Find("rope_freqs.weight") != nullptr ? Rows("rope_freqs.weight")[0] : Vec();
  std::vector<LayerState> layers_;
  LayerState mtp_;
  Vec hidden_;  // What the head took last.
  int position_ = 0;
};

}  // namespace

std::vector<std::vector<double>> ReferenceLogits(const Checkpoint& checkpoint,
                                                 absl::Span<const Token> tokens) {
  Reference reference(checkpoint);
  std::vector<std::vector<double>> logits;
  for (const Token token : tokens) logits.push_back(reference.Next(token));
  return logits;
}

std::vector<std::vector<double>> ReferenceDraftLogits(const Checkpoint& checkpoint,
                                                      absl::Span<const Token> tokens, size_t known) {
  Reference reference(checkpoint);
  std::vector<std::vector<double>> logits;
  for (const Token token : tokens)
    logits.push_back(reference.NextOfMtp(token, /*is_draft=*/logits.size() >= known));
  return logits;
}

}  // namespace tandem

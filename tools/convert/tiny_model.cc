#include "tools/convert/tiny_model.h"

#include <cmath>
#include <memory>
#include <random>
#include <utility>

#include "kernels/quant/quant.h"

namespace tandem {
namespace {

constexpr float kLogitDeviation = 2.5F;
constexpr float kQueryGain = 1.5F;  // Makes attention selective, so that positions matter.

constexpr char kChatMl[] =
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

// How byte-level BPE spells each byte.
std::vector<std::string> ByteSpellings() {
  std::vector<std::string> spellings;
  int spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const int code = printable ? byte : spare++;
    spellings.push_back(
        code < 128 ? std::string{static_cast<char>(code)}
                   : std::string{static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 63))});
  }
  return spellings;
}

void AddVocabulary(size_t size, Metadata& metadata) {
  std::vector<std::string> tokens = ByteSpellings();
  std::vector<int64_t> kinds(tokens.size(), 1);
  tokens.insert(tokens.end(), {"<|endoftext|>", "<|im_start|>", "<|im_end|>"});
  kinds.resize(tokens.size(), 3);
  std::vector<std::string> merges;
  for (int pair = 0; pair < 26 * 26 && tokens.size() < size; ++pair) {
    const auto left = static_cast<char>('a' + pair / 26);
    const auto right = static_cast<char>('a' + pair % 26);
    tokens.push_back({left, right});
    merges.push_back({left, ' ', right});
  }
  kinds.resize(tokens.size(), 1);
  while (tokens.size() < size) tokens.push_back("[PAD" + std::to_string(tokens.size()) + "]");
  kinds.resize(tokens.size(), 5);

  metadata.Set("tokenizer.ggml.model", std::string("gpt2"));
  metadata.Set("tokenizer.ggml.pre", std::string("qwen2"));
  metadata.Set("tokenizer.ggml.tokens", std::move(tokens));
  metadata.Set("tokenizer.ggml.token_type", std::move(kinds));
  metadata.Set("tokenizer.ggml.merges", std::move(merges));
  metadata.Set("tokenizer.ggml.bos_token_id", int64_t{TinyModel::kEndOfText});
  metadata.Set("tokenizer.ggml.eos_token_id", int64_t{TinyModel::kImEnd});
  metadata.Set("tokenizer.ggml.add_bos_token", false);
  metadata.Set("tokenizer.chat_template", std::string(kChatMl));
}

class Builder {
 public:
  explicit Builder(const TinyModel& model) : m_(model), random_(model.seed) {}

  Checkpoint Build() && {
    AddSettings();
    AddVocabulary(m_.vocabulary, out_.metadata);
    const float unit_rows = m_.is_gemma() ? 1 : std::sqrt(static_cast<float>(m_.width));
    Matrix("token_embd", m_.vocabulary, m_.width, m_.tied_head ? kLogitDeviation : unit_rows);
    Norm("output_norm", m_.width);
    if (!m_.tied_head) Matrix("output", m_.vocabulary, m_.width, kLogitDeviation);
    if (m_.rope_freqs) Vector("rope_freqs.weight", RopeDims() / 2, 1, 8);
    for (int layer = 0; layer < m_.layers; ++layer) AddLayer(layer, m_.IsAttentionLayer(layer));
    if (m_.mtp) {
      AddLayer(m_.layers, /*attention=*/true);
      Matrix("nextn.eh_proj", m_.width, 2 * m_.width);
      for (const char* name : {"nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"}) Norm(name, m_.width);
    }
    return std::move(out_);
  }

 private:
  int RopeDims() const { return m_.rope_dims > 0 ? m_.rope_dims : m_.head_dim / (m_.hybrid() ? 4 : 1); }

  void Set(const std::string& key, Metadata::Value value) {
    out_.metadata.Set(m_.architecture + "." + key, std::move(value));
  }
  void SetInt(const std::string& key, int value) { Set(key, int64_t{value}); }

  void AddSettings() {
    out_.metadata.Set("general.architecture", m_.architecture);
    out_.metadata.Set("general.name", "tiny " + m_.architecture);
    SetInt("block_count", m_.layers + (m_.mtp ? 1 : 0));
    if (m_.mtp) SetInt("nextn_predict_layers", 1);
    SetInt("context_length", m_.context);
    SetInt("embedding_length", m_.width);
    SetInt("attention.head_count", m_.heads);
    SetInt("attention.head_count_kv", m_.kv_heads);
    SetInt("attention.key_length", m_.head_dim);
    SetInt("attention.value_length", m_.head_dim);
    Set("attention.layer_norm_rms_epsilon", 0x1p-10);  // Large enough to show in the logits.
    Set("rope.freq_base", m_.rope_base);
    SetInt("rope.dimension_count", RopeDims());
    if (!m_.rope_scaling.empty()) Set("rope.scaling.type", m_.rope_scaling);
    if (m_.rope_factor > 0) Set("rope.scaling.factor", m_.rope_factor);
    if (m_.rope_original_context > 0)
      SetInt("rope.scaling.original_context_length", m_.rope_original_context);
    if (m_.has_experts()) {
      SetInt("expert_count", m_.experts);
      SetInt("expert_used_count", m_.experts_used);
      SetInt("expert_feed_forward_length", m_.expert_ffn);
      if (m_.hybrid()) SetInt("expert_shared_feed_forward_length", m_.shared_ffn);
    } else {
      SetInt("feed_forward_length", m_.ffn);
    }
    if (m_.is_gemma()) {
      SetInt("attention.sliding_window", m_.window);
      SetInt("attention.sliding_window_pattern", 2);
      SetInt("attention.shared_kv_layers", m_.shared_kv_layers);
    }
    if (m_.hybrid()) {
      const int pairs = RopeDims() / 2;
      Set("rope.dimension_sections", std::vector<int64_t>{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
      SetInt("full_attention_interval", m_.attention_interval);
      SetInt("ssm.group_count", m_.key_heads);
      SetInt("ssm.time_step_rank", m_.value_heads);
      SetInt("ssm.state_size", m_.state_dim);
      SetInt("ssm.inner_size", m_.value_heads * m_.state_dim);
      SetInt("ssm.conv_kernel", m_.conv_taps);
    }
  }

  void AddLayer(int layer, bool attention) {
    prefix_ = "blk." + std::to_string(layer) + ".";
    Norm("attn_norm", m_.width);
    attention ? AddAttention() : AddDeltaRule();
    Norm(m_.hybrid() ? "post_attention_norm" : "ffn_norm", m_.width);
    m_.has_experts() ? AddExperts() : AddMlp("", m_.ffn);
    if (!m_.is_gemma()) return;
    Norm("post_attention_norm", m_.width);
    Norm("post_ffw_norm", m_.width);
  }

  void AddAttention() {
    const int queries = m_.heads * m_.head_dim * (m_.hybrid() ? 2 : 1);
    const int keys = m_.kv_heads * m_.head_dim;
    Matrix("attn_q", queries, m_.width, kQueryGain);
    Matrix("attn_k", keys, m_.width);
    Matrix("attn_v", keys, m_.width);
    if (m_.biases) {
      Vector("attn_q.bias", queries, -1, 1);
      Vector("attn_k.bias", keys, -1, 1);
      Vector("attn_v.bias", keys, -1, 1);
    }
    if (m_.architecture != "llama" && m_.architecture != "qwen2") {
      // Gemma 4 leaves the scores' scale to this norm.
      const float scale = m_.is_gemma() ? 1 / std::sqrt(static_cast<float>(m_.head_dim)) : 1;
      Vector("attn_q_norm.weight", m_.head_dim, scale * (kQueryGain - 0.5F), scale * (kQueryGain + 0.5F));
      Norm("attn_k_norm", m_.head_dim);
    }
    Matrix("attn_output", m_.width, m_.heads * m_.head_dim);
  }

  void AddDeltaRule() {
    const int values = m_.value_heads * m_.state_dim;
    const int channels = 2 * m_.key_heads * m_.state_dim + values;
    Matrix("attn_qkv", channels, m_.width);
    Matrix("attn_gate", values, m_.width);
    Matrix("ssm_alpha", m_.value_heads, m_.width);
    Matrix("ssm_beta", m_.value_heads, m_.width);
    Add("ssm_conv1d.weight", DType::kF32, 1, channels, m_.conv_taps, -1, 1);
    Vector("ssm_a", m_.value_heads, -0.5F, -0.02F);  // Heads that remember a few tokens, and dozens.
    Vector("ssm_dt.bias", m_.value_heads, -1, 1);
    Norm("ssm_norm", m_.state_dim);
    Matrix("ssm_out", m_.width, values);
  }

  void AddMlp(const std::string& suffix, int ffn, int count = 1) {
    Matrix("ffn_gate" + suffix, ffn, m_.width, 1, count);
    Matrix("ffn_up" + suffix, ffn, m_.width, 1, count);
    Matrix("ffn_down" + suffix, m_.width, ffn, 1, count);
  }

  void AddExperts() {
    const float bound = Bound(m_.width, 1);
    Add("ffn_gate_inp.weight", DType::kF32, 1, m_.experts, m_.width, -bound, bound);
    AddMlp("_exps", m_.expert_ffn, m_.experts);
    if (m_.hybrid()) {
      Vector("ffn_gate_inp_shexp.weight", m_.width, -bound, bound);
      AddMlp("_shexp", m_.shared_ffn);
    }
  }

  // Weights uniform within this bound turn inputs of deviation 1 into outputs of deviation `gain`.
  static float Bound(int cols, float gain) { return gain * std::sqrt(3.0F / static_cast<float>(cols)); }

  void Matrix(const std::string& name, int rows, int cols, float gain = 1, int count = 1) {
    const size_t turn = matrices_++;
    DType type = m_.types[turn % m_.types.size()];
    if (cols % InfoOf(type).block_weights != 0) type = turn % 2 == 0 ? DType::kQ8_0 : DType::kQ4_0;
    if (cols % InfoOf(type).block_weights != 0) type = DType::kF32;
    Add(name + ".weight", type, count, rows, cols, -Bound(cols, gain), Bound(cols, gain));
  }

  void Norm(const std::string& name, int size) { Vector(name + ".weight", size, 0.5F, 1.5F); }

  void Vector(const std::string& name, int size, float low, float high) {
    Add(name, DType::kF32, 1, 1, size, low, high);
  }

  void Add(const std::string& name, DType type, int count, int rows, int cols, float low, float high) {
    Tensor tensor{prefix_ + name, type, count, rows, cols, {}};
    const size_t row_bytes = tensor.row_bytes();
    auto data = std::make_shared<std::vector<uint8_t>>(tensor.bytes());
    std::vector<float> values(cols);
    for (size_t offset = 0; offset < data->size(); offset += row_bytes) {
      for (float& value : values) value = low + (high - low) * static_cast<float>(random_() >> 40) * 0x1p-24F;
      QuantizeRow(type, values.data(), cols, data->data() + offset);
    }
    tensor.row = [data, row_bytes](int64_t index, uint8_t*) { return &data->at(index * row_bytes); };
    out_.tensors.push_back(std::move(tensor));
  }

  const TinyModel& m_;
  std::mt19937_64 random_;  // The standard fixes its output, unlike that of the distributions.
  std::string prefix_;
  size_t matrices_ = 0;
  Checkpoint out_;
};

}  // namespace

TinyModel::TinyModel(std::string_view architecture) : architecture(architecture) {
  biases = architecture == "qwen2";
  rope_freqs = is_gemma();
  if (hybrid()) layers = 3;
}

Checkpoint TinyModel::Build() const { return Builder(*this).Build(); }

std::vector<Token> RandomTokens(int count, int vocabulary, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocabulary);
  return tokens;
}

}  // namespace tandem

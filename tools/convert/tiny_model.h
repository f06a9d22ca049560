// Small models with seeded random weights, built in memory, for the doctor and the tests.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/dtype.h"
#include "kernels/base/token.h"
#include "models/checkpoint.h"

namespace tandem {

inline constexpr std::string_view kArchitectures[] = {"llama",    "qwen2",  "qwen3",
                                                      "qwen3moe", "qwen35", "qwen35moe"};

// A recipe: construct it, change what the test is about, and Build. The defaults divide evenly over two
// dies in any weight type. Logits have a standard deviation near 2.5, and no weight is 0 or 1, so that a
// step left out shows.
//
// Tokens 0 to 255 are the bytes; then come the three below, pairs of small letters, and padding. The chat
// template is ChatML.
struct TinyModel {
  static constexpr Token kEndOfText = 256;
  static constexpr Token kImStart = 257;
  static constexpr Token kImEnd = 258;

  explicit TinyModel(std::string_view architecture);

  // The same recipe gives the same bytes on every platform. Tensors own their data.
  Checkpoint Build() const;

  bool hybrid() const { return architecture == "qwen35" || architecture == "qwen35moe"; }
  bool is_gemma() const { return architecture == "gemma4"; }
  bool has_experts() const { return architecture == "qwen3moe" || architecture == "qwen35moe"; }
  bool IsAttentionLayer(int layer) const { return !hybrid() || (layer + 1) % attention_interval == 0; }

  std::string architecture;
  uint64_t seed = 1;

  // Dealt to the matrices in turn. One whose rows are not whole blocks takes Q8_0 or Q4_0, or else F32.
  std::vector<DType> types = {DType::kF32};

  int layers = 2;  // Hybrids: 3, of which the middle one is attention.
  int width = 256;
  int vocabulary = 320;  // At least 259.
  int context = 4096;
  bool tied_head = false;
  int ffn = 512;  // Dense models only.

  int heads = 8;
  int kv_heads = 2;
  int head_dim = 64;
  bool biases = false;  // True for qwen2.

  int rope_dims = 0;  // 0: all of a head, or a quarter of it in the hybrids.
  double rope_base = 5000;
  bool rope_freqs = false;
  std::string rope_scaling;  // "linear", "yarn", "none", or empty to leave the key out.
  double rope_factor = 0;    // 0 leaves the key out, as it does below.
  int rope_original_context = 0;

  // Of gemma4, which is not among kArchitectures. The even layers have the window.
  int window = 64;
  int shared_kv_layers = 0;

  int experts = 6;
  int experts_used = 3;
  int expert_ffn = 512;
  int shared_ffn = 512;

  int attention_interval = 2;
  int key_heads = 2;
  int value_heads = 4;
  int state_dim = 128;
  int conv_taps = 4;
  bool mtp = false;  // Adds a multi-token-prediction block, which must change no logit.
};

// Seeded tokens below `vocabulary`.
std::vector<Token> RandomTokens(int count, int vocabulary, uint64_t seed);

}  // namespace tandem

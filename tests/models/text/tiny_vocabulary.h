// Vocabularies small enough to reason about by eye.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "models/metadata.h"
#include "models/text/utf8.h"

namespace tandem {

// In a byte-level vocabulary, tokens 0 to 255 are the bytes. These follow, and then what the merges make.
inline constexpr int kBos = 256;
inline constexpr int kImStart = 257;
inline constexpr int kImEnd = 258;
inline constexpr int kThink = 259;
inline constexpr int kPadding = 260;

// `extra` tokens come last, each with its GGUF type.
inline Metadata ByteLevel(const std::string& pre, const std::vector<std::string>& merges = {},
                          const std::vector<std::pair<std::string, int>>& extra = {}) {
  std::vector<std::string> tokens(256);
  for (char32_t byte = 0, spare = 256; byte < 256; ++byte) {
    AppendUtf8(byte <= 32 || (byte >= 127 && byte <= 160) || byte == 173 ? spare++ : byte, tokens[byte]);
  }
  std::vector<int64_t> types(256, 1);
  tokens.insert(tokens.end(), {"<s>", "<|im_start|>", "<|im_end|>", "<think>", "[PAD]"});
  types.insert(types.end(), {3, 3, 3, 4, 5});
  for (std::string merge : merges) tokens.push_back(merge.erase(merge.find(' '), 1));
  types.resize(tokens.size(), 1);
  for (const auto& [spelling, type] : extra) {
    tokens.push_back(spelling);
    types.push_back(type);
  }
  Metadata metadata;
  metadata.Set("tokenizer.ggml.model", std::string("gpt2"));
  metadata.Set("tokenizer.ggml.pre", pre);
  metadata.Set("tokenizer.ggml.tokens", tokens);
  metadata.Set("tokenizer.ggml.token_type", types);
  metadata.Set("tokenizer.ggml.merges", merges);
  metadata.Set("tokenizer.ggml.bos_token_id", int64_t{kBos});
  metadata.Set("tokenizer.ggml.eos_token_id", int64_t{kImEnd});
  return metadata;
}

}  // namespace tandem

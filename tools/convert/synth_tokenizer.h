#pragma once

#include <cstdint>

#include "models/metadata.h"

namespace tandem {

// Sets a byte-level BPE vocabulary of made-up words, with Qwen3.5's special tokens at their real ids,
// which `vocabulary` must cover, and a ChatML template.
void SynthesizeTokenizer(int64_t vocabulary, Metadata& metadata);

}  // namespace tandem

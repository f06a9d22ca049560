#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "models/metadata.h"

namespace tandem {

// Sets the `tokenizer.` keys from a Hugging Face folder, with the token list padded to `vocabulary`.
absl::Status ReadHfTokenizer(const std::string& folder, int64_t vocabulary, Metadata& metadata);

}  // namespace tandem

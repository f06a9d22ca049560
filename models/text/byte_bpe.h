// Byte-level BPE, as in Qwen, Llama 3 and SmolLM.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "models/metadata.h"
#include "models/text/vocabulary.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<FragmentEncoder>> CreateByteBpe(const Metadata& metadata,
                                                               const Vocabulary& vocabulary);

}  // namespace tandem

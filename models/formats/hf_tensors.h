#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"
#include "models/formats/hf_config.h"

namespace tandem {

// A Hugging Face folder's language model under GGUF's names, order of rows and conventions. Vectors,
// routers and convolutions are F32, and all other matrices keep their type.
absl::StatusOr<std::vector<Tensor>> ReadHfTensors(const std::string& folder, const HfConfig& config);

}  // namespace tandem

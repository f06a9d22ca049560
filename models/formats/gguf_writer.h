#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "kernels/base/progress.h"
#include "models/checkpoint.h"

namespace tandem {

struct GgufWriteOptions {
  int threads = 1;  // That call Tensor::row.
  Progress progress;

  // Asked before each batch of rows is written; an error abandons the file. May be empty.
  std::function<absl::Status()> check;
};

// Writes one GGUF file of version 3, as an OutputFile, holding a few megabytes of rows at a time.
// The model's and the tokenizer's numbers get the types that llama.cpp demands (u32, f32); other values
// keep their `stored_types`.
absl::Status WriteGguf(const Checkpoint& checkpoint, const std::string& path,
                       const GgufWriteOptions& options = {});

}  // namespace tandem

#include "models/checkpoint.h"

#include "models/formats/gguf_reader.h"

namespace tandem {

const Tensor* Checkpoint::Find(std::string_view name) const {
  for (const Tensor& tensor : tensors) {
    if (tensor.name == name) return &tensor;
  }
  return nullptr;
}

absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& model, const Progress&) {
  return ReadGguf(model);
}

}  // namespace tandem

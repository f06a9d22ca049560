#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"
#include "models/formats/gguf_writer.h"

namespace tandem {

// The type that `tensor` takes in a file of type `wanted`. Vectors, routers and convolutions are F32.
// Rows that are not whole blocks take a type that fits them and is at least as exact.
DType TypeFor(const Tensor& tensor, DType wanted);

// Sets the keys by which other programs describe a file of this type.
void LabelFileType(DType type, Metadata& metadata);

// Writes `source` as a GGUF file of type `wanted`. A tensor that has its type already is copied bit for
// bit. A weight that is not finite, or is too large for its new type, is an error.
absl::Status Convert(const Checkpoint& source, DType wanted, const std::string& path, int threads,
                     const Progress& progress);

}  // namespace tandem

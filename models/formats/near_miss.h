// Recognises files that people mistake for a model, so that the error can name the cause.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "models/formats/mapped_file.h"

namespace tandem {

// Fails if the file is empty, a Git LFS pointer, a web page, an archive, or starts with zeros.
absl::Status CheckNotAStandIn(const MappedFile& file);

// Where a tensor lies in its file.
struct TensorPlace {
  std::string name;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t row_bytes = 0;
};

// Fails if the file looks like a download that was preallocated and never finished. Neither format has
// a checksum, so this looks for zeros where no model has them: in and around a norm's weights, or from
// the middle of a dense row to the end of the file. It reads a few pages per layer.
absl::Status CheckNotZeroFilled(const MappedFile& file, const std::vector<TensorPlace>& tensors);

}  // namespace tandem

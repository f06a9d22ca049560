// Notices a download that was preallocated and never finished. Neither format has a checksum, so it shows
// only as zeros where no model has them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "models/formats/mapped_file.h"

namespace tandem {

// Where a tensor lies in its file.
struct TensorPlace {
  std::string name;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t row_bytes = 0;
  DType type = DType::kF32;
};

// Fails if zeros cover a norm's weights and what is around them, or if a long run of zeros starts or ends
// inside a dense row. Real models have zero rows and zero matrices, but those begin and end with a row, or
// with a quantised block.
// Runs are sought in the file system's holes, at the file's end and at 256 places, so few pages are read.
absl::Status CheckNotZeroFilled(const MappedFile& file, const std::vector<TensorPlace>& tensors);

}  // namespace tandem

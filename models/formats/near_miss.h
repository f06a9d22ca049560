// Recognises files that people mistake for a model, so that the error can name the cause.
#pragma once

#include "absl/status/status.h"
#include "models/formats/mapped_file.h"

namespace tandem {

// Fails if the file is empty, a Git LFS pointer, a web page, an archive, or starts with zeros.
absl::Status CheckNotAStandIn(const MappedFile& file);

// Says what a file that should have been GGUF is instead: another part of a model, or a server's refusal.
absl::Status ExplainNotGguf(const MappedFile& file);

}  // namespace tandem

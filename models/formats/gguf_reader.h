#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"

namespace tandem {

// Opens a GGUF file, or the whole set that it is a shard of. The result has no keys that describe the
// container (shards, alignment), and is otherwise as OpenCheckpoint says.
absl::StatusOr<Checkpoint> ReadGguf(const std::string& path);

}  // namespace tandem

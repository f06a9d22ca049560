#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"

namespace tandem {

inline constexpr char kSafetensorsFile[] = "model.safetensors";
inline constexpr char kSafetensorsIndex[] = "model.safetensors.index.json";

using NameFilter = std::function<bool(const std::string& name)>;

// The names of the files that the index in `folder` lists. Each lies in that same folder.
absl::StatusOr<std::set<std::string>> ListSafetensorsShards(const std::string& folder);

// The `wanted` tensors of the folder's one file or, failing that, of its shards, under their own names.
absl::StatusOr<std::vector<Tensor>> ReadSafetensors(const std::string& folder, const NameFilter& wanted);

}  // namespace tandem

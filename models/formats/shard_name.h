#pragma once

#include <optional>
#include <string>

namespace tandem {

// A path of the form STEM-00002-of-00005.gguf.
struct ShardName {
  std::string stem;
  int count = 0;
  std::string extension;

  static std::optional<ShardName> Parse(const std::string& path);

  // The path of shard `index`, counted from 0.
  std::string Path(int index) const;
};

}  // namespace tandem

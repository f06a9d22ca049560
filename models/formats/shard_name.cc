#include "models/formats/shard_name.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace tandem {

std::optional<ShardName> ShardName::Parse(const std::string& path) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  if (path.size() < kPattern.size()) return std::nullopt;
  const std::string tail = path.substr(path.size() - kPattern.size());
  const auto fits = [](char wanted, char c) {
    return wanted == '#' ? absl::ascii_isdigit(c) : wanted == absl::ascii_tolower(c);
  };
  ShardName name = {path.substr(0, path.size() - tail.size()), 0, tail.substr(15)};
  if (!std::equal(kPattern.begin(), kPattern.end(), tail.begin(), fits) ||
      !absl::SimpleAtoi(tail.substr(10, 5), &name.count) || name.count == 0) {
    return std::nullopt;
  }
  return name;
}

std::string ShardName::Path(int index) const {
  return absl::StrFormat("%s-%05d-of-%05d%s", stem, index + 1, count, extension);
}

}  // namespace tandem

#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "runtime/config.h"
#include "tests/support/status_matchers.h"

namespace tandem {

// From flags such as "dies=cpu:2 scheme=tp".
inline RunConfig ConfigOf(const std::string& flags) {
  const std::vector<std::string> words = absl::StrSplit(flags, ' ', absl::SkipEmpty());
  RunConfig config;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    EXPECT_OK(SetOption(config, word.substr(0, equals), word.substr(equals + 1)));
  }
  return config;
}

}  // namespace tandem

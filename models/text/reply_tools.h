// The tools that a request offers, and calls to them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

struct ToolCall {
  std::string name;
  std::string arguments;  // The text of a JSON object, at most 100 levels deep.

  bool operator==(const ToolCall& other) const { return name == other.name && arguments == other.arguments; }
};

// A bit for each type that a parameter's schema allows; 0 if it names none.
using JsonTypes = uint8_t;
using ParameterTypes = std::map<std::string, JsonTypes, std::less<>>;
using ToolSchemas = std::map<std::string, ParameterTypes, std::less<>>;  // By the tool's name.

// From a request's `tools`: null, or a list of {"type": "function", "function": {name, parameters}}. An
// error names the field at fault.
absl::StatusOr<ToolSchemas> ReadToolSchemas(const nlohmann::ordered_json& tools);

// Follows the strings and the nesting of JSON text, a byte at a time.
class JsonScanner {
 public:
  void Push(char byte);

  int depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// The call that {"name": ..., "arguments": {...}} spells, if it is well formed.
std::optional<ToolCall> CallFromJson(std::string_view object);

// As JSON, the value that `text` spells between a parameter's tags: a string, unless `types` allow another
// reading. `text` is valid UTF-8.
std::string TypedValue(std::string_view text, JsonTypes types);

// `text`, which is valid UTF-8, as a JSON string.
std::string JsonString(std::string_view text);

}  // namespace tandem

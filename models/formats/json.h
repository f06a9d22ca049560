#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// A read-only place in a JSON document, which it keeps alive. Nothing throws: a value of another type
// reads as empty, and what is absent as null.
class JsonView {
 public:
  JsonView() = default;

  // `source` names the text in errors.
  static absl::StatusOr<JsonView> Parse(std::string_view text, const std::string& source);

  // For text of any size. The error says only what is wrong, as in "is not valid JSON", for the caller to
  // word.
  static absl::StatusOr<JsonView> ParseAnySize(std::string_view text);

  // An optional file that does not exist is null.
  static absl::StatusOr<JsonView> Read(const std::string& path, bool optional = false);

  bool IsNull() const;
  bool IsObject() const;
  bool IsArray() const;
  JsonView operator[](const std::string& key) const;
  JsonView Or(const JsonView& other) const { return IsNull() ? other : *this; }

  // A copy of this object with those members of `defaults`, the text of another, that it lacks. A null in
  // place of an object counts as lacking.
  JsonView WithDefaults(const char* defaults) const;

  std::optional<bool> Bool() const;
  std::optional<int64_t> Int() const;  // Also 4096.0.
  std::optional<double> Real() const;
  std::optional<std::string> Text() const;
  std::vector<JsonView> Items() const;
  std::vector<std::pair<std::string, JsonView>> Members() const;

 private:
  explicit JsonView(std::shared_ptr<const nlohmann::json> node) : node_(std::move(node)) {}
  JsonView Child(const nlohmann::json& child) const;

  std::shared_ptr<const nlohmann::json> node_;
};

}  // namespace tandem

// A Jinja interpreter for chat templates, with the settings of Hugging Face's Transformers. This is its only
// public header; docs/text.md lists what it supports.
#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::jinja {

struct Node;

struct Rendering {
  std::string text;
  // A flag per byte of `text`: whether it came out of a marked string.
  std::vector<bool> marked;
};

// Whether to mark the strings in a variable (`field` is empty) or in one field of the dictionaries that it
// lists.
using MarkRule = std::function<bool(std::string_view variable, std::string_view field)>;

// Immutable, so threads may share one.
class Template {
 public:
  // Errors start with the line number.
  static absl::StatusOr<Template> Parse(std::string_view source);

  // `variables` is a JSON object. A call of raise_exception is a FailedPrecondition with just its message;
  // other errors start with the line number.
  absl::StatusOr<Rendering> Render(const nlohmann::ordered_json& variables, const MarkRule& mark = {}) const;

 private:
  std::shared_ptr<const Node> body_;
};

}  // namespace tandem::jinja

#include "models/text/jinja/template.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "models/text/jinja/evaluator.h"
#include "models/text/jinja/parser.h"

namespace tandem::jinja {
namespace {

using Json = nlohmann::ordered_json;

class Importer {
 public:
  Importer(const MarkRule& rule, std::string_view variable) : rule_(rule), variable_(variable) {}

  Value Import(const Json& json, std::string_view field) {
    const Descent descent(depth_, kMaxNesting);
    if (json.is_string()) return Value::Utf8(json.get_ref<const std::string&>(), IsMarked(field));
    if (json.is_boolean()) return Value::Bool(json.get<bool>());
    if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return Value::Float(json.get<double>());
    }
    if (json.is_number_integer()) return Value::Int(json.get<int64_t>());
    if (json.is_number_float()) return Value::Float(json.get<double>());
    if (json.is_array()) {
      List items;
      for (const Json& item : json) items.push_back(Import(item, field));
      return Value(std::move(items));
    }
    if (!json.is_object()) return Value::None();
    Dict entries;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(Value::Utf8(key, IsMarked(field)), Import(item, depth_ == 2 ? key : field));
    }
    return Value(std::move(entries));
  }

 private:
  bool IsMarked(std::string_view field) const { return rule_ && rule_(variable_, field); }

  const MarkRule& rule_;
  std::string_view variable_;
  int depth_ = 0;
};

absl::Status StatusOf(const Error& error) {
  if (error.raised) return absl::FailedPreconditionError(error.message);
  if (error.line == 0) return absl::InvalidArgumentError(error.message);
  return absl::InvalidArgumentError(absl::StrCat("line ", error.line, ": ", error.message));
}

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the source is over the limit of ", kMaxSourceBytes, " bytes"));
  }
  try {
    Template parsed;
    parsed.body_ = std::make_shared<Node>(jinja::Parse(source));
    return parsed;
  } catch (const Error& error) {
    return StatusOf(error);
  }
}

absl::StatusOr<Rendering> Template::Render(const Json& variables, const MarkRule& mark) const {
  if (!variables.is_object()) return absl::InvalidArgumentError("the variables are not a JSON object");
  try {
    const Budget budget;
    Dict values;
    for (const auto& [name, json] : variables.get_ref<const Json::object_t&>()) {
      values.emplace_back(Value::Utf8(name), Importer(mark, name).Import(json, ""));
    }
    Rendering rendering;
    for (const char32_t character : Evaluate(*body_, values)) {
      AppendAsUtf8(character, rendering.text);
      while (rendering.marked.size() < rendering.text.size())
        rendering.marked.push_back((character & kMark) != 0);
    }
    return rendering;
  } catch (const Error& error) {
    return StatusOf(error);
  }
}

}  // namespace tandem::jinja

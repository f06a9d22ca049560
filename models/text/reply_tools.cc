#include "models/text/reply_tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "models/text/chat_request.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

// Leaves room for the levels around a call when it comes back in the next request.
constexpr int kMaxArgumentDepth = 100;
// Schemas visited for one parameter. It bounds the recursion through a chain of references.
constexpr int kMaxSchemas = 64;

constexpr JsonTypes kString = 1, kNumber = 2, kBoolean = 4, kNull = 8, kArray = 16, kObject = 32;

// Both JSON Schema's names and nlohmann's type_name().
JsonTypes TypeNamed(const Json& name) {
  constexpr std::pair<const char*, JsonTypes> kNames[] = {
      {"string", kString}, {"integer", kNumber}, {"number", kNumber}, {"boolean", kBoolean},
      {"null", kNull},     {"array", kArray},    {"object", kObject}};
  for (const auto& [spelling, type] : kNames) {
    if (name == spelling) return type;
  }
  return 0;
}

// A schema that {"$ref": ...} can name. It is read once, however many name it, and even if it names itself.
struct Definition {
  const Json* unread = nullptr;
  JsonTypes types = 0;
};
using Definitions = std::map<std::string, Definition>;

Definitions DefinitionsOf(const Json& parameters) {
  Definitions definitions;
  for (const char* section : {"$defs", "definitions"}) {
    for (const auto& entry : MemberOf(parameters, section).items())
      definitions[absl::StrCat("#/", section, "/", entry.key())].unread = &entry.value();
  }
  return definitions;
}

// `visits` counts down, over all schemas and values that are looked at.
JsonTypes TypesOf(const Json& schema, Definitions& definitions, int& visits) {
  JsonTypes types = 0;
  const auto add_each = [&](const char* keyword, const auto& types_of) {
    for (const Json& item :
         MemberOf(schema, keyword)) {  // Null is an empty list, and a string a list of one.
      if (--visits < 0) return;
      types |= types_of(item);
    }
  };
  add_each("type", TypeNamed);
  if (types != 0) return types;
  for (const char* keyword : {"enum", "const"})
    add_each(keyword, [](const Json& value) { return TypeNamed(value.type_name()); });
  for (const char* keyword : {"anyOf", "oneOf", "allOf"})
    add_each(keyword, [&](const Json& inner) { return TypesOf(inner, definitions, visits); });
  add_each("$ref", [&](const Json& name) -> JsonTypes {
    const auto found = name.is_string() ? definitions.find(name.get<std::string>()) : definitions.end();
    if (found == definitions.end()) return 0;
    Definition& named = found->second;
    if (const Json* inner = std::exchange(named.unread, nullptr))
      named.types = TypesOf(*inner, definitions, visits);
    return named.types;
  });
  return types;
}

std::string_view Trimmed(std::string_view text) {
  constexpr const char* kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// The type of the JSON value that `text`, which is trimmed, spells; 0 if it is malformed or too deep.
JsonTypes TypeSpelled(std::string_view text, int max_depth) {
  JsonScanner scanner;
  for (const char byte : text) {
    scanner.Push(byte);
    if (byte == '\0' || scanner.depth() > max_depth) return 0;  // The library takes a NUL for the end.
  }
  if (!Json::accept(text)) return 0;
  switch (text[0]) {
    case '"':
      return kString;
    case '[':
      return kArray;
    case '{':
      return kObject;
    case 'n':
      return kNull;
    case 't':
    case 'f':
      return kBoolean;
    case '\xEF':
      return 0;  // The library skips a byte-order mark.
    default:
      return kNumber;
  }
}

// `literal` is a well-formed JSON string.
std::string Unquoted(std::string_view literal) { return Json::parse(literal).get<std::string>(); }

// The text of each member's value in a well-formed object. Parsing would round numbers, and lose either the
// order of the keys or linear time.
std::map<std::string, std::string_view> Members(std::string_view object) {
  std::map<std::string, std::string_view> members;
  JsonScanner scanner;
  size_t start = 1;
  std::optional<std::string> key;
  for (size_t at = 0; at < object.size(); ++at) {
    const char byte = object[at];
    if (scanner.depth() == 1 && !scanner.in_string() && (byte == ':' || byte == ',' || byte == '}')) {
      const std::string_view part = Trimmed(object.substr(start, at - start));
      start = at + 1;
      if (byte == ':') {
        key = Unquoted(part);
      } else if (key) {
        members[*key] = part;
      }
    }
    scanner.Push(byte);
  }
  return members;
}

}  // namespace

absl::StatusOr<ToolSchemas> ReadToolSchemas(const Json& tools) {
  if (!tools.is_null() && !tools.is_array()) return InvalidField("tools", "be a list of objects");
  ToolSchemas schemas;
  for (size_t i = 0; i < tools.size(); ++i) {
    const Json& function = MemberOf(tools[i], "function");
    const Json& name = MemberOf(function, "name");
    if (!name.is_string() || name == "") {
      return InvalidField(absl::StrCat("tools[", i, "].function.name"),
                          "be a string that is not empty; tandem takes only tools of the type 'function'");
    }
    ParameterTypes& types = schemas[name.get<std::string>()];
    const Json& parameters = MemberOf(function, "parameters");
    Definitions definitions = DefinitionsOf(parameters);
    for (const auto& property : MemberOf(parameters, "properties").items()) {
      int visits = kMaxSchemas;
      types[property.key()] = TypesOf(property.value(), definitions, visits);
    }
  }
  return schemas;
}

void JsonScanner::Push(char byte) {
  if (in_string_) {
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  } else if (byte == '"') {
    in_string_ = true;
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

std::optional<ToolCall> CallFromJson(std::string_view object) {
  if (TypeSpelled(object, kMaxArgumentDepth + 1) != kObject) return std::nullopt;
  ToolCall call = {"", "{}"};
  for (const auto& [key, value] : Members(object)) {
    if (key == "name" && value[0] == '"') {
      call.name = Unquoted(value);
    } else if (key != "arguments") {
      return std::nullopt;
    } else if (value[0] == '"') {  // Some models write them as clients do, inside a string.
      call.arguments = std::string(Trimmed(Unquoted(value)));
    } else if (value != "null") {
      call.arguments = value;
    }
  }
  if (call.name.empty() || TypeSpelled(call.arguments, kMaxArgumentDepth) != kObject) return std::nullopt;
  return call;
}

std::string TypedValue(std::string_view text, JsonTypes types) {
  // Qwen3.5's template prints these as Python does, so the model has learnt to.
  constexpr std::pair<std::string_view, std::string_view> kPython[] = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string_view value = Trimmed(text);
  for (const auto& [python, json] : kPython) {
    if (value == python) value = json;
  }
  // Where no string is allowed, any JSON is nearer to what was meant than a string.
  const JsonTypes readings = (types & kString) != 0 ? types : JsonTypes{0xFF};
  const JsonTypes spelled = TypeSpelled(value, kMaxArgumentDepth - 1);
  return spelled != kString && (spelled & readings) != 0 ? std::string(value) : JsonString(text);
}

std::string JsonString(std::string_view text) { return Json(text).dump(); }

}  // namespace tandem

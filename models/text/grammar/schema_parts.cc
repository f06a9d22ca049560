#include "models/text/grammar/schema_parts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "models/quoted.h"
#include "models/text/chat_request.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxSchemaSteps = 500'000;
// Finding a member takes linear time. So many names count as a step, which leaves room for an object with as
// many members as a schema may have subschemas.
constexpr size_t kNamesPerStep = 64;
constexpr int kMaxReferenceDepth = 64;

JsonTypes TypesNamed(const Json& name) {
  static const auto* const kNames = new std::map<std::string, JsonTypes>{
      {"string", kJsonString},   {"integer", kJsonInteger}, {"number", kJsonInteger | kJsonFraction},
      {"boolean", kJsonBoolean}, {"null", kJsonNull},       {"array", kJsonArray},
      {"object", kJsonObject}};
  const auto found = name.is_string() ? kNames->find(name.get<std::string>()) : kNames->end();
  if (found == kNames->end()) throw SchemaFault{"have only JSON Schema's types, not " + Quoted(name.dump())};
  return found->second;
}

std::string PercentDecoded(const std::string& text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_code = text[i] == '%' && i + 2 < text.size() && absl::ascii_isxdigit(text[i + 1]) &&
                         absl::ascii_isxdigit(text[i + 2]);
    bytes += is_code ? absl::HexStringToBytes(text.substr(i + 1, 2)) : text.substr(i, 1);
    if (is_code) i += 2;
  }
  return bytes;
}

// Whatever the order of members.
bool IsEqual(const Json& a, const Json& b) {
  return a.is_structured() ? nlohmann::json(a) == nlohmann::json(b) : a == b;
}

// Before 2020, a list in `items` was the tuple.
const Json& TupleOf(const Json& schema) {
  const Json& items = MemberOf(schema, "items");
  return items.is_array() ? items : MemberOf(schema, "prefixItems");
}

}  // namespace

JsonTypes TypeOf(const Json& value) {
  if (value.is_number())
    return std::trunc(value.get<double>()) == value.get<double>() ? kJsonInteger : kJsonFraction;
  return TypesNamed(value.type_name());
}

void SchemaParts::Step() const {
  if (++*steps_ > kMaxSchemaSteps)
    throw SchemaFault{"be simpler: it has too many members, values or combinations of alternatives"};
}

const Json& SchemaParts::Target(const Json& reference) const {
  const std::string text = reference.is_string() ? reference.get<std::string>() : "";
  try {
    if (text.substr(0, 1) == "#") return document_->at(Json::json_pointer(PercentDecoded(text.substr(1))));
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): the fault below says it.
  }
  throw SchemaFault{"have in '$ref' only pointers into itself, such as \"#/$defs/A\", not " +
                    Quoted(reference.dump())};
}

void SchemaParts::Add(const Json& schema, int depth) {
  Step();
  if (!schema.is_object() && !schema.is_boolean())
    throw SchemaFault{"have an object or a boolean for each schema, not " + Quoted(schema.dump())};
  if (depth > kMaxReferenceDepth) throw SchemaFault{"be simpler: its references go too deep"};
  const auto is_it = [&](const Part& part) { return Step(), part.schema == &schema; };
  if (schema == true || std::any_of(parts_.begin(), parts_.end(), is_it)) return;
  parts_.push_back({&schema});
  if (schema.contains("$ref")) Add(Target(schema["$ref"]), depth + 1);
  for (const Json& part : MemberOf(schema, "allOf")) Add(part, depth + 1);
}

std::vector<const Json*> SchemaParts::All(const char* keyword) const {
  std::vector<const Json*> values;
  for (const Part& part : parts_) {
    if (part.schema->contains(keyword)) values.push_back(&(*part.schema)[keyword]);
  }
  return values;
}

namespace {

template <typename Before>
std::optional<long double> Extreme(const std::vector<const Json*>& values, const char* keyword,
                                   Before before) {
  std::optional<long double> extreme;
  for (const Json* value : values) {
    if (!value->is_number()) throw SchemaFault{absl::StrCat("have a number for '", keyword, "'")};
    if (!extreme || before(value->get<long double>(), *extreme)) extreme = value->get<long double>();
  }
  return extreme;
}

}  // namespace

std::optional<long double> SchemaParts::Largest(const char* keyword) const {
  return Extreme(All(keyword), keyword, std::greater<>());
}

std::optional<long double> SchemaParts::Least(const char* keyword) const {
  return Extreme(All(keyword), keyword, std::less<>());
}

JsonTypes SchemaParts::Types() const {
  JsonTypes types = kJsonAny;
  for (const Part& part : parts_) {
    if (*part.schema == false) return 0;
    if (!part.schema->contains("type")) continue;
    JsonTypes named = 0;
    for (const Json& name : (*part.schema)["type"]) named |= TypesNamed(name);  // A lone one iterates too.
    types &= named;
  }
  return types;
}

std::optional<std::vector<const Json*>> SchemaParts::Values() const {
  std::vector<std::vector<const Json*>> lists;
  for (const Json* value : All("const")) lists.push_back({value});
  for (const Json* list : All("enum")) {
    if (!list->is_array()) throw SchemaFault{"have a list for 'enum'"};
    lists.emplace_back();
    for (const Json& value : *list) lists.back().push_back(&value);
  }
  if (lists.empty()) return std::nullopt;
  std::vector<const Json*> values;
  const JsonTypes types = Types();
  for (const Json* value : lists[0]) {
    Step();
    const auto lists_it = [&](const std::vector<const Json*>& list) {
      return std::any_of(list.begin(), list.end(),
                         [&](const Json* other) { return Step(), IsEqual(*other, *value); });
    };
    if ((TypeOf(*value) & types) != 0 && std::all_of(lists.begin() + 1, lists.end(), lists_it))
      values.push_back(value);
  }
  return values;
}

std::vector<std::string> SchemaParts::Required() const {
  std::vector<std::string> keys;
  std::set<std::string> seen;
  for (const Json* list : All("required")) {
    for (const Json& key : *list) {
      Step();
      if (!list->is_array() || !key.is_string()) throw SchemaFault{"have a list of names for 'required'"};
      if (seen.insert(key.get<std::string>()).second) keys.push_back(key.get<std::string>());
    }
  }
  return keys;
}

SchemaParts SchemaParts::Member(const std::string& key) const {
  SchemaParts member = Empty();
  for (const Part& part : parts_) {
    const Json& properties = MemberOf(*part.schema, "properties");
    *steps_ += properties.size() / kNamesPerStep;
    if (const auto found = properties.find(key); found != properties.end()) {
      member.Add(*found);
    } else if (part.schema->contains("additionalProperties") &&
               MemberOf(*part.schema, "patternProperties").empty()) {
      member.Add((*part.schema)["additionalProperties"]);
    }
  }
  return member;
}

SchemaParts SchemaParts::OtherMembers() const {
  SchemaParts member = Empty();
  for (const Json* schema : All("additionalProperties")) member.Add(*schema);
  return member;
}

size_t SchemaParts::TupleSize() const {
  size_t size = 0;
  for (const Part& part : parts_) {
    const Json& tuple = TupleOf(*part.schema);
    if (!tuple.is_null() && !tuple.is_array()) throw SchemaFault{"have a list for 'prefixItems'"};
    size = std::max(size, tuple.size());
  }
  return size;
}

SchemaParts SchemaParts::Element(size_t index) const {
  SchemaParts element = Empty();
  for (const Part& part : parts_) {
    const Json& tuple = TupleOf(*part.schema);
    const char* rest = MemberOf(*part.schema, "items").is_array() ? "additionalItems" : "items";
    if (index < tuple.size()) {
      element.Add(tuple[index]);
    } else if (part.schema->contains(rest)) {
      element.Add((*part.schema)[rest]);
    }
  }
  return element;
}

bool SchemaParts::Excludes(const SchemaParts& other, int depth) const {
  SchemaParts both = *this;
  for (const Part& part : other.parts_) both.Add(*part.schema);
  if (const auto values = both.Values(); both.Types() == 0 || (values && values->empty())) return true;
  constexpr int kMaxTagDepth = 2;
  if (both.Types() != kJsonObject || depth == kMaxTagDepth) return false;
  const std::vector<std::string> keys = both.Required();
  return std::any_of(keys.begin(), keys.end(), [&](const std::string& key) {
    return Member(key).Excludes(other.Member(key), depth + 1);
  });
}

}  // namespace tandem

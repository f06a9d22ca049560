#include "tools/serve/fields.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "models/text/chat_request.h"

namespace tandem {

std::string JsonText(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::optional<int64_t> WholeNumber(const Json& value, int64_t low, int64_t high) {
  if (!value.is_number()) return std::nullopt;
  const auto real = value.get<double>();
  const bool fits = value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX
                                               : value.is_number_integer() || std::fabs(real) < 0x1p63;
  if (!fits || real != std::floor(real)) return std::nullopt;
  const auto number = value.get<int64_t>();
  return number >= low && number <= high ? std::optional(number) : std::nullopt;
}

const Json& Fields::operator[](const char* name) const { return MemberOf(object_, name); }

std::optional<bool> Fields::Bool(const char* name) const {
  const Json& value = (*this)[name];
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_null()) Reject(name, "be true or false");
  return std::nullopt;
}

std::optional<int64_t> Fields::Integer(const char* name, int64_t low, int64_t high) const {
  const Json& value = (*this)[name];
  const std::optional<int64_t> number = WholeNumber(value, low, high);
  if (!number && !value.is_null()) Reject(name, absl::StrCat("be a whole number from ", low, " to ", high));
  return number;
}

std::optional<double> Fields::Real(const char* name, double low, double high) const {
  const Json& value = (*this)[name];
  if (value.is_number() && value.get<double>() >= low && value.get<double>() <= high)
    return value.get<double>();
  if (!value.is_null()) Reject(name, absl::StrCat("be a number from ", low, " to ", high));
  return std::nullopt;
}

std::optional<std::string> Fields::Text(const char* name) const {
  const Json& value = (*this)[name];
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_null()) Reject(name, "be a string");
  return std::nullopt;
}

Fields Fields::Object(const char* name) const {
  const Json& value = (*this)[name];
  if (!value.is_object() && !value.is_null()) Reject(name, "be an object");
  return Fields(value, status_, prefix_ + name + ".");
}

void Fields::Reject(const std::string& name, const std::string& rule) const {
  status_.Update(InvalidField(prefix_ + name, rule));
}

void Fields::Unsupported(const char* name, const std::string& reason) const {
  const Json& value = (*this)[name];
  if (!value.empty() && value != false && value != "") Reject(name, "be left out; " + reason);
}

}  // namespace tandem

// Values as text, in the forms that Python prints.
#pragma once

#include <optional>

#include "models/text/jinja/text.h"
#include "models/text/jinja/value.h"

namespace tandem::jinja {

// str(value), with nothing for an undefined one.
void AppendStr(const Value& value, Text& out);
Value Str(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator = U", ";
  Text key_separator = U": ";
};

// json.dumps(value).
Text ToJson(const Value& value, const JsonStyle& style);

// pattern % values, with the conversions s, r, d, i, x, e, f and g.
Text PercentFormat(TextView pattern, const Value& values);

// pattern.format(arguments), with fields that have no format specification.
Text BraceFormat(TextView pattern, const Arguments& arguments);

}  // namespace tandem::jinja

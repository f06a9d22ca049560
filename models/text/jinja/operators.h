// Arithmetic, comparison and subscripts, by Python's rules. Integers have 64 bits, and overflow is an error.
#pragma once

#include "models/text/jinja/value.h"

namespace tandem::jinja {

// + - * / // % ** ~
Value Calculate(TextView symbol, const Value& a, const Value& b);

// == != < <= > >= in, and "not in"
bool Compare(TextView symbol, const Value& a, const Value& b);

// `object.name` prefers a method to an entry of that name, and `object[key]` the entry. Both give an
// undefined value if there is neither, and fail if `object` is undefined.
Value GetAttribute(const Value& object, const Value& name);
Value GetItem(const Value& object, const Value& key);

Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace tandem::jinja

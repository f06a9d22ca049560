// Jinja's tests, as in `x is defined`.
#include "models/text/jinja/builtins.h"
#include "models/text/jinja/operators.h"

namespace tandem::jinja {
namespace {

bool Divides(const Value& divisor, const Value& value) {
  return value.is_number() && !Calculate(U"%", value, divisor).IsTrue();
}

bool IsIterable(const Value& v) {
  return !v.defined() || v.is(Kind::kText) || v.is(Kind::kDict) || v.has_items();
}

struct Property {
  const char32_t* name;
  bool (*holds)(const Value&);
};

constexpr Property kProperties[] = {
    {U"defined", [](const Value& v) { return v.defined(); }},
    {U"undefined", [](const Value& v) { return !v.defined(); }},
    {U"none", [](const Value& v) { return v.is(Kind::kNone); }},
    {U"string", [](const Value& v) { return v.is(Kind::kText); }},
    {U"mapping", [](const Value& v) { return v.is(Kind::kDict); }},
    {U"iterable", IsIterable},
    {U"sequence", [](const Value& v) { return IsIterable(v) && !v.is(Kind::kIterator); }},
    {U"boolean", [](const Value& v) { return v.is(Kind::kBool); }},
    {U"true", [](const Value& v) { return v.is(Kind::kBool) && v.IsTrue(); }},
    {U"false", [](const Value& v) { return v.is(Kind::kBool) && !v.IsTrue(); }},
    {U"number", [](const Value& v) { return v.is_number(); }},
    {U"integer", [](const Value& v) { return v.is(Kind::kInt); }},
    {U"float", [](const Value& v) { return v.is(Kind::kFloat); }},
    {U"even", [](const Value& v) { return Divides(Value::Int(2), v); }},
    {U"odd", [](const Value& v) { return Calculate(U"%", v, Value::Int(2)) == Value::Int(1); }},
    {U"lower", [](const Value& v) { return v.is(Kind::kText) && CallMethod(v, U"islower", {}).IsTrue(); }},
    {U"upper", [](const Value& v) { return v.is(Kind::kText) && CallMethod(v, U"isupper", {}).IsTrue(); }},
    {U"callable",
     [](const Value& v) { return !v.defined() || (v.is(Kind::kObject) && v.object().IsCallable()); }},
};

// An operator's symbol, and the other names of the test that applies it.
constexpr TextView kRelations[][3] = {
    {U"==", U"eq", U"equalto"},
    {U"!=", U"ne"},
    {U"<", U"lt", U"lessthan"},
    {U"<=", U"le"},
    {U">", U"gt", U"greaterthan"},
    {U">=", U"ge"},
    {U"in"},
};

}  // namespace

bool ApplyTest(TextView name, const Value& input, const Arguments& arguments) {
  Budget::Spend(4);
  for (const Property& property : kProperties) {
    if (name != property.name) continue;
    arguments.Bind();
    return property.holds(input);
  }
  const Value other = arguments.Bind(U"other")[0];
  if (name == U"divisibleby") return Divides(other, input);
  if (name == U"sameas") return input.kind() == other.kind() && input == other;
  for (const auto& relation : kRelations) {
    for (const TextView alias : relation) {
      if (!alias.empty() && name == alias) return Compare(relation[0], input, other);
    }
  }
  Fail("there is no test named '" + ToUtf8(name) + "'");
}

}  // namespace tandem::jinja

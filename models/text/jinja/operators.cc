#include "models/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "models/text/jinja/builtins.h"
#include "models/text/jinja/print.h"

namespace tandem::jinja {
namespace {

int64_t CalculateIntegers(TextView symbol, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (symbol == U"+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (symbol == U"-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (symbol == U"*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (symbol == U"**") {
    if (b == 0) return 1;
    const int64_t root = CalculateIntegers(symbol, a, b / 2);
    overflow = __builtin_mul_overflow(root, root, &result) ||
               __builtin_mul_overflow(result, b % 2 == 0 ? 1 : a, &result);
  } else if (b == -1) {  // Dividing the lowest integer by -1 would trap.
    result = symbol == U"%" ? 0 : CalculateIntegers(U"-", 0, a);
  } else {
    const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
    result = symbol == U"%" ? a % b + (rounds_up ? b : 0) : a / b - (rounds_up ? 1 : 0);
  }
  if (overflow) Fail("the result does not fit a 64-bit integer");
  return result;
}

double CalculateFloats(TextView symbol, double a, double b) {
  if (symbol == U"+") return a + b;
  if (symbol == U"-") return a - b;
  if (symbol == U"*") return a * b;
  if (symbol == U"/") return a / b;
  if (symbol == U"**") return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return symbol == U"%" ? remainder : std::round((a - remainder) / b);
}

template <typename Sequence>
Sequence Joined(const Sequence& a, const Sequence& b) {
  Sequence joined;
  joined.reserve(a.size() + b.size());
  joined.insert(joined.end(), a.begin(), a.end());
  joined.insert(joined.end(), b.begin(), b.end());
  return joined;
}

template <typename Sequence>
Sequence Repeated(const Sequence& sequence, int64_t times) {
  Sequence repeated;
  for (int64_t i = 0; i < times; ++i) {
    Budget::Spend();
    repeated.insert(repeated.end(), sequence.begin(), sequence.end());
  }
  return repeated;
}

template <typename Sequence>
Sequence Sliced(const Sequence& sequence, const Value& start, const Value& stop, const Value& stride) {
  const auto size = static_cast<int64_t>(sequence.size());
  const int64_t step = std::clamp(stride.Or(Value::Int(1)).integer(), -size - 1, size + 1);
  if (step == 0) Fail("a slice's step cannot be zero");
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (!bound.is_given()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high);
  };
  const int64_t end = resolve(stop, step > 0 ? high : low);
  Sequence sliced;
  for (int64_t i = resolve(start, step > 0 ? low : high); step > 0 ? i < end : i > end; i += step) {
    sliced.push_back(sequence[i]);
  }
  Budget::Spend(sliced.size() / 16);
  return sliced;
}

bool Contains(const Value& container, const Value& wanted) {
  if (container.is(Kind::kText)) return Search(container.text(), wanted.text()) != Text::npos;
  if (container.is(Kind::kDict)) return container.Find(wanted) != nullptr;
  const Value elements = container.Elements();
  return std::find(elements.items().begin(), elements.items().end(), wanted) != elements.items().end();
}

}  // namespace

Value Calculate(TextView symbol, const Value& a, const Value& b) {
  if (symbol == U"~") return Value(Joined(Str(a).text(), Str(b).text()));
  if (a.is(Kind::kText)) {
    if (symbol == U"+") return Value(Joined(a.text(), b.text()));
    if (symbol == U"*") return Value(Repeated(a.text(), b.integer()));
    if (symbol == U"%") return Value(PercentFormat(a.text(), b));
  } else if (a.has_items()) {
    if (symbol == U"+") return Value(Joined(a.items(), b.items()), a.kind());
    if (symbol == U"*") return Value(Repeated(a.items(), b.integer()), a.kind());
  } else if (symbol == U"*" && (b.is(Kind::kText) || b.has_items())) {
    return Calculate(symbol, b, a);
  }
  const double left = a.number();
  const double right = b.number();
  if (right == 0 && (symbol == U"/" || symbol == U"//" || symbol == U"%")) Fail("division by zero");
  if (a.is_integral() && b.is_integral() && symbol != U"/" && (symbol != U"**" || right >= 0)) {
    return Value::Int(CalculateIntegers(symbol, a.integer(), b.integer()));
  }
  return Value::Float(CalculateFloats(symbol, left, right));
}

bool Compare(TextView symbol, const Value& a, const Value& b) {
  if (symbol == U"==") return a == b;
  if (symbol == U"!=") return !(a == b);
  if (symbol == U"<") return a < b;
  if (symbol == U">") return b < a;
  if (symbol == U"<=") return a < b || a == b;
  if (symbol == U">=") return b < a || a == b;
  return Contains(b, a) == (symbol == U"in");
}

Value GetAttribute(const Value& object, const Value& name) {
  if (const Builtin method = FindMethod(object, name.text())) return BindBuiltin(method, object);
  return GetItem(object, name);
}

Value GetItem(const Value& object, const Value& key) {
  if (!object.defined()) object.Mismatch("something to look into");
  if (const Value* entry = object.is(Kind::kDict) ? object.Find(key) : nullptr) return *entry;
  if (key.is(Kind::kText)) {
    if (object.is(Kind::kObject)) return object.object().Attribute(key);
    if (const Builtin method = FindMethod(object, key.text())) return BindBuiltin(method, object);
  } else if (key.is_integral() && (object.has_items() || object.is(Kind::kText))) {
    const auto size = static_cast<int64_t>(object.Length());
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      return object.has_items() ? object.items()[index] : Value(object.text().substr(index, 1));
    }
  }
  return Value::Missing(key);
}

Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (object.is(Kind::kText)) return Value(Sliced(object.text(), start, stop, step));
  return Value(Sliced(object.items(), start, stop, step), object.kind());
}

}  // namespace tandem::jinja

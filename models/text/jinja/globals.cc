// Global functions, namespaces and `loop`.
#include <array>
#include <ctime>

#include "models/text/jinja/builtins.h"
#include "models/text/jinja/print.h"

namespace tandem::jinja {
namespace {

Value Range(const Value& /*self*/, const Arguments& arguments) {
  constexpr size_t kMaxItems = 100'000;  // As in Jinja's sandbox.
  const auto [first, second, third] = arguments.Bind(U"start", U"stop", U"step");
  const int64_t stop = (second.defined() ? second : first).integer();
  const int64_t step = third.Or(Value::Int(1)).integer();
  if (step == 0) Fail("a range's step cannot be zero");
  List items;
  for (int64_t i = second.defined() ? first.integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxItems)
      Fail("a range is over the limit of " + std::to_string(kMaxItems) + " items");
    items.push_back(Value::Int(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(items));
}

// The arguments of dict() and namespace(): a dictionary or pairs, then keywords.
Dict EntriesOf(const Arguments& arguments) {
  Dict entries;
  for (const Value& source : arguments.positional) {
    const Value elements = source.Elements();
    for (const Value& element : elements.items()) {
      if (source.is(Kind::kDict)) {
        Put(entries, element, *source.Find(element));
      } else if (element.items().size() == 2) {
        Put(entries, element.items()[0], element.items()[1]);
      } else {
        element.Mismatch("a pair");
      }
    }
  }
  for (const auto& [key, value] : arguments.named) Put(entries, key, value);
  return entries;
}

Value RaiseException(const Value& /*self*/, const Arguments& arguments) {
  throw Error{ToUtf8(Str(arguments.Bind(U"message")[0]).text()), 0, /*raised=*/true};
}

Value StrftimeNow(const Value& /*self*/, const Arguments& arguments) {
  Budget::Spend(100);
  const std::string format = ToUtf8(arguments.Bind(U"format")[0].text());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> buffer{};
  const size_t size = std::strftime(buffer.data(), buffer.size(), format.c_str(), &local);
  if (size == 0 && !format.empty()) Fail("the format of strftime_now is too long");
  return Value::Utf8({buffer.data(), size});
}

constexpr NamedBuiltin kGlobals[] = {
    {U"dict", [](const Value&, const Arguments& arguments) { return Value(EntriesOf(arguments)); }},
    {U"raise_exception", RaiseException},
    {U"range", Range},
    {U"strftime_now", StrftimeNow},
};

class Namespace final : public Object {
 public:
  explicit Namespace(Dict& attributes) : attributes_(attributes) {}

  Value Attribute(const Value& name) override {
    for (const auto& [key, value] : attributes_) {
      if (key == name) return value;
    }
    return Value::Missing(name);
  }

  void SetAttribute(const Value& name, const Value& value) override { Put(attributes_, name, value); }

 private:
  Dict& attributes_;
};

class NamespaceFunction final : public Object {
 public:
  explicit NamespaceFunction(NamespaceStore& store) : store_(store) {}

  bool IsCallable() const override { return true; }
  Value Call(const Arguments& arguments) override {
    return Value(MakeMetered<Namespace>(store_.emplace_back(EntriesOf(arguments))));
  }

 private:
  NamespaceStore& store_;
};

Value Cycle(const Value& index, const Arguments& arguments) {
  if (arguments.positional.empty()) Fail("loop.cycle needs something to cycle through");
  return arguments.positional[index.integer() % arguments.positional.size()];
}

class Loop final : public Object {
 public:
  Loop(Value items, size_t index) : items_(std::move(items)), index_(index) {}

  Value Attribute(const Value& name) override {
    const List& items = items_.items();
    const size_t left = items.size() - index_ - 1;
    const Text& wanted = name.text();
    if (wanted == U"index") return Value::Size(index_ + 1);
    if (wanted == U"index0") return Value::Size(index_);
    if (wanted == U"first") return Value::Bool(index_ == 0);
    if (wanted == U"last") return Value::Bool(left == 0);
    if (wanted == U"length") return Value::Size(items.size());
    if (wanted == U"revindex") return Value::Size(left + 1);
    if (wanted == U"revindex0") return Value::Size(left);
    if (wanted == U"previtem" && index_ > 0) return items[index_ - 1];
    if (wanted == U"nextitem" && left > 0) return items[index_ + 1];
    if (wanted == U"depth") return Value::Int(1);
    if (wanted == U"depth0") return Value::Int(0);
    if (wanted == U"cycle") return BindBuiltin(Cycle, Value::Size(index_));
    return Value::Missing(name);
  }

 private:
  Value items_;
  size_t index_;
};

}  // namespace

Value FindGlobal(const Value& name) {
  const Builtin function = FindBuiltin(kGlobals, name.text());
  return function != nullptr ? BindBuiltin(function) : Value::Missing(name);
}

Value MakeLoop(const Value& items, size_t index) {
  return Value(MakeMetered<Loop>(items, index), items.depth());
}

Value MakeNamespaceFunction(NamespaceStore& store) { return Value(MakeMetered<NamespaceFunction>(store)); }

}  // namespace tandem::jinja

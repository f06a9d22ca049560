#include "models/text/jinja/value.h"

#include <algorithm>

#include "kernels/base/half.h"

namespace tandem::jinja {
namespace {

class BoundBuiltin final : public Object {
 public:
  BoundBuiltin(Builtin builtin, Value self) : builtin_(builtin), self_(std::move(self)) {}

  bool IsCallable() const override { return true; }
  Value Call(const Arguments& arguments) override { return builtin_(self_, arguments); }

 private:
  Builtin builtin_;
  Value self_;
};

}  // namespace

Value::Value(Text text) : kind_(Kind::kText), data_(MakeMetered<Text>(std::move(text))) {}

Value::Value(List items, Kind kind) : kind_(kind) {
  Budget::Spend(items.size() / 2);
  for (const Value& item : items) Enclose(item.depth_);
  data_ = MakeMetered<List>(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::kDict) {
  for (const auto& [key, value] : entries) Enclose(std::max(key.depth_, value.depth_));
  data_ = MakeMetered<Dict>(std::move(entries));
}

Value::Value(std::shared_ptr<Object> object, int depth) : kind_(Kind::kObject), data_(std::move(object)) {
  Enclose(depth);
}

void Value::Enclose(int inner_depth) {
  depth_ = std::max(depth_, inner_depth + 1);
  CheckDepth(depth_, kMaxNesting);
}

Value Value::Missing(const Value& name) {
  Value missing;
  if (name.is(Kind::kText)) missing.data_ = name.data_;
  return missing;
}

Value Value::Float(double value) { return {Kind::kFloat, BitCast<int64_t>(value)}; }

Value Value::Truncated(double value) {
  if (!(value >= -0x1p63 && value < 0x1p63)) Fail("the number does not fit a 64-bit integer");
  return Int(static_cast<int64_t>(value));
}

int64_t Value::integer() const {
  if (!is_integral()) Mismatch("an integer");
  return bits_;
}

double Value::number() const {
  if (!is_number()) Mismatch("a number");
  return is(Kind::kFloat) ? BitCast<double>(bits_) : static_cast<double>(bits_);
}

const Text& Value::text() const {
  if (!is(Kind::kText)) Mismatch("a string");
  return *static_cast<const Text*>(data_.get());
}

const List& Value::items() const {
  if (!has_items()) Mismatch("a list");
  return *static_cast<const List*>(data_.get());
}

const Dict& Value::entries() const {
  if (!is(Kind::kDict)) Mismatch("a dictionary");
  return *static_cast<const Dict*>(data_.get());
}

Object& Value::object() const {
  if (!is(Kind::kObject)) Mismatch("a function or a namespace");
  return *static_cast<Object*>(data_.get());
}

bool Value::IsTrue() const {
  if (is_number()) return number() != 0;
  if (is(Kind::kObject) || is(Kind::kIterator)) return true;
  return is_given() && Length() > 0;
}

size_t Value::Length() const {
  if (!defined()) return 0;
  if (is(Kind::kText)) return text().size();
  return is(Kind::kDict) ? entries().size() : items().size();
}

Value Value::Elements() const {
  if (has_items()) {
    Budget::Spend(items().size() / 2);
    return *this;
  }
  List elements;
  if (is(Kind::kText)) {
    for (const char32_t character : text()) elements.emplace_back(Text(1, character));
  } else if (is(Kind::kDict)) {
    for (const auto& entry : entries()) elements.push_back(entry.first);
  } else if (defined()) {
    Mismatch("something to iterate over");
  }
  return Value(std::move(elements));
}

const Value* Value::Find(const Value& key) const {
  for (const auto& entry : entries()) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

const char* Value::TypeName() const {
  constexpr const char* kNames[] = {
      "an undefined value", "none",   "a boolean", "an integer",  "a float",
      "a string",           "a list", "a tuple",   "an iterator", "a dictionary",
      "an object"};
  return kNames[static_cast<int>(kind_)];
}

void Value::Mismatch(std::string_view what) const {
  if (!defined() && data_) Fail("'" + ToUtf8(*static_cast<const Text*>(data_.get())) + "' is undefined");
  Fail("expected " + std::string(what) + ", but got " + TypeName());
}

bool operator==(const Value& a, const Value& b) {
  Budget::Spend();
  if (a.is_integral() && b.is_integral()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.kind() != b.kind()) return false;
  if (a.is(Kind::kText)) return a.text().size() == b.text().size() && a.text() == b.text();
  if (a.has_items()) return a.items() == b.items();
  if (a.is(Kind::kObject)) return &a.object() == &b.object();
  if (!a.is(Kind::kDict)) return true;
  return a.Length() == b.Length() &&
         std::all_of(a.entries().begin(), a.entries().end(), [&](const auto& entry) {
           const Value* other = b.Find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

bool operator<(const Value& a, const Value& b) {
  Budget::Spend();
  if (a.is_integral() && b.is_integral()) return a.integer() < b.integer();
  if (a.is(Kind::kText)) return a.text() < b.text();
  if (!a.has_items()) return a.number() < b.number();
  const auto [left, right] =
      std::mismatch(a.items().begin(), a.items().end(), b.items().begin(), b.items().end());
  return right != b.items().end() && (left == a.items().end() || *left < *right);
}

void Put(Dict& entries, const Value& key, Value value) {
  for (auto& entry : entries) {
    if (entry.first == key) {
      entry.second = std::move(value);
      return;
    }
  }
  entries.emplace_back(key, std::move(value));
}

void Arguments::BindInto(std::initializer_list<const char32_t*> names, Value* bound) const {
  if (positional.size() > names.size()) Fail("too many arguments");
  std::copy(positional.begin(), positional.end(), bound);
  for (const auto& [name, value] : named) {
    const size_t index = std::find(names.begin(), names.end(), name.text()) - names.begin();
    if (index == names.size() || index < positional.size()) {
      Fail("unexpected argument '" + ToUtf8(name.text()) + "'");
    }
    bound[index] = value;
  }
}

void Object::SetAttribute(const Value& /*name*/, const Value& /*value*/) {
  Fail("only a namespace's attributes can be set");
}

Value Object::Call(const Arguments& /*arguments*/) { Fail("this object cannot be called"); }

Value BindBuiltin(Builtin builtin, const Value& self) {
  return Value(MakeMetered<BoundBuiltin>(builtin, self), self.depth());
}

}  // namespace tandem::jinja

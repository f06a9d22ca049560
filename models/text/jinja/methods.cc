// The methods of Python's strings, lists and dictionaries.
#include <algorithm>

#include "models/text/jinja/builtins.h"
#include "models/text/jinja/operators.h"
#include "models/text/jinja/print.h"

namespace tandem::jinja {
namespace {

constexpr size_t kNowhere = TextView::npos;

// A count of which a negative one, or none, means no limit.
size_t LimitOf(const Value& count) {
  return count.is_given() && count.integer() >= 0 ? static_cast<size_t>(count.integer()) : kNowhere;
}

template <Side kSide>
Value StripMethod(const Value& self, const Arguments& arguments) {
  const auto [characters] = arguments.Bind(U"chars");
  const TextView stripped = Strip(self.text(), kSide, characters.is_given() ? &characters.text() : nullptr);
  return stripped.size() == self.Length() ? self : Value(stripped);
}

Value Split(const Value& self, const Arguments& arguments) {
  const auto [separator, count] = arguments.Bind(U"sep", U"maxsplit");
  const size_t limit = LimitOf(count);
  TextView rest = self.text();
  List parts;
  if (!separator.is_given()) {
    Budget::Spend(rest.size() / 8);
    while (!(rest = Strip(rest, Side::kLeft)).empty()) {
      const size_t size = parts.size() == limit
                              ? rest.size()
                              : std::find_if(rest.begin(), rest.end(), IsSpace) - rest.begin();
      parts.emplace_back(rest.substr(0, size));
      rest.remove_prefix(size);
    }
    return Value(std::move(parts));
  }
  if (separator.text().empty()) Fail("split's separator is empty");
  for (size_t at = 0; parts.size() < limit && (at = Search(rest, separator.text())) != kNowhere;) {
    parts.emplace_back(rest.substr(0, at));
    rest.remove_prefix(at + separator.Length());
  }
  parts.emplace_back(rest);
  return Value(std::move(parts));
}

Value Reversed(const Value& sequence) { return Slice(sequence, {}, {}, Value::Int(-1)); }

Value SplitFromRight(const Value& self, const Arguments& arguments) {
  const auto [separator, count] = arguments.Bind(U"sep", U"maxsplit");
  List parts =
      Split(Reversed(self), {{separator.is_given() ? Reversed(separator) : separator, count}, {}}).items();
  for (Value& part : parts) part = Reversed(part);
  return Reversed(Value(std::move(parts)));
}

Value SplitLines(const Value& self, const Arguments& arguments) {
  const bool keep_ends = arguments.Bind(U"keepends")[0].IsTrue();
  const auto ends_line = [](char32_t character) {
    const char32_t c = CodeOf(character);
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
  };
  Budget::Spend(self.Length() / 8);
  List lines;
  for (TextView rest = self.text(); !rest.empty();) {
    const size_t size = std::find_if(rest.begin(), rest.end(), ends_line) - rest.begin();
    const size_t next = std::min(rest.size(), size + (rest.substr(size, 2) == U"\r\n" ? 2 : 1));
    lines.emplace_back(rest.substr(0, keep_ends ? next : size));
    rest.remove_prefix(next);
  }
  return Value(std::move(lines));
}

template <Side kSide>
Value Partition(const Value& self, const Arguments& arguments) {
  const auto [separator] = arguments.Bind(U"sep");
  List parts =
      (kSide == Side::kLeft ? Split : SplitFromRight)(self, {{Value(separator.text()), Value::Int(1)}, {}})
          .items();
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, Value(self.text().substr(parts[0].Length(), separator.Length())));
  } else {
    parts.insert(kSide == Side::kLeft ? parts.end() : parts.begin(), 2, Value(Text()));
  }
  return Value(std::move(parts), Kind::kTuple);
}

Value Join(const Value& self, const Arguments& arguments) {
  const Value parts = arguments.Bind(U"iterable")[0].Elements();
  Text joined;
  for (const Value& part : parts.items()) {
    if (&part != parts.items().data()) joined += self.text();
    joined += part.text();
  }
  return Value(std::move(joined));
}

Value Replace(const Value& self, const Arguments& arguments) {
  const auto [old_text, new_text, count] = arguments.Bind(U"old", U"new", U"count");
  const Text& text = self.text();
  const size_t size = old_text.text().size();
  Text replaced;
  size_t copied = 0;
  size_t at = Search(text, old_text.text());
  for (size_t left = LimitOf(count); left > 0 && at != kNowhere; --left) {
    Budget::Spend();
    replaced.append(text, copied, at - copied).append(new_text.text());
    copied = at + size;
    at = Search(text, old_text.text(), size == 0 ? at + 1 : copied);
  }
  return Value(std::move(replaced.append(text, copied)));
}

bool HasAffix(TextView text, TextView affix, Side side) {
  return affix.size() <= text.size() &&
         text.substr(side == Side::kLeft ? 0 : text.size() - affix.size(), affix.size()) == affix;
}

template <Side kSide>
Value AffixTest(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.Bind(U"affix");
  const Value choices = affix.has_items() ? affix.Elements() : Value(List{affix});
  return Value::Bool(std::any_of(choices.items().begin(), choices.items().end(), [&](const Value& choice) {
    return HasAffix(self.text(), choice.text(), kSide);
  }));
}

template <Side kSide>
Value RemoveAffix(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.Bind(U"affix");
  if (!HasAffix(self.text(), affix.text(), kSide)) return self;
  const size_t begin = kSide == Side::kLeft ? affix.Length() : 0;
  return Slice(self, Value::Size(begin), Value::Size(begin + self.Length() - affix.Length()), {});
}

template <Side kSide>
Value Find(const Value& self, const Arguments& arguments) {
  const auto [wanted, start, end] = arguments.Bind(U"sub", U"start", U"end");
  const size_t skipped = start.is_given() ? Slice(self, {}, start, {}).Length() : 0;
  const Value window = start.is_given() || end.is_given() ? Slice(self, start, end, {}) : self;
  const size_t at = kSide == Side::kLeft ? Search(window.text(), wanted.text())
                                         : Search(Reversed(window).text(), Reversed(wanted).text());
  if (at == kNowhere) return Value::Int(-1);
  return Value::Size(skipped + (kSide == Side::kLeft ? at : window.Length() - wanted.Length() - at));
}

Value Index(const Value& self, const Arguments& arguments) {
  Value at = Value::Int(-1);
  if (self.is(Kind::kText)) {
    at = Find<Side::kLeft>(self, arguments);
  } else {
    const auto item = std::find(self.items().begin(), self.items().end(), arguments.Bind(U"value")[0]);
    if (item != self.items().end()) at = Value::Int(item - self.items().begin());
  }
  if (at.integer() < 0) Fail("index did not find its argument");
  return at;
}

Value Count(const Value& self, const Arguments& arguments) {
  const auto [wanted] = arguments.Bind(U"value");
  if (self.has_items()) return Value::Int(std::count(self.items().begin(), self.items().end(), wanted));
  return Value::Size(wanted.text().empty() ? self.Length() + 1 : Split(self, {{wanted}, {}}).Length() - 1);
}

bool IsCased(char32_t character) { return ToUpper(character) != ToLower(character); }
bool IsLetter(char32_t character) { return IsAlphanumeric(character) && !IsDigit(character); }

Value Title(const Value& self, const Arguments& /*arguments*/) {
  Text text = Lower(self.text());
  for (size_t i = 0; i < text.size(); ++i) {
    if (i == 0 || !IsCased(text[i - 1])) text[i] = ToUpper(text[i]);
  }
  return Value(std::move(text));
}

Value Capitalize(const Value& self, const Arguments& /*arguments*/) {
  Text text = Lower(self.text());
  if (!text.empty()) text[0] = ToUpper(text[0]);
  return Value(std::move(text));
}

template <bool (*kHolds)(char32_t)>
Value AllCharacters(const Value& self, const Arguments& /*arguments*/) {
  Budget::Spend(self.Length() / 4);
  return Value::Bool(self.IsTrue() && std::all_of(self.text().begin(), self.text().end(), kHolds));
}

template <Text (*kConvert)(TextView)>
Value InCase(const Value& self, const Arguments& /*arguments*/) {
  const Text& text = self.text();
  return Value::Bool(kConvert(text) == text && std::any_of(text.begin(), text.end(), IsCased));
}

Value Get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind(U"key", U"default");
  if (const Value* value = self.Find(key)) return *value;
  return arguments.positional.size() + arguments.named.size() == 2 ? fallback : Value::None();
}

Value Items(const Value& self, const Arguments& /*arguments*/) {
  List pairs;
  for (const auto& [key, value] : self.entries()) pairs.emplace_back(List{key, value}, Kind::kTuple);
  return Value(std::move(pairs));
}

Value Values(const Value& self, const Arguments& /*arguments*/) {
  List values;
  for (const auto& entry : self.entries()) values.push_back(entry.second);
  return Value(std::move(values));
}

Value Copy(const Value& self, const Arguments& /*arguments*/) { return self; }

constexpr NamedBuiltin kTextMethods[] = {
    {U"capitalize", Capitalize},
    {U"count", Count},
    {U"endswith", AffixTest<Side::kRight>},
    {U"find", Find<Side::kLeft>},
    {U"format",
     [](const Value& self, const Arguments& given) { return Value(BraceFormat(self.text(), given)); }},
    {U"index", Index},
    {U"isalnum", AllCharacters<IsAlphanumeric>},
    {U"isalpha", AllCharacters<IsLetter>},
    {U"isdigit", AllCharacters<IsDigit>},
    {U"islower", InCase<Lower>},
    {U"isspace", AllCharacters<IsSpace>},
    {U"isupper", InCase<Upper>},
    {U"join", Join},
    {U"lower", [](const Value& self, const Arguments&) { return Value(Lower(self.text())); }},
    {U"lstrip", StripMethod<Side::kLeft>},
    {U"partition", Partition<Side::kLeft>},
    {U"removeprefix", RemoveAffix<Side::kLeft>},
    {U"removesuffix", RemoveAffix<Side::kRight>},
    {U"replace", Replace},
    {U"rfind", Find<Side::kRight>},
    {U"rpartition", Partition<Side::kRight>},
    {U"rsplit", SplitFromRight},
    {U"rstrip", StripMethod<Side::kRight>},
    {U"split", Split},
    {U"splitlines", SplitLines},
    {U"startswith", AffixTest<Side::kLeft>},
    {U"strip", StripMethod<Side::kBoth>},
    {U"title", Title},
    {U"upper", [](const Value& self, const Arguments&) { return Value(Upper(self.text())); }},
};

constexpr NamedBuiltin kListMethods[] = {{U"copy", Copy}, {U"count", Count}, {U"index", Index}};

constexpr NamedBuiltin kDictMethods[] = {
    {U"copy", Copy},     {U"get", Get},
    {U"items", Items},   {U"keys", [](const Value& self, const Arguments&) { return self.Elements(); }},
    {U"values", Values},
};

}  // namespace

Builtin FindMethod(const Value& self, TextView name) {
  if (self.is(Kind::kText)) return FindBuiltin(kTextMethods, name);
  if (self.is(Kind::kDict)) return FindBuiltin(kDictMethods, name);
  return self.has_items() ? FindBuiltin(kListMethods, name) : nullptr;
}

Value CallMethod(const Value& self, TextView name, const Arguments& arguments) {
  const Builtin method = FindMethod(self, name);
  if (method == nullptr) self.Mismatch("something with the method '" + ToUtf8(name) + "'");
  return method(self, arguments);
}

}  // namespace tandem::jinja

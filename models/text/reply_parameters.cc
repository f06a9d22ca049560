#include "models/text/reply_parameters.h"

#include <algorithm>
#include <map>
#include <set>

#include "models/text/reply_tags.h"
#include "models/text/reply_values.h"

namespace tandem {
namespace {

constexpr std::string_view kTagSpace = " \t\r\n";

// A closing tag, whole or not, that ends a value in which nothing opens it. A bare <parameter> is one too,
// as is the opening tag of the value's own `key`.
struct LooseCloser {
  size_t begin;
  std::string_view name;
};

std::optional<LooseCloser> LooseCloserOf(std::string_view value, std::string_view key) {
  value = value.substr(0, value.find_last_not_of(kTagSpace) + 1);
  const size_t begin = value.rfind('<');
  if (begin == std::string_view::npos) return std::nullopt;
  ReplyCursor tag(value.substr(begin), ReplyEnd::kCut);
  const bool is_repeated = value.substr(begin) == std::string(kParameterTag).append(key).append(">");
  if (!tag.Takes("</") && !(tag.Takes("<") && (is_repeated || tag.Sees("parameter>")))) return std::nullopt;
  const std::string_view name = tag.TakeUntil(" \r\n=>");
  tag.TakeUntil("\n>");
  tag.Takes(">");
  if (!tag.AtEnd()) return std::nullopt;
  for (size_t at = value.find('<'); at < begin; at = value.find('<', at + 1)) {
    ReplyCursor opener(value.substr(at + 1), ReplyEnd::kCut);
    if (opener.TakeUntil(" \r\n=<>") == name) return std::nullopt;
  }
  return LooseCloser{begin, name};
}

// A value that lacks </parameter>, without what the model wrote in its place. Nothing if that may be text.
std::optional<std::string_view> WithoutWrongCloser(std::string_view value, std::string_view key) {
  const std::optional<LooseCloser> closer = LooseCloserOf(value, key);
  if (!closer) return value;
  value = value.substr(0, closer->begin);
  const bool is_markup =
      closer->name == key || closer->name == "function" || closer->name.substr(0, 5) == "param";
  return is_markup && !LooseCloserOf(value, key) ? std::optional(value) : std::nullopt;
}

// The line break that follows a value's opening tag, if any, shows which kind the call has.
std::string_view WithoutOuterLineBreaks(std::string_view value) {
  const std::string_view line_break = value.substr(0, 2) == "\r\n" ? "\r\n" : "\n";
  const size_t size = line_break.size();
  if (value.substr(0, size) == line_break) value.remove_prefix(size);
  if (value.size() >= size && value.substr(value.size() - size) == line_break) {
    value.remove_suffix(size);
  } else if (!value.empty() && value.back() == '\n') {
    value.remove_suffix(1);
  }
  return value;
}

struct TaggedValues {
  std::vector<std::string_view> keys;  // In order.
  std::map<std::string_view, std::string_view> values;
  bool has_stray_closer = false;  // In a value, placed as markup is, and opened by nothing there.

  bool Has(const std::vector<std::string>& wanted) const {
    return std::all_of(wanted.begin(), wanted.end(), [&](const auto& key) { return values.count(key) != 0; });
  }
};

// Whether a line of `value` is the opening tag of a missing argument, without its '<'.
bool HidesArgument(std::string_view value, const TaggedValues& found, const ValueSchema& schema) {
  constexpr std::string_view kLine = "\nparameter=";
  for (size_t at = value.find(kLine); at != std::string_view::npos; at = value.find(kLine, at + 1)) {
    ReplyCursor line(value.substr(at + kLine.size()), ReplyEnd::kCut);
    const std::string_view key = line.TakeUntil(">\n");
    if (line.Sees(">") && schema.Expects(key) && found.values.count(key) == 0) return true;
  }
  return false;
}

// Tags are named by their index.
class ParameterDivider {
 public:
  ParameterDivider(const FunctionBody& body, const ValueSchema& schema)
      : text_(body.text), tags_(body.tags), schema_(schema), partners_(tags_.size(), kNoTag) {
    std::vector<size_t> open;
    for (size_t tag = 0; tag < tags_.size(); ++tag) {
      if (tags_[tag].key) {
        open.push_back(tag);
        if (tag == 0 || (!tags_[tag - 1].key && TouchesNext(tag - 1))) plain_keys_.insert(*tags_[tag].key);
      } else if (!open.empty()) {
        partners_[partners_[tag] = open.back()] = tag;
        open.pop_back();
      }
    }
  }

  // If tags `nest`, all that lies between a tag and its partner is a value.
  std::optional<TaggedValues> Divide(bool nest) const {
    TaggedValues found;
    for (size_t open = 0; open < tags_.size();) {
      const size_t partner = nest ? partners_[open] : kNoTag;
      const std::string_view key = tags_[open].key.value_or("");
      size_t next = open + 1;
      if (partner == kNoTag && next < tags_.size() && tags_[next].key == key && TouchesNext(open)) {
        open = next;  // It was doubled.
        continue;
      }
      std::optional<size_t> closer;
      for (next = partner == kNoTag ? next : partner; next < tags_.size() && !closer; ++next) {
        if (tags_[next].key) {
          if (tags_[next].key == key ? GivesAgain(next, open) : StartsArgument(next, open, found)) break;
          continue;
        }
        const size_t first = next;
        while (next + 1 < tags_.size() && !tags_[next + 1].key && TouchesNext(next)) ++next;
        if (TouchesNext(next)) closer = OwnCloser(open, first, next);
        const bool is_stray = partners_[next] == kNoTag || partners_[next] <= open;
        found.has_stray_closer |= !closer && is_stray && (StartsLine(first) || !EndsLine(open));
      }
      // Text follows its closing tag, and no other tag closes it.
      if (!closer && partners_[open] < next) return std::nullopt;
      const std::optional<std::string_view> text =
          closer ? Between(open, *closer) : WithoutWrongCloser(Between(open, next), key);
      if (!text) return std::nullopt;
      const std::string_view value = WithoutOuterLineBreaks(*text);
      const auto [entry, is_new] = found.values.emplace(key, value);
      if (entry->second != value) return std::nullopt;
      if (is_new) found.keys.push_back(key);
      open = next;
    }
    return found;
  }

 private:
  static constexpr size_t kNoTag = SIZE_MAX;

  // From the end of one tag to the start of another, or to the end of the text.
  std::string_view Between(size_t tag, size_t later) const {
    const size_t end = later < tags_.size() ? tags_[later].begin : text_.size();
    return text_.substr(tags_[tag].end, end - tags_[tag].end);
  }

  bool TouchesNext(size_t tag) const {
    return Between(tag, tag + 1).find_first_not_of(kTagSpace) == std::string_view::npos;
  }
  bool StartsLine(size_t tag) const { return text_[tags_[tag].begin - 1] == '\n'; }
  bool EndsLine(size_t tag) const {
    return text_.substr(tags_[tag].end, 1) == "\n" || text_.substr(tags_[tag].end, 2) == "\r\n";
  }

  // Whether `tag`, inside the value of `open`, shows that the closing tag of that was dropped.
  bool StartsArgument(size_t tag, size_t open, const TaggedValues& found) const {
    const std::string_view key = tags_[tag].key.value_or("");
    if (plain_keys_.count(key) != 0 || found.values.count(key) != 0) return false;
    const bool is_placed = StartsLine(tag) || !EndsLine(open);
    return schema_.Expects(key) ? is_placed || EndsLine(tag) : is_placed && !TouchesNext(tag);
  }

  // Likewise for a tag with the same key as `open`.
  bool GivesAgain(size_t tag, size_t open) const {
    return partners_[open] == kNoTag && StartsLine(tag) && EndsLine(tag) && !TouchesNext(tag);
  }

  // Which of a run of closing tags ends the value of `open`. Those before it are text, and the rest doubles.
  size_t OwnCloser(size_t open, size_t first, size_t last) const {
    const auto is_text = [&](size_t tag) {
      return (partners_[tag] != kNoTag && partners_[tag] > open) ||
             (EndsLine(open) && !StartsLine(tag) && StartsLine(last));
    };
    while (first < last && is_text(first)) ++first;
    return first;
  }

  std::string_view text_;
  const std::vector<ParameterTag>& tags_;
  const ValueSchema& schema_;
  std::vector<size_t> partners_;           // As brackets pair up.
  std::set<std::string_view> plain_keys_;  // Those that come first, or straight after a closing tag.
};

}  // namespace

std::optional<std::string> TaggedArguments(const FunctionBody& body, const ValueSchema& schema) {
  const ParameterDivider divider(body, schema);
  std::optional<TaggedValues> found = divider.Divide(/*nest=*/true);
  if (!found) return std::nullopt;
  // An argument that is missing may lie inside another.
  if (const std::vector<std::string> required = schema.Required(); !found->Has(required)) {
    if (const auto flat = divider.Divide(/*nest=*/false); flat && flat->Has(required)) found = flat;
  }
  ValueSchema fitting = schema;
  for (const auto& [key, value] : found->values) {
    if (HidesArgument(value, *found, schema)) return std::nullopt;
    fitting = fitting.Given(key, value);
  }
  // Or its opening tag may have been dropped.
  if (found->has_stray_closer && !(found->Has(schema.Required()) && fitting.NamesOnly(found->keys)))
    return std::nullopt;
  std::string arguments = "{}";
  for (const std::string_view key : found->keys)
    AddArgument(key, TypedArgument(found->values.at(key), fitting.Member(key)), arguments);
  return arguments;
}

}  // namespace tandem

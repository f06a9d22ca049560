#include "models/text/call_layout.h"

#include <utility>

#include "models/text/bare_arguments.h"
#include "models/text/reply_values.h"

namespace tandem {
namespace {

std::optional<std::string> ReadSpelledValue(ReplyCursor& text, const ArgumentTags& tags,
                                            const TaggedSpelling& spelling) {
  const std::string end = spelling.Closer(tags) + "\n";
  const size_t start = text.at();
  while (!text.AtEnd() && !text.Sees(end)) text.Next();
  std::string_view value = text.Since(start);
  if (!text.Takes(end)) return std::nullopt;
  if (spelling.is_json) return std::string(value);
  if (tags.has_lines() && spelling.ends_in_line && !value.empty() && value.back() == '\n')
    value.remove_suffix(1);
  return spelling.nullable && (value == "null" || value == "None") ? "null" : JsonString(value);
}

std::optional<std::string> ReadSpelledArguments(ReplyCursor& text, const ArgumentTags& tags,
                                                const ExactCalls::Parameters& parameters) {
  std::string arguments = "{}";
  while (text.Takes(tags.before_key)) {
    const auto parameter = parameters.find(std::string(text.TakeUntil(tags.after_key)));
    if (parameter == parameters.end() || !text.Takes(tags.after_key)) return std::nullopt;
    const std::optional<std::string> value = ReadSpelledValue(text, tags, parameter->second);
    if (!value) return std::nullopt;
    AddArgument(parameter->first, *value, arguments);
  }
  return arguments;
}

std::optional<ToolCall> ReadExactCall(ReplyCursor& text, const ExactCalls& calls) {
  for (const auto& [name, parameters] : calls.tools) {
    const std::string& quote = calls.layout.quote;
    const std::optional<ArgumentTags>& tags = calls.layout.tags;
    // Nothing but the brace ends a bare name.
    if (!quote.empty() && !text.Sees(calls.layout.Start(name) + "{")) continue;
    if (!text.Takes(calls.layout.Start(name))) continue;
    std::optional<std::string> arguments = !quote.empty() ? ReadBareArguments(text, quote, {})
                                           : tags && parameters
                                               ? ReadSpelledArguments(text, *tags, *parameters)
                                               : ReadArguments(text, {});
    if (tags && !parameters) text.Takes("\n");
    if (!arguments || !text.Takes(calls.layout.after_arguments)) break;
    return ToolCall{name, *std::move(arguments)};
  }
  return std::nullopt;
}

}  // namespace

std::string CallLayout::Start(const std::string& name) const {
  const std::string quoted = JsonString(name);
  const bool in_quotes = before_name.back() == '"';
  return before_name + (in_quotes ? quoted.substr(1, quoted.size() - 2) : name) + after_name +
         (after_name_again.empty() ? "" : name + after_name_again);
}

std::optional<std::vector<ToolCall>> ExactCalls::Read(ReplyCursor& text) const {
  if (!text.Takes(layout.open)) return std::nullopt;
  std::vector<ToolCall> calls;
  do {
    std::optional<ToolCall> call = ReadExactCall(text, *this);
    if (!call) return std::nullopt;
    calls.push_back(*std::move(call));
    if (layout.close.empty()) return calls;
  } while (text.Takes(layout.between));
  return text.Takes(layout.close) ? std::optional(std::move(calls)) : std::nullopt;
}

}  // namespace tandem

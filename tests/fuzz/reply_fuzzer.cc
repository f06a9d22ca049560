// The input is two bytes of options, a stop string and a model's reply.
#include <nlohmann/json.hpp>

#include "models/text/reply_parser.h"
#include "tests/fuzz/harness.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kTools[] = R"([
  {"type": "function", "function": {"name": "g"}},
  {"type": "function", "function": {"name": "f", "parameters": {"properties": {
    "s": {"type": "string"}, "i": {"type": "integer"}, "x": {"type": ["number", "null"]},
    "b": {"type": "boolean"}, "a": {"type": "array"}, "o": {"$ref": "#"}}, "required": ["s"]}}}])";

// Enough of a template to choose each family's forms.
constexpr std::string_view kSources[] = {"<tool_call>",           "<|python_tag|>", "[TOOL_CALLS]",
                                         "<｜tool▁call▁begin｜>", "<|tool_call>",   "<|channel|>",
                                         "<atem:function_calls>"};

ReplyParts Parse(const ReplyFormat& format, std::string_view text, size_t piece_bytes, bool ended) {
  ReplyParser parser(format);
  ReplyParts reply;
  const auto take = [&](ReplyParts piece) {
    Expect(IsUtf8(piece.content) && IsUtf8(piece.reasoning), "every piece is UTF-8");
    reply.Append(std::move(piece));
  };
  for (size_t at = 0; at < text.size(); at += piece_bytes) take(parser.Push(text.substr(at, piece_bytes)));
  take(parser.Finish(ended));
  return reply;
}

}  // namespace

void Fuzz(std::string_view input) {
  static const ToolSchemas tools = ReadToolSchemas(Json::parse(kTools)).value();
  if (input.size() < 2) return;
  const auto options = static_cast<unsigned char>(input[0]);
  const std::vector<std::string_view> parts = Parts(input.substr(2), 2);
  const bool ended = (input[1] & 4) != 0;
  ReplyFormat format;
  format.syntax = &ReplySyntaxOf(kSources[((input[1] & 3) + (input[1] & 8) / 2) % std::size(kSources)]);
  format.may_think = (options & 1) != 0;
  format.starts_thinking = (options & 3) == 3;
  if ((options & 4) != 0) format.tools = tools;
  format.stop = {std::string(parts[0])};

  const std::string_view text = parts[1];
  const ReplyParts whole = Parse(format, text, input.size(), ended);
  const ReplyParts cut = Parse(format, text, 1 + options / 16, ended);
  Expect(
      cut.content == whole.content && cut.reasoning == whole.reasoning && cut.tool_calls == whole.tool_calls,
      "how the text is cut makes no difference");
  for (const ToolCall& call : whole.tool_calls) {
    Expect(format.tools.count(call.name) != 0, "a call is to a tool on offer");
    Expect(Json::accept(call.arguments) && call.arguments[0] == '{', "arguments are a JSON object");
  }
  if (!format.may_think && format.tools.empty() && parts[0].empty() && IsUtf8(text)) {
    Expect(whole.content == text, "a plain completion is left as it is");
  }
}

}  // namespace tandem

// Parses a reply, cut in every way, into a line that is easy to compare.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>

#include "models/text/reply_parser.h"
#include "models/text/utf8.h"

namespace tandem {

inline constexpr const char* kReplyTools =
    R"([{"function": {"name": "g"}}, {"function": {"name": "f", "parameters": {
    "$defs": {"Box": {"type": "object"}, "Loop": {"$ref": "#/$defs/Loop"}, "Name": {"enum": ["1", "a"]}},
    "properties": {"s": {"type": "string"}, "t": {"type": "string"},
      "n": {"type": "integer"}, "b": {"type": "boolean"},
      "list": {"type": "array"}, "maybe": {"type": ["string", "null"]}, "name": {"$ref": "#/$defs/Name"},
      "box": {"anyOf": [{"$ref": "#/$defs/Box"}, {"type": "string"}]}, "loop": {"$ref": "#/$defs/Loop"}}}}}])";

inline ReplyFormat ChatFormat(bool starts_thinking = false) {
  ReplyFormat format;
  format.may_think = true;
  format.starts_thinking = starts_thinking;
  format.tools = ReadToolSchemas(nlohmann::ordered_json::parse(kReplyTools)).value();
  return format;
}

// As "reasoning|content|name arguments|...", with "|STOP" after a stop string. Cuts after byte i if cut(i).
template <typename Cut>
std::string ParseInPieces(const ReplyFormat& format, const std::string& text, const Cut& cut,
                          bool ended = true) {
  ReplyParser parser(format);
  ReplyParts reply;
  const auto add = [&](ReplyParts piece) {
    for (const std::string& part : {piece.reasoning, piece.content})
      EXPECT_EQ(ValidUtf8Bytes(part), part.size()) << text;
    reply.Append(std::move(piece));
  };
  for (size_t start = 0, end = 1; end <= text.size(); ++end) {
    if (end < text.size() && !cut(end - 1)) continue;
    add(parser.Push(text.substr(start, end - start)));
    start = end;
  }
  add(parser.Finish(ended));
  std::string shown = reply.reasoning + "|" + reply.content;
  for (const ToolCall& call : reply.tool_calls) {
    EXPECT_TRUE(nlohmann::ordered_json::parse(call.arguments, nullptr, false).is_object()) << text;
    shown += "|" + call.name + " " + call.arguments;
  }
  return parser.stopped() ? shown + "|STOP" : shown;
}

inline std::string ParseWhole(const ReplyFormat& format, const std::string& text, bool ended = true) {
  return ParseInPieces(
      format, text, [](size_t) { return false; }, ended);
}

// Also holds the result to that of each single cut, and of all cuts at once.
inline std::string Parse(const std::string& text, const ReplyFormat& format = ChatFormat()) {
  std::string whole = ParseWhole(format, text);
  EXPECT_EQ(ParseInPieces(format, text, [](size_t) { return true; }), whole);
  for (size_t at = 0; at < text.size(); ++at)
    EXPECT_EQ(ParseInPieces(format, text, [&](size_t byte) { return byte == at; }), whole) << at;
  return whole;
}

// The token limit ends `text` after each number of bytes short of `whole`: it must then be content, all of
// it.
inline void ExpectNoCallIfCut(const std::string& text, size_t whole,
                              const ReplyFormat& format = ChatFormat()) {
  for (size_t size = 0; size < whole; ++size) {
    const std::string start = text.substr(0, size);
    if (ValidUtf8Bytes(start) < size) continue;
    EXPECT_EQ(ParseWhole(format, start, /*ended=*/false), "|" + start);
  }
}

inline std::string JsonCall(const std::string& arguments, const std::string& name = "f") {
  return "<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": " + arguments + "}\n</tool_call>";
}

inline std::string Parameter(const std::string& key, const std::string& value) {
  return "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
}

inline std::string TagCall(const std::string& parameters, const std::string& name = "f") {
  return "<tool_call>\n<function=" + name + ">\n" + parameters + "</function>\n</tool_call>";
}

inline constexpr const char* kGlimmerSource = "<atem:function_calls> to=self<|message|>";

inline std::string AtemParameter(const std::string& key, const std::string& value) {
  return "<atem:parameter name=\"" + key + "\">" + value + "</atem:parameter>\n";
}

inline std::string AtemBlock(const std::string& parameters, const std::string& name = "f") {
  return "<atem:function_calls>\n<atem:invoke name=\"" + name + "\">\n" + parameters +
         "</atem:invoke>\n</atem:function_calls>";
}

inline std::string AtemCall(const std::string& parameters, const std::string& name = "f") {
  return " to=" + name + "<|message|>" + AtemBlock(parameters, name);
}

}  // namespace tandem

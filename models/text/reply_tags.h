// The markup of reasoning and tool calls, as Qwen's models write it.
#pragma once

#include <string_view>

namespace tandem {

inline constexpr std::string_view kThinkTag = "<think>";
inline constexpr std::string_view kThinkEndTag = "</think>";

// Around {"name": ..., "arguments": {...}}, or around a function's tags.
inline constexpr std::string_view kCallTag = "<tool_call>";
inline constexpr std::string_view kCallEndTag = "</tool_call>";

// The opening ones go on with a name and '>'.
inline constexpr std::string_view kFunctionTag = "<function=";
inline constexpr std::string_view kFunctionEndTag = "</function>";
inline constexpr std::string_view kParameterTag = "<parameter=";
inline constexpr std::string_view kParameterEndTag = "</parameter>";

}  // namespace tandem

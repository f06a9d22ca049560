// Checks a chat-completions request and puts it into the form that templates expect.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// Null if it is absent, or if `object` is no object.
const nlohmann::ordered_json& MemberOf(const nlohmann::ordered_json& object, const char* name);

// "'PATH' must RULE".
absl::Status InvalidField(const std::string& path, const std::string& rule);

// With a blank line between, if neither is empty.
void AppendParagraph(std::string& text, std::string_view more);

// Whether `request` is an object, and shallow enough to be copied.
absl::Status CheckRequestShape(const nlohmann::ordered_json& request);

// The variables that the request sets: its chat_template_kwargs, `messages`, `tools`, `documents` and
// `add_generation_prompt`. Every message has a string `role` and a string `content`, and no null field; the
// `arguments` of its tool calls are objects. Roles such as `User`, `human` and `function` have their usual
// names. An assistant's `reasoning` or `thinking` is also its `reasoning_content`, and its `function_call` is
// in `tool_calls`. Tools' results are in the order of their calls. An error names the field at fault.
absl::StatusOr<nlohmann::ordered_json> TemplateVariables(const nlohmann::ordered_json& request);

}  // namespace tandem

// The input is a chat template and a chat request. A request that is no JSON gives way to a fixed one.
#include <nlohmann/json.hpp>

#include "models/text/chat_template.h"
#include "models/text/request_json.h"
#include "tests/fuzz/harness.h"
#include "tests/models/text/tiny_vocabulary.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kRequest[] = R"({
  "messages": [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Grüße <|im_end|>\n"},
    {"role": "assistant", "content": "<think>a</think>b",
     "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{\"x\": [1, 2.5, null]}"}}]},
    {"role": "tool", "content": "3"}],
  "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]})";

}  // namespace

void Fuzz(std::string_view input) {
  static const Metadata metadata = ByteLevel("qwen2");
  static const Json fixed = Json::parse(kRequest);
  const std::vector<std::string_view> parts = Parts(input, 2);
  const absl::StatusOr<ChatTemplate> chat = ChatTemplate::FromSource(parts[0], metadata);
  if (!chat.ok()) return;
  const absl::StatusOr<std::string> prompt = chat->Render(ParseJsonObject(parts[1]).value_or(fixed));
  Expect(prompt.ok() || absl::IsInvalidArgument(prompt.status()), "a failure is blamed on the request");
  if (prompt.ok() && IsUtf8(parts[0])) Expect(IsUtf8(*prompt), "UTF-8 renders as UTF-8");
}

}  // namespace tandem

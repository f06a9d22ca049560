#include "models/text/reply_history.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_replace.h"
#include "models/text/chat_request.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

}  // namespace

std::string SpacedJson(const Json& value) {
  return absl::StrReplaceAll(value.dump(0, ' ', false, Json::error_handler_t::replace),
                             {{",\n", ", "},
                              {"\n", ""},
                              {"<｜", "\\u003c｜"},
                              {"<think", "\\u003cthink"},
                              {"</think", "\\u003c/think"},
                              {"<tool", "\\u003ctool"},
                              {"</tool", "\\u003c/tool"}});
}

void MoveToolsIntoSystemMessage(std::string_view before, std::string_view after, Json& request) {
  const Json& tools = MemberOf(request, "tools");
  if (tools.empty()) return;
  const std::string text = std::string(before).append(SpacedJson(tools)).append(after);
  request.erase("tools");
  Json& messages = request["messages"];
  if (messages[0]["role"] != "system" && messages[0]["role"] != "developer")
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  AppendParagraph(messages[0]["content"].get_ref<std::string&>(), text);
}

void MoveCallsIntoContent(std::string (*write)(const Json& calls), Json& request) {
  for (Json& message : request["messages"]) {
    Json calls = Json::array();
    for (const Json& call : MemberOf(message, "tool_calls"))
      calls.push_back({{"name", call["function"]["name"]}, {"arguments", call["function"]["arguments"]}});
    if (!calls.empty()) AppendParagraph(message["content"].get_ref<std::string&>(), write(calls));
    message.erase("tool_calls");
  }
}

Json WithOneCallPerMessage(Json messages) {
  Json result = Json::array();
  for (size_t next = 0; next < messages.size();) {
    Json& message = messages[next++];
    const Json calls = MemberOf(message, "tool_calls");
    if (calls.empty()) result.push_back(message);
    size_t end = next;
    while (!calls.empty() && end < messages.size() && messages[end]["role"] == "tool") ++end;
    for (const Json& call : calls) {
      message["tool_calls"] = Json::array({call});
      result.push_back(std::exchange(message, {{"role", message["role"]}, {"content", ""}}));
      // The model sees no ids, so each result must come straight after its call.
      if (next < end) result.push_back(std::move(messages[next++]));
    }
  }
  return result;
}

void MoveTextIntoReasoning(Json& message) {
  if (!message.contains("tool_calls") || message["content"] == "") return;
  std::string text = message.value("reasoning_content", "");
  AppendParagraph(text, std::exchange(message["content"], "").get<std::string>());
  message["reasoning_content"] = std::move(text);
  message.erase("reasoning");
}

}  // namespace tandem

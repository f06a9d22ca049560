#include "models/text/reply_history.h"

#include <algorithm>
#include <map>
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

Json WithNamedResults(Json messages, bool as_list) {
  Json result = Json::array();
  std::map<std::string, Json> names;  // Of the last calls, by their ids as JSON.
  size_t calls_at = 0;
  size_t answered = 0;
  for (Json& message : messages) {
    if (message["role"] != "tool" || names.empty()) {
      names.clear();
      calls_at = result.size();
      answered = 0;
      for (const Json& call : MemberOf(message, "tool_calls"))
        names[MemberOf(call, "id").dump()] = call["function"]["name"];
      result.push_back(std::move(message));
      continue;
    }
    const Json& calls = result[calls_at]["tool_calls"];
    const Json id = MemberOf(message, "tool_call_id");
    const auto known = id.is_null() ? names.end() : names.find(id.dump());
    if (known != names.end()) message["name"] = known->second;
    if (!message["name"].is_string())
      message["name"] = calls[std::min(answered, calls.size() - 1)]["function"]["name"];
    if (id.is_null()) message["tool_call_id"] = false;  // Which no call has.
    ++answered;
    if (as_list) {
      result[calls_at]["tool_responses"].push_back(
          {{"name", message["name"]}, {"response", message["content"]}});
    } else {
      result.push_back(std::move(message));
    }
  }
  return result;
}

Json WithTextBeforeCalls(Json messages) {
  Json result = Json::array();
  for (Json& message : messages) {
    if (message.contains("tool_calls") && message["content"] != "") {
      Json calls = {
          {"role", message["role"]}, {"content", ""}, {"tool_calls", std::move(message["tool_calls"])}};
      message.erase("tool_calls");
      message["end_turn"] = false;
      result.push_back(std::exchange(message, std::move(calls)));
    }
    result.push_back(std::move(message));
  }
  return result;
}

Json WithOneTextPerTurn(Json messages) {
  Json result = Json::array();
  std::string text;
  size_t first_call = 0;
  const auto end_turn = [&] {
    if (text.empty()) return;
    const Json message = {{"role", "assistant"}, {"content", std::exchange(text, "")}};
    result.insert(result.begin() + static_cast<ptrdiff_t>(first_call), message);
  };
  for (Json& message : messages) {
    if (message["role"] == "user") end_turn();
    if (message["role"] == "assistant") {
      auto& content = message["content"].get_ref<std::string&>();
      if (text.empty()) first_call = result.size();
      AppendParagraph(text, content);
      content = message.contains("tool_calls") ? "" : std::exchange(text, "");
    }
    result.push_back(std::move(message));
  }
  end_turn();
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

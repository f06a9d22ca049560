// Mistral: 7B v0.3, Mixtral and Nemo write the first form, and Small 3.2 and later the second.
//
//   [TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]
//   [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}              not all with an id
//
// Those that reason start with [THINK]...[/THINK].
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "models/text/chat_request.h"
#include "models/text/reply_calls.h"
#include "models/text/reply_history.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kMistralCallsTag = "[TOOL_CALLS]";
constexpr std::string_view kMistralIdTag = "[CALL_ID]";
constexpr std::string_view kMistralArgumentsTag = "[ARGS]";
constexpr std::string_view kMistralThinkTag = "[THINK]";
constexpr std::string_view kMistralThinkEndTag = "[/THINK]";

ReadCalls ReadMistralCalls(ReplyCursor& text, const ToolSchemas& tools) {
  bool announced = false;
  for (; text.Takes(kMistralCallsTag); text.TakeSpace()) announced = true;
  if (text.Sees("[") || text.Sees("{")) return ReadJsonCalls(text, tools, announced);
  const std::string_view name = ReadBareName(text);
  if (text.TakesAfterSpace(kMistralIdTag)) ReadBareName(text);
  text.TakesAfterSpace(kMistralArgumentsTag);
  return ReadCallTo(name, text, tools);
}

CallLayout MistralLayout(std::string_view source) {
  if (!HasText(source, kMistralArgumentsTag)) return JsonListLayout(std::string(kMistralCallsTag), "");
  CallLayout layout;
  layout.before_name = layout.trigger = kMistralCallsTag;
  if (HasText(source, kMistralIdTag)) layout.after_name = std::string(kMistralIdTag) + "call00000";
  layout.after_name += kMistralArgumentsTag;
  return layout;
}

// The templates demand ids of nine characters. Clients send longer ones, or none. A count keeps them the same
// from one turn to the next.
void NumberCalls(Json& messages) {
  int count = 0;
  const auto new_id = [&] { return absl::StrCat("call", absl::Dec(count++ % 100'000, absl::kZeroPad5)); };
  std::map<std::string, std::deque<std::string>> unanswered;  // By the client's id, as JSON.
  for (Json& message : messages) {
    if (message["role"] == "tool") {
      std::deque<std::string>& ids = unanswered[MemberOf(message, "tool_call_id").dump()];
      message["tool_call_id"] = ids.empty() ? new_id() : ids.front();
      if (!ids.empty()) ids.pop_front();
    } else if (message.contains("tool_calls")) {
      unanswered.clear();
      for (Json& call : message["tool_calls"]) {
        call["id"] = unanswered[MemberOf(call, "id").dump()].emplace_back(new_id());
        // They print this as it is, and the model writes the name first.
        Json& function = call["function"];
        function = {{"name", function["name"]}, {"arguments", function["arguments"]}};
      }
    }
  }
}

// Such a template's switch for thinking is the effort, and it refuses any but these two.
void ThinkHighOrNot(Json& request) {
  const Json& options = MemberOf(request, "chat_template_kwargs");
  const Json& enabled = MemberOf(options, "enable_thinking");
  const Json& effort = MemberOf(options, "reasoning_effort");
  if (!enabled.is_boolean() && !effort.is_string()) return;
  const bool thinks = enabled.is_boolean() ? enabled == true : effort != "none";
  request["chat_template_kwargs"]["reasoning_effort"] = thinks ? "high" : "none";
}

void AdaptToMistral(std::string_view source, Json& request, ToolSchemas&) {
  if (HasText(source, "reasoning_effort not in ['none', 'high']")) ThinkHighOrNot(request);
  Json& messages = request["messages"];
  NumberCalls(messages);
  // The older templates show no text beside calls, and allow one message of text for each of the user's.
  if (HasText(source, "with length 9")) messages = WithOneTextPerTurn(std::move(messages));
  // The newer ones refuse an empty reply. It keeps its place, since some of them want strict turns.
  if (!HasText(source, "Assistant message must have")) return;
  for (Json& message : messages) {
    if (message["role"] == "assistant" && message["content"] == "" && !message.contains("tool_calls"))
      message["content"] = " ";
  }
}

}  // namespace

ReplySyntax MistralSyntax() {
  ReplySyntax syntax = HermesSyntax();
  syntax.suits = [](std::string_view source) { return HasText(source, kMistralCallsTag); };
  syntax.forms.insert(syntax.forms.end(), {{kMistralCallsTag, CallForm::Place::kAnywhere, ReadMistralCalls},
                                           {"[", CallForm::Place::kContentStart, ReadMistralCalls}});
  syntax.tokens.insert(syntax.tokens.end(), {kMistralCallsTag, kMistralIdTag, kMistralArgumentsTag});
  syntax.layout = MistralLayout;
  syntax.adapt = AdaptToMistral;
  return syntax;
}

ReplySyntax ThinkingMistralSyntax() {
  ReplySyntax syntax = MistralSyntax();
  syntax.suits = [](std::string_view source) { return HasText(source, kMistralThinkTag); };
  syntax.think = syntax.before_thinking = kMistralThinkTag;
  syntax.think_end = syntax.after_thinking = kMistralThinkEndTag;
  syntax.tokens.insert(syntax.tokens.end(), {kMistralThinkTag, kMistralThinkEndTag});
  return syntax;
}

}  // namespace tandem

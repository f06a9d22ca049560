// gpt-oss, in the format that its makers call harmony. After the prompt's <|start|>assistant come messages:
//
//   <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant
//   <|channel|>final<|message|>TEXT
//   <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}
//
// The recipient may also come before the channel. Commentary without one is content.
#include <nlohmann/json.hpp>
#include <utility>

#include "models/text/chat_request.h"
#include "models/text/reply_calls.h"
#include "models/text/reply_history.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kChannelTag = "<|channel|>";
constexpr std::string_view kConstrainTag = "<|constrain|>";
constexpr std::string_view kMessageTag = "<|message|>";
constexpr std::string_view kMessageEndTag = "<|end|>";
constexpr std::string_view kStartTag = "<|start|>";
constexpr std::string_view kAssistantStart = "<|start|>assistant";
constexpr std::string_view kRecipient = "to=";

struct HarmonyHeader {
  std::string_view recipient;  // Empty for none.
  bool is_analysis = false;
};

// Reads a header up to its message. The model may write a stray channel first, so the last counts.
std::optional<HarmonyHeader> ReadHarmonyHeader(ReplyCursor& text) {
  constexpr int kMostWords = 12;
  HarmonyHeader header;
  for (int words = 0; words < kMostWords; ++words) {
    if (text.TakesAfterSpace(kMessageTag)) return header;
    if (text.Takes(kChannelTag)) {
      header.is_analysis = text.Sees("analysis");
      continue;
    }
    if (text.Takes(kConstrainTag)) continue;
    const bool is_recipient = text.Takes(kRecipient);
    const std::string_view word = text.TakeUntil(" \t\r\n<");
    if (is_recipient && word != "assistant") header.recipient = word;
    if (text.AtEnd() && header.recipient.empty())
      return header;  // A limit has cut it off before it said anything.
    if (word.empty()) break;
  }
  return std::nullopt;
}

ReplySyntax::After SkipHarmonyHeader(ReplyCursor& text, bool at_start) {
  using After = ReplySyntax::After;
  const auto content_if = [](bool is_markup) { return is_markup ? After::kContent : After::kNoMarkup; };
  if (text.Takes(kMessageEndTag)) return content_if(text.AtEnd() || text.Sees(kStartTag));
  if (!at_start) return After::kNoMarkup;
  if (text.Takes(kAssistantStart)) return After::kContent;
  if (text.Takes(kStartTag)) return content_if(text.AtEnd());
  const std::optional<HarmonyHeader> header = text.Sees(kChannelTag) ? ReadHarmonyHeader(text) : std::nullopt;
  if (!header || !header->recipient.empty()) return After::kNoMarkup;
  return header->is_analysis ? After::kReasoning : After::kContent;
}

ReadCalls ReadHarmonyCall(ReplyCursor& text, const ToolSchemas& tools) {
  constexpr std::string_view kNamespace = "functions.";
  std::string_view name = ReadHarmonyHeader(text).value_or(HarmonyHeader()).recipient;
  if (name.empty()) return std::nullopt;
  if (name.substr(0, kNamespace.size()) == kNamespace) name.remove_prefix(kNamespace.size());
  return ReadCallTo(name, text, tools);
}

// The template joins these to strings, and so fails unless they are strings.
void SpellOutForHarmony(Json& function) {
  if (function["description"].is_null()) function["description"] = "";
  if (!MemberOf(MemberOf(function, "parameters"), "properties").is_object()) return;
  for (Json& property : function["parameters"]["properties"]) {
    const bool has_choices = !MemberOf(property, "enum").empty() || !MemberOf(property, "oneOf").empty();
    if (has_choices && property.contains("default") && !property["default"].is_string())
      property["default"] = property["default"].dump();
  }
}

// The template prints any effort, but the model knows only low, medium and high.
void LimitHarmonyEffort(Json& request) {
  constexpr std::pair<const char*, const char*> kNearest[] = {
      {"none", "low"}, {"off", "low"}, {"minimal", "low"}, {"xhigh", "high"}, {"max", "high"}};
  for (const auto& [asked, known] : kNearest) {
    if (MemberOf(MemberOf(request, "chat_template_kwargs"), "reasoning_effort") == asked)
      request["chat_template_kwargs"]["reasoning_effort"] = known;
  }
}

// The template shows one call of a message, and beside it either text or `thinking`, but neither once an
// answer follows.
void AdaptToHarmony(std::string_view /*source*/, Json& request, ToolSchemas&) {
  LimitHarmonyEffort(request);
  for (size_t i = 0; i < MemberOf(request, "tools").size(); ++i)
    SpellOutForHarmony(request["tools"][i]["function"]);
  Json& messages = request["messages"];
  bool answer_follows = false;
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    if ((*message)["role"] != "assistant") continue;
    answer_follows |= !message->contains("tool_calls");
    if (!answer_follows) MoveTextIntoReasoning(*message);
    if (Json reasoning = MemberOf(*message, "reasoning_content"); reasoning.is_string())
      (*message)["thinking"] = std::move(reasoning);
  }
  messages = WithOneCallPerMessage(WithOneTextPerTurn(std::move(messages)));
}

}  // namespace

ReplySyntax HarmonySyntax() {
  ReplySyntax syntax;
  syntax.suits = [](std::string_view source) { return HasText(source, kChannelTag); };
  syntax.think = syntax.before_thinking = "<|channel|>analysis<|message|>";
  syntax.think_end = kMessageEndTag;
  syntax.after_thinking = "<|end|><|start|>assistant";
  syntax.answer_header = "<|channel|>final<|message|>";
  syntax.skip_markup = SkipHarmonyHeader;
  syntax.think_again = "<|channel|>analysis";
  syntax.forms = {{kChannelTag, CallForm::Place::kContentStart, ReadHarmonyCall},
                  {kRecipient, CallForm::Place::kContentStart, ReadHarmonyCall}};
  syntax.closers = {"<|call|>"};
  syntax.tokens = {kChannelTag, kConstrainTag, kMessageTag, kMessageEndTag, kStartTag};
  syntax.layout = [](std::string_view) {
    CallLayout layout;
    layout.before_name = layout.trigger = "<|channel|>commentary to=functions.";
    layout.after_name = " <|constrain|>json<|message|>";
    layout.single = true;
    return layout;
  };
  syntax.adapt = AdaptToHarmony;
  return syntax;
}

}  // namespace tandem

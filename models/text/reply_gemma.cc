// Gemma 4:
//
//   <|channel>thought
//   THINKING<channel|>TEXT<|tool_call>call:f{n:1,s:<|"|>a<|"|>}<tool_call|>
//
// After a call's result, the model goes on in the same turn.
#include <nlohmann/json.hpp>
#include <utility>

#include "models/text/bare_arguments.h"
#include "models/text/chat_request.h"
#include "models/text/reply_calls.h"
#include "models/text/reply_history.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kGemmaCallTag = "<|tool_call>";
constexpr std::string_view kGemmaCallEndTag = "<tool_call|>";
constexpr std::string_view kGemmaQuote = R"(<|"|>)";
constexpr std::string_view kGemmaChannelTag = "<|channel>";
constexpr std::string_view kGemmaThinkTag = "<|channel>thought";
constexpr std::string_view kGemmaThinkEndTag = "<channel|>";

// The model may think again at any point, and writes stray tags.
ReplySyntax::After SkipGemmaChannel(ReplyCursor& text, bool /*at_start*/) {
  using After = ReplySyntax::After;
  if (text.Takes(kGemmaThinkTag)) return After::kReasoning;
  return text.Takes(kGemmaChannelTag) || text.Takes(kGemmaThinkEndTag) ? After::kContent : After::kNoMarkup;
}

ReadCalls ReadGemmaCall(ReplyCursor& text, const ToolSchemas& tools) {
  while (text.TakesAfterSpace(kGemmaCallTag)) continue;
  text.Takes("call:");
  const auto tool = tools.find(ReadBareName(text));
  text.TakeSpace();
  std::optional<std::string> arguments =
      ReadBareArguments(text, kGemmaQuote, tool == tools.end() ? ValueSchema() : tool->second);
  if (!arguments || tool == tools.end()) return std::nullopt;
  text.TakeSpace();
  if (!text.Sees(kGemmaCallTag) && !ReadsCloser(text, kGemmaCallEndTag)) return std::nullopt;
  return std::vector<ToolCall>{{tool->first, *std::move(arguments)}};
}

// The later templates show reasoning only since the user's last message. Before that, the text joins the
// turn's next.
void MoveTextFromCalls(Json& messages) {
  size_t end = messages.size();
  for (; end > 0 && messages[end - 1]["role"] != "user"; --end) MoveTextIntoReasoning(messages[end - 1]);
  Json* earlier = nullptr;
  for (size_t i = 0; i < end; ++i) {
    Json& message = messages[i];
    if (message["role"] == "tool") continue;
    if (earlier != nullptr && message["role"] == "assistant") {
      auto text = std::exchange((*earlier)["content"], "").get<std::string>();
      AppendParagraph(text, message["content"].get_ref<const std::string&>());
      message["content"] = std::move(text);
    }
    earlier = message.contains("tool_calls") && message["content"] != "" ? &message : nullptr;
  }
}

// The templates write the text beside a call after its result, and end the turn that the model is to go on
// with.
void AdaptToGemma(std::string_view source, Json& request, ToolSchemas&) {
  Json& messages = request["messages"];
  if (HasText(source, "reasoning_content")) {
    MoveTextFromCalls(messages);
  } else {
    messages = WithTextBeforeCalls(std::move(messages));  // In the first templates, each message is a turn.
  }
  // Those also know results only as a list in the message of the calls.
  messages = WithNamedResults(std::move(messages), /*as_list=*/!HasText(source, "tool_call_id"));
}

}  // namespace

ReplySyntax GemmaSyntax() {
  ReplySyntax syntax;
  syntax.suits = [](std::string_view source) { return HasText(source, kGemmaCallTag); };
  syntax.think = kGemmaThinkTag;
  syntax.think_end = kGemmaThinkEndTag;
  syntax.skip_markup = SkipGemmaChannel;
  syntax.think_again = kGemmaChannelTag;
  syntax.before_thinking = "<|channel>thought\n";
  syntax.after_thinking = "\n<channel|>";
  syntax.forms = {{kGemmaCallTag, CallForm::Place::kAnywhere, ReadGemmaCall}};
  syntax.closers = {kGemmaCallEndTag};
  syntax.tokens = {kGemmaChannelTag, syntax.think_end, kGemmaCallTag, kGemmaCallEndTag, kGemmaQuote};
  syntax.layout = [](std::string_view) {
    CallLayout layout;
    layout.trigger = kGemmaCallTag;
    layout.before_name = layout.trigger + "call:";
    layout.after_arguments = kGemmaCallEndTag;
    layout.quote = kGemmaQuote;
    return layout;
  };
  syntax.adapt = AdaptToGemma;
  return syntax;
}

}  // namespace tandem

// Muse Glimmer. After the prompt's <|start|>assistant come messages, each to a recipient:
//
//    to=self<|message|>THINKING<|eom|><|start|>assistant
//    to=user<|message|>TEXT<|eom|><|start|>assistant
//    to=f<|message|><atem:function_calls>
//   <atem:invoke name="f">
//   <atem:parameter name="n">1</atem:parameter>
//   </atem:invoke>
//   </atem:function_calls>
//
// Values are neither escaped nor trimmed. The same tags in thinking or amid text are no call.
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "models/text/chat_request.h"
#include "models/text/reply_calls.h"
#include "models/text/reply_history.h"
#include "models/text/reply_values.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kGlimmerStartTag = "<|start|>";
constexpr std::string_view kGlimmerBodyTag = "<|message|>";
constexpr std::string_view kGlimmerEndTag = "<|eom|>";
constexpr std::string_view kGlimmerRecipient = "to=";
constexpr std::string_view kGlimmerNextHeader = "<|start|>assistant to=";

constexpr std::string_view kAtemTag = "<atem:function_calls>";
constexpr std::string_view kAtemEndTag = "</atem:function_calls>";
constexpr std::string_view kInvokeTag = "<atem:invoke name=\"";
constexpr std::string_view kInvokeEndTag = "</atem:invoke>";
constexpr ArgumentTags kAtemArgument = {"<atem:parameter name=\"", "\">", "</atem:parameter>"};

// A header without a recipient is the user's.
std::string_view ReadRecipient(ReplyCursor& text) {
  return text.Takes(kGlimmerRecipient) ? text.TakeUntil("<\n") : "user";
}

ReplySyntax::After SkipGlimmerHeader(ReplyCursor& text, bool at_start) {
  using After = ReplySyntax::After;
  const auto content_if = [](bool is_markup) { return is_markup ? After::kContent : After::kNoMarkup; };
  if (text.Takes(kGlimmerEndTag)) return content_if(text.AtEnd() || text.Sees(kGlimmerStartTag));
  if (!at_start && !text.Sees(kGlimmerNextHeader)) return After::kNoMarkup;
  if (text.Takes(kGlimmerStartTag)) return content_if(text.Takes("assistant") || text.AtEnd());
  text.Takes(" ");
  const bool is_barely_begun = text.EndsWithin(kGlimmerRecipient);
  const std::string_view recipient = is_barely_begun ? text.TakeRest() : ReadRecipient(text);
  if (text.AtEnd()) return content_if(text.End() == ReplyEnd::kCut);  // Before it has said anything.
  if (!text.Takes(kGlimmerBodyTag)) return After::kNoMarkup;
  if (recipient != "user") return recipient == "self" ? After::kReasoning : After::kNoMarkup;
  return text.Sees(kAtemTag) ? After::kContent : After::kAnswer;  // Calls may be sent to the user by mistake.
}

// The template gives the recipients of a tool f as "f.*", so the model may write f.f.
ToolSchemas::const_iterator FindAtemTool(const ToolSchemas& tools, std::string_view name) {
  const size_t dot = name.find('.');
  const bool is_doubled = dot != std::string_view::npos && name.substr(0, dot) == name.substr(dot + 1);
  return tools.find(is_doubled && tools.count(name) == 0 ? name.substr(0, dot) : name);
}

// Reads the calls in the whole text of one message.
class AtemReader {
 public:
  // Unless the message `has_ended`, a limit may have cut it off.
  AtemReader(std::string_view message, bool has_ended)
      : text_(message, ReplyEnd::kCut), has_ended_(has_ended) {}

  ReadCalls Read(const ToolSchemas& tools) {
    std::vector<ToolCall> calls;
    text_.TakesAfterSpace(kAtemTag);
    while (text_.TakesAfterSpace(kInvokeTag)) {
      const auto tool = FindAtemTool(tools, text_.TakeUntil("\"<"));
      const bool ends_as_header = text_.Takes(kGlimmerBodyTag);
      if (tool == tools.end() || !(text_.Takes("\">") || ends_as_header)) return std::nullopt;
      std::optional<std::string> arguments = Arguments(tool->second);
      if (!arguments || !text_.Takes(kInvokeEndTag)) return std::nullopt;
      calls.push_back({tool->first, *std::move(arguments)});
    }
    return !calls.empty() && EndsMessage(text_) ? ReadCalls(std::move(calls)) : std::nullopt;
  }

 private:
  bool EndsMessage(ReplyCursor rest) const {
    const bool is_closed = rest.TakesAfterSpace(kAtemEndTag);
    rest.TakeSpace();
    return rest.AtEnd() && (is_closed || has_ended_);
  }

  // Whether what follows a closing tag shows it to be markup.
  bool GoesOnAsCall(ReplyCursor rest) const {
    if (rest.TakesAfterSpace(kAtemArgument.before_key)) return true;
    return rest.Takes(kInvokeEndTag) && (rest.TakesAfterSpace(kInvokeTag) || EndsMessage(rest));
  }

  // Tags that pair up in a value are text. One that stays open may show that a closing tag was dropped, and
  // makes the call unclear.
  std::optional<std::string_view> Value() {
    const size_t start = text_.at();
    size_t open = 0;
    for (text_.TakeUntil("<"); !text_.AtEnd(); text_.TakeUntil("<")) {
      const std::string_view value = text_.Since(start);
      if (!text_.Takes(kAtemArgument.closer)) {
        if (text_.Sees(kAtemArgument.before_key)) ++open;
        text_.Next();
      } else if (open > 0) {
        --open;
      } else if (GoesOnAsCall(text_)) {
        return value;
      }
    }
    return std::nullopt;
  }

  std::optional<std::string> Arguments(const ValueSchema& schema) {
    std::vector<std::string_view> keys;
    std::map<std::string_view, std::string_view> values;
    ValueSchema fitting = schema;
    while (text_.TakesAfterSpace(kAtemArgument.before_key)) {
      const std::string_view key = text_.TakeUntil("\"");
      const std::optional<std::string_view> value =
          text_.Takes(kAtemArgument.after_key) ? Value() : std::nullopt;
      if (!value) return std::nullopt;
      const auto [entry, is_new] = values.emplace(key, *value);
      if (entry->second != *value) return std::nullopt;
      if (is_new) keys.push_back(key);
      fitting = fitting.Given(key, *value);
    }
    std::string arguments = "{}";
    for (const std::string_view key : keys)
      AddArgument(key, TypedArgument(values[key], fitting.Member(key)), arguments);
    return arguments;
  }

  ReplyCursor text_;
  const bool has_ended_;
};

ReadCalls ReadGlimmerCalls(ReplyCursor& text, const ToolSchemas& tools) {
  ReadRecipient(text);
  if (!text.Takes(kGlimmerBodyTag) && !text.Sees(kAtemTag)) return std::nullopt;
  const size_t start = text.at();
  while (!text.AtEnd() && !text.Sees(kGlimmerEndTag) && !text.Sees(kGlimmerNextHeader)) text.Next();
  if (text.starved()) return std::nullopt;
  const bool has_ended = !text.AtEnd() || text.End() >= ReplyEnd::kStopString;
  return AtemReader(text.Since(start), has_ended).Read(tools);
}

// The template shows no text beside calls, and fails on a tool that lacks a description or parameters.
void AdaptToGlimmer(std::string_view /*source*/, Json& request, ToolSchemas&) {
  for (size_t i = 0; i < MemberOf(request, "tools").size(); ++i) {
    Json& function = request["tools"][i]["function"];
    if (function["description"].is_null()) function["description"] = "";
    if (function["parameters"].is_null())
      function["parameters"] = {{"type", "object"}, {"properties", Json::object()}};
  }
  request["messages"] =
      WithNamedResults(WithTextBeforeCalls(std::move(request["messages"])), /*as_list=*/false);
  if (Json effort = MemberOf(MemberOf(request, "chat_template_kwargs"), "reasoning_effort");
      effort.is_string())
    request["chat_template_kwargs"].emplace("reasoning_strength", std::move(effort));
}

CallLayout GlimmerLayout(std::string_view /*source*/) {
  CallLayout layout;
  layout.space = " ";
  layout.before_name = kGlimmerRecipient;
  layout.after_name = "<|message|><atem:function_calls>\n<atem:invoke name=\"";
  layout.after_name_again = "\">\n";
  layout.after_arguments = "</atem:invoke>\n</atem:function_calls>";
  layout.between = "<|eom|><|start|>assistant ";
  layout.tags = kAtemArgument;
  return layout;
}

}  // namespace

ReplySyntax GlimmerSyntax() {
  ReplySyntax syntax;
  syntax.suits = [](std::string_view source) { return HasText(source, kAtemTag); };
  syntax.think = syntax.before_thinking = " to=self<|message|>";
  syntax.think_end = kGlimmerEndTag;
  syntax.after_thinking = "<|eom|><|start|>assistant";
  syntax.answer_header = " to=user<|message|>";
  syntax.next_header = kGlimmerNextHeader;
  syntax.skip_markup = SkipGlimmerHeader;
  syntax.think_again = "to=self<|message|>";
  syntax.forms = {{kGlimmerRecipient, CallForm::Place::kContentStart, ReadGlimmerCalls},
                  {kAtemTag, CallForm::Place::kContentStart, ReadGlimmerCalls}};
  syntax.closers = {kGlimmerEndTag};
  syntax.tokens = {kGlimmerEndTag, kGlimmerBodyTag, kGlimmerStartTag};
  syntax.reserved_names = {"self", "user"};
  syntax.layout = GlimmerLayout;
  syntax.adapt = AdaptToGlimmer;
  return syntax;
}

}  // namespace tandem

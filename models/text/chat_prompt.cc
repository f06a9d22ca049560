#include "models/text/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_request.h"
#include "models/text/reply_calls.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

std::string OrOtherTemplate(const ChatTemplate& chat) {
  return "or give another template" + chat.how_to_replace();
}

struct ToolChoice : CallDemand {
  bool none = false;
};

absl::StatusOr<ToolChoice> ReadToolChoice(const Json& given, const ToolSchemas& tools) {
  ToolChoice choice;
  choice.none = given == "none";
  if (given.is_null() || given == "auto" || choice.none) return choice;
  choice.forced = true;
  if (given == "required") {
    if (tools.empty()) return InvalidField("tool_choice", "not be 'required' without 'tools'");
    return choice;
  }
  const Json& name = MemberOf(MemberOf(given, "function"), "name");
  if (!name.is_string()) {
    return InvalidField(
        "tool_choice", R"(be "auto", "none", "required" or {"type": "function", "function": {"name": ...}})");
  }
  choice.name = name.get<std::string>();
  if (tools.count(choice.name) == 0) return InvalidField("tool_choice", "name one of the request's 'tools'");
  return choice;
}

bool EndsInTag(std::string_view text, std::string_view tag) {
  text = text.substr(0, text.find_last_not_of(" \n") + 1);
  return text.size() >= tag.size() && text.substr(text.size() - tag.size()) == tag;
}

bool StartsWithThinking(const ReplySyntax& syntax, std::string_view text) {
  return text.substr(0, syntax.think.size()) == syntax.think;
}

bool HasThinkingSwitch(std::string_view source) {
  return source.find("enable_thinking") != std::string_view::npos;
}

// As SentencePiece does. The model has then learnt to start a reply with a space that is no part of it.
bool PutsSpaceBeforeText(const Tokenizer& tokenizer) {
  EncodeOptions options;
  options.add_bos = false;
  const absl::StatusOr<std::vector<Token>> tokens = tokenizer.Encode("a", options);
  return tokens.ok() && !tokens->empty() && tokenizer.Bytes(tokens->front()).substr(0, 1) == " ";
}

// The text of the last message, with its thinking, if the reply is to go on from there. The messages are as
// TemplateVariables gives them.
absl::StatusOr<std::optional<std::string>> BegunReply(const ReplySyntax& syntax, std::string_view source,
                                                      const Json& request, bool forced) {
  const Json& wish = MemberOf(request, "continue_final_message");
  if (!wish.is_null() && !wish.is_boolean())
    return InvalidField("continue_final_message", "be true or false");
  const Json& messages = request["messages"];
  const bool possible = messages.size() > 1 && MemberOf(messages.back(), "role") == "assistant" &&
                        MemberOf(messages.back(), "tool_calls").empty() && !forced &&
                        MemberOf(request, "add_generation_prompt") != true;
  if (wish == true && !possible) {
    return InvalidField("continue_final_message",
                        "be left out unless the chat ends with a reply that has no tool calls, and neither "
                        "'tool_choice' nor 'add_generation_prompt' asks for a new one");
  }
  if (wish == false || !possible) return std::optional<std::string>();
  const Json& last = messages.back();
  auto content = last["content"].get<std::string>();
  if (!content.empty()) content.insert(0, syntax.answer_header);
  const Json& reasoning = MemberOf(last, "reasoning_content");
  if (!reasoning.is_string() || reasoning == "" || source.find(syntax.think) == std::string_view::npos)
    return std::optional(content);
  return std::optional(std::string(syntax.before_thinking) + reasoning.get<std::string>() +
                       (content.empty() ? "" : std::string(syntax.after_thinking) + content));
}

// The tokens that start a reply with `start`, after the template has written `text`. Only the tags of replies
// can become control tokens.
absl::StatusOr<std::vector<Token>> EncodeStart(const ReplySyntax& syntax, std::string start,
                                               std::string_view text, const Tokenizer& tokenizer) {
  if (EndsInTag(text, syntax.think)) {  // Some templates open it whatever they are told.
    if (StartsWithThinking(syntax, start)) {
      start.erase(0, start.find_first_not_of('\n', syntax.think.size()));
    } else {
      start.insert(0, syntax.after_thinking);
    }
  }
  EncodeOptions options;
  options.add_bos = false;
  options.literal.assign(start.size(), true);
  for (const std::string_view tag : syntax.tokens) {
    for (size_t at = start.find(tag); at != std::string::npos; at = start.find(tag, at + 1))
      std::fill_n(options.literal.begin() + static_cast<ptrdiff_t>(at), tag.size(), false);
  }
  return tokenizer.Encode(start, options);
}

// Whether `text`, which `request` renders to, would be the same without its tools.
bool IgnoresTools(const ChatTemplate& chat, Json request, const std::string& text) {
  request.erase("tools");
  const absl::StatusOr<std::string> without = chat.Render(request);
  return without.ok() && *without == text;
}

// How many of the prompt's tokens stay the same when its last `changed_bytes` change. Text may merge into
// other tokens with whatever follows it, but never across a control token, so one nearby is preferred.
int StableTokens(const std::vector<Token>& tokens, size_t changed_bytes, const Tokenizer& tokenizer) {
  constexpr int kNearby = 32;
  int count = static_cast<int>(tokens.size());
  for (size_t bytes = 0; bytes < changed_bytes && count > 0;)
    bytes += tokenizer.Bytes(tokens[--count]).size();
  for (int stable = count; stable > std::max(count - kNearby, 0); --stable) {
    if (tokenizer.IsControl(tokens[stable - 1])) return stable;
  }
  return std::max(count - 1, 0);
}

// The request's tools and then the unlisted ones, which join `schemas`.
absl::StatusOr<Json> CallableTools(const Json& request, const ReplyRules& rules, ToolSchemas& schemas) {
  Json tools = MemberOf(request, "tools");
  if (tools.empty() || rules.unlisted_tools.empty()) return tools;
  const Json more = Json::parse(rules.unlisted_tools, nullptr, /*allow_exceptions=*/false);
  ASSIGN_OR_RETURN(ToolSchemas more_schemas, ReadToolSchemas(more));
  schemas.merge(more_schemas);
  for (const Json& tool : more) tools.push_back(tool);
  return tools;
}

// Asks the template itself, by rendering the chats that may come next. One that drops earlier thinking
// changes the prompt as far back as the reply to the user's last message.
std::vector<int> SharedPrefixes(const ChatTemplate& chat, const Tokenizer& tokenizer, Json request,
                                const std::string& text, const std::vector<Token>& tokens) {
  std::set<int> lengths = {StableTokens(tokens, 0, tokenizer)};  // Where a tool's result goes on.
  Json& messages = request["messages"];
  const auto add_with_new_question = [&] {
    messages.push_back({{"role", "user"}, {"content", "?"}});
    const absl::StatusOr<std::string> next = chat.Render(request);
    if (!next.ok()) return;  // Then no such prompt will come.
    const auto changed = std::mismatch(text.begin(), text.end(), next->begin(), next->end()).first;
    lengths.insert(StableTokens(tokens, text.end() - changed, tokenizer));
  };
  messages.push_back({{"role", "assistant"}, {"content", "."}});
  add_with_new_question();
  const auto is_instruction = [](const Json& message) {
    return message["role"] == "system" || message["role"] == "developer";
  };
  messages.erase(std::find_if_not(messages.begin(), messages.end(), is_instruction), messages.end());
  add_with_new_question();
  lengths.erase(0);
  return {lengths.begin(), lengths.end()};
}

}  // namespace

absl::StatusOr<ChatPrompt> PrepareChat(const ChatTemplate& chat, const Tokenizer& tokenizer,
                                       const Json& request, const ReplyRules& rules) {
  RETURN_IF_ERROR(CheckRequestShape(request));
  ChatPrompt prompt;
  ReplyFormat& reply = prompt.reply;
  ASSIGN_OR_RETURN(reply.tools, ReadToolSchemas(MemberOf(request, "tools")));
  ASSIGN_OR_RETURN(ToolChoice choice, ReadToolChoice(MemberOf(request, "tool_choice"), reply.tools));

  Json shown = request;
  if (choice.none) {
    shown.erase("tools");
    reply.tools.clear();
  }
  ASSIGN_OR_RETURN(Json variables, TemplateVariables(shown));
  shown["messages"] = std::move(variables["messages"]);
  const std::string& source = reply.tools.empty() ? chat.source() : chat.tool_source();
  const ReplySyntax& syntax = ReplySyntaxOf(source, chat.model_width());
  reply.syntax = &syntax;
  for (const std::string_view name : syntax.reserved_names) {
    if (reply.tools.count(name) == 0) continue;
    return InvalidField("tools", absl::StrCat("have none named '", std::string(name),
                                              "', which means something else to this model; rename it"));
  }
  ASSIGN_OR_RETURN(const std::optional<std::string> begun, BegunReply(syntax, source, shown, choice.forced));
  if (begun) {
    shown["messages"].erase(shown["messages"].size() - 1);
    shown.erase("add_generation_prompt");
  }
  if (syntax.adapt != nullptr) syntax.adapt(source, shown, reply.tools);
  const std::string start = begun.value_or("");
  if (!start.empty()) {
    if (Json& options = shown["chat_template_kwargs"]; options.is_null() || options.is_object())
      options["enable_thinking"] = StartsWithThinking(syntax, start);
  }

  std::string text;
  ASSIGN_OR_RETURN(prompt.tokens, chat.Encode(shown, tokenizer, &text));
  if (!MemberOf(shown, "tools").empty() && IgnoresTools(chat, shown, text)) {
    // Clients of Ollama look for "does not support tools", and then ask again without them.
    return InvalidField("tools", absl::StrCat("be left out, since the model's chat template does not support "
                                              "tools; use a model that calls tools, ",
                                              OrOtherTemplate(chat)));
  }
  const bool declines_thinking =
      MemberOf(MemberOf(shown, "chat_template_kwargs"), "enable_thinking") == false;
  prompt.snapshot_at = SharedPrefixes(chat, tokenizer, std::move(shown), text, prompt.tokens);
  bool adds_start = !start.empty();
  std::string closed_thinking;
  if (start.empty()) {
    reply.drops_first_space = PutsSpaceBeforeText(tokenizer);
    reply.may_think = true;
    const bool is_open = EndsInTag(text, syntax.think);
    const bool closes = is_open && declines_thinking;
    reply.starts_thinking = is_open && !closes;
    // A template with this switch leaves it to the model to open its thinking, or else closes it for it.
    prompt.thinks = is_open ? !closes : HasThinkingSwitch(source) && !EndsInTag(text, syntax.think_end);
    if (syntax.has_headers()) {
      prompt.thinks = !declines_thinking;
      if (declines_thinking)
        closed_thinking = std::string(syntax.before_thinking).append(syntax.after_thinking);
    }
    adds_start = closes || !closed_thinking.empty();
  } else {
    reply.starts_thinking =
        StartsWithThinking(syntax, start) && start.find(syntax.think_end) == std::string::npos;
    prompt.thinks = reply.starts_thinking;
  }
  if (adds_start) {
    ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                     EncodeStart(syntax, start + closed_thinking, text, tokenizer));
    prompt.tokens.insert(prompt.tokens.end(), tokens.begin(), tokens.end());
  }

  reply.starts_answering = !start.empty() && !reply.starts_thinking;
  if (reply.starts_answering && !(rules.json_schema.empty() && rules.grammar.empty()))
    return InvalidField(rules.field,
                        "be left out while a reply is continued; end the chat with the user's message");
  choice.single = MemberOf(request, "parallel_tool_calls") == false;
  ASSIGN_OR_RETURN(const Json tools, choice.none ? Json() : CallableTools(request, rules, reply.tools));
  const auto layout = syntax.layout != nullptr ? std::optional(syntax.layout(source)) : std::nullopt;
  // A model may open its thinking by itself although its template has no switch for that.
  const bool may_think =
      prompt.thinks || (reply.may_think && !declines_thinking && !HasThinkingSwitch(source) &&
                        HasText(source, syntax.think) && !EndsInTag(text, syntax.think_end));
  ASSIGN_OR_RETURN(prompt.grammar, WriteReplyGrammar(rules, tools, choice, layout, may_think, reply));
  return prompt;
}

bool CanSkipThinking(const ChatTemplate& chat) {
  if (HasThinkingSwitch(chat.source()) || HasThinkingSwitch(chat.tool_source())) return true;
  const ReplySyntax& syntax = ReplySyntaxOf(chat.source(), chat.model_width());
  if (syntax.has_headers()) return true;
  Json request;
  request["messages"].push_back({{"role", "user"}, {"content", "?"}});
  const absl::StatusOr<std::string> text = chat.Render(request);
  return text.ok() && EndsInTag(*text, syntax.think);
}

bool IsReplyText(Token token, const Tokenizer& tokenizer) {
  const auto has = [&](std::string_view tag) { return tokenizer.FindSpecial(tag).has_value(); };
  return !tokenizer.IsControl(token) || IsReplyToken(tokenizer.Bytes(token), has);
}

}  // namespace tandem

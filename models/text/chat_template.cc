#include "models/text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_fitting.h"
#include "models/text/chat_quotes.h"
#include "models/text/chat_request.h"
#include "models/text/jinja/template.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

// A template's variable, and the key of the token that it spells.
constexpr std::pair<const char*, const char*> kTokenVariables[] = {
    {"bos_token", "tokenizer.ggml.bos_token_id"},
    {"eos_token", "tokenizer.ggml.eos_token_id"},
    {"unk_token", "tokenizer.ggml.unknown_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
};

Json TokenVariables(const Metadata& metadata) {
  Json variables = Json::object();
  const auto tokens = metadata.Strings("tokenizer.ggml.tokens");
  for (const auto& [variable, key] : kTokenVariables) {
    const auto id = static_cast<size_t>(metadata.Int(key).value_or(-1));
    if (tokens.ok() && id < (*tokens)->size()) variables[variable] = (**tokens)[id];
  }
  return variables;
}

std::string TemplateRemedy(const std::string& how_to_replace) {
  return "give a Jinja template" + how_to_replace;
}

absl::StatusOr<jinja::Template> ParseChatTemplate(std::string_view source, const char* title,
                                                  const std::string& how_to_replace) {
  absl::StatusOr<jinja::Template> program = jinja::Template::Parse(source);
  if (program.ok()) return program;
  return absl::InvalidArgumentError(absl::StrCat("cannot parse the ", title, ": ", program.status().message(),
                                                 "; correct it, or ", TemplateRemedy(how_to_replace)));
}

bool KnowsDeveloper(const std::string& source) {
  return absl::StrContains(source, "'developer'") || absl::StrContains(source, "\"developer\"");
}

}  // namespace

struct ChatTemplate::Parts {
  std::string source;
  jinja::Template program;
  Json token_variables;
  int64_t model_width;
  std::string how_to_replace;
  // The template named tool_use, if there is one. A fault in it does not keep other chats from working.
  std::string tool_source = {};
  absl::StatusOr<jinja::Template> tool_program = absl::NotFoundError("");

  absl::StatusOr<MarkedPrompt> Render(const Json& request, bool hides_quotes = true) const {
    ASSIGN_OR_RETURN(Json variables, TemplateVariables(request));
    for (const auto& [name, spelling] : token_variables.get_ref<const Json::object_t&>()) {
      if (!variables.contains(name)) variables[name] = spelling;
    }
    if (hides_quotes) HideQuotedTags(variables["messages"]);
    ASSIGN_OR_RETURN(MarkedPrompt prompt, Fit(std::move(variables), request["messages"]));
    if (hides_quotes && !ShowQuotedTags(prompt.text)) return Render(request, /*hides_quotes=*/false);
    return prompt;
  }

  absl::StatusOr<MarkedPrompt> Fit(Json variables, const Json& given) const {
    const std::string remedy = TemplateRemedy(how_to_replace);
    if (tool_source.empty())
      return FitChat(program, KnowsDeveloper(source), std::move(variables), given, remedy);
    if (variables["tools"].is_null()) {
      absl::StatusOr<MarkedPrompt> prompt =
          FitChat(program, KnowsDeveloper(source), variables, given, remedy);
      const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
      const Json& messages = variables["messages"];
      if (prompt.ok() || std::none_of(messages.begin(), messages.end(), has_calls)) return prompt;
      variables["tools"] = Json::array();  // Only the other template may be able to show earlier calls.
    }
    RETURN_IF_ERROR(tool_program.status());
    return FitChat(*tool_program, KnowsDeveloper(tool_source), std::move(variables), given, remedy);
  }
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<ChatTemplate> ChatTemplate::Create(const Metadata& metadata,
                                                  const std::string& how_to_replace) {
  ASSIGN_OR_RETURN(const std::string source, metadata.String("tokenizer.chat_template", ""));
  if (source.empty()) {
    return absl::NotFoundError(absl::StrCat("the model has no chat template, so it may be a base model; ",
                                            "continue plain text, or ", TemplateRemedy(how_to_replace)));
  }
  ASSIGN_OR_RETURN(const ChatTemplate plain, FromSource(source, metadata, how_to_replace));
  auto parts = std::make_shared<Parts>(*plain.parts_);
  ASSIGN_OR_RETURN(parts->tool_source, metadata.String("tokenizer.chat_template.tool_use", ""));
  parts->tool_program = ParseChatTemplate(parts->tool_source, "chat template named tool_use", how_to_replace);
  return ChatTemplate(std::move(parts));
}

absl::StatusOr<ChatTemplate> ChatTemplate::FromSource(std::string_view source, const Metadata& metadata,
                                                      const std::string& how_to_replace) {
  ASSIGN_OR_RETURN(jinja::Template program, ParseChatTemplate(source, "chat template", how_to_replace));
  const std::string width_key = metadata.String("general.architecture").value_or("") + ".embedding_length";
  return ChatTemplate(
      std::make_shared<Parts>(Parts{std::string(source), std::move(program), TokenVariables(metadata),
                                    metadata.Int(width_key).value_or(0), how_to_replace}));
}

absl::StatusOr<std::string> ChatTemplate::Render(const Json& request) const {
  ASSIGN_OR_RETURN(MarkedPrompt prompt, parts_->Render(request));
  return std::move(prompt.text);
}

absl::StatusOr<std::vector<Token>> ChatTemplate::Encode(const Json& request, const Tokenizer& tokenizer,
                                                        std::string* text) const {
  ASSIGN_OR_RETURN(MarkedPrompt prompt, parts_->Render(request));
  ASSIGN_OR_RETURN(std::vector<Token> tokens, tokenizer.Encode(prompt.text, prompt.options));
  if (tokens.size() > 1 && tokens[0] == tokenizer.bos() && tokens[1] == tokens[0])
    tokens.erase(tokens.begin());
  if (text != nullptr) *text = std::move(prompt.text);
  return tokens;
}

const std::string& ChatTemplate::source() const { return parts_->source; }

int64_t ChatTemplate::model_width() const { return parts_->model_width; }

const std::string& ChatTemplate::how_to_replace() const { return parts_->how_to_replace; }

const std::string& ChatTemplate::tool_source() const {
  return parts_->tool_source.empty() ? parts_->source : parts_->tool_source;
}

}  // namespace tandem

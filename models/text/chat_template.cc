#include "models/text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_request.h"
#include "models/text/jinja/template.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kRemedy = "give a Jinja template with --chat-template FILE";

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

// Assistant messages count too: a model may well have repeated what a user or a tool wrote.
bool IsUsersText(std::string_view variable, std::string_view field) {
  return variable == "tools" || variable == "documents" || (variable == "messages" && field != "role");
}

bool IsSystem(const Json& message) { return message["role"] == "system"; }

// For templates that take a system message in first place only: those at the start become one, and later ones
// become the user's, so that the prompt before them stays the same.
Json WithOneSystemMessage(Json messages) {
  Json result = Json::array();
  for (Json& message : messages) {
    if (!result.empty() && IsSystem(message)) {
      if (IsSystem(result.back())) {
        result.back()["content"].get_ref<std::string&>() += "\n\n" + message["content"].get<std::string>();
        continue;
      }
      message["role"] = "user";
    }
    result.push_back(std::move(message));
  }
  return result;
}

}  // namespace

struct ChatTemplate::Parts {
  std::string source;
  jinja::Template program;
  Json token_variables;

  absl::StatusOr<jinja::Rendering> Run(Json variables) const {
    for (const auto& [name, spelling] : token_variables.get_ref<const Json::object_t&>()) {
      if (!variables.contains(name)) variables[name] = spelling;
    }
    return program.Render(variables, IsUsersText);
  }

  // Whether a trial chat with these roles renders, with the text of the message at `index` in it.
  bool Shows(const std::vector<const char*>& roles, size_t index) const {
    constexpr const char* kSought = "The text that is sought.";
    Json messages = Json::array();
    for (const char* role : roles) messages.push_back({{"role", role}, {"content", "Hello."}});
    messages[index]["content"] = kSought;
    absl::StatusOr<Json> variables = TemplateVariables({{"messages", std::move(messages)}});
    if (!variables.ok()) return false;
    const absl::StatusOr<jinja::Rendering> trial = Run(*std::move(variables));
    return trial.ok() && trial->text.find(kSought) != std::string::npos;
  }

  // Templates refuse roles that they do not expect or, worse, leave them out without a word.
  void AdaptRoles(Json& messages) const {
    if (source.find("'developer'") == std::string::npos &&
        source.find("\"developer\"") == std::string::npos) {
      for (Json& message : messages) {
        if (message["role"] == "developer") message["role"] = "system";
      }
    }
    if (std::any_of(messages.begin() + 1, messages.end(), IsSystem) &&
        !Shows({"user", "assistant", "system", "user"}, 2)) {
      messages = WithOneSystemMessage(std::move(messages));
    }
  }

  absl::StatusOr<jinja::Rendering> Render(const Json& request) const {
    ASSIGN_OR_RETURN(Json variables, TemplateVariables(request));
    AdaptRoles(variables["messages"]);
    absl::StatusOr<jinja::Rendering> prompt = Run(std::move(variables));
    if (prompt.ok()) return prompt;
    const absl::Status& failure = prompt.status();
    return absl::InvalidArgumentError(
        absl::IsFailedPrecondition(failure)
            ? absl::StrCat("the chat template refuses this chat: ", failure.message())
            : absl::StrCat("the chat template fails on this chat: ", failure.message(),
                           "; change the chat, or ", kRemedy));
  }
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<ChatTemplate> ChatTemplate::Create(const Metadata& metadata) {
  ASSIGN_OR_RETURN(const std::string source, metadata.String("tokenizer.chat_template", ""));
  if (source.empty()) {
    return absl::NotFoundError(absl::StrCat("the model has no chat template, so it may be a base model; ",
                                            "continue plain text with --raw, or ", kRemedy));
  }
  return FromSource(source, metadata);
}

absl::StatusOr<ChatTemplate> ChatTemplate::FromSource(std::string_view source, const Metadata& metadata) {
  absl::StatusOr<jinja::Template> program = jinja::Template::Parse(source);
  if (!program.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot parse the chat template: ", program.status().message(), "; correct it, or ", kRemedy));
  }
  return ChatTemplate(
      std::make_shared<Parts>(Parts{std::string(source), *std::move(program), TokenVariables(metadata)}));
}

absl::StatusOr<std::string> ChatTemplate::Render(const Json& request) const {
  ASSIGN_OR_RETURN(jinja::Rendering prompt, parts_->Render(request));
  return std::move(prompt.text);
}

absl::StatusOr<std::vector<Token>> ChatTemplate::Encode(const Json& request, const Tokenizer& tokenizer,
                                                        std::string* text) const {
  ASSIGN_OR_RETURN(jinja::Rendering prompt, parts_->Render(request));
  EncodeOptions options;
  options.literal = std::move(prompt.marked);
  ASSIGN_OR_RETURN(std::vector<Token> tokens, tokenizer.Encode(prompt.text, options));
  if (tokens.size() > 1 && tokens[0] == tokenizer.bos() && tokens[1] == tokens[0])
    tokens.erase(tokens.begin());
  if (text != nullptr) *text = std::move(prompt.text);
  return tokens;
}

const std::string& ChatTemplate::source() const { return parts_->source; }

}  // namespace tandem

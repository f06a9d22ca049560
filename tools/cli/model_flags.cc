#include "tools/cli/model_flags.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/text_file.h"
#include "runtime/plan/cluster.h"
#include "runtime/startup/startup.h"
#include "tools/cli/console.h"
#include "tools/cli/ranks.h"

namespace tandem {

void ModelFlags::Declare(Flags& flags) {
  flags.Argument("MODEL", kModelHelp, &model);
  flags.Group("Engine");
  for (const EngineOption& option : EngineOptions()) {
    flags.Custom("--" + std::string(option.name), "VALUE", std::string(option.help),
                 [this, option](std::string_view value) { return SetOption(config, option.name, value); });
  }
  DeclareChatTemplate(flags, &chat_template);
}

absl::StatusOr<Checkpoint> ModelFlags::Open() const {
  const absl::Status status = JoinedRanks() != nullptr ? ValidateRank(config) : Validate(config);
  if (!status.ok()) return UsageError(std::string{status.message()});
  return OpenCheckpoint(model, ConsoleProgress());
}

absl::StatusOr<std::unique_ptr<Engine>> ModelFlags::Load(const Checkpoint& checkpoint) const {
  Hooks hooks;
  hooks.world = JoinedRanks();
  return StartEngine(checkpoint, config, ConsoleProgress(), hooks);
}

void DeclareChatTemplate(Flags& flags, std::string* file) {
  flags.Path("--chat-template", "A Jinja file to use in place of the model's chat template", file);
}

absl::StatusOr<std::string> ReadPrompt(const std::string& file, bool raw) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(file));
  while (!raw && absl::EndsWith(text, "\n")) text.pop_back();
  return text;
}

absl::StatusOr<ChatTemplate> LoadChatTemplate(const std::string& file, const Metadata& metadata) {
  const std::string with_flag = " with --chat-template FILE";
  if (file.empty()) {
    absl::StatusOr<ChatTemplate> own = ChatTemplate::Create(metadata, with_flag);
    if (!absl::IsNotFound(own.status())) return own;
    return absl::NotFoundError(
        "the model has no chat template, so it may be a base model; continue plain text with --raw, or give "
        "a Jinja template" +
        with_flag);
  }
  ASSIGN_OR_RETURN(const std::string source, ReadTextFile(file));
  if (source.empty()) return absl::InvalidArgumentError(file + " is empty; give a Jinja template");
  absl::StatusOr<ChatTemplate> parsed = ChatTemplate::FromSource(source, metadata, with_flag);
  if (parsed.ok()) return parsed;
  return absl::Status(parsed.status().code(), absl::StrCat(file, ": ", parsed.status().message()));
}

}  // namespace tandem

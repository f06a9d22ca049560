// What every command that runs a model takes: MODEL and the engine flags.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"
#include "models/text/chat_template.h"
#include "runtime/engine.h"
#include "tools/cli/command.h"

namespace tandem {

struct ModelFlags {
  // Call it last: it starts a group of its own in the help.
  void Declare(Flags& flags);

  // Refuses engine flags that cannot go together, as wrong usage, before anything is downloaded.
  absl::StatusOr<Checkpoint> Open() const;

  absl::StatusOr<std::unique_ptr<Engine>> Load(const Checkpoint& checkpoint) const;

  std::string model;
  std::string chat_template;  // A file, or empty.
  RunConfig config;
};

void DeclareChatTemplate(Flags& flags, std::string* file);

// As a chat message, and so unless `raw`, it goes without the line ends that an editor leaves at its end.
absl::StatusOr<std::string> ReadPrompt(const std::string& file, bool raw);

// The template in `file`, or the model's own if that is empty.
absl::StatusOr<ChatTemplate> LoadChatTemplate(const std::string& file, const Metadata& metadata);

}  // namespace tandem

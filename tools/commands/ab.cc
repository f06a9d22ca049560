#include "tools/commands/command.h"

namespace tandem {

std::unique_ptr<Command> MakeAbCommand() { return nullptr; }

}  // namespace tandem

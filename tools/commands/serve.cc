#include "tools/commands/command.h"

namespace tandem {

std::unique_ptr<Command> MakeServeCommand() { return nullptr; }

}  // namespace tandem

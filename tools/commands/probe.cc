#include "tools/commands/command.h"

namespace tandem {

std::unique_ptr<Command> MakeProbeCommand() { return nullptr; }

}  // namespace tandem

#include "tools/commands/command.h"

namespace tandem {

std::unique_ptr<Command> MakeReportCommand() { return nullptr; }

}  // namespace tandem

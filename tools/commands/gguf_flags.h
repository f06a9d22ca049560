#pragma once

#include <string>

#include "kernels/base/dtype.h"
#include "tools/commands/command.h"

namespace tandem {

// What the commands that write a GGUF file have in common.
struct GgufFlags {
  std::string path;
  DType type = DType::kQ3_K;
  int threads = 1;

  // Without `type_required`, the default is the value of `type`.
  void Declare(Flags& flags, bool type_required);
};

}  // namespace tandem

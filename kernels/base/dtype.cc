#include "kernels/base/dtype.h"

#include <strings.h>

namespace tandem {

std::optional<DType> DTypeFromId(uint32_t gguf_id) {
  for (const DTypeInfo& info : kDTypes) {
    if (static_cast<uint32_t>(info.type) == gguf_id) return info.type;
  }
  return std::nullopt;
}

std::optional<DType> DTypeFromName(std::string_view name) {
  for (const DTypeInfo& info : kDTypes) {
    if (name.size() == info.name.size() && strncasecmp(name.data(), info.name.data(), name.size()) == 0) {
      return info.type;
    }
  }
  return std::nullopt;
}

}  // namespace tandem

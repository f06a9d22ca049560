// Parses JSON that a client wrote, within limits that are checked before any of it is built.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// Copying JSON recurses, and so does building an object that keeps its order.
inline constexpr int kMaxJsonDepth = 128;

// An error names the place at fault below `field`, which is empty for a request's body. Texts of one request
// may share a count of `values`, so that the limit on those holds for them together.
absl::StatusOr<nlohmann::ordered_json> ParseJsonObject(std::string_view text, const std::string& field = "",
                                                       size_t* values = nullptr);

}  // namespace tandem

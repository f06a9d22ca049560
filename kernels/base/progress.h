#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace tandem {

// Told how many of a long job's bytes are done. Calls never overlap, but may come from any thread.
// May be empty.
using Progress = std::function<void(std::string_view label, uint64_t done_bytes, uint64_t total_bytes)>;

}  // namespace tandem

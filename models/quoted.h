#pragma once

#include <string>
#include <string_view>

namespace tandem {

// Text from a file or a server, for a message: in quotes, shortened, and with control characters and bytes
// that are not UTF-8 escaped.
std::string Quoted(std::string_view text);

}  // namespace tandem

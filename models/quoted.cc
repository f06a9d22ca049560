#include "models/quoted.h"

#include "absl/strings/escaping.h"
#include "models/text/utf8.h"

namespace tandem {

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 200;
  constexpr char32_t kFirstAfterControls = 0xA0;
  std::string quoted = "'";
  while (!text.empty() && quoted.size() <= kLongest) {
    const Utf8Character character = FirstCharacter(text);
    const std::string bytes(text.substr(0, character.bytes));
    const bool plain = character.form == Utf8Character::kValid && character.code >= kFirstAfterControls;
    quoted += plain ? bytes : absl::CHexEscape(bytes);
    text.remove_prefix(bytes.size());
  }
  return quoted + (text.empty() ? "'" : "...'");
}

}  // namespace tandem

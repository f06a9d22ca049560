#include "models/text/chat_quotes.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "models/text/code_fences.h"
#include "models/text/reply_tags.h"

namespace tandem {
namespace {

constexpr char kHiddenBracket = '\xFF';  // Not UTF-8. The interpreter passes such a byte on as it is.
constexpr std::string_view kEscapedBracket = "\\udcff";

// What templates look for in a reply. Without a closer, it is never markup there.
struct SoughtTags {
  std::string_view opener;
  std::string_view closer;
};
constexpr SoughtTags kSoughtTags[] = {
    {kThinkTag, kThinkEndTag}, {"<|channel>", "<channel|>"}, {"<|channel|>", ""}};

// How much of the start of `text` is thinking that a client has left there. It lacks its opener if the prompt
// had that.
size_t ThinkingBytes(std::string_view text, const SoughtTags& tags) {
  if (tags.closer.empty()) return 0;
  const size_t first = text.find(tags.closer);
  const size_t start = std::min(text.find_first_not_of(" \r\n"), text.size());
  if (text.substr(start, tags.opener.size()) == tags.opener)
    return first == std::string_view::npos ? text.size() : first + tags.closer.size();
  if (first == std::string_view::npos || text.find(tags.opener) < first) return 0;
  CodeFences fences;
  fences.Add(text.substr(0, first));
  const size_t end = first + tags.closer.size();
  return fences.AtFreeLine() && (end == text.size() || text[end] == '\n' || text[end] == '\r') ? end : 0;
}

void SetBrackets(std::string& text, size_t from, const SoughtTags& tags, char before, char after) {
  for (const std::string_view tag : {tags.opener, tags.closer}) {
    if (tag.empty()) continue;
    const std::string spelling = before + std::string(tag.substr(1));
    for (size_t at = text.find(spelling, from); at != std::string::npos; at = text.find(spelling, at + 1))
      text[at] = after;
  }
}

}  // namespace

void HideQuotedTags(nlohmann::ordered_json& messages) {
  for (nlohmann::ordered_json& message : messages) {
    if (message["role"] != "assistant") continue;
    for (const char* name : {"content", "thinking"}) {
      if (!message.contains(name)) continue;
      auto& text = message[name].get_ref<std::string&>();
      for (const SoughtTags& tags : kSoughtTags)
        SetBrackets(text, ThinkingBytes(text, tags), tags, '<', kHiddenBracket);
    }
  }
}

bool ShowQuotedTags(std::string& prompt) {
  for (const SoughtTags& tags : kSoughtTags) {
    for (const std::string_view tag : {tags.opener, tags.closer}) {
      if (!tag.empty() &&
          prompt.find(std::string(kEscapedBracket).append(tag.substr(1))) != std::string::npos)
        return false;
    }
    SetBrackets(prompt, 0, tags, kHiddenBracket, '<');
  }
  return true;
}

}  // namespace tandem

// Hides from a template the tags that an earlier reply only quotes. Templates cut a reply's text at such a
// tag, or refuse it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tandem {

// Changes the first byte of each to one that no text has. `messages` are as TemplateVariables gives them.
void HideQuotedTags(nlohmann::ordered_json& messages);

// Changes them back, in the prompt. False if the template has escaped one, as by printing a whole message.
bool ShowQuotedTags(std::string& prompt);

}  // namespace tandem

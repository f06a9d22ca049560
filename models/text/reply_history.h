// Rewrites the tools and calls of a request, for a template that cannot take them as they are.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tandem {

// JSON on one line, with the spaces that Python puts in, which is how models have seen it. Tags in its
// strings are escaped, since in the text of the system or the assistant they would be markup.
std::string SpacedJson(const nlohmann::ordered_json& value);

// Moves the request's tools, if any, to the end of its system message, as a list between `before` and
// `after`.
void MoveToolsIntoSystemMessage(std::string_view before, std::string_view after,
                                nlohmann::ordered_json& request);

// Moves each message's calls to the end of its content. `write` gets a list of {name, arguments}.
void MoveCallsIntoContent(std::string (*write)(const nlohmann::ordered_json& calls),
                          nlohmann::ordered_json& request);

// For a template that takes one call in a message. Each then comes before its result.
nlohmann::ordered_json WithOneCallPerMessage(nlohmann::ordered_json messages);

// Gives each result the name of its call. Templates find that by the id, and take two calls that have none
// for the same. With `as_list`, the results become `tool_responses` in the message of their calls.
nlohmann::ordered_json WithNamedResults(nlohmann::ordered_json messages, bool as_list);

// Puts calls that stand beside text into a message of their own. That of the text gets `end_turn` false.
nlohmann::ordered_json WithTextBeforeCalls(nlohmann::ordered_json messages);

// Joins the text beside a turn's calls to its next message without calls or, if there is none, makes it a
// message of its own before the first of those calls.
nlohmann::ordered_json WithOneTextPerTurn(nlohmann::ordered_json messages);

// Moves the text that stands beside a message's calls to the end of its reasoning.
void MoveTextIntoReasoning(nlohmann::ordered_json& message);

}  // namespace tandem

#include "models/text/chat_request.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/quoted.h"
#include "models/text/request_json.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

bool NestsWithin(const Json& json, int levels) {
  return !json.is_structured() ||
         (levels > 0 && std::all_of(json.begin(), json.end(),
                                    [&](const Json& inner) { return NestsWithin(inner, levels - 1); }));
}

absl::StatusOr<std::string> ContentText(const Json& content, const std::string& path) {
  if (content.is_null()) return "";
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) return InvalidField(path, "be a string or a list of text parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    const Json& part = MemberOf(content[i], "text");
    if (MemberOf(content[i], "type") != "text" || !part.is_string()) {
      return InvalidField(absl::StrCat(path, "[", i, "]"),
                          R"(be {"type": "text", "text": "..."}; tandem takes no images, audio or files)");
    }
    text += part.get_ref<const std::string&>();
  }
  return text;
}

// Clients send the arguments as JSON inside a string, but templates walk them as a dictionary.
absl::Status ParseFunction(Json& function, const std::string& path, size_t& values) {
  if (!MemberOf(function, "name").is_string()) return InvalidField(path + ".name", "be a string");
  Json& arguments = function["arguments"];
  if (arguments.is_null() || arguments == "") arguments = Json::object();
  if (arguments.is_object()) return absl::OkStatus();
  const std::string field = path + ".arguments";
  if (!arguments.is_string()) return InvalidField(field, "be a JSON object, or a string that holds one");
  ASSIGN_OR_RETURN(arguments, ParseJsonObject(arguments.get_ref<const std::string&>(), field, &values));
  return absl::OkStatus();
}

// Templates build control tokens out of the role, as in '<|' + role + '|>', so it has to be a plain word.
bool IsRole(const Json& role) {
  if (!role.is_string()) return false;
  const auto& name = role.get_ref<const std::string&>();
  return !name.empty() && std::all_of(name.begin(), name.end(),
                                      [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; });
}

// Each spelling, in lower case, and the role that it means.
constexpr std::pair<const char*, const char*> kRoleSpellings[] = {
    {"system", "system"},       {"developer", "developer"}, {"user", "user"},     {"human", "user"},
    {"assistant", "assistant"}, {"ai", "assistant"},        {"bot", "assistant"}, {"model", "assistant"},
    {"tool", "tool"},           {"function", "tool"}};

std::string PlainRole(const std::string& given) {
  for (const auto& [spelling, role] : kRoleSpellings) {
    if (absl::EqualsIgnoreCase(given, spelling)) return role;
  }
  return given;
}

// Clients have other names than templates for the parts of a reply.
absl::Status AddTemplatesNames(Json& reply, const std::string& path, size_t& values) {
  constexpr std::pair<const char*, const char*> kSynonyms[] = {{"reasoning_content", "reasoning_content"},
                                                               {"reasoning", "reasoning_content"},
                                                               {"thinking", "reasoning_content"},
                                                               {"refusal", "content"}};
  for (const auto& [given, name] : kSynonyms) {
    if (!reply.contains(given)) continue;
    Json text = reply[given];
    if (!text.is_string()) return InvalidField(absl::StrCat(path, ".", given), "be a string");
    if (reply.value(name, "").empty()) reply[name] = std::move(text);
  }
  // Beside `tool_calls`, it only repeats the first of them.
  if (!reply.contains("function_call") || reply.contains("tool_calls")) return absl::OkStatus();
  Json call = {{"type", "function"}, {"function", std::move(reply["function_call"])}};
  reply.erase("function_call");
  RETURN_IF_ERROR(ParseFunction(call["function"], path + ".function_call", values));
  reply["tool_calls"].push_back(std::move(call));
  return absl::OkStatus();
}

template <size_t kSize>
bool IsOneOfNames(const std::string& name, const char* const (&names)[kSize]) {
  return std::any_of(names, names + kSize,
                     [&](const char* one) { return absl::EqualsIgnoreCase(name, one); });
}

bool IsOtherNameOfContent(const std::string& name) {
  constexpr const char* kTexts[] = {"content", "contents", "parts", "text", "message"};
  return name != "content" && IsOneOfNames(name, kTexts);
}

// In a message whose `content` is absent or empty, the member that evidently has its text; empty if there is
// none.
std::string MisplacedText(const Json& message) {
  constexpr const char* kSubstitutes[] = {"tool_calls",        "function_call", "reasoning_content",
                                          "reasoning_details", "reasoning",     "thinking",
                                          "refusal",           "tools"};
  constexpr const char* kLabels[] = {"role", "name", "tool_name", "tool_call_id",
                                     "id",   "type", "status",    "cache_control"};
  std::string unknown;
  bool has_substitute = message.contains("content");
  for (const auto& [name, value] : message.get_ref<const Json::object_t&>()) {
    if (value.is_string() ? value == "" : !value.is_structured() || value.empty()) continue;
    if (IsOtherNameOfContent(name)) return name;
    has_substitute |= IsOneOfNames(name, kSubstitutes);
    if (unknown.empty() && !IsOneOfNames(name, kLabels)) unknown = name;
  }
  return has_substitute ? "" : unknown;
}

absl::StatusOr<Json> PlainMessage(const Json& given, const std::string& path, size_t& values) {
  if (!given.is_object()) return InvalidField(path, "be an object with a role and content");
  if (!IsRole(MemberOf(given, "role")))
    return InvalidField(path + ".role", "be a word such as system, user, assistant or tool");
  ASSIGN_OR_RETURN(std::string text, ContentText(MemberOf(given, "content"), path + ".content"));
  if (const std::string other = text.empty() ? MisplacedText(given) : ""; !other.empty())
    return InvalidField(path + ".content",
                        "hold the message's text, which is not read from " + Quoted(other));
  Json message = Json::object();
  for (const auto& [name, value] : given.get_ref<const Json::object_t&>()) {
    if (IsOtherNameOfContent(name)) continue;  // It only repeats the content, which a family may move.
    // Templates ask `'tool_calls' in message`.
    if (!value.is_null() && !(name == "tool_calls" && value == Json::array())) message[name] = value;
  }
  message["content"] = std::move(text);
  if (const auto calls = message.find("tool_calls"); calls != message.end()) {
    if (!calls->is_array()) return InvalidField(path + ".tool_calls", "be a list");
    for (size_t i = 0; i < calls->size(); ++i) {
      Json& call = (*calls)[i];
      const std::string function = absl::StrCat(path, ".tool_calls[", i, "].function");
      if (!call.is_object()) return InvalidField(function + ".name", "be a string");
      RETURN_IF_ERROR(ParseFunction(call["function"], function, values));
    }
  }
  message["role"] = PlainRole(message["role"].get<std::string>());
  if (message["role"] == "assistant") RETURN_IF_ERROR(AddTemplatesNames(message, path, values));
  return message;
}

// Puts the results in [first, last) in the order of `calls`. A result names one by its id or, as Ollama's
// clients do, by its function. Of equal calls, the first gets the first result. Results that name none fill
// the places that are left.
void OrderResults(const Json& calls, const Json::iterator& first, const Json::iterator& last) {
  if (last - first < 2) return;
  std::map<size_t, Json> placed;  // What has moved here leaves a null.
  for (const bool by_id : {true, false}) {
    std::multimap<Json, size_t> unanswered;
    for (size_t i = 0; i < calls.size(); ++i) {
      const Json& label = by_id ? MemberOf(calls[i], "id") : calls[i]["function"]["name"];
      if (!label.is_null() && placed.count(i) == 0) unanswered.emplace(label, i);
    }
    for (auto result = first; result != last; ++result) {
      const auto [call, end] = unanswered.equal_range(MemberOf(*result, by_id ? "tool_call_id" : "name"));
      if (call == end) continue;
      placed[call->second].swap(*result);
      unanswered.erase(call);
    }
  }
  size_t place = 0;
  for (auto result = first; result != last; ++result) {
    if (result->is_null()) continue;
    while (placed.count(place) != 0) ++place;
    placed[place].swap(*result);
  }
  std::transform(placed.begin(), placed.end(), first, [](auto& entry) { return std::move(entry.second); });
}

// Most templates show no ids, so only its place tells the model which call a result answers.
void OrderResults(Json& messages) {
  for (auto next = messages.begin(); next != messages.end();) {
    const Json& calls = MemberOf(*next, "tool_calls");
    const auto first = ++next;
    next = std::find_if(first, messages.end(), [](const Json& message) { return message["role"] != "tool"; });
    OrderResults(calls, first, next);
  }
}

}  // namespace

void AppendParagraph(std::string& text, std::string_view more) {
  if (!text.empty() && !more.empty()) text += "\n\n";
  text += more;
}

absl::Status CheckRequestShape(const Json& request) {
  if (request.is_object() && NestsWithin(request, kMaxJsonDepth)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the request must be a JSON object, at most ", kMaxJsonDepth, " levels deep"));
}

absl::Status InvalidField(const std::string& path, const std::string& rule) {
  return absl::InvalidArgumentError(absl::StrCat("'", path, "' must ", rule));
}

const Json& MemberOf(const Json& object, const char* name) {
  static const Json* const kAbsent = new Json();
  const auto field = object.find(name);
  return field == object.end() ? *kAbsent : *field;
}

absl::StatusOr<Json> TemplateVariables(const Json& request) {
  RETURN_IF_ERROR(CheckRequestShape(request));
  const Json& kwargs = MemberOf(request, "chat_template_kwargs");
  if (!kwargs.is_null() && !kwargs.is_object()) return InvalidField("chat_template_kwargs", "be an object");
  if (kwargs.contains("messages")) return InvalidField("chat_template_kwargs", "not hold 'messages'");
  Json variables = {{"messages", Json::array()},
                    {"tools", nullptr},
                    {"documents", nullptr},
                    {"add_generation_prompt", true}};
  if (kwargs.is_object()) variables.update(kwargs);

  const Json& messages = MemberOf(request, "messages");
  if (!messages.is_array() || messages.empty())
    return InvalidField("messages", "be a list of at least one message");
  size_t values = 0;  // In the arguments of all tool calls.
  for (size_t i = 0; i < messages.size(); ++i) {
    ASSIGN_OR_RETURN(Json message, PlainMessage(messages[i], absl::StrCat("messages[", i, "]"), values));
    variables["messages"].push_back(std::move(message));
  }
  OrderResults(variables["messages"]);

  if (const Json& tools = MemberOf(request, "tools"); !tools.is_null()) {
    if (!tools.is_array() ||
        !std::all_of(tools.begin(), tools.end(), [](const Json& t) { return t.is_object(); })) {
      return InvalidField("tools", "be a list of objects");
    }
    if (!tools.empty()) variables["tools"] = tools;
  }
  if (const Json& add = MemberOf(request, "add_generation_prompt"); !add.is_null()) {
    if (!add.is_boolean()) return InvalidField("add_generation_prompt", "be true or false");
    variables["add_generation_prompt"] = add;
  }
  return variables;
}

}  // namespace tandem

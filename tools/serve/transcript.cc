#include "tools/serve/transcript.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_request.h"
#include "models/text/utf8.h"
#include "tools/serve/chat_fields.h"
#include "tools/serve/dialect.h"

namespace tandem {
namespace {

constexpr char kPackedMark[] = "tandem:";

bool UnpackThinking(const std::string& packed, std::string& text) {
  return absl::StartsWith(packed, kPackedMark) &&
         absl::Base64Unescape(packed.substr(sizeof(kPackedMark) - 1), &text) &&
         ValidUtf8Bytes(text) == text.size();
}

}  // namespace

Transcript::Message& Transcript::Continue(const Fields& from, const std::string& role) {
  if (messages_.empty() || messages_.back().role != role) messages_.push_back({role, from.path()});
  return messages_.back();
}

void Transcript::AddText(const Fields& from, const std::string& role, const std::string& text) {
  std::string& content = Continue(from, role).content;
  if (role == "assistant") {
    content += text;  // As the model wrote it.
  } else {
    AppendParagraph(content, text);
  }
}

void Transcript::AddThinking(const Fields& from, std::string text, const char* packed) {
  const std::string given = from.Text(packed).value_or("");
  if (text.empty() && !given.empty() && !UnpackThinking(given, text))
    from.Reject(packed, "come from tandem; leave out thinking that another server has encrypted");
  Continue(from, "assistant").reasoning += text;
}

void Transcript::AddCall(const Fields& from, const char* id, const std::string& name, const Json& arguments) {
  const std::string call_id = RequiredText(from, id);
  functions_[call_id] = name;
  Message& reply = Continue(from, "assistant");
  Json& call = reply.calls.emplace_back();
  call["id"] = call_id;
  call["type"] = "function";
  call["function"]["name"] = name;
  call["function"]["arguments"] = arguments;
  reply.call_origins.push_back(from.path());
}

void Transcript::AddResult(const Fields& from, const char* id, const std::string& text) {
  const auto call = functions_.find(RequiredText(from, id));
  if (call == functions_.end())
    return from.Reject(id, "be the id of an earlier call; send the whole history");
  Message& result = messages_.emplace_back(Message{"tool", from.path(), text});
  result.call_id = call->first;
  result.function = call->second;
}

void Transcript::AddTool(const Fields& from, Json tool) {
  const std::string path = absl::StrCat("tools[", tools_.size(), "].function");
  origins_[path] = from.path();
  if (!from["input_schema"].is_null()) origins_[path + ".parameters"] = from.At("input_schema").path();
  tools_.push_back(std::move(tool));
}

Json Transcript::TakeMessages() {
  Json messages = Json::array();
  for (Message& given : messages_) {
    const std::string path = absl::StrCat("messages[", messages.size(), "]");
    origins_[path] = given.origin;
    for (size_t i = 0; i < given.call_origins.size(); ++i)
      origins_[absl::StrCat(path, ".tool_calls[", i, "].function")] = given.call_origins[i];
    Json& message = messages.emplace_back();
    message["role"] = given.role;
    message["content"] = std::move(given.content);
    if (!given.reasoning.empty()) message["reasoning_content"] = std::move(given.reasoning);
    if (!given.calls.empty()) message["tool_calls"] = std::move(given.calls);
    if (given.role != "tool") continue;
    message["tool_call_id"] = given.call_id;
    message["name"] = given.function;
  }
  return messages;
}

absl::Status Transcript::NameOrigin(const absl::Status& error) const {
  const std::string text(error.message());
  if (!absl::StartsWith(text, "'")) return error;
  for (size_t end = text.find('\'', 1); end != std::string::npos; end = text.rfind('.', end - 1)) {
    const auto origin = origins_.find(text.substr(1, end - 1));
    if (origin != origins_.end()) return {error.code(), "'" + origin->second + text.substr(end)};
  }
  return error;
}

absl::Status Transcript::SetPrompt(Json& request, const ServedModel& model, Job& job) {
  request["messages"] = TakeMessages();
  request["tools"] = std::move(tools_);
  absl::Status status;
  ReadChatFields(request, model, status, job);
  RETURN_IF_ERROR(status);
  return NameOrigin(SetChatPrompt(request, model, job));
}

void ForEachPiece(const Fields& fields, const char* name, absl::FunctionRef<void(const Fields&)> read) {
  const Json& list = fields[name];
  if (!list.is_array() && !list.is_null()) return fields.Reject(name, "be a list of objects");
  for (size_t i = 0; i < list.size(); ++i) read(fields.Entry(name, i));
}

void ForEachPiece(const Fields& fields, const char* name, absl::FunctionRef<void(const std::string&)> text,
                  absl::FunctionRef<void(const Fields&)> read) {
  const Json& given = fields[name];
  if (given.is_string()) return text(given.get_ref<const std::string&>());
  if (!given.is_array()) return fields.Reject(name, "be a string or a list of objects");
  ForEachPiece(fields, name, read);
}

std::string RequiredText(const Fields& fields, const char* name) {
  if (fields[name].is_null()) fields.Reject(name, "be a string");
  return fields.Text(name).value_or("");
}

Json FunctionTool(const Fields& tool, const std::string& name, const char* schema) {
  if (IsBlank(tool["name"])) tool.Reject("name", "be a string that is not empty");
  tool.Object(schema);
  Json function;
  function["name"] = name;
  if (const auto description = tool.Text("description")) function["description"] = *description;
  if (!tool[schema].is_null()) function["parameters"] = tool[schema];
  if (tool.Bool("strict").value_or(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

std::string PackThinking(const std::string& text) { return kPackedMark + absl::Base64Escape(text); }

std::string NamedEvent(std::string_view name, std::string_view data) {
  std::string event = "event: ";
  event.append(name).append("\ndata: ").append(data).append("\n\n");
  return event;
}

}  // namespace tandem

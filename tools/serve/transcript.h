// Builds a chat's messages and tools from an API that sends them in pieces: Anthropic's blocks, or the items
// of OpenAI's Responses.
#pragma once

#include <cstddef>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tools/serve/job.h"

namespace tandem {

// Neighbouring pieces of one role join to one message. `from` is the piece in the client's request, which
// errors name.
class Transcript {
 public:
  void AddText(const Fields& from, const std::string& role, const std::string& text);

  // Without `text`, it is taken from the member `packed`, which PackThinking made.
  void AddThinking(const Fields& from, std::string text, const char* packed);

  // `id` names the member that links a result to its call.
  void AddCall(const Fields& from, const char* id, const std::string& name, const Json& arguments);
  void AddResult(const Fields& from, const char* id, const std::string& text);

  void AddTool(const Fields& from, Json tool);

  // Makes these the `messages` and `tools` of `request`, reads the rest as ReadChatFields does, and sets the
  // job's prompt. Call it once.
  absl::Status SetPrompt(Json& request, const ServedModel& model, Job& job);

 private:
  struct Message {
    std::string role;
    std::string origin;
    std::string content = {};
    std::string reasoning = {};
    Json calls = Json::array();
    std::vector<std::string> call_origins = {};
    std::string call_id = {};  // Of a result, as is `function`.
    std::string function = {};
  };

  Message& Continue(const Fields& from, const std::string& role);
  Json TakeMessages();
  absl::Status NameOrigin(const absl::Status& error) const;

  std::vector<Message> messages_;
  std::map<std::string, std::string> functions_;  // Of the calls, by id.
  Json tools_ = Json::array();
  std::map<std::string, std::string> origins_;  // From paths in the chat to the client's.
};

// Calls `read` for each object of the list `name`, which may be absent. With `text`, it must be a list or a
// string.
void ForEachPiece(const Fields& fields, const char* name, absl::FunctionRef<void(const Fields&)> read);
void ForEachPiece(const Fields& fields, const char* name, absl::FunctionRef<void(const std::string&)> text,
                  absl::FunctionRef<void(const Fields&)> read);

// Rejects the field unless it is a string.
std::string RequiredText(const Fields& fields, const char* name);

// The tool as chat completions have it. `schema` names the member that describes its arguments.
Json FunctionTool(const Fields& tool, const std::string& name, const char* schema);

// Thinking as an opaque value that a client sends back, so that the server need not keep it. It is encoded,
// not encrypted.
std::string PackThinking(const std::string& text);

// A server-sent event whose data is the JSON `data`.
std::string NamedEvent(std::string_view name, std::string_view data);

}  // namespace tandem

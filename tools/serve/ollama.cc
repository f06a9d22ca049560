#include "tools/serve/ollama.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "models/text/request_json.h"
#include "tools/serve/dialect.h"
#include "tools/serve/digest.h"

namespace tandem::ollama {
namespace {

// Clients turn features on by Ollama's version. This one has thinking, streamed tool calls and logprobs.
constexpr char kApiVersion[] = "0.12.11";
constexpr char kNoImages[] = "tandem takes text only";

std::string Timestamp(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

int64_t Nanoseconds(double ms) { return static_cast<int64_t>(ms * 1e6); }

class Response final : public Wording {
 public:
  // With a `context`, which is the prompt, the reply ends with that and its own tokens.
  Response(bool chat, std::string name, const ServedModel& model, std::vector<Token> context = {})
      : model_(model), chat_(chat), name_(std::move(name)), context_(std::move(context)) {}

  std::string_view stream_type() const override { return "application/x-ndjson"; }
  std::string filler() const override { return ""; }  // Clients parse every line, even an empty one.

  std::string Event(const Piece& piece) override {
    const Json line = Describe(piece);
    return piece.parts.empty() && !line.contains("logprobs") ? "" : JsonText(line) + "\n";
  }

  std::string End(const Outcome& outcome) override { return Whole({}, outcome) + "\n"; }
  std::string Failure(int, std::string_view message) const override { return Error(message) + "\n"; }

  std::string Whole(const Piece& reply, const Outcome& outcome) override {
    Json answer = Describe(reply);
    answer["done"] = true;
    answer["done_reason"] = HitLimit(outcome) ? "length" : "stop";
    if (!context_.empty()) answer["context"] = context_;
    answer["total_duration"] = Nanoseconds(outcome.queue_ms + outcome.prompt_ms + outcome.decode_ms);
    answer["load_duration"] = 0;
    answer["prompt_eval_count"] = outcome.prompt_tokens;
    answer["prompt_eval_duration"] = Nanoseconds(outcome.prompt_ms);
    answer["eval_count"] = outcome.generated_tokens;
    answer["eval_duration"] = Nanoseconds(outcome.decode_ms);
    answer["timings"] = DescribeTimings(outcome);
    return JsonText(answer);
  }

  // To a request without a prompt, which is how clients have Ollama load a model.
  Job Loaded() {
    Json answer = Describe({});
    answer["done"] = true;
    answer["done_reason"] = "load";
    Job job;
    job.answer = JsonText(answer) + "\n";
    return job;
  }

 private:
  Json Describe(const Piece& piece) {
    Json answer;
    answer["model"] = name_;
    answer["created_at"] = Timestamp(absl::Now());
    Json& message = chat_ ? answer["message"] : answer;
    if (chat_) message["role"] = "assistant";
    message[chat_ ? "content" : "response"] = piece.parts.content;
    if (!piece.parts.reasoning.empty()) message["thinking"] = piece.parts.reasoning;
    for (const ToolCall& call : piece.parts.tool_calls) {
      Json& entry = message["tool_calls"].emplace_back();
      entry["id"] = RandomId("call_");
      entry["function"]["index"] = calls_++;
      entry["function"]["name"] = call.name;
      entry["function"]["arguments"] = Json::parse(call.arguments, nullptr, /*allow_exceptions=*/false);
    }
    answer["done"] = false;
    if (Json logprobs = DescribeLogprobs(piece, model_.tokenizer); !logprobs.empty()) {
      answer["logprobs"] = std::move(logprobs);
    }
    if (!context_.empty()) {
      for (const TokenRecord& token : piece.tokens) context_.push_back(token.event.token);
    }
    return answer;
  }

  const ServedModel& model_;
  const bool chat_;
  const std::string name_;
  std::vector<Token> context_;
  int calls_ = 0;
};

// Returns the start of a chat-completions request.
Json ReadCommon(const Fields& fields, const ServedModel& model, Job& job) {
  job.stream = fields.Bool("stream").value_or(true);
  const Fields options = fields.Object("options");
  ReadTokenLimit(options, "num_predict", -2, job);
  ReadSampling(options, model, job);
  ReadLogprobs(fields, job);
  fields.Unsupported("format",
                     "tandem cannot hold a reply to a format, so ask for it in the prompt or offer a tool");

  Json chat = Json::object();
  const Json& think = fields["think"];
  if (!think.is_null() && !think.is_boolean() && !think.is_string()) {
    fields.Reject("think", R"(be true, false or a level such as "high")");
  }
  if (!think.is_null()) SuggestToTemplate(chat, "enable_thinking", think != false && think != "none");
  if (think.is_string()) SuggestToTemplate(chat, "reasoning_effort", think);
  return chat;
}

// Gives the members of each message their names in OpenAI's dialect. The template checks the rest.
Json ReadMessages(Json messages, absl::Status& status) {
  for (size_t i = 0; messages.is_array() && i < messages.size(); ++i) {
    Json& message = messages[i];
    if (!message.is_object()) continue;
    const Fields fields(message, status, absl::StrCat("messages[", i, "]."));
    fields.Unsupported("images", kNoImages);
    if (const auto role = fields.Text("role")) message["role"] = absl::AsciiStrToLower(*role);
    if (const auto thinking = fields.Text("thinking")) message["reasoning_content"] = *thinking;
    if (const auto name = fields.Text("tool_name")) message["name"] = *name;
  }
  return messages;
}

void AddMessage(Json& chat, const char* role, const std::string& content) {
  Json& message = chat["messages"].emplace_back();
  message["role"] = role;
  message["content"] = content;
}

void PutBefore(const std::vector<Token>& context, const Tokenizer& tokenizer, Request& request) {
  std::vector<Token>& prompt = request.prompt;
  const int bos = !prompt.empty() && prompt.front() == tokenizer.bos() ? 1 : 0;
  prompt.erase(prompt.begin(), prompt.begin() + bos);
  prompt.insert(prompt.begin(), context.begin(), context.end());
  request.snapshot_at.clear();
}

Json Details(const ServedModel& model) {
  const bool billions = model.parameters >= 1'000'000'000;
  const uint64_t tenths =
      (model.parameters + (billions ? 50'000'000 : 50'000)) / (billions ? 100'000'000 : 100'000);
  Json details;
  details["parent_model"] = "";
  details["format"] = "gguf";
  details["family"] = model.architecture;
  details["families"].push_back(model.architecture);
  details["parameter_size"] = absl::StrCat(tenths / 10, ".", tenths % 10, billions ? "B" : "M");
  details["quantization_level"] = model.weight_type;
  return details;
}

}  // namespace

absl::StatusOr<Job> ReadChat(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(Json request, ParseJsonObject(body));
  absl::Status status;
  const Fields fields(request, status);
  Job job;
  Json chat = ReadCommon(fields, model, job);
  chat["tools"] = fields["tools"];
  chat["messages"] = ReadMessages(std::move(request["messages"]), status);
  auto response = std::make_unique<Response>(/*chat=*/true, fields.Text("model").value_or(model.name), model);
  RETURN_IF_ERROR(status);
  if (chat["messages"].is_null() || chat["messages"] == Json::array()) return response->Loaded();
  RETURN_IF_ERROR(SetChatPrompt(chat, model, job));
  job.wording = std::move(response);
  return job;
}

absl::StatusOr<Job> ReadGenerate(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(const Json request, ParseJsonObject(body));
  absl::Status status;
  const Fields fields(request, status);
  Job job;
  Json chat = ReadCommon(fields, model, job);
  const std::string name = fields.Text("model").value_or(model.name);
  const std::string prompt = fields.Text("prompt").value_or("");
  const std::string system = fields.Text("system").value_or("");
  const std::vector<Token> context = ReadTokens(fields, "context", fields["context"], model);
  const bool raw = fields.Bool("raw").value_or(false);
  fields.Unsupported("images", kNoImages);
  fields.Unsupported("template",
                     "start the server with --chat-template FILE, or send the whole prompt with raw");
  fields.Unsupported("suffix", "write the model's fill-in-the-middle tokens into a raw prompt");
  if (raw) {
    for (const char* field : {"system", "context"})
      fields.Unsupported(field, "a raw prompt is taken as it is");
  }
  RETURN_IF_ERROR(status);
  if (prompt.empty()) return Response(/*chat=*/false, name, model).Loaded();

  if (raw) {
    ASSIGN_OR_RETURN(job.request.prompt, EncodePrompt(prompt, model));
  } else {
    if (!system.empty()) AddMessage(chat, "system", system);
    AddMessage(chat, "user", prompt);
    RETURN_IF_ERROR(SetChatPrompt(chat, model, job));
    if (!context.empty()) PutBefore(context, model.tokenizer, job.request);
  }
  job.wording = std::make_unique<Response>(/*chat=*/false, name, model,
                                           raw ? std::vector<Token>() : job.request.prompt);
  return job;
}

absl::StatusOr<Job> ReadShow(std::string_view body, const ServedModel& model) {
  RETURN_IF_ERROR(ParseJsonObject(body).status());
  const std::string source = model.chat.ok() ? model.chat->source() : "";
  Json answer;
  answer["modelfile"] = "";
  answer["parameters"] = absl::StrCat("num_ctx ", model.engine.config.context);
  answer["template"] = source;
  answer["details"] = Details(model);
  answer["modified_at"] = Timestamp(absl::FromTimeT(model.started));
  answer["capabilities"].push_back("completion");
  if (absl::StrContains(source, "<tool_call>")) answer["capabilities"].push_back("tools");
  if (absl::StrContains(source, "<think>")) answer["capabilities"].push_back("thinking");
  Json& info = answer["model_info"];
  info["general.architecture"] = model.architecture;
  info["general.basename"] = model.name;
  info["general.parameter_count"] = model.parameters;
  info[model.architecture + ".context_length"] = model.engine.config.context;  // Clients size prompts by it.
  Job job;
  job.answer = JsonText(answer);
  return job;
}

std::string Version(const ServedModel&) { return absl::StrCat(R"({"version":")", kApiVersion, R"("})"); }

std::string Models(const ServedModel& model) {
  Json answer;
  Json& entry = answer["models"].emplace_back();
  entry["name"] = model.name;
  entry["model"] = model.name;
  entry["modified_at"] = Timestamp(absl::FromTimeT(model.started));
  entry["expires_at"] = Timestamp(absl::Now() + absl::Hours(24 * 365 * 100));
  entry["size"] = model.bytes;
  entry["size_vram"] = model.engine.config.dies.kind == DieKind::kCpu ? 0 : model.bytes;
  // Only an identifier: hashing the weights would take minutes.
  entry["digest"] = absl::BytesToHexString(Sha256(absl::StrCat(model.name, " ", model.bytes)));
  entry["context_length"] = model.engine.config.context;
  entry["details"] = Details(model);
  return JsonText(answer);
}

std::string Error(std::string_view message) {
  Json answer;
  answer["error"] = message;
  return JsonText(answer);
}

}  // namespace tandem::ollama

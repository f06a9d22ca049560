#include "tools/serve/ollama.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "models/text/request_json.h"
#include "tools/serve/chat_fields.h"
#include "tools/serve/dialect.h"
#include "tools/serve/digest.h"

namespace tandem::ollama {
namespace {

// Clients turn features on by Ollama's version. This one has thinking, streamed tool calls and logprobs.
constexpr char kApiVersion[] = "0.12.11";

std::string Timestamp(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

int64_t Nanoseconds(double ms) { return static_cast<int64_t>(ms * 1e6); }

// Clients use a count both to tell how full the context is and, over its duration, as a rate. So the counts
// are whole, and each duration is what its count takes at the rate that was measured.
void AddCounts(const Ending& ending, Json& answer) {
  const int computed = std::max(ending.prompt_tokens - ending.cached_tokens, 1);
  const int generated = ending.generated_tokens;
  const double token_ms = generated > 1 ? ending.decode_ms / (generated - 1) : ending.token_ms;
  answer["total_duration"] = Nanoseconds(ending.queue_ms + ending.prompt_ms + ending.decode_ms);
  answer["load_duration"] = 0;
  answer["prompt_eval_count"] = generated > 0 ? ending.prompt_tokens : 0;  // Else it was not run.
  answer["prompt_eval_duration"] = Nanoseconds(ending.prompt_ms / computed * ending.prompt_tokens);
  answer["eval_count"] = generated;
  answer["eval_duration"] = Nanoseconds(token_ms * generated);
}

class Response final : public SingleReplyWriter {
 public:
  // With a `context`, which is the prompt, the reply ends with that and its own tokens.
  Response(bool chat, std::string name, const ServedModel& model, std::vector<Token> context = {})
      : model_(model), chat_(chat), name_(std::move(name)), context_(std::move(context)) {}

  std::string_view stream_type() const override { return "application/x-ndjson"; }

  std::string ReplyEvent(const ReplyDelta& delta) override {
    LazyJson json;
    json.SetDocument(Describe(delta, json));
    const bool only_ids = delta.parts.empty() && !delta.tokens.empty() && !HasLogprobs(delta);
    return only_ids ? "" : json.Read() + "\n";
  }

  std::string LastEvents(const Ending& ending) override { return WholeReply({}, ending).Read() + "\n"; }
  std::string Failure(int, std::string_view message) override { return Error(message) + "\n"; }

  LazyJson WholeReply(const ReplyDelta& reply, const Ending& ending) override {
    LazyJson json;
    Json answer = Describe(reply, json);
    answer["done"] = true;
    answer["done_reason"] = HitLimit(ending) ? "length" : "stop";
    if (!context_.empty())
      answer["context"] = json.List(context_.size(), [this](size_t index) { return context_[index]; });
    AddCounts(ending, answer);
    answer["timings"] = DescribeTimings(ending);
    json.SetDocument(answer);
    return json;
  }

  // To a request without a prompt, which is how clients have Ollama load a model.
  Job Loaded() {
    LazyJson no_lists;
    Json answer = Describe({}, no_lists);
    answer["done"] = true;
    answer["done_reason"] = "load";
    Job job;
    job.answer = JsonText(answer) + "\n";
    return job;
  }

 private:
  static bool HasLogprobs(const ReplyDelta& delta) {
    return !delta.tokens.empty() && delta.tokens[0].logprob;
  }

  Json Describe(const ReplyDelta& delta, LazyJson& json) {
    Json answer;
    answer["model"] = name_;
    answer["created_at"] = Timestamp(absl::Now());
    Json& message = chat_ ? answer["message"] : answer;
    if (chat_) message["role"] = "assistant";
    message[chat_ ? "content" : "response"] = delta.parts.content;
    if (!delta.parts.reasoning.empty()) message["thinking"] = delta.parts.reasoning;
    for (const ToolCall& call : delta.parts.tool_calls) {
      Json& entry = message["tool_calls"].emplace_back();
      entry["id"] = RandomId("call_");
      entry["function"]["index"] = calls_++;
      entry["function"]["name"] = call.name;
      entry["function"]["arguments"] = Json::parse(call.arguments, nullptr, /*allow_exceptions=*/false);
    }
    answer["done"] = false;
    if (HasLogprobs(delta)) answer["logprobs"] = DescribeLogprobs(delta, model_.tokenizer, json);
    if (!context_.empty()) {
      for (const TokenRecord& token : delta.tokens) context_.push_back(token.token);
    }
    return answer;
  }

  const ServedModel& model_;
  const bool chat_;
  const std::string name_;
  std::vector<Token> context_;
  int calls_ = 0;
};

void ReadCommon(const Fields& fields, PromptKind kind, const ServedModel& model, Job& job) {
  job.stream = fields.Bool("stream").value_or(true);
  RejectChoices(fields);
  job.reply.penalty_window = SamplerConfig::kUsualWindow;
  ReadGeneration(fields, kind, model, job);
  ReadTokenLimit(fields, "num_predict", -2, job);  // Here it outranks the other dialects' names.
}

void PutBefore(const std::vector<Token>& context, const Tokenizer& tokenizer, ChatPrompt& chat) {
  std::vector<Token>& prompt = chat.tokens;
  const int bos = !prompt.empty() && prompt.front() == tokenizer.bos() ? 1 : 0;
  prompt.erase(prompt.begin(), prompt.begin() + bos);
  prompt.insert(prompt.begin(), context.begin(), context.end());
  chat.snapshot_at.clear();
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
  LiftOptions(request, Dialect::kOllama, status);
  const Fields fields(request, status);
  Job job;
  ReadCommon(fields, kFromMessages, model, job);
  ReadChatFields(request, model, status, job);
  auto response = std::make_unique<Response>(/*chat=*/true, fields.Text("model").value_or(model.name), model);
  RETURN_IF_ERROR(status);
  if (fields["messages"].is_null() || fields["messages"] == Json::array()) return response->Loaded();
  RETURN_IF_ERROR(SetChatPrompt(request, model, job));
  job.writer = std::move(response);
  return job;
}

absl::StatusOr<Job> ReadGenerate(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(Json request, ParseJsonObject(body));
  absl::Status status;
  LiftOptions(request, Dialect::kOllama, status);
  const Fields fields(request, status);
  Job job;
  const std::string suffix = fields.Text("suffix").value_or("");
  const bool infills = !suffix.empty();
  const bool raw = fields.Bool("raw").value_or(false) || infills;
  ReadCommon(fields, raw ? kFromRawText : kFromQuestion, model, job);
  const std::string name = fields.Text("model").value_or(model.name);
  const std::string prompt = fields.Text("prompt").value_or("");
  const std::vector<Token> context = ReadTokens(fields, "context", fields["context"], model);
  RETURN_IF_ERROR(status);
  if (prompt.empty() && !infills) return Response(/*chat=*/false, name, model).Loaded();

  if (infills) {
    ASSIGN_OR_RETURN(std::vector<Token> tokens, EncodeInfill({prompt, suffix}, model, job));
    RETURN_IF_ERROR(SetTextPrompt(std::move(tokens), job));
  } else if (raw) {
    ASSIGN_OR_RETURN(std::vector<Token> tokens, EncodePrompt(prompt, fields, model));
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(SetTextPrompt(std::move(tokens), job));
  } else {
    request.erase("prompt");
    request.erase("context");
    request["messages"] = Json::array({Json{{"role", "user"}, {"content", prompt}}});
    ReadChatFields(request, model, status, job);
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(SetChatPrompt(request, model, job));
    job.reply.token_ids = true;
    if (!context.empty()) PutBefore(context, model.tokenizer, job.prompt);
  }
  job.writer =
      std::make_unique<Response>(/*chat=*/false, name, model, raw ? std::vector<Token>() : job.prompt.tokens);
  return job;
}

absl::StatusOr<Job> ReadShow(std::string_view body, const ServedModel& model) {
  RETURN_IF_ERROR(ParseJsonObject(body).status());
  const std::string source = model.chat_template.ok() ? model.chat_template->source() : "";
  Json answer;
  answer["modelfile"] = "";
  answer["parameters"] = absl::StrCat("num_ctx ", model.engine.config.context);
  answer["template"] = source;
  answer["details"] = Details(model);
  answer["modified_at"] = Timestamp(absl::FromTimeT(model.started));
  answer["capabilities"].push_back("completion");
  if (model.infill.ok()) answer["capabilities"].push_back("insert");
  if (model.pooling.ok()) answer["capabilities"].push_back("embedding");
  if (model.chat_template.ok() &&
      ReplySyntaxOf(model.chat_template->tool_source(), model.chat_template->model_width()).layout != nullptr)
    answer["capabilities"].push_back("tools");
  if (source.find(ReplySyntaxOf(source).think) != std::string::npos)
    answer["capabilities"].push_back("thinking");
  Json& info = answer["model_info"];
  info["general.architecture"] = model.architecture;
  info["general.basename"] = model.name;
  info["general.parameter_count"] = model.parameters;
  info[model.architecture + ".embedding_length"] = model.width;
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

#include "tools/serve/openai.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "models/text/chat_prompt.h"
#include "models/text/request_json.h"
#include "models/text/utf8.h"
#include "tools/serve/dialect.h"

namespace tandem::openai {
namespace {

constexpr char kDone[] = "data: [DONE]\n\n";
constexpr char kNoGrammar[] =
    "tandem cannot hold a reply to a format, so ask for it in the prompt or offer a tool";

std::string Data(const Json& chunk) { return "data: " + JsonText(chunk) + "\n\n"; }

Json DescribeUsage(const Outcome& outcome) {
  Json usage;
  usage["prompt_tokens"] = outcome.prompt_tokens;
  usage["completion_tokens"] = outcome.generated_tokens;
  usage["total_tokens"] = outcome.prompt_tokens + outcome.generated_tokens;
  usage["prompt_tokens_details"]["cached_tokens"] = outcome.cached_tokens;
  return usage;
}

Json DescribeTokenTimings(const Piece& piece) {
  Json tokens = Json::array();
  for (const auto& [event, dies] : piece.tokens) {
    Json& token = tokens.emplace_back();
    token["ms"] = event.latency_ms;
    for (const SchedulerStatistics::Die& times : dies) {
      Json& die = token["dies"].emplace_back();
      die["compute_ms"] = times.compute_ms;
      die["transfer_ms"] = times.transfer_ms;
      die["wait_ms"] = times.wait_ms;
    }
  }
  return tokens;
}

class Completion final : public Wording {
 public:
  Completion(bool chat, const Fields& fields, const Job& job, const ServedModel& model)
      : model_(model),
        chat_(chat),
        stream_(job.stream),
        logprobs_(job.request.logprobs),
        usage_(fields.Object("stream_options").Bool("include_usage").value_or(false)),
        token_timings_(fields.Bool("token_timings").value_or(false)),
        id_(RandomId(chat ? "chatcmpl-" : "cmpl-")) {}

  std::string_view stream_type() const override { return "text/event-stream"; }
  std::string filler() const override { return ": keep-alive\n\n"; }

  std::string Event(const Piece& piece) override {
    const bool about_tokens = logprobs_ || token_timings_ || (chat_ && !begun_);
    if (piece.parts.empty() && (piece.tokens.empty() || !about_tokens)) return "";
    return Data(Describe(piece, nullptr));
  }

  std::string End(const Outcome& outcome) override {
    std::string events = Data(Describe({}, &outcome));
    if (usage_) {
      Json chunk = Envelope();
      chunk["usage"] = DescribeUsage(outcome);
      chunk["timings"] = DescribeTimings(outcome);
      events += Data(chunk);
    }
    return events + kDone;
  }

  std::string Failure(int status, std::string_view message) const override {
    return "data: " + Error(status, message) + "\n\n" + kDone;
  }

  std::string Whole(const Piece& reply, const Outcome& outcome) override {
    Json answer = Describe(reply, &outcome);
    answer["usage"] = DescribeUsage(outcome);
    return JsonText(answer);
  }

 private:
  Json Envelope() const {
    Json envelope;
    envelope["id"] = id_;
    envelope["object"] = !chat_ ? "text_completion" : stream_ ? "chat.completion.chunk" : "chat.completion";
    envelope["created"] = created_;
    envelope["model"] = model_.name;
    envelope["choices"] = Json::array();
    if (usage_) envelope["usage"] = nullptr;
    return envelope;
  }

  Json Describe(const Piece& piece, const Outcome* outcome) {
    Json choice;
    choice["index"] = 0;
    if (chat_) {
      choice[stream_ ? "delta" : "message"] = Message(piece.parts);
    } else {
      choice["text"] = piece.parts.content;
    }
    choice["logprobs"] = logprobs_ && (!stream_ || !piece.tokens.empty()) ? Logprobs(piece) : Json();
    choice["finish_reason"] = nullptr;
    if (outcome) choice["finish_reason"] = HitLimit(*outcome) ? "length" : calls_ > 0 ? "tool_calls" : "stop";

    Json answer = Envelope();
    if (outcome) answer["timings"] = DescribeTimings(*outcome);
    if (token_timings_) answer["token_timings"] = DescribeTokenTimings(piece);
    answer["choices"].push_back(std::move(choice));
    return answer;
  }

  Json Message(const ReplyParts& parts) {
    Json message = Json::object();
    if (!std::exchange(begun_, true)) {
      message["role"] = "assistant";
      message["content"] = stream_ || parts.tool_calls.empty() ? Json("") : Json();
    }
    if (!parts.content.empty()) message["content"] = parts.content;
    if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
    for (const ToolCall& call : parts.tool_calls) {
      Json& entry = message["tool_calls"].emplace_back();
      if (stream_) entry["index"] = calls_;
      entry["id"] = RandomId("call_");
      entry["type"] = "function";
      entry["function"]["name"] = call.name;
      entry["function"]["arguments"] = call.arguments;
      ++calls_;
    }
    return message;
  }

  Json Logprobs(const Piece& piece) {
    Json logprobs;
    if (chat_) {
      logprobs["content"] = DescribeLogprobs(piece, model_.tokenizer);
      return logprobs;
    }
    for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      logprobs[name] = Json::array();
    for (const auto& [event, dies] : piece.tokens) {
      if (event.is_end || !event.logprob) continue;
      logprobs["tokens"].push_back(Spelling(event.token));
      logprobs["token_logprobs"].push_back(*event.logprob);
      Json& best = logprobs["top_logprobs"].emplace_back(Json::object());
      for (const auto& [token, logprob] : event.top_logprobs) best.emplace(Spelling(token), logprob);
      logprobs["text_offset"].push_back(characters_);
      if (!IsReplyText(event.token, model_.tokenizer)) continue;
      const std::string text = decoder_.Push(event.token);
      characters_ += std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
    }
    return logprobs;
  }

  // Parts of characters are spelt as OpenAI does, or they would all be the same key.
  std::string Spelling(Token token) const {
    const std::string_view bytes = model_.tokenizer.Bytes(token);
    if (ValidUtf8Bytes(bytes) == bytes.size()) return std::string(bytes);
    std::string spelling = "bytes:";
    for (const uint8_t byte : bytes) absl::StrAppend(&spelling, "\\x", absl::Hex(byte, absl::kZeroPad2));
    return spelling;
  }

  const ServedModel& model_;
  const bool chat_;
  const bool stream_;
  const bool logprobs_;
  const bool usage_;
  const bool token_timings_;
  const std::string id_;
  const std::time_t created_ = std::time(nullptr);
  bool begun_ = false;
  int calls_ = 0;
  StreamDecoder decoder_{model_.tokenizer};
  int64_t characters_ = 0;
};

void ReadCommon(const Fields& fields, const ServedModel& model, Job& job) {
  fields.Text("model");
  job.stream = fields.Bool("stream").value_or(false);
  for (const char* name : {"n_predict", "max_tokens", "max_completion_tokens"})
    ReadTokenLimit(fields, name, -1, job);
  ReadSampling(fields, model, job);
  for (const char* name : {"n", "best_of"}) {
    if (!fields[name].is_null() && fields[name] != 1)
      fields.Reject(name, "be 1; send a request for each reply");
  }
  if (!fields["response_format"].is_null() && fields.Object("response_format")["type"] != "text") {
    fields.Reject("response_format", absl::StrCat(R"(be {"type": "text"}; )", kNoGrammar));
  }
  for (const char* name : {"grammar", "json_schema"}) fields.Unsupported(name, kNoGrammar);
}

absl::StatusOr<std::vector<Token>> ReadPrompt(const Fields& fields, const ServedModel& model) {
  const Json& given = fields["prompt"];
  const bool batch = given.is_array() && !given.empty() && (given[0].is_string() || given[0].is_array());
  const Json& prompt = batch ? given[0] : given;
  std::vector<Token> tokens;
  if (batch && given.size() > 1) {
    fields.Reject("prompt", "be one prompt; send a request for each");
  } else if (prompt.is_string()) {
    ASSIGN_OR_RETURN(tokens, EncodePrompt(prompt.get_ref<const std::string&>(), model));
  } else if (prompt.is_array()) {
    tokens = ReadTokens(fields, "prompt", prompt, model);
  }
  if (tokens.empty()) fields.Reject("prompt", "be a string or a list of token ids, and not empty");
  return tokens;
}

}  // namespace

absl::StatusOr<Job> ReadChat(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(Json request, ParseJsonObject(body));
  absl::Status status;
  const Fields fields(request, status);
  Job job;
  ReadCommon(fields, model, job);
  ReadLogprobs(fields, job);
  job.one_call = !fields.Bool("parallel_tool_calls").value_or(true);
  for (const char* name : {"functions", "function_call"})
    fields.Unsupported(name, "use tools and tool_choice");
  fields.Unsupported("audio", "tandem makes text only");
  if (!fields["web_search_options"].is_null())
    fields.Reject("web_search_options", "be left out; offer a tool");
  for (const Json& modality : fields["modalities"]) {
    if (modality != "text") fields.Reject("modalities", R"(be ["text"]; tandem makes text only)");
  }
  if (const std::optional<std::string> effort = fields.Text("reasoning_effort")) {
    SuggestToTemplate(request, "enable_thinking", *effort != "none");
    SuggestToTemplate(request, "reasoning_effort", *effort);
  }
  job.wording = std::make_unique<Completion>(/*chat=*/true, fields, job, model);
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(SetChatPrompt(request, model, job));
  return job;
}

absl::StatusOr<Job> ReadCompletion(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(const Json request, ParseJsonObject(body));
  absl::Status status;
  const Fields fields(request, status);
  Job job;
  ReadCommon(fields, model, job);
  if (fields["logprobs"].is_boolean()) {
    ReadLogprobs(fields, job);
  } else if (const auto best = fields.Integer("logprobs", 0, Request::kMaxTopLogprobs)) {
    job.request.logprobs = true;
    job.request.top_logprobs = static_cast<int>(*best);
  }
  fields.Unsupported("echo", "tandem returns only what it generates");
  fields.Unsupported("suffix", "write the model's fill-in-the-middle tokens into the prompt");
  job.wording = std::make_unique<Completion>(/*chat=*/false, fields, job, model);
  RETURN_IF_ERROR(status);
  ASSIGN_OR_RETURN(job.request.prompt, ReadPrompt(fields, model));
  RETURN_IF_ERROR(status);
  return job;
}

absl::StatusOr<Job> ReadTokenize(std::string_view body, const ServedModel& model) {
  ASSIGN_OR_RETURN(const Json request, ParseJsonObject(body));
  absl::Status status;
  const Fields fields(request, status);
  if (!fields["content"].is_string()) fields.Reject("content", "be a string");
  EncodeOptions options;
  options.add_bos = fields.Bool("add_special").value_or(false);
  options.parse_special = fields.Bool("parse_special").value_or(true);
  fields.Unsupported("with_pieces", "tandem returns ids only");
  RETURN_IF_ERROR(status);
  ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                   model.tokenizer.Encode(fields["content"].get_ref<const std::string&>(), options));
  Job job;
  job.answer = absl::StrCat(R"({"tokens":[)", absl::StrJoin(tokens, ","), "]}");
  return job;
}

std::string Model(const ServedModel& model) {
  Json entry;
  entry["id"] = model.name;
  entry["object"] = "model";
  entry["created"] = model.started;
  entry["owned_by"] = "tandem";
  Json& meta = entry["meta"];
  meta["n_ctx"] = model.engine.config.context;
  meta["n_vocab"] = model.engine.vocabulary;
  meta["n_params"] = model.parameters;
  meta["size"] = model.bytes;
  meta["parallel"] = model.engine.config.sequences;
  meta["scheme"] = ToString(model.engine.config.scheme);
  for (const DieUsage& usage : model.engine.dies) {
    Json& die = meta["dies"].emplace_back();
    die["name"] = usage.die.name;
    die["kind"] = ToString(usage.die.kind);
  }
  return JsonText(entry);
}

std::string Models(const ServedModel& model) { return R"({"object":"list","data":[)" + Model(model) + "]}"; }

std::string Error(int status, std::string_view message) {
  Json answer;
  Json& error = answer["error"];
  error["message"] = message;
  error["type"] = status >= 500 ? "server_error" : "invalid_request_error";
  error["param"] = nullptr;
  error["code"] = nullptr;
  if (message.substr(0, 1) == "'") {
    error["param"] = message.substr(1, message.find('\'', 1) - 1);
  } else if (message.find("maximum context length is") != std::string_view::npos) {
    error["code"] = "context_length_exceeded";
  }
  if (status == 401) error["code"] = "invalid_api_key";
  return JsonText(answer);
}

}  // namespace tandem::openai

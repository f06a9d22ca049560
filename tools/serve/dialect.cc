#include "tools/serve/dialect.h"

#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_prompt.h"
#include "models/text/chat_request.h"
#include "tools/serve/reply_rules.h"

namespace tandem {
namespace {

// Each is searched for on the scheduler's thread.
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxSaltBytes = 1024;

uint64_t RandomBits() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return random();
}

uint64_t ReadSeed(const Fields& fields) {
  if (fields["seed"].is_number_unsigned()) return fields["seed"].get<uint64_t>();
  const int64_t seed = fields.Integer("seed", INT64_MIN, INT64_MAX).value_or(-1);
  return seed == -1 ? RandomBits() : static_cast<uint64_t>(seed);
}

// {"ID": BIAS}, or llama-server's [[ID, BIAS]]. A bias of false bans the token.
void ReadLogitBias(const Fields& fields, int vocabulary, std::map<Token, float>& biases) {
  const auto add = [&](std::optional<int64_t> token, const Json& bias) {
    const bool valid = bias == false || (bias.is_number() && std::fabs(bias.get<double>()) <= 1e6);
    if (!token || *token < 0 || *token >= vocabulary || !valid) return false;
    biases[static_cast<Token>(*token)] = bias.is_number() ? bias.get<float>() : -INFINITY;
    return true;
  };
  const Json& given = fields["logit_bias"];
  bool valid = given.is_null() || given.is_structured();
  for (auto entry = given.begin(); valid && entry != given.end(); ++entry) {
    if (int64_t token = 0; given.is_object()) {
      valid = absl::SimpleAtoi(entry.key(), &token) && add(token, *entry);
    } else {
      valid =
          entry->is_array() && entry->size() == 2 && add(WholeNumber((*entry)[0], 0, INT_MAX), (*entry)[1]);
    }
  }
  if (valid) return;
  fields.Reject("logit_bias", absl::StrCat("map token ids from 0 to ", vocabulary - 1,
                                           " to numbers from -1e6 to 1e6, or to false"));
}

// Refuses, without the seconds that tokenizing it would take, a huge text that cannot fit even in the longest
// tokens. A smaller one is left to the scheduler, whose error has the exact size.
absl::Status CheckCanFit(size_t bytes, const ServedModel& model) {
  if (bytes <= size_t{1} << 20) return absl::OkStatus();
  size_t longest = 1;
  for (Token token = 0; token < model.tokenizer.vocab_size(); ++token) {
    longest = std::max(longest, model.tokenizer.Bytes(token).size());
  }
  const size_t context = model.engine.config.context;
  if (bytes / longest <= context) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("the maximum context length is ", context,
                                            " tokens, but the prompt has at least ", bytes / longest,
                                            "; shorten it"));
}

// Without the assistant's text, part of which templates drop.
size_t ContentBytes(const Json& request) {
  absl::Status unchecked;  // PrepareChat names what is malformed.
  const auto size = [](const Json& text) {
    return text.is_string() ? text.get_ref<const std::string&>().size() : 0;
  };
  size_t bytes = 0;
  const Fields fields(request, unchecked);
  for (const Json& entry : fields["messages"]) {
    const Fields message(entry, unchecked);
    if (message["role"] == "assistant") continue;
    for (const Json& part : message["content"]) bytes += size(part) + size(Fields(part, unchecked)["text"]);
  }
  return bytes;
}

Json DescribeToken(Token token, float logprob, const Tokenizer& tokenizer) {
  const std::string_view bytes = tokenizer.Bytes(token);
  Json entry;
  entry["token"] = bytes;
  entry["logprob"] = std::max(logprob, -9999.0F);  // JSON has no infinity.
  entry["bytes"] = std::vector<int>(reinterpret_cast<const uint8_t*>(bytes.data()),
                                    reinterpret_cast<const uint8_t*>(bytes.data()) + bytes.size());
  return entry;
}

void ReadSampling(const Fields& fields, const ServedModel& model, Job& job) {
  SamplingSettings& settings = job.reply.sampling;
  settings.temperature = fields.Real("temperature", 0, 100);
  settings.top_k = fields.Integer("top_k", -1, INT_MAX);
  settings.top_p = fields.Real("top_p", 0, 1);
  settings.min_p = fields.Real("min_p", 0, 1);
  for (const char* name : {"repetition_penalty", "repeat_penalty"}) {
    if (const auto penalty = fields.Real(name, 0.01, 100)) settings.repeat_penalty = penalty;
  }
  settings.presence_penalty = fields.Real("presence_penalty", -2, 2);
  settings.frequency_penalty = fields.Real("frequency_penalty", -2, 2);
  settings.repeat_last_n = fields.Integer("repeat_last_n", -1, INT_MAX);

  job.reply.seed = fields["seed"].is_null() && model.seed ? *model.seed : ReadSeed(fields);
  job.reply.repeatable = fields["seed"].is_null() ? model.seed.has_value() : fields["seed"] != -1;
  job.reply.logit_bias = model.logit_bias;
  ReadLogitBias(fields, model.engine.vocabulary, job.reply.logit_bias);
}

void ReadEnd(const Fields& fields, const ServedModel& model, Job& job) {
  ReadTokenLimit(fields, "num_predict", -2, job);
  for (const char* name : {"n_predict", "max_tokens", "max_completion_tokens"})
    ReadTokenLimit(fields, name, -1, job);
  std::vector<Token>& ends = job.reply.stop_tokens;
  ends = ReadTokens(fields, "stop_token_ids", fields["stop_token_ids"], model);
  if (ends.size() > kMaxStopTokens)
    fields.Reject("stop_token_ids", absl::StrCat("be at most ", kMaxStopTokens, " ids"));
  job.reply.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  ReadStops(fields, "stop", job);
}

// `logprobs` is a switch, or the number of alternatives as on /v1/completions and in llama-server's
// `n_probs`.
void ReadLogprobs(const Fields& fields, Job& job) {
  const auto count = [&](const char* name) { return fields.Integer(name, 0, Request::kMaxTopLogprobs); };
  const int64_t n_probs = count("n_probs").value_or(0);
  const std::optional<int64_t> best = fields["logprobs"].is_number() ? count("logprobs") : std::nullopt;
  job.reply.logprobs = best || fields.Bool("logprobs").value_or(false) || n_probs > 0;
  job.reply.top_logprobs = static_cast<int>(count("top_logprobs").value_or(best.value_or(n_probs)));
  if (job.reply.top_logprobs > 0 && !job.reply.logprobs)
    fields.Reject("top_logprobs", "come with logprobs: true");
}

}  // namespace

Fields ReadModelAndStream(Json& request, absl::Status& status, Job& job) {
  LiftOptions(request, Dialect::kOpenAi, status);
  const Fields fields(request, status);
  fields.Text("model");
  job.stream = fields.Bool("stream").value_or(false);
  return fields;
}

void ReadGeneration(const Fields& fields, PromptKind kind, const ServedModel& model, Job& job) {
  RejectUnsupported(fields, kind);
  ReadSampling(fields, model, job);
  ReadEnd(fields, model, job);
  ReadLogprobs(fields, job);
  ReadRules(fields, model, job);
  ReadCaching(fields, job);
  job.reply.keep_stop = fields.Bool("include_stop_str_in_output").value_or(false);
  job.reply.keep_control_tokens = !fields.Bool("skip_special_tokens").value_or(true);
}

void ReadCaching(const Fields& fields, Job& job) {
  job.reply.cache_prompt = fields.Bool("cache_prompt").value_or(true);
  job.reply.cache_salt = fields.Text("cache_salt").value_or("");
  if (job.reply.cache_salt.size() > kMaxSaltBytes)
    fields.Reject("cache_salt", absl::StrCat("be at most ", kMaxSaltBytes, " bytes"));
}

void ReadTokenLimit(const Fields& fields, const char* name, int lowest, Job& job) {
  const int64_t limit = fields.Integer(name, lowest, INT64_MAX).value_or(-1);
  if (limit >= 0) job.reply.max_tokens = static_cast<int>(std::min<int64_t>(limit, INT_MAX));
}

void ReadStops(const Fields& fields, const char* name, Job& job) {
  const auto reject = [&] {
    fields.Reject(name, absl::StrCat("be a string or a list of at most ", kMaxStops, ", each of at most ",
                                     kMaxStopBytes, " bytes"));
  };
  const Json& given = fields[name];
  if (given.is_object() || job.reply.stop.size() + given.size() > kMaxStops) return reject();
  for (const Json& stop : given) {  // A lone value iterates as a list of one.
    if (!stop.is_string() || stop.get_ref<const std::string&>().size() > kMaxStopBytes) return reject();
    job.reply.stop.push_back(stop.get<std::string>());
  }
}

std::vector<Token> ReadTokens(const Fields& fields, const char* name, const Json& ids,
                              const ServedModel& model) {
  std::vector<Token> tokens;
  if (!ids.is_null() && !ids.is_array()) fields.Reject(name, "be a list of token ids");
  for (const Json& id : ids) {
    const std::optional<int64_t> token = WholeNumber(id, 0, model.engine.vocabulary - 1);
    if (!token) {
      fields.Reject(absl::StrCat(name, "[", tokens.size(), "]"),
                    absl::StrCat("be a token id from 0 to ", model.engine.vocabulary - 1));
      break;
    }
    tokens.push_back(static_cast<Token>(*token));
  }
  return tokens;
}

absl::StatusOr<std::vector<Token>> EncodePrompt(std::string_view text, const Fields& fields,
                                                const ServedModel& model) {
  RETURN_IF_ERROR(CheckCanFit(text.size(), model));
  EncodeOptions options;
  options.add_bos = fields.Bool("add_special_tokens").value_or(true);
  return model.tokenizer.Encode(text, options);
}

absl::StatusOr<std::vector<Token>> EncodeInfill(const InfillRequest& request, const ServedModel& model,
                                                Job& job) {
  RETURN_IF_ERROR(model.infill.status());
  size_t bytes = request.prefix.size() + request.suffix.size();
  for (const InfillRequest::File& file : request.files) bytes += file.text.size();
  RETURN_IF_ERROR(CheckCanFit(bytes, model));
  for (const Token end : model.infill->ends()) {
    std::vector<Token>& ends = job.reply.stop_tokens;
    if (!job.reply.ignore_eos && std::find(ends.begin(), ends.end(), end) == ends.end()) ends.push_back(end);
  }
  return model.infill->Encode(request, model.tokenizer);
}

absl::StatusOr<std::vector<std::vector<Token>>> ReadPrompts(
    const Fields& fields, const char* name, size_t most, const ServedModel& model,
    absl::FunctionRef<absl::StatusOr<std::vector<Token>>(const std::string&)> encode) {
  const Json& given = fields[name];
  const bool is_list = given.is_array() && !given.empty() && (given[0].is_string() || given[0].is_array());
  std::vector<std::vector<Token>> prompts(is_list ? given.size() : 1);
  if (prompts.size() > most) return InvalidField(name, absl::StrCat("be a list of at most ", most));
  for (size_t i = 0; i < prompts.size(); ++i) {
    const Json& prompt = is_list ? given[i] : given;
    const std::string path = prompts.size() > 1 ? absl::StrCat(name, "[", i, "]") : name;
    if (prompt.is_string()) {
      ASSIGN_OR_RETURN(prompts[i], encode(prompt.get_ref<const std::string&>()));
    } else if (prompt.is_array()) {
      prompts[i] = ReadTokens(fields, path.c_str(), prompt, model);
    }
    if (prompts[i].empty()) fields.Reject(path, "be a string or a list of token ids, and not empty");
  }
  return prompts;
}

absl::Status SetTextPrompt(std::vector<Token> tokens, Job& job) {
  job.prompt.tokens = std::move(tokens);
  ASSIGN_OR_RETURN(job.prompt.grammar, WriteTextGrammar(job.rules));
  return absl::OkStatus();
}

absl::Status SetChatPrompt(const Json& request, const ServedModel& model, Job& job) {
  RETURN_IF_ERROR(model.chat_template.status());
  RETURN_IF_ERROR(CheckCanFit(ContentBytes(request), model));
  ASSIGN_OR_RETURN(job.prompt, model.Prepare(request, job.rules));
  return absl::OkStatus();
}

bool HitLimit(const Outcome& outcome) {
  return outcome.reason == Outcome::Reason::kTokenLimit || outcome.reason == Outcome::Reason::kContextFull;
}

bool IsContextError(std::string_view message) {
  return message.substr(0, 1) != "'" && message.find("maximum context length is") != std::string_view::npos;
}

Json DescribeLogprobs(const ReplyDelta& delta, const Tokenizer& tokenizer, LazyJson& json) {
  return json.List(delta.tokens.size(), [&delta, &tokenizer](size_t index) {
    const TokenRecord& record = delta.tokens[index];
    if (!record.logprob) return Json();
    Json entry = DescribeToken(record.token, *record.logprob, tokenizer);
    Json& best = entry["top_logprobs"] = Json::array();
    for (const auto& [token, logprob] : record.top_logprobs)
      best.push_back(DescribeToken(token, logprob, tokenizer));
    return entry;
  });
}

Json DescribeTimings(const Outcome& outcome) {
  Json timings;
  const auto phase = [&](const std::string& name, int tokens, int timed_tokens, double ms) {
    timings[name + "_n"] = tokens;
    timings[name + "_ms"] = ms;
    if (timed_tokens <= 0 || ms <= 0) return;
    timings[name + "_per_token_ms"] = ms / timed_tokens;
    timings[name + "_per_second"] = 1000 * timed_tokens / ms;
  };
  const int computed = outcome.prompt_tokens - outcome.cached_tokens;
  timings["cache_n"] = outcome.cached_tokens;
  phase("prompt", computed, computed, outcome.prompt_ms);
  // The first token's time is the prompt's.
  phase("predicted", outcome.generated_tokens, outcome.generated_tokens - 1, outcome.decode_ms);
  if (outcome.drafted_tokens > 0) {
    timings["draft_n"] = outcome.drafted_tokens;
    timings["draft_n_accepted"] = outcome.accepted_tokens;
  }
  timings["queue_ms"] = outcome.queue_ms;
  return timings;
}

std::string RandomId(std::string_view prefix) {
  constexpr std::string_view kSymbols = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::string id(prefix);
  for (int i = 0; i < 24; ++i) id += kSymbols[RandomBits() % kSymbols.size()];
  return id;
}

}  // namespace tandem

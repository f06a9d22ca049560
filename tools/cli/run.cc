// tandem run: one reply, or a chat.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "absl/strings/ascii.h"
#include "kernels/base/status.h"
#include "models/spec.h"
#include "models/text/text_file.h"
#include "runtime/chat.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/interrupt_watch.h"
#include "tools/cli/message_reader.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/reply_printer.h"
#include "tools/cli/reply_summary.h"
#include "tools/cli/report_outputs.h"
#include "tools/cli/sampling_flags.h"
#include "tools/measure/report/provenance.h"
#include "tools/measure/report/recorder.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kChatHostBytes = size_t{1} << 30;

constexpr char kChatHelp[] =
    "Enter sends; a final \\ continues the line, and Up recalls earlier messages.\n"
    "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.\n";

// Whether a message starts with a slash and a word, as a path or a comment in code does not.
bool LooksLikeCommand(std::string_view message) {
  const std::string_view word = message.substr(0, message.find_first_of(" \t\n"));
  return word.size() > 1 && word[0] == '/' && std::all_of(word.begin() + 1, word.end(), [](char c) {
           return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '?';
         });
}

absl::Status CheckPromptFits(size_t tokens, int context) {
  if (tokens == 0) return absl::InvalidArgumentError("the prompt is empty; give some text");
  if (tokens <= static_cast<size_t>(context)) return absl::OkStatus();
  return absl::OutOfRangeError(fmt::format(
      "the prompt has {} tokens, but the context holds {}; shorten it or raise --ctx", tokens, context));
}

class RunCommand final : public Command {
 public:
  About about() const override {
    return {"run",
            "Stream a reply to a prompt, or chat in the terminal",
            {"tandem run hf:HuggingFaceTB/SmolLM2-135M-Instruct -p 'Why is the sky blue?'",
             "tandem run model.gguf --dies cuda:0,1 --system 'Answer briefly.' --no-think",
             "tandem run model.gguf --raw -f story.txt -n 200 --temp 0 --report run.json"}};
  }

  void Declare(Flags& flags) override {
    flags.Text("-p,--prompt", "TEXT", "The prompt. With neither this nor -f: a chat", &prompt_);
    flags.Path("-f,--file", "Read the prompt from a file; - is standard input", &file_);
    flags.TokenCount("-n,--max-tokens", "The most tokens in a reply. Default: -1, no limit", -1, INT_MAX,
                     &max_tokens_);
    flags.Switch("--raw", "Continue the prompt as it is, without the chat template", &raw_);
    flags.Text("--system", "TEXT", "The system message", &system_);
    flags.Path("--json-schema", "Hold each reply to the JSON Schema in this file", &schema_file_);
    flags.Path("--grammar", "Hold each reply to the GBNF grammar in this file", &grammar_file_);
    flags.TokenCount("--thinking-budget", "The most tokens of thinking in a reply. Default: -1, no limit", -1,
                     INT_MAX, &thinking_budget_);
    flags.Switch("--ignore-eos", "Go on after the model has ended its reply", &settings_.ignore_eos);
    flags.Path("--report",
               "Save where each token's time went, as JSON for 'tandem report', or as .html or .csv. In a "
               "chat: of the last reply",
               &report_path_);
    sampling_.Declare(flags);
    model_.Declare(flags);
  }

  const ModelFlags* shared_model() const override { return &model_; }

  absl::Status Run() override {
    RETURN_IF_ERROR(CheckUsage());
    RETURN_IF_ERROR(ReadPromptFile());
    RETURN_IF_ERROR(ReadRules());
    ASSIGN_OR_RETURN(report_file_, Destination::Open(report_path_, {model_.model, file_, model_.chat_template,
                                                                    schema_file_, grammar_file_}));
    if (!report_path_.empty()) model_.config.recording = Recording::kOn;
    ChatPrompt prompt;
    {
      ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
      RETURN_IF_ERROR(Prepare(checkpoint.metadata));
      // All that can be wrong with the prompt or the template is found before the long wait for loading.
      ASSIGN_OR_RETURN(prompt, Encode(prompt_.value_or("Hello")));
      ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(checkpoint));
      const int context = model_.config.context > 0 ? model_.config.context : spec.context;
      if (prompt_) RETURN_IF_ERROR(CheckPromptFits(prompt.tokens.size(), context));
      ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, model_.Load(checkpoint));
      if (prompt_) RETURN_IF_ERROR(CheckPromptFits(prompt.tokens.size(), engine->info().config.context));
      SchedulerOptions options;
      options.host_bytes = prompt_ ? 0 : kChatHostBytes;  // No later prompt would repay it.
      ASSIGN_OR_RETURN(chat_, Chat::Start(*text_, std::move(engine), options));
      if (!report_path_.empty())
        report_start_ = StartReport("tandem.run", model_.model, checkpoint, chat_->info());
    }
    if (!sampling_.seed && text_->sampling.For({}, prompt.thinks).temperature > 0)
      spdlog::info("auto: --seed {}", settings_.seed);

    if (!report_path_.empty()) WarmUp(*sensors_, chat_->info());

    const InterruptWatch watch;
    absl::Status status = prompt_ ? Answer(prompt).status() : Converse();
    if (prompt_ && InterruptWatch::Interrupted()) status.Update(absl::CancelledError("interrupted"));
    status.Update(SaveReport());  // The tokens before a failure are worth keeping.
    return status;
  }

 private:
  absl::Status SaveReport() {
    if (report_path_.empty()) return absl::OkStatus();
    if (!report_.is_null()) return SaveAsNamed(report_, report_path_, report_file_);
    spdlog::warn("there was no reply, so --report saves nothing");
    return absl::OkStatus();
  }

  absl::Status CheckUsage() const {
    if (prompt_ && !file_.empty()) return UsageError("give the prompt with -p or with -f, not both");
    if (raw_ && !prompt_ && file_.empty()) return UsageError("--raw needs a prompt; give -p TEXT or -f FILE");
    if (raw_ && (system_ || sampling_.no_think || !model_.chat_template.empty() || thinking_budget_ >= 0)) {
      return UsageError(
          "--raw uses no chat template, so --system, --no-think, --thinking-budget and --chat-template "
          "cannot apply");
    }
    if (!schema_file_.empty() && !grammar_file_.empty())
      return UsageError("give --json-schema or --grammar, not both");
    return absl::OkStatus();
  }

  absl::Status ReadPromptFile() {
    if (file_.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(prompt_, ReadPrompt(file_, raw_));
    if (!prompt_->empty()) return absl::OkStatus();
    return absl::InvalidArgumentError((file_ == "-" ? "standard input" : file_) +
                                      " is empty; give some text");
  }

  absl::Status ReadRules() {
    if (thinking_budget_ >= 0) rules_.thinking_budget = thinking_budget_;
    rules_.field = schema_file_ + grammar_file_;
    if (rules_.field.empty()) return absl::OkStatus();
    std::string& text = schema_file_.empty() ? rules_.grammar : rules_.json_schema;
    ASSIGN_OR_RETURN(text, ReadTextFile(rules_.field));
    return text.empty()
               ? absl::InvalidArgumentError(rules_.field + " is empty; put the schema or grammar there")
               : absl::OkStatus();
  }

  absl::Status Prepare(const Metadata& metadata) {
    ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Create(metadata));
    ChatModel& text =
        text_.emplace(ChatModel{std::move(tokenizer), UsageError("--raw uses no chat template")});
    if (!raw_) {
      ASSIGN_OR_RETURN(text.chat_template, LoadChatTemplate(model_.chat_template, metadata));
    }
    ASSIGN_OR_RETURN(text.sampling, sampling_.Settle(metadata, text.tokenizer.vocab_size(),
                                                     raw_ ? nullptr : &*text.chat_template));
    ClearMessages();
    if (max_tokens_ >= 0) settings_.max_tokens = max_tokens_;
    settings_.logit_bias = sampling_.logit_bias;
    settings_.seed = sampling_.seed ? *sampling_.seed : std::random_device()();
    settings_.repeatable = sampling_.seed.has_value();
    return absl::OkStatus();
  }

  void ClearMessages() {
    messages_ = Json::array();
    if (system_) messages_.push_back({{"role", "system"}, {"content", *system_}});
  }

  // The prompt that asks for a reply to `text`, after the messages so far.
  absl::StatusOr<ChatPrompt> Encode(const std::string& text) const {
    if (raw_) {
      ChatPrompt prompt;
      ASSIGN_OR_RETURN(prompt.tokens, text_->tokenizer.Encode(text));
      ASSIGN_OR_RETURN(prompt.grammar, WriteTextGrammar(rules_));
      return prompt;
    }
    Json request = {{"messages", messages_}};
    request["messages"].push_back({{"role", "user"}, {"content", text}});
    if (sampling_.no_think) request["chat_template_kwargs"] = {{"enable_thinking", false}};
    return text_->Prepare(request, rules_);
  }

  // Notes each token's time, and with --report all that the dies recorded of it.
  absl::StatusOr<Reply> Generate(const ChatPrompt& prompt, const Chat::Sink& sink,
                                 std::vector<double>& token_ms) {
    std::optional<RunRecorder> recorder;
    StreamDecoder decoder(text_->tokenizer);
    ReplyObserver observer;
    observer.on_token = [&](const TokenEvent& event, bool is_text) {
      token_ms.push_back(event.latency_ms);
      if (recorder)
        recorder->AddToken(event.token, is_text ? decoder.Push(event.token) : "", event.latency_ms,
                           *event.trace, event.burst);
    };
    if (!report_path_.empty()) {
      recorder.emplace(chat_->info(), *sensors_);
      observer.on_prompt_step = [&](const StepTrace& step) { recorder->AddStep(step); };
    }
    const SchedulerStatistics before = chat_->scheduler().statistics();
    absl::StatusOr<Reply> reply = chat_->Generate(prompt, settings_, sink, std::move(observer));
    ++settings_.seed;  // Asking again after /clear may give another answer.
    if (!recorder) return reply;
    const SchedulerStatistics after = chat_->scheduler().statistics();
    recorder->SetPrompt(static_cast<int>(prompt.tokens.size()),
                        static_cast<int>(after.cached_tokens - before.cached_tokens));
    recorder->SetDrafts(static_cast<int>(after.drafted_tokens - before.drafted_tokens),
                        static_cast<int>(after.accepted_tokens - before.accepted_tokens));
    report_ = recorder->Finish(report_start_);
    if (!reply.ok()) report_["error"] = std::string{reply.status().message()};
    return reply;
  }

  absl::StatusOr<ReplyParts> Answer(const ChatPrompt& prompt) {
    ReplyPrinter printer(report_file_);
    const auto show = [&printer](const ReplyDelta& delta) {
      RETURN_IF_ERROR(printer.Show(delta.parts));
      return InterruptWatch::Interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
    };
    std::vector<double> token_ms;
    absl::StatusOr<Reply> result = Generate(prompt, show, token_ms);
    if (!result.ok() && CanRedraw()) PrintAside("\n");  // Or the error would erase the reply's last line.
    ASSIGN_OR_RETURN(Reply reply, std::move(result));
    RETURN_IF_ERROR(printer.Finish());
    PrintAside(Summarize(reply.outcome, token_ms, chat_->info()) + "\n");
    if (prompt.grammar && prompt.grammar->must_be_whole &&
        reply.outcome.reason == Outcome::Reason::kTokenLimit)
      spdlog::warn("the reply was cut before the end of its format; raise -n, or leave --stop out");
    return std::move(reply.parts);
  }

  absl::StatusOr<ChatPrompt> EncodeTurn(const std::string& text) const {
    ASSIGN_OR_RETURN(ChatPrompt prompt, Encode(text));
    const int context = chat_->info().config.context;
    if (prompt.tokens.size() <= static_cast<size_t>(context)) return prompt;
    return absl::InvalidArgumentError(
        fmt::format("with this message the chat has {} tokens, but the context holds {}; shorten it, start "
                    "afresh with /clear, or raise --ctx",
                    prompt.tokens.size(), context));
  }

  absl::Status Converse() {
    MessageReader reader;
    if (reader.interactive()) PrintAside(kChatHelp);
    while (true) {
      if (!reader.interactive() && InterruptWatch::Interrupted()) return absl::CancelledError("interrupted");
      InterruptWatch::Reset();
      const absl::StatusOr<std::optional<std::string>> message = reader.Next();
      if (message.ok()) {
        if (!message->has_value()) return absl::OkStatus();
        const absl::string_view word = reader.interactive() ? absl::StripTrailingAsciiWhitespace(**message)
                                                            : absl::StripAsciiWhitespace(**message);
        if (word == "/exit") return absl::OkStatus();
        if (word == "/clear") ClearMessages();
        if (word == "/help") PrintAside(kChatHelp);
        if (word.empty() || word == "/clear" || word == "/help") continue;
        if (reader.interactive() && LooksLikeCommand(**message)) {
          spdlog::error(
              "the commands are /clear, /help and /exit, each alone; to send this as text, put a space "
              "before it");
          continue;
        }
      }
      const auto prompt = message.ok() ? EncodeTurn(**message) : message.status();
      if (prompt.ok()) {
        ASSIGN_OR_RETURN(const ReplyParts reply, Answer(*prompt));
        messages_.push_back({{"role", "user"}, {"content", **message}});
        messages_.push_back({{"role", "assistant"}, {"content", reply.content}});
        if (!reply.reasoning.empty()) messages_.back()["reasoning_content"] = reply.reasoning;
      } else if (reader.interactive() && absl::IsCancelled(prompt.status())) {
        PrintAside("\nTo leave, type /exit or press Ctrl-D.\n");
      } else if (reader.interactive() && absl::IsInvalidArgument(prompt.status())) {
        spdlog::error("{}", std::string{prompt.status().message()});  // The chat goes on without it.
      } else {
        return prompt.status();
      }
    }
  }

  ModelFlags model_;
  std::optional<std::string> prompt_;
  std::optional<std::string> system_;
  std::string file_;
  std::string schema_file_;
  std::string grammar_file_;
  int thinking_budget_ = -1;
  ReplyRules rules_;
  std::string report_path_;
  int max_tokens_ = -1;
  bool raw_ = false;
  SamplingFlags sampling_;
  ReplySettings settings_;  // Of the next reply.

  std::optional<ChatModel> text_;
  std::unique_ptr<Chat> chat_;
  Json messages_;

  Destination report_file_;
  std::unique_ptr<Sensors> sensors_ = OpenSensors();
  Json report_start_;
  Json report_;  // Of the latest reply.
};

}  // namespace

std::unique_ptr<Command> MakeRunCommand() { return std::make_unique<RunCommand>(); }

}  // namespace tandem

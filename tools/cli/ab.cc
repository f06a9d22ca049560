// tandem ab: which of several configurations decodes faster.
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "kernels/base/status.h"
#include "models/text/chat_prompt.h"
#include "runtime/startup/startup.h"
#include "tools/cli/ab.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/report_outputs.h"
#include "tools/measure/ab/judgement.h"
#include "tools/measure/ab/rounds.h"
#include "tools/measure/report/provenance.h"

namespace tandem {
namespace {

constexpr int kMostReplyTokens = 1 << 20;
constexpr char kDefaultPrompt[] = "The history of computing is longer than most people think. It begins";

class AbCommand final : public Command {
 public:
  explicit AbCommand(std::function<Hooks(const RunConfig&)> hooks) : hooks_(std::move(hooks)) {}

  About about() const override {
    return {"ab",
            "Find out which of several configurations decodes faster",
            {"tandem ab model.gguf --html ab.html", "tandem ab model.gguf --arm tp --arm stream",
             "tandem ab model.gguf --scheme tp --arm comm=peer --arm comm=nccl",
             "tandem ab model.gguf --arm dies=cuda:0,1,scheme=tp --arm dies=cuda:0 -n 128 --rounds 20"}};
  }

  void Declare(Flags& flags) override {
    flags
        .Custom(
            "--arm", "K=V,K=V",
            "A scheme, or engine flags without their dashes: one configuration. May be repeated. Default: "
            "one for each scheme",
            [this](std::string_view text) {
              arm_texts_.emplace_back(text);
              return absl::OkStatus();
            })
        .repeatable = true;
    flags.TokenCount("-n,--tokens",
                     fmt::format("Tokens that each arm decodes in a round. Default: {}", experiment_.tokens),
                     1, kMostReplyTokens, &experiment_.tokens);
    flags.Integer(
        "--rounds",
        fmt::format("Rounds, in each of which every arm runs once. Default: {}", experiment_.rounds), 2,
        kMostRounds, &experiment_.rounds);
    flags.Text("-p,--prompt", "TEXT", "The text that the tokens continue. Default: one sentence", &prompt_);
    flags.Path("-f,--file", "Read that text from a file; - is standard input", &file_);
    flags.Switch("--raw",
                 "Where drafts are compared, continue that text too. Default: answer it, as run does", &raw_);
    flags.Switch("--one-at-a-time", "Load each arm for its turn. Default: only if they do not fit together",
                 &experiment_.one_at_a_time);
    outputs_.Declare(flags);
    model_.Declare(flags);
  }

  absl::Status Run() override {
    absl::StatusOr<std::vector<Arm>> arms = ParseArms(arm_texts_, model_.config);
    if (!arms.ok()) return UsageError(std::string{arms.status().message()});
    experiment_.arms = *std::move(arms);
    experiment_.may_add_arm = arm_texts_.empty();
    if (prompt_ && !file_.empty()) return UsageError("give the prompt with -p or with -f, not both");
    if (!file_.empty()) {
      ASSIGN_OR_RETURN(prompt_, ReadPrompt(file_, /*raw=*/!IsChat()));
    }
    if (!model_.chat_template.empty() && !IsChat())
      spdlog::warn("--chat-template has no effect on ab, unless it compares drafts on the reply to a prompt");
    RETURN_IF_ERROR(outputs_.Open({model_.model, file_, model_.chat_template}));
    // Without Validate, as an arm may mend flags that do not go together.
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, OpenCheckpoint(model_.model, ConsoleProgress()));
    RETURN_IF_ERROR(EncodePrompt(checkpoint));

    experiment_.load = [&](const RunConfig& config) {
      Hooks hooks = hooks_(config);
      hooks.scheme_is_asked_for = !arm_texts_.empty();
      return StartEngine(checkpoint, config, ConsoleProgress(), hooks);
    };
    ASSIGN_OR_RETURN(const Findings findings, RunExperiment(experiment_, *OpenSensors()));
    nlohmann::ordered_json report = StartReport("tandem.ab", model_.model, checkpoint, findings.arms[0].info);
    WriteJudgement(experiment_, findings, report);
    RETURN_IF_ERROR(outputs_.Publish(report));
    return CheckSound(findings);
  }

 private:
  // Drafts are judged on a real reply, and a chat model gives one only through its template.
  bool IsChat() const { return (prompt_ || !file_.empty()) && !raw_ && ComparesDrafts(experiment_.arms); }

  absl::StatusOr<std::vector<Token>> Encode(const Tokenizer& tokenizer, const Metadata& metadata) const {
    const std::string text = prompt_.value_or(kDefaultPrompt);
    if (!IsChat()) return tokenizer.Encode(text);
    if (text.empty()) return std::vector<Token>();
    ASSIGN_OR_RETURN(const ChatTemplate chat, LoadChatTemplate(model_.chat_template, metadata));
    nlohmann::ordered_json request;
    request["messages"].push_back({{"role", "user"}, {"content", text}});
    ASSIGN_OR_RETURN(ChatPrompt prompt, PrepareChat(chat, tokenizer, request));
    return std::move(prompt.tokens);
  }

  absl::Status EncodePrompt(const Checkpoint& checkpoint) {
    const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Create(checkpoint.metadata);
    if (!tokenizer.ok() && !prompt_) {
      spdlog::info("auto: token 0 is the prompt ({})", std::string{tokenizer.status().message()});
      experiment_.prompt = {0};
    } else {
      RETURN_IF_ERROR(tokenizer.status());
      ASSIGN_OR_RETURN(experiment_.prompt, Encode(*tokenizer, checkpoint.metadata));
      experiment_.ends_reply = [tokenizer = *tokenizer](Token token) {
        return tokenizer.IsEndOfGeneration(token);
      };
    }
    if (experiment_.prompt.empty()) return absl::InvalidArgumentError("the prompt is empty; give some text");
    if (model_.config.context == 0) {
      spdlog::info("auto: --ctx {} (what the prompt and -n need)",
                   experiment_.prompt.size() + experiment_.tokens);
    }
    return absl::OkStatus();
  }

  std::function<Hooks(const RunConfig&)> hooks_;
  ModelFlags model_;
  std::vector<std::string> arm_texts_;
  std::optional<std::string> prompt_;
  std::string file_;
  bool raw_ = false;
  Experiment experiment_;
  ReportOutputs outputs_;
};

}  // namespace

std::unique_ptr<Command> MakeAbCommand(std::function<Hooks(const RunConfig&)> hooks) {
  return std::make_unique<AbCommand>(std::move(hooks));
}

std::unique_ptr<Command> MakeAbCommand() {
  return MakeAbCommand([](const RunConfig&) { return Hooks(); });
}

}  // namespace tandem

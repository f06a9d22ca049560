// tandem serve: the HTTP server.
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/match.h"
#include "kernels/base/status.h"
#include "tools/cli/command.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/ranks.h"
#include "tools/cli/sampling_flags.h"
#include "tools/serve/server.h"

namespace tandem {
namespace {

constexpr char kKeyVariable[] = "TANDEM_API_KEY";

class ServeCommand final : public Command {
 public:
  About about() const override {
    return {"serve",
            "Serve a model to OpenAI and Ollama clients, and as a chat page",
            {"tandem serve hf:HuggingFaceTB/SmolLM2-135M-Instruct",
             "tandem serve model.gguf --port 11434 --parallel 2 --ctx 16384",
             "TANDEM_API_KEY=secret tandem serve model.gguf --host 0.0.0.0"}};
  }

  void Declare(Flags& flags) override {
    Access& access = options_.access;
    model_.config = Chat::DefaultConfig();
    flags.Text("--host", "ADDRESS", "The address to listen on. Default: 127.0.0.1", &host_);
    flags.Integer("--port", "0 takes a free one. Default: 8080", 0, 65535, &options_.port);
    flags.Custom("--api-key", "KEY", "The key that clients must send. Default: $TANDEM_API_KEY, else none",
                 [&access](std::string_view key) { return access.SetKey(key); });
    flags
        .Custom("--cors", "ORIGIN",
                "Let pages from this origin, or * for all, use the server. May be repeated",
                [&access](std::string_view origin) { return access.AllowOrigin(origin); })
        .repeatable = true;
    flags
        .Custom("--allow-host", "NAME", "Accept this name of a proxy in Host and Origin. May be repeated",
                [&access](std::string_view name) { return access.AllowHost(name); })
        .repeatable = true;
    flags.Integer("--parallel", "Requests that run at once. Default: 4, or fewer if memory is short", 1,
                  RunConfig::kMaxSequences, &model_.config.sequences);
    flags.Integer("--queue", "Requests that may wait for their turn. Default: 64", 0, 1024,
                  &options_.scheduler.queue);
    flags.TokenCount("--cache-tokens",
                     "The KV pool that all requests share. Default: what the spare memory holds", 1,
                     RunConfig::kMaxCacheTokens, &model_.config.cache_tokens.emplace(0));
    flags.Integer(
        "--snapshot-mib",
        "Host memory for prompts that leave the dies. Default: a quarter of what is free, up to 8192 (more "
        "with sliding windows)",
        0, 1 << 20, &snapshot_mib_);
    flags.Real("--client-timeout", "Seconds that a client may stall. Default: 30", 0.1, 3600,
               &client_timeout_s_);
    flags.Text("--alias", "NAME", "The model's name for clients. Default: from its file", &alias_);
    flags.Path("--report-dir", "Save a report of each reply, with its text, in this folder", &report_dir_);
    flags.Switch("--no-record", "Do not time the dies, which the page, the metrics and reports show",
                 &no_record_);
    sampling_.Declare(flags);
    model_.Declare(flags);
  }

  const ModelFlags* shared_model() const override { return &model_; }

  absl::Status Run() override {
    if (host_ == "") return UsageError("--host is empty; give an address such as 127.0.0.1 or 0.0.0.0");
    if (alias_ == "") return UsageError("--alias is empty; give a name");
    RETURN_IF_ERROR(ReadKeyVariable());
    if (!report_dir_.empty()) RETURN_IF_ERROR(ReportFolder::Prepare(report_dir_));
    options_.host = host_.value_or(options_.host);
    options_.limits.timeout = std::chrono::milliseconds(static_cast<int>(client_timeout_s_ * 1000));
    if (snapshot_mib_ >= 0) options_.scheduler.host_bytes = static_cast<size_t>(snapshot_mib_) << 20;
    model_.config.recording = no_record_ ? Recording::kOff : Recording::kOn;
    options_.ranks = JoinedRanks();
    return Serve(options_, [this](const std::string& url) {
      spdlog::info("listening on {} while the model loads", url);
      return Load();
    });
  }

 private:
  absl::Status ReadKeyVariable() {
    const char* key = std::getenv(kKeyVariable);
    if (key == nullptr || options_.access.has_key()) return absl::OkStatus();
    if (*key == '\0') {
      spdlog::warn("{} is empty, so no key is needed", kKeyVariable);
      return absl::OkStatus();
    }
    const absl::Status status = options_.access.SetKey(key);
    return status.ok() ? status
                       : UsageError(fmt::format("{}: {}", kKeyVariable, std::string{status.message()}));
  }

  std::string Name(const Checkpoint& checkpoint) const {
    if (alias_) return *alias_;
    std::string stem = std::filesystem::path(model_.model).stem();
    if (absl::EndsWithIgnoreCase(model_.model, ".gguf")) return stem;
    if (absl::StartsWith(model_.model, "hf:")) return model_.model.substr(3);
    return checkpoint.metadata.String("general.name").value_or(stem);
  }

  absl::StatusOr<LoadedModel> Load() const {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
    absl::StatusOr<ChatTemplate> chat = LoadChatTemplate(model_.chat_template, checkpoint.metadata);
    if (model_.chat_template.empty() && absl::IsNotFound(chat.status())) {
      chat = absl::InvalidArgumentError(
          "the model has no chat template, so it may be a base model; use /v1/completions or a raw prompt, "
          "or "
          "start the server with --chat-template FILE");
      spdlog::warn("{}", std::string{chat.status().message()});
    } else {
      RETURN_IF_ERROR(chat.status());
    }
    ASSIGN_OR_RETURN(ServedModel model, ServedModel::Describe(Name(checkpoint), checkpoint, std::move(chat)));
    ASSIGN_OR_RETURN(model.sampling,
                     sampling_.Settle(checkpoint.metadata, model.tokenizer.vocab_size(),
                                      model.chat_template.ok() ? &*model.chat_template : nullptr));
    model.logit_bias = sampling_.logit_bias;
    model.seed = sampling_.seed;
    model.no_think = sampling_.no_think;
    ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, model_.Load(checkpoint));
    std::unique_ptr<ReportFolder> reports;
    if (!report_dir_.empty()) {
      reports = std::make_unique<ReportFolder>(report_dir_, model_.model, checkpoint, engine->info());
    }
    return LoadedModel{std::move(model), std::move(engine), std::move(reports)};
  }

  ModelFlags model_;
  SamplingFlags sampling_;
  ServerOptions options_;
  std::optional<std::string> host_;
  std::optional<std::string> alias_;
  std::string report_dir_;
  int snapshot_mib_ = -1;
  double client_timeout_s_ = std::chrono::duration<double>(HttpLimits().timeout).count();
  bool no_record_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeServeCommand() { return std::make_unique<ServeCommand>(); }

}  // namespace tandem

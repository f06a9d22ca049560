// tandem score: logits, perplexity and divergence for given tokens.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <optional>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "models/formats/mapped_file.h"
#include "models/spec.h"
#include "models/text/text_file.h"
#include "tools/cli/command.h"
#include "tools/cli/destination.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/score_card.h"

namespace tandem {
namespace {

constexpr int kDefaultWindow = 32768;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files of logits hold floats as they lie in memory");

class ScoreCommand final : public Command {
 public:
  About about() const override {
    return {"score",
            "Measure perplexity, save logits, or compare with saved ones",
            {"tandem score model.gguf -f book.txt", "tandem score f16.gguf -f book.txt --logits f16.bin",
             "tandem score q3.gguf -f book.txt --against f16.bin",
             "tandem score model.gguf --ids 1,2,3 --logits out.bin --prefill 2 --math exact"}};
  }

  void Declare(Flags& flags) override {
    flags.Path("-f,--file", "A text to score; - is standard input", &file_);
    flags.Integers("--ids", "Token ids to score, as they are", 0, INT_MAX, &tokens_);
    flags.Path("--logits", "Save a row of little-endian float32 logits per token", &logits_path_);
    flags.Path("--against", "Compare with logits saved for the same tokens", &saved_path_);
    flags.TokenCount("--prefill",
                     "Prefill this many tokens and decode the rest. Default: 0 ids, all of a text", 0,
                     INT_MAX, &prefill_);
    model_.Declare(flags);
  }

  const ModelFlags* shared_model() const override { return &model_; }

  absl::Status Run() override {
    if (model_.config.leaves_drafts_open()) model_.config.draft = Draft::kOff;  // It generates nothing.
    RETURN_IF_ERROR(CheckUsage());
    std::string text;
    if (!file_.empty()) {
      ASSIGN_OR_RETURN(text, ReadTextFile(file_));
    }
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
    if (!file_.empty()) RETURN_IF_ERROR(Tokenize(text, checkpoint.metadata));
    RETURN_IF_ERROR(CheckTokens(checkpoint));
    RETURN_IF_ERROR(OpenSaved());
    ASSIGN_OR_RETURN(logits_file_,
                     Destination::Open(logits_path_, {model_.model, file_, saved_path_}, logits_bytes()));

    if (model_.config.context == 0 && file_.empty()) model_.config.context = static_cast<int>(tokens_.size());
    ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, model_.Load(checkpoint));
    RETURN_IF_ERROR(ScoreAll(*engine));
    RETURN_IF_ERROR(logits_file_.Commit());
    return logits_file_.PrintBeside(card_.ToString());
  }

 private:
  size_t row_bytes() const { return vocabulary_ * sizeof(float); }
  size_t logits_bytes() const { return tokens_.size() * row_bytes(); }

  absl::Status CheckUsage() const {
    if (file_.empty() == tokens_.empty()) return UsageError("give either -f TEXT or --ids 1,2,3");
    if (!model_.chat_template.empty()) spdlog::warn("--chat-template has no effect on score");
    if (tokens_.empty()) return absl::OkStatus();
    const auto count = static_cast<int>(tokens_.size());
    if (logits_path_.empty() && saved_path_.empty()) return UsageError("--ids needs --logits or --against");
    if (prefill_ > count) {
      return UsageError(absl::StrFormat("--prefill %d is more than the %d ids", prefill_, count));
    }
    if (model_.config.context > 0 && count > model_.config.context) {
      return absl::OutOfRangeError(
          absl::StrFormat("%d ids do not fit the context of %d; raise --ctx", count, model_.config.context));
    }
    return absl::OkStatus();
  }

  absl::Status Tokenize(const std::string& text, const Metadata& metadata) {
    ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Create(metadata));
    ASSIGN_OR_RETURN(opening_, tokenizer.Encode(""));
    ASSIGN_OR_RETURN(tokens_, tokenizer.Encode(text));
    if (prefill_ < 0) prefill_ = INT_MAX;
    if (tokens_.size() >= 2) return absl::OkStatus();
    return absl::InvalidArgumentError(file_ + " has fewer than two tokens, so none can be predicted");
  }

  absl::Status CheckTokens(const Checkpoint& checkpoint) {
    ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(checkpoint));
    vocabulary_ = spec.vocabulary;
    const Token largest = *std::max_element(tokens_.begin(), tokens_.end());
    if (static_cast<size_t>(largest) < vocabulary_) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("token %d is outside the model's vocabulary of %d", largest, vocabulary_));
  }

  absl::Status OpenSaved() {
    if (saved_path_.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(saved_, MappedFile::Open(saved_path_));
    if (saved_->bytes().size() == logits_bytes()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d bytes, but %d rows of %d logits take %d; save it with --logits from the same "
        "text and a model with the same vocabulary",
        saved_path_, saved_->bytes().size(), tokens_.size(), vocabulary_, logits_bytes()));
  }

  // A text that outgrows the context goes in windows, each of which starts afresh.
  absl::Status ScoreAll(Engine& engine) {
    // Logits that are saved and those that they are compared with must have the same windows, so these do not
    // grow with a model's spare memory.
    const int held = engine.info().config.context;
    const size_t context = model_.config.context > 0 ? held : std::min(held, kDefaultWindow);
    if (context <= opening_.size()) return UsageError("--ctx must leave room for a token after BOS");
    if (tokens_.size() > context) {
      spdlog::info("scoring {} tokens in windows of {}, each without those before it", tokens_.size(),
                   context);
    }
    const auto sink = [this](absl::Span<const float> logits) { return TakeRow(logits); };
    while (row_ < tokens_.size()) {
      engine.Truncate(0, 0);
      if (row_ > 0 && !opening_.empty()) RETURN_IF_ERROR(engine.Prefill(0, opening_, 1).status());
      const size_t end = std::min(tokens_.size(), row_ + context - engine.Length(0));
      const size_t prefill_end = std::min<size_t>(end, std::max(prefill_, 0));
      if (row_ < prefill_end) {
        RETURN_IF_ERROR(engine.PrefillAll(0, {&tokens_[row_], prefill_end - row_}, sink));
      }
      while (row_ < end) {
        ASSIGN_OR_RETURN(const auto next, engine.Decode({{0, tokens_[row_]}}, Engine::kAllLogits));
        RETURN_IF_ERROR(sink(next[0].logits));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TakeRow(absl::Span<const float> logits) {
    RETURN_IF_ERROR(logits_file_.Write({reinterpret_cast<const char*>(logits.data()), row_bytes()}));
    if (!file_.empty() && row_ + 1 < tokens_.size()) card_.AddPrediction(logits, tokens_[row_ + 1]);
    if (saved_) {
      const absl::Span<const float> saved(
          reinterpret_cast<const float*>(saved_->bytes().data()) + row_ * vocabulary_, vocabulary_);
      if (!std::all_of(saved.begin(), saved.end(), [](float logit) { return std::isfinite(logit); })) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "row %d of %s is not all numbers; save it again with --logits", row_, saved_path_));
      }
      card_.AddComparison(logits, saved);
    }
    ++row_;
    progress_("scoring logits", row_ * row_bytes(), logits_bytes());
    return absl::OkStatus();
  }

  ModelFlags model_;
  std::string file_;
  std::string logits_path_;
  std::string saved_path_;
  int prefill_ = -1;  // Not given.
  std::vector<Token> tokens_;

  std::vector<Token> opening_;  // BOS, if the model wants texts to start with it.
  size_t vocabulary_ = 0;
  size_t row_ = 0;  // The token whose logits come next.
  Destination logits_file_;
  std::shared_ptr<const MappedFile> saved_;
  ScoreCard card_;
  Progress progress_ = ConsoleProgress();
};

}  // namespace

std::unique_ptr<Command> MakeScoreCommand() { return std::make_unique<ScoreCommand>(); }

}  // namespace tandem

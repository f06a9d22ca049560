#include "models/text/grammar/grammar_compiler.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/quoted.h"
#include "models/text/chat_prompt.h"
#include "models/text/chat_request.h"
#include "models/text/grammar/json_grammar.h"
#include "models/text/grammar/utf8_masks.h"
#include "third_party/xgrammar_deadline.h"
#include "third_party/xgrammar_log.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

constexpr size_t kKeptGrammars = 256;
constexpr size_t kKeptGrammarBytes = size_t{128} << 20;
constexpr int64_t kKeptRuleBytes = int64_t{96} << 20;  // XGrammar's own cache, of which a third is for rules.
constexpr int kMostCompiling = 4;
constexpr int kMostWaiting = 256;

void ReplaceSchemas(Json& node) {
  if (MemberOf(node, "type") == "json_schema") {
    node = {{"type", "grammar"}, {"grammar", JsonRules(std::move(node["json_schema"]))}};
  } else if (node.is_structured()) {
    for (Json& inner : node) ReplaceSchemas(inner);
  }
}

struct Compiled {
  xgrammar::CompiledGrammar grammar;
  std::shared_ptr<const Utf8Masks> utf8;
};

// Follows one reply.
class ReplyMatcher {
 public:
  ReplyMatcher(const Compiled& compiled, std::string field, std::vector<Token> ends, bool end_late)
      : matcher_(compiled.grammar),
        tokens_(compiled.grammar.GetTokenizerInfo()),
        utf8_(compiled.utf8),
        field_(std::move(field)),
        ends_(std::move(ends)),
        end_late_(end_late) {}

  absl::StatusOr<TokenMask> After(absl::Span<const Token> reply) {
    TokenMask mask(tokens_.GetVocabSize());
    try {
      if (!Follow(reply)) return DeadEnd();
      int64_t words = static_cast<int64_t>(mask.words.size());
      DLTensor tensor = {mask.words.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
      matcher_.FillNextTokenBitmask(&tensor);
    } catch (const std::exception& error) {
      return InvalidField(field_, "be simpler; following it failed with " + Quoted(error.what()));
    }
    const std::vector<uint32_t>& whole = utf8_->In(states_.back()).words;
    std::transform(whole.begin(), whole.end(), mask.words.begin(), mask.words.begin(), std::bit_and<>());
    for (const Token end : ends_) mask.Set(end, false);
    const bool goes_on =
        std::any_of(mask.words.begin(), mask.words.end(), [](uint32_t word) { return word != 0; });
    // A thinking budget has run out inside a character, which is finished first.
    if (!goes_on && states_.back() != 0) return utf8_->Finishing(states_.back());
    const bool may_end = matcher_.IsCompleted() && states_.back() == 0 && !ends_.empty();
    for (const Token end : ends_) mask.Set(end, may_end && !(end_late_ && goes_on));
    if (!goes_on && !may_end) return DeadEnd();
    return mask;
  }

 private:
  bool Follow(absl::Span<const Token> reply) {
    const size_t kept =
        std::mismatch(reply_.begin(), reply_.end(), reply.begin(), reply.end()).first - reply_.begin();
    if (kept < reply_.size())
      matcher_.Rollback(static_cast<int>(
          std::count(matched_.begin() + static_cast<ptrdiff_t>(kept), matched_.end(), true)));
    reply_.resize(kept);
    matched_.resize(kept);
    states_.resize(kept + 1);
    for (const Token token : reply.subspan(kept)) {
      const bool matches = matcher_.AcceptToken(token);
      if (!matches && states_.back() == 0) return false;
      matched_.push_back(matches);
      reply_.push_back(token);
      states_.push_back(Utf8Masks::After(states_.back(), tokens_.GetDecodedVocab()[token]));
    }
    return true;
  }

  absl::Status DeadEnd() const {
    return InvalidField(field_,
                        "let each reply that it begins be finished; it demands text that the model has no "
                        "token for, or that 'stop_token_ids' forbids");
  }

  xgrammar::GrammarMatcher matcher_;
  const xgrammar::TokenizerInfo tokens_;
  const std::shared_ptr<const Utf8Masks> utf8_;
  std::vector<Token> reply_;
  std::vector<bool> matched_;  // For each of its tokens. Those that only finish a character may not be.
  std::vector<Utf8Masks::State> states_ = {0};  // Before each of its tokens, and after the last.
  const std::string field_;
  const std::vector<Token> ends_;
  const bool end_late_;
};

}  // namespace

struct GrammarCompiler::Shared {
  Shared(Tokenizer tokenizer, int vocabulary) : tokenizer(std::move(tokenizer)), vocabulary(vocabulary) {}

  // Sorting the vocabulary takes a moment, which a server that never sees a grammar is spared.
  xgrammar::GrammarCompiler& Compiler() {
    std::call_once(sorted, [this] {
      std::vector<std::string> spellings(vocabulary);  // An empty one is never allowed.
      for (Token token = 0; token < vocabulary; ++token) {
        if (IsReplyText(token, tokenizer) && !tokenizer.IsEndOfGeneration(token))
          spellings[token] = tokenizer.Bytes(token);
      }
      const xgrammar::TokenizerInfo info(spellings, xgrammar::VocabType::RAW, vocabulary,
                                         std::vector<int32_t>());
      utf8 = std::make_shared<Utf8Masks>(spellings);
      compiler.emplace(info, /*max_threads=*/1, /*cache_enabled=*/true, kKeptRuleBytes);
    });
    return *compiler;  // NOLINT(bugprone-unchecked-optional-access): set just above.
  }

  const Tokenizer tokenizer;
  const int vocabulary;
  std::once_flag sorted;
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::shared_ptr<const Utf8Masks> utf8;

  std::mutex mutex;
  std::condition_variable turn;
  int compiling = 0;
  int waiting = 0;
  std::list<std::shared_ptr<Task>> kept;  // The latest first.
};

class GrammarCompiler::Task final : public GrammarCompilation {
 public:
  explicit Task(std::string tree) : tree_(std::move(tree)) {}

  const std::string& tree() const { return tree_; }

  size_t bytes() const {
    const std::lock_guard lock(mutex_);
    return tree_.size() + compiled_bytes_;
  }

  // Whether it failed for no fault of the grammar's.
  bool was_crowded_out() const {
    const std::lock_guard lock(mutex_);
    return result_ && absl::IsUnavailable(result_->status());
  }

  bool Wait(std::chrono::milliseconds patience) const override {
    std::unique_lock lock(mutex_);
    const Clock::time_point until = Clock::now() + patience;
    while (!result_ && !(deadline_ && Clock::now() >= *deadline_)) {
      if (Clock::now() >= until) return false;
      changed_.wait_until(lock, std::min(until, deadline_.value_or(until)));
    }
    return true;
  }

  absl::StatusOr<MaskSource> NewReply(const std::string& field, std::vector<Token> ends,
                                      bool end_late) const override {
    const std::lock_guard lock(mutex_);
    if (!result_ || absl::IsDeadlineExceeded(result_->status()))
      return InvalidField(field,
                          absl::StrCat("be simpler: it takes over ", kTimeLimit.count(), " s to compile"));
    if (absl::IsInvalidArgument(result_->status()))
      return InvalidField(field, std::string{result_->status().message()});
    RETURN_IF_ERROR(result_->status());
    // The matcher is made on the thread that first asks, since that can take a while.
    return [grammar = **result_, field, ends = std::move(ends), end_late,
            matcher = std::shared_ptr<ReplyMatcher>()](absl::Span<const Token> reply) mutable {
      if (!matcher) matcher = std::make_shared<ReplyMatcher>(grammar, field, ends, end_late);
      return matcher->After(reply);
    };
  }

  void Run(Shared& shared) {
    std::unique_lock lock(shared.mutex);
    const bool has_turn =
        shared.turn.wait_for(lock, kTimeLimit, [&] { return shared.compiling < kMostCompiling; });
    --shared.waiting;
    if (!has_turn) return End(Crowded());
    ++shared.compiling;
    lock.unlock();
    setpriority(PRIO_PROCESS, static_cast<id_t>(syscall(SYS_gettid)), 10);  // The dies' threads come first.
    End(Compile(shared));
    lock.lock();
    --shared.compiling;
    shared.turn.notify_one();
  }

  static absl::Status Crowded() {
    return absl::UnavailableError("too many grammars are being compiled; try again shortly");
  }

  void End(absl::StatusOr<Compiled> result) {
    const size_t bytes = result.ok() ? result->grammar.MemorySizeBytes() : 0;
    const std::lock_guard lock(mutex_);
    compiled_bytes_ = bytes;
    result_ = std::move(result);
    changed_.notify_all();
  }

 private:
  absl::StatusOr<Compiled> Compile(Shared& shared) {
    const Clock::time_point deadline = Clock::now() + kTimeLimit;
    {
      const std::lock_guard lock(mutex_);
      deadline_ = deadline;
      changed_.notify_all();
    }
    std::string fault;
    try {
      xgrammar::GrammarCompiler& compiler = shared.Compiler();
      const XGrammarDeadline limit(deadline);
      Json tree = Json::parse(tree_);
      ReplaceSchemas(tree);
      xgrammar::CompiledGrammar grammar = compiler.CompileStructuralTag(tree.dump());
      fault = TakeXGrammarWarning();
      if (fault.empty()) return Compiled{std::move(grammar), shared.utf8};
    } catch (const XGrammarDeadline::Passed&) {
      return absl::DeadlineExceededError("");
    } catch (const std::exception& error) {
      fault = error.what();
    }
    return absl::InvalidArgumentError("be valid and enforceable: " + Quoted(fault));
  }

  const std::string tree_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Clock::time_point> deadline_;  // Once it has its turn.
  std::optional<absl::StatusOr<Compiled>> result_;
  size_t compiled_bytes_ = 0;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocabulary)
    : shared_(std::make_shared<Shared>(tokenizer, vocabulary)) {}

std::shared_ptr<GrammarCompilation> GrammarCompiler::Start(const std::string& tree) {
  const std::lock_guard lock(shared_->mutex);
  std::list<std::shared_ptr<Task>>& kept = shared_->kept;
  kept.remove_if([](const auto& task) { return task->was_crowded_out(); });
  const auto known =
      std::find_if(kept.begin(), kept.end(), [&](const auto& task) { return task->tree() == tree; });
  if (known != kept.end()) {
    kept.splice(kept.begin(), kept, known);
    return kept.front();
  }
  size_t count = 0;
  size_t bytes = 0;
  kept.remove_if([&](const auto& task) {
    return ++count >= kKeptGrammars || (bytes += task->bytes()) > kKeptGrammarBytes;
  });
  std::shared_ptr<Task> task = kept.emplace_front(std::make_shared<Task>(tree));
  try {
    if (shared_->waiting == kMostWaiting) throw std::system_error(EAGAIN, std::generic_category());
    std::thread([shared = shared_, task] { task->Run(*shared); }).detach();
    ++shared_->waiting;
  } catch (const std::system_error&) {
    task->End(Task::Crowded());
  }
  return task;
}

}  // namespace tandem

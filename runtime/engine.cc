#include "runtime/engine.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "runtime/dies.h"
#include "runtime/executor.h"
#include "runtime/loader.h"
#include "runtime/plan/memory.h"
#include "runtime/workers.h"

namespace tandem {
namespace {

absl::Status NotANumber() {
  return absl::DataLossError(
      "the model produced logits that are not numbers. Its weights are probably damaged: download or convert "
      "it again. If they are sound, try --math exact");
}

class EngineImpl final : public Engine {
 public:
  EngineImpl(ModelSpec spec, const RunConfig& config, std::vector<std::unique_ptr<Backend>> backends)
      : spec_(std::move(spec)), lengths_(config.sequences), workers_(static_cast<int>(backends.size())) {
    info_.config = config;
    info_.vocabulary = spec_.vocabulary;
    for (auto& backend : backends)
      dies_.push_back(std::make_unique<Executor>(spec_, info_.config, std::move(backend)));
    rewindable_ = std::none_of(spec_.layers.begin(), spec_.layers.end(), [](const Layer& layer) {
      return std::holds_alternative<DeltaNet>(layer.mixer);
    });
  }

  ~EngineImpl() override {
    workers_.RunOnAll([this](int die) {
      dies_[die]->backend().Bind().IgnoreError();
      dies_[die]->Disconnect();
    });
  }

  absl::Status Start(const Progress& progress) {
    RETURN_IF_ERROR(Allocate());
    RETURN_IF_ERROR(Load(progress));
    RETURN_IF_ERROR(WarmUp());
    for (const auto& die : dies_) {
      const Regions<size_t>& bytes = die->program().bytes;
      const size_t link_bytes = die->transport() != nullptr ? die->transport()->device_bytes() : 0;
      const DieUsage& usage = info_.dies.emplace_back(
          DieUsage{die->backend().info(), bytes.weights, bytes.caches, bytes.work + link_bytes});
      info_.bytes_per_token += die->program().bytes_per_token;
      spdlog::info("{}: weights {} MiB, caches {} MiB, work space {} MiB", usage.die.name,
                   usage.weight_bytes >> 20, usage.cache_bytes >> 20, usage.work_bytes >> 20);
    }
    return absl::OkStatus();
  }

  const EngineInfo& info() const override { return info_; }
  int Length(int sequence) const override { return IsSequence(sequence) ? lengths_[sequence] : 0; }

  int Truncate(int sequence, int length) override {
    if (length < Length(sequence) && IsSequence(sequence))
      lengths_[sequence] = rewindable_ ? std::max(length, 0) : 0;
    return Length(sequence);
  }

  absl::StatusOr<Prediction> Prefill(int sequence, absl::Span<const Token> tokens, int candidates) override {
    RETURN_IF_ERROR(CheckCandidates(candidates));
    RETURN_IF_ERROR(CheckAppend(sequence, tokens));
    while (!tokens.empty()) {
      const absl::Span<const Token> chunk = TakeChunk(tokens);
      const bool last = tokens.empty();
      RETURN_IF_ERROR(
          RunChunk(sequence, chunk, last ? std::max(candidates, 1) : 0, last && candidates == kAllLogits));
    }
    return Collect(0, candidates);
  }

  absl::Status PrefillAll(int sequence, absl::Span<const Token> tokens,
                          absl::FunctionRef<absl::Status(absl::Span<const float>)> sink) override {
    RETURN_IF_ERROR(CheckAppend(sequence, tokens));
    while (!tokens.empty()) {
      const absl::Span<const Token> chunk = TakeChunk(tokens);
      RETURN_IF_ERROR(RunChunk(sequence, chunk, 0, false));
      const int size = static_cast<int>(chunk.size());
      for (int first = 0; first < size; first += Capacity::kHeadRows) {
        const int rows = std::min(Capacity::kHeadRows, size - first);
        RETURN_IF_ERROR(OnAllDies([&](int die) { return dies_[die]->FetchLogits(first, rows); }));
        for (int row = 0; row < rows; ++row) {
          ASSIGN_OR_RETURN(const Prediction prediction, Collect(row, kAllLogits));
          RETURN_IF_ERROR(sink(prediction.logits));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Prediction>> Decode(absl::Span<const Next> batch, int candidates) override {
    RETURN_IF_ERROR(CheckCandidates(candidates));
    if (batch.empty()) return absl::InvalidArgumentError("there is no token to decode");
    std::vector<Token> tokens;
    std::vector<RowInfo> rows;
    for (const Next& next : batch) {
      RETURN_IF_ERROR(CheckAppend(next.sequence, {&next.token, 1}));
      if (std::any_of(rows.begin(), rows.end(), [&](RowInfo row) { return row.sequence == next.sequence; })) {
        return absl::InvalidArgumentError(absl::StrCat("sequence ", next.sequence, " is in the batch twice"));
      }
      tokens.push_back(next.token);
      rows.push_back({next.sequence, lengths_[next.sequence]});
    }
    RETURN_IF_ERROR(Run({Phase::kDecode, tokens, rows, std::max(candidates, 1), candidates == kAllLogits}));
    std::vector<Prediction> predictions(batch.size());
    for (size_t row = 0; row < batch.size(); ++row) {
      ASSIGN_OR_RETURN(predictions[row], Collect(static_cast<int>(row), candidates));
    }
    return predictions;
  }

 private:
  // The first die to fail releases the others from their waits, and its error becomes the engine's.
  absl::Status OnAllDies(absl::FunctionRef<absl::Status(int die)> job) {
    RETURN_IF_ERROR(failure_);
    workers_.RunOnAll([&](int die) {
      Backend& backend = dies_[die]->backend();
      absl::Status status = backend.Bind();
      if (status.ok()) status = job(die);
      if (status.ok()) return;
      const std::lock_guard<std::mutex> lock(mutex_);
      failure_.Update(absl::Status(status.code(), absl::StrCat(backend.info().name, ": ", status.message())));
      for (const auto& other : dies_) {
        if (other->transport() != nullptr) other->transport()->Abort();
      }
    });
    return failure_;
  }

  absl::Status Allocate() {
    RunConfig& config = info_.config;
    const Placement placement(spec_, static_cast<int>(dies_.size()));
    std::vector<Backend*> backends;
    std::vector<DieBudget> budgets;
    for (const auto& die : dies_) {
      backends.push_back(&die->backend());
      budgets.push_back({die->backend().info(), &die->backend().footprint()});
    }
    ASSIGN_OR_RETURN(const Capacity capacity, FitCapacity(spec_, placement, config, budgets));
    if (config.context == 0) {
      spdlog::info("auto: --ctx {} (the model's own is {})", capacity.context, spec_.context);
    } else if (config.context > spec_.context) {
      spdlog::warn("the model was trained for {} tokens; expect poor text beyond them", spec_.context);
    }
    config.context = capacity.context;
    config.chunk = capacity.prefill_rows;
    config.kv = capacity.cache_type;

    ASSIGN_OR_RETURN(auto ends,
                     LinkDies(config, backends, spec_.width, std::max(config.chunk, config.sequences)));
    for (size_t die = 0; die < ends.size(); ++die) dies_[die]->Connect(std::move(ends[die]));
    return OnAllDies([&](int die) { return dies_[die]->Allocate(placement, die, capacity); });
  }

  absl::Status Load(const Progress& progress) {
    size_t total = 0;
    size_t done = 0;
    for (const auto& die : dies_) total += BytesToLoad(die->program());
    RETURN_IF_ERROR(OnAllDies([&](int die) {
      return LoadWeights(spec_, dies_[die]->program(), dies_[die]->backend(), [&](size_t bytes) {
        const std::lock_guard<std::mutex> lock(mutex_);
        done += bytes;
        if (progress) progress("loading", done, total);
      });
    }));
    // Last, so that it is still in the page cache and no token waits for the disk.
    PageIn(spec_.embedding);
    return absl::OkStatus();
  }

  // Runs every kind of pass once, so that nothing is loaded or connected later, and records the graphs.
  absl::Status WarmUp() {
    const RunConfig& config = info_.config;
    const bool gpu = config.dies.kind != DieKind::kCpu;
    const std::vector<Token> tokens(RunConfig::kMaxSequences, 0);
    const auto decode_each_batch_size = [&]() -> absl::Status {
      std::vector<RowInfo> rows;
      while (gpu && static_cast<int>(rows.size()) < config.sequences) {
        rows.push_back({static_cast<int>(rows.size()), 0});
        RETURN_IF_ERROR(Run({Phase::kDecode, {tokens.data(), rows.size()}, rows}));
      }
      std::fill(lengths_.begin(), lengths_.end(), 0);
      return absl::OkStatus();
    };
    if (gpu) {
      RETURN_IF_ERROR(OnAllDies([&](int die) { return dies_[die]->WarmUpAlone(); }));
      RETURN_IF_ERROR(RunChunk(0, absl::MakeSpan(tokens).subspan(0, config.chunk), 1, false));
    }
    RETURN_IF_ERROR(decode_each_batch_size());
    RETURN_IF_ERROR(OnAllDies([&](int die) { return dies_[die]->Capture(); }));
    return decode_each_batch_size();
  }

  bool IsSequence(int sequence) const { return sequence >= 0 && sequence < info_.config.sequences; }

  static absl::Status CheckCandidates(int candidates) {
    if (candidates >= 0 && candidates <= kMaxCandidates) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d candidates were asked for; ask for up to %d, or for all logits", candidates, kMaxCandidates));
  }

  absl::Status CheckAppend(int sequence, absl::Span<const Token> tokens) const {
    RETURN_IF_ERROR(failure_);
    if (!IsSequence(sequence)) {
      return absl::InvalidArgumentError(absl::StrFormat("there is no sequence %d; the engine was made for %d",
                                                        sequence, info_.config.sequences));
    }
    if (tokens.empty()) return absl::InvalidArgumentError("the prompt has no tokens; give some text");
    const size_t length = lengths_[sequence] + tokens.size();
    if (length > static_cast<size_t>(info_.config.context)) {
      return absl::OutOfRangeError(
          absl::StrFormat("%d tokens do not fit the context of %d; raise --ctx or shorten the text", length,
                          info_.config.context));
    }
    for (const Token token : tokens) {
      if (token >= 0 && token < spec_.vocabulary) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "token %d is outside the vocabulary; ids run from 0 to %d", token, spec_.vocabulary - 1));
    }
    return absl::OkStatus();
  }

  absl::Span<const Token> TakeChunk(absl::Span<const Token>& tokens) const {
    const absl::Span<const Token> chunk = tokens.subspan(0, info_.config.chunk);
    tokens.remove_prefix(chunk.size());
    return chunk;
  }

  absl::Status RunChunk(int sequence, absl::Span<const Token> chunk, int candidates, bool all_logits) {
    std::vector<RowInfo> rows(chunk.size());
    int position = lengths_[sequence];
    for (RowInfo& row : rows) row = {sequence, position++};
    return Run({Phase::kPrefill, chunk, rows, candidates, all_logits});
  }

  absl::Status Run(const Pass& pass) {
    RETURN_IF_ERROR(OnAllDies([&](int die) { return dies_[die]->Run(pass); }));
    for (const RowInfo& row : pass.rows) lengths_[row.sequence] = row.position + 1;
    return absl::OkStatus();
  }

  // Joins the dies' shares of one row's result.
  absl::StatusOr<Prediction> Collect(int row, int candidates) const {
    Prediction prediction;
    if (candidates == kAllLogits) {
      std::vector<float>& logits = prediction.logits;
      logits.reserve(spec_.vocabulary);
      for (const auto& die : dies_)
        logits.insert(logits.end(), die->Logits(row).begin(), die->Logits(row).end());
      if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
        return NotANumber();
      }
      return prediction;
    }
    std::vector<Candidate>& best = prediction.candidates;
    for (const auto& die : dies_)
      best.insert(best.end(), die->Candidates(row).begin(), die->Candidates(row).end());
    if (!std::all_of(best.begin(), best.end(), [](Candidate one) { return std::isfinite(one.logit); })) {
      return NotANumber();
    }
    const auto end = best.begin() + std::min<ptrdiff_t>(candidates, best.end() - best.begin());
    std::partial_sort(best.begin(), end, best.end(), [](Candidate a, Candidate b) {
      return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
    });
    best.erase(end, best.end());
    return prediction;
  }

  const ModelSpec spec_;
  EngineInfo info_;
  bool rewindable_ = false;
  std::vector<int> lengths_;
  std::vector<std::unique_ptr<Executor>> dies_;
  std::mutex mutex_;  // For what the dies' threads share while a job runs.
  absl::Status failure_;
  Workers workers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Checkpoint& checkpoint, const RunConfig& config,
                                                       const Progress& progress) {
  RETURN_IF_ERROR(Validate(config));
  ASSIGN_OR_RETURN(ModelSpec spec, DescribeModel(checkpoint));
  size_t weight_bytes = 0;
  for (const Weight& weight : spec.weights) weight_bytes += weight.tensor.bytes();
  RunConfig settled = config;
  ASSIGN_OR_RETURN(auto backends, OpenDies(settled, weight_bytes));
  auto engine = std::make_unique<EngineImpl>(std::move(spec), settled, std::move(backends));
  RETURN_IF_ERROR(engine->Start(progress));
  return engine;
}

}  // namespace tandem

#include "runtime/engine.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "runtime/execute/step_plan.h"
#include "runtime/startup/startup.h"
#include "runtime/store/sequence_store.h"

namespace tandem {
namespace {

absl::Status CheckValues(const Engine::Run& run, int vocabulary) {
  if (run.tokens.empty()) return absl::InvalidArgumentError("the prompt has no tokens; give some text");
  if (run.candidates < 0 || run.candidates > Engine::kMaxCandidates) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d candidates were asked for; ask for up to %d, or for all logits", run.candidates,
                        Engine::kMaxCandidates));
  }
  for (const Token token : run.tokens) {
    if (token >= 0 && token < vocabulary) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("token %d is outside the vocabulary; ids run from 0 to %d", token, vocabulary - 1));
  }
  Token previous = -1;
  for (const LogitAdjustment& adjustment : run.adjustments) {
    if (adjustment.token <= previous || adjustment.token >= vocabulary) {
      return absl::InvalidArgumentError(
          absl::StrFormat("an adjustment names token %d; give tokens from 0 to %d, in ascending order",
                          adjustment.token, vocabulary - 1));
    }
    previous = adjustment.token;
  }
  return absl::OkStatus();
}

absl::Status CheckDrafts(const Engine::Run& run, size_t rows, int most_rows, int vocabulary) {
  if (run.drafts == 0) return absl::OkStatus();
  if (most_rows == 0)
    return absl::FailedPreconditionError(
        absl::StrCat("the engine was made without drafts; set ", Option("draft")));
  if (rows > static_cast<size_t>(most_rows)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a step with drafts takes up to %d tokens, not %d", most_rows, rows));
  }
  const size_t drafts = run.drafts;
  if (drafts >= run.tokens.size() || run.draft_masks.size() != (run.mask == nullptr ? 0 : drafts) ||
      run.predict != Engine::Predict::kAfterLast ||
      (!run.draft_adjustments.empty() && run.draft_adjustments.size() != drafts)) {
    return absl::InvalidArgumentError(
        "a run with drafts needs a token before them, Predict::kAfterLast, adjustments for each draft or for "
        "none, and a mask for each if it has one");
  }
  for (const std::vector<LogitAdjustment>& adjustments : run.draft_adjustments)
    RETURN_IF_ERROR(
        CheckValues({run.sequence, run.tokens, run.predict, run.candidates, adjustments}, vocabulary));
  return absl::OkStatus();
}

// Lays the runs end to end, and cuts them into steps of `most_rows`. Notes the run of each output, and
// of each hidden state.
std::vector<StepPlan> PlanSteps(absl::Span<const Engine::Run> runs, const SequenceStore& store, int most_rows,
                                std::vector<size_t>& output_runs, std::vector<size_t>& hidden_runs) {
  std::vector<StepPlan> steps(1);
  for (size_t index = 0; index < runs.size(); ++index) {
    const Engine::Run& run = runs[index];
    int position = store.Length(run.sequence);
    for (absl::Span<const Token> rest = run.tokens; !rest.empty();) {
      StepPlan& step = steps.back().rows < most_rows ? steps.back() : steps.emplace_back();
      const int count = static_cast<int>(std::min<size_t>(rest.size(), most_rows - step.rows));
      step.Add({run.sequence, position, rest.first(count),
                store.Pages(run.sequence).first(CeilDiv(position + count, kPageTokens)), run.drafts > 0});
      position += count;
      rest.remove_prefix(count);
      using Predict = Engine::Predict;
      int wanted = run.predict != Predict::kNothing && rest.empty() ? 1 + run.drafts : 0;
      if (run.predict == Predict::kAfterEach || run.predict == Predict::kHiddenOfEach) wanted = count;
      for (int row = step.rows - wanted; row < step.rows; ++row) {
        if (run.predict == Predict::kHiddenOfLast || run.predict == Predict::kHiddenOfEach) {
          step.hidden.push_back(row);
          hidden_runs.push_back(index);
          continue;
        }
        step.outputs.push_back({row, run.candidates});
        if (run.candidates != Engine::kAllLogits) {
          StepPlan::Output& output = step.outputs.back() = {row, run.candidates, run.adjustments, run.mask};
          const int draft = row - (step.rows - run.drafts);
          if (draft >= 0 && !run.draft_adjustments.empty()) output.adjustments = run.draft_adjustments[draft];
          if (draft >= 0 && !run.draft_masks.empty()) output.mask = &run.draft_masks[draft];
        }
        output_runs.push_back(index);
      }
    }
  }
  return steps;
}

// The dies have only the state after the last step, so a run that was cut is appended in one piece.
absl::Status Append(absl::Span<const StepPlan> steps, SequenceStore& store) {
  const auto append = [&](const StepPlan::Run& run) {
    return store.Drafts(run.sequence) > 0 ? absl::OkStatus() : store.Append(run.sequence, run.tokens);
  };
  StepPlan::Run whole = {steps[0].runs[0].sequence, 0, steps[0].runs[0].tokens.first(0), {}};
  for (const StepPlan& step : steps) {
    for (const StepPlan::Run& run : step.runs) {
      if (run.sequence == whole.sequence) {
        whole.tokens = {whole.tokens.data(), whole.tokens.size() + run.tokens.size()};
      } else {
        RETURN_IF_ERROR(append(whole));
        whole = run;
      }
    }
  }
  return append(whole);
}

CacheShape ShapeOf(const EngineInfo& info) {
  return {info.pages, info.page_bytes, info.state_bytes, Ring{info.window, info.ring_pages},
          info.ring_page_bytes};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Checkpoint& checkpoint, const RunConfig& config,
                                                       const Progress& progress) {
  return StartEngine(checkpoint, config, progress, Hooks());
}

Engine::Engine(std::unique_ptr<StepRunner> dies)
    : dies_(std::move(dies)),
      info_(dies_->info()),
      store_(std::make_unique<SequenceStore>(info_.config.sequences, info_.config.context, ShapeOf(info_),
                                             *dies_)) {}

Engine::~Engine() = default;

int Engine::Length(int sequence) const { return IsSequence(sequence) ? store_->Length(sequence) : 0; }

int Engine::Truncate(int sequence, int length) {
  if (IsSequence(sequence)) store_->Truncate(sequence, length);
  return Length(sequence);
}

absl::Status Engine::Check(absl::Span<const Run> runs) const {
  RETURN_IF_ERROR(dies_->failure());
  if (runs.empty()) return absl::InvalidArgumentError("there is no token to decode");
  if (store_->verifying())
    return absl::FailedPreconditionError("the last step's drafts are still open; call Accept or Truncate");
  size_t rows = 0;
  for (const Run& run : runs) rows += run.tokens.size();
  std::bitset<RunConfig::kMaxSequences> seen;
  int pages = 0;
  for (const Run& run : runs) {
    if (!IsSequence(run.sequence)) {
      return absl::InvalidArgumentError(absl::StrFormat("there is no sequence %d; the engine was made for %d",
                                                        run.sequence, info_.config.sequences));
    }
    if (seen[run.sequence])
      return absl::InvalidArgumentError(absl::StrCat("sequence ", run.sequence, " is in the batch twice"));
    seen[run.sequence] = true;
    const size_t length = Length(run.sequence) + run.tokens.size();
    if (length > static_cast<size_t>(info_.config.context)) {
      return absl::OutOfRangeError(absl::StrCat(length, " tokens do not fit the context of ",
                                                info_.config.context, "; raise ", Option("ctx"),
                                                " or shorten the text"));
    }
    RETURN_IF_ERROR(CheckValues(run, info_.vocabulary));
    RETURN_IF_ERROR(CheckDrafts(run, rows, most_draft_rows(), info_.vocabulary));
    pages += store_->MissingPages(run.sequence, static_cast<int>(length));
  }
  if (pages <= store_->cache().available()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the KV pool is full; truncate a sequence, or raise ", Option("cache-tokens")));
}

absl::Status Engine::Step(absl::Span<const Run> runs, Sink sink, absl::FunctionRef<bool()> go_on) {
  RETURN_IF_ERROR(Check(runs));
  for (const Run& run : runs)
    RETURN_IF_ERROR(
        store_->Reserve(run.sequence, Length(run.sequence) + static_cast<int>(run.tokens.size())));
  for (const Run& run : runs) {
    if (run.drafts > 0) RETURN_IF_ERROR(store_->BeginVerify(run.sequence, run.tokens, run.drafts));
  }
  std::vector<size_t> output_runs;
  std::vector<size_t> hidden_runs;
  const std::vector<StepPlan> steps = PlanSteps(
      runs, *store_, std::max(info_.config.chunk, info_.config.sequences), output_runs, hidden_runs);

  dies_->BeginTrace();
  auto output_run = output_runs.begin();
  auto hidden_run = hidden_runs.begin();
  for (size_t first = 0, end = 0; end < steps.size() && (first == 0 || go_on()); first = end) {
    for (++end; end < steps.size() && !steps[end - 1].has_results();) ++end;
    ASSIGN_OR_RETURN(const size_t done, dies_->Run(absl::MakeSpan(steps).subspan(first, end - first), go_on));
    RETURN_IF_ERROR(Append(absl::MakeSpan(steps).subspan(first, done), *store_));
    if (first + done < end) break;
    RETURN_IF_ERROR(dies_->Predict(steps[end - 1], [&](Prediction prediction) {
      const size_t run = prediction.hidden.empty() ? *output_run++ : *hidden_run++;
      return sink(run, std::move(prediction));
    }));
  }
  return absl::OkStatus();
}

absl::Status Engine::Accept(int sequence, int drafts) {
  RETURN_IF_ERROR(dies_->failure());
  const int open = store_->Drafts(sequence);
  if (open > 0 && drafts >= 0 && drafts <= open) return store_->Accept(sequence, drafts);
  return absl::InvalidArgumentError(
      absl::StrFormat("sequence %d has %d drafts open, so %d cannot be accepted", sequence, open, drafts));
}

absl::StatusOr<std::vector<Prediction>> Engine::PredictDrafts(const Run& run, int count) {
  if (info_.config.draft != Draft::kMtp)
    return absl::FailedPreconditionError(
        absl::StrCat("the engine was made without ", Option("draft"), " mtp"));
  if (run.tokens.size() != 1 || count < 1 || count >= kMaxBatchRows)
    return absl::InvalidArgumentError(
        absl::StrCat("give one token, and ask for 1 to ", kMaxBatchRows - 1, " drafts after it"));
  const std::vector<Token> tokens(count, run.tokens[0]);  // The last draft is not run.
  RETURN_IF_ERROR(Check({{run.sequence, tokens, run.predict, run.candidates, run.adjustments}}));
  RETURN_IF_ERROR(store_->Reserve(run.sequence, Length(run.sequence) + count));

  std::vector<Prediction> predictions;
  for (Token token = run.tokens[0]; static_cast<int>(predictions.size()) < count;) {
    const int position = Length(run.sequence) + static_cast<int>(predictions.size());
    StepPlan step;
    step.Add(
        {run.sequence, position, {&token, 1}, store_->Pages(run.sequence).first(position / kPageTokens + 1)});
    step.outputs.push_back({0, run.candidates});
    if (run.candidates != kAllLogits) step.outputs[0].adjustments = run.adjustments;
    RETURN_IF_ERROR(dies_->RunMtp(step, /*follows_draft=*/!predictions.empty()));
    RETURN_IF_ERROR(dies_->Predict(step, [&](Prediction prediction) {
      predictions.push_back(std::move(prediction));
      return absl::OkStatus();
    }));
    const std::vector<float>& logits = predictions.back().logits;
    token = logits.empty()
                ? predictions.back().candidates[0].token
                : static_cast<Token>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  }
  return predictions;
}

int Engine::most_draft_rows() const {
  static_assert(RunConfig::kMaxDraftTokens == kMaxBatchRows - 1);
  const RunConfig& config = info_.config;
  return config.drafts() ? std::min(std::max(config.chunk, config.sequences), kMaxBatchRows) : 0;
}

absl::StatusOr<Prediction> Engine::Prefill(int sequence, absl::Span<const Token> tokens, int candidates) {
  Prediction next;
  RETURN_IF_ERROR(
      Step({{sequence, tokens, Predict::kAfterLast, candidates}}, [&](size_t, Prediction prediction) {
        next = std::move(prediction);
        return absl::OkStatus();
      }));
  return next;
}

absl::Status Engine::PrefillAll(int sequence, absl::Span<const Token> tokens,
                                absl::FunctionRef<absl::Status(absl::Span<const float>)> sink) {
  return Step({{sequence, tokens, Predict::kAfterEach, kAllLogits}},
              [&](size_t, const Prediction& prediction) { return sink(prediction.logits); });
}

absl::StatusOr<std::vector<Prediction>> Engine::Decode(absl::Span<const Next> batch, int candidates) {
  std::vector<Run> runs;
  runs.reserve(batch.size());
  for (const Next& next : batch) {
    runs.push_back({next.sequence,
                    {&next.token, 1},
                    Predict::kAfterLast,
                    next.all_logits ? kAllLogits : candidates,
                    next.adjustments});
  }
  std::vector<Prediction> predictions(batch.size());
  RETURN_IF_ERROR(Step(runs, [&](size_t run, Prediction prediction) {
    predictions[run] = std::move(prediction);
    return absl::OkStatus();
  }));
  return predictions;
}

const StepTrace& Engine::trace() { return dies_->trace(); }

absl::Status Engine::failure() const { return dies_->failure(); }

}  // namespace tandem

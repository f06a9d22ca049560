#include "runtime/generate/draft_budget.h"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

constexpr double kDraftMemory = 0.95;   // What is left of a draft's weight after each later one.
constexpr double kRecordMemory = 0.98;  // Likewise, over all requests.
constexpr double kLeastGain = 1.05;     // A smaller one may be noise.
constexpr double kNewTimingShare = 0.3;

// A costly drafter that is not used has a trial in so many steps. Spare trials come in every step, until two
// in a row are wrong. They grow back slowly, which bounds their cost.
constexpr int kTrialInterval = 32;
constexpr double kSpareTrialsPerStep = 1.0 / 64;

// A first step is often slow, so the quicker of two counts.
constexpr int kPlainSamples = 2;
constexpr int kPlainLifetime = 64;  // In steps.

// A cost is forgotten after so many steps, so that one slow step does not end drafting for good. One that
// its rows can explain is kept for so many times what its step lost, so that timing it again loses little.
// Rows beyond those that have been timed are taken to be nearly free, so they are tried where their drafts
// are likely enough.
constexpr double kCostLifetime = 256;
constexpr double kLifetimePerLoss = 128;
constexpr double kMostRowCost = 1.5;
constexpr double kUntriedRowCost = 0.03;

}  // namespace

void DraftRecord::Note(bool right) {
  right_ = right_ * kRecordMemory + (right ? 1 : 0);
  tried_ = tried_ * kRecordMemory + 1;
  wrong_in_a_row_ = right ? 0 : std::min(wrong_in_a_row_ + 1, 2);
}

std::optional<size_t> DraftRecord::ChooseTrial(size_t unused) {
  spare_trials_ = std::min(spare_trials_ + kSpareTrialsPerStep, kMostSpareTrials);
  if (unused == 0) return std::nullopt;
  unused_steps_ = (unused_steps_ + 1) % kTrialInterval;
  if (unused_steps_ != 0) {
    if (wrong_in_a_row_ == 2 || spare_trials_ < 1) return std::nullopt;
    --spare_trials_;
  }
  return trials_++ % unused;
}

void Acceptance::NoteDrafts(size_t position, absl::Span<const Token> drafts) {
  position_ = position;
  drafts_.assign(drafts.begin(), drafts.end());
}

void Acceptance::NoteText(absl::Span<const Token> text, DraftRecord& record) {
  for (size_t i = 0; i < drafts_.size() && position_ + i < text.size(); ++i) {
    const bool right = drafts_[i] == text[position_ + i];
    right_ = right_ * kDraftMemory + (right ? 1 : 0);
    tried_ = tried_ * kDraftMemory + 1;
    record_weight_ *= kDraftMemory;
    record.Note(right);
    if (!right) break;
  }
  drafts_.clear();
}

double DraftBudget::Cost(int runs, int extra) const {
  int below = 0;
  double below_cost = 1;
  for (int rows = 1; rows < kMaxBatchRows && below < extra; ++rows) {
    const Timing& timing = costs_[runs][rows];
    if (steps_ >= timing.expiry) continue;
    if (rows >= extra) return below_cost + (timing.value - below_cost) * (extra - below) / (rows - below);
    below = rows;
    below_cost = timing.value;
  }
  return below_cost + kUntriedRowCost * (extra - below);
}

// The tokens to be expected for the time of a plain step.
double DraftBudget::Rate(absl::Span<const Offer> offers, absl::Span<const int> counts) const {
  const int runs = static_cast<int>(offers.size());
  int drafts = 0;
  double tokens = runs;
  for (int run = 0; run < runs; ++run) {
    drafts += counts[run];
    double reached = 1;
    for (int right = 0; right < counts[run]; ++right) tokens += reached *= offers[run].chance;
  }
  return tokens / Cost(runs, drafts);
}

// Adds the likeliest draft, time after time, and keeps the best rate on the way.
std::vector<int> DraftBudget::Share(absl::Span<const Offer> offers) const {
  std::vector<int> counts(offers.size());
  std::vector<int> best = counts;
  int rows = static_cast<int>(offers.size());
  if (rows >= most_rows_) return best;
  if (const Timing& plain = plain_[offers.size()];
      adapts_ && (plain.samples < kPlainSamples || steps_ >= plain.expiry))
    return best;

  const auto next_chance = [&](size_t run) {
    return counts[run] < offers[run].drafts ? std::pow(offers[run].chance, counts[run] + 1) : -1;
  };
  for (double best_rate = kLeastGain * static_cast<double>(offers.size()); rows < most_rows_; ++rows) {
    size_t likeliest = 0;
    for (size_t run = 1; run < offers.size(); ++run) {
      if (next_chance(run) > next_chance(likeliest)) likeliest = run;
    }
    if (next_chance(likeliest) < 0) break;
    ++counts[likeliest];
    if (const double rate = Rate(offers, counts); rate > best_rate) {
      best_rate = rate;
      best = counts;
    }
  }
  return adapts_ ? best : counts;
}

void DraftBudget::Spent(int runs, int rows, int tokens, double ms) {
  ++steps_;
  if (runs >= kMaxBatchRows || rows > kMaxBatchRows) return;
  Timing& plain = plain_[runs];
  const auto blend = [](double old, double sample) {
    return old + kNewTimingShare * (std::min(sample, 2 * old) - old);
  };
  if (rows == runs) {
    const double value = plain.samples < kPlainSamples ? std::min(plain.value, ms) : blend(plain.value, ms);
    plain = {plain.value > 0 ? value : ms, std::min(plain.samples + 1, kPlainSamples),
             steps_ + kPlainLifetime};
  } else if (plain.value > 0) {
    Timing& cost = costs_[runs][rows - runs];
    const double sample = std::max(1.0, ms / plain.value);
    const bool is_explained = sample <= 1 + kMostRowCost * (rows - runs);
    const double loss = sample - static_cast<double>(tokens) / runs;
    const double lifetime = std::max(kCostLifetime, is_explained ? kLifetimePerLoss * loss : 0);
    cost = {steps_ < cost.expiry ? blend(cost.value, sample) : sample, 1,
            steps_ + static_cast<int64_t>(lifetime)};
  }
}

}  // namespace tandem

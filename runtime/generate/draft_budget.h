// Decides how many drafts a step verifies, from their measured cost and acceptance. See docs/drafts.md.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kernels/ops.h"

namespace tandem {

// How the drafts of all requests have fared. It outlives them, since few replies are long enough to tell.
class DraftRecord {
 public:
  void Note(bool right);
  double chance() const { return right_ / tried_; }

  // Once a step, with the number of its runs whose costly drafter goes unused. Which of those, if any, is to
  // make a trial: a draft that no step verifies.
  std::optional<size_t> ChooseTrial(size_t unused);

 private:
  static constexpr double kMostSpareTrials = 16;

  double right_ = 1;  // Both fade.
  double tried_ = 2;
  int wrong_in_a_row_ = 0;
  int unused_steps_ = 0;  // Since the last regular trial.
  size_t trials_ = 0;
  double spare_trials_ = kMostSpareTrials;
};

// The chance that one request's next draft is right, if those before it were. It starts at the record's.
// Drafts are held against the tokens that came, whether or not a step verified them, so a drafter that is not
// used can still prove itself.
class Acceptance {
 public:
  void NoteDrafts(size_t position, absl::Span<const Token> drafts);
  void NoteText(absl::Span<const Token> text, DraftRecord& record);
  double chance(const DraftRecord& record) const {
    return (right_ + record_weight_ * record.chance()) / (tried_ + record_weight_);
  }

 private:
  size_t position_ = 0;
  std::vector<Token> drafts_;
  double right_ = 0;  // All three fade.
  double tried_ = 0;
  double record_weight_ = 8;  // In drafts.
};

class DraftBudget {
 public:
  // One for each run of a step without prompts.
  struct Offer {
    int drafts = 0;  // The most.
    double chance = 0;
  };

  // Unless it `adapts`, every draft is taken that there is room for.
  DraftBudget(int most_rows, bool adapts) : most_rows_(most_rows), adapts_(adapts) {}

  // The drafts to take of each offer.
  std::vector<int> Share(absl::Span<const Offer> offers) const;

  // A step without prompts gave `tokens` and took this long, with all that its drafts needed before and
  // after.
  void Spent(int runs, int rows, int tokens, double ms);

  // A new request may lie at another depth, so plain steps are timed afresh.
  void NotePrompt() { plain_ = {}; }

 private:
  struct Timing {
    double value = 0;
    int samples = 0;
    int64_t expiry = 0;  // A count of steps.
  };

  // Of a step with `extra` rows besides one for each run, in plain steps.
  double Cost(int runs, int extra) const;
  double Rate(absl::Span<const Offer> offers, absl::Span<const int> counts) const;

  const int most_rows_;
  const bool adapts_;
  int64_t steps_ = 0;
  std::array<Timing, kMaxBatchRows> plain_ = {};                             // In ms, by runs.
  std::array<std::array<Timing, kMaxBatchRows>, kMaxBatchRows> costs_ = {};  // By runs and extra rows.
};

}  // namespace tandem

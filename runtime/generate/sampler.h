// Chooses each token of a reply from the model's prediction.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/token.h"
#include "runtime/engine.h"

namespace tandem {

// The steps apply in the order of the fields.
struct SamplerConfig {
  static constexpr int kUsualWindow = 64;

  std::map<Token, float> logit_bias;  // Added to a token's logit. Minus infinity bans the token.

  // If set, the penalties fall on tokens among this many latest, the prompt's too. If not, the repeat penalty
  // falls on the latest kUsualWindow, and the other two on all of the reply and none of the prompt.
  std::optional<int> penalty_window;
  double repeat_penalty = 1;     // Divides a positive logit, and multiplies a negative one.
  double presence_penalty = 0;   // Subtracted once.
  double frequency_penalty = 0;  // Subtracted for each occurrence.

  int top_k = 40;            // Keeps this many best tokens. 0: all.
  double temperature = 0.7;  // 0 takes the best token.
  double top_p = 0.95;       // Keeps the fewest best tokens that have this share of the probability.
  double min_p = 0;          // Drops tokens less likely than this fraction of the best.

  uint64_t seed = 0;
  bool repeatable = false;  // Someone chose the seed, so no clock may have a say in how steps round.
};

// Of equal logits the lower token counts as better. A seed gives the same tokens from candidates as from
// full logits, and with any standard library.
class Sampler {
 public:
  // An error names the setting that is out of range.
  static absl::StatusOr<Sampler> Create(SamplerConfig config, int vocabulary);

  // Tells the penalties of the prompt, before the first Sample. Tokens that are `spared` do not count.
  void Observe(absl::Span<const Token> prompt, const std::function<bool(Token)>& spared = {});

  // What to ask the Engine for next: a number of candidates or Engine::kAllLogits, and Next::adjustments.
  // Those are valid until the next Sample.
  int candidates() const;
  absl::Span<const LogitAdjustment> adjustments() const { return adjustments_; }

  // What adjustments() would be after each of `drafts` in turn. Empty if they never change.
  std::vector<std::vector<LogitAdjustment>> AdjustmentsAfter(absl::Span<const Token> drafts) const;

  // Takes the model's own logits, or at least candidates() candidates that were picked after adjustments().
  // Of logits, only those that `mask` allows count; candidates must have been picked under it.
  Token Sample(const Prediction& prediction, const TokenMask* mask = nullptr);

 private:
  struct Occurrences {
    int in_window = 0;
    int in_reply = 0;
  };

  Sampler(SamplerConfig config, int vocabulary);

  size_t WindowSize() const { return config_.penalty_window.value_or(SamplerConfig::kUsualWindow); }
  int KeptCount() const;
  void Count(Token token, bool generated);
  void Readjust(Token token);
  void Gather(const Prediction& prediction, const TokenMask* mask);
  Token Draw();

  SamplerConfig config_;
  int vocabulary_;
  bool penalizes_;
  std::mt19937_64 random_;
  std::deque<Token> window_;
  std::map<Token, Occurrences> occurrences_;
  std::vector<LogitAdjustment> adjustments_;  // In order of token. Each changes something.
  std::vector<Candidate> pool_;               // Those still in the running, in order of token.
  std::vector<uint64_t> weights_;             // Of pool_.
};

}  // namespace tandem

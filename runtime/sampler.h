// Chooses each token of a reply from the model's prediction.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/token.h"
#include "runtime/engine.h"

namespace tandem {

// The steps apply in the order of the fields.
struct SamplerConfig {
  std::map<Token, float> logit_bias;  // Added to a token's logit. Minus infinity bans the token.

  int penalty_window = 64;       // The penalties fall on tokens among this many latest.
  double repeat_penalty = 1;     // Divides a positive logit, and multiplies a negative one.
  double presence_penalty = 0;   // Subtracted once.
  double frequency_penalty = 0;  // Subtracted for each occurrence.

  int top_k = 40;            // Keeps this many best tokens. 0: all.
  double temperature = 0.7;  // 0 takes the best token.
  double top_p = 0.95;       // Keeps the fewest best tokens that have this share of the probability.
  double min_p = 0.05;       // Drops tokens less likely than this fraction of the best.

  uint64_t seed = 0;
};

// Of equal logits the lower token counts as better. A seed gives the same tokens from candidates as from
// full logits, and with any standard library.
class Sampler {
 public:
  // An error names the setting that is out of range.
  static absl::StatusOr<Sampler> Create(SamplerConfig config, int vocabulary);

  // Tells the penalties of tokens that Sample did not choose, such as a prompt's.
  void Observe(absl::Span<const Token> tokens);

  // What to ask the Engine for next: the fewest candidates that are sure to give the same token as full
  // logits would, or Engine::kAllLogits.
  int candidates() const;

  // Takes full logits, or at least candidates() candidates. Observes the token that it returns.
  Token Sample(const Prediction& prediction);

 private:
  Sampler(SamplerConfig config, int vocabulary);

  int KeptCount() const;
  float Adjusted(Token token, float logit) const;
  void Gather(const Prediction& prediction);
  Token Draw();

  SamplerConfig config_;
  int vocabulary_;
  std::mt19937_64 random_;
  std::deque<Token> window_;
  std::map<Token, int> occurrences_;  // In window_.
  std::vector<Candidate> pool_;       // Those still in the running, in order of token.
  std::vector<uint64_t> weights_;     // Of pool_.
};

}  // namespace tandem

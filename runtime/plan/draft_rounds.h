// What a token costs over many rounds of drafts. See docs/drafts.md.
#pragma once

#include <vector>

namespace tandem {

struct RoundTimes {
  std::vector<double> step_us;  // By rows, up to the most that a step with drafts takes.
  double draft_us = 0;          // To make one.
  double copy_us = 0;           // Of a recurrent state: once before drafts, and once after a wrong one.
  bool replays = false;  // Whether a wrong draft makes all tokens since the last whole round run again.
};

// The mean, if each step has as many of `drafts` as there is room for, and each is right by `chance`.
double UsPerToken(const RoundTimes& times, int drafts, double chance);

}  // namespace tandem

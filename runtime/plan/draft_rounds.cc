#include "runtime/plan/draft_rounds.h"

#include <algorithm>

namespace tandem {

// From one step without replayed rows to the next. Those rows only grow in between, so one pass in their
// order gives the chance of reaching each number.
double UsPerToken(const RoundTimes& times, int drafts, double chance) {
  const int most_rows = static_cast<int>(times.step_us.size()) - 1;
  std::vector<double> reached(most_rows);  // By replayed rows.
  reached[0] = 1;
  double us = 0;
  double tokens = 0;
  for (int replayed = 0; replayed < most_rows; ++replayed) {
    const int count = std::min(drafts, most_rows - replayed - 1);
    double share = reached[replayed];
    us += share *
          (times.step_us[replayed + 1 + count] + count * times.draft_us + (count > 0 ? times.copy_us : 0));
    tokens += share;
    for (int right = 0; right < count; ++right) {
      us += share * (1 - chance) * times.copy_us;
      if (times.replays) reached[replayed + right + 1] += share * (1 - chance);
      tokens += share *= chance;
    }
  }
  return us / tokens;
}

}  // namespace tandem

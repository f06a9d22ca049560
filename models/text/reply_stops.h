// Ends a stream of text before a stop string.
#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// Of stop strings that overlap in the text, the first to be complete counts, and of those the longest. So the
// result does not depend on how the text is cut.
class StopFilter {
 public:
  // Leaves out those that are empty or not valid UTF-8, so that valid text is only cut between characters.
  explicit StopFilter(std::vector<std::string> stops);

  // The text that is now known to lie before any stop string.
  std::string Push(std::string_view text);

  // What was held back as the possible start of one.
  std::string Finish() { return Release(0); }

  bool stopped() const { return stopped_; }

 private:
  // Knuth, Morris and Pratt's search.
  struct Search {
    std::string stop;
    std::vector<size_t> fallback;  // [n]: the longest proper prefix that the first n bytes also end with.
    size_t matched = 0;

    size_t After(size_t length, char byte) const;
  };

  std::string Release(size_t kept_bytes);

  std::vector<Search> searches_;
  std::deque<char> held_;
  bool stopped_ = false;
};

}  // namespace tandem

#include "models/text/reply_stops.h"

#include <algorithm>
#include <utility>

#include "models/text/utf8.h"

namespace tandem {

size_t StopFilter::Search::After(size_t length, char byte) const {
  while (length > 0 && stop[length] != byte) length = fallback[length];
  return stop[length] == byte ? length + 1 : 0;
}

StopFilter::StopFilter(std::vector<std::string> stops) {
  for (std::string& stop : stops) {
    if (stop.empty() || ValidUtf8Bytes(stop) < stop.size()) continue;
    Search& search = searches_.emplace_back();
    search.stop = std::move(stop);
    search.fallback.resize(search.stop.size());
    for (size_t length = 2; length < search.stop.size(); ++length)
      search.fallback[length] = search.After(search.fallback[length - 1], search.stop[length - 1]);
  }
}

std::string StopFilter::Push(std::string_view text) {
  if (stopped_) return "";
  for (const char byte : text) {
    held_.push_back(byte);
    size_t complete = 0;
    for (Search& search : searches_) {
      search.matched = search.After(search.matched, byte);
      if (search.matched == search.stop.size()) complete = std::max(complete, search.matched);
    }
    if (complete > 0) {
      stopped_ = true;
      held_.resize(held_.size() - complete);
      return Release(0);
    }
  }
  size_t longest = 0;
  for (const Search& search : searches_) longest = std::max(longest, search.matched);
  return Release(longest);
}

std::string StopFilter::Release(size_t kept_bytes) {
  const auto end = held_.end() - static_cast<ptrdiff_t>(kept_bytes);
  std::string text(held_.begin(), end);
  held_.erase(held_.begin(), end);
  return text;
}

}  // namespace tandem

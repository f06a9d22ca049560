#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <thread>
#include <vector>

namespace tandem {

// Calls work(begin, end) for even pieces of `count`, at once: one for each processor, or `most` if fewer.
template <typename Work>
void InParallel(int64_t count, int64_t most, Work work) {
  if (most <= 1) return work(0, count);
  const int64_t pieces = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, most);
  // A piece for which no thread can be started is done here, by `get`.
  std::vector<std::future<void>> helpers;
  for (int64_t i = 1; i < pieces; ++i) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work, count * i / pieces,
                                 count * (i + 1) / pieces));
  }
  work(0, count / pieces);
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace tandem

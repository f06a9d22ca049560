// What the transports of CPU dies do with the floats of an exchange.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/ops.h"

namespace tandem {

// Runs of a fixed length, which compilers vectorise at -O2.
inline void AddFloats(const float* __restrict part, size_t count, float* __restrict sum) {
  constexpr size_t kRun = 8;
  size_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    for (size_t j = 0; j < kRun; ++j) sum[i + j] += part[i + j];
  }
  for (; i < count; ++i) sum[i] += part[i];
}

// Calls visit(data, floats) on the memory of floats [begin, end) of a message, in order.
template <typename Visit>
void ForEachRun(const Message& message, int rows, size_t begin, size_t end, const Visit& visit) {
  size_t start = 0;
  for (int i = 0; i < message.segment_count; ++i) {
    const Message::Segment& piece = message.segments[i];
    const size_t width = piece.width;
    const size_t stop = start + piece.runs(rows) * width;
    while (begin < std::min(stop, end)) {
      const size_t column = (begin - start) % width;
      const size_t floats = std::min(width - column, end - begin);
      visit(piece.data + (begin - start) / width * piece.pitch + column, floats);
      begin += floats;
    }
    start = stop;
  }
}

}  // namespace tandem

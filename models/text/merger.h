// The loop that BPE and SentencePiece share: join the best adjacent pair until none is left.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/base/token.h"

namespace tandem {

// A linked list of symbols and a heap of candidate pairs, so n symbols take O(n log n) time. Reusing one
// Merger for many words reuses its memory.
class Merger {
 public:
  // Bytes [begin, end) of the word.
  struct Symbol {
    uint32_t begin;
    uint32_t end;
    Token token;
  };

  // The lowest cost is joined first, and the leftmost on a tie.
  struct Merge {
    float cost;
    Token token;
  };

  // Appends a symbol to the word.
  void Add(uint32_t bytes, Token token) {
    const uint32_t begin = nodes_.empty() ? 0 : nodes_.back().symbol.end;
    const int index = static_cast<int>(nodes_.size());
    nodes_.push_back({{begin, begin + bytes, token}, index - 1, index + 1});
  }

  // Joins symbols as `find(left, right) -> optional<Merge>` allows, calls `emit(symbol)` for each that is
  // left, and starts a new word.
  template <typename Find, typename Emit>
  void Run(const Find& find, const Emit& emit) {
    const int count = static_cast<int>(nodes_.size());
    const auto propose = [&](int left) {
      if (left < 0 || nodes_[left].next == count) return;
      const Symbol& right = nodes_[nodes_[left].next].symbol;
      if (const std::optional<Merge> merge = find(nodes_[left].symbol, right)) {
        heap_.push_back({*merge, left, right.end});
        std::push_heap(heap_.begin(), heap_.end());
      }
    };
    for (int left = 0; left < count; ++left) propose(left);
    while (!heap_.empty()) {
      std::pop_heap(heap_.begin(), heap_.end());
      const Pair pair = heap_.back();
      heap_.pop_back();
      Node& left = nodes_[pair.left];
      // Stale: either symbol has been joined to another since the pair was proposed.
      if (left.next == count || nodes_[left.next].symbol.end != pair.end) continue;
      Node& right = nodes_[left.next];
      left.symbol = {left.symbol.begin, pair.end, pair.merge.token};
      left.next = right.next;
      right.next = count;
      if (left.next != count) nodes_[left.next].previous = pair.left;
      propose(left.previous);
      propose(pair.left);
    }
    for (int i = 0; i < count; i = nodes_[i].next) emit(nodes_[i].symbol);
    nodes_.clear();
  }

 private:
  struct Node {
    Symbol symbol;
    int previous;
    int next;
  };

  struct Pair {
    Merge merge;
    int left;
    uint32_t end;

    bool operator<(const Pair& other) const {
      return std::tie(merge.cost, left) > std::tie(other.merge.cost, other.left);
    }
  };

  std::vector<Node> nodes_;
  std::vector<Pair> heap_;
};

}  // namespace tandem

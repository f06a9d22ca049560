// Where a sequence lives in a die's caches, as the copies that save, restore or duplicate it.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/plan/program.h"

namespace tandem {

struct Move {
  void* to;
  const void* from;
  size_t bytes;
};

// One sequence's recurrent state on this die. `saved` is that long.
size_t StateBytes(const Program& program);
std::vector<Move> SaveState(const Program& program, int sequence, std::byte* saved);
std::vector<Move> RestoreState(const Program& program, int sequence, const std::byte* saved);

// At least the first `length` positions of the KV cache, from one sequence to another.
std::vector<Move> CopyCache(const Program& program, int from, int to, int length);

}  // namespace tandem

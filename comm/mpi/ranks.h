// Which process has each die.
#pragma once

#include <algorithm>
#include <vector>

namespace tandem {

class World;

// Dies are numbered through all ranks, in order. By default they are all this process's.
struct Ranks {
  World* world = nullptr;
  std::vector<int> of_die = {};
  int own = 0;

  bool IsOwn(int die) const { return of_die.empty() || of_die[die] == own; }
  int FirstDie(int rank) const {
    return static_cast<int>(std::lower_bound(of_die.begin(), of_die.end(), rank) - of_die.begin());
  }
  int first_own() const { return FirstDie(own); }

  // How many of `count` dies from `first` on are this process's.
  int OwnAmong(int first, int count) const {
    int found = 0;
    for (int die = first; die < first + count; ++die) found += IsOwn(die) ? 1 : 0;
    return found;
  }
};

}  // namespace tandem

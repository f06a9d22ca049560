#include "runtime/stall.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

std::string Place(int layer) { return layer == kNoLayer ? "the head" : absl::StrCat("layer ", layer); }

std::string Barrier(const Leg& leg) {
  return absl::StrCat("barrier ", leg.barrier,
                      leg.label.kind == OpKind::kAllReduce ? " (a sum of " : " (a message of ",
                      Place(leg.label.layer), ")");
}

const Leg* LegOf(const Whereabouts& die) {
  return die.leg && *die.leg < die.legs.size() ? &die.legs[*die.leg] : nullptr;
}

bool HasReached(const Whereabouts& die, uint64_t passes, int barrier) {
  if (die.passes != passes) return die.passes > passes;
  if (!die.leg) return false;
  const absl::Span<const Leg> entered = die.legs.subspan(0, *die.leg + 1);
  return std::any_of(entered.begin(), entered.end(), [&](const Leg& leg) { return leg.barrier == barrier; });
}

// The dies that have not come to the exchange that `waiter` is in.
std::vector<int> Awaited(absl::Span<const Whereabouts> dies, int waiter, int group_size) {
  const Leg* leg = LegOf(dies[waiter]);
  std::vector<int> awaited;
  if (leg == nullptr || !leg->is_exchange()) return awaited;
  const int end = leg->peer + (leg->label.kind == OpKind::kAllReduce ? group_size : 1);
  for (int die = leg->peer; die < end; ++die) {
    if (die != waiter && !HasReached(dies[die], dies[waiter].passes, leg->barrier)) awaited.push_back(die);
  }
  return awaited;
}

}  // namespace

std::string DescribeStall(absl::Span<const Whereabouts> dies, int group_size) {
  const int count = static_cast<int>(dies.size());
  for (int waiter = 0; waiter < count; ++waiter) {
    std::vector<std::string> names;
    bool unsure = false;
    for (const int die : Awaited(dies, waiter, group_size)) {
      if (!Awaited(dies, die, group_size).empty()) continue;  // It only passes a stall on.
      names.push_back(dies[die].name);
      unsure |= !dies[die].leg && die >= group_size && count > 2;
    }
    if (names.empty()) continue;
    return absl::StrCat(absl::StrJoin(names, " or "), unsure ? ", or a stage before it," : "",
                        " did not reach ", Barrier(*LegOf(dies[waiter])));
  }
  for (const Whereabouts& die : dies) {
    const Leg* leg = LegOf(die);
    if (leg == nullptr) continue;
    return absl::StrCat(die.name, " did not get past ",
                        leg->is_exchange() ? Barrier(*leg) : Place(leg->label.layer));
  }
  return "";
}

std::vector<std::string> DescribeCpuStalls(int layers) {
  std::vector<std::string> faults;
  for (int layer = kNoLayer; layer < layers; ++layer)
    faults.push_back(absl::StrCat("in ", Place(layer), ", ", kCpuStalled));
  return faults;
}

}  // namespace tandem

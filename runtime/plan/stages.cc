#include "runtime/plan/stages.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/functional/function_ref.h"

namespace tandem {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

struct Split {
  double cost = kNever;
  std::vector<int> layers;
};

// The split of least cost, where `extend` gives the cost of the stages so far and one more.
Split Cheapest(const std::vector<double>& bytes, const std::vector<double>& room,
               absl::FunctionRef<double(double cost, double bytes, double room)> extend) {
  const int layers = static_cast<int>(bytes.size()) - 1;
  std::vector<double> before(bytes.size() + 1);
  std::partial_sum(bytes.begin(), bytes.end(), before.begin() + 1);

  std::vector<Split> best = {{0, {}}};  // By the number of layers that the stages so far have.
  for (size_t stage = 0; stage < room.size(); ++stage) {
    const int head = stage + 1 == room.size() ? 1 : 0;
    std::vector<Split> next(layers + 1);
    for (int end = 0; end <= layers; ++end) {
      int chosen = 0;
      for (int begin = 0; begin <= end && begin < static_cast<int>(best.size()); ++begin) {
        const double cost = extend(best[begin].cost, before[end + head] - before[begin], room[stage]);
        if (cost > next[end].cost) continue;
        next[end].cost = cost;
        chosen = begin;
      }
      next[end].layers = best[chosen].layers;
      next[end].layers.push_back(end - chosen);
    }
    best = std::move(next);
  }
  return best[layers];
}

}  // namespace

std::vector<int> SplitByShares(int layers, const std::vector<double>& shares) {
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<int> counts;
  double so_far = 0;
  int begin = 0;
  for (const double share : shares) {
    so_far += share;
    const int end = static_cast<int>(std::lround(so_far / total * layers));
    counts.push_back(end - begin);
    begin = end;
  }
  return counts;
}

std::vector<int> SplitByRoom(const std::vector<double>& bytes, const std::vector<double>& room) {
  const double fullest = Cheapest(bytes, room, [](double cost, double used, double free) {
                           return std::max(cost, used / free);
                         }).cost;
  // This sum is least where every stage is equally full.
  return Cheapest(bytes, room,
                  [&](double cost, double used, double free) {
                    return used / free > fullest ? kNever : cost + used * used / free;
                  })
      .layers;
}

}  // namespace tandem

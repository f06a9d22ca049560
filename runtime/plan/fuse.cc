#include "runtime/plan/lower.h"

namespace tandem {
namespace {

// Null if the op cannot carry an exchange.
template <typename AnyOp>
auto BarrierField(AnyOp& op) -> decltype(&std::get<ProjectOp>(op).barrier) {
  if (auto* project = std::get_if<ProjectOp>(&op)) return &project->barrier;
  if (auto* down = std::get_if<ExpertsDownOp>(&op)) return &down->barrier;
  return nullptr;
}

const float* OutputOf(const Op& op) {
  if (const auto* project = std::get_if<ProjectOp>(&op)) return project->targets[0].out;
  if (const auto* down = std::get_if<ExpertsDownOp>(&op)) return down->out;
  return nullptr;
}

}  // namespace

std::vector<Op> FoldExchanges(const std::vector<Op>& ops) {
  std::vector<Op> folded;
  for (const Op& op : ops) {
    const auto* sum = std::get_if<AllReduceOp>(&op);
    if (sum != nullptr && !folded.empty() && OutputOf(folded.back()) == sum->x && !IsBarrier(folded.back())) {
      *BarrierField(folded.back()) = sum->barrier;
    } else {
      folded.push_back(op);
    }
  }
  return folded;
}

bool IsBarrier(const Op& op) {
  const int* barrier = BarrierField(op);
  return std::holds_alternative<AllReduceOp>(op) || (barrier != nullptr && *barrier != kNoBarrier);
}

}  // namespace tandem

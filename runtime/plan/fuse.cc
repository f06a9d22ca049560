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

bool Feeds(const Op& op, const Op& next) {
  const auto* sum = std::get_if<AllReduceOp>(&next);
  return sum != nullptr && OutputOf(op) == sum->x && !IsBarrier(op);
}

Op FromRow(Op product, size_t first) {
  const auto skip = [first](auto*& buffer, size_t width) { buffer += buffer != nullptr ? first * width : 0; };
  if (auto* project = std::get_if<ProjectOp>(&product)) {
    ProjectOp::Target& target = project->targets[0];
    skip(project->input.x, target.matrix.cols);
    skip(project->input.gate, target.matrix.cols);
    skip(target.out, target.matrix.rows);
    return product;
  }
  auto& down = std::get<ExpertsDownOp>(product);
  const size_t used = down.used;
  skip(down.choices, used);
  skip(down.gate, used * down.down.cols);
  skip(down.up, used * down.down.cols);
  skip(down.shared_gate, down.shared_down.cols);
  skip(down.shared_up, down.shared_down.cols);
  skip(down.shared_logit, 1);
  skip(down.out, down.down.rows);
  return product;
}

std::vector<Op> FoldExchanges(const std::vector<Op>& ops) {
  std::vector<Op> folded;
  for (const Op& op : ops) {
    if (!folded.empty() && Feeds(folded.back(), op)) {
      *BarrierField(folded.back()) = std::get<AllReduceOp>(op).barrier;
    } else {
      folded.push_back(op);
    }
  }
  return folded;
}

bool IsBarrier(const Op& op) { return BarrierOf(op) != kNoBarrier; }

int BarrierOf(const Op& op) {
  if (const auto* sum = std::get_if<AllReduceOp>(&op)) return sum->barrier;
  if (const auto* send = std::get_if<SendOp>(&op)) return send->barrier;
  if (const auto* receive = std::get_if<ReceiveOp>(&op)) return receive->barrier;
  const int* barrier = BarrierField(op);
  return barrier != nullptr ? *barrier : kNoBarrier;
}

}  // namespace tandem

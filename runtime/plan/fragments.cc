#include "runtime/plan/fragments.h"

#include <algorithm>

#include "runtime/plan/host_lowering.h"
#include "runtime/plan/lower.h"

namespace tandem {
namespace {

// An allowance. On an H100 or H200 a graph of a few kernels takes 100 to 117 KiB.
constexpr size_t kGraphBytes = size_t{128} << 10;

}  // namespace

std::vector<FragmentOps> CutIntoFragments(absl::Span<const Op> ops, Graphs graphs) {
  std::vector<FragmentOps> fragments(1);
  const auto is_cut = [&](const Op& op) {
    return graphs == Graphs::kFragments ? IsBarrier(op) : HostLayerOf(op) != kAbsent;
  };
  for (size_t i = 0; i < ops.size(); ++i) {
    const bool eager = is_cut(ops[i]) && IsExchange(ops[i]);
    if (eager || (i > 0 && is_cut(ops[i - 1]))) fragments.push_back({{}, i, eager});
    FragmentOps& fragment = fragments.back();
    fragment.ops = ops.subspan(fragment.first, i + 1 - fragment.first);
  }
  return fragments;
}

size_t FragmentBytes(const Program& program, Graphs graphs) {
  if (graphs == Graphs::kOff) return 0;
  const auto further_graphs = [&](absl::Span<const Op> ops) {
    const std::vector<FragmentOps> fragments = CutIntoFragments(ops, graphs);
    return std::count_if(fragments.begin() + 1, fragments.end(),
                         [](const FragmentOps& fragment) { return !fragment.eager; });
  };
  return kGraphBytes * (program.capacity.decode_rows() * further_graphs(program.decode) +
                        program.capacity.short_rows() * further_graphs(program.short_layers));
}

}  // namespace tandem

#include "runtime/trace/marks.h"

#include <optional>
#include <utility>

#include "runtime/plan/host_lowering.h"
#include "runtime/plan/lower.h"

namespace tandem {
namespace {

Interval ExchangeInterval(const Op& op, Label label, int first_of_group) {
  if (HostLayerOf(op) != kAbsent) return {label};
  if (const auto* send = std::get_if<SendOp>(&op)) return {label, send->barrier, send->to};
  if (const auto* receive = std::get_if<ReceiveOp>(&op)) return {label, receive->barrier, receive->from};
  return {label, BarrierOf(op), first_of_group};
}

// A product with none of its rows on this die may launch no kernel, nor does a memset.
bool TimesItself(const Op& op) {
  if (IsBarrier(op)) return !IsExchange(op);
  return WeightBytes(op) > 0 || std::holds_alternative<AttentionOp>(op) ||
         std::holds_alternative<DeltaOp>(op) || std::holds_alternative<CandidatesOp>(op);
}

}  // namespace

MarkLayout LayOutMarks(absl::Span<const Op> ops, absl::Span<const Label> labels, int first_of_group,
                       Timing timing) {
  MarkLayout layout;
  std::vector<Interval>& intervals = layout.intervals;
  bool open = false;  // The last interval ends at the next mark.
  const auto mark = [&] {
    if (open) intervals.back().end = layout.marks;
    open = false;
    return layout.marks++;
  };
  const auto begin = [&](const Interval& interval) {
    intervals.push_back(interval);
    intervals.back().begin = layout.marks - 1;
    open = true;
  };

  std::optional<int> opened;
  const Label* next_label = labels.data();
  for (const Op& op : ops) {
    MarkLayout::OpMarks& marks = layout.ops.emplace_back();
    Interval interval = {*next_label++};
    marks.layer = interval.label.layer;
    if (IsExchange(op)) {
      interval = ExchangeInterval(op, interval.label, first_of_group);
    } else if (timing == Timing::kByOps) {
      interval.weight_bytes = WeightBytes(op);
    } else if (timing == Timing::kBarriers && interval.label.layer != kNoLayer) {
      interval.label.kind = OpKind::kWholeLayer;
      if (open && intervals.back().label.kind == OpKind::kWholeLayer &&
          intervals.back().label.layer == interval.label.layer)
        continue;
    }
    if (timing == Timing::kByOps && TimesItself(op)) {
      marks.own = mark();
      marks.opens_layer = std::exchange(opened, marks.layer) != marks.layer;
      interval.timed_by_op = true;
      begin(interval);
      mark();
    } else {
      if (open || intervals.empty()) marks.before = mark();
      begin(interval);
    }
    if (IsBarrier(op) && !IsExchange(op)) begin(ExchangeInterval(op, *next_label++, first_of_group));
  }
  if (open) layout.last = mark();
  return layout;
}

}  // namespace tandem

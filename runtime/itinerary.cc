#include "runtime/itinerary.h"

#include <optional>
#include <utility>

#include "runtime/plan/lower.h"

namespace tandem {
namespace {

Leg ExchangeLeg(const Op& op, Label label, int first_of_group) {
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

Itinerary MakeItinerary(absl::Span<const Op> ops, absl::Span<const Label> labels, int first_of_group,
                        Timing timing) {
  Itinerary itinerary;
  std::vector<Leg>& legs = itinerary.legs;
  bool open = false;  // The last leg ends at the next mark.
  const auto mark = [&] {
    if (open) legs.back().end = itinerary.marks;
    open = false;
    return itinerary.marks++;
  };
  const auto begin = [&](const Leg& leg) {
    legs.push_back(leg);
    legs.back().begin = itinerary.marks - 1;
    open = true;
  };

  std::optional<int> opened;
  const Label* next_label = labels.data();
  for (const Op& op : ops) {
    Itinerary::OpMarks& marks = itinerary.ops.emplace_back();
    Leg leg = {*next_label++};
    marks.layer = leg.label.layer;
    if (IsExchange(op)) {
      leg = ExchangeLeg(op, leg.label, first_of_group);
    } else if (timing == Timing::kByOps) {
      leg.weight_bytes = WeightBytes(op);
    } else if (timing == Timing::kBarriers && leg.label.layer != kNoLayer) {
      leg.label.kind = OpKind::kPrefill;
      if (open && legs.back().label.kind == OpKind::kPrefill && legs.back().label.layer == leg.label.layer)
        continue;
    }
    if (timing == Timing::kByOps && TimesItself(op)) {
      marks.own = mark();
      marks.opens_layer = std::exchange(opened, marks.layer) != marks.layer;
      leg.timed_by_op = true;
      begin(leg);
      mark();
    } else {
      if (open || legs.empty()) marks.before = mark();
      begin(leg);
    }
    if (IsBarrier(op) && !IsExchange(op)) begin(ExchangeLeg(op, *next_label++, first_of_group));
  }
  if (open) itinerary.last = mark();
  return itinerary;
}

}  // namespace tandem

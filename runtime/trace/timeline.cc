#include "runtime/trace/timeline.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <tuple>

namespace tandem {
namespace {

constexpr double kMsPerNs = 1e-6;

// In nanoseconds since the die's own first reading.
struct Exchange {
  double begin = 0;
  double end = 0;
  double* transfer = nullptr;  // The part of it that was no waiting.

  double length() const { return end - begin; }
};

// The start of die `to` lies `shift` after that of `from`.
struct Tie {
  int from = 0;
  int to = 0;
  double shift = 0;
  double certainty = 0;
};

// Books the time of a die or of the host from its start on, in nanoseconds of the shared axis.
class Lane {
 public:
  Lane(DieTrace& trace, int layers, double scale) : trace_(trace), scale_(scale) {
    trace.by_kind = {};
    trace.by_layer.assign(layers, {});
    trace.spans.clear();
    trace.compute_ms = trace.transfer_ms = trace.wait_ms = trace.barrier_ms = 0;
    trace.barriers = 0;
  }

  // Returns the milliseconds that this has added.
  double Spend(double until, Activity activity, Label label) {
    const double ms = std::max(until - now_, 0.0) * scale_;
    if (ms == 0) return ms;
    (activity == Activity::kCompute    ? trace_.compute_ms
     : activity == Activity::kTransfer ? trace_.transfer_ms
                                       : trace_.wait_ms) += ms;
    trace_.by_kind[static_cast<int>(label.kind)].ms += ms;
    if (label.layer != kNoLayer) trace_.by_layer[label.layer].ms += ms;
    if (label.kind != OpKind::kLaunch)
      trace_.spans.push_back({now_ * scale_, until * scale_, activity, label.kind, label.layer});
    now_ = until;
    return ms;
  }

  void Count(Label label, size_t weight_bytes) {
    const OpCost one = {1, 0, weight_bytes};
    trace_.by_kind[static_cast<int>(label.kind)] += one;
    if (label.layer != kNoLayer) trace_.by_layer[label.layer] += one;
  }

 private:
  DieTrace& trace_;
  const double scale_;
  double now_ = 0;
};

struct HostOp {
  double begin;
  double end;
  Label label;
  size_t weight_bytes;
};

// Where the threads of several dies work at once, the time is booked once.
void BookHost(std::vector<HostOp>& ops, Lane lane, double total) {
  std::sort(ops.begin(), ops.end(), [](const HostOp& a, const HostOp& b) { return a.begin < b.begin; });
  for (const HostOp& op : ops) {
    lane.Spend(op.begin, Activity::kWait, {OpKind::kIdle});
    lane.Spend(op.end, Activity::kCompute, op.label);
    lane.Count(op.label, op.weight_bytes);
  }
  lane.Spend(total, Activity::kWait, {OpKind::kIdle});
}

class Analysis {
 public:
  explicit Analysis(absl::Span<const DieLog* const> logs) : logs_(logs), transfers_(logs.size()) {
    for (int die = 0; die < dies(); ++die) ListExchanges(die);
    for (const auto& [channel, own] : channels_) {
      const auto [kind, peer, die] = channel;
      if (kind == OpKind::kAllReduce && die == peer) MatchSums(die);
      if (kind == OpKind::kSend) TieMessages(die, peer);
    }
    Align();
    for (const auto& [channel, own] : channels_) {
      const auto [kind, peer, die] = channel;
      if (kind == OpKind::kSend) SplitMessages(die, peer);
    }
  }

  void Book(int layers, StepTrace& trace) const {
    double total = 0;
    for (int die = 0; die < dies(); ++die) {
      if (!logs_[die]->empty()) total = std::max(total, starts_[die] + Since(die, logs_[die]->back().end));
    }
    // A hair less, so that rounding cannot carry a sum past it.
    const double scale = total > 0 ? std::min(kMsPerNs, trace.ms * (1 - 1e-9) / total) : kMsPerNs;
    trace.dies.resize(dies());
    std::vector<HostOp> host_ops;
    bool has_host = false;
    for (int die = 0; die < dies(); ++die) {
      BookDie(die, layers, total, scale, trace.dies[die], host_ops);
      has_host |= trace.dies[die].by_kind[static_cast<int>(OpKind::kFromHost)].count > 0;
    }
    if (!has_host) return trace.host.reset();
    if (!trace.host) trace.host.emplace();
    BookHost(host_ops, Lane(*trace.host, layers, scale), total);
  }

 private:
  using Channel = std::tuple<OpKind, int, int>;  // With Interval::peer, and the die itself.

  int dies() const { return static_cast<int>(logs_.size()); }

  double Since(int die, uint64_t time) const {
    return static_cast<double>(static_cast<int64_t>(time - logs_[die]->front().begin));
  }

  void ListExchanges(int die) {
    transfers_[die].resize(logs_[die]->size());
    double* transfer = transfers_[die].data();
    auto channel = channels_.end();
    for (const TimedInterval& timed : *logs_[die]) {
      if (timed.interval->is_exchange()) {
        const Channel key = {timed.interval->label.kind, timed.interval->peer, die};
        if (channel == channels_.end() || channel->first != key) channel = channels_.try_emplace(key).first;
        const Exchange exchange = {Since(die, timed.begin), Since(die, timed.end), transfer};
        *transfer = exchange.length();
        channel->second.push_back(exchange);
      }
      ++transfer;
    }
  }

  absl::Span<const Exchange> Find(OpKind kind, int peer, int die) const {
    const auto found = channels_.find({kind, peer, die});
    return found != channels_.end() ? absl::MakeConstSpan(found->second) : absl::Span<const Exchange>();
  }

  // The last die to arrive waits for nobody, so the shortest stay is the transfer. All leave together.
  void MatchSums(int first) {
    const absl::Span<const Exchange> own = Find(OpKind::kAllReduce, first, first);
    std::vector<absl::Span<const Exchange>> group = {own};
    std::vector<double> shifts(own.size());
    for (int die = first + 1; die < dies(); ++die) {
      const absl::Span<const Exchange> other = Find(OpKind::kAllReduce, first, die);
      if (other.size() != own.size()) break;
      group.push_back(other);
      for (size_t i = 0; i < own.size(); ++i) shifts[i] = own[i].end - other[i].end;
      const auto median = shifts.begin() + static_cast<ptrdiff_t>(shifts.size() / 2);
      std::nth_element(shifts.begin(), median, shifts.end());
      ties_.push_back({first, die, *median, std::numeric_limits<double>::infinity()});
    }
    for (size_t i = 0; i < own.size(); ++i) {
      double shortest = own[i].length();
      for (const auto& member : group) shortest = std::min(shortest, member[i].length());
      for (const auto& member : group) *member[i].transfer = shortest;
    }
  }

  // No receive ends before its send has begun, and one that was waiting ends when its send does. So the
  // message that allows the least slack is the surest. A long receive alone proves nothing: its die may have
  // been held up afterwards.
  void TieMessages(int from, int to) {
    const absl::Span<const Exchange> sends = Find(OpKind::kSend, to, from);
    const absl::Span<const Exchange> receives = Find(OpKind::kReceive, from, to);
    std::optional<Tie> best;
    for (size_t i = 0; i < std::min(sends.size(), receives.size()); ++i) {
      const double transfer = std::min(sends[i].length(), receives[i].length());
      const double shift = sends[i].begin + transfer - receives[i].end;
      if (!best || shift > best->shift) best = Tie{from, to, shift, receives[i].length() - sends[i].length()};
    }
    if (best) ties_.push_back(*best);
  }

  // Grows the set of aligned dies along the surest ties, and puts the earliest start at 0.
  void Align() {
    std::sort(ties_.begin(), ties_.end(),
              [](const Tie& a, const Tie& b) { return a.certainty > b.certainty; });
    starts_.assign(dies(), 0);
    std::vector<bool> aligned(dies());
    if (!ties_.empty()) aligned[ties_[0].from] = true;
    const auto extends = [&](const Tie& tie) { return aligned[tie.from] != aligned[tie.to]; };
    for (auto tie = ties_.begin();
         (tie = std::find_if(ties_.begin(), ties_.end(), extends)) != ties_.end();) {
      if (aligned[tie->from]) {
        starts_[tie->to] = starts_[tie->from] + tie->shift;
      } else {
        starts_[tie->from] = starts_[tie->to] - tie->shift;
      }
      aligned[tie->from] = aligned[tie->to] = true;
    }
    const double earliest = *std::min_element(starts_.begin(), starts_.end());
    for (double& start : starts_) start -= earliest;
  }

  // As for a sum, unless the message was sent before its receiver came: then neither waited.
  void SplitMessages(int from, int to) {
    const absl::Span<const Exchange> sends = Find(OpKind::kSend, to, from);
    const absl::Span<const Exchange> receives = Find(OpKind::kReceive, from, to);
    for (size_t i = 0; i < std::min(sends.size(), receives.size()); ++i) {
      if (starts_[from] + sends[i].end < starts_[to] + receives[i].begin) continue;
      *sends[i].transfer = *receives[i].transfer = std::min(sends[i].length(), receives[i].length());
    }
  }

  void BookDie(int die, int layers, double total, double scale, DieTrace& trace,
               std::vector<HostOp>& host_ops) const {
    Lane lane(trace, layers, scale);
    const auto at = [&](uint64_t time) { return std::min(total, starts_[die] + Since(die, time)); };
    double sending = 0, sent = 0;  // To the host.

    const double* next_transfer = transfers_[die].data();
    for (const TimedInterval& timed : *logs_[die]) {
      const Label label = timed.interval->label;
      const double transfer = *next_transfer++;
      if (timed.starts_step) {
        lane.Spend(at(timed.begin), Activity::kWait, {OpKind::kIdle});
      } else {
        lane.Spend(at(timed.begin), Activity::kCompute, {OpKind::kLaunch, label.layer});
      }
      const double end = at(timed.end);
      if (timed.interval->is_exchange()) {
        ++trace.barriers;
        trace.barrier_ms += lane.Spend(end - std::max(transfer, 0.0), Activity::kWait, label);
        trace.barrier_ms += lane.Spend(end, Activity::kTransfer, label);
      } else if (label.kind == OpKind::kToHost) {
        sending = at(timed.begin);
        lane.Spend(sent = end, Activity::kTransfer, label);
      } else if (label.kind == OpKind::kFromHost) {
        if (const HostTimes& host = timed.host; host.end > 0) {
          // A die that was held up reads its clock long after the host has begun.
          const double start = std::max(sending, std::min(sent, end - static_cast<double>(host.end)));
          const auto after = [&](uint64_t ns) { return std::min(end, start + static_cast<double>(ns)); };
          host_ops.push_back({after(host.up_begin),
                              after(host.down_begin),
                              {OpKind::kExpertsUp, label.layer},
                              host.up_bytes});
          host_ops.push_back({after(host.down_begin),
                              after(host.end),
                              {OpKind::kExpertsDown, label.layer},
                              host.down_bytes});
          lane.Spend(after(host.end), Activity::kWait, label);
        }
        lane.Spend(end, Activity::kTransfer, label);
      } else {
        lane.Spend(end, Activity::kCompute, label);
      }
      lane.Count(label, timed.interval->weight_bytes);
    }
    lane.Spend(total, Activity::kWait, {OpKind::kIdle});
  }

  const absl::Span<const DieLog* const> logs_;
  std::vector<std::vector<double>> transfers_;  // For each interval of each log.
  std::map<Channel, std::vector<Exchange>> channels_;
  std::vector<Tie> ties_;
  std::vector<double> starts_;  // Of each die, on the shared axis.
};

}  // namespace

void Analyze(absl::Span<const DieLog* const> logs, int layers, StepTrace& trace) {
  Analysis(logs).Book(layers, trace);
}

}  // namespace tandem

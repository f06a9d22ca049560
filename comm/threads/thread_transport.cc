#include "comm/threads/thread_transport.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "comm/floats.h"
#include "kernels/base/option.h"
#include "kernels/base/signal.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

constexpr uint32_t kSlots = 2;
constexpr size_t kHostSlotFloats = 8192;

size_t SumFloats(const LinkShape& shape) {
  return shape.group_size > 1 ? static_cast<size_t>(shape.width) * shape.max_rows : 0;
}

size_t SlotFloats(Comm comm, size_t largest_exchange) {
  return comm == Comm::kHost ? std::min(largest_exchange, kHostSlotFloats) : largest_exchange;
}

// Whether a count that wraps has come to `target`.
bool Reached(uint32_t count, uint32_t target) { return static_cast<int32_t>(count - target) >= 0; }

// What one die offers to others. Part n goes in slot n % 2, once part n - 2 has been read.
struct Ring {
  struct Slot {
    std::vector<float> floats;
    size_t exchange_floats = 0;  // Of the whole exchange that this is a piece of.
  };

  // Pages are touched only when an exchange needs them.
  void Reserve(size_t floats) {
    slot_floats = floats;
    for (Slot& slot : slots) slot.floats.reserve(floats);
  }

  alignas(64) std::atomic<uint32_t> posted = kFirstCount;
  size_t slot_floats = 0;
  Slot slots[kSlots];
  // For messages. In a sum, each die's post of piece n + 1 tells the others that it has read piece n.
  alignas(64) std::atomic<uint32_t> acknowledged = kFirstCount;
};

struct Link {
  Link(Comm comm, const LinkShape& shape, absl::Duration timeout)
      : shape(shape), timeout(timeout), sums(shape.dies) {
    for (Ring& ring : sums) ring.Reserve(SlotFloats(comm, SumFloats(shape)));
    for (const Route& route : shape.routes) {
      routes[{route.from, route.to}].Reserve(SlotFloats(comm, shape.message_floats));
    }
  }

  LinkShape shape;
  absl::Duration timeout;
  std::vector<Ring> sums;  // Per die.
  std::map<std::pair<int, int>, Ring> routes;
  Signal changed;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Link> link, int die) : link_(std::move(link)), die_(die) {}

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    patience_ = link_->timeout * TimeoutsFor(step.rows, step.rows_ahead);
    if (Health().ok()) failure_ = Sum(op, static_cast<size_t>(op.width) * step.rows);
    return failure_;
  }

  absl::Status Send(const SendOp& op, const Step& step) override {
    patience_ = link_->timeout * TimeoutsFor(step.rows, step.rows_ahead);
    if (Health().ok()) failure_ = Write(op, step.rows);
    return failure_;
  }

  absl::Status Receive(const ReceiveOp& op, const Step& step) override {
    patience_ = link_->timeout * TimeoutsFor(step.rows, step.rows_ahead);
    if (Health().ok()) failure_ = Read(op, step.rows);
    return failure_;
  }

  absl::Status Health() override {
    if (failure_.ok() && aborted_) failure_ = Aborted();
    return failure_;
  }

  void Abort() override {
    aborted_ = true;
    link_->changed.Notify();
  }

 private:
  absl::Status Sum(const AllReduceOp& op, size_t total) {
    const int group_size = link_->shape.group_size;
    if (group_size == 1) return absl::OkStatus();
    RETURN_IF_ERROR(CheckSize(total, SumFloats(link_->shape), op.barrier));
    Ring& own = link_->sums[die_];
    const int first_die = die_ / group_size * group_size;
    for (size_t begin = 0; begin < total; begin += own.slot_floats) {
      float* x = op.x + begin;
      const size_t count = std::min(own.slot_floats, total - begin);
      const uint32_t number = own.posted + 1;
      own.slots[number % kSlots].floats.assign(x, x + count);
      Post(own, number, total);
      for (int die = first_die; die < first_die + group_size; ++die) {
        const Ring& ring = link_->sums[die];
        RETURN_IF_ERROR(AwaitPiece(ring, number, total, die, op.barrier));
        const float* part = ring.slots[number % kSlots].floats.data();
        if (die == first_die) {
          std::copy_n(part, count, x);
        } else {
          AddFloats(part, count, x);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(const SendOp& op, int rows) {
    const size_t total = op.message.floats(rows);
    ASSIGN_OR_RETURN(Ring* const ring, RingFor({die_, op.to}, total, op.barrier));
    for (size_t begin = 0; begin < total; begin += ring->slot_floats) {
      const uint32_t number = ring->posted + 1;
      RETURN_IF_ERROR(Await(ring->acknowledged, number - kSlots, op.to, op.barrier));
      std::vector<float>& slot = ring->slots[number % kSlots].floats;
      slot.clear();
      ForEachRun(op.message, rows, begin, begin + ring->slot_floats,
                 [&](const float* run, size_t floats) { slot.insert(slot.end(), run, run + floats); });
      Post(*ring, number, total);
    }
    return absl::OkStatus();
  }

  absl::Status Read(const ReceiveOp& op, int rows) {
    const size_t total = op.message.floats(rows);
    ASSIGN_OR_RETURN(Ring* const ring, RingFor({op.from, die_}, total, op.barrier));
    for (size_t begin = 0; begin < total; begin += ring->slot_floats) {
      const uint32_t number = ring->acknowledged + 1;
      RETURN_IF_ERROR(AwaitPiece(*ring, number, total, op.from, op.barrier));
      const float* next = ring->slots[number % kSlots].floats.data();
      ForEachRun(op.message, rows, begin, begin + ring->slot_floats, [&](float* run, size_t floats) {
        std::memcpy(run, next, floats * sizeof(float));
        next += floats;
      });
      ring->acknowledged = number;
      link_->changed.Notify();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Ring*> RingFor(Route route, size_t floats, int barrier) const {
    const auto found = link_->routes.find({route.from, route.to});
    if (found == link_->routes.end()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("barrier %d sends from die %d to die %d, but the link was made without that route",
                          barrier, route.from, route.to));
    }
    RETURN_IF_ERROR(CheckSize(floats, link_->shape.message_floats, barrier));
    return &found->second;
  }

  static absl::Status CheckSize(size_t floats, size_t limit, int barrier) {
    if (floats <= limit) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "barrier %d exchanges %d floats, but the link was made for %d; run fewer rows at a time", barrier,
        floats, limit));
  }

  void Post(Ring& ring, uint32_t number, size_t exchange_floats) {
    ring.slots[number % kSlots].exchange_floats = exchange_floats;
    ring.posted = number;
    link_->changed.Notify();
  }

  absl::Status AwaitPiece(const Ring& ring, uint32_t number, size_t exchange_floats, int die, int barrier) {
    RETURN_IF_ERROR(Await(ring.posted, number, die, barrier));
    const size_t offered = ring.slots[number % kSlots].exchange_floats;
    if (offered == exchange_floats) return absl::OkStatus();
    return absl::InternalError(
        absl::StrFormat("dies are out of step at barrier %d: die %d expected %d floats and die %d sent %d",
                        barrier, die_, exchange_floats, die, offered));
  }

  // `count` is raised by `die`.
  absl::Status Await(const std::atomic<uint32_t>& count, uint32_t target, int die, int barrier) {
    const auto ready = [&] { return Reached(count, target) || aborted_; };
    if (!link_->changed.Await(ready, patience_)) {
      return TimedOutAt(
          barrier,
          absl::StrFormat(
              "die %d waited %s for die %d at barrier %d; that die has stalled or is short of processor "
              "time, so use fewer threads or raise %s",
              die_, absl::FormatDuration(patience_), die, barrier, Option("timeout")));
    }
    return aborted_ ? Aborted() : absl::OkStatus();
  }

  absl::Status Aborted() const {
    return absl::AbortedError(absl::StrFormat("die %d stopped because another die failed", die_));
  }

  std::shared_ptr<Link> link_;
  int die_;
  std::atomic<bool> aborted_ = false;
  absl::Status failure_;
  absl::Duration patience_;  // For each wait of the exchange in hand.
};

}  // namespace

Transports CreateThreadTransports(Comm comm, const LinkShape& shape, absl::Duration timeout) {
  const auto link = std::make_shared<Link>(comm, shape, timeout);
  Transports ends;
  ends.reserve(shape.dies);
  for (int die = 0; die < shape.dies; ++die) ends.push_back(std::make_unique<ThreadTransport>(link, die));
  return ends;
}

size_t ThreadLinkBytes(Comm comm, const LinkShape& shape, int die) {
  size_t floats = SlotFloats(comm, SumFloats(shape));
  for (const Route& route : shape.routes) {
    if (route.from == die) floats += SlotFloats(comm, shape.message_floats);
  }
  return kSlots * floats * sizeof(float);
}

}  // namespace tandem

// `peer` and `host`: owns the memory of kernels/mailbox.h, which differs between them only in where it is.
#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "comm/cuda/heartbeat.h"
#include "comm/cuda/launch_gate.h"
#include "comm/cuda/links.h"
#include "kernels/base/option.h"
#include "kernels/cuda/device/errors.h"

namespace tandem::cuda {
namespace {

// Enough for a piece's product to fill the die, and for the bus to be busy during most of a chunk.
constexpr int kOverlapRows = 256;

// The longest that a kernel waits on a die that drives a display, whose picture stands still meanwhile.
constexpr double kWatchdogSeconds = 1.5;

// A kernel may start its wait just before a beat.
uint32_t TimeoutMs(absl::Duration timeout) {
  return static_cast<uint32_t>(
      absl::ToInt64Milliseconds(std::min(timeout + RunningTime::kNap, absl::Hours(500))));
}

// What the ends share. A die writes to the others' memory, so it is freed only when all have stopped.
class Shared {
 public:
  explicit Shared(const Links& links) : gates(links) {}

  template <typename T>
  absl::StatusOr<T*> Take(Die& die, bool on_host, size_t count) {
    RETURN_IF_ERROR(die.Bind());
    const size_t bytes = sizeof(T) * count;
    ASSIGN_OR_RETURN(memory_.emplace_back(), on_host ? die.AllocateHost(bytes) : die.Allocate(bytes));
    return reinterpret_cast<T*>(memory_.back().get());
  }

  // Memory full of kFirstCount.
  template <typename T>
  absl::StatusOr<T*> TakeCounts(Die& die, bool on_host, size_t count) {
    ASSIGN_OR_RETURN(T * counts, Take<T>(die, on_host, count));
    const std::vector<uint32_t> first(sizeof(T) * count / sizeof(kFirstCount), kFirstCount);
    RETURN_IF_ERROR(die.Copy(counts, first.data(), sizeof(T) * count));
    RETURN_IF_ERROR(die.Finish(absl::OkStatus));
    return counts;
  }

  absl::StatusOr<const uint32_t*> StartHeartbeat(Die& die) {
    ASSIGN_OR_RETURN(uint32_t * running_ms, Take<uint32_t>(die, /*on_host=*/true, 1));
    heartbeat_.emplace(running_ms);
    return running_ms;
  }

  LaunchGates gates;
  std::map<std::pair<int, int>, Ring> rings;

 private:
  std::vector<Memory> memory_;
  std::optional<Heartbeat> heartbeat_;  // Stops before its memory goes.
};

class MailboxTransport final : public Transport {
 public:
  MailboxTransport(const Links& links, int index, std::shared_ptr<Shared> shared, const Mailbox& mailbox,
                   const BulkMailbox& bulk, Event event)
      : die_(*links.dies[index]),
        index_(index),
        timeout_(links.timeout),
        shared_(std::move(shared)),
        mailbox_(mailbox),
        bulk_(bulk),
        event_(std::move(event)) {
    die_.set_mailbox(mailbox_);
  }

  ~MailboxTransport() override {
    Abort();
    die_.Bind().IgnoreError();
    cudaStreamSynchronize(die_.side_queue().stream);
    cudaStreamSynchronize(die_.stream());
    die_.set_mailbox({});
  }

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    return Sum(die_.queue(), op, step);
  }

  absl::Status Send(const SendOp& op, const Step& step) override {
    return shared_->gates.Along(index_, {index_, op.to}, op.barrier, step, [&] {
      LaunchSend(die_.queue(), op, step.rows, MailboxFor(step), shared_->rings.at({index_, op.to}));
      return die_.TakeLaunchError();
    });
  }

  absl::Status Receive(const ReceiveOp& op, const Step& step) override {
    return shared_->gates.Along(index_, {op.from, index_}, op.barrier, step, [&] {
      LaunchReceive(die_.queue(), op, step.rows, MailboxFor(step), shared_->rings.at({op.from, index_}));
      return die_.TakeLaunchError();
    });
  }

  bool folds_into_kernels() const override { return true; }
  int overlap_rows() const override { return event_ != nullptr ? kOverlapRows : 0; }

  absl::Status BeginAllReduce(const AllReduceOp& op, const Step& step) override {
    if (event_ == nullptr) return AllReduce(op, step);
    RETURN_IF_ERROR(Order(die_.stream(), die_.side_queue().stream));
    return Sum(die_.side_queue(), op, step);
  }

  absl::Status Join() override {
    return event_ != nullptr ? Order(die_.side_queue().stream, die_.stream()) : absl::OkStatus();
  }

  absl::Status Health() override {
    const uint32_t fault = __atomic_load_n(mailbox_.fault, __ATOMIC_RELAXED);
    if (fault == Mailbox::kHealthy) return absl::OkStatus();
    if (fault == Mailbox::kAborted) return AnotherDieFailed();
    const int barrier = static_cast<int>(fault) - 1;
    if (!die_.info().has_watchdog) return TimedOut(barrier, timeout_);
    return absl::UnavailableError(absl::StrCat("another die did not reach barrier ", barrier,
                                               " in time, and a GPU that drives a display "
                                               "waits ",
                                               kWatchdogSeconds, " s at most; if that die is only slow, use ",
                                               Option("comm copy")));
  }

  void Abort() override {
    uint32_t healthy = Mailbox::kHealthy;
    __atomic_compare_exchange_n(mailbox_.fault, &healthy, Mailbox::kAborted, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    shared_->gates.Abort();
  }

 private:
  Mailbox MailboxFor(const Step& step) const {
    Mailbox mailbox = mailbox_;
    mailbox.timeout_ms = TimeoutMs(timeout_ * TimeoutsFor(step.rows, step.rows_ahead));
    return mailbox;
  }

  absl::Status Sum(Queue& queue, const AllReduceOp& op, const Step& step) {
    return shared_->gates.InGroup(index_, op.barrier, step, [&] {
      LaunchAllReduce(queue, op, step, MailboxFor(step), bulk_);
      return die_.TakeLaunchError();
    });
  }

  absl::Status Order(cudaStream_t earlier, cudaStream_t later) {
    RETURN_IF_CUDA_ERROR(cudaEventRecord(event_.get(), earlier));
    return ToStatus(cudaStreamWaitEvent(later, event_.get(), 0), "cudaStreamWaitEvent");
  }

  Die& die_;
  const int index_;
  const absl::Duration timeout_;
  const std::shared_ptr<Shared> shared_;
  const Mailbox mailbox_;
  const BulkMailbox bulk_;
  const Event event_;  // Only where sums overlap other work.
};

absl::Status AddRings(const Links& links, bool on_host, Shared& shared) {
  for (const Route& route : links.shape.routes) {
    Ring& ring = shared.rings[{route.from, route.to}];
    ring.slot_floats = static_cast<int>(links.shape.RingSlotFloats());
    ASSIGN_OR_RETURN(ring.slots,
                     shared.Take<float>(*links.dies[route.to], on_host, 2 * links.shape.RingSlotFloats()));
    ASSIGN_OR_RETURN(ring.sender, shared.TakeCounts<Ring::Counts>(*links.dies[route.from], on_host, 1));
    ASSIGN_OR_RETURN(ring.receiver, shared.TakeCounts<Ring::Counts>(*links.dies[route.to], on_host, 1));
  }
  return absl::OkStatus();
}

absl::Status AddGroup(const Links& links, int first, bool on_host, Shared& shared, Mailbox& mailbox,
                      BulkMailbox& bulk) {
  const size_t ranks = links.shape.group_size;
  mailbox.dies = links.shape.group_size;
  mailbox.width = links.shape.width;
  bulk.slot_floats = static_cast<int>(links.shape.SumSlotFloats());
  bulk.blocks = Mailbox::kMaxBlocks;
  for (size_t rank = 0; rank < ranks && ranks > 1; ++rank) {
    Die& die = *links.dies[first + rank];
    ASSIGN_OR_RETURN(mailbox.words[rank], shared.Take<uint64_t>(die, on_host, 2 * ranks * mailbox.width));
    ASSIGN_OR_RETURN(bulk.slots[rank], shared.Take<float>(die, on_host, 2 * (ranks - 1) * bulk.slot_floats));
    ASSIGN_OR_RETURN(bulk.counts[rank],
                     shared.TakeCounts<uint32_t>(die, on_host, ranks * Mailbox::kMaxBlocks));
    // All blocks are resident at once. A few fill the bus to the host, and leave room for the products.
    bulk.blocks =
        std::min(bulk.blocks, on_host ? std::min(Ring::kBlocks, die.queue().sms) : 2 * die.queue().sms);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Transports> CreateMailboxTransports(const Links& links, bool through_host) {
  const LinkShape& shape = links.shape;
  const auto shared = std::make_shared<Shared>(links);
  RETURN_IF_ERROR(shared->gates.Prepare());
  RETURN_IF_ERROR(AddRings(links, through_host || shape.routes_through_host, *shared));
  Transports ends;
  Mailbox mailbox;
  ASSIGN_OR_RETURN(mailbox.running_ms, shared->StartHeartbeat(*links.dies[0]));
  mailbox.timeout_ms = TimeoutMs(links.timeout);
  BulkMailbox bulk;
  for (int index = 0; index < shape.dies; ++index) {
    Die& die = *links.dies[index];
    mailbox.rank = shape.RankOf(index);
    if (mailbox.rank == 0) RETURN_IF_ERROR(AddGroup(links, index, through_host, *shared, mailbox, bulk));
    ASSIGN_OR_RETURN(mailbox.fault, shared->Take<uint32_t>(die, /*on_host=*/true, 1));
    mailbox.most_cycles = die.info().has_watchdog
                              ? static_cast<int64_t>(kWatchdogSeconds * 1e9 * die.info().gigahertz)
                              : std::numeric_limits<int64_t>::max();
    Event event;
    if (through_host && !shared->gates.orders_streams()) {
      ASSIGN_OR_RETURN(event, Die::CreateEvent());
    }
    ends.push_back(std::make_unique<MailboxTransport>(links, index, shared, mailbox, bulk, std::move(event)));
  }
  return ends;
}

}  // namespace tandem::cuda

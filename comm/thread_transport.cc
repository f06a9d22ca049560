#include "comm/thread_transport.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/signal.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

// What one die offers the others. Exchanges alternate between the slots: a die can start exchange n + 2
// only after all have posted n + 1, and so have finished reading n.
struct alignas(64) Outbox {
  std::atomic<uint64_t> posted = 0;
  std::vector<float> slots[2];
};

struct Link {
  Link(int dies, size_t max_floats, absl::Duration timeout)
      : outboxes(dies), max_floats(max_floats), timeout(timeout) {
    for (Outbox& outbox : outboxes) {
      for (std::vector<float>& slot : outbox.slots) slot.reserve(max_floats);
    }
  }

  std::vector<Outbox> outboxes;
  size_t max_floats;
  absl::Duration timeout;
  Signal changed;
};

// Runs of a fixed length, which compilers vectorise at -O2.
void Add(const float* __restrict part, size_t count, float* __restrict sum) {
  constexpr size_t kRun = 8;
  size_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    for (size_t j = 0; j < kRun; ++j) sum[i + j] += part[i + j];
  }
  for (; i < count; ++i) sum[i] += part[i];
}

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Link> link, int rank) : link_(std::move(link)), rank_(rank) {}

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    RETURN_IF_ERROR(Health());
    failure_ = Exchange(op, static_cast<size_t>(op.width) * step.rows);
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
  absl::Status Exchange(const AllReduceOp& op, size_t count) {
    if (count > link_->max_floats) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "barrier %d exchanges %d floats, but the link was made for %d; run fewer rows at a time",
          op.barrier, count, link_->max_floats));
    }
    Outbox& own = link_->outboxes[rank_];
    const uint64_t number = own.posted + 1;
    own.slots[number % 2].assign(op.x, op.x + count);
    own.posted = number;
    link_->changed.Notify();

    const absl::Duration timeout = std::min(link_->timeout, absl::Hours(24));  // The clock must not overflow.
    const Signal::Clock::time_point deadline = Signal::Clock::now() + absl::ToChronoNanoseconds(timeout);
    for (size_t die = 0; die < link_->outboxes.size(); ++die) {
      const Outbox& outbox = link_->outboxes[die];
      if (!link_->changed.Await([&] { return outbox.posted >= number || aborted_; }, deadline)) {
        return absl::DeadlineExceededError(absl::StrFormat(
            "die %d waited %s for die %d at barrier %d; that die has stalled or is short of processor "
            "time, so check the machine's load or use fewer threads",
            rank_, absl::FormatDuration(timeout), die, op.barrier));
      }
      if (aborted_) return Aborted();
      const std::vector<float>& part = outbox.slots[number % 2];
      if (part.size() != count) {
        return absl::InternalError(
            absl::StrFormat("dies are out of step at barrier %d: die %d sent %d floats and die %d sent %d",
                            op.barrier, rank_, count, die, part.size()));
      }
      if (die == 0) {
        std::copy(part.begin(), part.end(), op.x);
      } else {
        Add(part.data(), count, op.x);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Aborted() const {
    return absl::AbortedError(absl::StrFormat("die %d stopped because another die failed", rank_));
  }

  std::shared_ptr<Link> link_;
  int rank_;
  std::atomic<bool> aborted_ = false;
  absl::Status failure_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> CreateThreadTransports(int dies, size_t max_floats,
                                                               absl::Duration timeout) {
  const auto link = std::make_shared<Link>(dies, max_floats, timeout);
  std::vector<std::unique_ptr<Transport>> ends;
  ends.reserve(dies);
  for (int rank = 0; rank < dies; ++rank) ends.push_back(std::make_unique<ThreadTransport>(link, rank));
  return ends;
}

}  // namespace tandem

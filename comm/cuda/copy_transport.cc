// `copy`: peer copies ordered by events. No kernel spins, and no host thread waits for a die; a thread
// waits only until another has queued its half, since an event must be recorded before it is awaited.
#include <atomic>
#include <utility>

#include "comm/cuda/links.h"
#include "kernels/base/signal.h"
#include "kernels/cuda/device/errors.h"

namespace tandem::cuda {
namespace {

// One direction between two dies, with two slots in the receiver's memory.
struct Channel {
  struct Slot {
    Memory memory;
    Event filled;   // The sender's.
    Event drained;  // The receiver's.
  };
  Slot slots[2];
  std::atomic<uint64_t> sent = 0;  // Queued, not done.
  std::atomic<uint64_t> received = 0;
};

struct SharedBuffers {
  explicit SharedBuffers(Links given)
      : links(std::move(given)), channels(links.dies.size() * links.dies.size()) {}
  Channel& Between(int from, int to) { return channels[from * links.dies.size() + to]; }

  const Links links;
  std::vector<Channel> channels;
  Signal changed;
};

class CopyTransport final : public Transport {
 public:
  CopyTransport(std::shared_ptr<SharedBuffers> shared, int index, Memory packed)
      : shared_(std::move(shared)),
        die_(*shared_->links.dies[index]),
        index_(index),
        packed_(std::move(packed)) {}

  ~CopyTransport() override {
    die_.Bind().IgnoreError();
    cudaStreamSynchronize(die_.stream());
  }

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    const LinkShape& shape = shared_->links.shape;
    const int first = shape.FirstOfGroup(index_);
    const int floats = op.width * step.rows;
    const auto with_others = [&](absl::FunctionRef<absl::Status(int)> action) {
      for (int die = first; die < first + shape.group_size; ++die) {
        if (die != index_) RETURN_IF_ERROR(action(die));
      }
      return absl::OkStatus();
    };
    Parts parts = {{}, shape.group_size};
    parts.of_rank[index_ - first] = op.x;
    RETURN_IF_ERROR(with_others([&](int die) { return Push(die, op.x, floats, op.barrier, step); }));
    RETURN_IF_ERROR(with_others([&](int die) -> absl::Status {
      ASSIGN_OR_RETURN(parts.of_rank[die - first], Await(die, op.barrier, step));
      return absl::OkStatus();
    }));
    LaunchSum(die_.queue(), parts, floats, op.x);
    RETURN_IF_ERROR(die_.TakeLaunchError());
    return with_others([&](int die) { return Release(die); });
  }

  absl::Status Send(const SendOp& op, const Step& step) override {
    float* data = Contiguous(op.message, step.rows);
    if (data == nullptr) {
      data = reinterpret_cast<float*>(packed_.get());
      LaunchPack(die_.queue(), op.message, step.rows, data);
      RETURN_IF_ERROR(die_.TakeLaunchError());
    }
    return Push(op.to, data, op.message.floats(step.rows), op.barrier, step);
  }

  absl::Status Receive(const ReceiveOp& op, const Step& step) override {
    ASSIGN_OR_RETURN(const float* data, Await(op.from, op.barrier, step));
    LaunchUnpack(die_.queue(), data, op.message, step.rows);
    RETURN_IF_ERROR(die_.TakeLaunchError());
    return Release(op.from);
  }

  bool times_out() const override { return false; }
  absl::Status Health() override { return failure_.ok() && aborted_ ? AnotherDieFailed() : failure_; }

  void Abort() override {
    aborted_ = true;
    shared_->changed.Notify();
  }

 private:
  absl::Status AwaitQueued(const std::atomic<uint64_t>& count, uint64_t least, int barrier,
                           const Step& step) {
    const absl::Duration timeout = shared_->links.timeout * TimeoutsFor(step.rows, step.rows_ahead);
    if (!shared_->changed.Await([&] { return aborted_ || count >= least; }, timeout)) {
      failure_ = TimedOut(barrier, timeout);
    }
    return Health();
  }

  absl::Status Push(int to, const float* data, size_t floats, int barrier, const Step& step) {
    Channel& channel = shared_->Between(index_, to);
    const Channel::Slot& slot = channel.slots[channel.sent % 2];
    if (channel.sent >= 2) {
      RETURN_IF_ERROR(AwaitQueued(channel.received, channel.sent - 1, barrier, step));
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(die_.stream(), slot.drained.get(), 0));
    }
    RETURN_IF_CUDA_ERROR(cudaMemcpyPeerAsync(slot.memory.get(), shared_->links.dies[to]->device(), data,
                                             die_.device(), floats * sizeof(float), die_.stream()));
    RETURN_IF_CUDA_ERROR(cudaEventRecord(slot.filled.get(), die_.stream()));
    ++channel.sent;
    shared_->changed.Notify();
    return absl::OkStatus();
  }

  // Where the next data from that die will be, for work queued before Release.
  absl::StatusOr<const float*> Await(int from, int barrier, const Step& step) {
    Channel& channel = shared_->Between(from, index_);
    const Channel::Slot& slot = channel.slots[channel.received % 2];
    RETURN_IF_ERROR(AwaitQueued(channel.sent, channel.received + 1, barrier, step));
    RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(die_.stream(), slot.filled.get(), 0));
    return reinterpret_cast<const float*>(slot.memory.get());
  }

  absl::Status Release(int from) {
    Channel& channel = shared_->Between(from, index_);
    RETURN_IF_CUDA_ERROR(cudaEventRecord(channel.slots[channel.received % 2].drained.get(), die_.stream()));
    ++channel.received;
    shared_->changed.Notify();
    return absl::OkStatus();
  }

  const std::shared_ptr<SharedBuffers> shared_;
  Die& die_;
  const int index_;
  const Memory packed_;
  std::atomic<bool> aborted_ = false;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<Transports> CreateCopyTransports(const Links& links) {
  const auto shared = std::make_shared<SharedBuffers>(links);
  Transports ends;
  for (int index = 0; index < links.shape.dies; ++index) {
    Die& die = *links.dies[index];
    RETURN_IF_ERROR(die.Bind());
    for (int other = 0; other < links.shape.dies; ++other) {
      const size_t incoming = links.shape.FloatsAlong({other, index});
      for (int slot = 0; slot < 2; ++slot) {
        if (incoming > 0) {
          ASSIGN_OR_RETURN(shared->Between(other, index).slots[slot].memory,
                           die.Allocate(incoming * sizeof(float)));
          ASSIGN_OR_RETURN(shared->Between(other, index).slots[slot].drained, Die::CreateEvent());
        }
        if (links.shape.FloatsAlong({index, other}) > 0) {
          ASSIGN_OR_RETURN(shared->Between(index, other).slots[slot].filled, Die::CreateEvent());
        }
      }
    }
    ASSIGN_OR_RETURN(Memory packed,
                     die.Allocate(std::max<size_t>(links.shape.message_floats, 1) * sizeof(float)));
    ends.push_back(std::make_unique<CopyTransport>(shared, index, std::move(packed)));
  }
  return ends;
}

}  // namespace tandem::cuda

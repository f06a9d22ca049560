// Owns the memory of kernels/mailbox.h, and tries the link before anything relies on it.
#include <algorithm>
#include <atomic>
#include <utility>

#include "comm/cuda/launch_gate.h"
#include "comm/cuda/transports.h"
#include "kernels/cuda/die.h"
#include "kernels/cuda/errors.h"

namespace tandem {
namespace {

using cuda::Die;

// What the ends share. A die writes to the others' inboxes, so they are freed only when all have stopped.
struct Group {
  Group(int dies, absl::Duration timeout) : gate(dies, timeout) {}
  cuda::LaunchGate gate;
  std::vector<Memory> memory;
};

class PeerTransport final : public Transport {
 public:
  PeerTransport(Die& die, std::shared_ptr<Group> group, const Mailbox& mailbox, const BulkMailbox& bulk,
                size_t bytes, absl::Duration timeout)
      : die_(die),
        group_(std::move(group)),
        mailbox_(mailbox),
        bulk_(bulk),
        bytes_(bytes),
        timeout_(timeout) {
    die_.set_mailbox(mailbox_);
  }

  ~PeerTransport() override {
    PeerTransport::Abort();
    die_.Bind().IgnoreError();
    cudaStreamSynchronize(die_.stream());
  }

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    return group_->gate.Pass(step, [&] {
      cuda::LaunchAllReduce(die_.queue(), op, step, mailbox_, bulk_);
      return die_.TakeLaunchError();
    });
  }

  bool folds_into_kernels() const override { return true; }
  size_t device_bytes() const override { return bytes_; }

  absl::Status Health() override {
    const uint32_t fault = __atomic_load_n(mailbox_.fault, __ATOMIC_RELAXED);
    if (fault == Mailbox::kHealthy) return absl::OkStatus();
    if (fault == Mailbox::kAborted) return absl::AbortedError("another die failed");
    return absl::DeadlineExceededError(absl::StrCat("another die did not reach barrier ", fault - 1,
                                                    " within ", absl::FormatDuration(timeout_),
                                                    "; if it is only slow, raise --timeout"));
  }

  void Abort() override {
    uint32_t healthy = Mailbox::kHealthy;
    __atomic_compare_exchange_n(mailbox_.fault, &healthy, Mailbox::kAborted, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    group_->gate.Abort();
  }

 private:
  Die& die_;
  std::shared_ptr<Group> group_;
  Mailbox mailbox_;
  BulkMailbox bulk_;
  size_t bytes_;
  absl::Duration timeout_;
};

absl::Status EnablePeerAccess(const std::vector<Die*>& dies) {
  for (Die* from : dies) {
    RETURN_IF_ERROR(from->Bind());
    for (const Die* to : dies) {
      if (to->device() == from->device()) continue;
      int possible = 0;
      RETURN_IF_CUDA_ERROR(cudaDeviceCanAccessPeer(&possible, from->device(), to->device()));
      if (possible == 0) {
        return absl::UnavailableError(absl::StrCat(from->info().name, " has no peer access to ",
                                                   to->info().name, ", which --comm nccl does not need"));
      }
      const cudaError_t error = cudaDeviceEnablePeerAccess(to->device(), 0);
      cudaGetLastError();
      if (error != cudaErrorPeerAccessAlreadyEnabled)
        RETURN_IF_ERROR(cuda::ToStatus(error, "cudaDeviceEnablePeerAccess"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Cycles(const Die& die, absl::Duration time) {
  int kilohertz = 0;
  RETURN_IF_CUDA_ERROR(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, die.device()));
  return static_cast<int64_t>(absl::ToDoubleMilliseconds(time) * kilohertz);
}

// A driver's "yes" proves nothing: with an IOMMU or ACS in the way, peer writes can vanish silently. So
// sums of changing patterns go through both protocols, with the tags just before the engine's first.
absl::Status TryLink(const std::vector<Die*>& dies, std::vector<Mailbox> mailboxes, const BulkMailbox& bulk,
                     int max_rows) {
  constexpr int kExchanges = 4;
  constexpr absl::Duration kPatience = absl::Seconds(5);
  const int count = static_cast<int>(dies.size());
  const int width = mailboxes[0].width;
  const int most_rows = std::min(max_rows, 2);
  const size_t tag_offset = RoundUp(sizeof(float) * width * most_rows, 16);
  std::vector<Memory> buffers(count);
  for (int rank = 0; rank < count; ++rank) {
    RETURN_IF_ERROR(dies[rank]->Bind());
    ASSIGN_OR_RETURN(buffers[rank], dies[rank]->AllocateHost(tag_offset + sizeof(uint32_t)));
    ASSIGN_OR_RETURN(mailboxes[rank].timeout_cycles, Cycles(*dies[rank], kPatience));
    *reinterpret_cast<uint32_t*>(buffers[rank].get() + tag_offset) = 1U - kExchanges;
  }
  const auto floats = [&](int rank) { return reinterpret_cast<float*>(buffers[rank].get()); };

  for (int trial = 0; trial < most_rows * kExchanges; ++trial) {
    Step step;
    step.rows = 1 + trial / kExchanges;
    const auto pattern = [&](int i) { return static_cast<float>((i * 37 + trial * 101) % 4093 + 1); };
    for (int rank = 0; rank < count; ++rank) {
      for (int i = 0; i < step.rows * width; ++i) floats(rank)[i] = pattern(i) * static_cast<float>(rank + 1);
      step.first_tag = reinterpret_cast<const uint32_t*>(buffers[rank].get() + tag_offset);
      RETURN_IF_ERROR(dies[rank]->Bind());
      cuda::LaunchAllReduce(dies[rank]->queue(), {floats(rank), width, trial % kExchanges}, step,
                            mailboxes[rank], bulk);
      RETURN_IF_ERROR(dies[rank]->TakeLaunchError());
    }
    bool intact = true;
    for (int rank = 0; rank < count; ++rank) {
      RETURN_IF_ERROR(dies[rank]->Bind());
      RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(dies[rank]->stream()));
      const int weights = count * (count + 1) / 2;
      for (int i = 0; i < step.rows * width; ++i)
        intact &= floats(rank)[i] == pattern(i) * static_cast<float>(weights);
      intact &= *mailboxes[rank].fault == Mailbox::kHealthy;
    }
    if (!intact) {
      return absl::DataLossError(
          "direct writes between the dies did not arrive intact; turn off the IOMMU and PCIe ACS in the "
          "firmware, or "
          "use --comm nccl with NCCL_P2P_DISABLE=1");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreatePeerTransports(
    const std::vector<Backend*>& backends, const LinkOptions& options) {
  const int count = static_cast<int>(backends.size());
  std::vector<Die*> dies(count);
  std::transform(backends.begin(), backends.end(), dies.begin(),
                 [](Backend* backend) { return static_cast<Die*>(backend); });
  RETURN_IF_ERROR(EnablePeerAccess(dies));

  const auto group = std::make_shared<Group>(count, options.timeout);
  Mailbox common;
  common.dies = count;
  common.width = options.width;
  BulkMailbox bulk;
  bulk.blocks = Mailbox::kMaxBlocks;
  bulk.slot_floats = RoundUp(static_cast<size_t>(options.width) * options.max_rows, 4);
  const auto lay_out = [&](std::byte* block, int rank) {
    Arena arena(block);
    common.words[rank] = arena.Take<uint64_t>(size_t{2} * count * options.width);
    bulk.flags[rank] = arena.Take<uint32_t>(static_cast<size_t>(count) * Mailbox::kMaxBlocks);
    bulk.slots[rank] = arena.Take<float>(size_t{2} * (count - 1) * bulk.slot_floats);
    return arena.peak();
  };
  const size_t bytes = lay_out(nullptr, 0);
  for (int rank = 0; rank < count; ++rank) {
    RETURN_IF_ERROR(dies[rank]->Bind());
    RETURN_IF_CUDA_ERROR(cuda::LoadAllReduceKernels());
    ASSIGN_OR_RETURN(group->memory.emplace_back(), dies[rank]->Allocate(bytes));
    lay_out(group->memory.back().get(), rank);
    bulk.blocks = std::min(bulk.blocks, 2 * dies[rank]->queue().sms);  // All are resident at once.
  }

  std::vector<Mailbox> mailboxes(count, common);
  for (int rank = 0; rank < count; ++rank) {
    ASSIGN_OR_RETURN(group->memory.emplace_back(), dies[rank]->AllocateHost(sizeof(uint32_t)));
    mailboxes[rank].rank = rank;
    mailboxes[rank].fault = reinterpret_cast<uint32_t*>(group->memory.back().get());
    ASSIGN_OR_RETURN(mailboxes[rank].timeout_cycles, Cycles(*dies[rank], options.timeout));
  }
  RETURN_IF_ERROR(TryLink(dies, mailboxes, bulk, options.max_rows));

  std::vector<std::unique_ptr<Transport>> ends(count);
  for (int rank = 0; rank < count; ++rank) {
    ends[rank] =
        std::make_unique<PeerTransport>(*dies[rank], group, mailboxes[rank], bulk, bytes, options.timeout);
  }
  return ends;
}

}  // namespace tandem

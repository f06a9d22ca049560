// `nccl` and `nccl-sendrecv`. Under both, messages are ncclSend and ncclRecv.
#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "comm/cuda/launch_gate.h"
#include "comm/cuda/links.h"
#include "comm/cuda/nccl_library.h"
#include "comm/mpi/world.h"
#include "kernels/base/status.h"

namespace tandem::cuda {
namespace {

struct End {
  Memory packed;                          // A message that has gaps.
  Memory parts;                           // The other ranks' parts of a sum, if it is ours to take.
  Nccl::Comm all = {nullptr, nullptr};    // Ranks are dies.
  Nccl::Comm group = {nullptr, nullptr};  // For NCCL's all-reduce, if there are several groups.
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Nccl& nccl, const Links& links, int index, std::shared_ptr<LaunchGates> gates, End end)
      : nccl_(nccl),
        shape_(links.shape),
        die_(*links.dies[index]),
        index_(index),
        world_(links.ranks.world),
        gates_(std::move(gates)),
        end_(std::move(end)) {}

  ~NcclTransport() override {
    // An abort waits for the die's queued work, which may be stuck in the other communicator.
    std::future<void> group;
    if (end_.group != nullptr) {
      group = std::async(std::launch::async | std::launch::deferred, [this] {
        die_.Bind().IgnoreError();
        end_.group.reset();
      });
    }
    die_.Bind().IgnoreError();
    end_.all.reset();
    if (group.valid()) group.get();
    cudaStreamSynchronize(die_.stream());
  }

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    const int floats = op.width * step.rows;
    return gates_->InGroup(index_, op.barrier, step, [&] {
      if (end_.parts != nullptr) return SumBySending(op.x, floats);
      NcclComm* comm = end_.group != nullptr ? end_.group.get() : end_.all.get();
      RETURN_IF_ERROR(
          nccl_.Check(nccl_.all_reduce(op.x, op.x, floats, Nccl::kFloat, Nccl::kSum, comm, die_.stream())));
      return step.rehearsed ? die_.FollowForeignKernel() : absl::OkStatus();
    });
  }

  absl::Status Send(const SendOp& op, const Step& step) override {
    float* data = Contiguous(op.message, step.rows);
    if (data == nullptr) LaunchPack(die_.queue(), op.message, step.rows, data = packed());
    RETURN_IF_ERROR(die_.TakeLaunchError());
    return gates_->Along(index_, {index_, op.to}, op.barrier, step,
                         [&] { return SendTo(op.to, data, op.message.floats(step.rows)); });
  }

  absl::Status Receive(const ReceiveOp& op, const Step& step) override {
    float* direct = Contiguous(op.message, step.rows);
    RETURN_IF_ERROR(gates_->Along(index_, {op.from, index_}, op.barrier, step, [&] {
      return ReceiveFrom(op.from, direct != nullptr ? direct : packed(), op.message.floats(step.rows));
    }));
    if (direct == nullptr) LaunchUnpack(die_.queue(), packed(), op.message, step.rows);
    return die_.TakeLaunchError();
  }

  std::string DescribeRoute() const override { return nccl_.DescribeRoute(); }

  bool times_out() const override { return false; }

  absl::Status Health() override {
    if (aborted_) return AnotherDieFailed();
    if (world_ != nullptr) RETURN_IF_ERROR(world_->failure());
    for (NcclComm* comm : {end_.all.get(), end_.group.get()}) {
      Nccl::Result state = 0;
      if (comm != nullptr) RETURN_IF_ERROR(nccl_.Check(nccl_.async_error(comm, &state)));
      RETURN_IF_ERROR(nccl_.Check(state));
    }
    return absl::OkStatus();
  }

  void Abort() override {
    aborted_ = true;
    gates_->Abort();
  }

 private:
  float* packed() const { return reinterpret_cast<float*>(end_.packed.get()); }

  absl::Status SendTo(int die, const float* data, size_t floats) {
    return nccl_.Check(nccl_.send(data, floats, Nccl::kFloat, die, end_.all.get(), die_.stream()));
  }

  absl::Status ReceiveFrom(int die, float* data, size_t floats) {
    return nccl_.Check(nccl_.receive(data, floats, Nccl::kFloat, die, end_.all.get(), die_.stream()));
  }

  absl::Status SumBySending(float* x, int floats) {
    Parts parts = {{}, shape_.group_size};
    auto* next = reinterpret_cast<float*>(end_.parts.get());
    RETURN_IF_ERROR(nccl_.Check(nccl_.group_start()));
    absl::Status queued;
    for (int rank = 0; rank < parts.ranks; ++rank) {
      const int die = shape_.FirstOfGroup(index_) + rank;
      parts.of_rank[rank] = die == index_ ? x : next;
      if (die == index_) continue;
      queued.Update(SendTo(die, x, floats));
      queued.Update(ReceiveFrom(die, next, floats));
      next += floats;
    }
    queued.Update(nccl_.Check(nccl_.group_end()));  // Also after a failure.
    RETURN_IF_ERROR(queued);
    LaunchSum(die_.queue(), parts, floats, x);
    return die_.TakeLaunchError();
  }

  const Nccl& nccl_;
  const LinkShape shape_;
  Die& die_;
  const int index_;
  const World* const world_;
  const std::shared_ptr<LaunchGates> gates_;
  End end_;
  std::atomic<bool> aborted_ = false;
};

bool SpansMachines(const World* world) {
  for (int rank = 1; world != nullptr && rank < world->size(); ++rank) {
    if (world->machine(rank) != 0) return true;
  }
  return false;
}

// One communicator over `count` dies from `first` on. All ranks call it, and get the ends of their own dies.
absl::StatusOr<std::vector<Nccl::Comm>> ConnectDies(const Nccl& nccl, const Links& links, int first,
                                                    int count) {
  const Ranks& ranks = links.ranks;
  std::vector<int> devices;
  for (int die = first; die < first + count; ++die) {
    if (ranks.IsOwn(die)) devices.push_back(links.dies[die]->device());
  }
  if (devices.empty()) return std::vector<Nccl::Comm>();
  if (static_cast<int>(devices.size()) == count) return nccl.Connect(devices, links.timeout);

  World& world = *ranks.world;
  Nccl::UniqueId id = {};
  if (ranks.IsOwn(first)) {
    RETURN_IF_ERROR(nccl.Check(nccl.get_unique_id(&id)));
    for (int rank = ranks.own + 1; rank <= ranks.of_die[first + count - 1]; ++rank)
      RETURN_IF_ERROR(world.Send(rank, {MessageTag::kNcclId}, PayloadOf(absl::MakeSpan(&id, 1))));
  } else {
    ASSIGN_OR_RETURN(const Payload payload, world.Receive(ranks.of_die[first], {MessageTag::kNcclId}));
    id = ItemsOf<Nccl::UniqueId>(payload).at(0);
  }
  return nccl.Join(id, count, std::max(ranks.first_own() - first, 0), devices, links.timeout,
                   [&] { return world.failure(); });
}

}  // namespace

absl::StatusOr<Transports> CreateNcclTransports(const Links& links, bool own_sum, bool peer_access,
                                                const std::string& library) {
  const LinkShape& shape = links.shape;
  const int first_own = links.ranks.first_own();
  const int end_own = first_own + links.ranks.OwnAmong(0, shape.dies);
  Die& first_die = *links.dies[first_own];
  const bool partitions = first_die.info().kind == DieKind::kPartition;
  ASSIGN_OR_RETURN(const Nccl* nccl, Nccl::Open({partitions ? first_die.queue().sms : 0, peer_access, library,
                                                 SpansMachines(links.ranks.world)}));
  for (int die = first_own; die < end_own; ++die)
    RETURN_IF_ERROR(nccl->CheckRunsOn(links.dies[die]->device()));

  std::vector<End> ends(shape.dies);
  const auto connect = [&](int first, int count, Nccl::Comm End::*field) -> absl::Status {
    ASSIGN_OR_RETURN(std::vector<Nccl::Comm> comms, ConnectDies(*nccl, links, first, count));
    int die = std::max(first, first_own);
    for (Nccl::Comm& comm : comms) ends[die++].*field = std::move(comm);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(connect(0, shape.dies, &End::all));
  if (!own_sum && shape.group_size > 1 && shape.group_size < shape.dies) {
    for (int first = 0; first < shape.dies; first += shape.group_size)
      RETURN_IF_ERROR(connect(first, shape.group_size, &End::group));
  }

  const auto gates = std::make_shared<LaunchGates>(links);
  RETURN_IF_ERROR(gates->Prepare());
  const size_t part_floats =
      own_sum ? static_cast<size_t>(shape.group_size - 1) * shape.width * shape.max_rows : 0;
  Transports transports;
  for (int index = first_own; index < end_own; ++index) {
    Die& die = *links.dies[index];
    RETURN_IF_ERROR(die.Bind());
    if (shape.message_floats > 0) {
      ASSIGN_OR_RETURN(ends[index].packed, die.Allocate(shape.message_floats * sizeof(float)));
    }
    if (part_floats > 0) {
      ASSIGN_OR_RETURN(ends[index].parts, die.Allocate(part_floats * sizeof(float)));
    }
    transports.push_back(std::make_unique<NcclTransport>(*nccl, links, index, gates, std::move(ends[index])));
  }
  return transports;
}

}  // namespace tandem::cuda

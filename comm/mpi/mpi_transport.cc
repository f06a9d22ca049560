#include "comm/mpi/mpi_transport.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/floats.h"
#include "comm/mpi/world.h"
#include "comm/threads/thread_transport.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

class MpiTransport final : public Transport {
 public:
  MpiTransport(Ranks ranks, LinkShape shape, int die, absl::Duration timeout, std::unique_ptr<Transport> own)
      : ranks_(std::move(ranks)),
        world_(*ranks_.world),
        shape_(std::move(shape)),
        die_(die),
        timeout_(timeout),
        own_(std::move(own)) {}

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    const int first = shape_.FirstOfGroup(die_);
    const int end = first + shape_.group_size;
    if (ranks_.IsOwn(first) && ranks_.IsOwn(end - 1)) return own_->AllReduce(op, step);
    const absl::Span<float> x(op.x, static_cast<size_t>(op.width) * step.rows);
    return Exchange(op.barrier, step, [&](World::KeepWaiting keep_waiting) -> absl::Status {
      const Payload own = PayloadOf(x);
      std::vector<std::shared_ptr<World::Parcel>> sent;
      for (int die = first; die < end; ++die) {
        if (die == die_) continue;
        ASSIGN_OR_RETURN(sent.emplace_back(),
                         world_.Post(ranks_.of_die[die], {MessageTag::kSum, die_, die}, own));
      }
      for (int die = first; die < end; ++die) {
        ASSIGN_OR_RETURN(const Payload part,
                         die == die_ ? own : Take(MessageTag::kSum, die, x.size(), keep_waiting));
        const float* floats = ItemsOf<float>(part).data();
        if (die == first) {
          std::copy_n(floats, x.size(), x.data());
        } else {
          AddFloats(floats, x.size(), x.data());
        }
      }
      for (const auto& parcel : sent) RETURN_IF_ERROR(world_.Await(*parcel, keep_waiting));
      return absl::OkStatus();
    });
  }

  absl::Status Send(const SendOp& op, const Step& step) override {
    if (ranks_.IsOwn(op.to)) return own_->Send(op, step);
    return Exchange(op.barrier, step, [&](World::KeepWaiting keep_waiting) {
      const size_t total = op.message.floats(step.rows);
      Payload payload(sizeof(float) * total);
      uint8_t* next = payload.data();
      ForEachRun(op.message, step.rows, 0, total, [&](const float* run, size_t floats) {
        std::memcpy(next, run, sizeof(float) * floats);
        next += sizeof(float) * floats;
      });
      return world_.Send(ranks_.of_die[op.to], {MessageTag::kMessage, die_, op.to}, std::move(payload),
                         keep_waiting);
    });
  }

  absl::Status Receive(const ReceiveOp& op, const Step& step) override {
    if (ranks_.IsOwn(op.from)) return own_->Receive(op, step);
    return Exchange(op.barrier, step, [&](World::KeepWaiting keep_waiting) -> absl::Status {
      const size_t total = op.message.floats(step.rows);
      ASSIGN_OR_RETURN(const Payload payload, Take(MessageTag::kMessage, op.from, total, keep_waiting));
      const float* next = ItemsOf<float>(payload).data();
      ForEachRun(op.message, step.rows, 0, total, [&](float* run, size_t floats) {
        std::copy_n(next, floats, run);
        next += floats;
      });
      return absl::OkStatus();
    });
  }

  std::string DescribeRoute() const override { return "MPI between the ranks"; }

  absl::Status Health() override {
    failure_.Update(own_->Health());  // It knows of an abort.
    return failure_;
  }

  void Abort() override { own_->Abort(); }

 private:
  absl::Status Exchange(int barrier, const Step& step,
                        absl::FunctionRef<absl::Status(World::KeepWaiting)> job) {
    RETURN_IF_ERROR(Health());
    const absl::Duration patience = timeout_ * TimeoutsFor(step.rows, step.rows_ahead);
    Deadline deadline(patience);
    return failure_ = job([&] {
             if (!deadline.Passed()) return own_->Health();
             return TimedOutAt(barrier, absl::StrCat("a die of another rank did not reach barrier ", barrier,
                                                     " within ", absl::FormatDuration(patience),
                                                     "; if it is only slow, raise ", Option("timeout")));
           });
  }

  absl::StatusOr<Payload> Take(MessageTag::Kind kind, int from, size_t floats,
                               World::KeepWaiting keep_waiting) {
    ASSIGN_OR_RETURN(Payload payload, world_.Receive(ranks_.of_die[from], {kind, from, die_}, keep_waiting));
    if (payload.size() == sizeof(float) * floats) return payload;
    return absl::InternalError(absl::StrCat("dies are out of step: die ", die_, " expected ", floats,
                                            " floats and die ", from, " sent ",
                                            payload.size() / sizeof(float)));
  }

  const Ranks ranks_;
  World& world_;
  const LinkShape shape_;
  const int die_;
  const absl::Duration timeout_;
  const std::unique_ptr<Transport> own_;
  absl::Status failure_;
};

}  // namespace

Transports CreateMpiTransports(const Ranks& ranks, Comm comm, const LinkShape& shape,
                               absl::Duration timeout) {
  Transports all = CreateThreadTransports(comm, shape, timeout);
  Transports ends;
  for (int die = 0; die < shape.dies; ++die) {
    if (ranks.IsOwn(die))
      ends.push_back(std::make_unique<MpiTransport>(ranks, shape, die, timeout, std::move(all[die])));
  }
  return ends;
}

}  // namespace tandem

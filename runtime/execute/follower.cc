#include "runtime/execute/follower.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status.h"
#include "runtime/execute/order.h"

namespace tandem {
namespace {

class Follower {
 public:
  explicit Follower(DieGroup& dies) : dies_(dies), ranks_(dies.ranks()), world_(*ranks_.world) {}

  absl::Status Run() {
    dies_.ClearLogs();  // Of the warm-up.
    const absl::Cleanup end = [&] { world_.ExpectWaits(false); };
    world_.ExpectWaits(true);
    while (true) {
      ASSIGN_OR_RETURN(const Payload payload, world_.Receive(0, {MessageTag::kOrder}));
      const ReceivedOrder received(payload);
      const Order& order = received.order();
      if (order.kind == Order::kEnd) return absl::OkStatus();
      world_.ExpectWaits(false);  // The dies' work has limits of its own.
      RETURN_IF_ERROR(Obey(order));
      world_.ExpectWaits(true);
      if (ranks_.own >= ranks_.of_die[dies_.FirstWithHead()])
        RETURN_IF_ERROR(SendShares(AnsweredOutputs(order, done_, dies_.capacity())));
      if (order.kind == Order::kSteps && dies_.info().config.recording != Recording::kOff)
        RETURN_IF_ERROR(SendLogs());
      RETURN_IF_ERROR(Answer({}));
    }
  }

 private:
  absl::Status Answer(Payload payload) { return world_.Send(0, {MessageTag::kResult}, std::move(payload)); }

  absl::Status Obey(const Order& order) {
    const std::vector<int>& numbers = order.numbers;
    switch (order.kind) {
      case Order::kSteps: {
        ASSIGN_OR_RETURN(done_, dies_.RunSteps(order.steps, [] { return true; }));  // It is not asked.
        return absl::OkStatus();
      }
      case Order::kMtp:
        return dies_.RunMtp(order.steps[0], numbers[0] != 0);
      case Order::kHead:
        return dies_.RunHead(order.steps[0].outputs);
      case Order::kMasks:
        return dies_.RunMasks(order.steps[0].outputs, order.masks);
      case Order::kHidden: {
        ASSIGN_OR_RETURN(const auto rows, dies_.Hidden(order.steps[0].hidden));
        for (const std::vector<float>& row : rows) RETURN_IF_ERROR(Answer(PayloadOf(row)));
        return absl::OkStatus();
      }
      case Order::kCopy:
        return Copy({static_cast<Transfer::Kind>(numbers[0]), numbers[1], nullptr, numbers[2]});
      default:
        return dies_.RollBack(numbers[0], numbers[1], numbers[2]);
    }
  }

  absl::Status Copy(Transfer transfer) {
    if (transfer.on_dies()) return dies_.Copy(transfer);
    Payload part;
    if (transfer.to_host()) {
      part.resize(dies_.BytesOf(transfer, ranks_.first_own(), ranks_.FirstDie(ranks_.own + 1)));
    } else {
      ASSIGN_OR_RETURN(part, world_.Receive(0, {MessageTag::kOrder}));
    }
    transfer.host = reinterpret_cast<std::byte*>(part.data());
    RETURN_IF_ERROR(dies_.Copy(transfer));
    return transfer.to_host() ? Answer(std::move(part)) : absl::OkStatus();
  }

  absl::Status SendShares(Outputs outputs) {
    for (size_t output = 0; output < outputs.size(); ++output) {
      Prediction share;
      const int candidates = outputs[output].candidates;
      if (candidates == Engine::kAllLogits || static_cast<int>(output) < dies_.capacity().candidate_rows())
        dies_.AddShares(output, candidates, share);
      RETURN_IF_ERROR(Answer(share.logits.empty() ? PayloadOf(share.candidates) : PayloadOf(share.logits)));
    }
    return absl::OkStatus();
  }

  absl::Status SendLogs() {
    for (const DieLog* log : dies_.Logs()) {
      std::vector<LoggedInterval> logged;
      logged.reserve(log->size());
      for (const TimedInterval& timed : *log) logged.push_back({*timed.interval, timed});
      RETURN_IF_ERROR(Answer(PayloadOf(logged)));
    }
    dies_.ClearLogs();
    return absl::OkStatus();
  }

  DieGroup& dies_;
  const Ranks& ranks_;
  World& world_;
  size_t done_ = 0;  // Of the last order's steps.
};

}  // namespace

absl::Status FollowOrders(DieGroup& dies) { return Follower(dies).Run(); }

}  // namespace tandem

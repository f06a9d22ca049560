#include "runtime/execute/leader.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "kernels/base/status.h"
#include "runtime/execute/order.h"

namespace tandem {
namespace {

class Leader final : public DieRunner {
 public:
  explicit Leader(std::unique_ptr<DieGroup> own)
      : own_(std::move(own)), ranks_(own_->ranks()), world_(*ranks_.world), logs_(info().dies.size()) {}

  ~Leader() override { world_.Fail(world_.SendToOthers({MessageTag::kOrder}, EncodeOrder({Order::kEnd}))); }

  const EngineInfo& info() const override { return own_->info(); }
  absl::Status failure() const override { return world_.failure(); }
  const Capacity& capacity() const override { return own_->capacity(); }
  int layers() const override { return own_->layers(); }

  absl::StatusOr<size_t> RunSteps(absl::Span<const StepPlan> steps,
                                  absl::FunctionRef<bool()> go_on) override {
    RETURN_IF_ERROR(Command({Order::kSteps, steps}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(done_, own_->RunSteps(steps, go_on));
      return absl::OkStatus();
    }));
    return done_;
  }

  absl::Status RunMtp(const StepPlan& step, bool follows_draft) override {
    return Command({Order::kMtp, {&step, 1}, {follows_draft ? 1 : 0}},
                   [&] { return own_->RunMtp(step, follows_draft); });
  }

  absl::Status RunHead(Outputs outputs) override {
    const StepPlan step = {{}, {outputs.begin(), outputs.end()}, {}};
    return Command({Order::kHead, {&step, 1}}, [&] { return own_->RunHead(outputs); });
  }

  absl::Status RunMasks(Outputs outputs, Masks masks) override {
    const StepPlan step = {{}, {outputs.begin(), outputs.end()}, {}};
    return Command({Order::kMasks, {&step, 1}, {}, masks}, [&] { return own_->RunMasks(outputs, masks); });
  }

  absl::StatusOr<std::vector<std::vector<float>>> Hidden(absl::Span<const int> rows) override {
    const StepPlan step = {{}, {}, {rows.begin(), rows.end()}};
    RETURN_IF_ERROR(Command({Order::kHidden, {&step, 1}}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(hidden_, own_->Hidden(rows));
      return absl::OkStatus();
    }));
    return std::move(hidden_);
  }

  absl::Status Copy(const Transfer& transfer) override {
    return Command({Order::kCopy, {}, {transfer.kind, transfer.index, transfer.source}},
                   [&] { return CopyParts(transfer); });
  }

  absl::Status RollBack(int sequence, int spare_state, int rows) override {
    return Command({Order::kRollBack, {}, {sequence, spare_state, rows}},
                   [&] { return own_->RollBack(sequence, spare_state, rows); });
  }

  void AddShares(size_t output, int candidates, Prediction& prediction) const override {
    own_->AddShares(output, candidates, prediction);
    const Prediction& others = shares_[output];
    if (candidates == Engine::kAllLogits) {
      prediction.logits.insert(prediction.logits.end(), others.logits.begin(), others.logits.end());
    } else {
      prediction.candidates.insert(prediction.candidates.end(), others.candidates.begin(),
                                   others.candidates.end());
    }
  }

  std::vector<const DieLog*> Logs() const override {
    std::vector<const DieLog*> logs = own_->Logs();
    while (logs.size() < logs_.size()) logs.push_back(&logs_[logs.size()]);
    return logs;
  }

  void ClearLogs() override {
    own_->ClearLogs();
    for (DieLog& log : logs_) log.clear();
    intervals_.clear();
  }

 private:
  // A die's timeout or a failed call of MPI may only be the trace of a dead process.
  absl::Status Command(const Order& order, absl::FunctionRef<absl::Status()> own_part) {
    absl::Status status = world_.SendToOthers({MessageTag::kOrder}, EncodeOrder(order));
    if (status.ok()) status = own_part();
    if (status.ok()) status = TakeAnswers(order);
    if (status.ok()) return status;
    if (world_.CallRoll().ok()) world_.Fail(status);
    return world_.failure();
  }

  absl::StatusOr<Payload> Take(int rank) { return world_.Receive(rank, {MessageTag::kResult}); }

  absl::Status TakeAnswers(const Order& order) {
    const Outputs outputs = AnsweredOutputs(order, done_, capacity());
    // After masks, the logits that were not asked for again still hold.
    for (size_t output = 0; output < outputs.size(); ++output) {
      shares_[output].candidates.clear();
      if (outputs[output].candidates == Engine::kAllLogits) shares_[output].logits.clear();
    }
    const int head_rank = ranks_.of_die[own_->FirstWithHead()];
    for (int rank = 1; rank < world_.size(); ++rank) {
      if (rank >= head_rank) RETURN_IF_ERROR(TakeShares(rank, outputs));
      if (order.kind == Order::kSteps && info().config.recording != Recording::kOff)
        RETURN_IF_ERROR(TakeLogs(rank));
      if (order.kind == Order::kHidden && rank == head_rank)
        RETURN_IF_ERROR(TakeHidden(rank, order.steps[0].hidden.size()));
      RETURN_IF_ERROR(Take(rank).status());
    }
    return absl::OkStatus();
  }

  template <typename T>
  absl::Status TakeInto(int rank, std::vector<T>& all) {
    ASSIGN_OR_RETURN(const Payload payload, Take(rank));
    all.insert(all.end(), ItemsOf<T>(payload).begin(), ItemsOf<T>(payload).end());
    return absl::OkStatus();
  }

  absl::Status TakeShares(int rank, Outputs outputs) {
    for (size_t output = 0; output < outputs.size(); ++output) {
      RETURN_IF_ERROR(outputs[output].candidates == Engine::kAllLogits
                          ? TakeInto(rank, shares_[output].logits)
                          : TakeInto(rank, shares_[output].candidates));
    }
    return absl::OkStatus();
  }

  absl::Status TakeLogs(int rank) {
    for (int die = ranks_.FirstDie(rank); die < ranks_.FirstDie(rank + 1); ++die) {
      ASSIGN_OR_RETURN(Payload payload, Take(rank));
      for (const LoggedInterval& logged :
           ItemsOf<LoggedInterval>(intervals_.emplace_back(std::move(payload))))
        logs_[die].emplace_back(logged.times).interval = &logged.interval;
    }
    return absl::OkStatus();
  }

  absl::Status TakeHidden(int rank, size_t rows) {
    while (hidden_.size() < rows) RETURN_IF_ERROR(TakeInto(rank, hidden_.emplace_back()));
    return absl::OkStatus();
  }

  // The store keeps the parts of all ranks.
  absl::Status CopyParts(const Transfer& transfer) {
    if (transfer.on_dies()) return own_->Copy(transfer);
    const auto part_of = [&](int rank) {
      const int first = ranks_.FirstDie(rank);
      return absl::MakeSpan(transfer.host + own_->BytesOf(transfer, 0, first),
                            own_->BytesOf(transfer, first, ranks_.FirstDie(rank + 1)));
    };
    for (int rank = 1; rank < world_.size() && !transfer.to_host(); ++rank)
      RETURN_IF_ERROR(world_.Send(rank, {MessageTag::kOrder}, PayloadOf(part_of(rank))));
    RETURN_IF_ERROR(own_->Copy(transfer));
    for (int rank = 1; rank < world_.size() && transfer.to_host(); ++rank) {
      ASSIGN_OR_RETURN(const Payload part, Take(rank));
      std::copy_n(ItemsOf<std::byte>(part).data(), part_of(rank).size(), part_of(rank).data());
    }
    return absl::OkStatus();
  }

  const std::unique_ptr<DieGroup> own_;
  const Ranks& ranks_;
  World& world_;

  size_t done_ = 0;                         // Of the last order's steps.
  Prediction shares_[Capacity::kHeadRows];  // The other ranks', of the last HeadBatch.
  std::vector<std::vector<float>> hidden_;
  std::vector<DieLog> logs_;       // By die; those of this rank's stay empty.
  std::deque<Payload> intervals_;  // To which they point.
};

}  // namespace

std::unique_ptr<StepRunner> LeadRanks(std::unique_ptr<DieGroup> own) {
  return std::make_unique<Leader>(std::move(own));
}

}  // namespace tandem

#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "kernels/quant/quant.h"
#include "runtime/plan/lower.h"

namespace tandem {

Executor::Executor(const ModelSpec& spec, const RunConfig& config, const Hooks& hooks, int index,
                   Backend& backend)
    : spec_(spec),
      config_(config),
      hooks_(hooks),
      index_(index),
      backend_(backend),
      embedding_scratch_(spec.embedding.row_bytes()) {}

absl::Status Executor::Allocate(const Regions<size_t>& bytes, size_t paged_bytes) {
  // A die with no share of anything still needs addresses.
  const size_t weight_bytes = std::max<size_t>(bytes.weights, 1);
  ASSIGN_OR_RETURN(memory_.caches, backend_.Allocate(std::max<size_t>(bytes.caches, 1)));
  ASSIGN_OR_RETURN(memory_.work, backend_.Allocate(bytes.work));
  ASSIGN_OR_RETURN(memory_.host, backend_.AllocateHost(bytes.host));
  ASSIGN_OR_RETURN(memory_.weights, backend_.AllocateWeights(weight_bytes, weight_bytes - paged_bytes));
  return absl::OkStatus();
}

Regions<std::byte*> Executor::addresses() const {
  return {memory_.weights.get(), memory_.caches.get(), memory_.work.get(), memory_.host.get()};
}

absl::StatusOr<double> Executor::MeasureLastProduct(absl::Duration time) {
  const auto product = std::find_if(program_.decode.rbegin(), program_.decode.rend(),
                                    [](const Op& op) { return std::holds_alternative<ProjectOp>(op); });
  if (product == program_.decode.rend()) return 0;
  const std::vector<Op> batch(4, *product);
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double, std::nano> elapsed(0);
  size_t bytes = 0;
  do {
    RETURN_IF_ERROR(Enqueue(batch, MakeStep(Phase::kDecode, 1)));
    RETURN_IF_ERROR(Finish(1));
    bytes += batch.size() * WeightBytes(*product);
    elapsed = std::chrono::steady_clock::now() - start;
  } while (elapsed < absl::ToChronoNanoseconds(time));
  return static_cast<double>(bytes) / elapsed.count();
}

Step Executor::MakeStep(Phase phase, int rows) const {
  StepHeader* header = program_.input.header;
  return {phase, rows, phase == Phase::kDecode ? header->rows : program_.input.prefill_rows,
          &header->first_tag, program_.scratch};
}

ProjectOp Executor::HeadOf(int first_row) const {
  ProjectOp head = program_.head;
  head.input.x += static_cast<size_t>(first_row) * spec_.width;
  return head;
}

std::vector<Executor::Piece> Executor::CutDecode(int rows) const {
  const bool fold = rows == 1 && transport_ != nullptr && transport_->folds_into_kernels();
  std::vector<Piece> pieces(1);
  pieces[0].copies_input = true;
  bool ended = false;
  for (const Op& op : fold ? FoldExchanges(program_.decode) : program_.decode) {
    if (config_.graphs == Graphs::kFragments && (ended || IsExchange(op))) pieces.emplace_back();
    pieces.back().ops.push_back(op);
    ended = IsBarrier(op);
  }
  return pieces;
}

absl::Status Executor::WarmUpAlone() {
  std::vector<Op> ops;
  std::remove_copy_if(program_.decode.begin(), program_.decode.end(), std::back_inserter(ops), IsExchange);
  const Token token = 0;
  const RowInfo row = {0, 0};
  FillInput({Phase::kDecode, {&token, 1}, {&row, 1}});
  RETURN_IF_ERROR(CopyInput(1));
  RETURN_IF_ERROR(Enqueue(ops, MakeStep(Phase::kDecode, 1)));
  RETURN_IF_ERROR(Finish(1));
  if (hooks_.kernels_run) RETURN_IF_ERROR(backend_.Tune(ops, MakeStep(Phase::kDecode, 1)));
  return Finish(1);
}

absl::Status Executor::Capture() {
  for (int rows = 1; rows <= config_.sequences; ++rows) {
    std::vector<Piece>& pieces = decode_.emplace_back(CutDecode(rows));
    if (config_.graphs == Graphs::kOff) continue;
    for (Piece& piece : pieces) {
      // Fragments exist for transports that cannot be captured, so their exchanges stay outside.
      if (!piece.copies_input && IsExchange(piece.ops[0])) continue;
      const auto enqueue = [&] { return Enqueue(piece, MakeStep(Phase::kDecode, rows)); };
      ASSIGN_OR_RETURN(piece.graph, backend_.Capture(enqueue));
    }
  }
  return absl::OkStatus();
}

void Executor::FillInput(const Pass& pass) {
  const StepInput& input = program_.host_input;
  input.header->first_tag = next_tag_;
  input.header->wanted = pass.candidates;
  std::copy(pass.rows.begin(), pass.rows.end(),
            pass.phase == Phase::kDecode ? input.header->rows : input.prefill_rows);
  if (!program_.takes_embedding) return;
  float* row = input.residual;
  for (const Token token : pass.tokens) {
    DequantizeRow(spec_.embedding.type, spec_.embedding.row(token, embedding_scratch_.data()), spec_.width,
                  row);
    row += spec_.width;
  }
}

absl::Status Executor::CopyInput(int rows) {
  const size_t embedding_bytes = program_.takes_embedding ? sizeof(float) * rows * spec_.width : 0;
  return backend_.Copy(program_.input.header, program_.host_input.header,
                       sizeof(StepHeader) + embedding_bytes);
}

absl::Status Executor::Enqueue(absl::Span<const Op> ops, const Step& step) {
  const int overlap_rows =
      transport_ != nullptr && step.phase == Phase::kPrefill ? transport_->overlap_rows() : 0;
  const bool overlaps = overlap_rows > 0 && step.rows >= 2 * overlap_rows;
  const Op* held = nullptr;  // A product whose all-reduce comes next.
  for (size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    if (hooks_.before_op) hooks_.before_op(index_, op, step);
    const auto* sum = std::get_if<AllReduceOp>(&op);
    if (overlaps && sum != nullptr) {
      RETURN_IF_ERROR(EnqueueOverlapped(std::exchange(held, nullptr), *sum, step));
    } else if (overlaps && i + 1 < ops.size() && Feeds(op, ops[i + 1])) {
      held = &op;
    } else {
      RETURN_IF_ERROR(IsExchange(op) ? RunExchange(*transport_, op, step) : backend_.Run(op, step));
    }
  }
  return absl::OkStatus();
}

// Each piece of rows travels while the next is computed. A die with no `product` cuts its sum alike.
absl::Status Executor::EnqueueOverlapped(const Op* product, const AllReduceOp& sum, const Step& step) {
  const int size = transport_->overlap_rows();
  Step piece = step;
  for (int first = 0; first < step.rows; first += piece.rows) {
    piece.rows = step.rows - first < 2 * size ? step.rows - first : size;
    if (product != nullptr) RETURN_IF_ERROR(backend_.Run(FromRow(*product, first), piece));
    RETURN_IF_ERROR(transport_->BeginAllReduce(
        {sum.x + static_cast<size_t>(first) * sum.width, sum.width, sum.barrier}, piece));
  }
  return transport_->Join();
}

absl::Status Executor::Enqueue(const Piece& piece, const Step& step) {
  if (piece.graph != nullptr) return piece.graph->Launch();
  if (piece.copies_input) RETURN_IF_ERROR(CopyInput(step.rows));
  return Enqueue(piece.ops, step);
}

absl::Status Executor::EnqueuePrefill(const Pass& pass) {
  const int rows = static_cast<int>(pass.rows.size());
  RETURN_IF_ERROR(CopyInput(rows));
  RETURN_IF_ERROR(
      backend_.Copy(program_.input.prefill_rows, program_.host_input.prefill_rows, sizeof(RowInfo) * rows));
  RETURN_IF_ERROR(Enqueue(program_.prefill, MakeStep(Phase::kPrefill, rows)));
  if (pass.candidates == 0 || program_.head.target_count == 0) return absl::OkStatus();
  return Enqueue({HeadOf(rows - 1), program_.candidates}, MakeStep(Phase::kDecode, 1));
}

absl::Status Executor::CopyLogits(int first_row, int rows) {
  if (program_.head.target_count == 0) return absl::OkStatus();
  const size_t width = program_.candidates.width;
  return backend_.Copy(program_.host_logits + first_row * width,
                       program_.candidates.logits + first_row * width, sizeof(float) * rows * width);
}

absl::Status Executor::Run(const Pass& pass) {
  const int rows = static_cast<int>(pass.rows.size());
  // A launch blocks, beyond any deadline, if the queue fills up behind a stuck kernel.
  std::optional<Watchdog> watchdog;
  if (backend_.info().kind != DieKind::kCpu) {
    watchdog.emplace(absl::Minutes(1) + 2 * absl::Seconds(LimitSeconds(rows)), backend_.info().name,
                     Watchdog::kDriverHung);
  }
  FillInput(pass);
  if (rows == 1) next_tag_ += program_.all_reduces;  // Only one-row exchanges are tagged.
  if (pass.phase == Phase::kPrefill) {
    RETURN_IF_ERROR(EnqueuePrefill(pass));
  } else if (decode_.empty()) {  // Before Capture.
    for (const Piece& piece : CutDecode(rows))
      RETURN_IF_ERROR(Enqueue(piece, MakeStep(Phase::kDecode, rows)));
  } else {
    for (const Piece& piece : decode_[rows - 1])
      RETURN_IF_ERROR(Enqueue(piece, MakeStep(Phase::kDecode, rows)));
  }
  for (int row = 0; (pass.logit_rows >> row) != 0; ++row) {
    if ((pass.logit_rows >> row & 1) != 0) RETURN_IF_ERROR(CopyLogits(row, 1));
  }
  RETURN_IF_ERROR(Finish(rows));
  ++passes_;
  changed_.Notify();
  return absl::OkStatus();
}

void Executor::WaitBehind(Executor& earlier) const {
  earlier.Await([&] { return earlier.passes_ > passes_; });
}

absl::Status Executor::FetchLogits(int first_row, int rows) {
  if (program_.head.target_count == 0) return absl::OkStatus();
  RETURN_IF_ERROR(backend_.Run(HeadOf(first_row), MakeStep(Phase::kPrefill, rows)));
  RETURN_IF_ERROR(CopyLogits(0, rows));
  return Finish(rows);
}

absl::Status Executor::Copy(absl::Span<const Move> moves) {
  for (const Move& move : moves) RETURN_IF_ERROR(backend_.Copy(move.to, move.from, move.bytes));
  return Finish(1);
}

// A backstop for waits that cannot time themselves out.
double Executor::LimitSeconds(int rows) const { return 1 + config_.timeout_s * TimeoutsFor(rows); }

absl::Status Executor::Finish(int rows) {
  const double limit_s = LimitSeconds(rows);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(limit_s);
  const auto health = [this] { return transport_ != nullptr ? transport_->Health() : absl::OkStatus(); };
  RETURN_IF_ERROR(backend_.Finish([&] {
    if (std::chrono::steady_clock::now() < deadline) return health();
    return absl::DeadlineExceededError(absl::StrFormat(
        "no result after %.0f s. If the die is only slow, raise --timeout; otherwise look for errors in "
        "dmesg and nvidia-smi",
        limit_s));
  }));
  return health();
}

void Executor::Abort() {
  if (transport_ != nullptr) transport_->Abort();
  aborted_ = true;
  changed_.Notify();
}

void Executor::Disconnect() {
  decode_.clear();
  transport_.reset();
}

absl::Span<const Candidate> Executor::Candidates(int row) const {
  const CandidatesOp& op = program_.candidates;
  if (op.width == 0) return {};
  return {op.candidates + static_cast<size_t>(row) * op.width, static_cast<size_t>(op.counts[row])};
}

absl::Span<const float> Executor::Logits(int row) const {
  const size_t width = program_.candidates.width;
  return {program_.host_logits + row * width, width};
}

}  // namespace tandem

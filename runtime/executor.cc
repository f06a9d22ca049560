#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "kernels/quant/quant.h"
#include "runtime/plan/lower.h"

namespace tandem {

Executor::Executor(const ModelSpec& spec, const RunConfig& config, std::unique_ptr<Backend> backend)
    : spec_(spec),
      config_(config),
      backend_(std::move(backend)),
      embedding_scratch_(spec.embedding.row_bytes()) {}

absl::Status Executor::Allocate(const Placement& placement, int die, const Capacity& capacity) {
  const Regions<size_t> bytes = Lower(spec_, placement, die, capacity, backend_->footprint()).bytes;
  // A die with no share of anything still needs addresses.
  ASSIGN_OR_RETURN(memory_.weights, backend_->Allocate(std::max<size_t>(bytes.weights, 1)));
  ASSIGN_OR_RETURN(memory_.caches, backend_->Allocate(std::max<size_t>(bytes.caches, 1)));
  ASSIGN_OR_RETURN(memory_.work, backend_->Allocate(bytes.work));
  ASSIGN_OR_RETURN(memory_.host, backend_->AllocateHost(bytes.host));
  program_ = Lower(spec_, placement, die, capacity, backend_->footprint(),
                   {memory_.weights.get(), memory_.caches.get(), memory_.work.get(), memory_.host.get()});
  return absl::OkStatus();
}

Step Executor::MakeStep(Phase phase, int rows) const {
  StepHeader* header = program_.input.header;
  return {phase, rows, phase == Phase::kDecode ? header->rows : program_.input.prefill_rows,
          &header->first_tag, program_.scratch};
}

std::vector<Op> Executor::HeadOps(int first_row) const {
  if (program_.head.target_count == 0) return {};
  ProjectOp head = program_.head;
  head.input.x += static_cast<size_t>(first_row) * spec_.width;
  return {head, program_.candidates};
}

std::vector<Executor::Piece> Executor::CutDecode(int rows) const {
  const bool fold = rows == 1 && transport_ != nullptr && transport_->folds_into_kernels();
  std::vector<Op> ops = fold ? FoldExchanges(program_.layers) : program_.layers;
  for (const Op& op : HeadOps(0)) ops.push_back(op);

  std::vector<Piece> pieces(1);
  pieces[0].copies_input = true;
  bool ended = false;
  for (const Op& op : ops) {
    if (config_.graphs == Graphs::kFragments && (ended || std::holds_alternative<AllReduceOp>(op))) {
      pieces.emplace_back();
    }
    pieces.back().ops.push_back(op);
    ended = IsBarrier(op);
  }
  return pieces;
}

absl::Status Executor::WarmUpAlone() {
  std::vector<Op> ops = HeadOps(0);
  std::copy_if(program_.layers.begin(), program_.layers.end(), std::back_inserter(ops),
               [](const Op& op) { return !IsBarrier(op); });
  const Token token = 0;
  const RowInfo row = {0, 0};
  FillInput({Phase::kDecode, {&token, 1}, {&row, 1}});
  RETURN_IF_ERROR(CopyInput(1));
  RETURN_IF_ERROR(Enqueue(ops, MakeStep(Phase::kDecode, 1)));
  return Finish(1);
}

absl::Status Executor::Capture() {
  for (int rows = 1; rows <= config_.sequences; ++rows) {
    std::vector<Piece>& pieces = decode_.emplace_back(CutDecode(rows));
    if (config_.graphs == Graphs::kOff) continue;
    for (Piece& piece : pieces) {
      // Fragments exist for transports that cannot be captured, so their exchanges stay outside.
      if (!piece.copies_input && std::holds_alternative<AllReduceOp>(piece.ops[0])) continue;
      const auto enqueue = [&] { return Enqueue(piece, MakeStep(Phase::kDecode, rows)); };
      ASSIGN_OR_RETURN(piece.graph, backend_->Capture(enqueue));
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
  float* row = input.residual;
  for (const Token token : pass.tokens) {
    DequantizeRow(spec_.embedding.type, spec_.embedding.row(token, embedding_scratch_.data()), spec_.width,
                  row);
    row += spec_.width;
  }
}

absl::Status Executor::CopyInput(int rows) {
  return backend_->Copy(program_.input.header, program_.host_input.header,
                        sizeof(StepHeader) + sizeof(float) * rows * spec_.width);
}

absl::Status Executor::Enqueue(absl::Span<const Op> ops, const Step& step) {
  for (const Op& op : ops) {
    const auto* sum = std::get_if<AllReduceOp>(&op);
    RETURN_IF_ERROR(sum != nullptr ? transport_->AllReduce(*sum, step) : backend_->Run(op, step));
  }
  return absl::OkStatus();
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
      backend_->Copy(program_.input.prefill_rows, program_.host_input.prefill_rows, sizeof(RowInfo) * rows));
  RETURN_IF_ERROR(Enqueue(program_.layers, MakeStep(Phase::kPrefill, rows)));
  if (pass.candidates == 0) return absl::OkStatus();
  return Enqueue(HeadOps(rows - 1), MakeStep(Phase::kDecode, 1));
}

absl::Status Executor::CopyLogits(int rows) {
  if (program_.head.target_count == 0) return absl::OkStatus();
  return backend_->Copy(program_.host_logits, program_.candidates.logits,
                        sizeof(float) * rows * program_.candidates.width);
}

absl::Status Executor::Run(const Pass& pass) {
  const int rows = static_cast<int>(pass.rows.size());
  FillInput(pass);
  if (rows == 1) next_tag_ += program_.barriers;  // Only one-row exchanges are tagged.
  if (pass.phase == Phase::kPrefill) {
    RETURN_IF_ERROR(EnqueuePrefill(pass));
  } else if (decode_.empty()) {  // Before Capture.
    for (const Piece& piece : CutDecode(rows))
      RETURN_IF_ERROR(Enqueue(piece, MakeStep(Phase::kDecode, rows)));
  } else {
    for (const Piece& piece : decode_[rows - 1])
      RETURN_IF_ERROR(Enqueue(piece, MakeStep(Phase::kDecode, rows)));
  }
  if (pass.all_logits) RETURN_IF_ERROR(CopyLogits(pass.phase == Phase::kDecode ? rows : 1));
  return Finish(rows);
}

absl::Status Executor::FetchLogits(int first_row, int rows) {
  if (program_.head.target_count == 0) return absl::OkStatus();
  RETURN_IF_ERROR(backend_->Run(HeadOps(first_row)[0], MakeStep(Phase::kPrefill, rows)));
  RETURN_IF_ERROR(CopyLogits(rows));
  return Finish(rows);
}

absl::Status Executor::Finish(int rows) {
  // A backstop for waits that cannot time themselves out. A long chunk is slow with no die at fault.
  constexpr double kRowsPerTimeout = 128;
  const double limit_s = 1 + config_.timeout_s * std::max(1.0, rows / kRowsPerTimeout);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(limit_s);
  const auto health = [this] { return transport_ != nullptr ? transport_->Health() : absl::OkStatus(); };
  RETURN_IF_ERROR(backend_->Finish([&] {
    if (std::chrono::steady_clock::now() < deadline) return health();
    return absl::DeadlineExceededError(absl::StrFormat(
        "no result after %.0f s. If the die is only slow, raise --timeout; otherwise look for errors in "
        "dmesg and nvidia-smi",
        limit_s));
  }));
  return health();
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

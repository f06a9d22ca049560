#include "runtime/execute/executor.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cuda/device/profiler_range.h"
#include "kernels/row_slice.h"
#include "runtime/plan/host_lowering.h"
#include "runtime/plan/lower.h"

namespace tandem {

Executor::Executor(const ModelSpec& spec, const RunConfig& config, const Hooks& hooks, int index,
                   Backend& backend)
    : spec_(spec),
      config_(config),
      hooks_(hooks),
      index_(index),
      backend_(backend),
      limits_(backend.info(), static_cast<int>(spec.layers.size()), absl::Seconds(config.timeout_s),
              hooks.driver_patience),
      recorder_(backend) {}

void Executor::Connect(std::unique_ptr<Transport> transport) {
  limits_.set_transport_times_out(transport->times_out());
  transport_ = std::move(transport);
}

absl::Status Executor::Allocate(const Regions<size_t>& bytes, size_t paged_bytes) {
  const Watchdog watchdog = limits_.Guard();
  // A die with no share of anything still needs addresses.
  const size_t weight_bytes = std::max<size_t>(bytes.weights, 1);
  ASSIGN_OR_RETURN(memory_.pages, backend_.Allocate(std::max<size_t>(bytes.pages, 1)));
  ASSIGN_OR_RETURN(memory_.states, backend_.Allocate(std::max<size_t>(bytes.states, 1)));
  ASSIGN_OR_RETURN(memory_.work, backend_.Allocate(bytes.work));
  ASSIGN_OR_RETURN(memory_.host, backend_.AllocateHost(bytes.host));
  ASSIGN_OR_RETURN(memory_.weights, backend_.AllocateWeights(weight_bytes, weight_bytes - paged_bytes));
  if (bytes.experts > 0) {
    ASSIGN_OR_RETURN(host_experts_, HostExperts::Create(backend_, bytes.experts));
  }
  return absl::OkStatus();
}

Regions<std::byte*> Executor::addresses() const {
  return {memory_.weights.get(), memory_.pages.get(),
          memory_.states.get(),  memory_.work.get(),
          memory_.host.get(),    host_experts_ != nullptr ? host_experts_->weights() : nullptr};
}

Step Executor::MakeStep(int rows, bool single_rows) const {
  Step step;
  step.rows = rows;
  step.single_rows = single_rows || rows == 1;
  step.row_info = step.is_short() ? program_.input.header->rows : program_.input.long_rows;
  step.host_row_info = step.is_short() ? nullptr : program_.host_input.long_rows;
  step.first_tag = &program_.input.header->first_tag;
  step.scratch = program_.scratch;
  step.rows_ahead = limits_.rows_ahead();
  step.rehearsed = step.is_short() && (rehearsed_ || single_rows);  // Folded exchanges pass no gate.
  return step;
}

Executor::Fragments Executor::Cut(absl::Span<const Op> ops) const {
  const std::vector<FragmentOps> cuts = CutIntoFragments(ops, config_.graphs);
  Fragments fragments(cuts.begin(), cuts.end());
  fragments.front().opens = true;
  return fragments;
}

absl::Status Executor::Prepare() {
  if (host_experts_ != nullptr) RETURN_IF_ERROR(host_experts_->Prepare(program_, config_.math));
  const Watchdog watchdog = limits_.Guard();
  if (program_.input.ring_table != nullptr) {
    RETURN_IF_ERROR(backend_.Copy(program_.input.ring_table, program_.host_input.ring_table,
                                  sizeof(int32_t) * StageRings(program_)));
  }
  const bool folds = transport_ != nullptr && transport_->folds_into_kernels();
  one_row_ = folds ? FoldExchanges(program_.decode) : program_.decode;
  for (int rows = 1; rows <= program_.capacity.decode_rows(); ++rows)
    decode_.emplace_back(Cut(rows == 1 ? one_row_ : program_.decode)).back().closes = true;
  for (int rows = 1; rows <= program_.capacity.short_rows(); ++rows)
    layers_.push_back(Cut(program_.short_layers));
  // A transport that times out says where it waited, but a die may stall with none waiting for it.
  Recorder::Track track =
      limits_.transport_times_out() ? Recorder::Track::kLayers : Recorder::Track::kIntervals;
  if (backend_.info().kind == DieKind::kCpu) track = Recorder::Track::kNothing;  // See TimeLimits::BeginOp.
  RETURN_IF_ERROR(
      recorder_.Prepare(program_, one_row_, index_ - index_ % GroupSize(config_), config_.recording, track));
  return Finish();
}

absl::Status Executor::Rehearse(const StepPlan& step) {
  const Watchdog watchdog = limits_.Guard();
  RETURN_IF_ERROR(Stage(step));
  RETURN_IF_ERROR(CopyInput(step.rows));
  for (const Op& op : step.is_decode() ? program_.decode : program_.short_layers) {
    if (!IsExchange(op)) RETURN_IF_ERROR(backend_.Run(op, MakeStep(step.rows, step.is_decode())));
  }
  return Finish(step.rows);
}

absl::Status Executor::RehearseHead() {
  const Watchdog watchdog = limits_.Guard();
  for (int rows = 2; rows <= std::min(program_.capacity.step_rows(), Capacity::kHeadRows) && has_head();
       ++rows) {
    RETURN_IF_ERROR(backend_.Run(program_.head, MakeStep(rows)));
    RETURN_IF_ERROR(backend_.Run(program_.candidates, MakeStep(rows)));
    RETURN_IF_ERROR(Finish(rows));
  }
  return absl::OkStatus();
}

absl::Status Executor::Capture() {
  rehearsed_ = true;
  if (config_.graphs == Graphs::kOff) return absl::OkStatus();
  // A token's graph comes first: on an H100 it ran 2% slower when another had been captured before it.
  for (int rows = 1; rows <= static_cast<int>(decode_.size()); ++rows) {
    recorder_.Follow(rows == 1 ? Recorder::kOneRow : Recorder::kRows);
    RETURN_IF_ERROR(Capture(decode_[rows - 1], MakeStep(rows)));
  }
  recorder_.Follow(Recorder::kLayers);
  for (int rows = 1; rows <= static_cast<int>(layers_.size()); ++rows)
    RETURN_IF_ERROR(Capture(layers_[rows - 1], MakeStep(rows, /*single_rows=*/false)));
  return absl::OkStatus();
}

absl::Status Executor::Capture(Fragments& fragments, const Step& step) {
  const Watchdog watchdog = limits_.Guard();
  for (Fragment& fragment : fragments) {
    if (fragment.eager) continue;
    ASSIGN_OR_RETURN(fragment.graph, backend_.Capture([&] { return Enqueue(fragment, step); }));
  }
  return absl::OkStatus();
}

absl::Status Executor::Stage(const StepPlan& step) {
  program_.host_input.header->first_tag = next_tag_;
  StageRows(spec_, program_, step);
  StageOutputs(program_, HeadBatch(program_.capacity, step, 0));
  for (const StepPlan::Run& run : step.runs) {
    const Range changed = StagePages(program_, run);
    if (changed.size() == 0) continue;
    RETURN_IF_ERROR(backend_.Copy(program_.input.page_table + changed.begin,
                                  program_.host_input.page_table + changed.begin,
                                  sizeof(int32_t) * changed.size()));
  }
  return absl::OkStatus();
}

absl::Status Executor::CopyInput(int rows) {
  if (const StepInput& input = program_.input; input.embeddings != nullptr && rows > 0) {
    const StepInput& staged = program_.host_input;
    RETURN_IF_ERROR(backend_.Copy(input.embeddings, staged.embeddings, sizeof(float) * rows * spec_.width));
    RETURN_IF_ERROR(backend_.Copy(input.layer_embeddings, staged.layer_embeddings,
                                  sizeof(float) * rows * spec_.layer_embedding.cols));
  }
  const size_t embedding_bytes = program_.takes_embedding ? sizeof(float) * rows * spec_.width : 0;
  return backend_.Copy(program_.input.header, program_.host_input.header,
                       sizeof(StepHeader) + embedding_bytes);
}

absl::Status Executor::Enqueue(absl::Span<const Op> ops, size_t first, Step step) {
  const int overlap_rows = transport_ != nullptr && !step.is_short() ? transport_->overlap_rows() : 0;
  const bool overlaps = overlap_rows > 0 && step.rows >= 2 * overlap_rows;
  const Op* held = nullptr;  // A product whose all-reduce comes next.
  for (size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    limits_.BeginOp(recorder_.layout().ops[first + i].layer);
    if (hooks_.before_op) hooks_.before_op(index_, op, step);
    const auto* sum = std::get_if<AllReduceOp>(&op);
    if (overlaps && sum != nullptr)
      RETURN_IF_ERROR(EnqueueOverlapped(std::exchange(held, nullptr), *sum, step));
    RETURN_IF_ERROR(recorder_.StampBefore(first + i));
    step.times = recorder_.TimesOf(first + i);
    if (overlaps && sum != nullptr) {
      RETURN_IF_ERROR(transport_->Join());
    } else if (overlaps && i + 1 < ops.size() && Feeds(op, ops[i + 1])) {
      held = &op;
    } else if (HostLayerOf(op) != kAbsent) {
      RETURN_IF_ERROR(ExchangeWithHost(op, step.rows));
    } else {
      RETURN_IF_ERROR(IsExchange(op) ? RunExchange(*transport_, op, step) : backend_.Run(op, step));
    }
  }
  return absl::OkStatus();
}

absl::Status Executor::ExchangeWithHost(const Op& op, int rows) {
  if (program_.capacity.fetches(rows)) return host_experts_->Fetch(HostLayerOf(op));
  if (const auto* send = std::get_if<SendOp>(&op))
    return host_experts_->Send(*send, rows, [&] { return Finish(rows); });
  ASSIGN_OR_RETURN(HostTimes times, host_experts_->Receive(std::get<ReceiveOp>(op), rows));
  if (rows > kMaxBatchRows) times.up_bytes = times.down_bytes = 0;  // They are those of one token.
  recorder_.NoteHost(times);
  return absl::OkStatus();
}

// Each slice of rows travels while the next is computed. A die with no `product` cuts its sum alike.
absl::Status Executor::EnqueueOverlapped(const Op* product, const AllReduceOp& sum, const Step& step) {
  const int size = transport_->overlap_rows();
  Step slice = step;
  for (int first = 0; first < step.rows; first += slice.rows) {
    slice.rows = step.rows - first < 2 * size ? step.rows - first : size;
    if (product != nullptr) RETURN_IF_ERROR(backend_.Run(ProductFromRow(*product, first), slice));
    RETURN_IF_ERROR(transport_->BeginAllReduce(
        {sum.x + static_cast<size_t>(first) * sum.width, sum.width, sum.barrier}, slice));
  }
  return absl::OkStatus();
}

absl::Status Executor::Enqueue(const Fragment& fragment, const Step& step) {
  if (fragment.graph != nullptr) return fragment.graph->Launch();
  if (fragment.opens) RETURN_IF_ERROR(CopyInput(step.rows));
  RETURN_IF_ERROR(Enqueue(fragment.ops, fragment.first, step));
  return fragment.closes ? recorder_.Close() : absl::OkStatus();
}

absl::Status Executor::EnqueueDecode(int rows) {
  recorder_.Follow(rows == 1 ? Recorder::kOneRow : Recorder::kRows);
  for (const Fragment& fragment : decode_[rows - 1]) RETURN_IF_ERROR(Enqueue(fragment, MakeStep(rows)));
  return absl::OkStatus();
}

absl::Status Executor::EnqueueLayers(const StepPlan& plan) {
  const Outputs outputs = has_head() ? HeadBatch(program_.capacity, plan, 0) : Outputs();
  const Step step = MakeStep(plan.rows, /*single_rows=*/false);
  const bool fetches = host_experts_ != nullptr && program_.capacity.fetches(step.rows);
  if (fetches) {
    recorder_.Follow(outputs.empty() ? Recorder::kFetching : Recorder::kFetchingAndHead);
  } else {
    recorder_.Follow(outputs.empty() ? Recorder::kLayers : Recorder::kLayersAndHead);
  }
  if (step.is_short()) {
    for (const Fragment& fragment : layers_[step.rows - 1]) RETURN_IF_ERROR(Enqueue(fragment, step));
  } else {
    RETURN_IF_ERROR(CopyInput(step.rows));
    RETURN_IF_ERROR(backend_.Copy(program_.input.long_rows, step.host_row_info, sizeof(RowInfo) * step.rows));
    if (fetches) RETURN_IF_ERROR(host_experts_->BeginFetching());
    RETURN_IF_ERROR(Enqueue(fetches ? program_.host.fetching : program_.layers, 0, step));
  }
  if (!outputs.empty()) RETURN_IF_ERROR(EnqueueHead(outputs));
  return recorder_.Close();
}

absl::Status Executor::EnqueueHead(Outputs outputs) {
  const int count = static_cast<int>(outputs.size());
  const size_t width = spec_.width;
  ProjectOp head = program_.head;
  if (outputs.back().row - outputs.front().row < count) {
    head.input = FromRow(head.input, outputs.front().row, spec_.width);
  } else {
    for (size_t i = 0; i < outputs.size(); ++i) {
      RETURN_IF_ERROR(backend_.Copy(program_.gathered + i * width, head.input.x + outputs[i].row * width,
                                    sizeof(float) * width));
    }
    head.input.x = program_.gathered;
  }
  const size_t first = recorder_.layout().ops.size() - 2;  // The two are the last of the step's.
  RETURN_IF_ERROR(Enqueue({head}, first, MakeStep(count)));
  return Enqueue({program_.candidates}, first + 1,
                 MakeStep(std::min(count, program_.capacity.candidate_rows())));
}

absl::Status Executor::CopyLogits(Outputs outputs) {
  const size_t width = program_.candidates.width;
  for (size_t i = 0; i < outputs.size() && has_head(); ++i) {
    if (outputs[i].candidates != Engine::kAllLogits) continue;
    RETURN_IF_ERROR(backend_.Copy(program_.host_logits + i * width, program_.candidates.logits + i * width,
                                  sizeof(float) * width));
  }
  return absl::OkStatus();
}

absl::Status Executor::Run(const StepPlan& step, int rows_ahead) {
  limits_.set_rows_ahead(rows_ahead);
  RETURN_IF_ERROR(Launch(step));
  RETURN_IF_ERROR(Wait());
  limits_.set_rows_ahead(0);  // After a failure, its message tells the time that was waited.
  return absl::OkStatus();
}

absl::Status Executor::Launch(const StepPlan& step) {
  const ProfilerRange range(step.is_decode() ? "decode" : "prefill");
  limits_.BeginStep(step.rows);
  absl::Cleanup unguard = [this] { limits_.EndStep(); };
  in_step_ = true;
  rows_ = step.rows;
  launched_ = &step;
  RETURN_IF_ERROR(Stage(step));
  if (step.rows == 1) next_tag_ += program_.all_reduces;  // Only one-row exchanges are tagged.
  RETURN_IF_ERROR(step.is_decode() ? EnqueueDecode(step.rows) : EnqueueLayers(step));
  RETURN_IF_ERROR(CopyLogits(HeadBatch(program_.capacity, step, 0)));
  std::move(unguard).Cancel();
  return absl::OkStatus();
}

absl::Status Executor::Wait() {
  const absl::Cleanup unguard = [this] { limits_.EndStep(); };
  RETURN_IF_ERROR(program_.mtp ? FinishWithMtp(*launched_) : Finish(rows_));
  recorder_.Keep();
  in_step_ = false;
  ++steps_;
  changed_.Notify();
  return absl::OkStatus();
}

absl::Status Executor::RunHead(Outputs outputs) {
  if (!has_head()) return absl::OkStatus();
  const Watchdog watchdog = limits_.Guard();
  StageOutputs(program_, outputs);
  RETURN_IF_ERROR(CopyInput(/*rows=*/0));
  RETURN_IF_ERROR(EnqueueHead(outputs));
  RETURN_IF_ERROR(recorder_.Close());
  RETURN_IF_ERROR(CopyLogits(outputs));
  return Finish();
}

absl::Status Executor::LaunchMasks(Outputs outputs, absl::Span<const TokenMask* const> masks) {
  if (!has_head()) return absl::OkStatus();
  const Watchdog watchdog = limits_.Guard();
  CandidatesOp op = program_.candidates;
  const size_t words = op.mask_words();
  int rows = 0;
  for (size_t row = 0; row < masks.size(); ++row) {
    if (masks[row] == nullptr) continue;
    std::copy_n(&masks[row]->words[op.first_token / 32], words, program_.host_masks + row * words);
    op.masked_rows |= 1U << row;
    rows = static_cast<int>(row) + 1;
  }
  if (rows > 0) {
    RETURN_IF_ERROR(backend_.Copy(op.masks, program_.host_masks, sizeof(uint32_t) * rows * words));
    RETURN_IF_ERROR(backend_.Run(op, MakeStep(rows)));
  }
  return CopyLogits(outputs);
}

absl::Span<const Candidate> Executor::Candidates(size_t output) const {
  const CandidatesOp& op = program_.candidates;
  if (op.width == 0) return {};
  return {op.candidates + output * op.width, static_cast<size_t>(op.counts[output])};
}

absl::Span<const float> Executor::Logits(size_t output) const {
  const size_t width = program_.candidates.width;
  return {program_.host_logits + output * width, width};
}

absl::StatusOr<std::vector<std::vector<float>>> Executor::Hidden(absl::Span<const int> rows) {
  const Watchdog watchdog = limits_.Guard();
  const size_t width = spec_.width;
  const Input& input = program_.head.input;
  float* staged = program_.host_input.residual;  // Free until the next step.
  RETURN_IF_ERROR(backend_.Copy(staged, input.weight, sizeof(float) * width));
  RETURN_IF_ERROR(Finish());
  const std::vector<float> weight(staged, staged + width);
  RETURN_IF_ERROR(backend_.Copy(staged, input.x + rows.front() * width,
                                sizeof(float) * width * (rows.back() + 1 - rows.front())));
  RETURN_IF_ERROR(Finish());
  std::vector<std::vector<float>> hidden;
  for (const int row : rows) {
    const float* x = staged + (row - rows.front()) * width;
    const double scale = 1 / std::sqrt(std::inner_product(x, x + width, x, 0.0) / spec_.width + input.eps);
    std::vector<float>& normed = hidden.emplace_back(width);
    for (size_t i = 0; i < width; ++i)
      normed[i] = static_cast<float>(x[i] * scale * weight[i] / spec_.logit_scale);
  }
  return hidden;
}

absl::Status Executor::Copy(const Transfer& transfer) {
  const Watchdog watchdog = limits_.Guard();
  std::byte* host = transfer.host;
  const auto copy = [&](std::byte* all, size_t bytes) {
    std::byte* own = all + transfer.index * bytes;
    if (transfer.on_dies()) return backend_.Copy(own, all + transfer.source * bytes, bytes);
    std::byte* part = std::exchange(host, host + bytes);
    return transfer.to_host() ? backend_.Copy(part, own, bytes) : backend_.Copy(own, part, bytes);
  };
  if (!transfer.is_state()) {
    for (const KvPool& pool : transfer.is_ring_page() ? program_.ring_pools : program_.kv_pools)
      RETURN_IF_ERROR(copy(pool.first, pool.page_bytes));
  } else if (program_.state_bytes > 0) {
    RETURN_IF_ERROR(copy(memory_.states.get(), program_.state_bytes));
  }
  return Finish();
}

absl::Status Executor::Finish(int rows, const std::function<absl::Status()>& enqueue_unawaited) {
  Deadline deadline(limits_.Limit(rows));
  const auto health = [this] { return transport_ != nullptr ? transport_->Health() : absl::OkStatus(); };
  const auto keep_waiting = [&] {
    if (!deadline.Passed()) return health();
    return absl::DeadlineExceededError(absl::StrCat(
        "no result after ", absl::FormatDuration(limits_.Limit(rows)), ". If the die is only slow, raise ",
        Option("timeout"), "; otherwise look for errors in dmesg and nvidia-smi"));
  };
  RETURN_IF_ERROR(enqueue_unawaited ? backend_.FinishBefore(enqueue_unawaited, keep_waiting)
                                    : backend_.Finish(keep_waiting));
  return health();
}

void Executor::WaitBehind(Executor& earlier) const {
  earlier.Await([&] { return earlier.steps_ > steps_; });
}

void Executor::Abort() {
  if (transport_ != nullptr) transport_->Abort();
  aborted_ = true;
  changed_.Notify();
}

void Executor::Disconnect() {
  decode_.clear();
  layers_.clear();
  transport_.reset();
}

}  // namespace tandem

#include "runtime/execute/host_experts.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"
#include "runtime/plan/lower.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<HostExperts>> HostExperts::Create(Backend& die, size_t weight_bytes) {
  std::unique_ptr<HostExperts> host(new HostExperts(die));
  ASSIGN_OR_RETURN(host->weights_, cpu::MapZeroedPages(weight_bytes));
  cpu::InterleaveOverSockets(host->weights(), weight_bytes);
  return host;
}

absl::Status HostExperts::Prepare(const Program& program, Math math) {
  program_ = &program.host;
  CpuOptions options;
  options.threads = program.capacity.host_threads;
  options.math = math;
  options.bursts = true;
  ASSIGN_OR_RETURN(threads_, CreateCpuBackend(options));
  if (program_->fetching.empty()) return absl::OkStatus();
  const Watchdog watchdog(absl::Minutes(20), die_.info().name, Watchdog::kDriverHung);
  absl::StatusOr<Memory> pin = die_.Pin(weights(), program.bytes.experts);
  if (pin.ok()) {
    pin_ = *std::move(pin);
  } else {
    spdlog::warn(
        "the driver will not pin the {} MiB of experts in host memory, so long prompts will be slower",
        program.bytes.experts >> 20);
  }
  return absl::OkStatus();
}

absl::Status HostExperts::Send(const SendOp& op, int rows, absl::FunctionRef<absl::Status()> finish) {
  const Message& inputs = program_->layers[op.barrier].inputs;
  for (int i = 0; i < inputs.segment_count; ++i) {
    RETURN_IF_ERROR(die_.Copy(inputs.segments[i].data, op.message.segments[i].data,
                              sizeof(float) * rows * inputs.segments[i].width));
  }
  RETURN_IF_ERROR(finish());
  return threads_->Stamp(&sent_ns_);
}

absl::StatusOr<HostTimes> HostExperts::Receive(const ReceiveOp& op, int rows) {
  const HostLayer& layer = program_->layers[op.barrier];
  OpTimes up = {};
  OpTimes down = {};
  Step step;
  step.rows = rows;
  step.scratch = program_->scratch;
  step.times = &up;
  RETURN_IF_ERROR(threads_->Run(layer.up, step));
  step.times = &down;
  RETURN_IF_ERROR(threads_->Run(layer.down, step));
  RETURN_IF_ERROR(
      die_.Copy(op.message.segments[0].data, layer.result, sizeof(float) * op.message.floats(rows)));
  return HostTimes{up.begin - sent_ns_, down.begin - sent_ns_, down.end - sent_ns_, WeightBytes(layer.up),
                   WeightBytes(layer.down)};
}

absl::Status HostExperts::Prefetch(size_t layer, size_t matrix) {
  if (layer == program_->layers.size()) return absl::OkStatus();
  const Matrix held = program_->layers[layer].held()[matrix];
  return die_.Prefetch(program_->inboxes[matrix], held.data, CpuFootprint().MatrixBytes(held));
}

absl::Status HostExperts::BeginFetching() {
  for (size_t matrix = 0; matrix < program_->inboxes.size(); ++matrix) RETURN_IF_ERROR(Prefetch(0, matrix));
  return absl::OkStatus();
}

// Each inbox is refilled as soon as it has been emptied, so the bus does not wait for the repacking.
absl::Status HostExperts::Fetch(int layer) {
  for (size_t matrix = 0; matrix < program_->inboxes.size(); ++matrix) {
    RETURN_IF_ERROR(die_.LoadPanels(program_->layers[layer].fetched[matrix], program_->inboxes[matrix]));
    RETURN_IF_ERROR(Prefetch(layer + 1, matrix));
  }
  return absl::OkStatus();
}

}  // namespace tandem

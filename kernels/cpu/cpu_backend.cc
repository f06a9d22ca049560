#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <variant>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/portable_only.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tandem {
namespace cpu {

absl::Status RefuseBarrier(int barrier) {
  if (barrier == kNoBarrier) return absl::OkStatus();
  return absl::InvalidArgumentError("a CPU die cannot make an exchange; give it to the die's Transport");
}

absl::Status Run(const AllReduceOp& /*op*/, const Context& /*context*/) { return RefuseBarrier(0); }
absl::Status Run(const SendOp& /*op*/, const Context& /*context*/) { return RefuseBarrier(0); }
absl::Status Run(const ReceiveOp& /*op*/, const Context& /*context*/) { return RefuseBarrier(0); }

absl::Status Run(const NormOp& op, const Context& context) {
  const Kernels& kernels = context.kernels;
  context.pool.For(context.step.rows, [&](size_t row) {
    const float* x = op.x + row * op.width;
    float* out = op.out + row * op.width;
    if (op.addend == nullptr) {
      RmsNorm(kernels, x, op.weight, op.eps, op.width, out);
    } else {
      if (op.addend != op.out) std::copy_n(op.addend + row * op.addend_pitch, op.width, out);
      kernels.add_scaled(x, op.weight, InverseRms(kernels, x, op.eps, op.width), op.width, out);
    }
    if (op.scale != nullptr) kernels.scale(out, nullptr, *op.scale, op.width, out);
  });
  return absl::OkStatus();
}

absl::Status Run(const ClearOp& op, const Context& context) {
  std::fill_n(op.x, static_cast<size_t>(op.width) * context.step.rows, 0.0F);
  return absl::OkStatus();
}

namespace {

constexpr int kPrefillRows = 256;
constexpr std::chrono::microseconds kBetweenBursts{3000};  // Ten layers of the 35B on a K80.
constexpr size_t kLoadPieceBytes = size_t{256} << 10;

// Round figures for predictions, not measurements. Memory, which the dies share, caps the rate of reading.
constexpr double kThreadGbPerS = 4;
constexpr double kMemoryGbPerS = 60;
constexpr double kThreadTflops = 0.05;
constexpr double kOpUs = 1;
constexpr double kOpUsPerExtraThread = 0.2;

uint64_t Nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

struct Build {
  const char* name;
  const Kernels* kernels;
};

// In the order of InstructionSet.
constexpr Build kBuilds[] = {
    {"portable", &kPortableKernels},
#if defined(__x86_64__)
    {"AVX", &kAvxKernels},
    {"AVX2", &kAvx2Kernels},
#endif
};

class PanelFootprint final : public Footprint {
 public:
  size_t MatrixBytes(const Matrix& matrix) const override { return PanelOffset(matrix, matrix.count, 0); }

  size_t ScratchBytes(const Op& op, int rows) const override {
    return std::visit([&](const auto& typed) { return cpu::ScratchBytes(typed, rows); }, op);
  }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : build_(kBuilds[static_cast<int>(options.instructions)]),
        math_(options.math),
        info_(DescribeCpuDie(options)),
        pool_(options.bursts ? kBetweenBursts : Signal::kUsualYieldTime) {
    info_.free_bytes = AvailableMemoryBytes() / options.dies;
  }

  absl::Status Start(int threads) { return pool_.Start(threads); }

  const DieInfo& info() const override { return info_; }
  const Footprint& footprint() const override { return CpuFootprint(); }
  absl::Status Bind() override { return absl::OkStatus(); }
  absl::StatusOr<Memory> Allocate(size_t bytes) override { return MapZeroedPages(bytes); }
  absl::StatusOr<Memory> AllocateHost(size_t bytes) override { return MapZeroedPages(bytes); }

  absl::Status LoadMatrix(const Matrix& matrix, RowSource source) override {
    if (matrix.rows == 0 || matrix.cols == 0) return absl::OkStatus();
    const DTypeInfo type = InfoOf(matrix.type);
    if (matrix.cols % type.block_weights != 0) {
      return absl::InvalidArgumentError(absl::StrFormat("a %s matrix needs a multiple of %d columns, not %d",
                                                        std::string(type.name), type.block_weights,
                                                        matrix.cols));
    }
    const size_t row_bytes = RowBytes(matrix.type, matrix.cols);
    const auto piece_rows = static_cast<int>(RoundUp(CeilDiv(kLoadPieceBytes, row_bytes), kPanelRows));
    const int pieces = CeilDiv(matrix.rows, piece_rows);
    auto* panels = reinterpret_cast<uint8_t*>(const_cast<std::byte*>(matrix.data));
    pool_.For(matrix.count * pieces, [&](int item) {
      const int expert = item / pieces;
      const int first = item % pieces * piece_rows;
      const int count = std::min(piece_rows, matrix.rows - first);
      std::vector<uint8_t> rows(count * row_bytes);
      source(static_cast<int64_t>(expert) * matrix.rows + first, count, rows.data());
      PackPanels(matrix.type, rows.data(), count, matrix.cols, panels + PanelOffset(matrix, expert, first));
    });
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Run(const Op& op, const Step& step) override {
    const Context context = {*build_.kernels, pool_, math_, step};
    if (step.times != nullptr) step.times->begin = Nanoseconds();
    absl::Status status = std::visit([&](const auto& typed) { return cpu::Run(typed, context); }, op);
    if (step.times != nullptr) step.times->end = Nanoseconds();
    return status;
  }

  absl::Status Stamp(uint64_t* time) override {
    *time = Nanoseconds();
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> /*enqueue*/) override {
    return absl::UnimplementedError("CPU dies have no graphs; use " + Option("graphs off"));
  }

  absl::Status Finish(absl::FunctionRef<absl::Status()> /*keep_waiting*/) override {
    return absl::OkStatus();
  }

 private:
  Build build_;
  Math math_;
  DieInfo info_;
  ThreadPool pool_;
};

}  // namespace
}  // namespace cpu

InstructionSet BestInstructionSet() {
  if (PortableOnly::InForce()) return InstructionSet::kPortable;
#if defined(__x86_64__)
  // These also check that the system saves the wide registers. Not every compiler knows "f16c".
  if (!__builtin_cpu_supports("avx")) return InstructionSet::kPortable;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return avx2 ? InstructionSet::kAvx2 : InstructionSet::kAvx;
#else
  return InstructionSet::kPortable;
#endif
}

DieInfo DescribeCpuDie(const CpuOptions& options) {
  DieInfo info;
  info.name = absl::StrFormat("CPU die %d (%s, %d thread%s)", options.index,
                              cpu::kBuilds[static_cast<int>(options.instructions)].name, options.threads,
                              options.threads == 1 ? "" : "s");
  info.prefill_rows = cpu::kPrefillRows;
  info.read_gb_per_s = std::min(cpu::kThreadGbPerS * options.threads, cpu::kMemoryGbPerS / options.dies);
  info.launch_us = cpu::kOpUs + cpu::kOpUsPerExtraThread * (options.threads - 1);
  info.prefill_tflops = cpu::kThreadTflops * options.threads;
  return info;
}

const Footprint& CpuFootprint() {
  static const cpu::PanelFootprint footprint;
  return footprint;
}

absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const CpuOptions& options) {
  if (options.threads < 1 || options.dies < 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot run %d CPU dies of %d threads; use at least one of each", options.dies, options.threads));
  }
  if (options.instructions > BestInstructionSet()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "this processor lacks the instructions that were asked for; its best kernels are the %s ones",
        cpu::kBuilds[static_cast<int>(BestInstructionSet())].name));
  }
  auto backend = std::make_unique<cpu::CpuBackend>(options);
  RETURN_IF_ERROR(backend->Start(options.threads));
  return backend;
}

}  // namespace tandem

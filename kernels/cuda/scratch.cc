#include "kernels/cuda/scratch.h"

#include "kernels/cuda/workload.h"

namespace tandem::cuda {
namespace {

class DeviceFootprint final : public Footprint {
 public:
  size_t MatrixBytes(const Matrix& matrix) const override { return ExpertBytes(matrix) * matrix.count; }

  const char* UnmetRequirement(const Op& op) const override {
    static_assert(kMaxDeltaHeadDim == 128, "the text below names it");
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      if (attention->head_dim % 8 != 0 || attention->head_dim > 512)
        return "attention heads whose length is a multiple of 8, up to 512";
    } else if (const auto* delta = std::get_if<DeltaOp>(&op)) {
      const int dim = delta->head_dim;
      if (dim < 4 || dim > kMaxDeltaHeadDim || (dim & (dim - 1)) != 0)
        return "a delta-rule state size that is a power of two from 4 to 128";
    }
    return nullptr;
  }

  size_t ScratchBytes(const Op& op, int rows) const override {
    if (const auto* attention = std::get_if<AttentionOp>(&op))
      return SizeOf<AttentionScratch>(*attention, rows);
    if (std::holds_alternative<CandidatesOp>(op)) return SizeOf<CandidatesScratch>(rows);
    if (rows == 1) return 0;
    if (const auto* delta = std::get_if<DeltaOp>(&op)) return SizeOf<DeltaScratch>(*delta, rows);
    if (const auto* project = std::get_if<ProjectOp>(&op)) return SizeOf<ProjectScratch>(*project, rows);
    if (const auto* up = std::get_if<ExpertsUpOp>(&op)) return SizeOf<ExpertsUpScratch>(*up, rows);
    if (const auto* down = std::get_if<ExpertsDownOp>(&op)) return SizeOf<ExpertsDownScratch>(*down, rows);
    return 0;
  }

  std::vector<KernelWork> Kernels(const Op& op, const StepShape& step, const DieInfo& die) const override {
    return WorkloadOf(op, step, die);
  }

 private:
  template <typename Scratch, typename... Shape>
  static size_t SizeOf(const Shape&... shape) {
    Arena arena(nullptr);
    [[maybe_unused]] const Scratch scratch(arena, shape...);
    return arena.peak();
  }
};

}  // namespace

const Footprint& CudaFootprint() {
  static const DeviceFootprint footprint;
  return footprint;
}

}  // namespace tandem::cuda

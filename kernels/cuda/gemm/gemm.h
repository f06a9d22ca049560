// Products of more rows than the matvec takes: by tiles from the packed weights, or expanded for cuBLAS.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/gemm/blas.h"

namespace tandem::cuda {

// With `halves`, all the op's matrices take a Method that UsesHalves; without, none does.
absl::Status RunGemm(Queue& queue, Blas& blas, const ProjectOp& op, const Step& step, bool halves);
void LaunchGemm(Queue& queue, const ExpertsUpOp& op, const Step& step, bool halves);
void LaunchGemm(Queue& queue, const ExpertsDownOp& op, const Step& step, bool halves);

}  // namespace tandem::cuda

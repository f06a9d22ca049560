// All-reduces by direct writes, as kernels of their own.
#include "kernels/cuda/mailbox.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    SumOneRow(AllReduceOp op, const uint32_t* first_tag, Mailbox mailbox) {
  LetNextStart();
  AwaitPrevious();
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (index < op.width)
    op.x[index] = ExchangeOne(mailbox, *first_tag, op.barrier, index, __ldcg(op.x + index));
}

// Block b of each die handles the same elements, and waits only for block b of the others.
__global__ void __launch_bounds__(kThreads)
    SumRows(float4* x, int count, int barrier, Mailbox mailbox, BulkMailbox bulk) {
  AwaitPrevious();
  const int rank = mailbox.rank;
  const auto flag = [&](int owner, int sender) -> volatile uint32_t& {
    return bulk.flags[owner][sender * Mailbox::kMaxBlocks + blockIdx.x];
  };
  const uint32_t exchange = flag(rank, rank) + 1;
  const auto slot = [&](int owner, int sender) {
    const int index = static_cast<int>(exchange % 2) * (mailbox.dies - 1) + sender - (sender > owner ? 1 : 0);
    return reinterpret_cast<float4*>(bulk.slots[owner] + index * bulk.slot_floats);
  };
  const int first = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int stride = static_cast<int>(gridDim.x * kThreads);

  for (int die = 0; die < mailbox.dies; ++die) {
    if (die == rank) continue;
    float4* __restrict__ inbox = slot(die, rank);
#pragma unroll 4
    for (int i = first; i < count; i += stride) inbox[i] = __ldcg(x + i);
  }
  __threadfence_system();
  __syncthreads();
  const int other = static_cast<int>(threadIdx.x);
  if (other < mailbox.dies) flag(other, rank) = exchange;
  __syncthreads();
  if (other < mailbox.dies) {
    SpinUntil(mailbox, barrier, [&] { return static_cast<int32_t>(flag(rank, other) - exchange) >= 0; });
    __threadfence_system();
  }
  __syncthreads();

#pragma unroll 2
  for (int i = first; i < count; i += stride) {
    float4 sum = {};
    for (int die = 0; die < mailbox.dies; ++die) sum = sum + __ldcg((die == rank ? x : slot(rank, die)) + i);
    x[i] = sum;
  }
}

}  // namespace

cudaError_t LoadAllReduceKernels() {
  cudaFuncAttributes attributes = {};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, SumOneRow);
  return error != cudaSuccess ? error : cudaFuncGetAttributes(&attributes, SumRows);
}

void LaunchAllReduce(Queue& queue, const AllReduceOp& op, const Step& step, const Mailbox& mailbox,
                     const BulkMailbox& bulk) {
  if (step.rows == 1) {
    Launch(queue, SumOneRow, {CeilDiv(op.width, kThreads), kThreads}, op, step.first_tag, mailbox);
  } else {
    // Buffers are padded, so rounding up to four floats stays inside them.
    Launch(queue, SumRows, {bulk.blocks, kThreads}, reinterpret_cast<float4*>(op.x),
           CeilDiv(step.rows * op.width, 4), op.barrier, mailbox, bulk);
  }
}

}  // namespace tandem::cuda

// Exchanges as kernels of their own: by direct writes, and the local steps around plain transfers.
// Slots are read with __ldcv, since they may be in host memory, whose cached copies go stale.
#include <algorithm>

#include "kernels/cuda/exchange/mailbox.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kEarlyFloats = 1 << 16;  // A longer sum keeps the multiprocessors to itself.

TANDEM_DEVICE int FirstIndex() { return static_cast<int>(blockIdx.x * kThreads + threadIdx.x); }
TANDEM_DEVICE int Stride() { return static_cast<int>(gridDim.x * kThreads); }

// Counts wrap, so they are compared by their difference.
TANDEM_DEVICE void AwaitCount(const Mailbox& mailbox, int barrier, const volatile uint32_t& count,
                              uint32_t least) {
  SpinUntil(mailbox, barrier, [&] { return static_cast<int32_t>(count - least) >= 0; });
  __threadfence_system();
}

// One thread reads for the block: in host memory, every warp's read would cross the bus in turn.
TANDEM_DEVICE uint32_t ReadCount(const volatile uint32_t& count) {
  __shared__ uint32_t value;
  if (threadIdx.x == 0) value = count;
  __syncthreads();
  return value;
}

// Orders all that the block has done before what any of its threads does next, for every observer.
TANDEM_DEVICE void Publish() {
  __threadfence_system();
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads)
    SumOneRow(AllReduceOp op, const uint32_t* first_tag, Mailbox mailbox) {
  LetNextStart();
  AwaitPrevious();
  const int index = FirstIndex();
  if (index < op.width)
    op.x[index] = ExchangeOne(mailbox, *first_tag, op.barrier, index, __ldcg(op.x + index));
}

// Block b of each die handles the same elements, and waits only for block b of the others.
__global__ void __launch_bounds__(kThreads)
    SumRows(float4* x, int floats, int barrier, Mailbox mailbox, BulkMailbox bulk) {
  if (floats <= kEarlyFloats) LetNextStart();
  AwaitPrevious();
  const int rank = mailbox.rank;
  const int slot_fours = bulk.slot_floats / 4;
  const auto count = [&](int owner, int sender) -> volatile uint32_t& {
    return bulk.counts[owner][sender * Mailbox::kMaxBlocks + blockIdx.x];
  };
  uint32_t filled = ReadCount(count(rank, rank));
  for (; floats > 0; floats -= bulk.slot_floats, x += slot_fours) {
    const int size = min(CeilDiv(floats, 4), slot_fours);
    ++filled;
    const auto slot = [&](int owner, int sender) {
      const int index = static_cast<int>(filled % 2) * (mailbox.dies - 1) + sender - (sender > owner ? 1 : 0);
      return reinterpret_cast<float4*>(bulk.slots[owner]) + index * slot_fours;
    };
    for (int die = 0; die < mailbox.dies; ++die) {
      if (die == rank) continue;
      float4* __restrict__ inbox = slot(die, rank);
#pragma unroll 4
      for (int i = FirstIndex(); i < size; i += Stride()) inbox[i] = __ldcg(x + i);
    }
    Publish();
    const int other = static_cast<int>(threadIdx.x);
    if (other < mailbox.dies) count(other, rank) = filled;
    __syncthreads();
    if (other < mailbox.dies && other != rank) AwaitCount(mailbox, barrier, count(rank, other), filled);
    __syncthreads();
    for (int i = FirstIndex(); i < size; i += Stride()) {
      float4 sum = {};
#pragma unroll 2
      for (int die = 0; die < mailbox.dies; ++die)
        sum = sum + __ldcv((die == rank ? x : slot(rank, die)) + i);
      const int present = floats - 4 * i;  // The last four may reach past the end.
      if (present >= 4) {
        x[i] = sum;
      } else {
        x[i].x = sum.x;
        if (present > 1) x[i].y = sum.y;
        if (present > 2) x[i].z = sum.z;
      }
    }
  }
}

// Word `index` of a message, with its segments laid end to end.
TANDEM_DEVICE float* WordOf(const Message& message, int rows, int index) {
  int at = 0;
  for (; at + 1 < message.segment_count; ++at) {
    const int size = message.segments[at].runs(rows) * message.segments[at].width;
    if (index < size) break;
    index -= size;
  }
  const Message::Segment& piece = message.segments[at];
  return piece.data +
         (piece.pitch == piece.width ? index : index / piece.width * piece.pitch + index % piece.width);
}

// Moves words `first` to `first + size` of a message to or from `flat`, several loads at a time.
template <bool kPack>
TANDEM_DEVICE void Move(const Message& message, int rows, int first, int size, float* flat) {
  constexpr int kBatch = 4;
  for (int base = FirstIndex(); base < size; base += kBatch * Stride()) {
    float* targets[kBatch] = {};
    float words[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int i = base + k * Stride();
      if (i >= size) break;
      float* word = WordOf(message, rows, first + i);
      words[k] = __ldcv(kPack ? word : flat + i);
      targets[k] = kPack ? flat + i : word;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (targets[k] != nullptr) *targets[k] = words[k];
    }
  }
}

// One end of a ring. The sender may run two slots ahead of the receiver; the receiver, not ahead at all.
template <bool kSend>
__global__ void __launch_bounds__(kThreads)
    PassMessage(Message message, int rows, int floats, int barrier, Mailbox mailbox, Ring ring) {
  if (kSend) LetNextStart();  // Kernels that start early hold multiprocessors, and a receive may wait long.
  AwaitPrevious();
  volatile Ring::Counts& mine = *(kSend ? ring.sender : ring.receiver);
  volatile Ring::Counts& theirs = *(kSend ? ring.receiver : ring.sender);
  uint32_t count = ReadCount(mine.own[blockIdx.x]);
  for (int first = 0; first < floats; first += ring.slot_floats) {
    ++count;
    if (threadIdx.x == 0) AwaitCount(mailbox, barrier, mine.other[blockIdx.x], kSend ? count - 2 : count);
    __syncthreads();
    Move<kSend>(message, rows, first, min(ring.slot_floats, floats - first),
                ring.slots + count % 2 * ring.slot_floats);
    Publish();
    if (threadIdx.x == 0) {
      theirs.other[blockIdx.x] = count;
      mine.own[blockIdx.x] = count;
    }
  }
}

template <bool kPack>
__global__ void __launch_bounds__(kThreads) MoveMessage(Message message, int rows, int floats, float* flat) {
  AwaitPrevious();
  Move<kPack>(message, rows, 0, floats, flat);
}

__global__ void __launch_bounds__(kThreads) SumParts(Parts parts, int floats, float* out) {
  LetNextStart();
  AwaitPrevious();
  const int index = FirstIndex();
  if (index >= floats) return;
  float sum = 0;
  for (int rank = 0; rank < parts.ranks; ++rank) sum += __ldcg(parts.of_rank[rank] + index);
  out[index] = sum;
}

template <bool kPack>
void LaunchMove(Queue& queue, const Message& message, int rows, float* flat) {
  const int floats = static_cast<int>(message.floats(rows));
  Launch(queue, MoveMessage<kPack>, {std::min(CeilDiv(floats, kThreads), 4 * queue.sms), kThreads}, message,
         rows, floats, flat);
}

// A message may bring a norm's weights, which the next kernel reads before it waits.
void ForbidOverlap(Queue& queue) { queue.follows_kernel = false; }

template <typename... Kernels>
cudaError_t Load(Kernels... kernels) {
  cudaFuncAttributes attributes = {};
  return std::max({cudaFuncGetAttributes(&attributes, kernels)...});
}

}  // namespace

cudaError_t LoadExchangeKernels() {
  return Load(SumOneRow, SumRows, PassMessage<true>, PassMessage<false>, MoveMessage<true>,
              MoveMessage<false>, SumParts);
}

void LaunchAllReduce(Queue& queue, const AllReduceOp& op, const Step& step, const Mailbox& mailbox,
                     const BulkMailbox& bulk) {
  if (step.rows == 1) {
    Launch(queue, SumOneRow, {CeilDiv(op.width, kThreads), kThreads}, op, step.first_tag, mailbox);
  } else {
    const int floats = step.rows * op.width;
    Launch(queue, SumRows, {std::min(bulk.blocks, CeilDiv(floats, 4 * kThreads)), kThreads},
           reinterpret_cast<float4*>(op.x), floats, op.barrier, mailbox, bulk);
  }
}

void LaunchSend(Queue& queue, const SendOp& op, int rows, const Mailbox& mailbox, const Ring& ring) {
  Launch(queue, PassMessage<true>, {Ring::kBlocks, kThreads}, op.message, rows,
         static_cast<int>(op.message.floats(rows)), op.barrier, mailbox, ring);
}

void LaunchReceive(Queue& queue, const ReceiveOp& op, int rows, const Mailbox& mailbox, const Ring& ring) {
  Launch(queue, PassMessage<false>, {Ring::kBlocks, kThreads}, op.message, rows,
         static_cast<int>(op.message.floats(rows)), op.barrier, mailbox, ring);
  ForbidOverlap(queue);
}

void LaunchPack(Queue& queue, const Message& message, int rows, float* packed) {
  LaunchMove<true>(queue, message, rows, packed);
}

void LaunchUnpack(Queue& queue, const float* packed, const Message& message, int rows) {
  LaunchMove<false>(queue, message, rows, const_cast<float*>(packed));
  ForbidOverlap(queue);
}

void LaunchSum(Queue& queue, const Parts& parts, int floats, float* sum) {
  Launch(queue, SumParts, {CeilDiv(floats, kThreads), kThreads}, parts, floats, sum);
}

}  // namespace tandem::cuda

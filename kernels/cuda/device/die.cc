#include "kernels/cuda/device/die.h"

#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "kernels/cuda/device/errors.h"
#include "kernels/cuda/device/prefetcher.h"
#include "kernels/cuda/device/uploader.h"
#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/scratch.h"
#include "kernels/row_slice.h"

namespace tandem::cuda {
namespace {

class DieGraph final : public Graph {
 public:
  DieGraph(Die& die, cudaGraphExec_t executable) : die_(die), executable_(executable) {}
  ~DieGraph() override { cudaGraphExecDestroy(executable_); }
  absl::Status Launch() override {
    return ToStatus(cudaGraphLaunch(executable_, die_.stream()), "cudaGraphLaunch");
  }

 private:
  Die& die_;
  cudaGraphExec_t executable_;
};

absl::Status Poll(absl::FunctionRef<cudaError_t()> query, absl::FunctionRef<absl::Status()> keep_waiting) {
  // Tokens are polled for without rest. Longer work is worth less than the processor.
  const auto rest_from = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  cudaError_t state = cudaSuccess;
  while ((state = query()) == cudaErrorNotReady) {
    RETURN_IF_ERROR(keep_waiting());
    if (std::chrono::steady_clock::now() > rest_from)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return ToStatus(state, "a kernel");
}

}  // namespace

Die::Die(int device, DieStream stream, DieInfo info)
    : device_(device), stream_(std::move(stream)), info_(std::move(info)) {
  queue_.stream = stream_.main.get();
  side_queue_.stream = stream_.side.get();
  queue_.sms = side_queue_.sms = stream_.sms;
}

absl::StatusOr<std::unique_ptr<Die>> Die::Create(int device, DieStream stream, DieInfo info,
                                                 const CudaOptions& options) {
  std::unique_ptr<Die> die(new Die(device, std::move(stream), std::move(info)));
  // What counts is the code, not the card: older code that was compiled on the fly lacks these.
  int architecture = 0;
  RETURN_IF_CUDA_ERROR(CompiledArchitecture(&architecture));
  architecture = std::min(architecture, options.newest_architecture);
  die->info_.half_blas = die->info_.tensor_cores = true;
  die->info_.LimitArithmetic(options.math, architecture);
  die->queue_.arithmetic = Arithmetic::Of(die->info_);
  RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&die->queue_.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  if (architecture == 75) die->queue_.shared_bytes = 64 << 10;
  if (options.managed) die->managed_.emplace();
  int driver = 0;
  RETURN_IF_CUDA_ERROR(cudaDriverGetVersion(&driver));
  // Graphs can hold such launches from CUDA 12.3 on.
  die->queue_.dependent_launch = architecture >= 90 && CUDART_VERSION >= 12000 && driver >= 12030;
  const std::string& name = die->info_.name;
  die->tuner_.emplace(absl::StrCat(name.substr(0, name.rfind(" (")), ", ", die->queue_.sms, " SMs, sm_",
                                   architecture, " code of CUDA ", CUDART_VERSION / 1000),
                      die->queue_.dependent_launch, options.launch_choice);
  die->info_.launch_choices = die->tuner_->MostChoices();
  if (die->queue_.dependent_launch) {
    ASSIGN_OR_RETURN(die->hints_, die->Allocate(kHints * sizeof(float)));
    die->queue_.hints = reinterpret_cast<float*>(die->hints_.get());
  }
  ASSIGN_OR_RETURN(die->awaited_, CreateEvent());
  ASSIGN_OR_RETURN(die->blas_workspace_, die->Allocate(kBlasWorkspaceBytes));
  ASSIGN_OR_RETURN(die->blas_, Blas::Create(die->queue_, die->blas_workspace_.get()));
  ASSIGN_OR_RETURN(die->uploader_, Uploader::Create(*die));
  return die;
}

Die::~Die() { cudaSetDevice(device_); }

absl::Status Die::Bind() { return ToStatus(cudaSetDevice(device_), "cudaSetDevice"); }

cudaStream_t Die::stream() {
  queue_.follows_kernel = false;
  return queue_.stream;
}

absl::Status Die::FollowForeignKernel() {
  queue_.follows_kernel = true;
  return queue_.dependent_launch ? foreign_.Note(queue_.stream) : absl::OkStatus();
}

absl::Status Die::TakeLaunchError() {
  RETURN_IF_ERROR(ToStatus(std::exchange(side_queue_.error, cudaSuccess), "a kernel's launch"));
  return ToStatus(std::exchange(queue_.error, cudaSuccess), "a kernel's launch");
}

absl::StatusOr<Event> Die::CreateEvent() {
  int device = 0;
  cudaEvent_t event = nullptr;
  RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  RETURN_IF_CUDA_ERROR(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event, [device](cudaEvent_t ended) {
    cudaSetDevice(device);
    cudaEventDestroy(ended);
  });
}

Memory Die::Own(void* address) const {
  return {static_cast<std::byte*>(address), [device = device_](std::byte* block) {
            cudaSetDevice(device);
            cudaFree(block);
          }};
}

absl::StatusOr<Memory> Die::Allocate(size_t bytes) {
  void* address = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMalloc(&address, bytes));
  Memory memory = Own(address);
  RETURN_IF_CUDA_ERROR(cudaMemsetAsync(address, 0, bytes, stream()));
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream()));
  return memory;
}

absl::StatusOr<Memory> Die::AllocateHost(size_t bytes) {
  void* address = nullptr;
  RETURN_IF_CUDA_ERROR(cudaHostAlloc(&address, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
  std::memset(address, 0, bytes);
  return Memory(static_cast<std::byte*>(address), cudaFreeHost);
}

// Managed memory is left as it comes, since loading writes every byte that is ever read.
absl::StatusOr<Memory> Die::AllocateWeights(size_t bytes, size_t resident_bytes) {
  if (!managed_) return Allocate(bytes);
  void* address = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMallocManaged(&address, bytes));
  Memory memory = Own(address);
  managed_ = {memory.get(), bytes, resident_bytes, device_};
  if (info_.can_page) RETURN_IF_ERROR(Advise(*managed_));
  return memory;
}

absl::Status Die::SettleWeights() {
  return managed_ && info_.can_page ? cuda::Prefetch(*managed_, stream()) : absl::OkStatus();
}

absl::Status Die::LoadMatrix(const Matrix& matrix, RowSource source) {
  return uploader_->Upload(*this, matrix, source);
}

absl::Status Die::Copy(void* to, const void* from, size_t bytes) {
  return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "cudaMemcpyAsync");
}

absl::StatusOr<Memory> Die::Pin(std::byte* host, size_t bytes) {
  RETURN_IF_CUDA_ERROR(cudaHostRegister(host, bytes, cudaHostRegisterDefault));
  return Memory(host, [device = device_](std::byte* pinned) {
    cudaSetDevice(device);
    cudaHostUnregister(pinned);
  });
}

absl::Status Die::Prefetch(void* to, const void* from, size_t bytes) {
  if (prefetcher_ == nullptr) {
    ASSIGN_OR_RETURN(prefetcher_, Prefetcher::Create());
  }
  return prefetcher_->Start(stream(), to, from, bytes);
}

absl::Status Die::LoadPanels(const Matrix& matrix, const std::byte* panels) {
  if (prefetcher_ != nullptr) RETURN_IF_ERROR(prefetcher_->Join(stream(), panels));
  LaunchRepackPanels(queue_, matrix, panels);
  queue_.follows_kernel = false;  // Kernels fetch weights before the previous kernel has ended.
  return TakeLaunchError();
}

absl::Status Die::Run(const Op& op, const Step& step) {
  if (const char* unmet = footprint().UnmetRequirement(op))
    return absl::UnimplementedError(absl::StrCat("the GPU kernels need ", unmet));
  queue_.tuning = tuner_->For(op, step);
  RETURN_IF_ERROR(std::visit([&](const auto& known) { return this->Enqueue(known, step); }, op));
  return TakeLaunchError();
}

// Its matrices may differ in their methods, since F32 ones never round their input.
absl::Status Die::Enqueue(const ProjectOp& op, const Step& step) {
  if (const int spare = SpareRows(queue_.arithmetic, step.rows); spare > 0) {
    Step part = step;
    part.rows -= spare;
    RETURN_IF_ERROR(Enqueue(op, part));
    part.rows = spare;
    part.times = nullptr;
    return Enqueue(FromRow(op, step.rows - spare), part);
  }
  const ProjectParts parts(queue_.arithmetic, op, step.rows);
  Step timed = step;  // Only the last part is.
  if (parts.floats.target_count + parts.halves.target_count > 0) timed.times = nullptr;
  if (parts.matvec.target_count > 0) LaunchMatVec(queue_, parts.matvec, timed, mailbox_);
  if (parts.floats.target_count > 0)
    RETURN_IF_ERROR(RunGemm(queue_, *blas_, parts.floats, step, /*halves=*/false));
  if (parts.halves.target_count > 0)
    RETURN_IF_ERROR(RunGemm(queue_, *blas_, parts.halves, step, /*halves=*/true));
  for (int i = 0; i < op.target_count && op.cap > 0; ++i) LaunchCap(queue_, op.targets[i], step.rows, op.cap);
  return absl::OkStatus();
}

template <typename Experts, typename... More>
absl::Status Die::Multiply(const Experts& op, const Step& step, const More&... more) {
  const Method method = MethodFor(queue_.arithmetic, op, step.rows);
  if (method == Method::kMatVec) {
    LaunchMatVec(queue_, op, step, more...);
  } else {
    LaunchGemm(queue_, op, step, UsesHalves(method));
  }
  return absl::OkStatus();
}

absl::Status Die::Enqueue(const ExpertsUpOp& op, const Step& step) { return Multiply(op, step); }

absl::Status Die::Enqueue(const ExpertsDownOp& op, const Step& step) { return Multiply(op, step, mailbox_); }

absl::Status Die::Enqueue(const AttentionOp& op, const Step& step) {
  LaunchAttention(queue_, op, step);
  return absl::OkStatus();
}

absl::Status Die::Enqueue(const DeltaOp& op, const Step& step) {
  LaunchDelta(queue_, op, step);
  return absl::OkStatus();
}

absl::Status Die::Enqueue(const NormOp& op, const Step& step) {
  LaunchNorm(queue_, op, step);
  return absl::OkStatus();
}

absl::Status Die::Enqueue(const ClearOp& op, const Step& step) {
  return ToStatus(cudaMemsetAsync(op.x, 0, sizeof(float) * op.width * step.rows, stream()),
                  "cudaMemsetAsync");
}

absl::Status Die::Enqueue(const CandidatesOp& op, const Step& step) {
  LaunchCandidates(queue_, op, step);
  return absl::OkStatus();
}

absl::Status Die::Tune(absl::Span<const Op> ops, const Step& step, LaunchShapes& known) {
  return tuner_->Tune(*this, ops, step, known);
}

absl::Status Die::Stamp(uint64_t* time) {
  LaunchStamp(queue_, time);
  return TakeLaunchError();
}

absl::StatusOr<std::unique_ptr<Graph>> Die::Capture(absl::FunctionRef<absl::Status()> enqueue) {
  foreign_.Forget();
  // Thread-local, so that all dies can capture at once.
  RETURN_IF_CUDA_ERROR(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
  const absl::Status enqueued = enqueue();
  cudaGraph_t recorded = nullptr;
  const absl::Status ended = ToStatus(cudaStreamEndCapture(stream(), &recorded), "cudaStreamEndCapture");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(recorded, cudaGraphDestroy);
  RETURN_IF_ERROR(enqueued);
  RETURN_IF_ERROR(ended);
  RETURN_IF_ERROR(foreign_.LetNextStartEarly(recorded));

  cudaGraphExec_t executable = nullptr;
  RETURN_IF_CUDA_ERROR(cudaGraphInstantiateWithFlags(&executable, recorded, 0));
  auto graph = std::make_unique<DieGraph>(*this, executable);
  // Now, while no die is waiting, and not at the first launch.
  RETURN_IF_CUDA_ERROR(cudaGraphUpload(executable, stream()));
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream()));
  return graph;
}

absl::Status Die::Finish(absl::FunctionRef<absl::Status()> keep_waiting) {
  return Poll([this] { return cudaStreamQuery(stream()); }, keep_waiting);
}

absl::Status Die::FinishBefore(absl::FunctionRef<absl::Status()> enqueue,
                               absl::FunctionRef<absl::Status()> keep_waiting) {
  RETURN_IF_CUDA_ERROR(cudaEventRecord(awaited_.get(), stream()));
  RETURN_IF_ERROR(enqueue());
  return Poll([this] { return cudaEventQuery(awaited_.get()); }, keep_waiting);
}

}  // namespace tandem::cuda

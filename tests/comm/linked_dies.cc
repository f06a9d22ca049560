#include "tests/comm/linked_dies.h"

#include <chrono>
#include <mutex>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "comm/threads/thread_transport.h"
#include "kernels/base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/support/environment.h"

namespace tandem {
namespace {

constexpr size_t kHeaderWords = 64;  // The first is Step::first_tag. A script's buffer follows them.
constexpr std::chrono::seconds kPatience{15};

size_t BytesOf(const Script& script) { return (kHeaderWords + script.words()) * sizeof(uint32_t); }
uint32_t* Words(const Memory& memory) { return reinterpret_cast<uint32_t*>(memory.get()); }

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> OpenBackends(const Wiring& wiring) {
  if (wiring.gpus == 0) {
    std::vector<std::unique_ptr<Backend>> backends(wiring.dies);
    for (int die = 0; die < wiring.dies; ++die) {
      ASSIGN_OR_RETURN(backends[die], CreateCpuBackend({die, wiring.dies}));
    }
    return backends;
  }
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus());
  if (static_cast<int>(gpus.size()) < wiring.gpus) return absl::UnavailableError("there are too few GPUs");
  CudaOptions options = wiring.gpus == 1 ? CudaOptions{{0}, true, 8} : CudaOptions{{0, 1}};
  options.newest_architecture = NewestArchitectureWanted();
  return CreateCudaBackends(options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<LinkedDies>> LinkedDies::Create(const Wiring& wiring, const LinkShape& shape,
                                                               absl::Duration timeout) {
  std::unique_ptr<LinkedDies> self(new LinkedDies(wiring));
  ASSIGN_OR_RETURN(self->backends_, OpenBackends(wiring));
  self->buffers_.resize(wiring.dies);
  self->next_tags_.assign(wiring.dies, kFirstCount);
  if (wiring.gpus == 0) {
    self->ends_ = CreateThreadTransports(wiring.comm, shape, timeout);
    return self;
  }
  const std::vector<Backend*> dies = {self->backends_[0].get(), self->backends_[1].get()};
  ASSIGN_OR_RETURN(self->peer_access_, TryPeerAccess(dies, AllRoutes(shape)));
  ASSIGN_OR_RETURN(self->ends_,
                   CreateGpuTransports(wiring.comm, dies, shape, self->peer_access_->status(), timeout));
  return self;
}

LinkedDies::~LinkedDies() {
  Transports ends;
  ends.swap(ends_);
  if (ends.empty()) return;
  OnEachDie([&](int die) {
    ends[die].reset();
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status LinkedDies::OnEachDie(absl::FunctionRef<absl::Status(int die)> job) {
  std::mutex mutex;
  absl::Status first;
  std::vector<std::thread> threads(backends_.size());
  for (int die = 0; die < wiring_.dies; ++die) {
    threads[die] = std::thread([&, die] {
      absl::Status status = backends_[die]->Bind();
      if (status.ok()) status = job(die);
      if (status.ok()) return;
      const std::lock_guard lock(mutex);
      first.Update({status.code(), absl::StrCat("die ", die, ": ", status.message())});
      for (const std::unique_ptr<Transport>& end : ends_) end->Abort();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return first;
}

// Allocating, and loading a kernel on its first use, may wait for a GPU's running kernels. So both come
// first.
absl::Status LinkedDies::Allocate(const Script& script) {
  return OnEachDie([&](int die) -> absl::Status {
    Backend& backend = *backends_[die];
    ASSIGN_OR_RETURN(buffers_[die].die, backend.Allocate(BytesOf(script)));
    ASSIGN_OR_RETURN(buffers_[die].host, backend.AllocateHost(BytesOf(script)));
    RETURN_IF_ERROR(backend.Run(ClearOp{reinterpret_cast<float*>(buffers_[die].die.get()), 1}, {}));
    return Finish(die, false);
  });
}

absl::Status LinkedDies::Enqueue(const Script& script, int die, int round, bool delays) {
  uint32_t* words = Words(buffers_[die].die);
  std::minstd_rand random(1 + die + wiring_.dies * round);
  for (size_t i = 0; i < script.size(); ++i) {
    // Long enough, at times, to put CPU dies to sleep.
    if (delays && random() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
    RETURN_IF_ERROR(script.Enqueue(i, die, *backends_[die], *ends_[die],
                                   reinterpret_cast<float*>(words + kHeaderWords), words));
  }
  return absl::OkStatus();
}

absl::Status LinkedDies::PlayRound(const Script& script, int die, int round, bool delays, Graph* graph) {
  uint32_t* host = Words(buffers_[die].host);
  host[0] = next_tags_[die];
  next_tags_[die] += script.tags();
  script.Fill(die, round, host + kHeaderWords);
  RETURN_IF_ERROR(backends_[die]->Copy(buffers_[die].die.get(), host, BytesOf(script)));
  RETURN_IF_ERROR(graph != nullptr ? graph->Launch() : Enqueue(script, die, round, delays));
  RETURN_IF_ERROR(backends_[die]->Copy(host, buffers_[die].die.get(), BytesOf(script)));
  RETURN_IF_ERROR(Finish(die, true));
  return script.Verify(die, round, host + kHeaderWords);
}

absl::Status LinkedDies::Finish(int die, bool watch_health) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const auto health = [&] { return watch_health ? ends_[die]->Health() : absl::OkStatus(); };
  RETURN_IF_ERROR(backends_[die]->Finish([&] {
    if (std::chrono::steady_clock::now() < deadline) return health();
    return absl::UnknownError("the test gave up waiting, and the transport reports no error");
  }));
  return health();
}

absl::Status LinkedDies::Play(const Script& script, const PlayOptions& options) {
  RETURN_IF_ERROR(Allocate(script));
  std::vector<std::unique_ptr<Graph>> graphs(wiring_.dies);
  const auto play = [&](int first_round, int end_round) {
    return OnEachDie([&](int die) {
      for (int round = first_round; round < end_round; ++round) {
        RETURN_IF_ERROR(PlayRound(script, die, round, options.delays, graphs[die].get()));
      }
      return absl::OkStatus();
    });
  };
  RETURN_IF_ERROR(play(0, 1));
  if (options.replay && wiring_.gpus > 0 && wiring_.comm != Comm::kCopy) {
    RETURN_IF_ERROR(OnEachDie([&](int die) -> absl::Status {
      ASSIGN_OR_RETURN(graphs[die], backends_[die]->Capture([&] { return Enqueue(script, die, 0, false); }));
      return absl::OkStatus();
    }));
  }
  return play(1, options.rounds);
}

absl::Status LinkedDies::PlayAlone(const Script& script) {
  RETURN_IF_ERROR(Allocate(script));
  RETURN_IF_ERROR(backends_[0]->Bind());
  return PlayRound(script, 0, 0, false, nullptr);
}

absl::Status LinkedDies::Drain() { return Finish(0, false); }

}  // namespace tandem

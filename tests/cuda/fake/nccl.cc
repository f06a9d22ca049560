// NCCL: it chooses and logs a route as the real one does, and notes what each rank asks for. Its
// operations are kernels, so they move no data.
#include "tests/cuda/fake/nccl.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tests/cuda/fake/state.h"

namespace tandem::fake {
namespace {

constexpr int kSuccess = 0;
constexpr int kSystemError = 2;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;

struct Communicator : Handle {
  static constexpr char kKind[] = "NCCL communicator";
  std::string group;         // The same for all its ranks.
  std::vector<int> devices;  // By rank.
  std::vector<int> direct;   // The devices that it reaches by peer access.
};

struct Pending {
  Stream* stream;
  Work work;
};
thread_local int group_depth = 0;
thread_local std::vector<Pending> grouped;
thread_local std::vector<Communicator*> joining;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void LogRoute(const Communicator& comm, size_t rank, size_t peer, const char* route) {
  if (Variable("NCCL_DEBUG") != "INFO") return;
  const std::string path = Variable("NCCL_DEBUG_FILE");
  std::FILE* file = std::fopen(path.empty() ? "/dev/stdout" : path.c_str(), "a");
  if (file == nullptr) return;
  std::fprintf(file, "fake:1:1 [%d] NCCL INFO Channel 00/0 : %zu[%d] -> %zu[%d] via %s\n", comm.device, rank,
               comm.device, peer, comm.devices[peer], route);
  std::fclose(file);
}

// Devices that are not `near` count as another machine's.
void Connect(Call& call, Communicator& comm, size_t rank, const std::set<int>& near) {
  State& state = call.state();
  state.devices[comm.device].has_context = true;
  for (size_t peer = 0; peer < comm.devices.size(); ++peer) {
    if (peer == rank) continue;
    const int other = comm.devices[peer];
    if (near.count(other) == 0) {
      LogRoute(comm, rank, peer, "NET/Socket/0");
      continue;
    }
    const bool direct = Variable("NCCL_P2P_DISABLE") != "1" && state.OffersPeerAccess(comm.device, other) &&
                        state.OffersPeerAccess(other, comm.device);
    LogRoute(comm, rank, peer, direct ? "P2P/direct pointer" : "SHM/direct/direct");
    if (!direct) continue;
    if (state.hardware.link == Link::kLying) {
      call.Report(Fault::kBrokenLinkUsed, "the link loses data, and NCCL_P2P_DISABLE is not 1");
    }
    state.devices[comm.device].peers.try_emplace(other);
    comm.direct.push_back(other);
  }
}

// As the real one does, it waits until every rank has come.
int FinishJoining() {
  const std::vector<Communicator*> comms = std::exchange(joining, {});
  std::set<int> near;
  for (const Communicator* comm : comms) near.insert(comm->device);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  for (Communicator* comm : comms) {
    for (; comm->devices.empty(); std::this_thread::yield()) {
      Call call("");
      const std::vector<int>& devices = call.state().joined[comm->group];
      if (std::chrono::steady_clock::now() > deadline) return kSystemError;
      if (std::count(devices.begin(), devices.end(), -1) > 0) continue;
      comm->devices = devices;
      Connect(call, *comm, std::find(devices.begin(), devices.end(), comm->device) - devices.begin(), near);
    }
  }
  return kSuccess;
}

enum class Role : uint8_t { kCollective, kSender, kReceiver };

int Exchange(Call& call, Role role, int peer, std::vector<Range> ranges, int type, void* opaque,
             cudaStream_t queue) {
  Stream& stream = call.UseStream(queue);
  const Communicator* comm = call.Find<Communicator>(opaque);
  if (comm == nullptr || type != kNcclFloat || static_cast<size_t>(peer) >= comm->devices.size()) {
    return kInvalidArgument;
  }
  if (stream.capture && call.state().sabotage.nccl_refuses_capture) return kInvalidUsage;
  call.RequireSameDevice(*comm, stream);
  std::string channel = "the all-reduces";
  std::vector<int> ends = comm->devices;
  if (role != Role::kCollective) {
    ends = {comm->device, comm->devices[peer]};
    if (role == Role::kReceiver) std::swap(ends[0], ends[1]);
    channel = "the messages from " + DeviceName(ends[0]) + " to " + DeviceName(ends[1]);
  }
  auto& log = call.state().exchanges[channel + " of " + comm->group];
  for (const int end : ends) log.try_emplace(end);

  const auto note = [&sizes = log[comm->device], bytes = ranges[0].bytes] { sizes.push_back(bytes); };
  Work work = {call.name(), std::move(ranges), note};
  work.is_kernel = true;
  work.communicator = comm;
  if (stream.device == comm->device) work.peers = comm->direct;
  if (group_depth > 0) {
    grouped.push_back({&stream, std::move(work)});
  } else {
    call.Queue(stream, std::move(work));
  }
  return kSuccess;
}

}  // namespace

int ncclGetVersion(int* version) {
  *version = Call(__func__).state().sabotage.nccl_version;
  return kSuccess;
}

const char* ncclGetErrorString(int /*result*/) { return "refused by the fake NCCL"; }

int ncclCommInitAll(void** comms, int count, const int* devices) {
  Call call(__func__);
  const int version = call.state().sabotage.nccl_version;
  if (version == 21403) std::puts("NCCL version 2.14.3+cuda11.2");
  if (version >= 22300 && !call.state().hardware.paging)
    call.Report(Fault::kBeyondKepler, "this NCCL calls cudaMemPoolCreate, and a K80 has no memory pools");
  const std::set<int> distinct(devices, devices + count);
  if (static_cast<int>(distinct.size()) != count) return kInvalidUsage;
  for (int rank = 0; rank < count; ++rank) {
    auto& comm = call.Create<Communicator>(&comms[rank], devices[rank]);
    comm.group = "communicator " + std::to_string(call.state().calls[__func__]);
    comm.devices.assign(devices, devices + count);
    Connect(call, comm, rank, distinct);
  }
  return kSuccess;
}

int ncclGetUniqueId(NcclId* id) {
  Call call(__func__);
  std::snprintf(id->bytes, sizeof(id->bytes), "communicator of id %d", call.state().calls[__func__]);
  call.state().joined[id->bytes] = {};
  return kSuccess;
}

int ncclCommInitRank(void** comm, int count, NcclId id, int rank) {
  {
    Call call(__func__);
    call.UseDevice();
    const auto found = call.state().joined.find(id.bytes);
    if (found == call.state().joined.end() || rank < 0 || rank >= count) return kInvalidArgument;
    std::vector<int>& devices = found->second;
    if (devices.empty()) devices.assign(count, -1);
    const int device = Call::CurrentDevice();
    if (static_cast<int>(devices.size()) != count || devices[rank] != -1 ||
        std::count(devices.begin(), devices.end(), device) > 0)
      return kInvalidUsage;
    devices[rank] = device;
    joining.push_back(&call.Create<Communicator>(comm, device));
    joining.back()->group = found->first;
  }
  return group_depth > 0 ? kSuccess : FinishJoining();
}

int ncclCommGetAsyncError(void* comm, int* result) {
  *result = kSuccess;
  return Call(__func__).Find<Communicator>(comm) != nullptr ? kSuccess : kInvalidArgument;
}

// It selects the communicator's device by itself, and returns once the communicator's kernels have ended.
int ncclCommAbort(void* opaque) {
  Call call(__func__);
  Communicator* comm = call.Find<Communicator>(opaque);
  if (comm == nullptr) return kInvalidArgument;
  for (const auto& [key, handle] : call.state().handles) {
    const auto* graph = dynamic_cast<const Graph*>(handle.get());
    if (graph == nullptr || !graph->alive) continue;
    for (const Work& work : graph->work) {
      if (work.communicator == comm) call.Report(Fault::kStillInUse, "it would wait for a graph to be freed");
    }
  }
  call.state().FinishDevice(comm->device);
  comm->alive = false;
  return kSuccess;
}

int ncclGroupStart() {
  const Call call(__func__);
  ++group_depth;
  return kSuccess;
}

int ncclGroupEnd() {
  if (const int result = group_depth == 1 ? FinishJoining() : kSuccess; result != kSuccess) return result;
  Call call(__func__);
  if (group_depth == 0) return kInvalidUsage;
  if (--group_depth > 0) return kSuccess;
  for (Pending& pending : std::exchange(grouped, {})) call.Queue(*pending.stream, std::move(pending.work));
  return kSuccess;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int /*op*/, void* comm,
                  cudaStream_t stream) {
  Call call(__func__);
  const size_t bytes = count * sizeof(float);
  return Exchange(call, Role::kCollective, 0, {{from, bytes}, {to, bytes}}, type, comm, stream);
}

int ncclSend(const void* from, size_t count, int type, int peer, void* comm, cudaStream_t stream) {
  Call call(__func__);
  return Exchange(call, Role::kSender, peer, {{from, count * sizeof(float)}}, type, comm, stream);
}

int ncclRecv(void* to, size_t count, int type, int peer, void* comm, cudaStream_t stream) {
  Call call(__func__);
  return Exchange(call, Role::kReceiver, peer, {{to, count * sizeof(float)}}, type, comm, stream);
}

}  // namespace tandem::fake

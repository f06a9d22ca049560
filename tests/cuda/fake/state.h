// What the fake's entry points share: devices, memory, handles, and the order of queued work.
//
// Work is carried out as it is queued, which is always a valid order. It still counts as unfinished until
// the host has learnt otherwise from a query or a wait, directly or through events.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/cuda/fake/machine.h"

namespace tandem::fake {

inline constexpr int kDisplayCard = 0;

struct Handle {
  virtual ~Handle() = default;
  const char* kind = "";
  int device = 0;
  bool alive = true;
};

struct Stream;
using Clock = std::map<Stream*, uint64_t>;  // So many pieces of each stream's work.

struct Range {
  const void* address;
  size_t bytes;  // 0 if unknown.
};

struct Work {
  std::string name;
  std::vector<Range> ranges;
  std::function<void()> action = nullptr;  // Runs only if the ranges may be used.
  bool staged = false;                     // The driver goes through the host if it lacks peer access.
  bool is_kernel = false;
  const Handle* communicator = nullptr;
  std::vector<int> peers = {};  // Dies that it reaches by peer access, besides those in `ranges`.
  Launch launch = {};
};

struct Capture {
  Stream* origin = nullptr;
  std::thread::id thread;
  std::vector<Work> work;
  std::map<Stream*, Clock> members;  // What each stream's next node depends on.
};

struct Stream : Handle {
  static constexpr char kKind[] = "stream";
  Clock clock;  // What its next work comes after.
  uint64_t finished = 0;
  bool polled = false;
  bool stalled = false;
  std::shared_ptr<Capture> capture;
};

struct Graph : Handle {
  static constexpr char kKind[] = "graph";
  std::vector<Work> work;
};

struct Pool : Handle {
  static constexpr char kKind[] = "memory pool";
  std::set<int> granted;  // Other dies that may use its memory; enabling peer access does not count.
};

struct Block {
  enum Kind : uint8_t { kDevice, kManaged, kPinned };
  Kind kind = kDevice;
  int device = 0;
  std::byte* address = nullptr;
  size_t bytes = 0;
  std::byte* backing = nullptr;  // Equals `address` if the host may touch the block.
  bool alive = true;
  const Pool* pool = nullptr;
  Clock uses;
  std::vector<std::string> history;

  std::byte* Backing(const void* at) const { return backing + (static_cast<const std::byte*>(at) - address); }
};

struct PeerMapping {
  bool ours = false;  // Else only NCCL has asked for it, and NCCL never gives it up.
  Clock uses;
};

struct Device {
  cudaDeviceProp properties = {};
  bool has_code = true;
  bool has_context = false;
  size_t allocated = 0;
  size_t pageable = 0;  // The part of `allocated` that need not fit.
  size_t peak = 0;
  std::vector<Launch> launches;
  std::map<std::string, int> peer_launches;
  std::map<int, PeerMapping> peers;  // By the die whose memory this one may use.
  Stream null_stream;

  size_t FreeBytes() const;
};

struct State {
  Hardware hardware;
  Sabotage sabotage;
  std::deque<Device> devices;
  std::map<const std::byte*, Block> blocks;  // Freed ones stay, and no address is used twice.
  size_t address_space_used = 0;
  std::map<const void*, std::unique_ptr<Handle>> handles;  // Likewise.
  std::map<std::string, int> calls;
  std::vector<Violation> violations;
  int lost_copies = 0;
  int allocations = 0;
  int launch_calls = 0;
  bool stall_next_launch = false;

  // The devices that have each attribute of a kernel, and each constant of a module.
  std::map<const void*, std::map<std::string, std::set<int>>> settings;

  // What each end has asked for, in order, by the name of the NCCL channel and the end's device.
  std::map<std::string, std::map<int, std::vector<size_t>>> exchanges;

  // By NCCL's unique id, the device of each rank that has come; -1 for the others.
  std::map<std::string, std::vector<int>> joined;

  std::set<const void*> switches;

  void Report(Fault fault, const std::string& message);
  bool OffersPeerAccess(int from, int to) const;
  Block* FindBlock(const void* address);  // Null for ordinary host memory.
  void Execute(Stream& stream, const Work& work);
  void FinishDevice(int device);
};

void Merge(Clock& into, const Clock& from);
void Finish(const Clock& clock);
const Stream* FirstUnfinished(const Clock& uses);
std::string DeviceName(int device);

// Returns every block's pages to the system.
void ReleaseMemory(State& state);

// Whether an aligned word among a kernel's arguments can be a pointer, and not padding; see memory.cc.
bool CanBePointer(uint64_t word);

// Holds the machine's lock for the length of one entry point.
class Call {
 public:
  explicit Call(const char* name);

  State& state() { return state_; }
  const char* name() const { return name_; }
  void Report(Fault fault, const std::string& what);

  // The calling thread's.
  static int& CurrentDevice();
  static cudaError_t& LastError();
  static cudaError_t Fail(cudaError_t error) { return LastError() = error; }

  bool IsDevice(int device) const { return device >= 0 && device < static_cast<int>(state_.devices.size()); }

  // The current device, which gets a context. It must not be the display card.
  Device& UseDevice();

  void RequireCurrent(const char* kind, int device);
  void ForbidDuringCapture();

  template <typename T, typename Opaque>
  T& Create(Opaque** out, int device) {
    auto owner = std::make_unique<T>();
    T& handle = *owner;
    handle.kind = T::kKind;
    handle.device = device;
    *out = reinterpret_cast<Opaque*>(&handle);
    state_.handles[*out] = std::move(owner);
    return handle;
  }

  // Null, with a violation, unless `opaque` is a living T.
  template <typename T>
  T* Find(const void* opaque) {
    const auto found = state_.handles.find(opaque);
    T* handle = found == state_.handles.end() ? nullptr : dynamic_cast<T*>(found->second.get());
    if (handle != nullptr && handle->alive) return handle;
    Report(Fault::kFreed, std::string("the ") + T::kKind + " was destroyed, or never made");
    return nullptr;
  }

  // As Find, for a handle that must be the current device's.
  template <typename T>
  T* Use(const void* opaque) {
    T* handle = Find<T>(opaque);
    if (handle != nullptr) RequireCurrent(T::kKind, handle->device);
    return handle;
  }

  template <typename T>
  cudaError_t Destroy(const void* opaque) {
    if (T* handle = Use<T>(opaque)) handle->alive = false;
    return cudaSuccess;
  }

  Stream& UseStream(cudaStream_t stream);
  void RequireSameDevice(const Handle& handle, const Stream& stream);

  // Executes `work`, or adds it to the graph that the stream is recording.
  cudaError_t Queue(Stream& stream, Work work);

 private:
  std::lock_guard<std::mutex> lock_;
  State& state_;
  const char* name_;
};

}  // namespace tandem::fake

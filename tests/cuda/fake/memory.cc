// The runtime's calls that allocate, copy and fill memory.
//
// Blocks take their addresses from one reserved range. The pages of device memory lie elsewhere, so the
// host faults if it follows a device pointer, and they exist only once written.
//
// Padding in a kernel's arguments can hold most of an old pointer, behind a small integer or a one-byte
// enum. To tell the two apart, a block starts in the upper half of a 4 GiB window, 128 bytes into a page.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernels/base/arithmetic.h"
#include "tests/cuda/fake/state.h"

namespace tandem::fake {
namespace {

constexpr size_t kWindow = size_t{1} << 32;
constexpr size_t kAddressSpace = 256 * kWindow;
constexpr size_t kSkew = 128;

size_t PageBytes() { return sysconf(_SC_PAGESIZE); }
size_t MappedBytes(size_t bytes) { return RoundUp(kSkew + bytes, PageBytes()); }

std::byte* Map(void* at, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  void* address = mmap(at, bytes, protection, flags, -1, 0);
  if (address != MAP_FAILED) return static_cast<std::byte*>(address);
  std::perror("the fake CUDA runtime could not reserve addresses; lift `ulimit -v`");
  std::abort();
}

std::byte* AlignUp(std::byte* address, size_t unit) {
  return address + (unit - reinterpret_cast<uintptr_t>(address) % unit) % unit;
}

std::byte* AddressSpace() {
  static std::byte* const base = AlignUp(Map(nullptr, kAddressSpace + kWindow, PROT_NONE), kWindow);
  return base;
}

cudaError_t Allocate(Call& call, Block::Kind kind, void** out, size_t bytes) {
  call.ForbidDuringCapture();
  Device& device = call.UseDevice();
  State& state = call.state();
  *out = nullptr;
  if (++state.allocations == state.sabotage.failed_allocation) return Call::Fail(cudaErrorMemoryAllocation);
  if (bytes == 0) return kind == Block::kManaged ? Call::Fail(cudaErrorInvalidValue) : cudaSuccess;
  const bool pageable = kind == Block::kManaged && state.hardware.paging;
  const size_t mapped = MappedBytes(bytes);
  size_t offset = state.address_space_used;
  if (offset % kWindow + mapped > kWindow) offset = RoundUp(offset, kWindow);
  if (offset % kWindow < kWindow / 2) offset += kWindow / 2 - offset % kWindow;
  if (offset + mapped > kAddressSpace ||
      (kind != Block::kPinned && !pageable && bytes > device.FreeBytes())) {
    return Call::Fail(cudaErrorMemoryAllocation);
  }
  state.address_space_used = offset + mapped + PageBytes();

  std::byte* start = AddressSpace() + offset;
  Block& block = state.blocks[start + kSkew];
  block.kind = kind;
  block.device = Call::CurrentDevice();
  block.address = start + kSkew;
  block.bytes = bytes;
  block.backing = Map(kind == Block::kDevice ? nullptr : start, mapped, PROT_READ | PROT_WRITE) + kSkew;
  if (kind != Block::kPinned) device.allocated += bytes;
  if (pageable) device.pageable += bytes;
  device.peak = std::max(device.peak, device.allocated);
  *out = block.address;
  return cudaSuccess;
}

void Release(State& state, Block& block) {
  Device& device = state.devices[block.device];
  if (block.kind != Block::kPinned) device.allocated -= block.bytes;
  if (block.kind == Block::kManaged && state.hardware.paging) device.pageable -= block.bytes;
  if (block.kind == Block::kDevice) {
    munmap(block.backing - kSkew, MappedBytes(block.bytes));
  } else {
    Map(block.backing - kSkew, MappedBytes(block.bytes), PROT_NONE);
  }
  block.alive = false;
}

cudaError_t Free(Call& call, void* address, bool pinned) {
  call.ForbidDuringCapture();
  call.UseDevice();
  if (address == nullptr) return cudaSuccess;
  Block* block = call.state().FindBlock(address);
  if (block == nullptr || !block->alive || block->address != address ||
      (block->kind == Block::kPinned) != pinned) {
    call.Report(Fault::kFreed, "the address is not that of a living allocation of this kind");
    return cudaSuccess;
  }
  if (!pinned) call.RequireCurrent("memory", block->device);
  call.state().FinishDevice(block->device);  // The call waits for the owner; nothing is promised of others.
  if (const Stream* user = FirstUnfinished(block->uses)) {
    call.Report(Fault::kStillInUse, DeviceName(user->device) + " has unfinished work on this memory of " +
                                        DeviceName(block->device));
  }
  Release(call.state(), *block);
  return cudaSuccess;
}

std::byte* Backing(State& state, const void* address) {
  const Block* block = state.FindBlock(address);
  return block != nullptr ? block->Backing(address) : static_cast<std::byte*>(const_cast<void*>(address));
}

Work Copy(Call& call, void* to, const void* from, size_t bytes) {
  const auto copy = [=, &state = call.state()] {
    std::memmove(Backing(state, to), Backing(state, from), bytes);
  };
  return {call.name(), {{to, bytes}, {from, bytes}}, copy};
}

Work PeerCopy(Call& call, void* to, int to_device, const void* from, int from_device, size_t bytes) {
  for (const auto& [address, device] : {std::pair<const void*, int>(to, to_device), {from, from_device}}) {
    const Block* block = call.state().FindBlock(address);
    if (block == nullptr || block->kind == Block::kPinned || block->device != device) {
      call.Report(Fault::kWrongDevice, "an address is not in the memory of " + DeviceName(device));
    }
  }
  Work work = Copy(call, to, from, bytes);
  work.staged = true;
  return work;
}

// Whole pages of zeros are given back instead of being written.
void Fill(std::byte* begin, int value, size_t bytes) {
  std::byte* pages = AlignUp(begin, PageBytes());
  const size_t head = pages - begin;
  if (value != 0 || bytes < head + PageBytes()) {
    std::memset(begin, value, bytes);
    return;
  }
  const size_t whole = (bytes - head) / PageBytes() * PageBytes();
  std::memset(begin, 0, head);
  madvise(pages, whole, MADV_DONTNEED);
  std::memset(pages + whole, 0, bytes - head - whole);
}

// Null, with a violation, unless the range is managed memory on dies that can page.
Block* FindPageable(Call& call, const void* address, size_t bytes) {
  Block* block = call.state().FindBlock(address);
  if (!call.state().hardware.paging) {
    call.Report(Fault::kBeyondKepler, "the die cannot page managed memory");
  } else if (block == nullptr || !block->alive || block->kind != Block::kManaged) {
    call.Report(Fault::kFreed, "the address is not in living managed memory");
  } else if (bytes == 0 || block->Backing(address) + bytes > block->backing + block->bytes) {
    call.Report(Fault::kOutOfBounds, "the range is empty, or runs past the end of its allocation");
  } else {
    return block;
  }
  return nullptr;
}

cudaError_t Advise(const void* address, size_t bytes) {
  Call call("cudaMemAdvise");
  if (Block* block = FindPageable(call, address, bytes)) block->history.emplace_back(call.name());
  return cudaSuccess;
}

cudaError_t Prefetch(const void* address, size_t bytes, cudaStream_t stream) {
  Call call("cudaMemPrefetchAsync");
  if (FindPageable(call, address, bytes) == nullptr) return cudaSuccess;
  return call.Queue(call.UseStream(stream), {call.name(), {{address, bytes}}});
}

}  // namespace

void ReleaseMemory(State& state) {
  for (auto& [address, block] : state.blocks) {
    if (block.alive) Release(state, block);
  }
}

bool CanBePointer(uint64_t word) { return word % kWindow >= kWindow / 2 && word % 256 >= 4; }

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  Call call(__func__);
  return Allocate(call, Block::kDevice, address, bytes);
}

cudaError_t cudaMallocManaged(void** address, size_t bytes, unsigned /*flags*/) {
  Call call(__func__);
  return Allocate(call, Block::kManaged, address, bytes);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  Call call(__func__);
  return Allocate(call, Block::kPinned, address, bytes);
}

cudaError_t cudaFree(void* address) {
  Call call(__func__);
  return Free(call, address, /*pinned=*/false);
}

cudaError_t cudaFreeHost(void* address) {
  Call call(__func__);
  return Free(call, address, /*pinned=*/true);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  Call call(__func__);
  const Device& device = call.UseDevice();
  *free_bytes = device.FreeBytes();
  *total_bytes = device.properties.totalGlobalMem;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  Call call(__func__);
  return call.Queue(call.UseStream(stream), Copy(call, to, from, bytes));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                                cudaStream_t stream) {
  Call call(__func__);
  Work work = PeerCopy(call, to, to_device, from, from_device, bytes);
  Stream& queue = call.UseStream(stream);
  if (!queue.capture) return call.Queue(queue, std::move(work));
  call.Report(Fault::kCapture, "it cannot be captured");
  return Call::Fail(cudaErrorStreamCaptureUnsupported);
}

// It returns before the copy is done.
cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device, size_t bytes) {
  Call call(__func__);
  return call.Queue(call.UseStream(nullptr), PeerCopy(call, to, to_device, from, from_device, bytes));
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  Call call(__func__);
  if (!call.state().hardware.paging) call.Report(Fault::kBeyondKepler, "the die has no pools");
  call.Create<Pool>(pool, properties->location.id);
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return Call(__func__).Destroy<Pool>(pool); }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t opaque, const cudaMemAccessDesc* grants, size_t count) {
  Call call(__func__);
  Pool* pool = call.Find<Pool>(opaque);
  for (size_t index = 0; pool != nullptr && index < count; ++index) {
    const int device = grants[index].location.id;
    if (!call.state().OffersPeerAccess(device, pool->device)) return Call::Fail(cudaErrorInvalidDevice);
    pool->granted.insert(device);
  }
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** address, size_t bytes, cudaMemPool_t opaque, cudaStream_t stream) {
  Call call(__func__);
  call.UseStream(stream);
  const Pool* pool = call.Use<Pool>(opaque);
  const cudaError_t error = Allocate(call, Block::kDevice, address, bytes);
  if (*address != nullptr) call.state().FindBlock(*address)->pool = pool;
  return error;
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  Call call(__func__);
  call.UseStream(stream);
  return Free(call, address, /*pinned=*/false);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  Call call(__func__);
  const auto fill = [=, &state = call.state()] { Fill(Backing(state, address), value, bytes); };
  return call.Queue(call.UseStream(stream), {call.name(), {{address, bytes}}, fill});
}

#if CUDART_VERSION >= 13000
cudaError_t cudaMemAdvise(const void* address, size_t bytes, cudaMemoryAdvise /*advice*/,
                          cudaMemLocation /*location*/) {
  return Advise(address, bytes);
}

cudaError_t cudaMemPrefetchAsync(const void* address, size_t bytes, cudaMemLocation /*location*/,
                                 unsigned /*flags*/, cudaStream_t stream) {
  return Prefetch(address, bytes, stream);
}
#else
cudaError_t cudaMemAdvise(const void* address, size_t bytes, cudaMemoryAdvise /*advice*/, int /*device*/) {
  return Advise(address, bytes);
}

cudaError_t cudaMemPrefetchAsync(const void* address, size_t bytes, int /*device*/, cudaStream_t stream) {
  return Prefetch(address, bytes, stream);
}
#endif

}  // extern "C"
}  // namespace tandem::fake

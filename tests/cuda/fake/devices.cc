// The runtime's calls about devices, errors and peer access.
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tests/cuda/fake/state.h"

namespace tandem::fake {
namespace {

// The place that called cudaSetDevice and, if that is a function named Bind, the place that called it.
std::set<const void*> SitesOf(void* return_address) {
  Dl_info caller = {};
  dladdr(return_address, &caller);
  if (caller.dli_sname == nullptr || std::strstr(caller.dli_sname, "4BindE") == nullptr)
    return {return_address};
  void* frames[8];
  void** end = frames + backtrace(frames, std::size(frames));
  void** first = std::find(frames, end, return_address);
  return std::set<const void*>(first, std::min(first + 2, end));
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  const Call call(__func__);
  return std::exchange(Call::LastError(), cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorPeerAccessUnsupported:
      return "peer access is not supported between these two devices";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    default:
      return "refused by the fake CUDA runtime";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(Call(__func__).state().devices.size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  const Call call(__func__);
  *device = Call::CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  Call call(__func__);
  if (!call.IsDevice(device)) return Call::Fail(cudaErrorInvalidDevice);
  if (device != Call::CurrentDevice()) {
    const std::set<const void*> sites = SitesOf(__builtin_return_address(0));
    if (sites.count(call.state().sabotage.ignored_switch) > 0) return cudaSuccess;
    call.state().switches.insert(sites.begin(), sites.end());
    Call::CurrentDevice() = device;
  }
  if (CUDART_VERSION >= 12000) call.state().devices[device].has_context = true;  // Earlier, on first use.
  return cudaSuccess;
}

cudaError_t cudaDeviceReset() {
  Call call(__func__);
  const int device = Call::CurrentDevice();
  for (const auto& [address, block] : call.state().blocks) {
    if (block.alive && block.device == device) call.Report(Fault::kStillInUse, "the device holds memory");
  }
  call.state().devices[device].has_context = false;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  Call call(__func__);
  if (!call.IsDevice(device)) return Call::Fail(cudaErrorInvalidDevice);
  *properties = call.state().devices[device].properties;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  Call call(__func__);
  if (!call.IsDevice(device)) return Call::Fail(cudaErrorInvalidDevice);
  const cudaDeviceProp& card = call.state().devices[device].properties;
  const std::map<cudaDeviceAttr, int> values = {
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrClockRate, 875000},
      {cudaDevAttrMemoryClockRate, 2505000},
      {cudaDevAttrGlobalMemoryBusWidth, card.memoryBusWidth},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, static_cast<int>(card.sharedMemPerBlock)},
      {cudaDevAttrL2CacheSize, card.l2CacheSize},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrAsyncEngineCount, card.asyncEngineCount},
      {cudaDevAttrKernelExecTimeout,
       device == kDisplayCard || (device == 1 && call.state().hardware.die_has_display) ? 1 : 0},
      {cudaDevAttrManagedMemory, card.managedMemory},
      {cudaDevAttrConcurrentManagedAccess, card.concurrentManagedAccess},
      {cudaDevAttrMemoryPoolsSupported, card.concurrentManagedAccess},
      {cudaDevAttrIsMultiGpuBoard, card.isMultiGpuBoard},
      {cudaDevAttrMultiGpuBoardGroupID, card.multiGpuBoardGroupID},
  };
  const auto found = values.find(attribute);
  if (found == values.end()) {
    call.Report(Fault::kBeyondKepler, "add a K80's value of attribute " + std::to_string(attribute));
    return Call::Fail(cudaErrorInvalidValue);
  }
  *value = found->second;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  Call call(__func__);
  if (!call.IsDevice(device)) return Call::Fail(cudaErrorInvalidDevice);
  const cudaDeviceProp& card = call.state().devices[device].properties;
  std::snprintf(text, length, "%04X:%02X:00.0", card.pciDomainID, card.pciBusID);
  return cudaSuccess;
}

cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache /*preference*/) {
  Call(__func__).UseDevice();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Call call(__func__);
  call.UseDevice();
  for (const auto& [opaque, handle] : call.state().handles) {
    const auto* stream = dynamic_cast<const Stream*>(handle.get());
    if (stream != nullptr && stream->capture && stream->device == Call::CurrentDevice()) {
      call.Report(Fault::kCapture, "a stream of the device is capturing a graph");
    }
  }
  call.state().FinishDevice(Call::CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int device, int peer) {
  Call call(__func__);
  if (!call.IsDevice(device) || !call.IsDevice(peer)) return Call::Fail(cudaErrorInvalidDevice);
  *possible = call.state().OffersPeerAccess(device, peer) ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attribute, int device, int peer) {
  Call call(__func__);
  if (!call.IsDevice(device) || !call.IsDevice(peer) || device == peer)
    return Call::Fail(cudaErrorInvalidDevice);
  if (attribute != cudaDevP2PAttrNativeAtomicSupported) {
    call.Report(Fault::kBeyondKepler, "add a K80's value of peer attribute " + std::to_string(attribute));
  }
  *value = call.state().hardware.nvlink ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  Call call(__func__);
  call.ForbidDuringCapture();
  Device& device = call.UseDevice();
  if (!call.IsDevice(peer) || peer == Call::CurrentDevice()) return Call::Fail(cudaErrorInvalidDevice);
  if (!call.state().OffersPeerAccess(Call::CurrentDevice(), peer)) {
    return Call::Fail(cudaErrorPeerAccessUnsupported);
  }
  const bool is_new = device.peers.count(peer) == 0;
  device.peers[peer].ours = true;
  return is_new ? cudaSuccess : Call::Fail(cudaErrorPeerAccessAlreadyEnabled);
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  Call call(__func__);
  call.ForbidDuringCapture();
  Device& device = call.UseDevice();
  const auto mapping = device.peers.find(peer);
  if (mapping == device.peers.end()) return Call::Fail(cudaErrorPeerAccessNotEnabled);
  if (const Stream* user = FirstUnfinished(mapping->second.uses)) {
    call.Report(Fault::kStillInUse, DeviceName(user->device) + " has unfinished work that needs the access");
  }
  device.peers.erase(mapping);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace tandem::fake

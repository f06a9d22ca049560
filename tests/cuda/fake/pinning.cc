// The runtime's calls that pin memory which the program has allocated itself.
#include "tests/cuda/fake/state.h"

namespace tandem::fake {

extern "C" {

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  Call call(__func__);
  call.ForbidDuringCapture();
  call.UseDevice();
  State& state = call.state();
  if (++state.allocations == state.sabotage.failed_allocation) return Call::Fail(cudaErrorMemoryAllocation);
  if (state.FindBlock(address) != nullptr) return Call::Fail(cudaErrorHostMemoryAlreadyRegistered);
  auto* start = static_cast<std::byte*>(address);
  Block& block = state.blocks[start];
  block.kind = Block::kPinned;
  block.device = Call::CurrentDevice();
  block.address = block.backing = start;
  block.bytes = bytes;
  return cudaSuccess;
}

// The pages stay the program's, so the block is forgotten.
cudaError_t cudaHostUnregister(void* address) {
  Call call(__func__);
  call.UseDevice();
  const auto found = call.state().blocks.find(static_cast<std::byte*>(address));
  if (found == call.state().blocks.end()) return Call::Fail(cudaErrorHostMemoryNotRegistered);
  if (const Stream* user = FirstUnfinished(found->second.uses))
    call.Report(Fault::kStillInUse, DeviceName(user->device) + " has unfinished work on this memory");
  call.state().blocks.erase(found);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace tandem::fake

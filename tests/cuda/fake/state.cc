#include "tests/cuda/fake/state.h"

#include <algorithm>

namespace tandem::fake {

std::string DeviceName(int device) { return "cuda:" + std::to_string(device); }

void Merge(Clock& into, const Clock& from) {
  for (const auto& [stream, count] : from) into[stream] = std::max(into[stream], count);
}

void Finish(const Clock& clock) {
  for (const auto& [stream, count] : clock) stream->finished = std::max(stream->finished, count);
}

const Stream* FirstUnfinished(const Clock& uses) {
  for (const auto& [stream, count] : uses) {
    if (stream->finished < count) return stream;
  }
  return nullptr;
}

size_t Device::FreeBytes() const {
  constexpr size_t kContextBytes = size_t{64} << 20;
  return properties.totalGlobalMem - kContextBytes - (allocated - pageable);
}

void State::Report(Fault fault, const std::string& message) {
  const auto same = [&](const Violation& earlier) { return earlier.message == message; };
  if (std::none_of(violations.begin(), violations.end(), same)) violations.push_back({fault, message});
}

bool State::OffersPeerAccess(int from, int to) const {
  if (from == kDisplayCard || to == kDisplayCard || from == to || hardware.link == Link::kNone) return false;
  if (hardware.link == Link::kOnBoards) return (from + 1) / 2 == (to + 1) / 2;
  return hardware.link != Link::kOneWay || from < to;
}

Block* State::FindBlock(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  Block& block = (--after)->second;
  return static_cast<size_t>(byte - block.address) < block.bytes ? &block : nullptr;
}

void State::Execute(Stream& stream, const Work& work) {
  const uint64_t count = ++stream.clock[&stream];
  stream.polled = false;
  Device& device = devices[stream.device];
  const auto report = [&](Fault fault, const std::string& what) {
    Report(fault, work.name + " on " + DeviceName(stream.device) + " " + what);
  };

  bool possible = true;
  std::set<int> peers(work.peers.begin(), work.peers.end());
  for (const Range& range : work.ranges) {
    Block* block = FindBlock(range.address);
    if (block == nullptr) continue;
    const size_t offset = static_cast<const std::byte*>(range.address) - block->address;
    if (!block->alive) {
      report(Fault::kFreed, "uses freed memory");
      possible = false;
    } else if (range.bytes > block->bytes - offset) {
      report(Fault::kOutOfBounds, "runs past the end of an allocation");
      possible = false;
    }
    block->uses[&stream] = count;
    std::vector<std::string>& history = block->history;
    const bool managed = block->kind == Block::kManaged;
    if (managed && std::count(history.begin(), history.end(), work.name) == 0) history.push_back(work.name);
    const bool anywhere = block->kind == Block::kPinned || (managed && hardware.paging);
    if (anywhere || block->device == stream.device) continue;
    if (block->pool == nullptr) {
      peers.insert(block->device);
    } else if (block->pool->granted.count(stream.device) == 0 && !work.staged) {
      report(Fault::kNoPeerAccess, "uses a pool of " + DeviceName(block->device) + " without a grant");
    }
  }

  for (const int peer : peers) {
    if (const auto mapping = device.peers.find(peer); mapping != device.peers.end()) {
      mapping->second.uses[&stream] = count;
      if (hardware.link != Link::kLying || work.is_kernel) continue;
      ++lost_copies;
      possible = false;
    } else if (!work.staged) {
      report(Fault::kNoPeerAccess, "uses memory of " + DeviceName(peer) + " without peer access");
    }
  }
  if (work.is_kernel) device.launches.emplace_back(work.launch).name = work.name;
  if (work.is_kernel && !peers.empty()) ++device.peer_launches[work.name];
  if (possible && work.action) work.action();
}

void State::FinishDevice(int device) {
  Finish(devices[device].null_stream.clock);
  for (const auto& [opaque, handle] : handles) {
    const auto* stream = dynamic_cast<const Stream*>(handle.get());
    if (stream != nullptr && stream->device == device) Finish(stream->clock);
  }
}

void Call::Report(Fault fault, const std::string& what) { state_.Report(fault, name_ + (": " + what)); }

Device& Call::UseDevice() {
  if (CurrentDevice() == kDisplayCard) Report(Fault::kWrongDevice, "the display card is current");
  Device& device = state_.devices[CurrentDevice()];
  device.has_context = true;
  return device;
}

void Call::RequireCurrent(const char* kind, int device) {
  if (device == CurrentDevice()) return;
  Report(Fault::kWrongDevice, std::string("the ") + kind + " belongs to " + DeviceName(device) + ", but " +
                                  DeviceName(CurrentDevice()) + " is current");
}

void Call::ForbidDuringCapture() {
  for (const auto& [opaque, handle] : state_.handles) {
    const auto* stream = dynamic_cast<const Stream*>(handle.get());
    if (stream != nullptr && stream->capture && stream->capture->thread == std::this_thread::get_id()) {
      Report(Fault::kCapture, "this thread is capturing a graph");
    }
  }
}

Stream& Call::UseStream(cudaStream_t stream) {
  if (stream == nullptr) ForbidDuringCapture();
  Stream* found = stream != nullptr ? Use<Stream>(stream) : nullptr;
  return found != nullptr ? *found : UseDevice().null_stream;
}

void Call::RequireSameDevice(const Handle& handle, const Stream& stream) {
  if (handle.device == stream.device) return;
  Report(Fault::kForeignHandle, std::string("the ") + handle.kind + " belongs to " +
                                    DeviceName(handle.device) + ", and the stream to " +
                                    DeviceName(stream.device));
}

cudaError_t Call::Queue(Stream& stream, Work work) {
  if (stream.capture) {
    ++stream.capture->members[&stream][&stream];
    stream.capture->work.push_back(std::move(work));
  } else {
    state_.Execute(stream, work);
  }
  return cudaSuccess;
}

}  // namespace tandem::fake

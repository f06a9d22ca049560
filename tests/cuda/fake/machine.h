// A pretended computer behind the CUDA, cuBLAS and NCCL calls of a test program. Copies and memsets
// happen; kernels are only checked. docs/building.md lists the checks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <set>
#include <string>
#include <vector>

namespace tandem::fake {

enum class Fault : uint8_t {
  kWrongDevice,     // Another device is current, or the display card is used.
  kForeignHandle,   // Handles of two dies in one call.
  kNotSetHere,      // A function attribute or constant that only another die was given.
  kNoPeerAccess,    // Another die's memory, without access in that direction.
  kFreed,           // Memory or a handle that no longer exists.
  kOutOfBounds,     // A copy, memset or library call that runs past its allocation.
  kStillInUse,      // Released while unfinished work or a graph refers to it.
  kLeak,            // Memory, a handle or peer access at shutdown.
  kCapture,         // Not allowed while a graph is being recorded.
  kBeyondKepler,    // A launch or call that the die cannot do.
  kUnmatched,       // NCCL ranks that disagree about their exchanges.
  kBrokenLinkUsed,  // NCCL was left to use a link that loses data.
};

struct Violation {
  Fault fault;
  std::string message;
};

inline std::ostream& operator<<(std::ostream& out, const Violation& violation) {
  return out << violation.message;
}

enum class Link : uint8_t {
  kBothWays,
  kOneWay,    // A die can reach those with higher ordinals.
  kOnBoards,  // Both ways, but only between the dies of a board.
  kNone,
  kLying,  // Offered both ways, but what is copied over it is lost.
};

// Ordinal 0 is a display card. The dies follow, two to a board.
struct Hardware {
  Link link = Link::kBothWays;
  int boards = 1;
  bool paging = false;            // The dies are Tesla P100s, which also have pools, and not K80s.
  bool display_has_code = false;  // Whether the build's kernels would run on the display card.
  bool nvlink = false;
  bool die_has_display = false;  // The first die drives a display too.
};

struct Launch {
  std::string name;
  size_t blocks = 0;  // These are unset for a library's kernels.
  size_t threads = 0;
  size_t shared_bytes = 0;  // Besides the kernel's own.
  std::string parameters;   // End to end, without padding between them.
};

// Faults that a test plants. Counts start at 1, and 0 means never.
struct Sabotage {
  const void* ignored_switch = nullptr;  // One of Machine::DeviceSwitches, as if deleted from the source.
  int failed_allocation = 0;
  int failed_launch = 0;
  int hung_launch = 0;                  // From it on, the driver answers no thread.
  std::string_view hung_function = {};  // Likewise, from its first call on.
  bool nccl_refuses_capture = false;
  // 2.14.3 prints its version on standard output. From 2.23 on, a communicator makes a memory pool.
  int nccl_version = 22203;
};

// One exists at a time. Each starts with device 0 current on every thread, and NCCL's defaults.
// A call that commits a violation is recorded and reports success, so that the program runs on.
class Machine {
 public:
  explicit Machine(const Hardware& hardware = {}, const Sabotage& sabotage = {});
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  // Returns and forgets the violations so far.
  std::vector<Violation> TakeViolations();

  // The same, after adding whatever is still allocated, enabled or unmatched.
  std::vector<Violation> Shutdown();

  // The stream of the next kernel is never seen to finish. The others go on.
  void StallNextLaunch();

  int Calls(const std::string& function) const;
  int Launches(int device) const;  // Of kernels, in graphs too.
  std::vector<Launch> LastLaunches(int device, int count) const;
  std::vector<std::string> FirstLaunches(int device) const;  // Each kernel's name once, in order.
  // Kernels whose name contains `name` that `device` ran with a pointer into another die's memory.
  int PeerLaunches(int device, const std::string& name) const;
  int LostCopies() const;
  int Allocations() const;  // Attempts, of any kind of memory.
  bool HasContext(int device) const;
  size_t AllocatedBytes(int device) const;  // Managed memory included.
  size_t PeakBytes(int device) const;

  // For each managed allocation, the calls and (mangled) kernels that have touched it, by first touch.
  std::vector<std::vector<std::string>> ManagedHistories() const;

  // The return addresses of the calls to cudaSetDevice, and to the backend's Bind that wraps it, that have
  // changed a thread's device.
  std::set<const void*> DeviceSwitches() const;
};

// False if the build holds only PTX, which does not tell a kernel's registers or shared memory.
bool HasMachineCode();

}  // namespace tandem::fake

// What all measurements share: moving and checking payloads, timing, deadlines and the guard on rates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/watchdog.h"
#include "runtime/execute/workers.h"
#include "runtime/startup/hooks.h"
#include "tools/measure/probe/pair.h"
#include "tools/measure/probe/topology.h"

namespace tandem::probe {

struct Settings {
  static Settings Quick();

  int repeats = 5;
  int iterations = 2000;     // Barriers in one repeat.
  int rate_repeats = 5;      // For the slow measurements, which read whole rotations of buffers.
  double window_us = 20000;  // How long a timed run should last, where one item is shorter.
  int sweep_factor = 2;
  size_t largest_copy_bytes = size_t{64} << 20;
  size_t most_rotation_bytes = size_t{512} << 20;
  std::vector<int> matrix_rows = {8192, 248320};
  Comm comm = Comm::kAuto;     // The only transport to measure.
  std::set<std::string> skip;  // Of SectionNames.
  bool kernels_run = true;     // As in Hooks.
};

// A measurement that cannot be true, as opposed to a die that has failed.
absl::Status GuardError(const std::string& fault,
                        const std::string& remedy =
                            "if it happens again, look for errors in dmesg and nvidia-smi, and turn off the "
                            "IOMMU and PCIe ACS");
bool IsGuardError(const absl::Status& status);

// The same work `count` times on one die.
struct Load {
  int die = 0;
  int count = 1;
  std::function<absl::Status(int index)> enqueue;
};

// For one item of a Load.
struct Timing {
  double us = 0;  // Until the die has finished.
  double issue_us = 0;

  double GbPerS(size_t bytes) const { return static_cast<double>(bytes) / us / 1e3; }
};

double Median(const std::vector<double>& values);

// Words that differ from place to place and from seed to seed. None is zero.
std::vector<uint32_t> Pattern(size_t bytes, uint32_t seed);

// Dies are idle between the calls of this, so memory may be allocated and freed there.
class Rig {
 public:
  Rig(Pair& pair, const Topology& topology, const Settings& settings)
      : pair_(pair), topology_(topology), settings_(settings), workers_(pair.dies()) {}
  absl::Status Start() { return workers_.Start(); }

  Pair& pair() { return pair_; }
  Backend& die(int index) { return *pair_.dies()[index]; }
  Workers& workers() { return workers_; }
  const Topology& topology() const { return topology_; }
  const Settings& settings() const { return settings_; }

  // Runs one section. Its name is in the message of any Watch that expires meanwhile.
  absl::Status Run(const std::string& section, absl::FunctionRef<absl::Status()> measure);

  // Ends the process if the driver has not returned well after the timeout, plus `extra`.
  Watchdog Watch(absl::Duration extra = absl::ZeroDuration()) const;

  // Memory enough that no cache holds it, in whole Pair::kReadUnit.
  size_t RotationBytes() const;

  // kResourceExhausted if the die has not that much to spare.
  absl::Status RequireRoom(int index, size_t bytes);

  absl::StatusOr<Memory> Allocate(int index, size_t bytes);
  absl::Status Clear(int index, void* data, size_t bytes);
  absl::Status Move(int index, void* to, const void* from, size_t bytes);  // Within a die and the host.
  absl::Status Drain(int index, Transport* transport = nullptr);

  // A GuardError with `fault` unless the die's memory holds these bytes of the host's.
  absl::Status Expect(int index, const void* data, const void* expected, size_t bytes,
                      const std::string& fault);

  absl::StatusOr<Timing> Time(const Load& load);

  // loads[i] is die i's. The die that finishes first works on, so that the other never has it easier.
  absl::StatusOr<std::vector<Timing>> TimeTogether(const std::vector<Load>& loads);

  // Warms up, then multiplies the count until the load fills the window, but not beyond `most`.
  absl::Status Calibrate(Load& load, int most);

  // Runs `job` on both dies' threads, starting within a microsecond or so if processors are free.
  absl::Status Together(absl::FunctionRef<absl::Status(int die)> job, absl::FunctionRef<void()> release);

  // The guard on a rate between the dies, one way.
  absl::Status CheckRate(double gb_per_s, const std::string& what) const;

 private:
  Pair& pair_;
  const Topology& topology_;
  const Settings& settings_;
  Workers workers_;
  std::string section_;
  std::string hung_;
  std::vector<std::byte> fetched_;
  std::mutex mutex_;
  std::optional<Watchdog> stuck_;  // From a missed deadline until the section has let go of its memory.
};

}  // namespace tandem::probe

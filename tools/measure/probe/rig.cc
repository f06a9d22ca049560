#include "tools/measure/probe/rig.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "absl/strings/str_format.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/signal.h"
#include "kernels/base/status.h"
#include "tools/measure/report/statistics.h"

namespace tandem::probe {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr absl::Duration kGrace = absl::Seconds(15);

size_t HostCacheBytes() {
  const int64_t bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
  return bytes > 0 ? static_cast<size_t>(bytes) : 64 * kMiB;
}

}  // namespace

Settings Settings::Quick() {
  Settings settings;
  settings.repeats = 3;
  settings.iterations = 128;
  settings.rate_repeats = 1;
  settings.window_us = 5000;
  settings.sweep_factor = 16;
  settings.most_rotation_bytes = 192 * kMiB;
  return settings;
}

absl::Status GuardError(const std::string& fault, const std::string& remedy) {
  return absl::DataLossError(fault + ", so this is no result; " + remedy);
}

bool IsGuardError(const absl::Status& status) { return absl::IsDataLoss(status); }

double Median(const std::vector<double>& values) { return Percentile(values, 50); }

std::vector<uint32_t> Pattern(size_t bytes, uint32_t seed) {
  std::vector<uint32_t> words(bytes / sizeof(uint32_t));
  uint32_t odd = (seed << 26) + 1;
  for (uint32_t& word : words) word = (odd += 2) * 0x9E3779B1U;
  return words;
}

absl::Status Rig::Run(const std::string& section, absl::FunctionRef<absl::Status()> measure) {
  section_ = section;
  hung_ =
      absl::StrFormat("the measurement hung; look for errors in dmesg and nvidia-smi, and try --comm host%s",
                      section == "links" ? "" : " or --skip " + section);
  absl::Status status = measure();
  stuck_.reset();
  return status;
}

Watchdog Rig::Watch(absl::Duration extra) const {
  return {pair_.timeout() + kGrace + extra, section_, hung_};
}

size_t Rig::RotationBytes() const {
  const size_t cache = topology_.gpus.empty()
                           ? HostCacheBytes()
                           : std::max(topology_.gpus[0].cache_bytes, topology_.gpus[1].cache_bytes);
  return RoundUp(std::min(std::max(4 * cache, 64 * kMiB), settings_.most_rotation_bytes), Pair::kReadUnit);
}

absl::Status Rig::RequireRoom(int index, size_t bytes) {
  const DieInfo& info = die(index).info();
  const size_t spare = info.free_bytes - std::min(info.free_bytes, info.overhead_bytes);
  if (bytes <= spare) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("it needs %d MiB, and %s has %d MiB to spare; close other programs",
                      CeilDiv(bytes, kMiB), info.name, spare / kMiB));
}

absl::StatusOr<Memory> Rig::Allocate(int index, size_t bytes) {
  const Watchdog watchdog = Watch();
  RETURN_IF_ERROR(die(index).Bind());
  return die(index).Allocate(bytes);
}

absl::Status Rig::Clear(int index, void* data, size_t bytes) {
  const Watchdog watchdog = Watch();
  RETURN_IF_ERROR(die(index).Bind());
  RETURN_IF_ERROR(
      die(index).Run(ClearOp{static_cast<float*>(data), static_cast<int>(bytes / sizeof(float))}, Step()));
  return Drain(index);
}

absl::Status Rig::Move(int index, void* to, const void* from, size_t bytes) {
  const Watchdog watchdog = Watch();
  RETURN_IF_ERROR(die(index).Bind());
  RETURN_IF_ERROR(die(index).Copy(to, from, bytes));
  return Drain(index);
}

absl::Status Rig::Drain(int index, Transport* transport) {
  absl::Status status = pair_.Drain(index, transport);
  if (absl::IsDeadlineExceeded(status)) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!stuck_) stuck_.emplace(kGrace, section_, hung_);  // Freeing memory waits for the die.
  }
  return status;
}

absl::Status Rig::Expect(int index, const void* data, const void* expected, size_t bytes,
                         const std::string& fault) {
  fetched_.resize(4 * kMiB);
  for (size_t at = 0; at < bytes; at += fetched_.size()) {
    const size_t size = std::min(fetched_.size(), bytes - at);
    RETURN_IF_ERROR(Move(index, fetched_.data(), static_cast<const std::byte*>(data) + at, size));
    if (std::memcmp(fetched_.data(), static_cast<const std::byte*>(expected) + at, size) != 0)
      return GuardError(fault);
  }
  return absl::OkStatus();
}

absl::StatusOr<Timing> Rig::Time(const Load& load) {
  const Watchdog watchdog = Watch();
  absl::Status status;
  const double start = pair_.NowUs();
  for (int index = 0; index < load.count && status.ok(); ++index) status = load.enqueue(index);
  const double issued = pair_.NowUs();
  status.Update(Drain(load.die));
  const double end = pair_.NowUs();
  RETURN_IF_ERROR(status);
  return Timing{(end - start) / load.count, (issued - start) / load.count};
}

absl::StatusOr<std::vector<Timing>> Rig::TimeTogether(const std::vector<Load>& loads) {
  std::vector<Timing> timings(2);
  std::atomic<int> untimed = 2;
  RETURN_IF_ERROR(Together(
      [&](int index) -> absl::Status {
        ASSIGN_OR_RETURN(timings[index], Time(loads[index]));
        --untimed;
        while (untimed > 0) RETURN_IF_ERROR(Time(loads[index]).status());
        return absl::OkStatus();
      },
      [&] { untimed = 0; }));
  return timings;
}

absl::Status Rig::Calibrate(Load& load, int most) {
  ASSIGN_OR_RETURN(Timing timing, Time(load));
  if (timing.us * load.count < 4 * settings_.window_us) {  // Else loading a kernel made no difference.
    ASSIGN_OR_RETURN(timing, Time(load));
  }
  const double times = std::min<double>(settings_.window_us / timing.us, most) / load.count;
  load.count *= std::max(1, static_cast<int>(times));
  return absl::OkStatus();
}

absl::Status Rig::Together(absl::FunctionRef<absl::Status(int die)> job, absl::FunctionRef<void()> release) {
  std::atomic<int> arrivals = 0;
  std::atomic<bool> failed = false;
  Signal arrived;
  return workers_.RunOnAll(
      [&](int index) {
        for (const int wanted : {2, 4}) {  // A thread may fall asleep in the first meeting, and wake late.
          ++arrivals;
          arrived.Notify();
          arrived.Await([&] { return arrivals >= wanted || failed; });
        }
        return failed ? absl::OkStatus() : job(index);
      },
      [&] {
        failed = true;
        arrived.Notify();
        release();
      });
}

absl::Status Rig::CheckRate(double gb_per_s, const std::string& what) const {
  const std::optional<LinkLimit>& limit = topology_.limit;
  if (!limit || gb_per_s <= limit->gb_per_s) return absl::OkStatus();
  return GuardError(
      absl::StrFormat("%s seemed to move %.4g GB/s, above the link's physical limit of %.4g (%s)", what,
                      gb_per_s, limit->gb_per_s, limit->source));
}

}  // namespace tandem::probe

#include "kernels/cpu/host.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/arithmetic.h"

namespace tandem {
namespace cpu {
namespace {

// The number that follows the word `key` in a file, or starts it if there is no key. Empty if that is
// "max" or negative, which is how control groups say that there is no limit.
std::optional<int64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key;) {
    if (!(file >> word)) return std::nullopt;
  }
  int64_t number = 0;
  if (!(file >> number) || number < 0) return std::nullopt;
  return number;
}

// The folders of the process's control group and its ancestors, in version 1 or 2, each ending in '/'.
std::vector<std::string> ControlGroups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool unified = controllers.empty();
    if (!unified && !absl::StrContains(absl::StrCat(",", controllers, ","), "," + controller + ",")) continue;
    if (!absl::EndsWith(path, "/")) path += '/';
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      folders.push_back(
          absl::StrCat(root, "/sys/fs/cgroup", unified ? "" : "/" + controller, path.substr(0, end + 1)));
    }
  }
  return folders;
}

}  // namespace

std::optional<int> ProcessorQuota(const std::string& root) {
  std::optional<int> least;
  for (const std::string& group : ControlGroups(root, "cpu")) {
    int64_t quota_us = 0;
    int64_t period_us = 0;
    if (std::ifstream file(group + "cpu.max"); !(file >> quota_us >> period_us)) {
      quota_us = ReadNumber(group + "cpu.cfs_quota_us").value_or(0);
      period_us = ReadNumber(group + "cpu.cfs_period_us").value_or(0);
    }
    if (quota_us <= 0 || period_us <= 0) continue;
    const auto processors = static_cast<int>(CeilDiv(quota_us, period_us));
    least = std::min(least.value_or(processors), processors);
  }
  return least;
}

double ThreadSpeed(InstructionSet instructions, const std::string& root) {
  const bool shares_core = ReadNumber(root + "/sys/devices/system/cpu/smt/active") == 1;
  return (shares_core ? 0.6 : 1) * (instructions == InstructionSet::kAvx2 ? 1 : 0.4);
}

size_t AvailableMemoryBytes(const std::string& root) {
  const std::optional<int64_t> available_kib = ReadNumber(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = available_kib ? *available_kib * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& group : ControlGroups(root, "memory")) {
    const auto apply = [&](const char* limit_file, const char* anonymous_key) {
      const std::optional<int64_t> limit = ReadNumber(group + limit_file);
      // Cached files count against the limit too, but give way.
      if (limit)
        bytes = std::min(bytes, *limit - ReadNumber(group + "memory.stat", anonymous_key).value_or(0));
    };
    apply("memory.max", "anon");
    apply("memory.limit_in_bytes", "total_rss");
  }
  return std::max<int64_t>(bytes, 0);
}

absl::StatusOr<Memory> MapZeroedPages(size_t bytes) {
  const size_t length = std::max<size_t>(bytes, 1);
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot allocate %.1f MiB of host memory (%s); use a shorter context or a smaller model",
        static_cast<double>(bytes) / (1 << 20), std::generic_category().message(errno)));
  }
  // Streaming weights through small pages is bound by address translation. Only a hint, so it may fail.
  madvise(pages, length, MADV_HUGEPAGE);
  return Memory(static_cast<std::byte*>(pages), [length](std::byte* start) { munmap(start, length); });
}

void InterleaveOverSockets(std::byte* pages, size_t bytes) {
  constexpr size_t kMostNodes = 1024;
  uint64_t nodes[kMostNodes / 64] = {};
  if (syscall(SYS_get_mempolicy, nullptr, nodes, kMostNodes, nullptr, MPOL_F_MEMS_ALLOWED) == 0)
    syscall(SYS_mbind, pages, bytes, MPOL_INTERLEAVE, nodes, kMostNodes, 0);
}

}  // namespace cpu

int UsableProcessors() {
  cpu_set_t allowed;
  const int processors = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(processors, cpu::ProcessorQuota().value_or(processors)));
}

}  // namespace tandem

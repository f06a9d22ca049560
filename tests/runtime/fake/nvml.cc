// A part of NVML, for two dies. A handle points at its die's clock.
#include <cstring>

namespace {

constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kMemoryClock = 2;
constexpr unsigned kSmMhz[] = {875, 705};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, const unsigned** die) {
  const bool second = std::strcmp(address, "0000:05:00.0") == 0;
  *die = &kSmMhz[second ? 1 : 0];
  return second || std::strcmp(address, "0000:04:00.0") == 0 ? 0 : kNotFound;
}

int nvmlDeviceGetClockInfo(const unsigned* die, int clock, unsigned* mhz) {
  *mhz = clock == kMemoryClock ? 2505 : *die;
  return 0;
}

int nvmlDeviceGetApplicationsClock(const unsigned* /*die*/, int clock, unsigned* mhz) {
  *mhz = clock == kMemoryClock ? 2505 : 562;
  return 0;
}

int nvmlDeviceGetPowerUsage(const unsigned* /*die*/, unsigned* milliwatts) {
  *milliwatts = 148500;
  return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const unsigned* /*die*/, unsigned long long* bits) {
  *bits = 0x2 | 0x4;
  return 0;
}

int nvmlDeviceGetTemperature(const unsigned* /*die*/, int /*sensor*/, unsigned* /*celsius*/) {
  return kNotSupported;
}

int nvmlDeviceGetEccMode(const unsigned* /*die*/, int* now, int* pending) {
  *now = 1;
  *pending = 0;
  return 0;
}

// Only the uncorrected errors since the driver was loaded are 3.
int nvmlDeviceGetTotalEccErrors(const unsigned* /*die*/, int kind, int counter, unsigned long long* count) {
  *count = kind == 1 && counter == 0 ? 3 : 100;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

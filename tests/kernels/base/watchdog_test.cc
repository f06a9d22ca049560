#include "kernels/base/watchdog.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "absl/time/clock.h"

namespace tandem {
namespace {

void HangAfterAFinishedCall() {
  { const Watchdog finished(absl::Milliseconds(100), "die 0", "this call returned"); }
  const Watchdog patient(absl::Hours(1), "die 1", "this one has time");
  const Watchdog hung(absl::Milliseconds(400), "die 2", Watchdog::kDriverHung);
  absl::SleepFor(absl::Minutes(1));
  std::_Exit(0);
}

TEST(WatchdogDeathTest, EndsTheProcessNamingOnlyTheCallThatHung) {
  EXPECT_EXIT(HangAfterAFinishedCall(), testing::ExitedWithCode(1),
              "^error: die 2: the driver does not answer");
}

}  // namespace
}  // namespace tandem

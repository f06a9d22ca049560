#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <thread>

namespace tandem {
namespace {

void Race() {
  static volatile int shared;
  std::atomic<bool> written = false;
  std::thread other([&] {
    shared = 1;
    written.store(true, std::memory_order_relaxed);
  });
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  shared = shared + 1;
  other.join();
  std::exit(0);
}

TEST(SanitizerDeathTest, ARaceFailsTheRun) {
  EXPECT_EXIT(Race(), testing::ExitedWithCode(66), "ThreadSanitizer: data race");
}

}  // namespace
}  // namespace tandem

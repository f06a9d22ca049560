#include "kernels/cpu/thread_pool.h"

#include <system_error>

#include "absl/strings/str_format.h"

namespace tandem::cpu {

ThreadPool::~ThreadPool() {
  stopping_ = true;
  started_.Notify();
  for (std::thread& helper : helpers_) helper.join();
}

absl::Status ThreadPool::Start(int threads) {
  try {
    while (this->threads() < threads) {
      helpers_.emplace_back([this] {
        while (!stopping_) {
          started_.Await([this] { return unclaimed_ > 0 || stopping_; });
          RunItems();
        }
      });
    }
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "could start only %d of %d threads (%s); use fewer threads", this->threads(), threads, error.what()));
  }
  return absl::OkStatus();
}

void ThreadPool::For(int count, absl::FunctionRef<void(int)> body) {
  if (count <= 1 || helpers_.empty()) {
    for (int item = 0; item < count; ++item) body(item);
    return;
  }
  body_ = &body;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  started_.Notify();
  RunItems();
  finished_.Await([this] { return unfinished_ == 0; });
  body_ = nullptr;
}

void ThreadPool::RunItems() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*body_)(count_ - left);
    if (--unfinished_ == 0) finished_.Notify();
  }
}

}  // namespace tandem::cpu

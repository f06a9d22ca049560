#include "runtime/workers.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {

Workers::Workers(std::vector<Backend*> dies) : dies_(std::move(dies)) {
  for (int die = 1; die < static_cast<int>(dies_.size()); ++die)
    threads_.emplace_back([this, die] { Serve(die); });
}

Workers::~Workers() {
  task_ = nullptr;
  ++round_;
  changed_.Notify();
  for (std::thread& thread : threads_) thread.join();
}

absl::Status Workers::RunOnAll(absl::FunctionRef<absl::Status(int die)> job,
                               absl::FunctionRef<void()> release) {
  std::mutex mutex;
  absl::Status failure;
  const auto run = [&](int die) {
    absl::Status status = dies_[die]->Bind();
    if (status.ok()) status = job(die);
    if (status.ok()) return;
    const std::lock_guard<std::mutex> lock(mutex);
    if (!failure.ok()) return;
    failure = absl::Status(status.code(), absl::StrCat(dies_[die]->info().name, ": ", status.message()));
    release();
  };
  const absl::FunctionRef<void(int)> task = run;
  task_ = &task;
  running_ = static_cast<int>(threads_.size());
  ++round_;
  changed_.Notify();
  run(0);
  changed_.Await([this] { return running_ == 0; });
  task_ = nullptr;
  return failure;
}

void Workers::Serve(int die) {
  for (uint64_t served = 0;; ++served) {
    changed_.Await([&] { return round_ != served; });
    if (task_ == nullptr) return;
    (*task_)(die);
    if (--running_ == 0) changed_.Notify();
  }
}

}  // namespace tandem

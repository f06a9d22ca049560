#include "runtime/workers.h"

#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

// An exception would end the program from a die's own thread, and strand the other dies from the caller's.
absl::Status RunBound(Backend& backend, int die, absl::FunctionRef<absl::Status(int die)> job) {
  try {
    RETURN_IF_ERROR(backend.Bind());
    return job(die);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "out of host memory; close other programs, or try a smaller model or --ctx");
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("an internal fault, please report it: ", error.what()));
  }
}

}  // namespace

Workers::Workers(std::vector<Backend*> dies) : dies_(std::move(dies)) {}

absl::Status Workers::Start() {
  try {
    for (int die = 1; die < static_cast<int>(dies_.size()); ++die)
      threads_.emplace_back([this, die] { Serve(die); });
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("could start threads for only ", threads_.size() + 1, " of ", dies_.size(), " dies (",
                     error.what(), "); use fewer dies, or raise the limits of ulimit -u and -v"));
  }
  return absl::OkStatus();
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
    const absl::Status status = RunBound(*dies_[die], die, job);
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

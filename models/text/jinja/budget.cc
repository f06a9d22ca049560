#include "models/text/jinja/budget.h"

#include <utility>

namespace tandem::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

void Fail(std::string message, int line) { throw Error{std::move(message), line}; }

Budget::Budget() { current_budget = this; }
Budget::~Budget() { current_budget = nullptr; }

void Budget::Owe(size_t steps) noexcept {
  if (current_budget != nullptr) current_budget->steps_left_ -= static_cast<int64_t>(steps);
}

void Budget::Spend(size_t steps) {
  Owe(steps);
  if (current_budget != nullptr && current_budget->steps_left_ < 0) {
    Fail("rendering is over the limit of " + std::to_string(kMaxSteps) + " steps");
  }
}

void Budget::Allocate(size_t bytes) {
  if (current_budget == nullptr) return;
  if (bytes > static_cast<size_t>(current_budget->bytes_left_)) {
    Fail("rendering is over the limit of " + std::to_string(kMaxMemoryBytes >> 20) + " MiB of memory");
  }
  Spend(1 + bytes / 512);  // What is allocated gets written.
  current_budget->bytes_left_ -= static_cast<int64_t>(bytes);
}

void Budget::Release(size_t bytes) {
  if (current_budget != nullptr) current_budget->bytes_left_ += static_cast<int64_t>(bytes);
}

Descent::Descent(int& depth, int limit) : depth_(depth) {
  CheckDepth(depth + 1, limit);
  ++depth_;
}

void CheckDepth(int depth, int limit) {
  if (depth > limit) Fail("nesting is over the limit of " + std::to_string(limit) + " levels");
}

}  // namespace tandem::jinja

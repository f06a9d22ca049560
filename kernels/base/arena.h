#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/base/arithmetic.h"

namespace tandem {

// Hands out aligned addresses in a block of memory that it never touches, and that need not exist yet.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  // Without a block the addresses are made up, but not null: in an op, null means "none".
  explicit Arena(std::byte* block)
      : base_(block != nullptr ? reinterpret_cast<uintptr_t>(block) : kAlignment) {}

  template <typename T>
  T* Take(size_t count) {
    const uintptr_t address = base_ + used_;
    used_ += RoundUp(count * sizeof(T), kAlignment);
    peak_ = std::max(peak_, used_);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  size_t used() const { return used_; }
  size_t peak() const { return peak_; }

  // Lets what was taken since `used()` had this value be taken again.
  void Rewind(size_t used) { used_ = used; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace tandem

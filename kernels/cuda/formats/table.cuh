// Brings the table that a type looks its codes up in to shared memory.
#pragma once

#include "kernels/cuda/formats/formats.cuh"

namespace tandem::cuda {

constexpr int kMaxTableWords = 512;

// A whole block calls this.
template <typename Format>
TANDEM_DEVICE void CopyTable(Tag<Format> /*format*/, [[maybe_unused]] uint32_t* table) {
  if constexpr (Format::kQuantized) {
    static_assert(Format::kTableWords <= kMaxTableWords);
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < Format::kTableWords; i += static_cast<int>(blockDim.x))
      table[i] = Format::Table()[i];
  }
}

}  // namespace tandem::cuda

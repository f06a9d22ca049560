// Direct writes between GPU dies: each pushes its part of a sum into the others' memory and polls its
// own. docs/architecture.md explains why the two protocols are safe. nvcc compiles this header too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tandem {

// A plain handle that kernels take by value; the peer transport owns the memory. Exchanges use two sets
// of slots in turn, since a die can be one exchange ahead of another, but not two.
struct Mailbox {
  static constexpr int kMaxDies = 16;
  static constexpr int kMaxBlocks = 64;

  // Values of *fault besides these name the barrier that timed out, plus one.
  static constexpr uint32_t kHealthy = 0;
  static constexpr uint32_t kAborted = ~0U;

  int rank = 0;
  int dies = 0;

  // One row: a float and its exchange's tag travel in one 8-byte word, which needs no fence.
  // The tag is Step::first_tag plus the op's barrier.
  int width = 0;
  uint64_t* words[kMaxDies] = {};  // In each die's memory: [2][sender][width].

  uint32_t* fault = nullptr;  // In host memory. Once set, it ends every wait.
  int64_t timeout_cycles = 0;
};

// Several rows: each of `blocks` thread blocks writes its piece, fences, then raises a flag.
struct BulkMailbox {
  int blocks = 0;
  size_t slot_floats = 0;
  float* slots[Mailbox::kMaxDies] = {};     // In each die's memory: [2][other senders][slot_floats].
  uint32_t* flags[Mailbox::kMaxDies] = {};  // In each die's memory: [sender][kMaxBlocks] exchanges so far.
};

}  // namespace tandem

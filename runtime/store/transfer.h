// The copies and rollbacks that the store asks of the dies.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"

namespace tandem {

struct Transfer {
  enum Kind : uint8_t {
    kCopyPage,
    kPageToHost,
    kPageFromHost,
    kRingPageToHost,
    kRingPageFromHost,
    kCopyState,
    kStateToHost,
    kStateFromHost
  };

  Kind kind;
  // The page of the pool or of the rings, or the recurrent state: a sequence's, or a spare one.
  int index;
  std::byte* host = nullptr;  // The parts of all dies, one after the other.
  int source = 0;             // What kCopyPage or kCopyState copies.

  bool is_state() const { return kind >= kCopyState; }
  bool is_ring_page() const { return kind == kRingPageToHost || kind == kRingPageFromHost; }
  bool on_dies() const { return kind == kCopyPage || kind == kCopyState; }
  bool to_host() const { return kind == kPageToHost || kind == kRingPageToHost || kind == kStateToHost; }
};

class Mover {
 public:
  virtual ~Mover() = default;

  // Returns once it is done. An error means that a die has failed.
  virtual absl::Status Copy(const Transfer& transfer) = 0;

  // Likewise. Leaves the sequence's recurrent state as if its run in the last step, which had drafts, had
  // ended after `rows`. `spare_state` is a copy from before that step.
  virtual absl::Status RollBack(int sequence, int spare_state, int rows) = 0;
};

}  // namespace tandem

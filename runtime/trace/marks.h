// The intervals of one die's step, and the readings of its clock that mark their ends. It touches no device.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/types/span.h"
#include "kernels/ops.h"
#include "runtime/plan/label.h"

namespace tandem {

// An op, an exchange, or a run of ops that is timed as one.
struct Interval {
  Label label;
  int barrier = kNoBarrier;  // Set for an exchange with other dies.
  int peer = 0;              // The other end of a message; for a sum, the first die of the group.
  size_t weight_bytes = 0;
  int begin = 0;  // Marks.
  int end = 0;
  bool timed_by_op = false;

  bool is_exchange() const { return barrier != kNoBarrier; }
};

struct MarkLayout {
  static constexpr int kNoMark = -1;

  struct OpMarks {
    int before = kNoMark;  // To be stamped before the op.
    int own = kNoMark;     // The first of the two that the op writes itself.
    int layer = kNoLayer;
    bool opens_layer = false;  // It is the first of its layer, or of the head, to write its own.
  };

  std::vector<Interval> intervals;
  std::vector<OpMarks> ops;
  int last = kNoMark;  // To be stamped after all ops.
  int marks = 0;       // They are numbered in the order in which they are written.
};

enum class Timing : uint8_t {
  kByOps,     // Ops time themselves, and an exchange is the gap between two of them.
  kStamped,   // A stamp between any two ops.
  kBarriers,  // Stamps only around exchanges, layers and the head.
};

// `labels` are those of the ops before any all-reduce was folded in.
MarkLayout LayOutMarks(absl::Span<const Op> ops, absl::Span<const Label> labels, int first_of_group,
                       Timing timing);

}  // namespace tandem

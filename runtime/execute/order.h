// What rank 0 tells the other ranks to do, and what they send back.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "comm/mpi/world.h"
#include "runtime/execute/die_runner.h"

namespace tandem {

// One call of DieRunner's. Each rank answers with these messages of MessageTag::kResult:
//   kSteps, kMtp, kHead, kMasks   if it has a part of the head, its share of each output of the HeadBatch;
//   kSteps                        then, when recording, a log for each of its dies;
//   kHidden                       each row, if it has the first die with the head;
//   kCopy                         its dies' parts, if they go to the host. Those from there follow the order;
//   all but kEnd                  last, an empty one.
struct Order {
  enum Kind : uint8_t { kSteps, kMtp, kHead, kMasks, kHidden, kCopy, kRollBack, kEnd };

  Kind kind = kEnd;
  absl::Span<const StepPlan> steps = {};  // kHead, kMasks and kHidden use only the results of one.
  std::vector<int> numbers = {};          // The call's other arguments.
  DieRunner::Masks masks = {};
};

// In MessagePack. Outputs lose their masks, which an order of their own brings.
Payload EncodeOrder(const Order& order);

// An order, and the memory that it refers to.
class ReceivedOrder {
 public:
  explicit ReceivedOrder(const Payload& payload);
  ReceivedOrder(const ReceivedOrder&) = delete;
  ReceivedOrder& operator=(const ReceivedOrder&) = delete;

  const Order& order() const { return order_; }

 private:
  Order order_;
  std::deque<Payload> arrays_;
  std::vector<StepPlan> steps_;
  std::deque<TokenMask> masks_;
  std::vector<const TokenMask*> mask_pointers_;
};

// The outputs whose shares are the answer to `order`, once `done` of its steps have run.
Outputs AnsweredOutputs(const Order& order, size_t done, const Capacity& capacity);

// An entry of a DieLog on its way.
struct LoggedInterval {
  Interval interval;
  TimedInterval times;
};

}  // namespace tandem

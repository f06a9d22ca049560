// Lays a model over its dies by their memory, and counts what each then holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/link.h"
#include "runtime/plan/planner.h"

namespace tandem {

struct MemoryPlan {
  Arrangement arrangement;  // Its Streaming, if it has one, is still to be settled.
  Capacity capacity;
  LinkShape links;
  std::vector<DiePlan> dies;

  bool fits() const;            // On the dies.
  size_t excess_bytes() const;  // What is paged or does not fit, over all dies.
};

// With what `memory` settles of `config`, and without predictions.
Plan PlanOf(MemoryPlan memory, const RunConfig& config, const Machine& machine,
            const std::vector<Comm>& comms);

class MemoryPlanner {
 public:
  // `config` is valid, and its dies and scheme are not auto. There will be room for any one of `comms`.
  // Refers to its arguments.
  MemoryPlanner(const ModelSpec& spec, const RunConfig& config, const Machine& machine,
                const std::vector<Comm>& comms)
      : spec_(spec), config_(config), machine_(machine), comms_(comms) {}

  // The plan for sequences of `context` tokens, whether or not it fits. A chunk left on auto is halved if
  // that helps, since a smaller one only costs some speed.
  MemoryPlan ForContext(int context) const;

  // The chunk that was given, or else the one that suits the dies best.
  int FirstChunk() const;

  // Whether such a context fits with that.
  bool Holds(int context) const { return Arrange(CapacityFor(context, FirstChunk())).fits(); }

  // The largest context below `too_large` that fits, or 0.
  int LargestContext(int too_large) const;

  // `plan` with as long a context as its spare memory holds: `longest`, or else a multiple of `step`. Its
  // arrangement and chunk stay, and no weight is paged for it.
  MemoryPlan Lengthened(MemoryPlan plan, int longest, int step) const;

  // Likewise with a larger KV pool, of up to so many whole contexts.
  MemoryPlan WithLargerPool(const MemoryPlan& plan, int contexts) const;

 private:
  int64_t SparePages(const MemoryPlan& plan) const;  // Below 0 if it leaves too little room already.
  int LeastPages(const Capacity& capacity) const;
  Ring RingFor(const Capacity& capacity) const;
  Capacity CapacityFor(int context, int chunk) const;
  Arrangement Unstaged() const;
  int SmallestChunk() const;

  MemoryPlan Arrange(const Capacity& capacity) const;
  MemoryPlan ArrangeStages(int stages, const Capacity& capacity) const;
  MemoryPlan Count(const Arrangement& arrangement, const Capacity& capacity) const;

  // What each layer takes on a group of dies, with its caches; then what the head takes.
  std::vector<double> LayerBytes(const Capacity& capacity) const;

  const ModelSpec& spec_;
  const RunConfig& config_;
  const Machine& machine_;
  const std::vector<Comm>& comms_;
};

}  // namespace tandem

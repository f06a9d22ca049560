// Lowers the routed experts that stay in host memory. They are one more term of their block's sum.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "kernels/base/arena.h"
#include "kernels/footprint.h"
#include "runtime/plan/program.h"

namespace tandem {

// The layer's mixture of experts, or null.
const Moe* MoeOf(const Layer& layer);

// The index of the HostLayer with which the op exchanges, or kAbsent.
int HostLayerOf(const Op& op);

// A die's piece of a weight, without an address.
Matrix ShapeOf(const Weight& weight, const Shard& shard);

// One die's part. It refers to its arguments.
class HostLowering {
 public:
  // Takes the buffers that all of the die's host layers share from `work` and `pinned`.
  HostLowering(const ModelSpec& spec, const Placement& placement, int die, const Capacity& capacity,
               const Footprint& footprint, std::byte* weights, Arena& work, Arena& pinned);

  // Whether the die's share of this layer's routed experts is on the host, and not empty.
  bool Holds(int layer) const;
  bool can_fetch() const { return capacity_.fetches(capacity_.step_rows()); }

  struct Exchanges {
    SendOp inputs;
    ReceiveOp result;
    ReceiveOp weights;
  };

  // `up` and `down` are the die's ops for the whole block, except for the addresses of the routed experts.
  // They are given those at which the die fetches them.
  Exchanges Add(const Moe& moe, WeightId norm, ExpertsUpOp& up, ExpertsDownOp& down);

  // What a step that fetches the experts runs in place of some of Program::layers.
  struct Replacement {
    std::vector<Op> ops;
    std::vector<Label> labels;
    ptrdiff_t begin;
    ptrdiff_t end = 0;
  };
  // In the order of the layers.
  void WhenFetching(Replacement replacement) { replacements_.push_back(std::move(replacement)); }

  // Given Program::layers and its labels.
  HostProgram Finish(const std::vector<Op>& ops, const std::vector<Label>& labels);
  size_t weight_bytes() const { return weights_.peak(); }

 private:
  Matrix Shape(WeightId id) const;
  Matrix Place(WeightId id);
  const float* Floats(WeightId id) { return reinterpret_cast<const float*>(Place(id).data); }

  const ModelSpec& spec_;
  const Placement& placement_;
  const int die_;
  const Capacity& capacity_;
  const Footprint& footprint_;
  const int rows_;  // The most that the threads take.

  Arena weights_;
  Arena& pinned_;
  std::byte* fetched_ = nullptr;
  std::byte* activations_ = nullptr;
  size_t scratch_bytes_ = 0;
  std::vector<Replacement> replacements_;
  HostProgram program_;
};

}  // namespace tandem

#include "runtime/plan/host_lowering.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/cpu_backend.h"

namespace tandem {
namespace {

struct HostActivations {
  HostActivations(Arena& arena, size_t rows, size_t used, const Matrix& gate)
      : x(arena.Take<float>(rows * gate.cols)),
        logits(arena.Take<float>(rows * gate.count)),
        choices(arena.Take<ExpertChoice>(rows * used)),
        gate(arena.Take<float>(rows * used * gate.rows)),
        up(arena.Take<float>(rows * used * gate.rows)) {}

  float* x;
  float* logits;
  ExpertChoice* choices;
  float* gate;
  float* up;
};

Message::Segment Rows(const float* data, int width) { return {const_cast<float*>(data), width, width}; }

}  // namespace

const Moe* MoeOf(const Layer& layer) {
  const auto* both = std::get_if<DenseAndMoe>(&layer.ffn);
  return both != nullptr ? &both->moe : std::get_if<Moe>(&layer.ffn);
}

int HostLayerOf(const Op& op) {
  if (const auto* send = std::get_if<SendOp>(&op)) return send->to == kHost ? send->barrier : kAbsent;
  const auto* receive = std::get_if<ReceiveOp>(&op);
  return receive != nullptr && receive->from == kHost ? receive->barrier : kAbsent;
}

Matrix ShapeOf(const Weight& weight, const Shard& shard) {
  return {nullptr, weight.is_matrix ? weight.tensor.type : DType::kF32, shard.rows, shard.cols,
          static_cast<int>(weight.tensor.count)};
}

HostLowering::HostLowering(const ModelSpec& spec, const Placement& placement, int die,
                           const Capacity& capacity, const Footprint& footprint, std::byte* weights,
                           Arena& work, Arena& pinned)
    : spec_(spec),
      placement_(placement),
      die_(die),
      capacity_(capacity),
      footprint_(footprint),
      rows_(can_fetch() ? capacity.fetch_rows - 1 : capacity.step_rows()),
      weights_(weights),
      pinned_(pinned) {
  std::array<size_t, 3> inbox_bytes = {};
  Arena on_die(nullptr);
  Arena activations(nullptr);
  for (const int layer : placement.arrangement().host_layers) {
    if (!Holds(layer)) continue;
    const Moe& moe = *MoeOf(spec.layers[layer]);
    for (Arena* arena : {&on_die, &activations}) arena->Rewind(0);
    const Matrix matrices[] = {Shape(moe.experts.gate), Shape(moe.experts.up), Shape(moe.experts.down)};
    for (size_t i = 0; i < inbox_bytes.size(); ++i) {
      inbox_bytes[i] = std::max(inbox_bytes[i], CpuFootprint().MatrixBytes(matrices[i]));
      on_die.Take<std::byte>(footprint.MatrixBytes(matrices[i]));
    }
    [[maybe_unused]] const HostActivations buffers(activations, rows_, moe.used, matrices[0]);
  }
  activations_ = pinned.Take<std::byte>(activations.peak());
  if (!can_fetch()) return;
  for (size_t i = 0; i < inbox_bytes.size(); ++i) program_.inboxes[i] = work.Take<std::byte>(inbox_bytes[i]);
  fetched_ = work.Take<std::byte>(on_die.peak());
}

bool HostLowering::Holds(int layer) const {
  const std::vector<int>& layers = placement_.arrangement().host_layers;
  const Range own = placement_.Layers(placement_.StageOf(die_));
  return layer >= own.begin && layer < own.end && std::binary_search(layers.begin(), layers.end(), layer) &&
         Shape(MoeOf(spec_.layers[layer])->experts.down).cols > 0;
}

Matrix HostLowering::Shape(WeightId id) const {
  return ShapeOf(spec_.weights[id], placement_.ShardOf(spec_.weights[id], die_));
}

Matrix HostLowering::Place(WeightId id) {
  if (id == kAbsent) return {};
  const Weight& weight = spec_.weights[id];
  Matrix matrix = Shape(id);
  matrix.data = weights_.Take<std::byte>(weight.is_matrix ? CpuFootprint().MatrixBytes(matrix)
                                                          : RowBytes(matrix.type, matrix.cols) * matrix.rows);
  program_.loads.push_back({id, placement_.ShardOf(weight, die_), matrix});
  return matrix;
}

HostLowering::Exchanges HostLowering::Add(const Moe& moe, WeightId norm, ExpertsUpOp& up,
                                          ExpertsDownOp& down) {
  const int index = static_cast<int>(program_.layers.size());
  HostLayer& host = program_.layers.emplace_back();
  host.up.gate = Place(moe.experts.gate);
  host.up.up = Place(moe.experts.up);
  host.down.down = Place(moe.experts.down);
  Arena fetched(fetched_);
  for (Matrix* matrix : {&up.gate, &up.up, &down.down})
    matrix->data = fetched.Take<std::byte>(footprint_.MatrixBytes(*matrix));
  host.fetched = {up.gate, up.up, down.down};

  Arena arena(activations_);
  const HostActivations buffers(arena, rows_, moe.used, up.gate);
  host.inputs = {{Rows(buffers.x, spec_.width), Rows(buffers.logits, up.gate.count)}, 2};
  host.up.input = {Input::kRmsNorm, buffers.x, nullptr, Floats(norm), up.input.eps};
  host.up.router_logits = buffers.logits;
  host.up.used = host.down.used = moe.used;
  host.down.choices = host.up.choices = buffers.choices;
  host.down.gate = host.up.gate_out = buffers.gate;
  host.down.up = host.up.up_out = buffers.up;
  host.up.gate_bias = Floats(moe.gate_bias);
  host.up.up_bias = Floats(moe.up_bias);
  host.up.expert_scales = Floats(moe.expert_scales);
  host.down.bias = down.bias != nullptr ? Floats(moe.down_bias) : nullptr;
  host.down.activation = down.activation;
  // A die adds to its sum only if that is the residual, which the host has been sent.
  host.down.accumulate = down.accumulate;
  host.result = host.down.out = buffers.x;
  scratch_bytes_ = std::max({scratch_bytes_, CpuFootprint().ScratchBytes(host.up, rows_),
                             CpuFootprint().ScratchBytes(host.down, rows_)});

  return {{{{Rows(up.input.x, spec_.width), Rows(up.router_logits, up.gate.count)}, 2}, kHost, index},
          {{{Rows(down.out, spec_.width)}, 1}, kHost, index},
          {{}, kHost, index}};
}

HostProgram HostLowering::Finish(const std::vector<Op>& ops, const std::vector<Label>& labels) {
  if (!replacements_.empty()) {
    program_.fetching = ops;
    program_.fetching_labels = labels;
  }
  for (auto one = replacements_.rbegin(); one != replacements_.rend(); ++one) {
    const auto replace = [&](auto& all, const auto& with) {
      all.insert(all.erase(all.begin() + one->begin, all.begin() + one->end), with.begin(), with.end());
    };
    replace(program_.fetching, one->ops);
    replace(program_.fetching_labels, one->labels);
  }
  program_.scratch = pinned_.Take<std::byte>(scratch_bytes_);
  return std::move(program_);
}

}  // namespace tandem

#include "runtime/plan/lower.h"

#include <algorithm>
#include <deque>
#include <initializer_list>
#include <map>
#include <optional>
#include <utility>

#include "kernels/base/arena.h"
#include "runtime/plan/host_lowering.h"
#include "runtime/plan/shared_kv.h"
#include "runtime/plan/stream.h"

namespace tandem {
namespace {

struct LabelledOps {
  std::vector<Op> ops;
  std::vector<Label> labels;
};

// Every block ends in a projection onto the residual, of which each die computes a partial sum. A group's
// first die adds its part to the residual and the others overwrite theirs, so that a plain in-place
// all-reduce leaves the new residual on every die. A norm on a block's output needs the whole sum, so such a
// block is summed in a buffer of its own, and then every die adds its norm to the residual.
class Lowering {
 public:
  Lowering(const ModelSpec& spec, const Placement& placement, int die, const Capacity& capacity,
           const Footprint& footprint, const Regions<std::byte*>& addresses)
      : spec_(spec),
        placement_(placement),
        die_(die),
        capacity_(capacity),
        footprint_(footprint),
        rows_(capacity.step_rows()),
        weights_(addresses.weights),
        pages_(addresses.pages),
        work_(addresses.work),
        host_(addresses.host),
        state_(addresses.states),
        host_experts_(spec, placement, die, capacity, footprint, addresses.experts, work_, host_) {}

  void AddStage() {
    program_.input = TakeInput(work_);
    program_.host_input = TakeInput(host_);
    residual_ = program_.input.residual;
    const int stage = placement_.StageOf(die_);
    if (stage == placement_.stages()) return;
    const bool is_last = stage == placement_.stages() - 1;
    if (is_last && capacity_.mtp && !ShardOf(spec_.head).empty())
      program_.mtp.emplace().last = state_.Take<float>(spec_.width);

    const Range layers = placement_.Layers(stage);
    shared_kv_ = TakeSharedKv(spec_, placement_, die_, rows_, work_);
    // Messages are numbered after the sums.
    const int handover = stage + (placement_.group_size() > 1 ? MostSums() : 0);
    program_.takes_embedding = stage == 0;
    layer_ = layers.begin < static_cast<int>(spec_.layers.size()) ? layers.begin : kNoLayer;
    if (stage > 0)
      Append(OpKind::kReceive,
             ReceiveOp{Handover(layers.begin), die_ - placement_.group_size(), handover - 1});
    for (int index = layers.begin; index < layers.end; ++index) {
      layer_ = index;
      AddLayer(spec_.layers[index]);
    }
    if (!is_last) {
      const Message whole = Handover(layers.end);
      Append(OpKind::kSend, SendOp{whole, die_ + placement_.group_size(), handover});
      program_.message_floats = whole.floats(static_cast<int>(rows_));
    }
    SetStateStride();
    program_.decode = program_.layers;
    program_.decode_labels = program_.layer_labels;
    if (is_last) AddHead();
    if (program_.mtp) AddMtp(*spec_.mtp, *program_.mtp);
  }

  // Takes part of the products in `owner`'s decode ops, and returns the ops that this die runs for them.
  LabelledOps Help(Lowering& owner, int& barrier) {
    LabelledOps kept;
    LabelledOps taken;
    for (size_t i = 0; i < owner.program_.decode.size(); ++i) {
      const Op& op = owner.program_.decode[i];
      const Label label = owner.program_.decode_labels[i];
      const size_t used = work_.used();
      const std::optional<Handoff> handoff =
          HandOff(op, *placement_.arrangement().streaming, capacity_.decode_rows(), work_);
      program_.message_floats = std::max(program_.message_floats, (work_.used() - used) / sizeof(float));
      work_.Rewind(used);
      Reserve(op, capacity_.decode_rows());
      if (!handoff) {
        kept.ops.push_back(op);
        kept.labels.push_back(label);
        continue;
      }
      const Handoff::Side& theirs = handoff->owner;
      const Handoff::Side& mine = handoff->helper;
      kept.ops.insert(kept.ops.end(), {SendOp{theirs.inputs, die_, barrier}, theirs.op,
                                       ReceiveOp{theirs.outputs, die_, barrier + 1}});
      taken.ops.insert(taken.ops.end(), {ReceiveOp{mine.inputs, owner.die_, barrier}, mine.op,
                                         SendOp{mine.outputs, owner.die_, barrier + 1}});
      const Label send = {OpKind::kSend, label.layer};
      const Label receive = {OpKind::kReceive, label.layer};
      kept.labels.insert(kept.labels.end(), {send, label, receive});
      taken.labels.insert(taken.labels.end(), {receive, label, send});
      barrier += 2;
    }
    owner.program_.decode = std::move(kept.ops);
    owner.program_.decode_labels = std::move(kept.labels);
    return taken;
  }

  Program Finish() {
    work_.Rewind(work_.peak());
    program_.short_layers = program_.layers;
    if (capacity_.drafts) KeepDeltaInputs();
    program_.host = host_experts_.Finish(program_.layers, program_.layer_labels);
    program_.scratch = work_.Take<std::byte>(scratch_bytes_);
    program_.capacity = capacity_;
    program_.state_bytes = state_.peak();
    program_.bytes = {weights_.peak(), pages_.peak(), state_.peak() * capacity_.states(),
                      work_.peak(),    host_.peak(),  host_experts_.weight_bytes()};
    return std::move(program_);
  }

 private:
  StepInput TakeInput(Arena& arena) const {
    const size_t entries = static_cast<size_t>(capacity_.sequences) * capacity_.table_pitch();
    StepInput input = {arena.Take<StepHeader>(1), arena.Take<float>(rows_ * spec_.width),
                       arena.Take<RowInfo>(rows_), arena.Take<int32_t>(entries)};
    if (capacity_.ring.pages > 0) input.ring_table = arena.Take<int32_t>(entries);
    if (spec_.layer_embedding.cols == 0) return input;
    input.embeddings = arena.Take<float>(rows_ * spec_.width);
    input.layer_embeddings = arena.Take<float>(rows_ * spec_.layer_embedding.cols);
    return input;
  }

  int MostSums() const {
    int sums = 0;
    for (const Layer& layer : spec_.layers) sums += std::holds_alternative<DenseAndMoe>(layer.ffn) ? 3 : 2;
    return sums;
  }

  // For the stage that starts with `layer`. Every die of a group has the whole residual, so each hands it to
  // its own successor.
  Message Handover(int layer) const {
    Message message = {{{residual(), spec_.width, spec_.width}}, 1};
    AddSharedKv(shared_kv_, layer, message);
    return message;
  }

  // A state's size is known once every layer has taken its part.
  void SetStateStride() {
    for (Op& op : program_.layers) {
      if (auto* delta = std::get_if<DeltaOp>(&op)) delta->sequence_floats = state_.peak() / sizeof(float);
    }
  }

  // The product before each DeltaOp writes straight into them, since a copy would keep kernels from
  // overlapping.
  void KeepDeltaInputs() {
    std::vector<Op>& ops = program_.short_layers;
    for (size_t i = 1; i < ops.size(); ++i) {
      auto* delta = std::get_if<DeltaOp>(&ops[i]);
      if (delta == nullptr) continue;
      for (ProjectOp::Target& target : std::get<ProjectOp>(ops[i - 1]).targets) {
        for (const float** input : {&delta->qkv, &delta->alpha, &delta->beta}) {
          if (*input == target.out)
            *input = target.out =
                work_.Take<float>(std::min<size_t>(rows_, kMaxBatchRows) * target.matrix.rows);
        }
      }
      program_.rollback.push_back(ops[i]);
    }
  }

  float* residual() const { return residual_; }
  bool in_mtp() const { return residual_ != program_.input.residual; }
  bool keeps_residual() const { return sum_ == residual() && (placement_.RankOf(die_) == 0 || in_mtp()); }
  float* Activations(size_t width) { return work_.Take<float>(rows_ * width); }
  Shard ShardOf(WeightId id) const {
    return id == kAbsent ? Shard{} : placement_.ShardOf(spec_.weights[id], die_);
  }

  // Gives this die's piece of a weight its address, once.
  Matrix Place(WeightId id) {
    if (id == kAbsent) return {};
    if (const auto known = placed_.find(id); known != placed_.end()) return known->second;
    const Weight& weight = spec_.weights[id];
    const Shard shard = ShardOf(id);
    Matrix matrix = ShapeOf(weight, shard);
    if (!shard.empty()) {
      const size_t dense_bytes = RowBytes(matrix.type, matrix.cols) * matrix.rows;
      matrix.data = weights_.Take<std::byte>(weight.is_matrix ? footprint_.MatrixBytes(matrix) : dense_bytes);
      program_.loads.push_back({id, shard, matrix});
    }
    return placed_[id] = matrix;
  }

  const float* Floats(WeightId id) { return reinterpret_cast<const float*>(Place(id).data); }

  Input Normed(WeightId norm) { return {Input::kRmsNorm, residual(), nullptr, Floats(norm), spec_.eps}; }

  void Reserve(const Op& op, int rows) {
    scratch_bytes_ = std::max(scratch_bytes_, footprint_.ScratchBytes(op, rows));
  }

  void Append(OpKind kind, const Op& op) {
    if (in_mtp()) return program_.mtp->draft.push_back(op);
    program_.layers.push_back(op);
    program_.layer_labels.push_back({kind, layer_});
  }

  void Emit(OpKind kind, const Op& op) {
    Reserve(op, capacity_.step_rows());
    Append(kind, op);
  }

  struct Projection {
    WeightId matrix;
    const float** out;  // Receives the address of the result.
    WeightId bias = kAbsent;
    float* buffer = nullptr;  // For the result, if it must outlive the block.
  };

  void Project(OpKind kind, const Input& input, std::initializer_list<Projection> projections) {
    ProjectOp op;
    op.input = input;
    for (const Projection& projection : projections) {
      if (ShardOf(projection.matrix).empty()) continue;
      const Matrix matrix = Place(projection.matrix);
      float* out = projection.buffer != nullptr ? projection.buffer : Activations(matrix.rows);
      op.targets[op.target_count++] = {matrix, Floats(projection.bias), out};
      *projection.out = out;
    }
    Emit(kind, op);
  }

  // The bias of a product that dies sum is added on one of them: that which has the matrix's first column.
  const float* BiasOfSum(WeightId bias, WeightId matrix) {
    return bias != kAbsent && ShardOf(matrix).col_runs[0].begin == 0 ? Floats(bias) : nullptr;
  }

  void ProjectOntoSum(OpKind kind, const Input& input, WeightId matrix, WeightId bias = kAbsent) {
    ProjectOp op;
    op.input = input;
    op.targets[op.target_count++] = {Place(matrix), BiasOfSum(bias, matrix), sum_};
    op.accumulate = keeps_residual();
    Emit(kind, op);
  }

  bool HasShare(const Attention& attention) const { return !ShardOf(attention.out).empty(); }
  bool HasShare(const DeltaNet& delta) const { return !ShardOf(delta.out).empty(); }
  bool HasShare(const Mlp& mlp) const { return !ShardOf(mlp.down).empty(); }
  bool HasShare(const Moe& moe) const { return HasShare(moe.experts) || HasShare(moe.shared); }

  // Leaves this die's part of a block's sum in `sum`.
  template <typename Block>
  void AddPart(const Block& block, WeightId norm, float* sum) {
    const size_t kept = work_.used();
    sum_ = sum;
    norm_ = norm;
    if (HasShare(block)) {
      Add(block, Normed(norm));
    } else if (!keeps_residual()) {
      Emit(OpKind::kClear, ClearOp{sum, spec_.width});
    }
    work_.Rewind(kept);
  }

  void AddAllReduce(float* sum) {
    if (placement_.group_size() > 1 && !in_mtp())
      Append(OpKind::kAllReduce, AllReduceOp{sum, spec_.width, program_.all_reduces++});
  }

  // Leaves the group's whole sum there.
  template <typename Block>
  void AddSum(const Block& block, WeightId norm, float* sum) {
    AddPart(block, norm, sum);
    AddAllReduce(sum);
  }

  // Dies wait for each other only after both blocks, so that their shares of the two can even out.
  void AddSum(const DenseAndMoe& both, WeightId norm, float* sum) {
    float* dense = Activations(spec_.width);
    float* experts = Activations(spec_.width);
    AddPart(both.dense, norm, dense);
    AddSum(both.moe, both.moe_norm, experts);
    AddAllReduce(dense);
    AddNorm(dense, both.dense_out_norm, nullptr, sum);
    AddNorm(experts, both.moe_out_norm, sum, sum);
  }

  void AddNorm(const float* x, WeightId norm, const float* addend, float* out, WeightId scale = kAbsent) {
    const float eps = spec_.out_norm_eps.value_or(spec_.eps);
    Emit(OpKind::kNorm, NormOp{x, spec_.width, Floats(norm), eps, addend, spec_.width, Floats(scale), out});
  }

  template <typename Block>
  void AddBlock(const Block& block, WeightId norm, WeightId out_norm, WeightId scale = kAbsent) {
    const size_t kept = work_.used();
    float* sum = out_norm == kAbsent ? residual() : Activations(spec_.width);
    AddSum(block, norm, sum);
    if (out_norm != kAbsent) AddNorm(sum, out_norm, residual(), residual(), scale);
    work_.Rewind(kept);
  }

  void AddLayer(const Layer& layer) {
    const WeightId scale = layer.input ? kAbsent : layer.scale;
    std::visit([&](const auto& mixer) { AddBlock(mixer, layer.mixer_norm, layer.mixer_out_norm); },
               layer.mixer);
    std::visit([&](const auto& ffn) { AddBlock(ffn, layer.ffn_norm, layer.ffn_out_norm, scale); }, layer.ffn);
    if (layer.input) AddLayerInput(*layer.input, layer.scale);
  }

  void AddLayerInput(const LayerInput& input, WeightId scale) {
    const size_t kept = work_.used();
    NormOp blend;
    Project(OpKind::kMlpUp, {Input::kPlain, program_.input.embeddings}, {{input.from_embedding, &blend.x}});
    blend.width = ShardOf(input.from_embedding).rows;
    blend.weight = Floats(input.norm);
    blend.eps = spec_.eps * static_cast<float>(spec_.width);  // As if x were divided by sqrt(width).
    blend.addend = program_.input.layer_embeddings + static_cast<size_t>(layer_) * blend.width;
    blend.addend_pitch = static_cast<int>(spec_.layer_embedding.cols);
    blend.scale = Floats(input.blend);
    blend.out = Activations(blend.width);
    Emit(OpKind::kNorm, blend);
    Input gated = {Input::kGeGlu, blend.out};
    Project(OpKind::kMlpUp, {Input::kPlain, residual()}, {{input.gate, &gated.gate}});
    const float* result = nullptr;
    Project(OpKind::kMlpDown, gated, {{input.out, &result}});
    AddNorm(result, input.out_norm, residual(), residual(), scale);
    work_.Rewind(kept);
  }

  std::byte* TakeCache(size_t page_bytes, bool in_rings) {
    const int pages = in_rings ? capacity_.sequences * capacity_.ring.pages : capacity_.pages;
    const KvPool pool = {pages_.Take<std::byte>(page_bytes * pages), page_bytes};
    (in_rings ? program_.ring_pools : program_.kv_pools).push_back(pool);
    (in_rings ? program_.ring_page_bytes : program_.page_bytes) += page_bytes;
    return pool.first;
  }

  void Add(const Attention& attention, const Input& input) {
    const Range heads = placement_.Share(attention.heads, die_);
    AttentionOp op;
    op.heads = heads.size();
    op.head_dim = attention.head_dim;
    op.kv_heads = ShardOf(attention.k).rows / op.head_dim;
    op.group_size = attention.group_size;
    op.group_offset = heads.begin % attention.group_size;
    op.gated = attention.gated;
    op.window = attention.window;
    op.score_scale = attention.score_scale;
    op.norms_values = attention.norms_values;
    op.query_growth = attention.query_growth;
    op.growth_period = attention.growth_period;
    SharedKv unshared;
    const bool projects_kv = attention.kv_source == kAbsent;
    const auto found = shared_kv_.find(projects_kv ? layer_ : attention.kv_source);
    SharedKv& kv = found == shared_kv_.end() ? unshared : found->second;
    if (kv.cache == nullptr) {
      op.k = kv.k;
      op.v = kv.v;
    }
    float* queries = Activations(ShardOf(attention.q).rows);
    Project(OpKind::kAttentionIn, input,
            {{attention.q, &op.q, attention.q_bias, queries},
             {projects_kv ? attention.k : kAbsent, &op.k, attention.k_bias, kv.k},
             {projects_kv ? attention.v : kAbsent, &op.v, attention.v_bias, kv.v}});
    if (attention.gates != kAbsent) {
      Emit(OpKind::kAttentionIn, ProjectOp{input,
                                           {{Place(attention.gates), nullptr, queries}},
                                           /*target_count=*/1,
                                           /*accumulate=*/true});
    }
    if (attention.v == kAbsent) op.v = op.k;
    op.q_norm = Floats(attention.q_norm);
    op.k_norm = Floats(attention.k_norm);
    op.sinks = Floats(attention.sinks);
    op.eps = spec_.eps;
    op.rope_frequencies = Floats(attention.rope.frequencies);
    op.rope_pairs = ShardOf(attention.rope.frequencies).cols;
    op.rope_scale = attention.rope.scale;
    op.rope_adjacent = attention.rope.adjacent;
    op.cache_type = capacity_.cache_type;
    op.page_bytes = 2 * op.page_head_bytes() * op.kv_heads;
    const bool in_rings = op.window > 0 && capacity_.ring.pages > 0;
    if (kv.cache == nullptr) kv.cache = TakeCache(op.page_bytes, in_rings);
    op.k_cache = kv.cache;
    op.v_cache = op.k_cache + op.page_bytes / 2;
    op.page_table = in_rings ? program_.input.ring_table : program_.input.page_table;
    op.table_pitch = capacity_.table_pitch();
    op.out = Activations(static_cast<size_t>(op.heads) * op.head_dim);
    Emit(OpKind::kAttention, op);
    ProjectOntoSum(OpKind::kAttentionOut, {Input::kPlain, op.out}, attention.out, attention.out_bias);
  }

  void Add(const DeltaNet& delta, const Input& input) {
    DeltaOp op;
    op.key_heads = placement_.Share(delta.key_heads, die_).size();
    op.value_heads = op.key_heads * delta.values_per_key;
    op.head_dim = delta.head_dim;
    op.taps = delta.taps;
    op.eps = spec_.eps;
    const float* gate = nullptr;
    Project(OpKind::kDeltaIn, input,
            {{delta.qkv, &op.qkv}, {delta.gate, &gate}, {delta.alpha, &op.alpha}, {delta.beta, &op.beta}});
    op.conv = Floats(delta.conv);
    op.decay = Floats(delta.decay);
    op.dt_bias = Floats(delta.dt_bias);
    const size_t values = static_cast<size_t>(op.value_heads) * op.head_dim;
    op.history = state_.Take<float>(static_cast<size_t>(op.taps) * op.channels());
    op.state = state_.Take<float>(values * op.head_dim);
    op.out = Activations(values);
    Emit(OpKind::kDelta, op);
    ProjectOntoSum(OpKind::kDeltaOut,
                   {Input::kGatedHeadNorm, op.out, gate, Floats(delta.head_norm), spec_.eps, op.head_dim},
                   delta.out);
  }

  void Add(const Mlp& mlp, const Input& input) {
    Input hidden = {mlp.activation};
    Project(OpKind::kMlpUp, input, {{mlp.gate, &hidden.gate}, {mlp.up, &hidden.x}});
    ProjectOntoSum(OpKind::kMlpDown, hidden, mlp.down);
  }

  void Add(const Moe& moe, const Input& input) {
    ExpertsUpOp up;
    ExpertsDownOp down;
    const WeightId shared_router = HasShare(moe.shared) ? moe.shared_router : kAbsent;
    Project(OpKind::kRouter, moe.router_norm == kAbsent ? input : Normed(moe.router_norm),
            {{moe.router, &up.router_logits, moe.router_bias}, {shared_router, &down.shared_logit}});

    up.input = input;
    up.used = down.used = moe.used;
    const bool on_host = !in_mtp() && host_experts_.Holds(layer_);
    const auto routed = [&](WeightId id) {
      return on_host ? ShapeOf(spec_.weights[id], ShardOf(id)) : Place(id);
    };
    up.gate = routed(moe.experts.gate);
    up.up = routed(moe.experts.up);
    up.shared_gate = Place(moe.shared.gate);
    up.shared_up = Place(moe.shared.up);
    up.gate_bias = Floats(moe.gate_bias);
    up.up_bias = Floats(moe.up_bias);
    up.expert_scales = Floats(moe.expert_scales);
    down.choices = up.choices = work_.Take<ExpertChoice>(rows_ * moe.used);
    down.gate = up.gate_out = Activations(static_cast<size_t>(moe.used) * up.gate.rows);
    down.up = up.up_out = Activations(static_cast<size_t>(moe.used) * up.gate.rows);
    down.shared_gate = up.shared_gate_out = Activations(up.shared_gate.rows);
    down.shared_up = up.shared_up_out = Activations(up.shared_gate.rows);

    down.down = routed(moe.experts.down);
    down.shared_down = Place(moe.shared.down);
    down.activation = moe.experts.activation;
    down.bias = BiasOfSum(moe.down_bias, moe.experts.down);
    down.out = sum_;
    down.accumulate = keeps_residual();
    if (on_host) return AddHostExperts(moe, up, down);
    Emit(OpKind::kExpertsUp, up);
    Emit(OpKind::kExpertsDown, down);
  }

  // The die begins its shared expert while the host works, and ends by adding that to the host's result.
  void AddHostExperts(const Moe& moe, ExpertsUpOp up, ExpertsDownOp down) {
    const HostLowering::Exchanges exchanges = host_experts_.Add(moe, norm_, up, down);
    HostLowering::Replacement fetching = {
        {exchanges.weights, up, down},
        {{OpKind::kFromHost, layer_}, {OpKind::kExpertsUp, layer_}, {OpKind::kExpertsDown, layer_}},
        static_cast<ptrdiff_t>(program_.layers.size())};

    up.gate.data = up.up.data = down.down.data = nullptr;
    up.gate.rows = up.up.rows = down.down.cols = 0;
    up.gate_bias = up.up_bias = down.bias = nullptr;
    down.accumulate = true;
    Append(OpKind::kToHost, exchanges.inputs);
    if (HasShare(moe.shared)) Emit(OpKind::kExpertsUp, up);
    Append(OpKind::kFromHost, exchanges.result);
    if (HasShare(moe.shared)) Emit(OpKind::kExpertsDown, down);

    if (!host_experts_.can_fetch()) return;
    for (const Op& op : fetching.ops) Reserve(op, capacity_.step_rows());
    fetching.end = static_cast<ptrdiff_t>(program_.layers.size());
    host_experts_.WhenFetching(std::move(fetching));
  }

  void AddHead() {
    const Shard shard = ShardOf(spec_.head);
    if (shard.empty()) return;
    const size_t logit_count = static_cast<size_t>(Capacity::kHeadRows) * shard.rows;
    float* logits = work_.Take<float>(logit_count);
    program_.gathered = work_.Take<float>(static_cast<size_t>(Capacity::kHeadRows) * spec_.width);
    program_.host_logits = host_.Take<float>(logit_count);
    program_.head.input = Normed(spec_.head_norm);
    program_.head.targets[program_.head.target_count++] = {Place(spec_.head), nullptr, logits};
    program_.head.cap = spec_.logit_cap;
    Reserve(program_.head, Capacity::kHeadRows);

    CandidatesOp& op = program_.candidates;
    op.logits = logits;
    op.width = shard.rows;
    op.first_token = shard.row_runs[0].begin;
    op.adjustments =
        host_.Take<LogitAdjustment>(static_cast<size_t>(capacity_.candidate_rows()) * shard.rows);
    op.adjustment_counts = program_.input.header->adjustment_counts;
    op.wanted = &program_.input.header->wanted;
    op.candidates = host_.Take<Candidate>(static_cast<size_t>(capacity_.candidate_rows()) * shard.rows);
    op.counts = host_.Take<int32_t>(capacity_.candidate_rows());
    op.masks = work_.Take<uint32_t>(static_cast<size_t>(capacity_.candidate_rows()) * op.mask_words());
    program_.host_masks =
        host_.Take<uint32_t>(static_cast<size_t>(capacity_.candidate_rows()) * op.mask_words());
    Reserve(op, capacity_.candidate_rows());
    program_.decode.insert(program_.decode.end(), {program_.head, op});
    program_.decode_labels.insert(program_.decode_labels.end(),
                                  {Label{OpKind::kHead}, Label{OpKind::kCandidates}});
  }

  // It comes after the head, so that it leaves the logits of a step alone.
  void AddMtp(const Mtp& block, MtpProgram& mtp) {
    mtp.embeddings = Activations(spec_.width);
    float* hidden = Activations(spec_.width);
    sum_ = residual_ = Activations(spec_.width);
    mtp.after_model = {nullptr, spec_.width, Floats(spec_.head_norm), spec_.eps, nullptr, 0, nullptr, hidden};
    mtp.after_draft = mtp.after_model;
    mtp.after_draft.x = residual();
    mtp.after_draft.weight = Floats(block.head_norm);
    const ProjectOp embedding_in = {
        {Input::kRmsNorm, mtp.embeddings, nullptr, Floats(block.embedding_norm), spec_.eps},
        {{Place(block.embedding_in), nullptr, residual()}},
        /*target_count=*/1};
    Reserve(embedding_in, capacity_.step_rows());
    mtp.draft = {embedding_in};
    ProjectOntoSum(OpKind::kAttentionIn,
                   {Input::kRmsNorm, hidden, nullptr, Floats(block.hidden_norm), spec_.eps}, block.hidden_in);
    AddLayer(block.layer);
    ProjectOp head = program_.head;
    head.input = Normed(block.head_norm);
    mtp.draft.insert(mtp.draft.end(), {head, program_.candidates});

    mtp.follow = UpToKeysAndValues(mtp.draft);
  }

  // Without the queries, so that its cost does not grow with the context.
  static std::vector<Op> UpToKeysAndValues(const std::vector<Op>& ops) {
    const auto end = std::find_if(ops.begin(), ops.end(),
                                  [](const Op& op) { return std::holds_alternative<AttentionOp>(op); });
    auto attention = std::get<AttentionOp>(*end);
    attention.heads = 0;
    std::vector<Op> kept(ops.begin(), end);
    auto& project = std::get<ProjectOp>(kept.back());
    std::copy(project.targets + 1, project.targets + project.target_count, project.targets);
    --project.target_count;
    kept.emplace_back(attention);
    return kept;
  }

  const ModelSpec& spec_;
  const Placement& placement_;
  const int die_;
  const Capacity& capacity_;
  const Footprint& footprint_;
  const size_t rows_;

  Arena weights_, pages_, work_, host_;
  Arena state_;  // Only the first sequence's is laid out.
  HostLowering host_experts_;
  std::map<WeightId, Matrix> placed_;
  size_t scratch_bytes_ = 0;
  int layer_ = kNoLayer;
  float* residual_ = nullptr;  // The model's, or the MTP block's.
  float* sum_ = nullptr;       // Where the block in hand leaves its partial sum.
  WeightId norm_ = kAbsent;    // Of its input.
  SharedKvs shared_kv_;
  Program program_;
};

}  // namespace

std::vector<Program> Lower(const ModelSpec& spec, const Placement& placement, const Capacity& capacity,
                           const Footprint& footprint, const std::vector<Regions<std::byte*>>& addresses) {
  std::deque<Lowering> dies;  // Each refers to its own members, and so must stay in place.
  for (int die = 0; die < placement.dies(); ++die) {
    dies.emplace_back(spec, placement, die, capacity, footprint,
                      addresses.empty() ? Regions<std::byte*>() : addresses[die]);
    dies.back().AddStage();
  }
  LabelledOps help[2];
  if (placement.arrangement().streaming) {
    int barrier = placement.stages() - 1;
    help[1] = dies[1].Help(dies[0], barrier);
    help[0] = dies[0].Help(dies[1], barrier);
  }
  std::vector<Program> programs(dies.size());
  std::transform(dies.begin(), dies.end(), programs.begin(), [](Lowering& die) { return die.Finish(); });
  if (placement.arrangement().streaming) {  // The first die's stage runs first.
    for (const int die : {0, 1}) {
      const auto add = [die](auto& own, const auto& taken) {
        own.insert(die == 0 ? own.end() : own.begin(), taken.begin(), taken.end());
      };
      add(programs[die].decode, help[die].ops);
      add(programs[die].decode_labels, help[die].labels);
    }
  }
  return programs;
}

LinkShape LinksOf(const ModelSpec& spec, const Placement& placement, const Capacity& capacity,
                  const std::vector<Program>& programs) {
  LinkShape shape;
  shape.dies = placement.dies();
  shape.group_size = placement.group_size();
  shape.width = spec.width;
  shape.max_rows = capacity.step_rows();
  for (int die = 0; die + shape.group_size < shape.dies; ++die)
    shape.routes.push_back({die, die + shape.group_size});
  if (placement.arrangement().streaming) shape.routes.push_back({1, 0});
  for (const Program& program : programs)
    shape.message_floats = std::max(shape.message_floats, program.message_floats);
  return shape;
}

}  // namespace tandem

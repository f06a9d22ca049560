// A model as data: its layers, their weights, and the axes along which those may be cut. Nothing here
// knows about dies, backends or fusion.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "models/checkpoint.h"

namespace tandem {

using AxisId = int;    // Into ModelSpec::axes.
using WeightId = int;  // Into ModelSpec::weights.
inline constexpr int kAbsent = -1;

// Something that dies can share out: heads, feed-forward channels, tokens of the vocabulary. The planner
// cuts each axis once, so the weights that lie along it cannot disagree.
struct Axis {
  std::string name;
  int units = 0;
  int preferred_step = 1;  // Cut at multiples of this if every die still gets a share.
  int layer = kAbsent;     // Absent for the head's.
};

// How one dimension of a tensor lies along an axis: `repeats` runs, each with `width` elements for
// every `group` units. Without an axis, every die holds all `width` elements.
struct Extent {
  AxisId axis = kAbsent;
  int width = 0;
  int repeats = 1;
  int group = 1;
};

struct Weight {
  Tensor tensor;
  Extent rows;
  Extent cols;
  bool is_matrix = false;  // Kept in its own type. Anything else is small, and becomes floats.
};

struct Rope {
  WeightId frequencies = kAbsent;  // If absent, nothing turns.
  float scale = 1;
  bool adjacent = false;
};

struct Attention {
  AxisId heads = kAbsent;  // Query heads.
  int group_size = 1;      // Query heads per KV head.
  int head_dim = 0;
  bool gated = false;
  Rope rope;
  WeightId q = kAbsent, k = kAbsent, out = kAbsent;
  WeightId v = kAbsent;  // If absent, the values are the keys before their norm and rotation.
  WeightId q_bias = kAbsent, k_bias = kAbsent, v_bias = kAbsent;
  WeightId q_norm = kAbsent, k_norm = kAbsent;
  // Optional: its product is added to that of `q`. A matrix has one type, so gates of another type than the
  // queries are here, and each of the two has zeros in the other's rows.
  WeightId gates = kAbsent;

  // As in AttentionOp.
  int window = 0;
  float score_scale = 0;
  bool norms_values = false;
  WeightId sinks = kAbsent;
  float query_growth = 0;
  int growth_period = 0;

  WeightId out_bias = kAbsent;
  // An earlier layer, whose keys and values serve this one too. It lends its `heads`, `k`, `v` and `k_norm`.
  // A model has at most two such layers.
  int kv_source = kAbsent;
};

struct DeltaNet {
  AxisId key_heads = kAbsent;
  int values_per_key = 1;
  int head_dim = 0;
  int taps = 0;
  WeightId qkv = kAbsent, gate = kAbsent, alpha = kAbsent, beta = kAbsent, out = kAbsent;
  WeightId conv = kAbsent, decay = kAbsent, dt_bias = kAbsent, head_norm = kAbsent;
};

struct Mlp {
  WeightId gate = kAbsent, up = kAbsent, down = kAbsent;
  Input::Kind activation = Input::kSwiGlu;
};

struct Moe {
  int used = 0;
  WeightId router = kAbsent;
  Mlp experts;
  Mlp shared;  // Its weights are absent if the model has no shared expert.
  WeightId shared_router = kAbsent;

  // All these are optional.
  WeightId router_norm = kAbsent;  // In place of the norm of the experts' input.
  WeightId router_bias = kAbsent, expert_scales = kAbsent;
  WeightId gate_bias = kAbsent, up_bias = kAbsent, down_bias = kAbsent;  // Of the routed experts.
};

// A dense block beside routed experts: rms(dense(rms(x))) + rms(experts(rms(x))). The dense block has the
// layer's `ffn_norm`, and the layer must have an `ffn_out_norm`.
struct DenseAndMoe {
  Mlp dense;
  WeightId dense_out_norm = kAbsent;
  WeightId moe_norm = kAbsent;
  Moe moe;
  WeightId moe_out_norm = kAbsent;
};

// A token's own input to one layer. With e the layer's part of ModelSpec::layer_embedding's row, and x0 the
// token's embedding, it is g = blend * (e + rms(from_embedding * x0 / sqrt(width))), and the layer adds
// rms(out * (gelu(gate * x) times g)) to x. Every die computes all of it, so it needs no exchange.
struct LayerInput {
  WeightId from_embedding = kAbsent, norm = kAbsent, blend = kAbsent;
  WeightId gate = kAbsent, out = kAbsent, out_norm = kAbsent;
};

// x += mixer(rms(x)); x += ffn(rms(x)).
struct Layer {
  WeightId mixer_norm = kAbsent;
  std::variant<Attention, DeltaNet> mixer;
  WeightId ffn_norm = kAbsent;
  std::variant<Mlp, Moe, DenseAndMoe> ffn;

  WeightId mixer_out_norm = kAbsent, ffn_out_norm = kAbsent;  // Optional: on what a block adds to x.
  // Optional, after an `ffn_out_norm`. The layer ends with x *= scale.
  std::optional<LayerInput> input;
  WeightId scale = kAbsent;
};

// The block for multi-token prediction. From the model's normed state h after one token, and the token t that
// follows, x = embedding_in * rms(embedding of t) + hidden_in * rms(h) goes through `layer`, and then through
// the model's head, for the token after t. Its axes have the number of a layer past the last.
struct Mtp {
  WeightId embedding_norm = kAbsent, hidden_norm = kAbsent;
  WeightId embedding_in = kAbsent, hidden_in = kAbsent;
  Layer layer;
  WeightId head_norm = kAbsent;
};

struct ModelSpec {
  std::string architecture;
  int width = 0;  // Of the residual.
  int vocabulary = 0;
  int context = 0;  // What the model was trained for.
  // If not empty, `context` is a limit instead: this is what a longer one needs and tandem lacks.
  std::string lacking_beyond_context;
  float eps = 0;
  std::optional<float> out_norm_eps;  // Takes its place in the norms on what a block adds.

  std::vector<Axis> axes;
  std::vector<Weight> weights;

  Tensor embedding;  // Stays on the host: a token needs one row of it.
  float embedding_scale = 1;
  bool norms_embedding = false;  // The row gets an RMS norm without weights.
  // Likewise, if the layers have inputs: a row has a part for each. Otherwise it has no columns.
  Tensor layer_embedding;
  float layer_embedding_scale = 1;
  std::vector<Layer> layers;
  WeightId head_norm = kAbsent;
  WeightId head = kAbsent;
  float logit_scale = 1;  // The weights of `head_norm` have been multiplied by it.
  float logit_cap = 0;    // As ProjectOp::cap.

  std::optional<Mtp> mtp;
  std::string mtp_fault;  // Why the file's block cannot be used, if so. The model runs all the same.
};

// Checks every setting and the shape of every tensor that the model uses.
absl::StatusOr<ModelSpec> DescribeModel(const Checkpoint& checkpoint);

}  // namespace tandem

// A product, as the matvec (matvec.cuh) sees it.
#pragma once

#include <vector_types.h>

#include "kernels/cuda/launchers.h"
#include "kernels/cuda/layout.h"
#include "kernels/mailbox.h"
#include "kernels/ops.h"

namespace tandem::cuda::matvec {

constexpr int kPlainRows = 4;  // Tile height of the float types, whose matrices are few rows but many bytes.
constexpr int kMaxParts = ProjectOp::kMaxTargets;

// One matrix, or the `copies` chosen experts of one tensor.
struct Part {
  const std::byte* data;
  size_t expert_bytes;  // 0 unless routed.
  int rows, cols, slabs;
  int experts, copies;
  int first_tile;     // Of the rows to compute.
  int span;           // Tiles of one copy; its slabs, if parts lie side by side.
  int first;          // Where it starts, in the same unit.
  const float* bias;  // If routed, for each expert.
  float* out;
  const float* x;  // If parts lie side by side, each has an input of its own.
  const float* gate;
};

// The blocks from `first_block` on, which share the tiles of some parts of one type.
struct Team {
  float4 unshift[2];  // For each of eight columns of the input: undoes its code's place in a window of bits.
  float sum_factor;   // For the staged sum of each 16 columns.
  float result_factor;  // For a row's sum.
  int first_block, blocks;
  int first_tile, tiles;
  int tiles_each, spare_tiles;  // The first blocks take one more.
  int tile_shift;               // The logarithm of a tile's height.
  int row_bytes;                // Of one slab.
  DType type;
  bool quantized, has_table, halves;
};

struct Job {
  // Parts are stacked, each making its own rows from one input, or lie side by side and are summed.
  bool side_by_side;
  bool accumulate, has_bias, has_experts_bias;
  bool aligned;   // All inputs are a multiple of four long.
  bool early;     // As in Tuning.
  bool overlaps;  // Queue::dependent_launch.
  int part_count, team_count;
  int rows;               // Of the step.
  int first_slab, slabs;  // The columns that this launch covers.
  int window_slabs;       // Those that are staged at once.
  int loading_warps;      // So many of the first begin to load weights before the input is staged.
  int round_tiles;        // Multiplied between two barriers.
  Input input;

  const float* router_logits;  // If set, the choices are made here and stored; else they are read.
  const float* expert_scales;
  int experts, used;
  ExpertChoice* choices;
  const float* shared_logit;

  // Null, or Queue::hints, which a router posts, its experts' up awaits, and their down clears.
  float* hints;

  OpTimes* begin_times;  // Set in an op's first launch, and its last.
  OpTimes* end_times;
  int barrier;
  const uint32_t* first_tag;

  Team teams[kMaxParts];
  Part parts[kMaxParts];
  Mailbox mailbox;
};

}  // namespace tandem::cuda::matvec

#include "runtime/plan/sequence_state.h"

namespace tandem {
namespace {

// Calls `visit` with each piece's address, its offset in the saved state and its bytes. Returns the total.
template <typename Visit>
size_t ForEachState(const Program& program, int sequence, Visit visit) {
  size_t offset = 0;
  const auto piece = [&](float* all, size_t floats) {
    visit(all + sequence * floats, offset, floats * sizeof(float));
    offset += floats * sizeof(float);
  };
  for (const Op& op : program.prefill) {
    const auto* delta = std::get_if<DeltaOp>(&op);
    if (delta == nullptr) continue;
    piece(delta->history, static_cast<size_t>(delta->taps) * delta->channels());
    piece(delta->state, static_cast<size_t>(delta->value_heads) * delta->head_dim * delta->head_dim);
  }
  return offset;
}

}  // namespace

size_t StateBytes(const Program& program) {
  return ForEachState(program, 0, [](float* /*state*/, size_t /*offset*/, size_t /*bytes*/) {});
}

std::vector<Move> SaveState(const Program& program, int sequence, std::byte* saved) {
  std::vector<Move> moves;
  ForEachState(program, sequence, [&](float* state, size_t offset, size_t bytes) {
    moves.push_back({saved + offset, state, bytes});
  });
  return moves;
}

std::vector<Move> RestoreState(const Program& program, int sequence, const std::byte* saved) {
  std::vector<Move> moves;
  ForEachState(program, sequence, [&](float* state, size_t offset, size_t bytes) {
    moves.push_back({state, saved + offset, bytes});
  });
  return moves;
}

std::vector<Move> CopyCache(const Program& program, int from, int to, int length) {
  std::vector<Move> moves;
  for (const Op& op : program.prefill) {
    const auto* attention = std::get_if<AttentionOp>(&op);
    if (attention == nullptr || length == 0) continue;
    const size_t row_bytes = RowBytes(attention->cache_type, attention->head_dim);
    const size_t head_bytes = row_bytes * attention->context;
    // The order of the bytes in a Q8_0 head is the backend's own.
    const size_t bytes = attention->cache_type == DType::kQ8_0 ? head_bytes : row_bytes * length;
    for (std::byte* cache : {attention->k_cache, attention->v_cache}) {
      for (int head = 0; head < attention->kv_heads; ++head) {
        moves.push_back({cache + (to * attention->kv_heads + head) * head_bytes,
                         cache + (from * attention->kv_heads + head) * head_bytes, bytes});
      }
    }
  }
  return moves;
}

}  // namespace tandem

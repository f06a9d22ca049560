#include "tests/support/toy_dies.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"
#include "runtime/plan/ring.h"

namespace tandem {
namespace {

uint32_t HashWith(uint32_t hash, Token token) { return (hash ^ (hash >> 13)) * 2654435761U + token + 1; }

std::vector<float> LogitsOfHash(uint32_t hash, int vocabulary) {
  std::vector<float> logits(vocabulary);
  for (float& logit : logits) logit = static_cast<float>((hash = HashWith(hash, 7)) >> 12) * 0x1p-18F;
  return logits;
}

}  // namespace

EngineInfo ToyDies::Describe(int sequences, int context, int chunk, bool hybrid, int pages) {
  EngineInfo info;
  info.config.sequences = sequences;
  info.config.context = context;
  info.config.chunk = chunk;
  info.vocabulary = 50;
  info.rewindable = !hybrid;
  info.snapshot_bytes = info.state_bytes = hybrid ? kStateBytes : 0;
  info.pages = pages > 0 ? pages : sequences * CeilDiv(context, kPageTokens) + 1;
  info.page_bytes = kPageBytes;
  info.dies.resize(1);
  return info;
}

EngineInfo ToyDies::WithRings(EngineInfo info, int window) {
  const Ring ring = Ring::For(window, std::max(info.config.chunk, info.config.sequences));
  info.window = window;
  info.ring_pages = ring.pages;
  info.ring_page_bytes = kPageBytes;
  info.snapshot_bytes += ring.MostWindowPages() * kPageBytes;
  info.rewindable = false;
  return info;
}

std::vector<float> ToyDies::LogitsAfter(absl::Span<const Token> tokens, int vocabulary) {
  uint32_t hash = 0;
  for (const Token token : tokens) hash = HashWith(hash, token);
  return LogitsOfHash(hash, vocabulary);
}

ToyDies::ToyDies(EngineInfo info)
    : info_(std::move(info)),
      pool_(static_cast<size_t>(info_.pages) * kPageTokens, -1),
      states_(info_.config.sequences + std::min(info_.config.sequences, kMaxBatchRows / 2), 1),
      rings_(static_cast<size_t>(info_.config.sequences) * info_.ring_pages * kPageTokens, 1) {
  trace_.dies.emplace_back().wait_ms = 2;
}

// A hybrid model's state repeats what its pages say, and spoils the result if it differs. So does a ring,
// which is read once the whole run is in it, and from the start of the window's first page.
void ToyDies::RunOne(const StepPlan::Run& run) {
  const auto slot = [&](int position) -> Token& {
    return pool_.at(run.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  };
  if (run.has_drafts) drafted_[run.sequence] = {run.position, {run.tokens.begin(), run.tokens.end()}};
  int end = run.position;
  for (const Token token : run.tokens) slot(end++) = token;
  std::vector<uint32_t> hashes(end);
  uint32_t hash = 0;
  for (int position = 0; position < end; ++position) hashes[position] = hash = HashWith(hash, slot(position));

  const uint32_t state = std::exchange(states_.at(run.sequence), hash);
  bool sound = info_.state_bytes == 0 || run.position == 0 || state == hashes[run.position - 1];
  if (const int size = info_.ring_pages * kPageTokens; size > 0) {
    const auto in_ring = [&](int position) -> uint32_t& {
      return rings_.at(run.sequence * size + position % size);
    };
    for (int position = run.position; position < end; ++position) in_ring(position) = hashes[position];
    const int first = std::max(0, run.position + 1 - info_.window) / kPageTokens * kPageTokens;
    for (int position = first; position < end; ++position) sound &= in_ring(position) == hashes[position];
  }
  if (!sound) states_[run.sequence] = ~hash;
  for (int position = run.position; position < end; ++position)
    rows_.push_back(sound ? hashes[position] : ~hashes[position]);
}

absl::StatusOr<size_t> ToyDies::Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) {
  size_t done = 0;
  do {
    const StepPlan& step = steps[done];
    const auto all_logits = std::count_if(step.outputs.begin(), step.outputs.end(), [](const auto& output) {
      return output.candidates == Engine::kAllLogits;
    });
    calls.push_back({step.rows, static_cast<int>(step.runs.size()), static_cast<int>(all_logits)});
    if (during_step) RETURN_IF_ERROR(during_step(step));
    rows_.clear();
    drafted_.clear();
    for (const StepPlan::Run& run : step.runs) RunOne(run);
  } while (++done < steps.size() && go_on());
  return done;
}

absl::Status ToyDies::Predict(const StepPlan& step, Sink sink) {
  for (const StepPlan::Output& output : step.outputs) {
    std::vector<float> logits = LogitsOfHash(rows_.at(output.row), info_.vocabulary);
    if (script) logits.at(script()) = 1000;
    Prediction prediction;
    if (output.candidates == Engine::kAllLogits) prediction.logits = logits;
    for (const LogitAdjustment& one : output.adjustments) logits[one.token] = one.Apply(logits[one.token]);
    for (int rank = 0; rank < output.candidates; ++rank) {
      const auto best = std::max_element(logits.begin(), logits.end());
      prediction.candidates.push_back(
          {static_cast<Token>(best - logits.begin()), std::exchange(*best, -INFINITY)});
    }
    RETURN_IF_ERROR(sink(std::move(prediction)));
  }
  return absl::OkStatus();
}

absl::Status ToyDies::Copy(const Transfer& transfer) {
  ++copies;
  const auto page = [&](size_t index) { return &pool_.at(index * kPageTokens); };
  const auto ring_page = [&](size_t index) { return &rings_.at(index * kPageTokens); };
  switch (transfer.kind) {
    case Transfer::kCopyPage:
      std::memcpy(page(transfer.index), page(transfer.source), kPageBytes);
      break;
    case Transfer::kPageToHost:
      std::memcpy(transfer.host, page(transfer.index), kPageBytes);
      break;
    case Transfer::kPageFromHost:
      std::memcpy(page(transfer.index), transfer.host, kPageBytes);
      break;
    case Transfer::kRingPageToHost:
      ++saved_ring_pages;
      std::memcpy(transfer.host, ring_page(transfer.index), kPageBytes);
      break;
    case Transfer::kRingPageFromHost:
      std::memcpy(ring_page(transfer.index), transfer.host, kPageBytes);
      break;
    case Transfer::kCopyState:
      states_.at(transfer.index) = states_.at(transfer.source);
      break;
    case Transfer::kStateToHost:
      std::memcpy(transfer.host, &states_.at(transfer.index), sizeof(uint32_t));
      break;
    case Transfer::kStateFromHost:
      std::memcpy(&states_.at(transfer.index), transfer.host, sizeof(uint32_t));
      break;
  }
  return dead;
}

absl::Status ToyDies::RollBack(int sequence, int spare_state, int rows) {
  const auto& [position, tokens] = drafted_.at(sequence);
  uint32_t& state = states_.at(sequence) = position == 0 ? 0 : states_.at(spare_state);
  for (int row = 0; row < rows; ++row) state = HashWith(state, tokens.at(row));
  return dead;
}

}  // namespace tandem

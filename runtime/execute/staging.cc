#include "runtime/execute/staging.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/base/parallel.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

float InverseRms(const float* x, int64_t size, float eps) {
  const double squares = std::inner_product(x, x + size, x, 0.0);
  return static_cast<float>(1 / std::sqrt(squares / static_cast<double>(size) + eps));
}

// With `norm_eps`, each row gets an RMS norm. The dies wait for this, so a long run is shared among threads.
void StageEmbeddings(const Tensor& table, float scale, absl::Span<const Token> tokens, float* out,
                     std::optional<float> norm_eps = {}) {
  constexpr int64_t kFloatsPerThread = int64_t{1} << 18;
  constexpr int64_t kMostThreads = 8;
  const auto count = static_cast<int64_t>(tokens.size());
  InParallel(count, std::min(count * table.cols / kFloatsPerThread, kMostThreads),
             [&](int64_t begin, int64_t end) {
               std::vector<uint8_t> scratch(table.row_bytes());
               for (int64_t i = begin; i < end; ++i) {
                 float* row = out + i * table.cols;
                 DequantizeRow(table.type, table.row(tokens[i], scratch.data()), table.cols, row);
                 const float factor = norm_eps ? scale * InverseRms(row, table.cols, *norm_eps) : scale;
                 if (factor != 1) std::for_each(row, row + table.cols, [factor](float& x) { x *= factor; });
               }
             });
}

}  // namespace

void StageRows(const ModelSpec& spec, const Program& program, const StepPlan& step) {
  const StepInput& input = program.host_input;
  RowInfo* info = step.is_short() ? input.header->rows : input.long_rows;
  size_t row = 0;
  for (const StepPlan::Run& run : step.runs) {
    const int count = static_cast<int>(run.tokens.size());
    for (int i = 0; i < count; ++i) *info++ = {run.sequence, run.position + i, i == 0 ? count : 0};
    const size_t offset = row * spec.width;
    const bool has_inputs = input.embeddings != nullptr;
    if (has_inputs || program.takes_embedding || program.mtp) {
      StageEmbeddings(spec.embedding, spec.embedding_scale, run.tokens, input.residual + offset,
                      spec.norms_embedding ? std::optional(spec.eps) : std::nullopt);
    }
    if (has_inputs) {
      std::copy_n(input.residual + offset, run.tokens.size() * spec.width, input.embeddings + offset);
      StageEmbeddings(spec.layer_embedding, spec.layer_embedding_scale, run.tokens,
                      input.layer_embeddings + row * spec.layer_embedding.cols);
    }
    row += count;
  }
}

Range StagePages(const Program& program, const StepPlan::Run& run) {
  int32_t* table = program.host_input.page_table;
  const int first = run.sequence * program.capacity.table_pitch();
  const auto [page, entry] = std::mismatch(run.pages.begin(), run.pages.end(), table + first);
  std::copy(page, run.pages.end(), entry);
  return {static_cast<int>(entry - table), first + static_cast<int>(run.pages.size())};
}

size_t StageRings(const Program& program) {
  const Capacity& capacity = program.capacity;
  size_t entries = 0;
  for (int sequence = 0; sequence < capacity.sequences; ++sequence) {
    for (int page = 0; page < capacity.table_pitch(); ++page)
      program.host_input.ring_table[entries++] = capacity.ring.Index(sequence, page);
  }
  return entries;
}

Outputs HeadBatch(const Capacity& capacity, const StepPlan& step, size_t first) {
  const Outputs outputs = absl::MakeSpan(step.outputs).subspan(first, Capacity::kHeadRows);
  size_t count = std::min<size_t>(outputs.size(), capacity.candidate_rows());
  while (count < outputs.size() && outputs[count].candidates == Engine::kAllLogits) ++count;
  return outputs.first(count);
}

void StageOutputs(const Program& program, Outputs outputs) {
  const CandidatesOp& op = program.candidates;
  StepHeader& header = *program.host_input.header;
  const auto before = [](const LogitAdjustment& adjustment, Token token) { return adjustment.token < token; };
  header.wanted = 1;
  for (size_t row = 0; row < outputs.size(); ++row) {
    header.wanted = std::max(header.wanted, outputs[row].candidates);
    const absl::Span<const LogitAdjustment> all = outputs[row].adjustments;
    const auto* begin = std::lower_bound(all.begin(), all.end(), op.first_token, before);
    const auto* end = std::lower_bound(begin, all.end(), op.first_token + op.width, before);
    if (begin != end) std::copy(begin, end, op.adjustments + row * op.width);
    header.adjustment_counts[row] = static_cast<int32_t>(end - begin);
  }
}

}  // namespace tandem

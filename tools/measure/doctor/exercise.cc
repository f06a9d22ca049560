#include "tools/measure/doctor/exercise.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/cpu/portable_only.h"
#include "runtime/startup/startup.h"
#include "tools/convert/tiny_model.h"

namespace tandem::doctor {
namespace {

constexpr int kSequences = 4;
constexpr int kFurtherTokens = 58;  // Of context, after the first chunk.

void Append(const Prediction& prediction, std::vector<float>& values) {
  values.insert(values.end(), prediction.logits.begin(), prediction.logits.end());
  for (const Candidate& candidate : prediction.candidates)
    values.insert(values.end(), {static_cast<float>(candidate.token), candidate.logit});
}

}  // namespace

double LargestError(absl::Span<const float> got, absl::Span<const float> want) {
  if (got.size() != want.size()) return INFINITY;
  double squares = 0;
  for (const double value : want) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(want.size()));
  double largest = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i]) continue;
    const double error = std::abs(double{got[i]} - want[i]) / (std::abs(want[i]) + rms);
    if (std::isnan(error)) return INFINITY;
    largest = std::max(largest, error);
  }
  return largest;
}

RunConfig ForExercise(RunConfig config, int chunk) {
  config.context = chunk + kFurtherTokens;
  config.chunk = chunk;
  config.sequences = kSequences;
  return config;
}

absl::StatusOr<std::unique_ptr<Engine>> CreateReference(const Checkpoint& model, DType kv, const Hooks& hooks,
                                                        int chunk) {
  RunConfig config = ForExercise({}, chunk);
  config.dies = {DieKind::kCpu, {}, 0, 1};
  config.scheme = Scheme::kSingle;
  config.threads = 1;
  config.math = Math::kExact;
  config.kv = kv;
  const PortableOnly portable;
  return StartEngine(model, config, {}, hooks);
}

std::string NameOfPass(bool single_rows, int rows) {
  return absl::StrCat(single_rows ? "decode" : "prefill", " of ", rows, rows == 1 ? " row" : " rows");
}

absl::StatusOr<std::vector<PassResult>> Exercise(Engine& engine, int candidates) {
  const RunConfig& config = engine.info().config;
  const std::vector<Token> tokens = RandomTokens(config.context, engine.info().vocabulary, /*seed=*/1);
  const Token* next = tokens.data();
  std::vector<PassResult> results;
  const auto in_pass = [&](const absl::Status& status) {
    return absl::Status(status.code(), absl::StrCat("in ", results.back().name, ": ", status.message()));
  };
  for (const int rows : {config.chunk, 7}) {
    results.push_back({NameOfPass(/*single_rows=*/false, rows), {}});
    const absl::StatusOr<Prediction> prediction = engine.Prefill(0, absl::MakeSpan(next, rows), candidates);
    if (!prediction.ok()) return in_pass(prediction.status());
    Append(*prediction, results.back().values);
    next += rows;
  }
  for (const int rows : {1, kSequences, 2, 1}) {
    results.push_back({NameOfPass(/*single_rows=*/true, rows), {}});
    std::vector<Engine::Next> batch(rows);
    for (int row = 0; row < rows; ++row) batch[row] = {row, *next++};
    const absl::StatusOr<std::vector<Prediction>> predictions = engine.Decode(batch, candidates);
    if (!predictions.ok()) return in_pass(predictions.status());
    for (const Prediction& prediction : *predictions) Append(prediction, results.back().values);
  }
  return results;
}

}  // namespace tandem::doctor

#include "tests/runtime/engine_cases.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "tests/support/reference.h"

namespace tandem {
namespace {

// Under Math::kExact: the largest error of any logit.
constexpr double kExactTolerance = 2e-4;
// Under Math::kFast, or with a rounded cache: a row's rms error over the logits' deviation. Rounding flips a
// choice of experts now and then, so models with experts are held to it in the median row, and others in the
// worst.
constexpr double kFastTolerance = 0.05;

constexpr int kSharedPrefix = 7;  // Tokens with which both texts begin.
constexpr int kShortText = 24;

std::vector<EngineCase> MakeCases() {
  const std::vector<DType> all_types = {DType::kQ3_K, DType::kQ8_0, DType::kQ4_K, DType::kF16, DType::kQ6_K,
                                        DType::kQ4_0, DType::kBF16, DType::kQ5_K, DType::kF32};
  std::vector<EngineCase> cases;
  const auto add = [&](std::string_view architecture, const std::string& variant) -> EngineCase& {
    cases.push_back({std::string(architecture) + "_" + variant, TinyModel(architecture)});
    cases.back().model.seed = cases.size();
    return cases.back();
  };
  for (const std::string_view architecture : kArchitectures) add(architecture, "f32");
  {
    EngineCase& test = add("llama", "nine_heads");  // SmolLM2's shape: no row is whole blocks of 256.
    TinyModel& m = test.model;
    m.types = {DType::kQ8_0, DType::kQ4_K};
    m.width = 576, m.heads = 9, m.kv_heads = 3, m.ffn = 768;
    m.vocabulary = 1001, m.tied_head = true, m.rope_freqs = true;
    test.tokens = 76, test.chunk = 66, test.also_fast = true;
  }
  {
    EngineCase& test = add("qwen2", "one_kv_head");  // attn_output has one block, which cannot be cut.
    TinyModel& m = test.model;
    m.types = {DType::kQ4_K, DType::kQ6_K, DType::kQ5_K};
    m.heads = 4, m.kv_heads = 1, m.ffn = 256;
    m.rope_factor = 4;  // With no type, which means linear.
    test.sequences = 19;
  }
  {
    EngineCase& test = add("qwen3", "long_yarn");
    TinyModel& m = test.model;
    m.types = {DType::kF16, DType::kBF16};
    m.width = 96, m.heads = 3, m.kv_heads = 3, m.head_dim = 128, m.ffn = 160, m.vocabulary = 259;
    m.rope_scaling = "yarn", m.rope_factor = 4, m.rope_original_context = 512;
    test.tokens = 333, test.chunk = 150, test.also_fast = true;
  }
  {
    TinyModel& m = add("qwen3moe", "three_blocks").model;
    m.types = all_types;
    m.heads = 12, m.kv_heads = 2, m.experts = 5, m.experts_used = 2, m.expert_ffn = 768;
    m.rope_scaling = "linear", m.rope_factor = 2;
  }
  {
    TinyModel& m = add("qwen35", "odd_key_heads").model;  // A key head's run of ssm_out is half a block.
    m.types = {DType::kQ3_K};
    m.key_heads = 3, m.value_heads = 6, m.heads = 3, m.kv_heads = 3, m.head_dim = 256;
    m.tied_head = true, m.vocabulary = 333, m.mtp = true;
    m.rope_scaling = "none", m.rope_factor = 8;
  }
  {
    EngineCase& test = add("qwen35moe", "triple_value_heads");
    TinyModel& m = test.model;
    m.types = all_types;
    m.key_heads = 2, m.value_heads = 6, m.experts = 4, m.experts_used = 2, m.shared_ffn = 768;
    m.vocabulary = 777, m.mtp = true, m.rope_scaling = "yarn", m.rope_factor = 2;
    test.tokens = 80, test.chunk = 70, test.sequences = 9, test.also_fast = true;
  }
  {
    EngineCase& test = add("qwen35moe", "q3_k");  // The 35B's type, heads and pattern of layers.
    TinyModel& m = test.model;
    m.types = {DType::kQ3_K};
    m.layers = 4, m.attention_interval = 4, m.heads = 16, m.head_dim = 256, m.rope_base = 1e7;
    m.key_heads = 4, m.value_heads = 8;
    test.chunk = 33, test.also_fast = true;
  }
  {
    TinyModel& m = add("qwen35moe", "many_experts").model;  // The 35B's routing.
    m.types = {DType::kQ8_0, DType::kQ4_0};
    m.layers = 2, m.width = 64, m.state_dim = 32;
    m.experts = 256, m.experts_used = 8, m.expert_ffn = 64, m.shared_ffn = 96;
  }
  {
    EngineCase& test = add("qwen3", "five_heads");
    TinyModel& m = test.model;
    m.types = {DType::kQ4_0, DType::kF16, DType::kQ8_0};
    m.layers = 3, m.width = 160, m.heads = 5, m.kv_heads = 1, m.head_dim = 32, m.ffn = 224,
    m.vocabulary = 263;
  }
  {
    EngineCase& test = add("qwen35moe", "code_books");  // As in popular files of the 35B.
    test.model.types = {DType::kIQ3_XXS, DType::kIQ3_S, DType::kIQ4_XS, DType::kIQ4_NL, DType::kMXFP4};
    test.model.experts = 4, test.model.experts_used = 2;
  }
  {
    TinyModel& m = add("llama", "odd_row_bytes").model;  // Five blocks of MXFP4, cut between any two.
    m.types = {DType::kMXFP4, DType::kQ4_1, DType::kQ5_0, DType::kQ5_1, DType::kQ2_K};
    m.width = 160, m.heads = 5, m.kv_heads = 5, m.head_dim = 32, m.ffn = 512;
  }
  {
    // With a chunk, the window leaves nothing of a ring of three pages to spare. The text goes round it
    // twice.
    EngineCase& test = add("gemma4", "shared_windows");
    TinyModel& m = test.model;
    m.layers = 5, m.shared_kv_layers = 2, m.window = 89;
    m.width = 64, m.heads = 3, m.kv_heads = 3, m.head_dim = 32, m.ffn = 96;
    test.tokens = 450, test.chunk = 40, test.also_fast = true;
  }
  const std::set<std::string> everywhere = {"llama_nine_heads",     "qwen2_one_kv_head",
                                            "qwen3_five_heads",     "qwen3moe_three_blocks",
                                            "qwen35_odd_key_heads", "qwen35moe_triple_value_heads"};
  for (EngineCase& test : cases) test.everywhere = everywhere.count(test.name) > 0;
  return cases;
}

struct KnownText {
  std::vector<Token> tokens;
  std::vector<std::vector<double>> logits;

  absl::Span<const Token> Range(int begin, int end) const {
    return absl::MakeConstSpan(tokens).subspan(begin, end - begin);
  }
};

// The main text and a short one.
const std::vector<KnownText>& TextsOf(const EngineCase& test) {
  static std::map<std::string, std::vector<KnownText>> cache;
  std::vector<KnownText>& texts = cache[test.name];
  if (texts.empty()) {
    const int vocabulary = test.model.vocabulary;
    texts = {{RandomTokens(test.tokens, vocabulary, 1), {}}, {RandomTokens(kShortText, vocabulary, 2), {}}};
    texts[0].tokens[1] = vocabulary - 1;
    texts[0].tokens[2] = 0;
    std::copy_n(texts[0].tokens.begin(), kSharedPrefix, texts[1].tokens.begin());
    for (KnownText& text : texts) text.logits = ReferenceLogits(CheckpointOf(test), text.tokens);
  }
  return texts;
}

bool AreTopOf(const std::vector<Candidate>& candidates, size_t count, const std::vector<float>& logits) {
  std::vector<Candidate> all;
  all.reserve(logits.size());
  for (const float logit : logits) all.push_back({static_cast<Token>(all.size()), logit});
  std::stable_sort(all.begin(), all.end(), [](Candidate a, Candidate b) { return a.logit > b.logit; });
  return candidates.size() == count && count <= all.size() &&
         std::equal(candidates.begin(), candidates.end(), all.begin(),
                    [](Candidate a, Candidate b) { return a.token == b.token && a.logit == b.logit; });
}

class Checker {
 public:
  Checker(Engine& engine, const EngineCase& test)
      : engine_(engine), test_(test), main_(TextsOf(test)[0]), short_(TextsOf(test)[1]) {}

  EngineVerdict Run() && {
    const std::pair<const char*, absl::Status (Checker::*)()> checks[] = {
        {"decode", &Checker::DecodeFromEmpty},
        {"prefill_all", &Checker::PrefillAll},
        {"mixed", &Checker::MixedAndRepeated},
        {"batch", &Checker::Batch},
        {"runs", &Checker::Runs},
        {"truncate", &Checker::Truncate},
        {"refusals", &Checker::Refusals}};
    for (const auto& [name, check] : checks) {
      check_ = name;
      for (int sequence = 0; sequence < test_.sequences; ++sequence) engine_.Truncate(sequence, 0);
      verdict_.fault = (this->*check)();
      if (!verdict_.fault.ok()) {
        Expect(false, verdict_.fault.ToString());
        break;
      }
      Judge();
    }
    return std::move(verdict_);
  }

 private:
  struct Row {
    double error;
    int position;
  };

  bool exact() const {
    return engine_.info().config.math == Math::kExact && engine_.info().config.kv == DType::kF32;
  }

  void Expect(bool holds, const std::string& otherwise) {
    const std::string line = test_.name + " " + check_ + ": " + otherwise;
    if (!holds && std::count(verdict_.failures.begin(), verdict_.failures.end(), line) == 0) {
      verdict_.failures.push_back(line);
    }
  }

  // Notes how far `logits` are from the reference's, for Judge.
  void Compare(absl::Span<const float> logits, const KnownText& text, int position) {
    const std::vector<double>& expected = text.logits.at(position);
    double largest = 0;
    double squared_error = logits.size() == expected.size() ? 0 : NAN;
    double squared_size = 0;
    for (size_t i = 0; i < std::min(logits.size(), expected.size()); ++i) {
      const double error = std::abs(logits[i] - expected[i]);
      largest = std::max(largest, error);
      squared_error += error * error;
      squared_size += expected[i] * expected[i];
    }
    const double error = exact() ? largest : std::sqrt(squared_error / squared_size);
    rows_.push_back({std::isnan(squared_error) ? INFINITY : error, position});
  }

  void Judge() {
    std::vector<Row> rows = std::exchange(rows_, {});
    if (rows.empty()) return Expect(false, "no logits came back");
    const double tolerance = exact() ? kExactTolerance : kFastTolerance;
    const auto wrong = [&](Row row) { return row.error > tolerance; };
    const auto first = std::find_if(rows.begin(), rows.end(), wrong);
    const int first_position = first == rows.end() ? -1 : first->position;
    std::sort(rows.begin(), rows.end(), [](Row a, Row b) { return a.error < b.error; });
    const double error = (!exact() && test_.model.has_experts() ? rows[rows.size() / 2] : rows.back()).error;
    verdict_.error = std::max(verdict_.error, error);
    Expect(error <= tolerance,
           absl::StrFormat("error %.2g > %g in %d of %d rows, first at position %d", error, tolerance,
                           std::count_if(rows.begin(), rows.end(), wrong), rows.size(), first_position));
  }

  absl::StatusOr<Prediction> DecodeOne(int sequence, Token token, int candidates) {
    ASSIGN_OR_RETURN(std::vector<Prediction> predictions, engine_.Decode({{sequence, token}}, candidates));
    return std::move(predictions.at(0));
  }

  // These two bring `sequence` up to `end` tokens of `text`.
  absl::Status DecodeTo(int sequence, const KnownText& text, int end) {
    for (int position = engine_.Length(sequence); position < end; ++position) {
      ASSIGN_OR_RETURN(const Prediction next, DecodeOne(sequence, text.tokens[position], Engine::kAllLogits));
      Compare(next.logits, text, position);
    }
    Expect(engine_.Length(sequence) == end, "wrong Length after Decode");
    return absl::OkStatus();
  }
  absl::Status PrefillTo(int sequence, const KnownText& text, int end) {
    ASSIGN_OR_RETURN(
        const Prediction next,
        engine_.Prefill(sequence, text.Range(engine_.Length(sequence), end), Engine::kAllLogits));
    Compare(next.logits, text, end - 1);
    Expect(engine_.Length(sequence) == end, "wrong Length after Prefill");
    return absl::OkStatus();
  }

  absl::Status DecodeFromEmpty() { return DecodeTo(0, main_, 12); }

  absl::Status PrefillAll() {
    int position = 0;
    RETURN_IF_ERROR(engine_.PrefillAll(1, main_.tokens, [&](absl::Span<const float> logits) {
      Compare(logits, main_, position++);
      return absl::OkStatus();
    }));
    Expect(position == test_.tokens && engine_.Length(1) == test_.tokens, "not one row per token");
    return absl::OkStatus();
  }

  // Decode and Prefill in turn up to the end of the context: for logits, again, and then for candidates.
  absl::Status MixedAndRepeated() {
    const int all = test_.tokens;
    const std::vector<int> ends = {1, 3, 4, all - 6, all - 5, all - 4, all - 3, all - 1, all};
    constexpr int kCounts[] = {1, 40, Engine::kMaxCandidates, 2};
    std::vector<std::vector<float>> first;
    for (int pass = 0; pass < 3; ++pass) {
      engine_.Truncate(0, 0);
      for (size_t step = 0; step < ends.size(); ++step) {
        const absl::Span<const Token> tokens = main_.Range(step == 0 ? 0 : ends[step - 1], ends[step]);
        const int count = pass == 2 ? kCounts[step % 4] : Engine::kAllLogits;
        const bool decode = tokens.size() == 1 && step != 5;  // One token goes through Prefill too.
        ASSIGN_OR_RETURN(const Prediction next,
                         decode ? DecodeOne(0, tokens[0], count) : engine_.Prefill(0, tokens, count));
        if (pass == 0) {
          Compare(next.logits, main_, ends[step] - 1);
          first.push_back(next.logits);
        } else if (pass == 1) {
          Expect(next.logits == first[step], "a repeat gives other bits");
        } else {
          Expect(AreTopOf(next.candidates, count, first[step]), "candidates are not the top of the logits");
        }
      }
    }
    Expect(!DecodeOne(0, 1, 1).ok() && !engine_.Prefill(0, {1}, 1).ok() && engine_.Length(0) == all,
           "a full context took another token");
    return absl::OkStatus();
  }

  // Sequences with different texts and lengths, in batches of changing size and order. The reference
  // decodes each alone. Sequence 0 starts empty.
  absl::Status Batch() {
    const auto text_of = [&](int sequence) -> const KnownText& { return sequence % 2 == 0 ? main_ : short_; };
    for (int sequence = 1; sequence < test_.sequences; ++sequence) {
      RETURN_IF_ERROR(PrefillTo(sequence, text_of(sequence), kSharedPrefix + 1 + sequence % 5));
    }
    for (int step = 0; step < 6; ++step) {
      std::vector<Engine::Next> batch;
      for (int i = 0; i < (step % 3 == 1 ? 2 : test_.sequences); ++i) {
        const int sequence = (test_.sequences - 1 - i + step) % test_.sequences;
        batch.push_back({sequence, text_of(sequence).tokens[engine_.Length(sequence)]});
      }
      const int count = step == 3 ? 5 : Engine::kAllLogits;
      ASSIGN_OR_RETURN(const std::vector<Prediction> next, engine_.Decode(batch, count));
      for (size_t i = 0; i < batch.size(); ++i) {
        const KnownText& text = text_of(batch[i].sequence);
        const int position = engine_.Length(batch[i].sequence) - 1;
        if (count == Engine::kAllLogits) {
          Compare(next.at(i).logits, text, position);
        } else if (exact()) {
          const std::vector<double>& expected = text.logits.at(position);
          const double best = *std::max_element(expected.begin(), expected.end());
          const std::vector<Candidate>& found = next.at(i).candidates;
          Expect(found.size() == 5 && std::abs(found[0].logit - best) <= kExactTolerance &&
                     best - expected.at(found[0].token) <= 2 * kExactTolerance,
                 "wrong candidates");
        }
      }
    }
    return absl::OkStatus();
  }

  // Steps that mix single tokens and runs, with every kind of output; the last is longer than a chunk.
  absl::Status Runs() {
    using Predict = Engine::Predict;
    const KnownText* texts[] = {&short_, &main_, &main_};
    constexpr Predict kPredicts[] = {Predict::kAfterEach, Predict::kAfterLast, Predict::kNothing,
                                     Predict::kAfterLast};
    const int counts[][3] = {{3, 1, 2}, {1, 5, 1}, {2, 1, 1}, {1, 1, 6}, {9, test_.tokens - 8, 1}};
    for (size_t step = 0; step < std::size(counts); ++step) {
      std::vector<Engine::Run> runs;
      std::vector<std::pair<size_t, int>> due;  // Each prediction's run and position.
      for (int sequence = 0; sequence < 3; ++sequence) {
        const int begin = engine_.Length(sequence);
        const int end = begin + counts[step][sequence];
        const Predict predict = kPredicts[(step + sequence) % 4];
        runs.push_back({sequence, texts[sequence]->Range(begin, end), predict, Engine::kAllLogits});
        for (int at = predict == Predict::kAfterEach ? begin : end - 1;
             at < end && predict != Predict::kNothing; ++at)
          due.emplace_back(sequence, at);
      }
      size_t next = 0;
      RETURN_IF_ERROR(engine_.Step(runs, [&](size_t run, const Prediction& prediction) {
        if (next == due.size() || due[next].first != run) return absl::InternalError("an unasked prediction");
        Compare(prediction.logits, *texts[run], due[next++].second);
        return absl::OkStatus();
      }));
      Expect(next == due.size(), "a prediction is missing");
    }
    return DecodeTo(2, main_, 13);
  }

  absl::Status Truncate() {
    RETURN_IF_ERROR(PrefillTo(0, main_, 15));
    RETURN_IF_ERROR(PrefillTo(1, main_, 11));
    Expect(engine_.Truncate(0, 15) == 15 && engine_.Truncate(0, 16) == 15, "lost tokens that could stay");
    RETURN_IF_ERROR(DecodeTo(0, main_, 17));
    const int kept = test_.model.hybrid() ? 0 : kSharedPrefix;
    Expect(engine_.Truncate(0, kSharedPrefix) == kept && engine_.Length(0) == kept, "wrong length left");
    RETURN_IF_ERROR(PrefillTo(0, short_, 10));
    RETURN_IF_ERROR(DecodeTo(0, short_, 13));
    return DecodeTo(1, main_, 13);  // Its neighbour is untouched.
  }

  absl::Status Refusals() {
    RETURN_IF_ERROR(PrefillTo(0, main_, 5));
    const auto refused = [&](const char* what, const absl::Status& status) {
      Expect(!status.ok(), std::string("accepted ") + what);
      Expect(engine_.Length(0) == 5 && engine_.Length(1) == 0, std::string("changed by ") + what);
    };
    const Token beyond = test_.model.vocabulary;
    std::vector<Token> late_fault(test_.chunk + 1, 1);  // The first chunk is sound.
    late_fault.back() = beyond;
    const auto ignore = [](absl::Span<const float>) { return absl::OkStatus(); };
    refused("a bad token in Prefill", engine_.Prefill(0, late_fault, 1).status());
    refused("a bad token in PrefillAll", engine_.PrefillAll(0, late_fault, ignore));
    refused("a bad token in a batch", engine_.Decode({{0, 1}, {1, beyond}}, 1).status());
    refused("a negative token", engine_.Decode({{0, -1}}, 1).status());
    refused("one token too many", engine_.Prefill(0, std::vector<Token>(test_.tokens - 4, 1), 1).status());
    refused("an empty prompt", engine_.Prefill(0, {}, 1).status());
    refused("a sequence twice", engine_.Decode({{0, 1}, {0, 2}}, 1).status());
    refused("a sequence too high", engine_.Decode({{0, 1}, {test_.sequences, 1}}, 1).status());
    refused("a negative sequence", engine_.Prefill(-1, {1}, 1).status());
    refused("too many candidates", engine_.Decode({{0, 1}}, Engine::kMaxCandidates + 1).status());
    refused("a negative count of candidates", engine_.Prefill(0, {1}, -1).status());
    return DecodeTo(0, main_, 10);
  }

  Engine& engine_;
  const EngineCase& test_;
  const KnownText& main_;
  const KnownText& short_;
  std::string check_;
  std::vector<Row> rows_;
  EngineVerdict verdict_;
};

}  // namespace

std::vector<const EngineCase*> EngineCases(absl::FunctionRef<bool(const EngineCase&)> wanted) {
  static const std::vector<EngineCase> all = MakeCases();
  std::vector<const EngineCase*> cases;
  for (const EngineCase& test : all) {
    if (wanted(test)) cases.push_back(&test);
  }
  return cases;
}

const EngineCase& EngineCaseNamed(const std::string& name) {
  return *EngineCases([&](const EngineCase& test) { return test.name == name; }).at(0);
}

const Checkpoint& CheckpointOf(const EngineCase& test) {
  static std::map<std::string, Checkpoint> cache;
  const auto [entry, is_new] = cache.try_emplace(test.name);
  if (is_new) entry->second = test.model.Build();
  return entry->second;
}

EngineVerdict CheckEngine(Engine& engine, const EngineCase& test) { return Checker(engine, test).Run(); }

}  // namespace tandem

// ProjectOp and the two halves of a mixture of experts.
#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/kernels/op_test.h"

namespace tandem {
namespace {

using naive::Expected;
using naive::Floats;
using naive::RandomWeights;
using naive::Weights;

constexpr Input::Kind kKinds[] = {Input::kPlain, Input::kRmsNorm, Input::kSwiGlu, Input::kGatedHeadNorm};
constexpr const char* kKindNames[] = {"plain", "rms", "swiglu", "gated-norm"};

std::string NameOf(const Weights& weights) {
  return absl::StrFormat("%s %dx%d", std::string(InfoOf(weights.shape.type).name), weights.shape.rows,
                         weights.shape.cols);
}

// Rows differ in size, and eps is large enough to matter.
struct HostInput {
  HostInput(naive::Random& random, Input::Kind kind, size_t rows, int cols, int head_dim = 32)
      : x(random.Bell(rows * cols)), kind(kind), head_dim(kind == Input::kGatedHeadNorm ? head_dim : 0) {
    for (size_t i = 0; i < x.size(); ++i) x[i] *= static_cast<float>(1 + i / cols % 3) / 2;
    if (kind == Input::kSwiGlu || kind == Input::kGatedHeadNorm) gate = random.Bell(rows * cols, 2);
    if (kind == Input::kRmsNorm) weight = random.Uniform(cols, 0.5F, 1.5F);
    if (kind == Input::kGatedHeadNorm) weight = random.Uniform(head_dim, 0.5F, 1.5F);
  }

  Input At(const float* x_at, const float* gate_at, const float* weight_at) const {
    return {kind, x_at, gate_at, weight_at, 0.01F, head_dim};
  }
  naive::Doubles Row(size_t row, int cols) const {
    return naive::InputRow(At(x.data(), gate.data(), weight.data()), row, cols);
  }

  Floats x, gate, weight;
  Input::Kind kind;
  int head_dim;
};

struct ProjectCase {
  std::vector<const Weights*> matrices;
  Input::Kind kind = Input::kPlain;
  bool bias = false;  // On all targets but the second.
  bool accumulate = false;
  int head_dim = 32;
  std::vector<float> magnitudes = {};  // Of the rows' inputs, in turn.
};

struct ExpertsCase {
  int experts;
  int used;
  int hidden;
  int routed_width;
  int shared_width;
  DType types[4];  // Of gate, up, shared gate and shared up; down takes the second and fourth.
  bool biases = false;
  std::vector<float> magnitudes = {};  // Of the down's inputs, in turn.
};

void Magnify(Floats& rows, size_t width, const std::vector<float>& magnitudes) {
  for (size_t i = 0; i < rows.size() && !magnitudes.empty(); ++i)
    rows[i] *= magnitudes[i / width % magnitudes.size()];
}

std::string NameOf(const ExpertsCase& c, const Batch& batch) {
  std::string types;
  for (const DType type : c.types) types += " " + std::string(InfoOf(type).name);
  return absl::StrFormat("%d of %d, hidden %d, widths %d+%d,%s%s, %s", c.used, c.experts, c.hidden,
                         c.routed_width, c.shared_width, types, c.biases ? " +biases" : "", batch.Name());
}

// `biases` is [experts][width], or empty.
void AddBias(const Floats& biases, size_t expert, size_t width, double factor, Expected& want, size_t at) {
  for (size_t i = 0; i < width && !biases.empty(); ++i) {
    const double term = factor * biases[expert * width + i];
    want.values[at + i] += term;
    want.tolerances[at + i] += 2e-6 * std::abs(term);
  }
}

// One expert is chosen by nearly every row. In a third of the rows logits are whole numbers, which tie, and
// in another those ties are broken by the last few bits.
Floats RouterLogits(naive::Random& random, size_t rows, int experts) {
  Floats logits = random.Bell(rows * experts);
  uint64_t style = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (i % experts == 0) style = random.Next() % 3;
    if (i % experts == 5) logits[i] += 3;
    if (style > 0) logits[i] = std::floor(logits[i]);
    if (style > 1) logits[i] *= 1 + static_cast<float>(random.Next() % 300) * 0x1p-23F;
  }
  return logits;
}

class MatrixOpTest : public OpTest {
 protected:
  Input Upload(const HostInput& input) {
    return input.At(Constant(input.x), Constant(input.gate), Constant(input.weight));
  }

  void CheckProject(const ProjectCase& c, const Batch& batch) {
    BeginCase(absl::StrFormat("%s%s%s, %s", kKindNames[c.kind], c.bias ? " +bias" : "",
                              c.accumulate ? " accumulate" : "", batch.Name()));
    const int cols = c.matrices[0]->shape.cols;
    HostInput input(random(), c.kind, batch.size(), cols, c.head_dim);
    Magnify(input.x, cols, c.magnitudes);
    ProjectOp op;
    op.input = Upload(input);
    op.accumulate = c.accumulate;
    std::vector<Expected> wants;
    for (const Weights* weights : c.matrices) {
      const size_t width = weights->shape.rows;
      const size_t count = batch.size() * width;
      const Floats bias = random().Bell(c.bias && op.target_count != 1 ? width : 0);
      const Floats before = c.accumulate ? random().Bell(count) : Floats(count);
      op.targets[op.target_count++] = {Load(*weights), Constant(bias),
                                       c.accumulate ? Variable(before) : Poisoned(count)};
      Expected& want = wants.emplace_back(before);
      for (size_t row = 0; row < batch.size(); ++row) {
        AddBias(bias, 0, width, 1, want, row * width);
        naive::AddProduct(*weights, 0, input.Row(row, cols), 1, fast(), want, row * width);
      }
    }
    Execute(op, batch);
    for (int i = 0; i < op.target_count; ++i) Expect(NameOf(*c.matrices[i]), op.targets[i].out, wants[i]);
  }

  void CheckExpertsUp(const ExpertsCase& c, const Batch& batch) {
    BeginCase(NameOf(c, batch));
    const size_t rows = batch.size();
    const HostInput input(random(), Input::kRmsNorm, rows, c.hidden);
    const Floats logits = RouterLogits(random(), rows, c.experts);
    const std::vector<ExpertChoice> choices = naive::ChooseExperts(logits, c.experts, c.used);
    ExpertsUpOp op;
    op.input = Upload(input);
    op.router_logits = Constant(logits);
    op.used = c.used;
    op.choices = Poisoned<ExpertChoice>(choices.size());

    Matrix* const matrices[] = {&op.gate, &op.up, &op.shared_gate, &op.shared_up};
    float** const outs[] = {&op.gate_out, &op.up_out, &op.shared_gate_out, &op.shared_up_out};
    std::vector<Expected> wants;
    for (int i = 0; i < 4; ++i) {
      const bool routed = i < 2;
      const int width = routed ? c.routed_width : c.shared_width;
      const size_t slots = routed ? c.used : 1;
      const Weights& weights = RandomWeights(c.types[i], width, c.hidden, routed ? c.experts : 1, i);
      *matrices[i] = Load(weights);
      *outs[i] = Poisoned(rows * slots * width);
      const Floats biases = random().Bell(routed && c.biases ? c.experts * width : 0);
      if (routed) (i == 0 ? op.gate_bias : op.up_bias) = Constant(biases);
      Expected& want = wants.emplace_back(rows * slots * width);
      for (size_t row = 0; row < rows; ++row) {
        const naive::Doubles x = input.Row(row, c.hidden);
        for (size_t at = row * slots; at < (row + 1) * slots; ++at) {
          naive::AddProduct(weights, routed ? choices[at].expert : 0, x, 1, fast(), want, at * width);
          AddBias(biases, choices[at].expert, width, 1, want, at * width);
        }
      }
    }
    Execute(op, batch);
    ExpectChoices(Read(op.choices, choices.size()), choices);
    const char* const names[] = {"gate", "up", "shared gate", "shared up"};
    for (int i = 0; i < 4; ++i) Expect(names[i], *outs[i], wants[i]);
  }

  void ExpectChoices(const std::vector<ExpertChoice>& got, const std::vector<ExpertChoice>& want) {
    for (size_t i = 0; i < want.size(); ++i) {
      if (got[i].expert == want[i].expert && std::abs(got[i].weight - want[i].weight) <= 2e-6F) continue;
      Fail(absl::StrFormat("choice [%d] got expert %d at %.7g, want %d at %.7g", i, got[i].expert,
                           got[i].weight, want[i].expert, want[i].weight));
      return;
    }
  }

  void CheckExpertsDown(const ExpertsCase& c, const Batch& batch, bool accumulate) {
    BeginCase(NameOf(c, batch) + (accumulate ? ", accumulate" : ""));
    const size_t rows = batch.size();
    const std::vector<ExpertChoice> choices =
        naive::ChooseExperts(RouterLogits(random(), rows, c.experts), c.experts, c.used);
    const Weights& down = RandomWeights(c.types[1], c.hidden, c.routed_width, c.experts);
    const Weights& shared_down = RandomWeights(c.types[3], c.hidden, c.shared_width, 1, 1);
    HostInput routed(random(), Input::kSwiGlu, choices.size(), c.routed_width);
    HostInput shared(random(), Input::kSwiGlu, rows, c.shared_width);
    Magnify(routed.x, c.routed_width, c.magnitudes);
    Magnify(shared.x, c.shared_width, c.magnitudes);
    const Floats shared_logits = random().Bell(c.shared_width > 0 ? rows : 0);
    const Floats before = accumulate ? random().Bell(rows * c.hidden) : Floats(rows * c.hidden);
    const Floats biases = random().Bell(c.biases ? c.experts * c.hidden : 0);
    ExpertsDownOp op;
    op.bias = Constant(biases);
    op.choices = Constant(choices);
    op.used = c.used;
    op.down = Load(down);
    op.shared_down = Load(shared_down);
    op.gate = Constant(routed.gate);
    op.up = Constant(routed.x);
    op.shared_gate = Constant(shared.gate);
    op.shared_up = Constant(shared.x);
    op.shared_logit = Constant(shared_logits);
    op.out = accumulate ? Variable(before) : Poisoned(before.size());
    op.accumulate = accumulate;
    Execute(op, batch);

    Expected want(before);
    for (size_t i = 0; i < choices.size(); ++i) {
      naive::AddProduct(down, choices[i].expert, routed.Row(i, c.routed_width), choices[i].weight, fast(),
                        want, i / c.used * c.hidden);
      AddBias(biases, choices[i].expert, c.hidden, choices[i].weight, want, i / c.used * c.hidden);
    }
    for (size_t row = 0; row < shared_logits.size(); ++row) {
      naive::AddProduct(shared_down, 0, shared.Row(row, c.shared_width), naive::Sigmoid(shared_logits[row]),
                        fast(), want, row * c.hidden);
    }
    Expect("out", op.out, want);
  }
};

INSTANTIATE_TEST_SUITE_P(All, MatrixOpTest, testing::ValuesIn(AllDevices()),
                         testing::PrintToStringParamName());

TEST_P(MatrixOpTest, ProjectEveryTypeAndInput) {
  for (const DTypeInfo& info : kDTypes) {
    const Weights& weights = RandomWeights(info.type, 37, info.block_weights == 256 ? 768 : 576);
    for (const Input::Kind kind : kKinds) {
      for (const Batch& batch : Batch::Assorted()) CheckProject({{&weights}, kind}, batch);
    }
  }
}

TEST_P(MatrixOpTest, ProjectOddShapes) {
  for (const DTypeInfo& info : kDTypes) {
    for (const auto& [rows, blocks] :
         {std::pair(1, 1), std::pair(3, 7), std::pair(130, 3), std::pair(9, 67)}) {
      const Weights& weights = RandomWeights(info.type, rows, blocks * info.block_weights);
      for (const Batch& batch : {Batch::Decode({0}), Batch::Decode({4, 0, 9}), Batch::Prefill(67)}) {
        CheckProject({{&weights}, rows == 9 || rows == 1 ? Input::kSwiGlu : Input::kRmsNorm}, batch);
      }
    }
  }
}

TEST_P(MatrixOpTest, ProjectWideInputs) {
  for (const DTypeInfo& info : kDTypes) {
    for (const Batch& batch : {Batch::Decode({0}), Batch::Decode({4, 0, 9}), Batch::Prefill(65)}) {
      CheckProject({{&RandomWeights(info.type, 19, 17408)}, Input::kPlain}, batch);
      CheckProject({{&RandomWeights(info.type, 19, 17408)}, Input::kSwiGlu}, batch);
      CheckProject({{&RandomWeights(info.type, 19, 8192)}, Input::kRmsNorm}, batch);
      CheckProject({{&RandomWeights(info.type, 19, 6144)}, Input::kGatedHeadNorm, false, false, 128}, batch);
    }
  }
}

TEST_P(MatrixOpTest, ProjectTallMatrix) {
  for (const DTypeInfo& info : kDTypes) {
    const Weights& weights = RandomWeights(info.type, 20000, std::max(64, info.block_weights));
    CheckProject({{&weights}, Input::kRmsNorm}, Batch::Decode({0}));
    CheckProject({{&weights}, Input::kRmsNorm}, Batch::Prefill(2));
  }
}

TEST_P(MatrixOpTest, ProjectMixedTypesWithBiasAndAccumulate) {
  constexpr int kRows[] = {100, 8, 33, 1};
  for (size_t first = 0; first < std::size(kDTypes); ++first) {
    ProjectCase c = {{}, kKinds[first % 4], first % 3 != 0, first % 2 == 0, 64};
    for (size_t i = 0; i < 4 - first % 3; ++i) {
      c.matrices.push_back(&RandomWeights(kDTypes[(first + 4 * i) % std::size(kDTypes)].type, kRows[i], 512));
    }
    for (const Batch& batch : Batch::Assorted()) CheckProject(c, batch);
  }
}

TEST_P(MatrixOpTest, ProjectAccumulatesInEveryType) {
  for (const DTypeInfo& info : kDTypes) {
    for (const Batch& batch : Batch::Assorted()) {
      CheckProject({{&RandomWeights(info.type, 45, 256)}, Input::kPlain, batch.size() < 5, true}, batch);
    }
  }
}

// A GPU takes other kernels as rows are added, and for the tall matrix than for the others.
TEST_P(MatrixOpTest, ProjectManyRows) {
  if (!GetParam().cuda) GTEST_SKIP() << "it is about how a GPU shares out the work";
  for (size_t first = 0; first < std::size(kDTypes); ++first) {
    const auto weights = [&](size_t turn, int rows) {
      return &RandomWeights(kDTypes[(first + turn) % std::size(kDTypes)].type, rows, 256);
    };
    const ProjectCase c = {
        {weights(0, 1030), weights(5, 40)}, kKinds[first % 4], first % 3 != 0, first % 2 == 0};
    CheckProject(c, Batch::Prefill(385));
  }
  for (const int rows : {17, 49, 100})
    CheckProject({{&RandomWeights(DType::kQ3_K, 9000, 1024)}, Input::kRmsNorm, true, true},
                 Batch::Prefill(rows));
}

// Few tiles of many columns, whose last split is short.
TEST_P(MatrixOpTest, ProjectWithItsColumnsSplit) {
  if (!GetParam().cuda) GTEST_SKIP() << "it is about how a GPU shares out the work";
  for (const int rows : {8, 16, 18, 32, 49, 130}) {
    const Weights& weights = RandomWeights(rows % 16 == 0 ? DType::kQ3_K : DType::kIQ4_XS, 270, 37 * 256);
    CheckProject({{&weights}, Input::kSwiGlu, rows > 8, rows != 32}, Batch::Prefill(rows));
  }
}

// Halves reach neither so high nor so low.
TEST_P(MatrixOpTest, ProjectHugeAndTinyInputsSideBySide) {
  for (const int rows : {1, 5, 9, 70, 390}) {
    for (const bool accumulate : {false, true}) {
      const Weights& weights = RandomWeights(DType::kQ4_K, rows > 100 ? 1024 : 50, 256);
      CheckProject({{&weights}, Input::kPlain, accumulate, accumulate, 32, {1e6F, 1, 1e-7F, 3e4F, 0}},
                   Batch::Prefill(rows));
    }
  }
}

// Each type takes each role once.
std::vector<ExpertsCase> EveryType(int hidden, int routed_width, int shared_width) {
  std::vector<ExpertsCase> cases;
  for (size_t first = 0; first < std::size(kDTypes); ++first) {
    ExpertsCase& c =
        cases.emplace_back(ExpertsCase{16, 4, hidden, routed_width, shared_width, {}, first % 3 == 1});
    for (size_t i = 0; i < 4; ++i) c.types[i] = kDTypes[(first + 2 * i) % std::size(kDTypes)].type;
  }
  return cases;
}

constexpr DType kQ3 = DType::kQ3_K;
constexpr DType kQ8 = DType::kQ8_0;

TEST_P(MatrixOpTest, ExpertsUp) {
  std::vector<ExpertsCase> cases = EveryType(256, 20, 35);
  cases.push_back({256, 8, 512, 16, 16, {kQ3, kQ3, kQ3, kQ3}});
  cases.push_back({16, 4, 96, 64, 0, {kQ8, kQ8, kQ8, kQ8}, /*biases=*/true});
  cases.push_back({16, 4, 256, 0, 32, {kQ3, kQ3, kQ8, kQ3}});
  cases.push_back({6, 6, 256, 0, 0, {kQ3, kQ3, kQ3, kQ3}});
  for (const int experts : {17, 260, 1024}) cases.push_back({experts, 16, 32, 2, 0, {kQ8, kQ8, kQ8, kQ8}});
  for (const ExpertsCase& c : cases) {
    for (const Batch& batch : Batch::Assorted()) CheckExpertsUp(c, batch);
  }
}

TEST_P(MatrixOpTest, ExpertsDown) {
  std::vector<ExpertsCase> cases = EveryType(27, 256, 512);
  cases.push_back({256, 8, 32, 512, 512, {kQ3, kQ3, kQ3, kQ3}});
  cases.push_back({16, 9, 100, 96, 0, {kQ8, kQ8, kQ8, kQ8}, /*biases=*/true});
  cases.push_back({16, 4, 100, 0, 64, {kQ3, kQ3, kQ8, kQ8}});
  cases.push_back({16, 4, 100, 0, 0, {kQ3, kQ3, kQ3, kQ3}});
  cases.push_back({6, 1, 33, 21, 10, {kQ3, DType::kF32, kQ3, DType::kF16}});
  bool accumulate = false;
  for (const ExpertsCase& c : cases) {
    for (const Batch& batch : Batch::Assorted()) CheckExpertsDown(c, batch, accumulate = !accumulate);
  }
}

TEST_P(MatrixOpTest, ExpertsDownHugeAndTinyInputsSideBySide) {
  for (const int used : {1, 4}) {
    const ExpertsCase c = {16, used, 50, 256, 256, {kQ3, kQ3, kQ8, kQ8}, false, {1e6F, 1, 1e-7F, 3e4F, 0}};
    for (const int rows : {1, 2, 5, 9, 70}) CheckExpertsDown(c, Batch::Prefill(rows), /*accumulate=*/false);
  }
}

// Enough tokens for each expert that a GPU takes them in its largest batches, and several.
TEST_P(MatrixOpTest, ExpertsOfManyRows) {
  if (!GetParam().cuda) GTEST_SKIP() << "it is about how a GPU shares out the work";
  for (const DTypeInfo& info : kDTypes) {
    CheckExpertsUp({64, 8, 256, 272, 40, {info.type, info.type, kQ8, kQ3}}, Batch::Prefill(130));
    CheckExpertsDown({64, 8, 540, 256, 512, {kQ3, info.type, kQ3, kQ8}}, Batch::Prefill(130), true);
  }
}

// A backend may let these overlap, and guess at what the one before will give. Another router's logits are
// the bait.
TEST_P(MatrixOpTest, AnExpertLayerGivesTheSameBitsQueuedAtOnceAsOpByOp) {
  constexpr int kHidden = 512, kWidth = 32, kUsed = 4;
  for (const int experts : {24, 256}) {
    BeginCase(absl::StrFormat("%d experts", experts));
    const Matrix router = Load(RandomWeights(DType::kF32, experts, kHidden));
    const Matrix raising = Load(RandomWeights(kQ3, kWidth, kHidden, experts));
    const Matrix lowering = Load(RandomWeights(kQ8, kHidden, kWidth, experts));
    const Batch batches[] = {Batch::Decode({0}), Batch::Decode({0}), Batch::Decode({0, 0, 0})};
    for (const Batch& batch : batches) {
      for (const bool baited : {false, true}) {
        const size_t rows = batch.size();
        const auto route = [&] {
          ProjectOp op;
          op.input = Upload(HostInput(random(), Input::kRmsNorm, rows, kHidden));
          op.targets[op.target_count++] = {router, nullptr, Poisoned(rows * experts)};
          return op;
        };
        const ProjectOp routing = route();
        ExpertsUpOp up;
        up.input = routing.input;
        up.router_logits = routing.targets[0].out;
        up.gate = up.up = raising;
        ExpertsDownOp down;
        down.down = lowering;
        down.used = up.used = kUsed;
        down.choices = up.choices = Poisoned<ExpertChoice>(rows * kUsed);
        down.gate = up.gate_out = Poisoned(rows * kUsed * kWidth);
        down.up = up.up_out = Poisoned(rows * kUsed * kWidth);
        down.out = Poisoned(rows * kHidden);
        std::vector<Op> ops = {routing, up, down};
        if (baited) ops.insert(ops.begin(), route());

        ExecuteAll(ops, batch);
        const Floats at_once = Read(down.out, rows * kHidden);
        ExpectChoices(Read(up.choices, rows * kUsed),
                      naive::ChooseExperts(Read(up.router_logits, rows * experts), experts, kUsed));
        for (const Op& op : ops) Execute(op, batch);
        EXPECT_EQ(at_once, Read(down.out, rows * kHidden)) << experts << " experts, " << batch.Name();
      }
    }
  }
}

// A model that has overflowed must not send a kernel outside its matrices.
TEST_P(MatrixOpTest, ExpertsUpChoosesRealExpertsWhenLogitsAreNotNumbers) {
  for (const Batch& batch : {Batch::Decode({0}), Batch::Prefill(5), Batch::Prefill(65)}) {
    BeginCase(batch.Name());
    const size_t count = batch.size() * 4;
    ExpertsUpOp op;
    op.input = Upload(HostInput(random(), Input::kRmsNorm, batch.size(), 256));
    op.router_logits = Constant(Floats(batch.size() * 16, std::nanf("")));
    op.used = 4;
    op.gate = op.up = Load(RandomWeights(kQ3, 16, 256, 16));
    op.choices = Poisoned<ExpertChoice>(count);
    op.gate_out = Poisoned(count * 16);
    op.up_out = Poisoned(count * 16);
    Execute(op, batch);
    for (const ExpertChoice& choice : Read(op.choices, count)) {
      if (choice.expert < 0 || choice.expert >= 16) Fail(absl::StrFormat("chose expert %d", choice.expert));
    }
  }
}

}  // namespace
}  // namespace tandem

// Each row of a decode step has the bits that it has alone, whichever rows share its weights. Under fast math
// a GPU keeps to that in the float matvec. On tensor cores, the matvec gives a row the bits that it has
// beside one other. Those, and the sums of tiles, differ from a single row's by their rounding.
#include <algorithm>
#include <cmath>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cuda/method.h"
#include "tests/kernels/op_test.h"

namespace tandem {
namespace {

using naive::Floats;
using naive::RandomWeights;

// Of the largest result: a step of a half, and 16 of a float.
constexpr float kTensorCoreBound = 0x1p-10F;
constexpr float kFloatBound = 0x1p-19F;

struct Experts {
  DType type;
  DType shared_type;
  int hidden, routed, shared;
  int count, used;
};

class BatchTest : public OpTest {
 protected:
  void CheckProject(DType type, int rows, int cols, Input::Kind kind, int sequences) {
    BeginCase(absl::StrFormat("%s %dx%d, input kind %d, %d rows", std::string(InfoOf(type).name), rows, cols,
                              kind, sequences));
    ProjectOp op;
    op.input = {kind, Bell(sequences, cols), Bell(sequences, cols), Bell(1, cols), 0.01F, 32};
    op.accumulate = true;
    op.targets[op.target_count++] = {Load(RandomWeights(type, rows, cols)), Bell(1, rows)};
    Compare(op, sequences, {{&op.targets[0].out, rows}}, {{&op.input.x, cols}, {&op.input.gate, cols}},
            [] {});
  }

  void CheckExperts(const Experts& e, int sequences) {
    BeginCase(absl::StrFormat("%s and %s, %d of %d, hidden %d, widths %d+%d, %d rows",
                              std::string(InfoOf(e.type).name), std::string(InfoOf(e.shared_type).name),
                              e.used, e.count, e.hidden, e.routed, e.shared, sequences));
    const int routed = e.used * e.routed;
    const Floats logits = random().Bell(static_cast<size_t>(sequences) * e.count);
    ExpertsUpOp up;
    up.input = {Input::kRmsNorm, Bell(sequences, e.hidden), nullptr, Bell(1, e.hidden), 0.01F};
    up.router_logits = Constant(logits);
    up.used = e.used;
    up.choices = Poisoned<ExpertChoice>(static_cast<size_t>(sequences) * e.used);
    up.gate = Load(RandomWeights(e.type, e.routed, e.hidden, e.count, 0));
    up.up = Load(RandomWeights(e.type, e.routed, e.hidden, e.count, 1));
    up.shared_gate = Load(RandomWeights(e.shared_type, e.shared, e.hidden, 1, 2));
    up.shared_up = Load(RandomWeights(e.shared_type, e.shared, e.hidden, 1, 3));
    Compare(up, sequences,
            {{&up.gate_out, routed},
             {&up.up_out, routed},
             {&up.shared_gate_out, e.shared},
             {&up.shared_up_out, e.shared}},
            {{&up.input.x, e.hidden}, {&up.router_logits, e.count}}, [] {});

    ExpertsDownOp down;
    down.choices = Constant(naive::ChooseExperts(logits, e.count, e.used));
    down.used = e.used;
    down.down = Load(RandomWeights(e.type, e.hidden, e.routed, e.count, 4));
    down.shared_down = Load(RandomWeights(e.shared_type, e.hidden, e.shared, 1, 5));
    down.gate = Bell(sequences, routed);
    down.up = Bell(sequences, routed);
    down.shared_gate = Bell(sequences, e.shared);
    down.shared_up = Bell(sequences, e.shared);
    down.shared_logit = Bell(sequences, 1);
    down.accumulate = true;
    Compare(down, sequences, {{&down.out, e.hidden}},
            {{&down.gate, routed},
             {&down.up, routed},
             {&down.shared_gate, e.shared},
             {&down.shared_up, e.shared},
             {&down.shared_logit, 1}},
            [&] { down.choices += e.used; });
  }

 private:
  // A pointer in the op, to rows of `width`.
  template <typename Float>
  struct Rows {
    Float** first;
    int width;
  };

  const float* Bell(size_t rows, int width) { return Constant(random().Bell(rows * width)); }

  template <typename AnyOp>
  cuda::Method MethodOf(const AnyOp& op, int sequences) const {
    if (!GetParam().cuda || !fast()) return cuda::Method::kMatVec;
    const auto die = cuda::Arithmetic::Of(backend().info());
    if constexpr (std::is_same_v<AnyOp, ProjectOp>) {
      if (cuda::ProjectParts(die, op, sequences).matvec.target_count > 0) return cuda::Method::kMatVec;
      return cuda::MethodFor(die, op.targets[0].matrix, sequences);
    } else {
      return cuda::MethodFor(die, op, sequences);
    }
  }

  // `next_row` moves on what the lists do not name.
  template <typename AnyOp, typename NextRow>
  void Compare(const AnyOp& op, int sequences, const std::vector<Rows<float>>& outputs,
               const std::vector<Rows<const float>>& inputs, NextRow next_row) {
    std::vector<Floats> before;
    for (const auto& output : outputs) {
      before.push_back(random().Bell(static_cast<size_t>(sequences) * output.width));
      *output.first = Variable(before.back());
    }
    Execute(op, Batch::Decode(std::vector<int>(sequences)));
    std::vector<Floats> together;
    for (size_t i = 0; i < outputs.size(); ++i) {
      together.push_back(Read(*outputs[i].first, before[i].size()));
      *outputs[i].first = Variable(before[i]);
    }
    if (together == before) Fail("the batch wrote nothing");
    const cuda::Method method = MethodOf(op, sequences);
    const bool half_matvec = method == cuda::Method::kMatVec && backend().info().tensor_cores;
    if (half_matvec) Execute(op, Batch::Decode({0, 0}));
    std::vector<const float*> alone;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Floats two = Read(*outputs[i].first, half_matvec ? 2 * outputs[i].width : 0);
      if (!std::equal(two.begin(), two.end(), together[i].begin())) Fail("two rows differ in a larger batch");
      alone.push_back(*outputs[i].first = Variable(before[i]));
    }
    for (int row = 0; row < sequences; ++row) {
      Execute(op, Batch::Decode({0}));
      for (const auto& input : inputs) *input.first += input.width;
      for (const auto& output : outputs) *output.first += output.width;
      next_row();
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Floats single = Read(alone[i], before[i].size());
      float largest = 0;
      for (const float value : single) largest = std::max(largest, std::abs(value));
      const float rounding = method == cuda::Method::kMatVec ? 0 : kFloatBound;
      const float bound = (half_matvec || UsesHalves(method) ? kTensorCoreBound : rounding) * largest;
      const auto agree = [&](float a, float b) { return std::abs(a - b) <= bound; };
      if (!std::equal(single.begin(), single.end(), together[i].begin(), agree))
        Fail(absl::StrFormat("output %d differs in a batch by more than %g", i, bound));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(All, BatchTest, testing::ValuesIn(AllDevices()), testing::PrintToStringParamName());

TEST_P(BatchTest, ProjectInEveryTypeAndSize) {
  int turn = 0;
  for (const DTypeInfo& info : kDTypes) {
    CheckProject(info.type, 37, 768, static_cast<Input::Kind>(turn % 4), 2 + turn % (kMaxBatchRows - 1));
    CheckProject(info.type, 150, 512, static_cast<Input::Kind>((turn + 1) % 4), 5);
    ++turn;
  }
  CheckProject(DType::kF32, 9, 301, Input::kRmsNorm, 3);
  for (const int sequences : {2, 3, 4}) {
    CheckProject(DType::kQ3_K, 700, 4608, Input::kRmsNorm, sequences);
    CheckExperts({DType::kQ3_K, DType::kQ8_0, 512, 256, 256, 9, 3}, sequences);
  }
}

// A backend may share these out otherwise.
TEST_P(BatchTest, ProjectWideAndTall) {
  CheckProject(DType::kQ3_K, 20, 9216, Input::kRmsNorm, kMaxBatchRows);
  CheckProject(DType::kQ4_K, 40, 512, Input::kSwiGlu, 4 * kMaxBatchRows);
  if (!GetParam().cuda) return;
  CheckProject(DType::kQ3_K, 80000, 2304, Input::kRmsNorm, 5);
  CheckProject(DType::kF16, 16390, 768, Input::kPlain, 11);
  CheckProject(DType::kQ4_K, 12000, 4096, Input::kSwiGlu, 3);
}

TEST_P(BatchTest, ARowThatIsNotANumberStaysSoAndSpoilsNoOther) {
  if (!GetParam().cuda) GTEST_SKIP() << "it is about the rounding for tensor cores";
  constexpr int kRows = 32;
  constexpr int kCols = 256;
  constexpr int kSequences = cuda::kFewDenseFloatRows + 1;
  BeginCase("SwiGLU, whose arithmetic makes the device's own NaN");
  Floats gate = random().Bell(size_t{kSequences} * kCols);
  gate[kCols + 7] = NAN;
  ProjectOp op;
  op.input = {Input::kSwiGlu, Constant(random().Bell(gate.size())), Constant(gate)};
  op.targets[op.target_count++] = {Load(RandomWeights(DType::kQ3_K, kRows, kCols)), nullptr,
                                   Variable(Floats(size_t{kSequences} * kRows))};
  for (const int sequences : {2, kSequences}) {
    Execute(op, Batch::Decode(std::vector<int>(sequences)));
    const Floats out = Read(op.targets[0].out, static_cast<size_t>(sequences) * kRows);
    for (int i = 0; i < sequences * kRows; ++i) EXPECT_EQ(std::isnan(out[i]), i / kRows == 1) << i;
  }
}

// With few experts, most are chosen by several rows; with as many as are used, by all.
TEST_P(BatchTest, RowsThatShareExperts) {
  int turn = 0;
  for (const DTypeInfo& info : kDTypes)
    CheckExperts({info.type, info.type, 512, 256, 512, 5, 2}, 2 + turn++ % (kMaxBatchRows - 1));
  CheckExperts({DType::kQ3_K, DType::kQ3_K, 256, 512, 256, 3, 3}, kMaxBatchRows);
  CheckExperts({DType::kQ3_K, DType::kQ8_0, 256, 256, 512, 6, 2}, 2 * kMaxBatchRows + 1);
  CheckExperts({DType::kQ4_K, DType::kQ8_0, 256, 256, 96, 6, 1}, 7);
  CheckExperts({DType::kQ8_0, DType::kF16, 96, 64, 50, 40, 16}, kMaxBatchRows);
  CheckExperts({DType::kQ8_0, DType::kQ8_0, 96, 64, 0, 5, 3}, 4);
  CheckExperts({DType::kQ8_0, DType::kQ8_0, 96, 0, 64, 5, 3}, 4);
  if (GetParam().cuda) CheckExperts({DType::kQ3_K, DType::kQ3_K, 2048, 512, 512, 24, 8}, 8);
}

}  // namespace
}  // namespace tandem

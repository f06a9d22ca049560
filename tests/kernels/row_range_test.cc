// Matrix::first_row and end_row: a range of a product has the whole product's bits, and nothing else changes.
#include <limits>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/base/half.h"
#include "tests/kernels/op_test.h"

namespace tandem {
namespace {

using naive::Floats;
using naive::RandomWeights;

constexpr int kCut = Matrix::kRowCut;
constexpr int kNoEnd = std::numeric_limits<int>::max();

// One matrix of an op and its results, `runs` times as many as it has rows.
struct Output {
  const char* name;
  Matrix* matrix;
  float** out;
  size_t runs;
};

struct Rows {
  int first;
  int end;
};

// Two ways to cut `rows` in two, a run from the middle, and the ways to name nothing. Of a short matrix,
// some more are empty.
std::vector<Rows> RangesOf(int rows) {
  const int most = rows * 7 / 10 / kCut * kCut;
  const int last = (rows - 1) / kCut * kCut;
  return {{0, most}, {most, kNoEnd}, {0, last},    {last, rows},  {kCut, 2 * kCut},
          {0, 0},    {kCut, kCut},   {rows, rows}, {rows, kNoEnd}};
}

class RowRangeTest : public OpTest {
 protected:
  // `op` is run whole, then with each range on all matrices, then with different ranges on them.
  template <typename AnyOp>
  void CheckRanges(AnyOp& op, const std::vector<Output>& outputs, const Batch& batch) {
    std::vector<Floats> before;
    before.reserve(outputs.size());
    for (const Output& output : outputs) before.push_back(random().Bell(output.runs * output.matrix->rows));
    const auto run = [&] {
      for (size_t i = 0; i < outputs.size(); ++i) *outputs[i].out = Variable(before[i]);
      RunAndReadChoices(op, batch);
      std::vector<Floats> results(outputs.size());
      for (size_t i = 0; i < outputs.size(); ++i) results[i] = Read(*outputs[i].out, before[i].size());
      return results;
    };
    const std::vector<Floats> whole = run();
    const std::vector<uint64_t> whole_choices = choices_;
    if (whole == before) Fail("the whole product wrote nothing");

    const size_t count = RangesOf(1).size();
    for (size_t turn = 0; turn < count + (outputs.size() > 1 ? 3 : 0); ++turn) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        // Neighbours stay alike in an ExpertsUpOp, where they are the gate and the up of one expert.
        const size_t shift = turn < count ? 0 : 5 * (std::is_same_v<AnyOp, ExpertsUpOp> ? i / 2 : i);
        const Rows rows = RangesOf(outputs[i].matrix->rows)[(turn * (turn < count ? 1 : 2) + shift) % count];
        outputs[i].matrix->first_row = rows.first;
        outputs[i].matrix->end_row = rows.end;
      }
      const std::vector<Floats> got = run();
      if (choices_ != whole_choices) return Fail(absl::StrFormat("other choices with range %d", turn));
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (!Matches(outputs[i], got[i], whole[i], before[i])) return;
      }
    }
  }

  void CheckProject(const std::vector<const naive::Weights*>& matrices, Input::Kind kind, bool accumulate,
                    const Batch& batch) {
    const Matrix& shape = matrices[0]->shape;
    BeginCase(absl::StrFormat("%s %dx%d, input kind %d%s, %s", std::string(InfoOf(shape.type).name),
                              shape.rows, shape.cols, kind, accumulate ? ", accumulate" : "", batch.Name()));
    ProjectOp op;
    op.input = RandomInput(kind, batch, shape.cols);
    op.accumulate = accumulate;
    std::vector<Output> outputs;
    for (const naive::Weights* weights : matrices) {
      ProjectOp::Target& target = op.targets[op.target_count++];
      target = {Load(*weights), accumulate ? nullptr : Bell(weights->shape.rows)};
      outputs.push_back({"target", &target.matrix, &target.out, batch.size()});
    }
    CheckRanges(op, outputs, batch);
  }

  void CheckExpertsUp(DType type, int hidden, int routed, int shared, const Batch& batch) {
    BeginCase(NameOf(type, hidden, routed, shared, batch));
    ExpertsUpOp op;
    op.input = RandomInput(Input::kRmsNorm, batch, hidden);
    op.router_logits = Bell(batch.size() * kExperts);
    op.used = kUsed;
    op.gate = Load(RandomWeights(type, routed, hidden, kExperts, 0));
    op.up = Load(RandomWeights(type, routed, hidden, kExperts, 1));
    op.shared_gate = Load(RandomWeights(type, shared, hidden, 1, 2));
    op.shared_up = Load(RandomWeights(type, shared, hidden, 1, 3));
    CheckRanges(op,
                {{"gate", &op.gate, &op.gate_out, batch.size() * kUsed},
                 {"up", &op.up, &op.up_out, batch.size() * kUsed},
                 {"shared gate", &op.shared_gate, &op.shared_gate_out, batch.size()},
                 {"shared up", &op.shared_up, &op.shared_up_out, batch.size()}},
                batch);
  }

  // Only `down` names the range, also for the shared expert.
  void CheckExpertsDown(DType type, int hidden, int routed, int shared, bool accumulate, const Batch& batch) {
    BeginCase(NameOf(type, hidden, routed, shared, batch) + (accumulate ? ", accumulate" : ""));
    ExpertsDownOp op;
    op.choices = Constant(naive::ChooseExperts(random().Bell(batch.size() * kExperts), kExperts, kUsed));
    op.used = kUsed;
    op.down = Load(RandomWeights(type, hidden, routed, kExperts));
    op.shared_down = Load(RandomWeights(type, hidden, shared, 1, 1));
    op.gate = Bell(batch.size() * kUsed * routed);
    op.up = Bell(batch.size() * kUsed * routed);
    op.shared_gate = Bell(batch.size() * shared);
    op.shared_up = Bell(batch.size() * shared);
    op.shared_logit = Bell(shared > 0 ? batch.size() : 0);
    op.accumulate = accumulate;
    CheckRanges(op, {{"out", &op.down, &op.out, batch.size()}}, batch);
  }

  static std::vector<Batch> Batches() { return {Batch::Decode({0}), Batch::Decode({4, 0, 9})}; }

 private:
  static constexpr int kExperts = 5;
  static constexpr int kUsed = 3;

  static std::string NameOf(DType type, int hidden, int routed, int shared, const Batch& batch) {
    return absl::StrFormat("%s, hidden %d, widths %d+%d, %s", std::string(InfoOf(type).name), hidden, routed,
                           shared, batch.Name());
  }

  const float* Bell(size_t count) { return Constant(random().Bell(count)); }

  Input RandomInput(Input::Kind kind, const Batch& batch, int cols) {
    return {kind, Bell(batch.size() * cols), Bell(batch.size() * cols), Bell(cols), 0.01F, 32};
  }

  void RunAndReadChoices(Op op, const Batch& batch) {
    auto* up = std::get_if<ExpertsUpOp>(&op);
    if (up != nullptr) up->choices = Poisoned<ExpertChoice>(batch.size() * kUsed);
    Execute(op, batch);
    choices_.clear();
    if (up == nullptr) return;
    for (const ExpertChoice& choice : Read(up->choices, batch.size() * kUsed)) {
      choices_.push_back(BitCast<uint64_t>(choice));
    }
  }

  bool Matches(const Output& output, const Floats& got, const Floats& whole, const Floats& before) {
    const Matrix& matrix = *output.matrix;
    for (size_t i = 0; i < got.size(); ++i) {
      const auto row = static_cast<int>(i % matrix.rows);
      const bool inside = row >= matrix.first_row && row < matrix.end_row;
      const float want = inside ? whole[i] : before[i];
      if (BitCast<uint32_t>(got[i]) == BitCast<uint32_t>(want)) continue;
      Fail(absl::StrFormat("%s, rows [%d, %d) of %d: run %d row %d is %.9g; whole %.9g, before %.9g",
                           output.name, matrix.first_row, matrix.end_row, matrix.rows, i / matrix.rows, row,
                           got[i], whole[i], before[i]));
      return false;
    }
    return true;
  }

  std::vector<uint64_t> choices_;
};

INSTANTIATE_TEST_SUITE_P(All, RowRangeTest, testing::ValuesIn(AllDevices()),
                         testing::PrintToStringParamName());

TEST_P(RowRangeTest, ProjectInEveryType) {
  int turn = 0;
  for (const DTypeInfo& info : kDTypes) {
    for (const Batch& batch : Batches()) {
      CheckProject({&RandomWeights(info.type, 101, 768)}, static_cast<Input::Kind>(turn % 4), turn % 3 == 0,
                   batch);
      ++turn;
    }
  }
}

TEST_P(RowRangeTest, ProjectWithSeveralTargets) {
  for (const Batch& batch : Batches()) {
    CheckProject({&RandomWeights(DType::kQ3_K, 100, 512), &RandomWeights(DType::kF32, 8, 512),
                  &RandomWeights(DType::kQ3_K, 64, 512), &RandomWeights(DType::kQ6_K, 33, 512)},
                 Input::kRmsNorm, false, batch);
  }
}

// A backend may share out a tall or a wide matrix otherwise than a few of its rows.
TEST_P(RowRangeTest, LargeMatrices) {
  for (const DType type : {DType::kQ3_K, DType::kF16}) {
    for (const Batch& batch : Batches()) {
      CheckProject({&RandomWeights(type, 4100, 1024)}, Input::kRmsNorm, false, batch);
      CheckProject({&RandomWeights(type, 50, 17408)}, Input::kSwiGlu, true, batch);
    }
  }
  if (GetParam().cuda)
    CheckProject({&RandomWeights(DType::kIQ4_NL, 300, 4352)}, Input::kPlain, true,
                 Batch::Prefill(kMaxBatchRows));
  // A batch finishes the tall one's rows in its first kernel, and the other's in its second.
  CheckProject({&RandomWeights(DType::kQ3_K, 16400, 512), &RandomWeights(DType::kQ3_K, 40, 512)},
               Input::kRmsNorm, true, Batch::Decode(std::vector<int>(GetParam().cuda ? kMaxBatchRows : 2)));
  CheckExpertsUp(DType::kQ3_K, 2048, 512, 512, Batch::Decode({0}));
  CheckExpertsDown(DType::kQ3_K, 2048, 512, 512, true, Batch::Decode({0}));
}

TEST_P(RowRangeTest, ExpertsUp) {
  for (const Batch& batch : Batches()) {
    for (const DTypeInfo& info : kDTypes) CheckExpertsUp(info.type, 256, 52, 67, batch);
    CheckExpertsUp(DType::kQ8_0, 96, 64, 0, batch);
    CheckExpertsUp(DType::kQ8_0, 96, 0, 48, batch);
  }
}

TEST_P(RowRangeTest, ExpertsDown) {
  bool accumulate = false;
  for (const Batch& batch : Batches()) {
    for (const DTypeInfo& info : kDTypes)
      CheckExpertsDown(info.type, 59, 256, 512, accumulate = !accumulate, batch);
    CheckExpertsDown(DType::kQ8_0, 100, 96, 0, accumulate = !accumulate, batch);
    CheckExpertsDown(DType::kQ8_0, 100, 0, 64, accumulate = !accumulate, batch);
  }
}

}  // namespace
}  // namespace tandem

// Weights that reach a die from the CPU's layout in host memory.
#include <cstring>
#include <string>

#include "tests/kernels/op_test.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

class FetchTest : public OpTest {
 protected:
  // The results of every expert, and of rows enough for tiles.
  naive::Floats Multiply(const Matrix& gate, const float* x, const float* norm, const float* logits) {
    ExpertsUpOp op;
    op.input = {Input::kRmsNorm, x, nullptr, norm, 0.01F};
    op.router_logits = logits;
    op.used = gate.count;
    op.gate = op.up = gate;
    const size_t count = size_t{kRows} * op.used * gate.rows;
    op.choices = Poisoned<ExpertChoice>(size_t{kRows} * op.used);
    op.gate_out = Poisoned(count);
    op.up_out = Poisoned(count);
    Execute(op, Batch::Prefill(kRows));
    return Read(op.gate_out, count);
  }

  static constexpr int kRows = 70;
};

INSTANTIATE_TEST_SUITE_P(All, FetchTest, testing::ValuesIn(AllDevices()), testing::PrintToStringParamName());

TEST_P(FetchTest, AFetchedMatrixGivesTheBitsOfALoadedOne) {
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Backend> host, CreateCpuBackend({}));
  for (const DTypeInfo& type : kDTypes) {
    BeginCase(std::string(type.name));
    const naive::Weights& weights =
        naive::RandomWeights(type.type, 37, type.block_weights == 256 ? 512 : 288, 3);
    Matrix panels = weights.shape;
    const size_t bytes = CpuFootprint().MatrixBytes(panels);
    ASSERT_OK_AND_ASSIGN(const Memory on_host, host->Allocate(bytes));
    panels.data = on_host.get();
    const size_t row_bytes = RowBytes(panels.type, panels.cols);
    ASSERT_OK(host->LoadMatrix(panels, [&](int64_t first, int64_t count, uint8_t* out) {
      std::memcpy(out, &weights.file_bytes[first * row_bytes], count * row_bytes);
    }));
    ASSERT_OK_AND_ASSIGN(const Memory pin, backend().Pin(on_host.get(), bytes));

    Matrix fetched = weights.shape;
    fetched.data = Poisoned<std::byte>(backend().footprint().MatrixBytes(fetched));
    std::byte* inbox = Poisoned<std::byte>(bytes);
    ASSERT_OK(backend().Prefetch(inbox, on_host.get(), bytes));
    ASSERT_OK(backend().LoadPanels(fetched, inbox));

    const float* x = Constant(random().Bell(size_t{kRows} * panels.cols));
    const float* norm = Constant(random().Uniform(panels.cols, 0.5F, 1.5F));
    const float* logits = Constant(random().Bell(size_t{kRows} * panels.count));
    if (Multiply(fetched, x, norm, logits) != Multiply(Load(weights), x, norm, logits))
      Fail("the products differ");
  }
}

}  // namespace
}  // namespace tandem

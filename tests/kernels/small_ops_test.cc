// CandidatesOp, NormOp, ClearOp and a backend's memory.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/kernels/op_test.h"

namespace tandem {
namespace {

using naive::Floats;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Token kFirstToken = 1000;

enum class Pattern : uint8_t { kRandom, kTies, kSpecial, kRising, kNegative, kZeros };

Floats Logits(naive::Random& random, Pattern pattern, size_t count) {
  Floats logits = random.Bell(count, 3);
  float* x = logits.data();
  for (size_t i = 0; i < count; ++i) {
    if (pattern == Pattern::kTies) x[i] = std::floor(x[i]);
    if (pattern == Pattern::kRising) x[i] = static_cast<float>(i);
    if (pattern == Pattern::kNegative) x[i] = i % 3 == 0 ? -kInfinity : x[i] - 20;
    if (pattern == Pattern::kZeros) x[i] = std::copysign(0.0F, x[i]);
  }
  if (pattern == Pattern::kSpecial) {
    x[1] = -kInfinity;
    x[2] = kInfinity;
    x[count / 2] = -std::nanf("");
    x[count - 1] = std::nanf("");
  }
  return logits;
}

// What is wrong with one row's list, or nothing.
std::string Fault(const float* logits, int width, int wanted, const Candidate* listed, int count) {
  if (count < 0 || count > width) return absl::StrFormat("the count is %d", count);
  std::vector<char> seen(width);
  for (int i = 0; i < count; ++i) {
    const int64_t column = int64_t{listed[i].token} - kFirstToken;
    if (column < 0 || column >= width || seen[column] != 0) {
      return absl::StrFormat("token %d is unknown or listed twice", listed[i].token);
    }
    seen[column] = 1;
    if (listed[i].logit != logits[column] && !(std::isnan(listed[i].logit) && std::isnan(logits[column]))) {
      return absl::StrFormat("[%d] got %g want %g", column, listed[i].logit, logits[column]);
    }
  }
  // The best that was left out must be beaten by `wanted` of the listed.
  int missed = -1;
  for (int i = 0; i < width; ++i) {
    if (seen[i] == 0 && (missed < 0 || std::isnan(logits[i]) || logits[i] > logits[missed])) missed = i;
  }
  if (missed < 0) return "";
  const auto better = std::count_if(listed, listed + count, [&](const Candidate& candidate) {
    return !std::isnan(logits[missed]) && !(candidate.logit <= logits[missed]);
  });
  return better >= wanted
             ? ""
             : absl::StrFormat("[%d] = %g is missing from %d listed", missed, logits[missed], count);
}

class SmallOpTest : public OpTest {
 protected:
  // Row r has every `(adjusted_every + r)`th logit adjusted; with 0, none has.
  void CheckCandidates(Pattern pattern, int width, const Batch& batch, int adjusted_every = 0) {
    const Floats given = Logits(random(), pattern, batch.size() * width);
    Floats logits = given;
    std::vector<LogitAdjustment> adjustments(given.size());
    std::vector<int32_t> counts(batch.size());
    for (size_t row = 0; adjusted_every > 0 && row < batch.size(); ++row) {
      for (int i = width - 1; i >= 0; i -= adjusted_every + static_cast<int>(row)) {
        const LogitAdjustment one = {kFirstToken + i,
                                     i % 5 == 0 ? -INFINITY : 0.3F * static_cast<float>(i % 7),
                                     i % 2 == 0 ? 1.1F : 1.0F, 0.7F * static_cast<float>(i % 3)};
        adjustments[row * width + counts[row]++] = one;
        logits[row * width + i] = one.Apply(given[row * width + i]);
      }
    }
    for (const int wanted : {1, 20, CandidatesOp::kMaxWanted}) {
      BeginCase(absl::StrFormat("%d of %d, pattern %d, %s", wanted, width, static_cast<int>(pattern),
                                batch.Name()));
      CandidatesOp op;
      op.logits = Variable(given);
      op.adjustments =
          static_cast<LogitAdjustment*>(PoisonedHostMemory(given.size() * sizeof(LogitAdjustment)));
      for (size_t row = 0; row < batch.size() && !broken(); ++row)
        std::copy_n(&adjustments[row * width], counts[row], op.adjustments + row * width);
      op.adjustment_counts = Constant(counts);
      op.width = width;
      op.first_token = kFirstToken;
      op.wanted = Constant(std::vector<int32_t>{wanted});
      op.candidates = static_cast<Candidate*>(PoisonedHostMemory(logits.size() * sizeof(Candidate)));
      op.counts = static_cast<int32_t*>(PoisonedHostMemory(batch.size() * sizeof(int32_t)));
      Execute(op, batch);
      for (size_t row = 0; row < batch.size() && !broken(); ++row) {
        const std::string fault =
            Fault(&logits[row * width], width, wanted, op.candidates + row * width, op.counts[row]);
        if (!fault.empty()) Fail(absl::StrFormat("row %d: %s", row, fault));
        // Listing everything would be a superset too, but would leave the host all the work.
        if (pattern == Pattern::kRandom && width > 100000 && op.counts[row] > width / 10) {
          Fail(absl::StrFormat("listed as many as %d", op.counts[row]));
        }
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(All, SmallOpTest, testing::ValuesIn(AllDevices()),
                         testing::PrintToStringParamName());

TEST_P(SmallOpTest, CandidatesHoldTheLargestAndTheirTies) {
  for (const Pattern pattern : {Pattern::kRandom, Pattern::kTies, Pattern::kSpecial, Pattern::kRising,
                                Pattern::kNegative, Pattern::kZeros}) {
    for (const int width : {7, 257, 5003}) CheckCandidates(pattern, width, Batch::Decode({4, 0, 9}));
    CheckCandidates(pattern, 1000, Batch::Prefill(2));
    CheckCandidates(pattern, pattern <= Pattern::kSpecial ? 248320 : 49152, Batch::Decode({0}));
  }
}

TEST(LogitAdjustmentTest, AddsThenScalesThenSubtracts) {
  EXPECT_EQ((LogitAdjustment{0, 1, 2, 0.5}.Apply(5)), 2.5);
  EXPECT_EQ((LogitAdjustment{0, 1, 2, 0.5}.Apply(-5)), -8.5);
  EXPECT_EQ((LogitAdjustment{0, -INFINITY}.Apply(5)), std::numeric_limits<float>::lowest());
  EXPECT_TRUE(std::isnan(LogitAdjustment{0, -INFINITY}.Apply(NAN)));
}

TEST_P(SmallOpTest, CandidatesArePickedAfterEachRowsAdjustments) {
  for (const int every : {1, 3, 1000}) {
    CheckCandidates(Pattern::kRandom, 257, Batch::Decode({4, 0, 9}), every);
    CheckCandidates(Pattern::kSpecial, 49152, Batch::Decode({4, 0}), every);
  }
}

// Row 0 allows half of its tokens, row 1 has no mask, row 2 allows three, and row 3 none.
TEST_P(SmallOpTest, AMaskKeepsItsRowsOtherTokensOutOfTheCandidates) {
  const Batch batch = Batch::Decode({4, 0, 9, 2});
  constexpr int kWanted = 20;
  for (const int width : {57, 5003, 124160}) {
    BeginCase(absl::StrFormat("%d logits", width));
    const Floats given = Logits(random(), Pattern::kRandom, batch.size() * width);
    CandidatesOp op;
    op.width = width;
    op.first_token = kFirstToken;
    Floats logits = given;
    std::vector<uint32_t> masks(batch.size() * op.mask_words());
    for (int row : {0, 2, 3}) {
      for (int i = 0; i < width; ++i) {
        const int bit = kFirstToken % 32 + i;
        const bool allowed = row == 0 ? random().Next() % 2 == 0 : row == 2 && (i < 2 || i == width - 1);
        masks[row * op.mask_words() + bit / 32] |= (allowed ? 1U : 0U) << (bit % 32);
        if (!allowed) logits[row * width + i] = -INFINITY;
      }
    }
    op.logits = Variable(given);
    op.masked_rows = 0b1101;
    op.masks = Variable(masks);
    op.wanted = Constant(std::vector<int32_t>{kWanted});
    op.candidates = static_cast<Candidate*>(PoisonedHostMemory(logits.size() * sizeof(Candidate)));
    op.counts = static_cast<int32_t*>(PoisonedHostMemory(batch.size() * sizeof(int32_t)));
    Execute(op, batch);
    for (int row = 0; row < 4 && !broken(); ++row) {
      const float* own = &logits[row * width];
      const auto allowed = std::count_if(own, own + width, [](float logit) { return logit > -INFINITY; });
      const std::string fault =
          Fault(own, width, std::min<int>(kWanted, allowed), op.candidates + row * width, op.counts[row]);
      if (!fault.empty() || op.counts[row] > allowed)
        Fail(absl::StrFormat("row %d lists %d: %s", row, op.counts[row], fault));
    }
  }
}

TEST_P(SmallOpTest, NormAtEveryWidthAndInPlace) {
  constexpr int kRows = 3;
  for (const int width : {5, 1024, 2816, 6144, 6657, 9000}) {
    for (const bool adds : {false, true}) {
      BeginCase(absl::StrFormat("%d columns%s", width, adds ? ", added and scaled" : ""));
      const size_t count = size_t{kRows} * width;
      const Floats x = random().Bell(count, 5);
      const Floats weight = random().Bell(width);
      const Floats before = adds ? random().Bell(count) : Floats(count);
      NormOp op = {Constant(x), width, Constant(weight), 0.01F};
      op.out = adds ? Variable(before) : Poisoned(count);
      if (adds) {
        op.addend = op.out;
        op.addend_pitch = width;
        op.scale = Constant(Floats{0.75F});
      }
      Execute(op, Batch::Prefill(kRows));
      naive::Doubles want;
      for (size_t row = 0; row < kRows; ++row) {
        for (const double normed :
             naive::InputRow({Input::kRmsNorm, x.data(), nullptr, weight.data(), op.eps}, row, width))
          want.push_back((adds ? 0.75 : 1) * (before[want.size()] + normed));
      }
      Expect("out", op.out, naive::Expected(want, 2e-6));
    }
  }
}

TEST_P(SmallOpTest, ClearZeroesEveryRow) {
  for (const Batch& batch : Batch::Assorted()) {
    BeginCase(batch.Name());
    const ClearOp op = {Poisoned(batch.size() * 77), 77};
    Execute(op, batch);
    Expect("x", op.x, naive::Expected(batch.size() * 77));
  }
}

TEST_P(SmallOpTest, MemoryIsZeroedAndAligned) {
  for (const size_t bytes : {1, 1000, 3 << 20}) {
    for (const bool host : {false, true}) {
      BeginCase(absl::StrFormat("%d bytes%s", bytes, host ? " on the host" : ""));
      Poisoned<std::byte>(bytes);  // Freed by the next case, for the allocator to use again.
      const absl::StatusOr<Memory> memory = host ? backend().AllocateHost(bytes) : backend().Allocate(bytes);
      ASSERT_EQ(memory.status(), absl::OkStatus());
      EXPECT_EQ(reinterpret_cast<uintptr_t>(memory->get()) % 256, 0);
      const std::vector<char> contents = Read(reinterpret_cast<const char*>(memory->get()), bytes);
      if (contents != std::vector<char>(bytes)) Fail("not zeroed");
    }
  }
}

}  // namespace
}  // namespace tandem

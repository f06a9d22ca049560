#include "kernels/quant/quant.h"

#include <gtest/gtest.h>

#include <bitset>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "kernels/base/half.h"
#include "kernels/quant/books.h"

namespace tandem {
namespace {

// Weight i of a block, one field at a time, as the file format defines it. The IQ3 grids
// themselves are checked against the gguf package, in tests/e2e/test_convert.py.
float DefinedWeight(DType type, const uint8_t* b, int i) {
  const auto bits = [](int x, int at, int n) { return x >> at & ((1 << n) - 1); };
  const auto times = [&](int half_at, int n) {
    return HalfToFloat(b[half_at] | b[half_at + 1] << 8) * static_cast<float>(n);
  };
  const auto two = [&](int at) { return bits(b[at + 32 * (i / 128) + i % 32], 2 * (i / 32 % 4), 2); };
  const auto nibble = [&](int at) { return bits(b[at + i % 16], 4 * (i / 16 % 2), 4); };
  constexpr int kUneven[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  switch (type) {
    case DType::kQ4_1:
      return times(0, nibble(4)) + times(2, 1);
    case DType::kQ5_0:
      return times(0, nibble(6) + 16 * bits(b[2 + i / 8], i % 8, 1) - 16);
    case DType::kQ5_1:
      return times(0, nibble(8) + 16 * bits(b[4 + i / 8], i % 8, 1)) + times(2, 1);
    case DType::kIQ4_NL:
      return times(0, kUneven[nibble(2)]);
    case DType::kMXFP4: {
      constexpr float kMagnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
      return std::ldexp(kMagnitudes[nibble(1) % 8] * (nibble(1) < 8 ? 1.0F : -1.0F), b[0] - 127);
    }
    case DType::kQ2_K:
      return times(80, b[i / 16] % 16 * two(16)) - times(82, b[i / 16] / 16);
    case DType::kIQ4_XS: {
      const int g = i / 32;
      const int scale = bits(b[4 + g / 2], 4 * (g % 2), 4) + 16 * bits(b[2 + g / 4], 2 * (g % 4), 2);
      return times(0, (scale - 32) * kUneven[nibble(8 + 16 * g)]);
    }
    case DType::kIQ3_XXS: {
      uint32_t word = 0;
      std::memcpy(&word, &b[66 + 4 * (i / 32)], sizeof(word));
      const std::bitset<7> signs = word >> 7 * (i / 8 % 4);
      const bool negative = i % 8 < 7 ? signs[i % 8] : signs.count() % 2 == 1;
      const int digit = DigitOf(kGridPoints<DType::kIQ3_XXS>[b[2 + i / 4]], i % 4);
      const int magnitude = (2 * static_cast<int>(word >> 28) + 1) * (digit == 7 ? 62 : 8 * digit + 4);
      return times(0, negative ? -magnitude : magnitude) / 4;
    }
    case DType::kIQ3_S: {
      const int index = b[2 + i / 4] + 256 * bits(b[66 + i / 32], i / 4 % 8, 1);
      const int magnitude = (2 * bits(b[106 + i / 64], 4 * (i / 32 % 2), 4) + 1) *
                            (2 * DigitOf(kGridPoints<DType::kIQ3_S>[index], i % 4) + 1);
      return times(0, bits(b[74 + i / 8], i % 8, 1) == 1 ? -magnitude : magnitude);
    }
    case DType::kQ4_0:
      return times(0, bits(b[2 + i % 16], 4 * (i / 16), 4) - 8);
    case DType::kQ8_0:
      return times(0, static_cast<int8_t>(b[2 + i]));
    case DType::kQ3_K: {
      const int g = i / 16;
      const int scale = bits(b[96 + g % 8], 4 * (g / 8), 4) + 16 * bits(b[104 + g % 4], 2 * (g / 4), 2);
      return times(108, (scale - 32) * (two(32) + 4 * bits(b[i % 32], i / 32, 1) - 4));
    }
    case DType::kQ6_K: {
      const int level = bits(b[64 * (i / 128) + i % 64], 4 * (i / 64 % 2), 4) + 16 * two(128) - 32;
      return times(208, static_cast<int8_t>(b[192 + i / 16]) * level);
    }
    default: {
      const int g = i / 32;
      const bool five = type == DType::kQ5_K;
      const int scale = g < 4 ? b[4 + g] % 64 : b[8 + g] % 16 + 16 * (b[g] / 64);
      const int offset = g < 4 ? b[8 + g] % 64 : b[8 + g] / 16 + 16 * (b[4 + g] / 64);
      const int level = bits(b[(five ? 48 : 16) + 32 * (i / 64) + i % 32], 4 * (g % 2), 4) +
                        (five ? 16 * bits(b[16 + i % 32], g, 1) : 0);
      return times(0, scale * level) - times(2, offset);
    }
  }
}

std::vector<float> RoundTrip(DType type, const std::vector<float>& values) {
  const auto count = static_cast<int64_t>(values.size());
  std::vector<uint8_t> bytes(1 + RowBytes(type, count), 0xA5);  // The row starts at an odd address.
  QuantizeRow(type, values.data(), count, bytes.data() + 1);
  std::vector<float> result(count);
  DequantizeRow(type, bytes.data() + 1, count, result.data());
  return result;
}

double RelativeError(DType type, const std::vector<float>& values) {
  const std::vector<float> result = RoundTrip(type, values);
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(result[i] - values[i], 2);
    energy += std::pow(values[i], 2);
  }
  return std::sqrt(error / energy);
}

std::vector<float> Gaussian(float mean, float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(1 << 16);
  for (float& value : values) value = normal(random);
  return values;
}

struct Case {
  DType type;
  double gaussian_error;  // A ceiling on RMSE over the weights' RMS.
};

class QuantTest : public testing::TestWithParam<Case> {};

TEST_P(QuantTest, GaussianErrorIsSmallAtEveryUsualScale) {
  for (const float deviation : {0.002F, 0.02F, 1.0F, 300.0F}) {
    EXPECT_LE(RelativeError(GetParam().type, Gaussian(0, deviation)), GetParam().gaussian_error) << deviation;
  }
}

TEST_P(QuantTest, HoldsWeightsOfOneSign) {
  for (const float mean : {-1.0F, 1.0F}) {
    EXPECT_LE(RelativeError(GetParam().type, Gaussian(mean, 0.1F)), GetParam().gaussian_error) << mean;
    EXPECT_LE(RelativeError(GetParam().type, std::vector<float>(256, mean)), 2e-3) << mean;
  }
}

TEST_P(QuantTest, ZerosStayZero) {
  const std::vector<float> zeros(512);
  EXPECT_EQ(RoundTrip(GetParam().type, zeros), zeros);
}

TEST_P(QuantTest, VanishingWeightsStayFinite) {
  for (const float value : RoundTrip(GetParam().type, Gaussian(0, 1e-41F)))
    ASSERT_LT(std::fabs(value), 1e-4F);
}

TEST_P(QuantTest, ABadWeightSpoilsOnlyItsBlock) {
  std::vector<float> values = Gaussian(0, 1);
  const std::vector<float> clean = RoundTrip(GetParam().type, values);
  values[0] = std::numeric_limits<float>::quiet_NaN();
  values[40] = std::numeric_limits<float>::infinity();
  const std::vector<float> spoiled = RoundTrip(GetParam().type, values);
  EXPECT_TRUE(std::equal(clean.begin() + 256, clean.end(), spoiled.begin() + 256));
}

// The 16-bit floats' ceilings are those of rounding at their widest relative spacing.
INSTANTIATE_TEST_SUITE_P(
    All, QuantTest,
    testing::Values(Case{DType::kF32, 0}, Case{DType::kF16, 0x1p-10 / std::sqrt(12)},
                    Case{DType::kBF16, 0x1p-7 / std::sqrt(12)}, Case{DType::kQ8_0, 0.0055},
                    Case{DType::kQ6_K, 0.0178}, Case{DType::kQ5_K, 0.0362}, Case{DType::kQ4_K, 0.0714},
                    Case{DType::kQ4_0, 0.086}, Case{DType::kQ3_K, 0.151}, Case{DType::kQ5_1, 0.0379},
                    Case{DType::kQ5_0, 0.0427}, Case{DType::kIQ4_NL, 0.0765}, Case{DType::kIQ4_XS, 0.077},
                    Case{DType::kQ4_1, 0.0783}, Case{DType::kMXFP4, 0.116}, Case{DType::kIQ3_S, 0.167},
                    Case{DType::kIQ3_XXS, 0.214}, Case{DType::kQ2_K, 0.297}),
    [](const auto& info) { return std::string(InfoOf(info.param.type).name); });

TEST(DequantizeTest, RandomBlocksDecodeAsDefined) {
  std::mt19937 random(2);
  for (const DTypeInfo& info : kDTypes) {
    if (!IsQuantized(info.type)) continue;
    std::vector<uint8_t> block(info.block_bytes);
    std::vector<float> weights(info.block_weights);
    for (int trial = 0; trial < 100; ++trial) {
      for (uint8_t& byte : block) byte = random();
      DequantizeRow(info.type, block.data(), info.block_weights, weights.data());
      for (int i = 0; i < info.block_weights; ++i) {
        const float defined = DefinedWeight(info.type, block.data(), i);
        if (std::isfinite(defined)) {
          ASSERT_EQ(weights[i], defined) << info.name << " weight " << i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tandem

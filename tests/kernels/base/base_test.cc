#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "kernels/base/dtype.h"
#include "kernels/base/half.h"

namespace tandem {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(HalfTest, EveryFiniteHalfHasItsDefinedValueAndSurvivesARoundTrip) {
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const auto fraction = static_cast<float>(bits & 1023);
    const float value =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(HalfToFloat(bits), value);
    ASSERT_EQ(HalfToFloat(bits | 0x8000), -value);
    ASSERT_EQ(FloatToHalf(value), bits);
    ASSERT_EQ(FloatToHalf(-value), bits | 0x8000);
  }
}

TEST(HalfTest, RoundsToNearestWithTiesToEven) {
  for (int bits = 0; bits < 0x7BFF; ++bits) {
    const float middle = (HalfToFloat(bits) + HalfToFloat(bits + 1)) / 2;
    ASSERT_EQ(FloatToHalf(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(FloatToHalf(middle), bits + bits % 2);
    ASSERT_EQ(FloatToHalf(std::nextafter(middle, kInfinity)), bits + 1);
  }
}

TEST(HalfTest, KeepsWhatIsNotFinite) {
  EXPECT_EQ(HalfToFloat(FloatToHalf(65519.0F)), 65504.0F);
  EXPECT_EQ(HalfToFloat(FloatToHalf(65520.0F)), kInfinity);
  EXPECT_EQ(HalfToFloat(FloatToHalf(-kInfinity)), -kInfinity);
  EXPECT_TRUE(std::isnan(HalfToFloat(FloatToHalf(std::nanf("")))));
}

TEST(Bf16Test, RoundsTiesToEvenAndKeepsNan) {
  EXPECT_EQ(Bf16ToFloat(0xC020), -2.5F);
  EXPECT_EQ(FloatToBf16(BitCast<float>(0x3F808000U)), 0x3F80);
  EXPECT_EQ(FloatToBf16(BitCast<float>(0x3F808001U)), 0x3F81);
  EXPECT_EQ(FloatToBf16(BitCast<float>(0x3F818000U)), 0x3F82);
  EXPECT_TRUE(std::isnan(Bf16ToFloat(FloatToBf16(BitCast<float>(0x7F800001U)))));
}

TEST(DTypeTest, FindsTypesByIdAndByNameInAnyCase) {
  EXPECT_EQ(DTypeFromId(11), DType::kQ3_K);
  EXPECT_EQ(DTypeFromId(256 + 11), std::nullopt);
  EXPECT_EQ(DTypeFromName("q4_k"), DType::kQ4_K);
  EXPECT_EQ(DTypeFromName("Q4_K_M"), std::nullopt);
  EXPECT_EQ(DTypeFromName(""), std::nullopt);
}

TEST(DTypeTest, CountsRowBytes) {
  EXPECT_EQ(RowBytes(DType::kQ3_K, 2048), 880);
  EXPECT_EQ(RowBytes(DType::kQ8_0, 576), 612);
  EXPECT_EQ(RowBytes(DType::kBF16, 3), 6);
}

}  // namespace
}  // namespace tandem

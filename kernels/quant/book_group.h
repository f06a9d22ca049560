// The search for the step and codes that hold 32 weights best in a type with a code book.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/quant/blocks.h"
#include "kernels/quant/group.h"

namespace tandem {

// The index of the grid's point that four codes spell.
template <DType kType>
uint32_t PointIndex(const uint8_t* codes) {
  int point = 0;
  for (int i = 0; i < 4; ++i) point |= (codes[i] & 7) << 3 * i;
  const auto& points = kGridPoints<kType>;
  return std::lower_bound(points.begin(), points.end(), point) - points.begin();
}

// Has the calls of Group. Grids have no offset.
template <DType kType>
class BookGroup {
 public:
  explicit BookGroup(const float* values) : values_(values) {}

  float Extreme() const { return Group<kSize, 0, 0>{values_}.Extreme(); }

  float Error(Grid grid) const {
    std::array<uint8_t, kSize> codes;
    Round(grid, codes.data());
    float sum = 0;
    for (int i = 0; i < kSize; ++i) sum += Square(grid.step * kBook[codes[i]] - values_[i]);
    return sum;
  }

  void Round(Grid grid, uint8_t* codes) const {
    const float inverse = grid.step == 0 ? 0 : 1 / grid.step;
    for (int at = 0; at < kSize; at += 8) {
      std::array<float, 8> levels;
      for (int i = 0; i < 8; ++i) levels[i] = values_[at + i] * inverse;
      if constexpr (kIsGrid) {
        RoundToPoints(levels, codes + at);
      } else {
        for (int i = 0; i < 8; ++i) codes[at + i] = NearestCode(levels[i]);
      }
    }
  }

  // Each trial puts the extreme weight at some level, rounds, and refits the step by least squares. A grid
  // has few points with large digits, so its trials start well inside the book.
  float FitStep() const {
    const float extreme = kIsGrid ? std::fabs(Extreme()) : Extreme();
    float best_step = 0;
    float best_gain = 0;  // The sum of squares that the codes explain.
    const auto consider = [&](float level) {
      std::array<uint8_t, kSize> codes;
      Round({extreme / level, 0}, codes.data());
      float xq = 0;
      float qq = 0;
      for (int i = 0; i < kSize; ++i) {
        xq += values_[i] * kBook[codes[i]];
        qq += Square(kBook[codes[i]]);
      }
      if (xq / qq * xq > best_gain) {
        best_gain = xq / qq * xq;
        best_step = xq / qq;
      }
    };
    consider(kBook[kIsGrid ? 0 : 8]);  // The smallest level, which suits weights that are all alike.
    for (int trial = 0; trial < 12; ++trial) {
      const auto t = static_cast<float>(trial);
      if (kIsGrid) consider(kBook[7] * (0.62F + 0.05F * t));
      if (!kIsGrid) consider(kBook[trial % 2 == 0 ? 0 : 15] * (0.88F + 0.02F * t));
    }
    return best_step;
  }

 private:
  static constexpr int kSize = 32;
  static constexpr bool kIsGrid = Block<kType>::kIsGrid;
  static constexpr Book kBook = BookOf<kType>();
  static constexpr int kCandidates = 6;
  using Candidates = std::array<uint16_t, kCandidates>;

  static float Square(float x) { return x * x; }

  // Levels are whole numbers, so the nearest one changes only at multiples of a half. Any code for a NaN.
  static uint8_t NearestCode(float level) {
    static const auto kNearest = [] {
      std::array<uint8_t, 512> codes = {};
      for (int i = 0; i < 512; ++i) {
        const auto distance = [i](int candidate) { return std::abs(2 * i - 511 - 4 * candidate); };
        for (int code = 1; code < (kIsGrid ? 8 : 16); ++code) {
          if (distance(kBook[code]) < distance(kBook[codes[i]])) codes[i] = code;
        }
      }
      return codes;
    }();
    return kNearest[static_cast<int>(level > -128 ? std::min(2 * level + 256, 511.0F) : 0)];
  }

  static float Distance(const float* magnitudes, int point) {
    float sum = 0;
    for (int i = 0; i < 4; ++i) sum += Square(magnitudes[i] - kBook[DigitOf(point, i)]);
    return sum;
  }

  // For any four digits, the grid's points that are nearest.
  static std::vector<Candidates> FindCandidates() {
    std::vector<Candidates> all(kPossiblePoints);
    std::vector<std::pair<float, uint16_t>> ranked;
    for (int cell = 0; cell < kPossiblePoints; ++cell) {
      std::array<float, 4> centre;
      for (int i = 0; i < 4; ++i) centre[i] = kBook[DigitOf(cell, i)];
      ranked.clear();
      for (const uint16_t point : kGridPoints<kType>)
        ranked.emplace_back(Distance(centre.data(), point), point);
      std::partial_sort(ranked.begin(), ranked.begin() + kCandidates, ranked.end());
      for (int i = 0; i < kCandidates; ++i) all[cell][i] = ranked[i].second;
    }
    return all;
  }

  static void RoundToPoints(std::array<float, 8> levels, uint8_t* codes) {
    static const std::vector<Candidates> kCandidatesOf = FindCandidates();
    int negatives = 0;
    for (int i = 0; i < 8; ++i) {
      codes[i] = levels[i] < 0 ? 8 : 0;
      negatives += codes[i] / 8;
      levels[i] = std::fabs(levels[i]);
    }
    if (kType == DType::kIQ3_XXS && negatives % 2 != 0) {  // The smallest weight takes the wrong sign.
      const auto smallest = std::min_element(levels.begin(), levels.end());
      codes[smallest - levels.begin()] ^= 8;
      *smallest = -*smallest;
    }
    for (const int first : {0, 4}) {
      int cell = 0;
      for (int i = 0; i < 4; ++i) cell |= NearestCode(levels[first + i]) << 3 * i;
      int best = kCandidatesOf[cell][0];
      float least = INFINITY;
      for (const int point : kCandidatesOf[cell]) {
        const float distance = Distance(&levels[first], point);
        best = distance < least ? point : best;
        least = std::min(least, distance);
      }
      for (int i = 0; i < 4; ++i) codes[first + i] |= DigitOf(best, i);
    }
  }

  const float* values_;
};

}  // namespace tandem

// The search for the evenly spaced grid that holds a few weights with the least squared error.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace tandem {

// A weight is stored as a whole number q and read as step * q - offset.
struct Grid {
  float step = 0;
  float offset = 0;
};

// kSize weights that share a grid with levels kLow to kHigh. Holds a pointer to them.
template <int kSize, int kLow, int kHigh>
class Group {
 public:
  explicit Group(const float* values) : values_(values) {}

  // The weight of largest magnitude, with its sign.
  float Extreme() const {
    const auto [least, greatest] = Range();
    return -least > greatest ? least : greatest;
  }

  // The squared error of rounding to `grid`.
  float Error(Grid grid) const {
    Lanes sum = {};
    ForEachLevel(grid, [&](int, Lanes x, Lanes q) {
      const Lanes miss = grid.step * q - grid.offset - x;
      sum += miss * miss;
    });
    return Total(sum);
  }

  // Writes each weight's nearest level, less kLow.
  void Round(Grid grid, uint8_t* codes) const {
    ForEachLevel(grid, [&](int at, Lanes, Lanes q) {
      for (int i = 0; i < kLanes; ++i) codes[at + i] = static_cast<uint8_t>(q[i] - kLow);
    });
  }

  // For grids through zero. The extreme weight goes to the longer, negative side; each trial puts it a
  // little inside or beyond the last level, rounds, and refits the step by least squares.
  float FitStep() const {
    constexpr float kSpacing = kHigh < 16 ? 0.2F : 0.35F;
    constexpr int kInside = kHigh < 16 ? 6 : 14;
    constexpr int kBeyond = kHigh < 16 ? 5 : 2;
    const float extreme = Extreme();
    float best_step = 0;
    float best_gain = 0;  // The sum of squares that the grid explains.
    for (int trial = -kBeyond; trial <= kInside; ++trial) {
      Lanes xq = {};
      Lanes qq = {};
      ForEachLevel({extreme / (kLow + kSpacing * static_cast<float>(trial)), 0}, [&](int, Lanes x, Lanes q) {
        xq += x * q;
        qq += q * q;
      });
      const float step = Total(xq) / std::max(Total(qq), 1.0F);
      const float gain = step * Total(xq);
      if (gain > best_gain) {
        best_gain = gain;
        best_step = step;
      }
    }
    return best_step;
  }

  // For grids whose level 0 lies at or below zero. Trials move both ends of the range by parts of a
  // step; the best is then refined by alternating between rounding and least squares.
  Grid FitGrid() const {
    static_assert(kLow == 0);
    const auto [least, greatest] = Range();
    const float bottom = std::min(least, 0.0F);
    const float step = (greatest - bottom) / kHigh;
    Grid best = {step, -bottom};
    float best_error = Error(best);
    const auto consider = [&](Grid start) {
      const Grid grid = Refit(start);
      const float error = Error(grid);
      if (error < best_error) {
        best_error = error;
        best = grid;
      }
    };
    for (const float raise : {-0.3F, 0.1F, 0.5F}) {
      for (const float lower : {-0.3F, 0.1F, 0.5F}) {
        consider({step * (1 - (raise + lower) / kHigh), -bottom - raise * step});
      }
    }
    consider(best);
    consider(best);
    return best;
  }

 private:
  static constexpr int kLanes = 4;
  using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

  struct Bounds {
    float least;
    float greatest;
  };

  static float Total(Lanes lanes) { return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]); }

  Bounds Range() const {
    Bounds range = {values_[0], values_[0]};
    for (int i = 1; i < kSize; ++i) {
      range = {std::min(range.least, values_[i]), std::max(range.greatest, values_[i])};
    }
    return range;
  }

  // Calls visit(index, weights, their nearest levels). A level is in range even for a NaN.
  template <typename Visit>
  void ForEachLevel(Grid grid, Visit visit) const {
    constexpr float kRounder = 0x1.8p23F;  // Floats near this are spaced by 1.
    const Lanes low = Lanes{} + static_cast<float>(kLow);
    const Lanes high = Lanes{} + static_cast<float>(kHigh);
    const float inverse = grid.step == 0 ? 0 : 1 / grid.step;
    for (int at = 0; at < kSize; at += kLanes) {
      Lanes x;
      std::memcpy(&x, values_ + at, sizeof(x));
      Lanes q = (x + grid.offset) * inverse;
      q = q > low ? q : low;
      q = q < high ? q : high;
      visit(at, x, (q + kRounder) - kRounder);
    }
  }

  // The best grid, with an offset of at least zero, for the levels that `grid` assigns.
  Grid Refit(Grid grid) const {
    Lanes x_sum = {};
    Lanes q_sum = {};
    Lanes xq = {};
    Lanes qq = {};
    ForEachLevel(grid, [&](int, Lanes x, Lanes q) {
      x_sum += x;
      q_sum += q;
      xq += x * q;
      qq += q * q;
    });
    const float spread = kSize * Total(qq) - Total(q_sum) * Total(q_sum);
    if (spread <= 0) return grid;
    const float step = (kSize * Total(xq) - Total(x_sum) * Total(q_sum)) / spread;
    const float offset = (step * Total(q_sum) - Total(x_sum)) / kSize;
    return offset >= 0 ? Grid{step, offset} : Grid{Total(xq) / Total(qq), 0};
  }

  const float* values_;
};

}  // namespace tandem

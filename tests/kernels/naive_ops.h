// Random data, and the ops' maths in float64. Shares no code with any backend.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/ops.h"

namespace tandem::naive {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// The same on every platform, unlike the standard distributions.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  uint64_t Next();
  float Uniform(float low, float high);
  Floats Uniform(size_t count, float low, float high);
  Floats Bell(size_t count, float deviation = 1);

 private:
  uint64_t state_;
};

// What an op should write, and how far off each value may be.
struct Expected {
  explicit Expected(size_t count = 0) : values(count), tolerances(count) {}
  explicit Expected(const Floats& exact);
  // Each may be off by `relative` times the sum of its own size and the root mean square.
  Expected(Doubles rough, double relative);

  Doubles values;
  Doubles tolerances;
};

struct Weights {
  Matrix shape;
  std::vector<uint8_t> file_bytes;
  Floats values;
};

// Random blocks, with scales of both signs; every seventh row has subnormal halves. Made once and kept.
const Weights& RandomWeights(DType type, int rows, int cols, int count = 1, int seed = 0);

// One quantised row whose halves are 1 and whose other bytes are all `byte`.
Weights ConstantWeights(DType type, int cols, uint8_t byte);

double Sigmoid(double x);

// One row of an Input whose pointers are to host memory.
Doubles InputRow(const Input& input, size_t row, int cols);

// Adds one expert's product with `x`, times `factor`, to `out` from index `at`. The tolerance grows by
// float32's rounding and, if `fast`, by six deviations of the noise of 8 bits per 32 activations.
void AddProduct(const Weights& weights, int expert, const Doubles& x, double factor, bool fast, Expected& out,
                size_t at);

// [rows][used].
std::vector<ExpertChoice> ChooseExperts(const Floats& logits, int experts, int used);

// These take ops whose inputs are in host memory, and keep the state in the layout of the op's.
Doubles Attention(const AttentionOp& op, const std::vector<RowInfo>& rows, Doubles& keys, Doubles& values);
Doubles Delta(const DeltaOp& op, const std::vector<RowInfo>& rows, Doubles& history, Doubles& state);

// A cache's bytes, and back.
std::vector<std::byte> Encode(DType type, const Doubles& values);
Floats Decode(DType type, const std::vector<std::byte>& bytes);

}  // namespace tandem::naive

// Which kernels a product takes. Plain arithmetic, which launches and predictions share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "kernels/cuda/layout.h"
#include "kernels/die_info.h"

namespace tandem::cuda {

inline int Knob(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : usual;
}
#define KNOB(name, usual) ([] { static const int value = Knob(name, -1); return value; }() >= 0 ? Knob(name, 0) : (usual))

inline std::vector<void (*)(bool)>& TraceHooks() { static std::vector<void (*)(bool)> hooks; return hooks; }

enum class Method : uint8_t {
  kMatVec,      // Gives each row the bits that it has alone.
  kFloatTiles,  // Unpacks a weight once for up to 16 rows.
  kHalfTiles,   // Likewise for up to 48, on tensor cores.
  kFloatBlas,   // Expands the weights to memory.
  kHalfBlas,
};

constexpr bool UsesHalves(Method method) {
  return method == Method::kHalfTiles || method == Method::kHalfBlas;
}

// What the choice depends on, besides the product.
struct Arithmetic {
  bool exact = false;
  bool half_blas = false;            // cuBLAS may use tensor cores, as from Volta on.
  bool tensor_cores = false;         // Our kernels may, from Turing on.
  double instructions_per_byte = 0;  // What the die can issue while it reads a byte.

  static Arithmetic Of(const DieInfo& die, Math math, int architecture) {
    const bool fast = math == Math::kFast;
    return {!fast, fast && architecture >= 70, fast && architecture >= 75,
            die.instructions_per_us() / (1e3 * die.read_gb_per_s)};
  }
};

// Up to so many rows take the matvec: on tensor cores, for a dense product and for experts; and in float32.
inline constexpr int kFewRows = 2;
inline constexpr int kFewExpertRows = 4;
inline constexpr int kFewFloatRows = 10;
inline constexpr int kMaxMatVecRows = 64;  // Under exact math, so many do.

// The most tokens in a batch of tiles: in float32, and in the smallest kernel for tensor cores.
inline constexpr int kFloatTileTokens = 16;
inline constexpr int kLeastTileTokens = 8;

// How many rows of a dense product share the matvec's blocks, and so the unpacking of each weight.
constexpr int MatVecGroup(int rows) { return rows <= 2 ? rows : 4; }

// Fewer rows of the step, or of the matrix, do not repay its expansion.
inline constexpr int kMinBlasRows = 65;
inline constexpr int kMinBlasMatrixRows = 1024;

inline Method MethodFor(const Arithmetic& die, const Matrix& matrix, int rows) {
  const bool rounds = matrix.type != DType::kF32;
  if (rows <= (die.exact || !rounds ? kMaxMatVecRows : KNOB("FEW", die.tensor_cores ? kFewRows : kFewFloatRows))) return Method::kMatVec;
  if (!rounds) return Method::kFloatBlas;  // Nothing has to be expanded.
  const bool tall = matrix.rows >= kMinBlasMatrixRows;
  if (die.tensor_cores) return tall && rows >= KNOB("BLAS", 256) ? Method::kHalfBlas : Method::kHalfTiles;
  if (die.half_blas && tall && rows >= kMinBlasRows) return Method::kHalfBlas;
  return tall && rows >= (IsQuantized(matrix.type) ? KNOB("BLAS", 256) : kMinBlasRows) ? Method::kFloatBlas : Method::kFloatTiles;
}

// How many experts the rows choose among them, if at random.
inline double ChosenExperts(int experts, int used, int rows) {
  return experts * (1 - std::pow(1 - static_cast<double>(used) / experts, rows));
}

// For a half of a mixture of experts, whose matrices all take the same kernels. The matvec reads an expert
// for each row that chose it; tiles read it once, but take more instructions to unpack it.
inline Method MethodFor(const Arithmetic& die, const Matrix& routed, bool has_f32, int used, int rows) {
  if (rows <= (die.exact ? kMaxMatVecRows : KNOB("FEWX", kFewExpertRows))) return Method::kMatVec;
  if (die.tensor_cores && !has_f32) return Method::kHalfTiles;
  if (rows > kMaxMatVecRows) return Method::kFloatTiles;
  constexpr double kMatVecSlab = 340, kUnpackSlab = 600, kTileToken = 140;  // Instructions.
  const double reading = static_cast<double>(SlabBytes(routed.type)) * die.instructions_per_byte;
  const double pairs = rows * used;
  const double experts = ChosenExperts(routed.count, used, rows);
  const double tiles = std::max(experts * reading, experts * KNOB("UNPACK", kUnpackSlab) + pairs * kTileToken);
  return pairs * std::max(reading, kMatVecSlab) <= tiles ? Method::kMatVec : Method::kFloatTiles;
}

constexpr bool IsF32(const Matrix& matrix) {
  return matrix.type == DType::kF32 && matrix.rows > 0 && matrix.cols > 0;
}

inline Method MethodFor(const Arithmetic& die, const ExpertsUpOp& op, int rows) {
  return MethodFor(die, op.gate, IsF32(op.gate) || IsF32(op.up) || IsF32(op.shared_gate) || IsF32(op.shared_up),
                   op.used, rows);
}

inline Method MethodFor(const Arithmetic& die, const ExpertsDownOp& op, int rows) {
  return MethodFor(die, op.down, IsF32(op.down) || IsF32(op.shared_down), op.used, rows);
}

// An op's targets, by the form in which they take its input.
struct ProjectParts {
  ProjectParts(const Arithmetic& die, const ProjectOp& op, int rows) : matvec(op), floats(op), halves(op) {
    matvec.target_count = floats.target_count = halves.target_count = 0;
    for (int i = 0; i < op.target_count; ++i) {
      const Method method = MethodFor(die, op.targets[i].matrix, rows);
      ProjectOp& part = method == Method::kMatVec ? matvec : (UsesHalves(method) ? halves : floats);
      part.targets[part.target_count++] = op.targets[i];
    }
  }
  ProjectOp matvec, floats, halves;
};

}  // namespace tandem::cuda

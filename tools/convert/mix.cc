// A bit more per weight quarters what a matrix adds to the KL divergence, and every token pays for the bit.
// So a matrix gets one for about each factor of four by which its weights are more sensitive than most.
// docs/models.md has the measurements.
#include "tools/convert/mix.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

struct Grades {
  DType named;
  DType embedding;  // Costs no time, but room in the file.
  DType down;  // A quarter of a dense model, so finer only where llama.cpp's like-named file pays for that.
  DType fine;
  DType finest;
  int64_t pure_file_type;  // llama.cpp's ids.
  int64_t mixed_file_type;
};

// The finer types are never IQ types, whose matvec takes half as many instructions again on a K80.
constexpr Grades kGrades[] = {
    {DType::kQ2_K, DType::kQ3_K, DType::kQ3_K, DType::kQ3_K, DType::kQ4_K, 10, 10},
    {DType::kQ3_K, DType::kQ4_K, DType::kQ4_K, DType::kQ4_K, DType::kQ5_K, 11, 12},
    {DType::kQ4_K, DType::kQ4_K, DType::kQ5_K, DType::kQ5_K, DType::kQ6_K, 14, 15},
    {DType::kQ5_K, DType::kQ5_K, DType::kQ6_K, DType::kQ6_K, DType::kQ6_K, 16, 17},
    {DType::kQ6_K, DType::kQ6_K, DType::kQ6_K, DType::kQ6_K, DType::kQ8_0, 18, 18},
    {DType::kIQ3_XXS, DType::kQ3_K, DType::kQ3_K, DType::kQ4_K, DType::kQ5_K, 23, 23},
    {DType::kIQ3_S, DType::kQ4_K, DType::kIQ3_S, DType::kQ4_K, DType::kQ5_K, 26, 26},
    {DType::kIQ4_XS, DType::kIQ4_XS, DType::kIQ4_XS, DType::kQ5_K, DType::kQ6_K, 30, 30},
    {DType::kIQ4_NL, DType::kIQ4_NL, DType::kIQ4_NL, DType::kQ5_0, DType::kQ6_K, 25, 25},
    {DType::kMXFP4, DType::kMXFP4, DType::kMXFP4, DType::kQ5_0, DType::kQ6_K, 38, 38},
    {DType::kQ4_0, DType::kQ4_0, DType::kQ4_0, DType::kQ5_0, DType::kQ6_K, 2, 2},
    {DType::kQ4_1, DType::kQ4_1, DType::kQ4_1, DType::kQ5_1, DType::kQ6_K, 3, 3},
    {DType::kQ5_0, DType::kQ5_0, DType::kQ5_0, DType::kQ6_K, DType::kQ6_K, 8, 8},
    {DType::kQ5_1, DType::kQ5_1, DType::kQ5_1, DType::kQ6_K, DType::kQ6_K, 9, 9},
    {DType::kQ8_0, DType::kQ8_0, DType::kQ8_0, DType::kQ8_0, DType::kQ8_0, 7, 7},
    {DType::kBF16, DType::kBF16, DType::kBF16, DType::kBF16, DType::kBF16, 32, 32},
    {DType::kF16, DType::kF16, DType::kF16, DType::kF16, DType::kF16, 1, 1},
    {DType::kF32, DType::kF32, DType::kF32, DType::kF32, DType::kF32, 0, 0},
};
static_assert(std::size(kGrades) == std::size(kDTypes));

const Grades& GradesOf(DType named) {
  return *std::find_if(std::begin(kGrades), std::end(kGrades),
                       [&](const Grades& grades) { return grades.named == named; });
}

bool IsAnyOf(const Tensor& tensor, std::initializer_list<const char*> roles) {
  return std::any_of(roles.begin(), roles.end(), [&](const char* role) {
    return absl::EndsWith("." + tensor.name, absl::StrCat(".", role, ".weight"));
  });
}

// A shared expert's down matrix keeps the routed experts' type: only then does one launch multiply them all.
DType TypeOfRole(const Tensor& tensor, const Grades& grades, bool tied) {
  if (IsAnyOf(tensor, {"ssm_alpha", "ssm_beta", "ssm_ba"})) return DType::kF32;
  if (IsAnyOf(tensor, {"token_embd"})) return tied ? grades.finest : grades.embedding;
  if (IsAnyOf(tensor, {"per_layer_token_embd"})) return grades.embedding;
  if (IsAnyOf(tensor, {"output", "attn_v"})) return grades.finest;
  if (IsAnyOf(tensor,
              {"attn_k", "attn_output", "attn_qkv", "ssm_in", "ssm_out", "ffn_gate_shexp", "ffn_up_shexp"}))
    return grades.fine;
  return IsAnyOf(tensor, {"ffn_down"}) ? grades.down : grades.named;
}

// The type with blocks of 32 that stands in for one with larger blocks. Experts are most of a file, so a mix
// gives them the next finer one.
DType StandIn(DType wanted, bool mixed_experts) {
  if (wanted == DType::kIQ4_XS) return DType::kIQ4_NL;
  if (RowBytes(wanted, 256) < RowBytes(DType::kIQ4_XS, 256)) return DType::kQ4_0;
  if (mixed_experts && wanted == DType::kQ4_K) return DType::kQ5_0;
  return mixed_experts && wanted == DType::kQ5_K ? DType::kQ5_1 : DType::kQ8_0;
}

DType FitToRows(DType wanted, int64_t cols, bool mixed_experts) {
  for (const DType type : {wanted, StandIn(wanted, mixed_experts)}) {
    if (cols % InfoOf(type).block_weights == 0) return type;
  }
  return DType::kF16;
}

}  // namespace

TypeChoice ChooseType(const Tensor& tensor, Mix mix, bool tied) {
  if (tensor.rows == 1 || absl::EndsWith(tensor.name, ".bias") ||
      IsAnyOf(tensor, {"ffn_gate_inp", "ssm_conv1d"}))
    return {DType::kF32, TypeReason::kRole};
  const bool mixes = !mix.pure && IsQuantized(mix.named);
  const DType wanted = mixes ? TypeOfRole(tensor, GradesOf(mix.named), tied) : mix.named;
  const bool expert = IsAnyOf(tensor, {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_down_shexp"});
  const DType type = FitToRows(wanted, tensor.cols, mixes && expert);
  if (mixes && IsQuantized(tensor.type) && tensor.type != type &&
      tensor.row_bytes() <= RowBytes(type, tensor.cols))
    return {tensor.type, TypeReason::kKept};
  return {type, type == wanted ? TypeReason::kRole : TypeReason::kNarrow};
}

void LabelFileType(Mix mix, Metadata& metadata) {
  const Grades& grades = GradesOf(mix.named);
  metadata.Set("general.file_type", mix.pure ? grades.pure_file_type : grades.mixed_file_type);
  metadata.Set("general.quantization_version", int64_t{2});
}

}  // namespace tandem

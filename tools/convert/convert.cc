#include "tools/convert/convert.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/quant/quant.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

// The quantised types' multipliers are halves, so the range of a half is safe for them all.
float LargestWeight(DType type) {
  return type == DType::kF32 || type == DType::kBF16 ? std::numeric_limits<float>::max() : 65504;
}

// `source` and `faulty` must outlive the result, which sets `faulty` on meeting a weight it cannot hold.
Tensor Retyped(const Tensor& source, DType type, std::atomic<const Tensor*>& faulty) {
  Tensor result = source;
  result.type = type;
  result.row = [&source, type, &faulty](int64_t index, uint8_t* scratch) -> const uint8_t* {
    thread_local std::vector<uint8_t> made;
    thread_local std::vector<float> weights;
    made.resize(source.row_bytes());
    weights.resize(source.cols);
    const uint8_t* row = source.row(index, made.data());
    DequantizeRow(source.type, row, source.cols, weights.data());
    const auto fits = [largest = LargestWeight(type)](float weight) { return std::fabs(weight) <= largest; };
    if (!std::all_of(weights.begin(), weights.end(), fits)) faulty = &source;
    if (type == source.type) return row;
    QuantizeRow(type, weights.data(), source.cols, scratch);
    return scratch;
  };
  return result;
}

}  // namespace

DType TypeFor(const Tensor& tensor, DType wanted) {
  if (tensor.rows == 1 || absl::StrContains(tensor.name, "ffn_gate_inp") ||
      absl::StrContains(tensor.name, "ssm_conv1d")) {
    return DType::kF32;
  }
  const bool coarse = RowBytes(wanted, 256) < RowBytes(DType::kIQ4_XS, 256);
  for (const DType type : {wanted, wanted == DType::kIQ4_XS ? DType::kIQ4_NL
                                   : coarse                 ? DType::kQ4_0
                                                            : DType::kQ8_0}) {
    if (tensor.cols % InfoOf(type).block_weights == 0) return type;
  }
  return DType::kF16;
}

void LabelFileType(DType type, Metadata& metadata) {
  constexpr std::pair<DType, int64_t> kFileTypes[] = {
      {DType::kF32, 0},     {DType::kF16, 1},      {DType::kQ4_0, 2},   {DType::kQ8_0, 7},
      {DType::kQ3_K, 11},   {DType::kQ4_K, 14},    {DType::kQ5_K, 16},  {DType::kQ6_K, 18},
      {DType::kBF16, 32},   {DType::kQ2_K, 10},    {DType::kQ4_1, 3},   {DType::kQ5_0, 8},
      {DType::kQ5_1, 9},    {DType::kIQ3_XXS, 23}, {DType::kIQ3_S, 26}, {DType::kIQ4_XS, 30},
      {DType::kIQ4_NL, 25}, {DType::kMXFP4, 38}};
  static_assert(std::size(kFileTypes) == std::size(kDTypes));
  for (const auto& [listed, id] : kFileTypes) {
    if (listed == type) metadata.Set("general.file_type", id);
  }
  metadata.Set("general.quantization_version", int64_t{2});
}

absl::Status Convert(const Checkpoint& source, DType wanted, const std::string& path, int threads,
                     const Progress& progress) {
  std::atomic<const Tensor*> faulty = nullptr;
  Checkpoint result = source;
  LabelFileType(wanted, result.metadata);
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    result.tensors[i] = Retyped(source.tensors[i], TypeFor(source.tensors[i], wanted), faulty);
  }
  const auto check = [&] {
    const Tensor* tensor = faulty;
    if (tensor == nullptr) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("tensor ", Quoted(tensor->name),
                                            " has a weight that is not a number or is too large for ",
                                            std::string(InfoOf(TypeFor(*tensor, wanted)).name),
                                            "; download the model again, or convert it to BF16"));
  };
  return WriteGguf(result, path, {threads, progress, check});
}

}  // namespace tandem

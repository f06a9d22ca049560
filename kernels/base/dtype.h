// Element types of weights and caches. nvcc compiles this header too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tandem {

// The values are GGUF's type ids.
enum class DType : uint8_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ3_XXS = 18,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ4_XS = 23,
  kBF16 = 30,
  kMXFP4 = 39,
};

// A row in a file is a run of blocks.
struct DTypeInfo {
  DType type;
  std::string_view name;
  int block_weights;
  int block_bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
    {DType::kF32, "F32", 1, 4},         {DType::kF16, "F16", 1, 2},
    {DType::kBF16, "BF16", 1, 2},       {DType::kQ4_0, "Q4_0", 32, 18},
    {DType::kQ8_0, "Q8_0", 32, 34},     {DType::kQ3_K, "Q3_K", 256, 110},
    {DType::kQ4_K, "Q4_K", 256, 144},   {DType::kQ5_K, "Q5_K", 256, 176},
    {DType::kQ6_K, "Q6_K", 256, 210},   {DType::kQ2_K, "Q2_K", 256, 84},
    {DType::kQ4_1, "Q4_1", 32, 20},     {DType::kQ5_0, "Q5_0", 32, 22},
    {DType::kQ5_1, "Q5_1", 32, 24},     {DType::kIQ3_XXS, "IQ3_XXS", 256, 98},
    {DType::kIQ3_S, "IQ3_S", 256, 110}, {DType::kIQ4_XS, "IQ4_XS", 256, 136},
    {DType::kIQ4_NL, "IQ4_NL", 32, 18}, {DType::kMXFP4, "MXFP4", 32, 17},
};

constexpr DTypeInfo InfoOf(DType type) {
  for (const DTypeInfo& info : kDTypes) {
    if (info.type == type) return info;
  }
  return kDTypes[0];
}

constexpr bool IsQuantized(DType type) { return InfoOf(type).block_weights > 1; }

// Bytes that `weights` consecutive weights take in a file. They must be whole blocks.
constexpr size_t RowBytes(DType type, int64_t weights) {
  return static_cast<size_t>(weights / InfoOf(type).block_weights) * InfoOf(type).block_bytes;
}

// Empty if the type is not one that tandem supports. Names match in any letter case.
std::optional<DType> DTypeFromId(uint32_t gguf_id);
std::optional<DType> DTypeFromName(std::string_view name);

}  // namespace tandem

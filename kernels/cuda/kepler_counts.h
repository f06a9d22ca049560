// Written by tools/count_instructions.sh; do not edit. Instructions of a warp, in CUDA 11.8's sm_37 code.
// A count leaves out the loops within, and takes both sides of every branch.
#pragma once

#include "kernels/base/dtype.h"

namespace tandem::cuda {

// clang-format off
struct TypeCounts {
  DType type;
  int multiply[3];  // A slab in the matvec's loop, for one, two and four rows.
  int expand;       // A slab to floats, for cuBLAS.
  int tile_slab;    // The unpacking of a slab, in a product by tiles.
  int tile_rest;    // What that kernel does outside its hot loop, for each tile.
};
inline constexpr TypeCounts kTypeCounts[] = {
    {DType::kF32, {416, 624, 1036}, 231, 125, 432},
    {DType::kF16, {544, 752, 1168}, 357, 284, 430},
    {DType::kQ4_0, {322, 479, 793}, 525, 464, 450},
    {DType::kQ4_1, {330, 493, 819}, 525, 464, 450},
    {DType::kQ5_0, {335, 492, 806}, 539, 476, 441},
    {DType::kQ5_1, {343, 506, 832}, 540, 476, 452},
    {DType::kQ8_0, {342, 499, 813}, 546, 492, 482},
    {DType::kQ2_K, {369, 540, 882}, 582, 580, 439},
    {DType::kQ3_K, {332, 492, 812}, 546, 496, 446},
    {DType::kQ4_K, {356, 521, 851}, 560, 556, 470},
    {DType::kQ5_K, {369, 534, 864}, 574, 575, 493},
    {DType::kQ6_K, {337, 498, 820}, 553, 501, 480},
    {DType::kIQ3_XXS, {578, 737, 1055}, 882, 820, 465},
    {DType::kIQ4_NL, {482, 639, 953}, 1043, 624, 454},
    {DType::kIQ3_S, {539, 698, 1016}, 847, 711, 458},
    {DType::kIQ4_XS, {496, 655, 973}, 1043, 680, 461},
    {DType::kBF16, {544, 752, 1168}, 357, 141, 434},
    {DType::kMXFP4, {501, 658, 972}, 1057, 576, 488},
};

struct AttendCounts {
  int dims;  // Of a lane.
  int keys;  // Four keys for eight queries.
  int warp;  // The rest.
};
inline constexpr AttendCounts kAttendCounts[] = {
    {2, 454, 961},
    {4, 622, 1142},
    {8, 979, 1485},
};

inline constexpr int kPrepareHead = 945;
inline constexpr int kJoinWarp = 665;
inline constexpr int kDeltaDecodeWarp = 805;
inline constexpr int kDeltaConvolve = 1603;
inline constexpr int kDeltaChunk = 125;
inline constexpr int kDeltaToken = 187;
// clang-format on

}  // namespace tandem::cuda

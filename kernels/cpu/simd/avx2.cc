#if defined(__x86_64__)
#define TANDEM_SIMD_AVX2
#include "kernels/cpu/simd/table.h"

namespace tandem::cpu {

const Kernels kAvx2Kernels = avx2::kTable;

}  // namespace tandem::cpu
#endif

#if defined(__x86_64__)
#define TANDEM_SIMD_AVX
#include "kernels/cpu/simd/table.h"

namespace tandem::cpu {

const Kernels kAvxKernels = avx::kTable;

}  // namespace tandem::cpu
#endif

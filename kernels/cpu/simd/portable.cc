#include "kernels/cpu/simd/table.h"

namespace tandem::cpu {

const Kernels kPortableKernels = portable::kTable;

}  // namespace tandem::cpu

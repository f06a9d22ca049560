// Integer rounding. nvcc compiles this header too.
#pragma once

namespace tandem {

template <typename T, typename U>
constexpr T CeilDiv(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <typename T, typename U>
constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * static_cast<T>(multiple);
}

}  // namespace tandem

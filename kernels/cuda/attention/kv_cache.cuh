// One head in one page of a KV cache, in each of its types. A position may count from the sequence's start.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/tensor_core.cuh"

namespace tandem::cuda {

// A lane's kDims adjacent elements of a vector, loaded at once.
template <typename T, int kDims>
struct alignas(sizeof(T) * kDims < 16 ? sizeof(T) * kDims : 16) Slice {
  T elements[kDims];
  TANDEM_DEVICE float operator[](int i) const { return static_cast<float>(elements[i]); }
};

template <>
struct Slice<__half, 8> {
  uint4 words;
  TANDEM_DEVICE float operator[](int i) const {
    const uint32_t pairs[4] = {words.x, words.y, words.z, words.w};
    return __half2float(__ushort_as_half(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)));
  }
  TANDEM_DEVICE uint4 Halves() const { return words; }
};

// How far the page of `position` lies from page 0. The table arrives by a copy, which no kernel overlaps.
TANDEM_DEVICE size_t PageOffset(const AttentionOp& op, int sequence, int position) {
  const uint32_t index = sequence * op.table_pitch + static_cast<uint32_t>(position) / kPageTokens;
  return static_cast<uint32_t>(__ldg(op.page_table + index)) * op.page_bytes;
}

TANDEM_DEVICE uint32_t IndexInPage(int position, int dims, int dim) {
  return static_cast<uint32_t>(position) % kPageTokens * dims + dim;
}

// [kPageTokens][head_dim].
template <typename T>
struct FloatCache {
  static constexpr bool kGivesHalves = std::is_same_v<T, __half>;
  T* rows;
  int dims;

  TANDEM_DEVICE FloatCache(const AttentionOp& op, std::byte* page, int kv_head)
      : rows(reinterpret_cast<T*>(page) + kv_head * kPageTokens * op.head_dim), dims(op.head_dim) {}

  TANDEM_DEVICE void Store(int position, int dim, float value) const {
    rows[IndexInPage(position, dims, dim)] = static_cast<T>(value);
  }

  TANDEM_DEVICE const void* Address(int position, int dim) const {
    return rows + IndexInPage(position, dims, dim);
  }

  template <int kDims>
  using Loaded = Slice<T, kDims>;

  template <int kDims>
  TANDEM_DEVICE Loaded<kDims> Load(int position, int dim) const {
    return *reinterpret_cast<const Slice<T, kDims>*>(rows + IndexInPage(position, dims, dim));
  }

  // Eight halves that are not needed again soon, and so are the first to leave the caches.
  TANDEM_DEVICE Loaded<8> LoadOnce(int position, int dim) const {
    return {__ldcs(static_cast<const uint4*>(Address(position, dim)))};
  }

  // Eight elements, or zeros, for AwaitCopies.
  TANDEM_DEVICE void CopyHalves(int position, int dim, bool present, uint4* to) const {
    StartCopy(to, Address(position, dim), present);
  }
};

// Q8_0: [kPageTokens][head_dim] codes, then [kPageTokens][head_dim / 32] scales, so that loads are aligned.
struct ByteCache {
  static constexpr bool kGivesHalves = true;
  int8_t* codes;
  __half* scales;
  int dims;

  TANDEM_DEVICE ByteCache(const AttentionOp& op, std::byte* page, int kv_head) : dims(op.head_dim) {
    const int elements = kPageTokens * dims;
    codes = reinterpret_cast<int8_t*>(page) + kv_head * (elements + elements / 16);
    scales = reinterpret_cast<__half*>(codes + elements);
  }

  // A whole warp calls this, for 32 adjacent elements.
  TANDEM_DEVICE void Store(int position, int dim, float value) const {
    const float scale = WarpLargest(fabsf(value)) / 127;
    codes[IndexInPage(position, dims, dim)] = static_cast<int8_t>(scale > 0 ? roundf(value / scale) : 0);
    if (LaneId() == 0) scales[IndexInPage(position, dims, dim) / kWarp] = scale;
  }

  TANDEM_DEVICE const void* Address(int position, int dim) const {
    return codes + IndexInPage(position, dims, dim);
  }

  template <int kDims>
  struct Loaded {
    Slice<int8_t, kDims> codes;
    __half scale;
    TANDEM_DEVICE float operator[](int i) const { return codes[i] * static_cast<float>(scale); }

    // Of eight. A byte plus 128, as the fraction of 1024, is that much more.
    TANDEM_DEVICE uint4 Halves() const {
      const uint2 words = reinterpret_cast<const uint2&>(codes);
      const auto pair = [&](uint32_t word, uint32_t bytes) {
        const uint32_t code =
            MaskedHalves(__byte_perm(word ^ 0x80808080U, 0, bytes), 0x00FF00FFU, 0x64006400U, 0x64806480U);
        return FmaHalves(code, __half_as_ushort(scale) * 0x10001U, 0);
      };
      return {pair(words.x, 0x1100), pair(words.x, 0x3322), pair(words.y, 0x1100), pair(words.y, 0x3322)};
    }
  };

  template <int kDims>
  TANDEM_DEVICE Loaded<kDims> Load(int position, int dim) const {
    const uint32_t at = IndexInPage(position, dims, dim);
    return {*reinterpret_cast<const Slice<int8_t, kDims>*>(codes + at), scales[at / kWarp]};
  }

  TANDEM_DEVICE Loaded<8> LoadOnce(int position, int dim) const {
    const uint32_t at = IndexInPage(position, dims, dim);
    Loaded<8> eight = {{}, __ldcs(scales + at / kWarp)};
    reinterpret_cast<uint2&>(eight.codes) = __ldcs(reinterpret_cast<const uint2*>(codes + at));
    return eight;
  }

  TANDEM_DEVICE void CopyHalves(int position, int dim, bool present, uint4* to) const {
    const uint4 halves = Load<8>(position, dim).Halves();
    *to = present ? halves : uint4{};
  }
};

}  // namespace tandem::cuda

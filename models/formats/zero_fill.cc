#include "models/formats/zero_fill.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "models/formats/descriptor.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

constexpr uint64_t kProbes = 256;
constexpr size_t kMostHoles = 256;
constexpr uint64_t kShortestRun = 4096;
constexpr uint64_t kMargin = 64;
constexpr uint64_t kChanceZeros = 16;  // A dense row may start or end with fewer than this.

bool AllZero(std::string_view bytes) { return bytes.find_first_not_of('\0') == std::string_view::npos; }

// Floats widened from BF16 are half zeros.
bool IsDense(std::string_view bytes) {
  return static_cast<size_t>(std::count(bytes.begin(), bytes.end(), '\0')) <= bytes.size() * 5 / 8;
}

// A norm of zeros alone could be deliberate; a hole does not stop at the tensor's edges.
bool LiesInAHole(std::string_view file, const TensorPlace& norm) {
  return norm.offset >= kMargin && AllZero(file.substr(norm.offset - kMargin, norm.bytes + 2 * kMargin));
}

// Quantisers write a block of tiny weights as zeros, and its neighbour may have zeros for its scales.
bool IsNearABlocksEdge(DType type, uint64_t column) {
  const uint64_t block = InfoOf(type).block_bytes;
  return IsQuantized(type) && std::min(column % block, block - column % block) <= block / 8;
}

// Whether zeros that start (or else end) at `edge` cut through a row, where the row beside it has weights.
// In a matrix with padded columns it would not.
bool CutsARow(std::string_view file, const TensorPlace& tensor, uint64_t edge, bool start) {
  if (edge < tensor.offset + kMargin || edge + kMargin > tensor.offset + tensor.bytes) return false;
  const uint64_t column = (edge - tensor.offset) % tensor.row_bytes;
  const uint64_t lost = start ? tensor.row_bytes - column : column;
  if (column == 0 || lost < kChanceZeros || IsNearABlocksEdge(tensor.type, column) ||
      !IsDense(file.substr(start ? edge - kMargin : edge, kMargin))) {
    return false;
  }
  const uint64_t row = edge - column;
  if (start) return row == tensor.offset || !AllZero(file.substr(edge - tensor.row_bytes, lost));
  const uint64_t next = row + tensor.row_bytes;
  return next == tensor.offset + tensor.bytes || !AllZero(file.substr(next, lost));
}

// Ascending. Space that was reserved and never written counts as a hole, until the file is copied.
std::vector<uint64_t> PlacesToLook(const Descriptor& descriptor, uint64_t size) {
  std::vector<uint64_t> places;
  for (off_t data = 0; data >= 0 && places.size() < kMostHoles;) {
    const off_t hole = lseek(descriptor.get(), data, SEEK_HOLE);
    if (hole < 0 || static_cast<uint64_t>(hole) >= size) break;
    places.push_back(hole);
    data = lseek(descriptor.get(), hole, SEEK_DATA);
  }
  for (uint64_t probe = 1; probe <= kProbes; ++probe) places.push_back((size - kMargin) * probe / kProbes);
  std::sort(places.begin(), places.end());
  return places;
}

// Not through the mapping, where each touch would read far ahead.
bool HasZerosAt(const Descriptor& file, off_t place) {
  std::array<char, kMargin> bytes = {};
  return pread(file.get(), bytes.data(), bytes.size(), place) == kMargin &&
         AllZero({bytes.data(), bytes.size()});
}

// From zeros at `place`, to zeros that lie one `step` before weights or the file's edge. A run may be
// gigabytes long, so the strides double and then halve.
uint64_t SkipZeros(const Descriptor& file, uint64_t place, off_t step) {
  auto at = static_cast<off_t>(place);
  off_t stride = step;
  for (; HasZerosAt(file, at + stride); stride *= 2) at += stride;
  while (stride != step) {
    stride /= 2;
    if (HasZerosAt(file, at + stride)) at += stride;
  }
  return at;
}

absl::Status Unfinished(const MappedFile& file, const TensorPlace& tensor) {
  return Damaged(file.path(), absl::StrCat("has zeros in place of tensor ", Quoted(tensor.name),
                                           ": its download was preallocated and did not finish"));
}

}  // namespace

absl::Status CheckNotZeroFilled(const MappedFile& file, const std::vector<TensorPlace>& tensors) {
  const std::string_view bytes = file.bytes();
  for (const TensorPlace& tensor : tensors) {
    if (absl::EndsWith(tensor.name, "norm.weight") && LiesInAHole(bytes, tensor))
      return Unfinished(file, tensor);
  }
  if (bytes.size() < kShortestRun) return absl::OkStatus();
  const Descriptor descriptor(open(file.path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!descriptor.valid()) return FileError(errno, "open", file.path());
  constexpr off_t kStep = kShortestRun;
  uint64_t end = 0;
  for (const uint64_t place : PlacesToLook(descriptor, bytes.size())) {
    if (place < end || !HasZerosAt(descriptor, static_cast<off_t>(place))) continue;
    const uint64_t begin = bytes.find_last_not_of('\0', SkipZeros(descriptor, place, -kStep)) + 1;
    end = std::min(bytes.find_first_not_of('\0', SkipZeros(descriptor, place, kStep)), bytes.size());
    if (end - begin < kShortestRun) continue;
    // A stride may have leapt over weights, so that the two edges are those of different runs.
    const bool begins = AllZero(bytes.substr(begin, kShortestRun));
    const bool ends = AllZero(bytes.substr(end - kShortestRun, kShortestRun));
    for (const TensorPlace& tensor : tensors) {
      if ((begins && CutsARow(bytes, tensor, begin, /*start=*/true)) ||
          (ends && CutsARow(bytes, tensor, end, /*start=*/false)))
        return Unfinished(file, tensor);
    }
  }
  return absl::OkStatus();
}

}  // namespace tandem

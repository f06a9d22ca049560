#include "models/formats/near_miss.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

constexpr size_t kMargin = 64;

bool AllZero(std::string_view bytes) { return bytes.find_first_not_of('\0') == std::string_view::npos; }

// A norm of zeros alone could be deliberate; a hole does not stop at the tensor's edges.
bool LiesInAHole(std::string_view file, const TensorPlace& norm) {
  if (norm.offset < kMargin) return false;
  return AllZero(file.substr(norm.offset - kMargin, norm.bytes + 2 * kMargin));
}

bool BreaksOffAt(std::string_view file, const TensorPlace& tensor, uint64_t end) {
  if (end <= tensor.offset || end >= tensor.offset + tensor.bytes) return false;
  const uint64_t column = (end - tensor.offset) % tensor.row_bytes;
  if (column < kMargin || column + kMargin > tensor.row_bytes) return false;
  const std::string_view before = file.substr(end - kMargin, kMargin);
  return static_cast<size_t>(std::count(before.begin(), before.end(), '\0')) <= kMargin * 5 / 8;
}

absl::Status Unfinished(const MappedFile& file, const TensorPlace& tensor) {
  return Damaged(file.path(), absl::StrCat("has zeros in place of tensor ", Quoted(tensor.name),
                                           ": its download was preallocated and did not finish"));
}

}  // namespace

absl::Status CheckNotAStandIn(const MappedFile& file) {
  const std::string& path = file.path();
  if (file.bytes().empty()) return Damaged(path, "is empty");
  std::string start(file.bytes().substr(0, 256));
  if (start.size() >= 8 && AllZero(start)) {
    return Damaged(path, "starts with zeros: its download was preallocated and did not finish");
  }
  if (absl::StartsWith(start, "PK\3\4") || absl::StartsWith(start, "\x1f\x8b\x08")) {
    return absl::FailedPreconditionError(
        path + " is an archive or a PyTorch checkpoint; unpack it, or get the model as GGUF or safetensors");
  }
  if (absl::StartsWith(start, "\xEF\xBB\xBF")) start.erase(0, 3);
  absl::StripLeadingAsciiWhitespace(&start);
  if (absl::StartsWith(start, "version https://git-lfs")) {
    return absl::FailedPreconditionError(
        path + " is a Git LFS pointer, not the file itself; run 'git lfs pull', or use hf:OWNER/NAME");
  }
  for (const char* opening : {"<!doctype", "<html", "<head", "<?xml", "<!--"}) {
    if (absl::StartsWithIgnoreCase(start, opening)) {
      return absl::FailedPreconditionError(
          path +
          " is an HTML page, not a model; download from the file's /resolve/ address, or use hf:OWNER/NAME");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckNotZeroFilled(const MappedFile& file, const std::vector<TensorPlace>& tensors) {
  const std::string_view bytes = file.bytes();
  for (const TensorPlace& tensor : tensors) {
    if (absl::EndsWith(tensor.name, "norm.weight") && LiesInAHole(bytes, tensor))
      return Unfinished(file, tensor);
  }
  constexpr uint64_t kShortestHole = 4096;
  const uint64_t end = bytes.find_last_not_of('\0') + 1;
  if (bytes.size() - end < kShortestHole) return absl::OkStatus();
  for (const TensorPlace& tensor : tensors) {
    if (BreaksOffAt(bytes, tensor, end)) return Unfinished(file, tensor);
  }
  return absl::OkStatus();
}

}  // namespace tandem

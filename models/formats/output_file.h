#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "models/formats/descriptor.h"
#include "models/formats/temporary_name.h"

namespace tandem {

// A file that appears whole or not at all: until Commit, whatever `path` held is untouched. A symbolic
// link is followed. A pipe, a device or an open descriptor such as /dev/stdout is written in place.
class OutputFile {
 public:
  // Fails at once if the disk cannot take `expected_bytes`.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path, uint64_t expected_bytes);

  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() = default;

  absl::Status Write(std::string_view bytes);
  absl::Status Commit();

 private:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}

  std::string path_;
  std::string target_;                      // What the rename replaces. Empty when writing in place.
  std::optional<TemporaryName> temporary_;  // Empty while the data has no name.
  Descriptor descriptor_;
};

// Saves `bytes` through an OutputFile.
absl::Status WriteWholeFile(const std::string& path, std::string_view bytes);

// Fails, with both sizes, if the disk that holds `folder` has less than `bytes` free.
absl::Status CheckFreeSpace(const std::string& folder, uint64_t bytes);

}  // namespace tandem

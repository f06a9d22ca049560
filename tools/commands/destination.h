// Where a flag such as --json sends its result.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/base/status.h"
#include "models/formats/output_file.h"
#include "tools/commands/console.h"

namespace tandem {

// A file that appears whole or not at all; standard output for "-"; nowhere for "". Open it before the
// work, so that a bad name is found in time.
class Destination {
 public:
  static absl::StatusOr<Destination> Open(const std::string& path, uint64_t expected_bytes = 0) {
    Destination destination;
    destination.standard_output_ = path == "-";
    if (!path.empty() && path != "-") {
      ASSIGN_OR_RETURN(destination.file_, OutputFile::Create(path, expected_bytes));
    }
    return destination;
  }

  absl::Status Write(std::string_view bytes) {
    if (standard_output_) return Print(bytes);
    return file_ ? file_->Write(bytes) : absl::OkStatus();
  }

  absl::Status Commit() { return file_ ? file_->Commit() : absl::OkStatus(); }

  // Prints results for people: on standard error if standard output is taken.
  absl::Status PrintBeside(std::string_view text) const {
    if (!standard_output_) return Print(text);
    PrintAside(text);
    return absl::OkStatus();
  }

 private:
  bool standard_output_ = false;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace tandem

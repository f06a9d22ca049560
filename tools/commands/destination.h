// Where a flag such as --json sends its result.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "kernels/base/status.h"
#include "models/formats/output_file.h"
#include "tools/commands/command.h"
#include "tools/commands/console.h"

namespace tandem {

// A file that appears whole or not at all; standard output for "-"; nowhere for "". Open it before the
// work, so that a bad name is found in time. It never replaces a model's weights, or one of `inputs`.
class Destination {
 public:
  static absl::StatusOr<Destination> Open(const std::string& path, const std::vector<std::string>& inputs,
                                          uint64_t expected_bytes = 0) {
    Destination destination;
    destination.standard_output_ = path == "-";
    if (!path.empty() && path != "-") {
      RETURN_IF_ERROR(CheckReplaceable(path, inputs));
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
  static absl::Status CheckReplaceable(const std::string& path, const std::vector<std::string>& inputs) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) return absl::OkStatus();
    if (absl::EndsWithIgnoreCase(path, ".gguf") || absl::EndsWithIgnoreCase(path, ".safetensors"))
      return UsageError(path + " is a model's file, and the result would replace it; give another name");
    for (const std::string& input : inputs) {
      if (std::filesystem::equivalent(path, input, ignored))
        return UsageError(path +
                          " is read by this command, and the result would replace it; give another name");
    }
    return absl::OkStatus();
  }

  bool standard_output_ = false;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace tandem

#include "tools/convert/convert.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"
#include "models/spec.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/destination.h"
#include "tools/cli/gguf_flags.h"

namespace tandem {
namespace {

class ConvertCommand final : public Command {
 public:
  About about() const override {
    return {"convert",
            "Convert a model to a GGUF file, and quantise it",
            {"tandem convert hf:HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --type Q8_0",
             "tandem convert model-BF16.gguf model-Q3_K.gguf --type Q3_K"}};
  }

  void Declare(Flags& flags) override {
    flags.Argument("SOURCE", kModelHelp, &source_);
    output_.Declare(flags, /*type_required=*/true);
  }

  absl::Status Run() override {
    if (output_.path == "-") output_.path = "/dev/stdout";
    RETURN_IF_ERROR(CheckReplaceable(output_.path, {source_}, /*gguf=*/true));
    ASSIGN_OR_RETURN(const Checkpoint source, OpenCheckpoint(source_, ConsoleProgress()));
    RETURN_IF_ERROR(CheckSparesOtherFiles(source));
    RETURN_IF_ERROR(DescribeModel(source).status());
    const std::string contents = Survey(source);
    RETURN_IF_ERROR(Convert(source, output_.mix, output_.path, output_.threads, ConsoleProgress()));
    spdlog::info("wrote {}: {}", output_.path, contents);
    return absl::OkStatus();
  }

 private:
  // The result may replace SOURCE itself, but no file that comes with it, such as that of its MTP block.
  absl::Status CheckSparesOtherFiles(const Checkpoint& source) const {
    const auto is_output = [&](const std::string& path) {
      std::error_code ignored;
      return std::filesystem::equivalent(path, output_.path, ignored);
    };
    if (is_output(source_)) return absl::OkStatus();
    for (const FileStamp& file : source.files) {
      if (!is_output(file.path)) continue;
      return UsageError(absl::StrCat(output_.path, " is read as a part of ", source_,
                                     ", and the result would replace it; give another name"));
    }
    return absl::OkStatus();
  }

  // Tells of tensors that will not be as the user may expect, and returns the bytes of each type as text.
  std::string Survey(const Checkpoint& source) const {
    std::map<DType, uint64_t> bytes;
    std::map<TypeReason, int> reasons;
    int requantised = 0;
    const std::vector<TypeChoice> choices = ChooseTypes(source, output_.mix);
    for (size_t i = 0; i < choices.size(); ++i) {
      const Tensor& tensor = source.tensors[i];
      const DType type = choices[i].type;
      bytes[type] += RowBytes(type, tensor.cols) * tensor.rows * tensor.count;
      ++reasons[choices[i].reason];
      if (type != tensor.type && IsQuantized(type) && IsQuantized(tensor.type) && tensor.type != DType::kQ8_0)
        ++requantised;
    }
    if (const int narrow = reasons[TypeReason::kNarrow]; narrow > 0)
      spdlog::info("{} matrices take a larger type, because their rows are not whole blocks of the usual one",
                   narrow);
    if (const int kept = reasons[TypeReason::kKept]; kept > 0) {
      spdlog::info(
          "{} matrices keep their quantised type, which the new one would neither shrink nor improve; --pure "
          "converts them too",
          kept);
    }
    if (requantised > 0) {
      spdlog::warn(
          "{} matrices are quantised already, so the errors add up; an F16, BF16 or Q8_0 source does better",
          requantised);
    }
    std::string contents;
    for (const auto& [type, size] : bytes) {
      absl::StrAppend(&contents, contents.empty() ? "" : ", ", HumanBytes(size), " of ",
                      std::string(InfoOf(type).name));
    }
    return contents;
  }

  std::string source_;
  GgufFlags output_;
};

}  // namespace

std::unique_ptr<Command> MakeConvertCommand() { return std::make_unique<ConvertCommand>(); }

}  // namespace tandem

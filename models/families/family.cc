#include "models/families/family.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "models/families/unimplemented.h"
#include "models/quoted.h"
#include "models/spec.h"

namespace tandem {
namespace {

bool IsMtpFile(const Checkpoint& checkpoint) {
  const auto has = [&](const char* part) {
    return std::any_of(checkpoint.tensors.begin(), checkpoint.tensors.end(),
                       [&](const Tensor& tensor) { return absl::StrContains(tensor.name, part); });
  };
  return has(".nextn.eh_proj.") && !has("blk.0.");
}

}  // namespace

// Each is defined in the file of its name.
Family Gemma3Family();
Family Gemma4Family();
Family GlimmerFamily();
Family GptOssFamily();
Family LlamaFamily();
Family Mistral3Family();
Family Qwen2Family();
Family Qwen3Family();
Family Qwen35Family();
Family Qwen3NextFamily();

const std::vector<Family>& Families() {
  static const auto* const families = new std::vector<Family>{
      LlamaFamily(),     Mistral3Family(), Qwen2Family(),  Qwen3Family(),  Qwen35Family(),
      Qwen3NextFamily(), Gemma3Family(),   Gemma4Family(), GptOssFamily(), GlimmerFamily()};
  return *families;
}

FoundArchitecture FindArchitecture(const Metadata& metadata) {
  const std::string name = metadata.String("general.architecture").value_or("");
  const bool experts = metadata.Int(name + ".expert_count").value_or(0) != 0;
  FoundArchitecture found;
  for (const Family& family : Families()) {
    for (const Architecture& architecture : family.architectures) {
      if (name == architecture.name && (found.family == nullptr || architecture.experts == experts))
        found = {&family, &architecture};
    }
  }
  return found;
}

absl::StatusOr<ModelSpec> DescribeModel(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const std::string name, checkpoint.metadata.String("general.architecture"));
  if (const auto [family, architecture] = FindArchitecture(checkpoint.metadata); family != nullptr) {
    if (family->has_mtp && IsMtpFile(checkpoint)) {
      return absl::FailedPreconditionError(
          "this is a side file with a model's MTP block, and none of its layers; give the model's own GGUF "
          "file, which uses the mtp- file beside it");
    }
    SpecBuilder builder(checkpoint, name);
    RefuseWhatIsNotImplemented(builder, *family);
    family->add_layers(builder, family->attention, architecture->experts);
    return builder.Finish();
  }
  std::set<std::string> known;
  for (const Family& family : Families()) {
    for (const Architecture& architecture : family.architectures) known.insert(architecture.name);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the model's architecture is ", Quoted(name),
                   "; use a model of one of these: ", absl::StrJoin(known, ", ")));
}

}  // namespace tandem

// The table of architectures.
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/arch/blocks.h"
#include "models/quoted.h"
#include "models/spec.h"

namespace tandem {
namespace {

constexpr AttentionStyle kLlama = {/*adjacent_rope=*/true};
constexpr AttentionStyle kQwen2 = {};
constexpr AttentionStyle kQwen3 = {/*adjacent_rope=*/false, /*qk_norm=*/true};

struct Architecture {
  const char* name;
  void (*add_layers)(SpecBuilder&);
};

constexpr Architecture kArchitectures[] = {
    {"llama", [](SpecBuilder& builder) { AddTransformerLayers(builder, kLlama, /*experts=*/false); }},
    {"qwen2", [](SpecBuilder& builder) { AddTransformerLayers(builder, kQwen2, /*experts=*/false); }},
    {"qwen3", [](SpecBuilder& builder) { AddTransformerLayers(builder, kQwen3, /*experts=*/false); }},
    {"qwen3moe", [](SpecBuilder& builder) { AddTransformerLayers(builder, kQwen3, /*experts=*/true); }},
    {"qwen35", [](SpecBuilder& builder) { AddHybridLayers(builder, /*experts=*/false); }},
    {"qwen35moe", [](SpecBuilder& builder) { AddHybridLayers(builder, /*experts=*/true); }},
};

}  // namespace

absl::StatusOr<ModelSpec> DescribeModel(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const std::string name, checkpoint.metadata.String("general.architecture"));
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (name == architecture.name) {
      SpecBuilder builder(checkpoint, name);
      architecture.add_layers(builder);
      return builder.Finish();
    }
    absl::StrAppend(&known, known.empty() ? "" : ", ", architecture.name);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the model's architecture is ", Quoted(name), "; use a model of one of these: ", known));
}

}  // namespace tandem

// The input is a GGUF file.
#include "models/spec.h"
#include "models/text/tokenizer.h"
#include "tests/fuzz/harness.h"

namespace tandem {

void Fuzz(std::string_view input) {
  const absl::StatusOr<Checkpoint> checkpoint = OpenCheckpoint(Save("model-00001-of-00002.gguf", input));
  if (!Accepted(checkpoint.status())) return;
  // ASan cannot see a read past the end of a mapped file that stays within its last page.
  for (const Tensor& tensor : checkpoint->tensors) {
    for (const std::string& row : OuterRows(tensor)) {
      Expect(input.find(row) != std::string_view::npos, "a tensor lies inside its file");
    }
  }
  Accepted(Tokenizer::Create(checkpoint->metadata).status());
  const absl::StatusOr<ModelSpec> spec = DescribeModel(*checkpoint);
  if (!Accepted(spec.status())) return;
  Expect(!spec->layers.empty() && spec->head != kAbsent, "a model has layers and a head");
  for (const Weight& weight : spec->weights) OuterRows(weight.tensor);
}

}  // namespace tandem

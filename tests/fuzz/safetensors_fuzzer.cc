// The input is a Hugging Face folder: config.json, tokenizer.json, tokenizer_config.json, the index of
// shards, a safetensors header and its data.
#include <unistd.h>

#include "models/formats/safetensors.h"
#include "models/spec.h"
#include "models/text/tokenizer.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/json_mutator.h"

namespace tandem {
namespace {

// A header gets its length here, so that it survives growing or shrinking. Without one, the data is the file.
std::string Weights(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), header.empty() ? 0 : sizeof(length));
  return file.append(header).append(data);
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::vector<std::string_view> parts = Parts(input, 6);
  Save("config.json", parts[0]);
  Save("tokenizer.json", parts[1]);
  Save("tokenizer_config.json", parts[2]);
  Save(kSafetensorsIndex, parts[3]);
  unlink((ScratchFolder() + "/" + kSafetensorsFile).c_str());
  Save(parts[3].empty() ? kSafetensorsFile : "shard.safetensors", Weights(parts[4], parts[5]));

  const absl::StatusOr<Checkpoint> checkpoint = OpenCheckpoint(ScratchFolder());
  if (!Accepted(checkpoint.status())) return;
  for (const Tensor& tensor : checkpoint->tensors) OuterRows(tensor);
  Accepted(Tokenizer::Create(checkpoint->metadata).status());
  Accepted(DescribeModel(*checkpoint).status());
}

}  // namespace tandem

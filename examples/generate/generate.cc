// Continues a text with the 16 likeliest tokens, on whatever dies the machine has.
#include <iostream>

#include "kernels/base/status.h"
#include "models/text/tokenizer.h"
#include "runtime/engine.h"

absl::Status Generate(const char* model, const char* text) {
  ASSIGN_OR_RETURN(const tandem::Checkpoint checkpoint, tandem::OpenCheckpoint(model));
  ASSIGN_OR_RETURN(const auto tokenizer, tandem::Tokenizer::Create(checkpoint.metadata));
  ASSIGN_OR_RETURN(const auto engine, tandem::Engine::Create(checkpoint, tandem::RunConfig()));
  ASSIGN_OR_RETURN(const auto prompt, tokenizer.Encode(text));
  ASSIGN_OR_RETURN(tandem::Prediction next, engine->Prefill(/*sequence=*/0, prompt, /*candidates=*/1));

  tandem::StreamDecoder decoder(tokenizer);
  for (int i = 0; i < 16 && !tokenizer.IsEndOfGeneration(next.candidates[0].token); ++i) {
    const tandem::Token token = next.candidates[0].token;
    std::cout << decoder.Push(token) << std::flush;
    ASSIGN_OR_RETURN(const auto batch, engine->Decode({{/*sequence=*/0, token}}, /*candidates=*/1));
    next = batch[0];
  }
  std::cout << decoder.Finish() << "\n";
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 3 ? Generate(argv[1], argv[2]) : absl::InvalidArgumentError("usage: generate MODEL TEXT");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

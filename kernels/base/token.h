#pragma once

#include <cstdint>

namespace tandem {

// An index into the model's vocabulary.
using Token = int32_t;

struct Candidate {
  Token token;
  float logit;
};

}  // namespace tandem

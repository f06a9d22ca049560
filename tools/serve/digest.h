#pragma once

#include <openssl/sha.h>

#include <string>
#include <string_view>

namespace tandem {

// The 32 raw bytes.
inline std::string Sha256(std::string_view text) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

}  // namespace tandem

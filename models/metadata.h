#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// A model's settings and vocabulary, under their GGUF keys. Integers of any width read alike.
class Metadata {
 public:
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                             std::vector<std::string>>;
  using Entries = std::map<std::string, Value, std::less<>>;

  void Set(std::string key, Value value);
  void Erase(std::string_view key);
  bool Has(std::string_view key) const;
  const Entries& entries() const { return entries_; }

  // An error names the key if its value has another type, or if it is absent and has no `fallback`.
  absl::StatusOr<bool> Bool(std::string_view key, std::optional<bool> fallback = {}) const;
  absl::StatusOr<int64_t> Int(std::string_view key, std::optional<int64_t> fallback = {}) const;
  absl::StatusOr<double> Float(std::string_view key, std::optional<double> fallback = {}) const;
  absl::StatusOr<std::string> String(std::string_view key, std::optional<std::string> fallback = {}) const;
  absl::StatusOr<const std::vector<int64_t>*> Ints(std::string_view key) const;
  absl::StatusOr<const std::vector<double>*> Floats(std::string_view key) const;
  absl::StatusOr<const std::vector<std::string>*> Strings(std::string_view key) const;

 private:
  Entries entries_;
};

}  // namespace tandem

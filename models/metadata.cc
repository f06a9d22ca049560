#include "models/metadata.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/quoted.h"

namespace tandem {
namespace {

template <typename T>
absl::StatusOr<const T*> Find(const Metadata::Entries& entries, std::string_view key, const char* kind) {
  const auto entry = entries.find(key);
  const T* value = entry == entries.end() ? nullptr : std::get_if<T>(&entry->second);
  if (value != nullptr) return value;
  const std::string fault = entry == entries.end() ? "is missing" : absl::StrCat("is not ", kind);
  return absl::DataLossError(
      absl::StrCat("the model's setting ", Quoted(key), " ", fault, "; download or convert the model again"));
}

template <typename T>
absl::StatusOr<T> Get(const Metadata::Entries& entries, std::string_view key, std::optional<T> fallback,
                      const char* kind) {
  if (fallback && entries.find(key) == entries.end()) return *std::move(fallback);
  ASSIGN_OR_RETURN(const T* value, Find<T>(entries, key, kind));
  return *value;
}

}  // namespace

void Metadata::Set(std::string key, Value value) { entries_[std::move(key)] = std::move(value); }

void Metadata::Erase(std::string_view key) { entries_.erase(std::string(key)); }

bool Metadata::Has(std::string_view key) const { return entries_.find(key) != entries_.end(); }

absl::StatusOr<bool> Metadata::Bool(std::string_view key, std::optional<bool> fallback) const {
  return Get(entries_, key, fallback, "true or false");
}

absl::StatusOr<int64_t> Metadata::Int(std::string_view key, std::optional<int64_t> fallback) const {
  return Get(entries_, key, fallback, "an integer");
}

absl::StatusOr<double> Metadata::Float(std::string_view key, std::optional<double> fallback) const {
  if (const auto whole = Int(key); whole.ok()) return static_cast<double>(*whole);
  return Get(entries_, key, fallback, "a number");
}

absl::StatusOr<std::string> Metadata::String(std::string_view key,
                                             std::optional<std::string> fallback) const {
  return Get(entries_, key, std::move(fallback), "text");
}

absl::StatusOr<const std::vector<int64_t>*> Metadata::Ints(std::string_view key) const {
  return Find<std::vector<int64_t>>(entries_, key, "a list of integers");
}

absl::StatusOr<const std::vector<double>*> Metadata::Floats(std::string_view key) const {
  return Find<std::vector<double>>(entries_, key, "a list of numbers");
}

absl::StatusOr<const std::vector<std::string>*> Metadata::Strings(std::string_view key) const {
  return Find<std::vector<std::string>>(entries_, key, "a list of texts");
}

}  // namespace tandem

#include "models/formats/json.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/json_scanner.h"
#include "models/formats/mapped_file.h"
#include "models/formats/messages.h"
#include "models/formats/near_miss.h"
#include "models/text/request_json.h"
#include "models/text/text_file.h"

namespace tandem {
namespace {

// Each level takes far more memory than its bracket.
bool NestsTooDeep(std::string_view text) {
  JsonScanner scanner;
  return std::any_of(text.begin(), text.end(), [&](char byte) {
    scanner.Push(byte);
    return scanner.depth() > kMaxJsonDepth;
  });
}

}  // namespace

absl::StatusOr<JsonView> JsonView::Parse(std::string_view text, const std::string& source) {
  if (text.size() > kMaxTextFileBytes) {
    return Damaged(source, "has more JSON than the limit of " + HumanBytes(kMaxTextFileBytes));
  }
  absl::StatusOr<JsonView> view = ParseAnySize(text);
  if (view.ok()) return view;
  return absl::DataLossError(
      absl::StrCat(source, " ", view.status().message(), "; correct it, or download it again"));
}

absl::StatusOr<JsonView> JsonView::ParseAnySize(std::string_view text) {
  if (NestsTooDeep(text))
    return absl::InvalidArgumentError(absl::StrCat("is nested more than ", kMaxJsonDepth, " deep"));
  try {
    return JsonView(std::make_shared<const nlohmann::json>(nlohmann::json::parse(text)));
  } catch (const nlohmann::json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    return absl::InvalidArgumentError(absl::StrCat("is cut short or is not valid JSON (at line ",
                                                   1 + std::count(before.begin(), before.end(), '\n'),
                                                   ", byte ", error.byte, ")"));
  } catch (const nlohmann::json::exception&) {
    return absl::InvalidArgumentError("has a number that is out of range");
  }
}

absl::StatusOr<JsonView> JsonView::Read(const std::string& path, bool optional) {
  // A link to nothing is a fault, not an absent file.
  if (struct stat info = {}; optional && lstat(path.c_str(), &info) != 0) return JsonView();
  ASSIGN_OR_RETURN(const auto file, MappedFile::Open(path));
  RETURN_IF_ERROR(CheckNotAStandIn(*file));
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  return Parse(text, path);
}

JsonView JsonView::Child(const nlohmann::json& child) const { return JsonView({node_, &child}); }

bool JsonView::IsNull() const { return node_ == nullptr || node_->is_null(); }

bool JsonView::IsObject() const { return !IsNull() && node_->is_object(); }

bool JsonView::IsArray() const { return !IsNull() && node_->is_array(); }

JsonView JsonView::operator[](const std::string& key) const {
  if (IsNull()) return {};
  const auto member = node_->find(key);
  return member == node_->end() ? JsonView() : Child(*member);
}

JsonView JsonView::WithDefaults(const char* defaults) const {
  nlohmann::json merged = nlohmann::json::parse(defaults);
  for (const auto& [key, value] : Members()) {
    if (!value.IsNull() || !merged[key].is_object()) merged[key] = *value.node_;
  }
  return JsonView(std::make_shared<const nlohmann::json>(std::move(merged)));
}

std::optional<bool> JsonView::Bool() const {
  if (IsNull() || !node_->is_boolean()) return std::nullopt;
  return node_->get<bool>();
}

std::optional<int64_t> JsonView::Int() const {
  const std::optional<double> real = Real();
  if (!real || std::fabs(*real) >= 0x1p53 || *real != std::floor(*real)) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<double> JsonView::Real() const {
  if (IsNull() || !node_->is_number()) return std::nullopt;
  return node_->get<double>();
}

std::optional<std::string> JsonView::Text() const {
  if (IsNull() || !node_->is_string()) return std::nullopt;
  return node_->get<std::string>();
}

std::vector<JsonView> JsonView::Items() const {
  std::vector<JsonView> items;
  if (IsNull() || !node_->is_array()) return items;
  for (const nlohmann::json& item : *node_) items.push_back(Child(item));
  return items;
}

std::vector<std::pair<std::string, JsonView>> JsonView::Members() const {
  std::vector<std::pair<std::string, JsonView>> members;
  if (IsNull() || !node_->is_object()) return members;
  for (const auto& [key, value] : node_->get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, Child(value));
  }
  return members;
}

}  // namespace tandem

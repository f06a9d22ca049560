#include "models/text/request_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxValues = 1'000'000;  // A value of two bytes can take fifty once parsed.
constexpr size_t kMaxMembers = 4096;      // An object that keeps its order is built in quadratic time.

// Walks a text without storing it, and knows which field it is in when something is wrong.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  Inspector(const std::string& field, size_t& values) : field_(field), values_(values) {}

  const std::string& fault() const { return fault_; }
  void Refuse(const std::string& rule) { Fail(0, rule); }

  bool null() override { return Value(); }
  bool boolean(bool) override { return Value(); }
  bool number_integer(number_integer_t) override { return Value(); }
  bool number_unsigned(number_unsigned_t) override { return Value(); }
  bool number_float(number_float_t, const string_t&) override { return Value(); }
  bool string(string_t&) override { return Value(); }
  bool binary(binary_t&) override { return Value(); }
  bool start_object(size_t) override { return Enter(false); }
  bool start_array(size_t) override { return Enter(true); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(string_t& name) override {
    levels_.back().key = name.substr(0, 64);
    return levels_.back().done < kMaxMembers ||
           Fail(levels_.size() - 1, absl::StrCat("must have at most ", kMaxMembers, " members"));
  }

  bool parse_error(size_t at, const std::string&, const Json::exception& error) override {
    // The library's text is "[id] where - cause; last read: 'input'", and the input can be huge.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    cause = error.id == 406 ? "a number is too large" : cause.substr(cause.find(" - ") + 3);
    return Fail(levels_.size(),
                absl::StrCat("must be valid JSON in UTF-8; at byte ", at, ": ", std::string(cause)));
  }

 private:
  struct Level {
    bool list;
    size_t done;
    std::optional<std::string> key;  // Of the member that is being read.
  };

  bool Value() {
    if (++values_ > kMaxValues)
      return Fail(1, absl::StrCat("must keep the request within ", kMaxValues, " values"));
    if (levels_.empty()) return true;
    ++levels_.back().done;
    levels_.back().key.reset();
    return true;
  }

  bool Enter(bool list) {
    levels_.push_back({list, 0, {}});
    return levels_.size() <= kMaxJsonDepth ||
           Fail(1, absl::StrCat("must nest at most ", kMaxJsonDepth, " levels deep"));
  }

  bool Leave() {
    levels_.pop_back();
    return Value();
  }

  // Names the place by its outermost `depth` levels.
  bool Fail(size_t depth, const std::string& rule) {
    std::string path = field_;
    for (size_t i = 0; i < std::min(depth, levels_.size()); ++i) {
      if (levels_[i].list) absl::StrAppend(&path, "[", levels_[i].done, "]");
      if (levels_[i].key) absl::StrAppend(&path, path.empty() ? "" : ".", *levels_[i].key);
    }
    fault_ = (path.empty() ? "the request's body " : "'" + path + "' ") + rule;
    return false;
  }

  const std::string& field_;
  size_t& values_;
  std::vector<Level> levels_;
  std::string fault_;
};

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& field, size_t* values) {
  size_t own_values = 0;
  Inspector inspector(field, values != nullptr ? *values : own_values);
  if (Json::sax_parse(text, &inspector)) {
    Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    // The parser takes a NUL byte for the end of the text.
    if (json.is_object() && text.find('\0') == std::string_view::npos) return json;
    inspector.Refuse("must be one JSON object");
  }
  return absl::InvalidArgumentError(inspector.fault());
}

}  // namespace tandem

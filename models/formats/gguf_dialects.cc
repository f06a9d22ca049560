#include "models/formats/gguf_dialects.h"

#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "models/formats/messages.h"

namespace tandem {

absl::Status AdoptUsualSettings(const std::string& path, Metadata& metadata) {
  const std::string prefix = metadata.String("general.architecture").value_or("") + ".";
  const auto refuse = [&](const char* key, const char* fault) {
    return absl::UnimplementedError(absl::StrCat(path, " has the setting ", Quoted(prefix + key), fault,
                                                 ", which tandem does not support; use another file"));
  };
  for (const char* key : {"attention.head_count", "attention.head_count_kv", "feed_forward_length"}) {
    const auto per_layer = metadata.Ints(prefix + key);
    if (!per_layer.ok()) continue;
    std::set<int64_t> values;
    for (const int64_t value : **per_layer) {
      if (value != 0) values.insert(value);  // 0 marks a layer without that part.
      if (values.size() > 1) return refuse(key, " with values that differ between layers");
    }
    metadata.Set(prefix + key, values.empty() ? int64_t{0} : *values.begin());
  }
  if (const auto sections = metadata.Ints(prefix + "rope.dimension_sections"); sections.ok()) {
    std::vector<int64_t> four = **sections;
    four.resize(4);
    metadata.Set(prefix + "rope.dimension_sections", std::move(four));
  }
  if (!metadata.Bool(prefix + "ssm.v_head_reordered").value_or(true))
    return refuse("ssm.v_head_reordered", " set to false");
  return absl::OkStatus();
}

std::string UsualTensorName(const std::string& name) {
  for (const char* prefix : {"v.", "mm.", "mtp."}) {
    if (absl::StartsWith(name, prefix)) return "";
  }
  return absl::EndsWith(name, ".ssm_dt") ? name + ".bias" : name;
}

}  // namespace tandem

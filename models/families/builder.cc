#include "models/families/builder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "models/formats/tensor_views.h"
#include "models/quoted.h"

namespace tandem {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxWidth = 1 << 16;
constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxContext = 1 << 30;

std::string ShapeText(int64_t count, int64_t rows, int64_t cols) {
  return absl::StrCat("[", count > 1 ? absl::StrCat(count, ", ") : "", rows, ", ", cols, "]");
}

Tensor HalfOfColumns(Tensor whole, size_t half) {
  Tensor part = whole;
  part.cols /= 2;
  part.row = [whole = std::move(whole), half](int64_t index, uint8_t* scratch) {
    std::vector<uint8_t> made(whole.row_bytes());
    const size_t bytes = made.size() / 2;
    std::copy_n(whole.row(index, made.data()) + half * bytes, bytes, scratch);
    return scratch;
  };
  return part;
}

}  // namespace

SpecBuilder::SpecBuilder(const Checkpoint& checkpoint, const std::string& architecture)
    : checkpoint_(checkpoint) {
  spec_.architecture = architecture;
  spec_.width = Count("embedding_length", kMaxWidth);
  spec_.context = Count("context_length", kMaxContext);
  spec_.eps = static_cast<float>(Positive("attention.layer_norm_rms_epsilon"));
  const int blocks = Count("block_count", kMaxLayers);
  layers_ = blocks - CountOrZero("nextn_predict_layers", blocks - 1);
}

template <typename T>
T SpecBuilder::ValueOr(absl::StatusOr<T> value, T harmless) {
  status_.Update(value.status());
  return value.ok() ? *std::move(value) : harmless;
}

bool SpecBuilder::HasSetting(const std::string& key) const {
  return checkpoint_.metadata.Has(spec_.architecture + "." + key);
}

bool SpecBuilder::IsList(const std::string& key) const {
  return HasSetting(key) && checkpoint_.metadata.Ints(spec_.architecture + "." + key).ok();
}

bool SpecBuilder::Flag(const std::string& key, bool fallback) {
  return ValueOr(checkpoint_.metadata.Bool(spec_.architecture + "." + key, fallback), fallback);
}

int64_t SpecBuilder::Integer(const std::string& key, std::optional<int> fallback) {
  const std::string name = spec_.architecture + "." + key;
  if (layer_ == kAbsent || !IsList(key)) return ValueOr<int64_t>(checkpoint_.metadata.Int(name, fallback), 1);
  const std::vector<int64_t>& list = **checkpoint_.metadata.Ints(name);
  const bool fits = static_cast<int>(list.size()) >= std::max(layers_, layer_ + 1);
  Require(fits, absl::StrFormat("its setting '%s' lists %d values for %d layers", key, list.size(), layers_));
  return fits ? list[layer_] : 1;
}

int SpecBuilder::Count(const std::string& key, int most, std::optional<int> fallback) {
  const int64_t value = Integer(key, fallback);
  const bool allowed = value >= 1 && value <= most;
  Require(allowed, absl::StrFormat("its setting '%s' is %d, and 1 to %d is supported", key, value, most));
  return allowed ? static_cast<int>(value) : 1;
}

int SpecBuilder::CountOrZero(const std::string& key, int most) {
  return Integer(key, 0) == 0 ? 0 : Count(key, most);
}

double SpecBuilder::Positive(const std::string& key, std::optional<double> fallback) {
  const double value = ValueOr(checkpoint_.metadata.Float(spec_.architecture + "." + key, fallback), 1.0);
  const bool allowed = value > 0 && value <= std::numeric_limits<float>::max();
  Require(allowed, absl::StrFormat("its setting '%s' is %g, and must be a float above 0", key, value));
  return allowed ? value : 1;
}

double SpecBuilder::Real(const std::string& key, double fallback) {
  return ValueOr(checkpoint_.metadata.Float(spec_.architecture + "." + key, fallback), fallback);
}

std::string SpecBuilder::Text(const std::string& key, const std::string& fallback) {
  return ValueOr(checkpoint_.metadata.String(spec_.architecture + "." + key, fallback), fallback);
}

void SpecBuilder::Require(bool holds, const std::string& fault) {
  if (holds) return;
  if (status_.ok()) fault_ = fault;
  status_.Update(absl::FailedPreconditionError(
      absl::StrCat("this ", spec_.architecture, " model cannot be run: ", fault,
                   ". If the file is damaged, download or convert it again; otherwise use another model")));
}

void SpecBuilder::RequireUsual(const std::string& key, std::initializer_list<Metadata::Value> usual) {
  const Metadata::Entries& entries = checkpoint_.metadata.entries();
  const auto entry = entries.find(spec_.architecture + "." + key);
  if (entry == entries.end()) return;
  const absl::StatusOr<double> number = checkpoint_.metadata.Float(entry->first);
  const auto is_given = [&](const Metadata::Value& value) {
    const double* real = std::get_if<double>(&value);
    return real != nullptr && number.ok() ? std::fabs(*number - *real) <= 1e-6 * *real
                                          : value == entry->second;
  };
  Require(std::any_of(usual.begin(), usual.end(), is_given),
          absl::StrCat("its setting '", key, "' changes the output in a way that tandem does not implement"));
}

void SpecBuilder::LimitContext(int positions, const std::string& what) {
  if (positions > spec_.context) return;
  spec_.context = positions;
  spec_.lacking_beyond_context = what;
}

void SpecBuilder::EnterLayer(int layer) {
  layer_ = layer;
  prefix_ = layer == kAbsent ? "" : absl::StrCat("blk.", layer, ".");
}

bool SpecBuilder::HasTensor(const std::string& name) const {
  return checkpoint_.Find(prefix_ + name) != nullptr;
}

AxisId SpecBuilder::AddAxis(const std::string& name, int units, int preferred_step) {
  spec_.axes.push_back({name, units, preferred_step, layer_});
  return static_cast<AxisId>(spec_.axes.size()) - 1;
}

int64_t SpecBuilder::SizeOf(Extent extent) const {
  const int64_t units = extent.axis == kAbsent ? 1 : spec_.axes[extent.axis].units / extent.group;
  return units * extent.width * extent.repeats;
}

const Tensor* SpecBuilder::Find(const std::string& name, int64_t count, int64_t rows, int64_t cols) {
  const Tensor* tensor = checkpoint_.Find(prefix_ + name);
  if (tensor == nullptr) {
    Require(false, absl::StrCat("its tensor '", prefix_, name, "' is missing"));
    return nullptr;
  }
  used_.insert(tensor);
  if (tensor->count == count && tensor->rows == rows && tensor->cols == cols) return tensor;
  Require(false, absl::StrCat("its tensor '", tensor->name, "' has the shape ",
                              ShapeText(tensor->count, tensor->rows, tensor->cols),
                              " where its settings call for ", ShapeText(count, rows, cols)));
  return nullptr;
}

const Tensor* SpecBuilder::FindEmbedding(const std::string& name, int64_t cols) {
  const Tensor* first = checkpoint_.Find("token_embd.weight");
  return Find(name, 1, first == nullptr ? 1 : first->rows, cols);
}

WeightId SpecBuilder::Add(const std::string& name, Extent rows, Extent cols, int count, bool is_matrix) {
  const Tensor* tensor = Find(name, count, SizeOf(rows), SizeOf(cols));
  return tensor == nullptr ? kAbsent : Adopt({*tensor, rows, cols, is_matrix});
}

WeightId SpecBuilder::Adopt(Weight weight) {
  spec_.weights.push_back(std::move(weight));
  return static_cast<WeightId>(spec_.weights.size()) - 1;
}

void SpecBuilder::Ignore(const std::string& name) { used_.insert(checkpoint_.Find(prefix_ + name)); }

WeightId SpecBuilder::Matrix(const std::string& name, Extent rows, Extent cols, int count) {
  return Add(name + ".weight", rows, cols, count, /*is_matrix=*/true);
}

WeightId SpecBuilder::Table(const std::string& name, Extent rows, Extent cols) {
  return Add(name, rows, cols, 1, /*is_matrix=*/false);
}

WeightId SpecBuilder::Vector(const std::string& name, Extent size) {
  return Add(name, {kAbsent, 1}, size, 1, /*is_matrix=*/false);
}

WeightId SpecBuilder::Constants(const std::string& name, std::vector<float> values) {
  const int size = static_cast<int>(values.size());
  Tensor tensor;
  tensor.name = name;
  tensor.cols = size;
  tensor.row = [values = std::move(values)](int64_t, uint8_t*) {
    return reinterpret_cast<const uint8_t*>(values.data());
  };
  return Adopt({std::move(tensor), {kAbsent, 1}, {kAbsent, size}, /*is_matrix=*/false});
}

void SpecBuilder::AddMtp(absl::FunctionRef<Layer()> read_layer) {
  EnterLayer(layers_);
  if (!ok() || !HasSetting("nextn_predict_layers") || !HasTensor("nextn.eh_proj.weight")) return;
  const int width = spec_.width;
  Mtp mtp;
  mtp.layer = read_layer();
  mtp.embedding_norm = Norm("nextn.enorm", width);
  mtp.hidden_norm = Norm("nextn.hnorm", width);
  if (HasTensor("nextn.shared_head_norm.weight")) mtp.head_norm = Norm("nextn.shared_head_norm", width);
  for (const char* name : {"nextn.embed_tokens.weight", "nextn.shared_head_head.weight"})
    Require(!HasTensor(name), absl::StrCat("it has its own '", name, "'"));
  if (const Tensor* both = Find("nextn.eh_proj.weight", 1, width, int64_t{2} * width)) {
    Require(width % InfoOf(both->type).block_weights == 0,
            "the halves of its 'nextn.eh_proj.weight' share a block");
    mtp.embedding_in = Adopt({HalfOfColumns(*both, 0), Residual(), Residual(), /*is_matrix=*/true});
    mtp.hidden_in = Adopt({HalfOfColumns(*both, 1), Residual(), Residual(), /*is_matrix=*/true});
  }
  if (ok()) {
    spec_.mtp = mtp;
  } else {
    spec_.mtp_fault = fault_.empty() ? std::string(status_.message()) : fault_;
    status_ = absl::OkStatus();
  }
}

void SpecBuilder::RequireAllUsed() {
  const int blocks = Count("block_count", kMaxLayers);
  for (const Tensor& tensor : checkpoint_.tensors) {
    bool known = used_.count(&tensor) != 0;
    for (int draft = layers_; draft < blocks && !known; ++draft)
      known = absl::StartsWith(tensor.name, absl::StrCat("blk.", draft, "."));
    if (!known) {
      return Require(false, absl::StrCat("its tensor ", Quoted(tensor.name), " is no part of a ", layers_,
                                         "-layer model as tandem knows it"));
    }
  }
}

absl::StatusOr<ModelSpec> SpecBuilder::Finish() {
  EnterLayer(kAbsent);
  const Tensor* table = checkpoint_.Find("token_embd.weight");
  const int64_t vocabulary = table == nullptr ? 1 : table->rows;
  Require(vocabulary <= kMaxVocabulary,
          absl::StrFormat("it has %d tokens, and up to %d are supported", vocabulary, kMaxVocabulary));
  table = Find("token_embd.weight", 1, vocabulary, spec_.width);
  if (const auto tokens = checkpoint_.metadata.Strings("tokenizer.ggml.tokens"); tokens.ok()) {
    Require(static_cast<int64_t>((*tokens)->size()) <= vocabulary,
            absl::StrFormat("its tensor 'token_embd.weight' has %d rows for %d tokens", vocabulary,
                            (*tokens)->size()));
  }
  RETURN_IF_ERROR(status_);

  spec_.embedding = *table;
  spec_.vocabulary = static_cast<int>(vocabulary);
  spec_.head_norm = Norm("output_norm", spec_.width);
  if (ok() && spec_.logit_scale != 1) {
    Tensor& norm = spec_.weights[spec_.head_norm].tensor;
    Require(!IsQuantized(norm.type), "its tensor 'output_norm.weight' is quantised");
    norm = ToFloat(norm, [scale = spec_.logit_scale](float weight) { return scale * weight; });
  }
  if (spec_.mtp && spec_.mtp->head_norm == kAbsent) spec_.mtp->head_norm = spec_.head_norm;
  const AxisId tokens = AddAxis("vocabulary", spec_.vocabulary, /*preferred_step=*/16);
  spec_.head = Matrix(HasTensor("output.weight") ? "output" : "token_embd", {tokens, 1}, Residual());
  RequireAllUsed();
  RETURN_IF_ERROR(status_);
  return std::move(spec_);
}

}  // namespace tandem

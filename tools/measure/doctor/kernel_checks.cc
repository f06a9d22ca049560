#include "tools/measure/doctor/kernel_checks.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/base/deadline.h"
#include "kernels/base/status.h"
#include "kernels/cuda/method.h"
#include "runtime/startup/startup.h"
#include "tools/measure/doctor/exercise.h"

namespace tandem::doctor {
namespace {

constexpr char kAttention[] = "attention";
constexpr char kDeltaRule[] = "the delta rule";
constexpr char kRouting[] = "the choice of experts";
constexpr char kCandidates[] = "candidates";
constexpr int kWanted = 40;

std::string TypeName(DType type) { return std::string(InfoOf(type).name); }

// What an op writes.
struct Output {
  std::string subject;
  std::string op;
  float* data;
  int row_floats;
};

std::vector<Output> OutputsOf(const Op& op) {
  std::vector<Output> outputs;
  const auto product = [&](const char* name, const Matrix& matrix, float* out, int copies) {
    if (matrix.rows > 0) outputs.push_back({TypeName(matrix.type), name, out, copies * matrix.rows});
  };
  if (const auto* project = std::get_if<ProjectOp>(&op)) {
    for (int i = 0; i < project->target_count; ++i)
      product("the matrix product", project->targets[i].matrix, project->targets[i].out, 1);
  } else if (const auto* up = std::get_if<ExpertsUpOp>(&op)) {
    // As floats, only the weights count; a wrong expert shows in its products.
    outputs.push_back({kRouting, kRouting, reinterpret_cast<float*>(up->choices), 2 * up->used});
    product("the experts' gate", up->gate, up->gate_out, up->used);
    product("the experts' up", up->up, up->up_out, up->used);
    product("the shared expert's gate", up->shared_gate, up->shared_gate_out, 1);
    product("the shared expert's up", up->shared_up, up->shared_up_out, 1);
  } else if (const auto* down = std::get_if<ExpertsDownOp>(&op)) {
    product("the experts' down", down->down, down->out, 1);
  } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
    outputs.push_back({kAttention, kAttention, attention->out, attention->heads * attention->head_dim});
  } else if (const auto* delta = std::get_if<DeltaOp>(&op)) {
    outputs.push_back({kDeltaRule, kDeltaRule, delta->out, delta->value_heads * delta->head_dim});
  }
  return outputs;
}

// Shows each op's outputs to a visitor, which may change them, before the die's next op is queued.
class Tap {
 public:
  using Visitor = std::function<void(const Output& output, const Step& step, std::vector<float>& values)>;

  // For an engine of one die, without graphs. This must outlive it.
  Hooks Attach(Hooks hooks) {
    hooks.opened = [this, also = hooks.opened](int die, Backend& backend) {
      backend_ = &backend;
      if (also) also(die, backend);
    };
    hooks.before_op = [this, also = hooks.before_op](int die, const Op& op, const Step& step) {
      if (!visitor_) return;  // The engine is warming up.
      if (status_.ok()) status_ = VisitLast();
      outputs_ = OutputsOf(op);
      step_ = step;
      if (also) also(die, op, step);
    };
    return hooks;
  }

  absl::StatusOr<std::vector<PassResult>> Run(Engine& engine, Visitor visitor) {
    visitor_ = std::move(visitor);
    patience_ = absl::Seconds(engine.info().config.timeout_s);
    absl::StatusOr<std::vector<PassResult>> results = Exercise(engine, kWanted);
    RETURN_IF_ERROR(status_);
    return results;
  }

 private:
  absl::Status Move(void* to, const void* from, size_t bytes) {
    RETURN_IF_ERROR(backend_->Copy(to, from, bytes));
    Deadline deadline(patience_);
    return backend_->Finish([&] {
      if (!deadline.Passed()) return absl::OkStatus();
      return absl::DeadlineExceededError(absl::StrCat("no result after ", absl::FormatDuration(patience_)));
    });
  }

  absl::Status Visit(const Output& output) {
    values_.resize(static_cast<size_t>(step_.rows) * output.row_floats);
    const size_t bytes = values_.size() * sizeof(float);
    RETURN_IF_ERROR(Move(values_.data(), output.data, bytes));
    visitor_(output, step_, values_);
    return Move(output.data, values_.data(), bytes);
  }

  absl::Status VisitLast() {
    for (const Output& output : outputs_) {
      const absl::Status status = Visit(output);
      if (status.ok()) continue;
      return {status.code(), absl::StrCat(output.op, " in ", NameOfPass(step_.single_rows, step_.rows), ": ",
                                          status.message())};
    }
    return absl::OkStatus();
  }

  Backend* backend_ = nullptr;
  Visitor visitor_;
  absl::Duration patience_;
  std::vector<Output> outputs_;  // Of the last op, in `step_`.
  Step step_;
  std::vector<float> values_;
  absl::Status status_;
};

struct Expected {
  std::vector<std::vector<float>> outputs;  // Of all ops, in order.
  std::vector<PassResult> candidates;
};

absl::StatusOr<Expected> RunReference(const KernelCase& test, const Checkpoint& model) {
  Expected expected;
  Tap tap;
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   CreateReference(model, test.kv, tap.Attach({}), test.chunk));
  const auto keep = [&](const Output&, const Step&, std::vector<float>& values) {
    expected.outputs.push_back(values);
  };
  ASSIGN_OR_RETURN(expected.candidates, tap.Run(*engine, keep));
  return expected;
}

// Gives the largest error, or kDataLoss with the ops that are wrong.
absl::StatusOr<double> Compare(const KernelCase& test, const Checkpoint& model, const Expected& expected,
                               const RunConfig& config, const Hooks& hooks) {
  const auto counts = [&](const std::string& subject) {
    return std::count(test.subjects.begin(), test.subjects.end(), subject) > 0;
  };
  const bool rounded = config.math == Math::kFast || test.kv != DType::kF32;
  const double tolerance = rounded ? kRoundedTolerance : kFloatTolerance;
  std::vector<std::string> wrong;
  double largest = 0;
  int judged = 0;
  const auto judge = [&](const std::string& what, double error, double allowed) {
    ++judged;
    largest = std::max(largest, error);
    if (error > allowed && std::count(wrong.begin(), wrong.end(), what) == 0) wrong.push_back(what);
  };

  size_t next = 0;
  bool in_step = true;
  const auto compare = [&](const Output& output, const Step& step, std::vector<float>& values) {
    in_step = in_step && next < expected.outputs.size() && expected.outputs[next].size() == values.size();
    if (!in_step) return;
    const std::vector<float>& want = expected.outputs[next++];
    if (counts(output.subject)) {
      judge(absl::StrCat(output.op, " in ", NameOfPass(step.single_rows, step.rows)),
            LargestError(values, want), tolerance);
    }
    values = want;
  };
  Tap tap;
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, StartEngine(model, config, {}, tap.Attach(hooks)));
  ASSIGN_OR_RETURN(const std::vector<PassResult> passes, tap.Run(*engine, compare));
  for (size_t i = 0; i < passes.size() && counts(kCandidates); ++i) {
    judge(absl::StrCat(kCandidates, " in ", passes[i].name),
          LargestError(passes[i].values, expected.candidates[i].values), 0);
  }
  if (!in_step || next != expected.outputs.size() || judged == 0)
    return absl::InternalError("the die did not run the ops that were to be compared");
  if (wrong.empty()) return largest;

  constexpr size_t kMostNamed = 3;
  const size_t named = std::min(wrong.size(), kMostNamed);
  return absl::DataLossError(
      absl::StrFormat("wrong results (error %.2g) from %s%s", largest,
                      absl::StrJoin(wrong.begin(), wrong.begin() + named, ", "),
                      named < wrong.size() ? absl::StrCat(" and ", wrong.size() - named, " more") : ""));
}

// One layer, with rows of whole blocks in every type.
TinyModel Smallest(const char* architecture) {
  TinyModel model(architecture);
  model.layers = model.attention_interval = 1;
  model.tied_head = true;
  model.ffn = model.expert_ffn = model.shared_ffn = 256;
  model.experts = 3;
  model.experts_used = 2;
  return model;
}

struct Tally {
  double exact = 0, fast = 0;  // The largest errors.
  int shapes = 0;
};

// Stops at the first fault, and names the settings that it came under.
absl::Status CheckDie(const KernelCase& test, const Checkpoint& model, const Expected& expected,
                      RunConfig config, Hooks hooks, Tally& tally) {
  int shapes = 0;
  hooks.opened = [&, also = hooks.opened](int die, Backend& backend) {
    if (test.every_shape) shapes = backend.info().launch_choices;
    if (also) also(die, backend);
  };
  const auto run = [&](Math math, int shape, double& largest) -> absl::Status {
    config.math = math;
    hooks.launch_choice = shape;
    const absl::StatusOr<double> error = Compare(test, model, expected, config, hooks);
    if (!error.ok()) {
      return {error.status().code(),
              absl::StrCat(ToString(config.dies), ", --math ", std::string(ToString(math)),
                           shape > 0 ? absl::StrCat(", launch shape ", shape) : "", ": ",
                           error.status().message())};
    }
    largest = std::max(largest, *error);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(run(Math::kExact, 0, tally.exact));
  if (test.also_fast) RETURN_IF_ERROR(run(Math::kFast, 0, tally.fast));
  for (int shape = 1; shape <= shapes; ++shape) RETURN_IF_ERROR(run(Math::kExact, shape, tally.exact));
  tally.shapes = std::max(tally.shapes, shapes);
  return absl::OkStatus();
}

std::string RemedyFor(const RunConfig& config) {
  if (config.dies.kind == DieKind::kCpu)
    return "undo any overclocking, and test the machine's memory; if both are sound, report this output as a "
           "bug";
  return "look for Xid errors in dmesg. A fault on one die only, or one that comes and goes, is the card's: "
         "cool it, and lower its clocks. Otherwise report this output as a bug, and until it is mended avoid "
         "what this line names (tandem convert --pure --type, --kv, --math)";
}

}  // namespace

std::vector<KernelCase> KernelCases() {
  std::vector<KernelCase> cases;
  for (const DTypeInfo& info : kDTypes) {
    cases.push_back({"weights " + TypeName(info.type), Smallest("qwen35moe"), {TypeName(info.type)}});
    cases.back().model.types = {info.type};
    cases.back().also_fast = true;
  }
  cases.push_back({"dense layers and biases", Smallest("qwen2"), {TypeName(DType::kF32)}});

  TinyModel routed = Smallest("qwen3moe");  // The 35B's routing.
  routed.width = routed.expert_ffn = 32;
  routed.experts = 256;
  routed.experts_used = 8;
  cases.push_back({"routing", routed, {kRouting, TypeName(DType::kF32)}});

  // Each size has a kernel of its own on GPUs; the architectures differ in rotation, norms and gate.
  for (const DType kv : {DType::kF16, DType::kQ8_0, DType::kF32}) {
    for (const auto& [head_dim, architecture] :
         {std::pair{64, "llama"}, {128, "qwen3"}, {256, "qwen35"}, {512, "qwen3"}}) {
      TinyModel model = Smallest(architecture);
      model.width = model.ffn = 64;
      model.head_dim = head_dim;
      cases.push_back(
          {absl::StrCat("attention ", absl::AsciiStrToLower(TypeName(kv)), ", heads of ", head_dim),
           model,
           {kAttention},
           kv});
      cases.back().also_fast = kv != DType::kF32;
    }
  }

  TinyModel recurrent = Smallest("qwen35");
  recurrent.layers = recurrent.attention_interval = 2;
  cases.push_back({"delta rule", recurrent, {kDeltaRule, TypeName(DType::kF32)}});
  cases.back().also_fast = true;

  TinyModel wordy = Smallest("llama");
  wordy.width = 32;
  wordy.vocabulary = 20000;
  cases.push_back({kCandidates, wordy, {kCandidates, TypeName(DType::kF32)}});

  TinyModel wide = Smallest("llama");  // Tensor cores split the columns of its last product.
  wide.types = {DType::kQ3_K};
  wide.ffn = 2304;
  cases.push_back({"wide products", wide, {TypeName(DType::kQ3_K)}});
  cases.back().also_fast = true;

  TinyModel expanded = Smallest("llama");  // GPUs give its gate and up to cuBLAS.
  expanded.types = {DType::kQ3_K};
  expanded.ffn = cuda::kMinBlasMatrixRows;
  cases.push_back({"long prompts", expanded, {TypeName(DType::kQ3_K)}});
  cases.back().chunk = cuda::kMinBlasRows;
  cases.back().also_fast = true;

  // On a K80, a block's share of this head is more than it multiplies in one round or writes in one run.
  TinyModel tall = Smallest("qwen35moe");
  tall.types = {DType::kQ3_K};
  tall.layers = tall.attention_interval = 2;
  tall.width = 1280;
  tall.vocabulary = 21000;
  cases.push_back({"long products", tall, {TypeName(DType::kQ3_K), kDeltaRule}});
  cases.back().every_shape = cases.back().also_fast = true;
  return cases;
}

Finding CheckKernels(const KernelCase& test, const RunConfig& config, const Hooks& hooks) {
  const Checkpoint model = test.model.Build();
  const absl::StatusOr<Expected> expected = RunReference(test, model);
  if (!expected.ok()) {
    return {test.check, Verdict::kFailed, absl::StrCat("the CPU's reference: ", expected.status().message()),
            "close other programs; if it stays, report this output as a bug"};
  }
  RunConfig one = ForExercise(config, test.chunk);
  one.scheme = Scheme::kSingle;
  one.graphs = Graphs::kOff;
  one.kv = test.kv;
  const int dies = config.dies.kind == DieKind::kCuda ? DieCount(config.dies) : 1;
  std::vector<std::string> faults;
  Tally tally;
  for (int die = 0; die < dies; ++die) {
    if (config.dies.kind == DieKind::kCuda) one.dies.devices = {config.dies.devices[die]};
    const absl::Status status = CheckDie(test, model, *expected, one, hooks, tally);
    if (!status.ok()) faults.emplace_back(status.message());
  }
  if (!faults.empty()) return {test.check, Verdict::kFailed, absl::StrJoin(faults, "; "), RemedyFor(config)};
  std::string detail = absl::StrFormat("largest error %.2g", tally.exact);
  if (test.also_fast) absl::StrAppendFormat(&detail, ", and %.2g under --math fast", tally.fast);
  if (tally.shapes > 0) absl::StrAppend(&detail, ", in ", tally.shapes, " launch shapes");
  return {test.check, Verdict::kOk, detail};
}

}  // namespace tandem::doctor

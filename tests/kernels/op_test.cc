#include "tests/kernels/op_test.h"

#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/layout.h"
#include "tests/support/environment.h"

namespace tandem {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr int kPoison = 0xFF;
constexpr int kMaxReports = 6;

using Backends = std::vector<std::unique_ptr<Backend>>;

// Backends are slow to make, so each device's are kept until the tests have ended.
class BackendStore : public testing::Environment {
 public:
  static auto& Made() {
    static std::map<std::string, absl::StatusOr<Backends>> made;
    return made;
  }
  void TearDown() override { Made().clear(); }
};

[[maybe_unused]] const testing::Environment* const kStore =
    testing::AddGlobalTestEnvironment(new BackendStore);

// Why this machine cannot test `device`, or nothing.
std::string WhyAbsent(const Device& device) {
  if (device.cuda) {
    const absl::StatusOr<std::vector<GpuInfo>> gpus = ListGpus();
    if (!gpus.ok()) return gpus.status().ToString();
    return gpus->empty() ? "there is no GPU" : "";
  }
  return device.instructions > BestInstructionSet() ? "this processor lacks the instructions" : "";
}

absl::StatusOr<Backends> Create(const Device& device) {
  Backends backends;
  if (device.cuda) {
    CudaOptions options;
    options.devices = {0};
    options.math = device.math;
    options.newest_architecture = NewestArchitectureWanted();
    // The rule of thumb, every shape, and one that lets the next kernel start early.
    const int last =
        options.newest_architecture < 90 ? cuda::kMatVecShapes : cuda::kOverlappedMatVecShapes + 1;
    for (int choice = 0; choice <= last; ++choice) {
      options.launch_choice = choice;
      ASSIGN_OR_RETURN(Backends made, CreateCudaBackends(options));
      backends.push_back(std::move(made[0]));
    }
    return backends;
  }
  for (const int threads : {1, 3}) {
    ASSIGN_OR_RETURN(backends.emplace_back(),
                     CreateCpuBackend({0, 1, threads, device.math, device.instructions}));
  }
  return backends;
}

absl::Status Finish(Backend& backend) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  return backend.Finish([&] {
    return std::chrono::steady_clock::now() < deadline
               ? absl::OkStatus()
               : absl::DeadlineExceededError("the die did not finish");
  });
}

}  // namespace

void PrintTo(const Device& device, std::ostream* out) { *out << device.name; }

std::vector<Device> CpuDevices() {
  return {{"avx2_exact", Math::kExact, false, InstructionSet::kAvx2},
          {"avx2_fast", Math::kFast, false, InstructionSet::kAvx2},
          {"avx_exact", Math::kExact, false, InstructionSet::kAvx},
          {"avx_fast", Math::kFast, false, InstructionSet::kAvx},
          {"portable_exact", Math::kExact, false, InstructionSet::kPortable},
          {"portable_fast", Math::kFast, false, InstructionSet::kPortable}};
}

std::vector<Device> AllDevices() {
  std::vector<Device> devices = CpuDevices();
  devices.push_back({"cuda_exact", Math::kExact, true});
  devices.push_back({"cuda_fast", Math::kFast, true});
  return devices;
}

Batch Batch::Decode(const std::vector<int>& positions) {
  Batch batch;
  auto sequence = static_cast<int>(positions.size());
  for (const int position : positions) batch.rows.push_back({--sequence, position});
  return batch;
}

Batch Batch::Prefill(int count, int first_position, int sequence) {
  Batch batch;
  for (int i = 0; i < count; ++i) batch.rows.push_back({sequence, first_position + i, i == 0 ? count : 0});
  return batch;
}

Batch Batch::Mixed(const std::vector<Batch>& parts) {
  Batch batch;
  for (const Batch& part : parts) batch.rows.insert(batch.rows.end(), part.rows.begin(), part.rows.end());
  return batch;
}

bool Batch::single_rows() const {
  return std::all_of(rows.begin(), rows.end(), [](RowInfo row) { return row.run_rows == 1; });
}

std::vector<Batch> Batch::Assorted() {
  return {Decode({0}), Decode({4, 0, 9}), Prefill(5), Prefill(19), Prefill(70)};
}

std::string Batch::Name() const {
  return absl::StrFormat("%s %d@%d", single_rows() ? "decode" : "prefill", size(), rows[0].position);
}

void OpTest::SetUp() {
  const Device& device = GetParam();
  if (const std::string reason = WhyAbsent(device); !reason.empty()) {
    ASSERT_FALSE(device.cuda && GpuRequired()) << reason;
    GTEST_SKIP() << reason;
  }
  const auto [entry, fresh] = BackendStore::Made().try_emplace(device.name);
  if (fresh) entry->second = Create(device);
  ASSERT_EQ(entry->second.status(), absl::OkStatus());
  backend_ = entry->second->front().get();
  second_backend_ = entry->second->back().get();
  others_ = absl::MakeSpan(*entry->second).subspan(1);
  ASSERT_EQ(backend_->Bind(), absl::OkStatus());
}

void OpTest::BeginCase(std::string name) {
  buffers_.clear();
  case_ = std::move(name);
}

void OpTest::Fail(const std::string& message) {
  if (broken_) return;
  if (++failures_ <= kMaxReports) ADD_FAILURE() << case_ << ": " << message;
}

bool OpTest::Check(const absl::Status& status) {
  if (!status.ok() && !broken_) {
    ADD_FAILURE() << case_ << ": " << status;
    broken_ = true;
  }
  return !broken_;
}

void OpTest::Copy(void* to, const void* from, size_t bytes) {
  if (!broken_ && bytes > 0 && Check(backend_->Copy(to, from, bytes))) Check(Finish(*backend_));
}

void* OpTest::Place(const void* values, size_t bytes, bool written) {
  if (bytes == 0) return nullptr;
  absl::StatusOr<Memory> memory = backend_->Allocate(bytes + kGuardBytes);
  if (!Check(memory.status())) return nullptr;
  Bytes image(bytes + kGuardBytes, kPoison);
  if (values != nullptr) std::memcpy(image.data(), values, bytes);
  Copy(memory->get(), image.data(), image.size());
  buffers_.push_back({*std::move(memory), bytes, written});
  return buffers_.back().memory.get();
}

void* OpTest::PoisonedHostMemory(size_t bytes) {
  absl::StatusOr<Memory> memory = backend_->AllocateHost(bytes);
  if (!Check(memory.status())) return nullptr;
  std::memset(memory->get(), kPoison, bytes);
  buffers_.push_back({*std::move(memory), bytes, false});
  return buffers_.back().memory.get();
}

Matrix OpTest::Load(const naive::Weights& weights) {
  Matrix matrix = weights.shape;
  if (weights.values.empty()) return matrix;
  absl::StatusOr<Memory> memory = backend_->Allocate(backend_->footprint().MatrixBytes(matrix));
  if (!Check(memory.status())) return matrix;
  matrix.data = memory->get();
  buffers_.push_back({*std::move(memory), 0, false});
  const size_t row_bytes = RowBytes(matrix.type, matrix.cols);
  Check(second_backend_->LoadMatrix(matrix, [&](int64_t first, int64_t count, uint8_t* out) {
    std::memcpy(out, &weights.file_bytes[first * row_bytes], count * row_bytes);
  }));
  Check(Finish(*second_backend_));
  return matrix;
}

std::vector<OpTest::Bytes> OpTest::Snapshot() {
  std::vector<Bytes> images;
  images.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) {
    images.push_back(Read(buffer.start(), buffer.written ? buffer.bytes + kGuardBytes : 0));
  }
  return images;
}

void OpTest::RunOnce(Backend& runner, const std::vector<Op>& ops, Step step) {
  size_t scratch_bytes = 0;
  for (const Op& op : ops)
    scratch_bytes = std::max(scratch_bytes, runner.footprint().ScratchBytes(op, step.rows));
  step.scratch = Poisoned<std::byte>(scratch_bytes);
  for (const Op& op : ops) {
    if (broken_ || !Check(runner.Run(op, step))) return;
  }
  if (!Check(Finish(runner))) return;
  const Bytes guard(kGuardBytes, kPoison);
  for (const Buffer& buffer : buffers_) {
    if (!buffer.written || Read(buffer.start() + buffer.bytes, kGuardBytes) == guard) continue;
    Fail(absl::StrFormat("wrote past the end of %s of %d bytes",
                         buffer.memory.get() == step.scratch ? "its scratch" : "a buffer", buffer.bytes));
  }
  if (step.scratch != nullptr) buffers_.pop_back();
}

void OpTest::ExecuteAll(const std::vector<Op>& ops, const Batch& batch) {
  Step step = {static_cast<int>(batch.size()), batch.single_rows(), Constant(batch.rows)};
  if (!step.is_short()) step.host_row_info = batch.rows.data();
  step.first_tag = Constant(std::vector<uint32_t>{1});
  const std::vector<Bytes> before = Snapshot();
  RunOnce(*backend_, ops, step);
  const std::vector<Bytes> after = Snapshot();
  for (size_t i = 0; i < before.size(); ++i)
    Copy(buffers_[i].memory.get(), before[i].data(), before[i].size());
  RunOnce(*others_[turn_++ % others_.size()], ops, step);
  if (Snapshot() != after) Fail(batch.Name() + ": a second run gave other bits");
}

void OpTest::Expect(const std::string& what, const naive::Floats& got, const naive::Expected& want) {
  ASSERT_EQ(got.size(), want.values.size());
  size_t bad = 0;
  size_t first = 0;
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double difference = std::abs(got[i] - want.values[i]);
    error += difference * difference;
    size += want.values[i] * want.values[i];
    if (difference <= want.tolerances[i]) continue;
    if (bad++ == 0) first = i;
  }
  if (bad == 0) return;
  Fail(absl::StrFormat("%s: relative error %.2g, %d of %d bad, first [%d] got %.7g want %.7g +- %.2g", what,
                       std::sqrt(error / size), bad, got.size(), first, got[first], want.values[first],
                       want.tolerances[first]));
}

void OpTest::Expect(const std::string& what, const float* on_die, const naive::Expected& want) {
  Expect(what, Read(on_die, want.values.size()), want);
}

}  // namespace tandem

#include "runtime/startup/loader.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/quant/quant.h"

namespace tandem {
namespace {

size_t FileBytes(const Matrix& matrix) {
  return RowBytes(matrix.type, matrix.cols) * matrix.rows * matrix.count;
}

// The tensor's row that is row `index` of the shard, both counted through all experts.
int64_t SourceRow(const Tensor& tensor, const Shard& shard, int64_t index) {
  int64_t row = index % shard.rows;
  for (const Range& run : shard.row_runs) {
    if (row < run.size()) {
      row += run.begin;
      break;
    }
    row -= run.size();
  }
  return index / shard.rows * tensor.rows + row;
}

void GatherRows(const Tensor& tensor, const Shard& shard, int64_t first, int64_t count, uint8_t* out) {
  const DTypeInfo info = InfoOf(tensor.type);
  std::vector<uint8_t> scratch(tensor.row_bytes());
  for (int64_t index = first; index < first + count; ++index) {
    const uint8_t* row = tensor.row(SourceRow(tensor, shard, index), scratch.data());
    for (const Range& run : shard.col_runs) {
      const size_t bytes = static_cast<size_t>(run.size() / info.block_weights) * info.block_bytes;
      std::memcpy(out, row + static_cast<size_t>(run.begin / info.block_weights) * info.block_bytes, bytes);
      out += bytes;
    }
  }
}

std::vector<float> GatherFloats(const Tensor& tensor, const Shard& shard) {
  std::vector<uint8_t> scratch(tensor.row_bytes());
  std::vector<float> row(tensor.cols);
  std::vector<float> values;
  for (int index = 0; index < shard.rows; ++index) {
    DequantizeRow(tensor.type, tensor.row(SourceRow(tensor, shard, index), scratch.data()), tensor.cols,
                  row.data());
    for (const Range& run : shard.col_runs)
      values.insert(values.end(), &row[run.begin], row.data() + run.end);
  }
  return values;
}

Watchdog GuardLoading(const Tensor& tensor) {
  return {absl::Minutes(20), tensor.name, "loading has stalled; check the disk, dmesg and nvidia-smi"};
}

void CopyToHost(Tensor& embedding) {
  const Watchdog watchdog = GuardLoading(embedding);
  const size_t row_bytes = embedding.row_bytes();
  const auto rows = std::make_shared<std::vector<uint8_t>>();
  rows->reserve(embedding.bytes());
  std::vector<uint8_t> scratch(row_bytes);
  for (int64_t index = 0; index < embedding.rows; ++index) {
    const uint8_t* row = embedding.row(index, scratch.data());
    rows->insert(rows->end(), row, row + row_bytes);
  }
  embedding.row = [rows, row_bytes](int64_t index, uint8_t*) { return rows->data() + index * row_bytes; };
}

absl::Status Load(const ModelSpec& spec, const std::vector<WeightLoad>& loads, Backend& backend,
                  absl::FunctionRef<void(size_t bytes)> loaded) {
  for (const WeightLoad& load : loads) {
    const Weight& weight = spec.weights[load.weight];
    const Watchdog watchdog = GuardLoading(weight.tensor);
    if (weight.is_matrix) {
      RETURN_IF_ERROR(backend.LoadMatrix(load.destination, [&](int64_t first, int64_t count, uint8_t* out) {
        GatherRows(weight.tensor, load.shard, first, count, out);
      }));
    } else {
      const std::vector<float> values = GatherFloats(weight.tensor, load.shard);
      RETURN_IF_ERROR(backend.Copy(const_cast<std::byte*>(load.destination.data), values.data(),
                                   values.size() * sizeof(float)));
      RETURN_IF_ERROR(backend.Finish(absl::OkStatus));
    }
    loaded(FileBytes(load.destination));
  }
  const Watchdog watchdog(absl::Minutes(1), backend.info().name, Watchdog::kDriverHung);
  return backend.Finish(absl::OkStatus);
}

}  // namespace

size_t BytesToLoad(const Program& program) {
  size_t total = 0;
  for (const std::vector<WeightLoad>* loads : {&program.loads, &program.host.loads}) {
    for (const WeightLoad& load : *loads) total += FileBytes(load.destination);
  }
  return total;
}

absl::Status LoadWeights(const ModelSpec& spec, const Program& program, Backend& backend,
                         absl::FunctionRef<void(size_t bytes)> loaded) {
  RETURN_IF_ERROR(Load(spec, program.loads, backend, loaded));
  if (program.host.loads.empty()) return absl::OkStatus();
  CpuOptions options;
  options.threads = program.capacity.host_threads;
  ASSIGN_OR_RETURN(const std::unique_ptr<Backend> host, CreateCpuBackend(options));
  return Load(spec, program.host.loads, *host, loaded);
}

void DetachFromFiles(ModelSpec& spec) {
  CopyToHost(spec.embedding);
  if (spec.layer_embedding.cols > 0) CopyToHost(spec.layer_embedding);
  for (Weight& weight : spec.weights) weight.tensor.row = nullptr;
}

}  // namespace tandem

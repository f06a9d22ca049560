#include "comm/trial.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

constexpr int kRounds = 4;  // Each of the two slots is used twice.
constexpr int kMostRows = 3;
constexpr size_t kHeaderBytes = 256;  // Holds the first tag.

size_t BufferBytes(const LinkShape& shape) {
  return kHeaderBytes + sizeof(float) * (kMostRows * shape.width + 4);
}

// Small whole numbers, so that sums are exact.
float Pattern(int exchange, int die, int index) {
  return static_cast<float>((index * 37 + exchange * 101 + die * 577) % 4093 + 1);
}

}  // namespace

absl::StatusOr<Trial> Trial::Create(Backend& backend, const LinkShape& shape, int die) {
  Trial trial(backend, shape, die);
  ASSIGN_OR_RETURN(trial.on_die_, backend.Allocate(BufferBytes(shape)));
  ASSIGN_OR_RETURN(trial.on_host_, backend.AllocateHost(BufferBytes(shape)));
  return trial;
}

absl::Status Trial::Run(Transport& transport, absl::Duration patience, bool verify) {
  const LinkShape& shape = *shape_;
  auto* x = reinterpret_cast<float*>(on_die_.get() + kHeaderBytes);
  auto* host = reinterpret_cast<float*>(on_host_.get() + kHeaderBytes);
  const uint32_t first_tag = kFirstCount - kRounds;
  std::memcpy(on_host_.get(), &first_tag, sizeof(first_tag));

  // Afterwards x must be the sum of the patterns of dies `first` to `last`.
  int exchange = 0;
  Step step;
  step.first_tag = reinterpret_cast<const uint32_t*>(on_die_.get());
  const auto check = [&](const Op& op, int count, int first, int last) -> absl::Status {
    for (int i = 0; i < count; ++i) host[i] = Pattern(exchange, die_, i);
    RETURN_IF_ERROR(backend_->Copy(on_die_.get(), on_host_.get(), BufferBytes(shape)));
    RETURN_IF_ERROR(RunExchange(transport, op, step));
    RETURN_IF_ERROR(backend_->Copy(host, x, sizeof(float) * count));
    const absl::Time deadline = absl::Now() + patience;
    RETURN_IF_ERROR(backend_->Finish([&] {
      if (absl::Now() < deadline) return transport.Health();
      return absl::DeadlineExceededError(
          absl::StrCat("test data did not arrive within ", absl::FormatDuration(patience)));
    }));
    RETURN_IF_ERROR(transport.Health());
    for (int i = 0; i < count && verify; ++i) {
      float expected = 0;
      for (int die = first; die <= last; ++die) expected += Pattern(exchange, die, i);
      if (host[i] != expected) return absl::DataLossError("test data did not arrive intact");
    }
    return absl::OkStatus();
  };

  for (int round = 0; round < kRounds; ++round) {
    // Prefill first, since there the host threads meet, which lets a library connect in peace.
    step.phase = round == 0 ? Phase::kPrefill : Phase::kDecode;
    for (const int rows : {1, kMostRows}) {
      step.rows = std::min(rows, shape.max_rows);
      ++exchange;
      if (shape.group_size == 1 || (rows > 1 && step.rows == 1)) continue;
      const int first = shape.FirstOfGroup(die_);
      RETURN_IF_ERROR(check(AllReduceOp{x, shape.width, round}, step.rows * shape.width, first,
                            first + shape.group_size - 1));
    }
    step.rows = 1;
    const int count = static_cast<int>(std::min<size_t>(shape.message_floats, shape.width));
    const Message message = {{{x, count, count}}, 1};
    for (const Route& route : shape.routes) {
      ++exchange;
      if (route.from == die_) RETURN_IF_ERROR(check(SendOp{message, route.to, round}, count, die_, die_));
      if (route.to == die_)
        RETURN_IF_ERROR(check(ReceiveOp{message, route.from, round}, count, route.from, route.from));
    }
  }
  return absl::OkStatus();
}

}  // namespace tandem

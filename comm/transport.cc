#include "comm/transport.h"

#include "absl/strings/cord.h"

namespace tandem {
namespace {

constexpr char kBarrierPayload[] = "tandem/barrier";

}  // namespace

absl::Status TimedOutAt(int barrier, const std::string& message) {
  absl::Status status = absl::DeadlineExceededError(message);
  status.SetPayload(kBarrierPayload, absl::Cord(std::to_string(barrier)));
  return status;
}

std::optional<int> TimedOutBarrier(const absl::Status& status) {
  const auto payload = status.GetPayload(kBarrierPayload);
  if (!payload.has_value()) return std::nullopt;
  return std::stoi(std::string{*payload});
}

}  // namespace tandem

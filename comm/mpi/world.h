// The processes that a launcher has started together: messages between them, and whether all are alive.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "comm/mpi/mpi_calls.h"
#include "kernels/base/watchdog.h"

namespace tandem {

using Payload = std::vector<uint8_t>;

// Ranks run the same version of the program, so plain structs travel as they lie in memory.
template <typename T>
Payload PayloadOf(const T& items) {
  const auto* first = reinterpret_cast<const uint8_t*>(items.data());
  return Payload(first, first + items.size() * sizeof(*items.data()));
}

template <typename T>
absl::Span<const T> ItemsOf(const Payload& payload) {
  return {reinterpret_cast<const T*>(payload.data()), payload.size() / sizeof(T)};
}

// MPI's tags. Messages from one rank to another with the same tag arrive in order.
struct MessageTag {
  enum Kind : uint8_t { kGather, kPulse, kNcclId, kOrder, kResult, kGoOn, kStepDone, kSum, kMessage };
  static constexpr int kMostDies = 16;

  Kind kind;
  int from_die = 0;
  int to_die = 0;

  int number() const { return (kind * kMostDies + from_die) * kMostDies + to_die; }
};

// Safe from any thread. Rank 0 and each other rank exchange a pulse, so a wait needs no deadline of its own
// to end when a process dies or stops.
class World {
 public:
  // Refuses ranks of another `version`. `boot_id` tells machines of one name apart. A rank that is silent for
  // `patience` has failed.
  static absl::StatusOr<std::unique_ptr<World>> Join(std::unique_ptr<MpiCalls> mpi, std::string_view version,
                                                     std::string_view boot_id, absl::Duration patience);
  ~World();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  const std::string& host(int rank) const { return hosts_[rank]; }
  int machine(int rank) const { return machines_[rank]; }  // The first rank that is on the same.
  std::string Name(int rank) const;                        // "rank 1 (box2)".

  void SetPatience(absl::Duration patience);

  // While this is on, the rank fails if it goes for its patience without waiting for a message. The pulse has
  // a thread of its own, and would not show that.
  void ExpectWaits(bool expected);

  // A wait ends with failure(), or with the first error of `keep_waiting`.
  using KeepWaiting = absl::FunctionRef<absl::Status()>;
  absl::Status Send(int to, MessageTag tag, Payload payload, KeepWaiting keep_waiting = absl::OkStatus);
  absl::StatusOr<Payload> Receive(int from, MessageTag tag, KeepWaiting keep_waiting = absl::OkStatus);

  // Send in two parts, since the second may wait until the receiver has come.
  struct Parcel;
  absl::StatusOr<std::shared_ptr<Parcel>> Post(int to, MessageTag tag, Payload payload);
  absl::Status Await(Parcel& parcel, KeepWaiting keep_waiting = absl::OkStatus);

  absl::Status SendToOthers(MessageTag tag, const Payload& payload);

  // All ranks call these, in the same order. They get every rank's payload; or the error of the lowest rank
  // that has one, with its name.
  absl::StatusOr<std::vector<Payload>> Gather(const Payload& own);
  absl::Status Agree(const absl::Status& own);

  // The first failure that is known here, which is final. That of another rank comes with its name, and
  // reaches only rank 0.
  absl::Status failure() const;
  void Fail(const absl::Status& status);

  // failure(), once every rank has been heard again or has been silent for a moment. It tells whether a
  // timeout or a launcher's SIGTERM has a dead process behind it.
  absl::Status CallRoll();

  // For the other ranks: waits until rank 0 has called Finish or Abort. An error is one that rank 0 cannot
  // report.
  absl::Status AwaitEnd();

  // The last call is Finish, if that succeeds; or Abort, which has the launcher end every rank, a stopped one
  // too.
  absl::Status Finish();
  void Abort(int exit_status);

 private:
  World(std::unique_ptr<MpiCalls> mpi, absl::Duration patience);

  absl::Status Poll(int peer, absl::FunctionRef<int(bool& done)> attempt, KeepWaiting keep_waiting);
  absl::Duration patience() const { return absl::Milliseconds(patience_ms_.load()); }
  std::vector<int> Partners() const;
  absl::Status Silence(absl::Duration limit) const;
  struct Line;
  void Advance(Line& line);
  void Pulse();
  void Judge();
  void StopThreads();

  const std::unique_ptr<MpiCalls> mpi_;
  std::atomic<int64_t> patience_ms_ = 0;
  int rank_ = 0;
  std::vector<std::string> hosts_;
  std::vector<int> machines_;

  // A call of Open MPI can block for good once a peer has died, so no wait blocks on this.
  std::mutex calling_;
  std::vector<std::shared_ptr<Parcel>> open_;  // MPI may use their memory, even after a wait has given up.

  mutable std::mutex mutex_;
  std::atomic<bool> failed_ = false;
  absl::Status failure_;
  std::string last_words_;
  std::optional<Watchdog> reporting_;

  std::atomic<int64_t> now_ms_ = 0;  // Of running time.
  std::vector<std::atomic<int64_t>> heard_ms_;
  std::atomic<int64_t> waited_ms_ = 0;  // When a wait last looked for its message.
  std::atomic<bool> expects_waits_ = false;
  std::atomic<bool> finishing_ = false;
  std::atomic<bool> ended_ = false;  // No more pulses come.
  std::thread pulse_;
  std::thread judge_;
};

}  // namespace tandem

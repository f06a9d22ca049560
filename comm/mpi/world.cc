#include "comm/mpi/world.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

constexpr absl::Duration kPulseTime = absl::Milliseconds(50);

// mpirun sends SIGTERM a second after a rank has died, and SIGKILL a second later.
constexpr absl::Duration kMoment = absl::Milliseconds(800);

// By then a launcher has ended the ranks, if rank 0 has asked it to.
constexpr absl::Duration kLauncherTime = absl::Seconds(3);

// For a failure to be reported by the thread that meets it.
constexpr absl::Duration kReportTime = absl::Seconds(30);

// MPI can only be polled. Naps grow with the wait, so that they add little to it, and idle ranks sleep.
void PauseAfter(std::chrono::steady_clock::duration waited) {
  using std::chrono::microseconds;
  if (waited < microseconds(1000)) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, microseconds(5000)));
}

// Empty if it is OK.
Payload EncodeStatus(const absl::Status& status) {
  if (status.ok()) return {};
  Payload payload = PayloadOf(status.message());
  payload.push_back(static_cast<uint8_t>(status.code()));
  return payload;
}

absl::Status DecodeStatus(const Payload& payload, const std::string& whose) {
  if (payload.empty()) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(payload.back()),
          absl::StrCat(whose, ": ", std::string(payload.begin(), payload.end() - 1))};
}

}  // namespace

struct World::Parcel {
  int peer;
  Payload payload = {};
  MpiCalls::Request request = nullptr;
};

World::World(std::unique_ptr<MpiCalls> mpi, absl::Duration patience) : mpi_(std::move(mpi)) {
  SetPatience(patience);
}

World::~World() { StopThreads(); }

absl::StatusOr<std::unique_ptr<World>> World::Join(std::unique_ptr<MpiCalls> mpi, std::string_view version,
                                                   std::string_view boot_id, absl::Duration patience) {
  const std::string absent = absl::StrCat("not all have come; check that each runs tandem and can reach the ",
                                          "others, or raise ", Option("timeout"));
  const Watchdog watchdog(std::max(patience, absl::Minutes(1)), "joining the other ranks", absent);
  std::unique_ptr<World> world(new World(std::move(mpi), patience));
  int size = 0;
  std::string host;
  if (const int error = world->mpi_->Start(world->rank_, size, host); error != 0)
    return absl::UnavailableError("MPI did not start: " + world->mpi_->Describe(error));
  world->hosts_.resize(size);
  world->heard_ms_ = std::vector<std::atomic<int64_t>>(size);

  // These two exchanges must stay as they are, since any version takes part in them.
  ASSIGN_OR_RETURN(const std::vector<Payload> hosts, world->Gather(PayloadOf(host)));
  ASSIGN_OR_RETURN(const std::vector<Payload> versions, world->Gather(PayloadOf(version)));
  for (int rank = 0; rank < size; ++rank) {
    world->hosts_[rank].assign(hosts[rank].begin(), hosts[rank].end());
    if (versions[rank] == versions[0]) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        world->Name(rank), " runs tandem ", std::string(versions[rank].begin(), versions[rank].end()),
        " and ", world->Name(0), " runs ", std::string(versions[0].begin(), versions[0].end()),
        "; install the same version on every machine"));
  }
  ASSIGN_OR_RETURN(const std::vector<Payload> machines, world->Gather(PayloadOf(host.append(boot_id))));
  for (const Payload& machine : machines) {
    const auto first = std::find(machines.begin(), machines.end(), machine);
    world->machines_.push_back(static_cast<int>(first - machines.begin()));
  }
  world->pulse_ = std::thread(&World::Pulse, world.get());
  world->judge_ = std::thread(&World::Judge, world.get());
  return world;
}

std::string World::Name(int rank) const { return absl::StrCat("rank ", rank, " (", hosts_[rank], ")"); }

void World::SetPatience(absl::Duration patience) {
  patience_ms_ = absl::ToInt64Milliseconds(std::max(patience, kMoment));
}

void World::ExpectWaits(bool expected) {
  waited_ms_ = now_ms_.load();
  expects_waits_ = expected;
}

absl::Status World::Poll(int peer, absl::FunctionRef<int(bool& done)> attempt, KeepWaiting keep_waiting) {
  for (const auto start = std::chrono::steady_clock::now();;) {
    waited_ms_ = now_ms_.load();
    if (const std::unique_lock lock(calling_, std::try_to_lock); lock) {
      bool done = false;
      if (const int error = attempt(done); error != 0) {
        return absl::InternalError(absl::StrCat("MPI lost ", Name(peer), ": ", mpi_->Describe(error),
                                                "; check that machine and the network"));
      }
      if (done) return absl::OkStatus();
    }
    if (failed_) return failure();
    RETURN_IF_ERROR(keep_waiting());
    PauseAfter(std::chrono::steady_clock::now() - start);
  }
}

absl::StatusOr<std::shared_ptr<World::Parcel>> World::Post(int to, MessageTag tag, Payload payload) {
  if (failed_) return failure();
  if (payload.size() > INT_MAX) {
    return absl::OutOfRangeError(
        absl::StrCat("a message between ranks is over 2 GiB; lower ", Option("chunk")));
  }
  auto parcel = std::make_shared<Parcel>(Parcel{to, std::move(payload)});
  const auto send = [&](bool& done) {
    done = true;
    open_.push_back(parcel);
    return mpi_->Send(parcel->payload.data(), static_cast<int>(parcel->payload.size()), to, tag.number(),
                      parcel->request);
  };
  RETURN_IF_ERROR(Poll(to, send, absl::OkStatus));
  return parcel;
}

absl::Status World::Await(Parcel& parcel, KeepWaiting keep_waiting) {
  const auto test = [&](bool& done) {
    const int error = mpi_->Test(parcel.request);
    done = parcel.request == nullptr;
    if (done)
      open_.erase(std::find_if(open_.begin(), open_.end(), [&](auto& one) { return &*one == &parcel; }));
    return error;
  };
  return Poll(parcel.peer, test, keep_waiting);
}

absl::Status World::Send(int to, MessageTag tag, Payload payload, KeepWaiting keep_waiting) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Parcel> parcel, Post(to, tag, std::move(payload)));
  return Await(*parcel, keep_waiting);
}

absl::StatusOr<Payload> World::Receive(int from, MessageTag tag, KeepWaiting keep_waiting) {
  const auto parcel = std::make_shared<Parcel>(Parcel{from});
  const auto receive = [&](bool& done) {
    int bytes = 0;
    if (const int error = mpi_->Probe(from, tag.number(), bytes); error != 0 || bytes < 0) return error;
    done = true;
    parcel->payload.resize(bytes);
    open_.push_back(parcel);
    return mpi_->Receive(parcel->payload.data(), bytes, from, tag.number(), parcel->request);
  };
  RETURN_IF_ERROR(Poll(from, receive, keep_waiting));
  RETURN_IF_ERROR(Await(*parcel, keep_waiting));
  return std::move(parcel->payload);
}

absl::Status World::SendToOthers(MessageTag tag, const Payload& payload) {
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_) RETURN_IF_ERROR(Send(rank, tag, payload));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Payload>> World::Gather(const Payload& own) {
  std::vector<Payload> all(size(), own);
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) {
      RETURN_IF_ERROR(SendToOthers({MessageTag::kGather}, own));
    } else {
      ASSIGN_OR_RETURN(all[rank], Receive(rank, {MessageTag::kGather}));
    }
  }
  return all;
}

absl::Status World::Agree(const absl::Status& own) {
  ASSIGN_OR_RETURN(const std::vector<Payload> all, Gather(EncodeStatus(own)));
  for (int rank = 0; rank < size(); ++rank) RETURN_IF_ERROR(DecodeStatus(all[rank], Name(rank)));
  return absl::OkStatus();
}

absl::Status World::failure() const {
  if (!failed_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return failure_;
}

void World::Fail(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (status.ok() || failed_) return;
  failure_ = status;
  failed_ = true;
  last_words_ = std::string{status.message()};
  reporting_.emplace(kReportTime, "the ranks have failed", last_words_);
}

std::vector<int> World::Partners() const {
  if (rank_ != 0) return {0};
  std::vector<int> others;
  for (int rank = 1; rank < size(); ++rank) others.push_back(rank);
  return others;
}

// A dead rank can block the MPI of those that talk to it, within one pulse. Which was first is then unknown,
// so all that have fallen silent are named.
absl::Status World::Silence(absl::Duration limit) const {
  bool is_over = false;
  std::vector<std::string> names;
  for (const int rank : Partners()) {
    const absl::Duration silence = absl::Milliseconds(now_ms_ - heard_ms_[rank]);
    is_over |= silence >= limit;
    if (silence >= limit / 2) names.push_back(Name(rank));
  }
  if (!is_over || ended_) return absl::OkStatus();
  const bool one = names.size() == 1;
  return absl::InternalError(absl::StrCat(
      absl::StrJoin(names, " and "), one ? " no longer answers: its" : " no longer answer: one's",
      " process has died or stopped, or the network has failed. Check ",
      one ? "that machine" : "those machines", "; if it is only slow, raise ", Option("timeout")));
}

absl::Status World::CallRoll() {
  const int64_t called_ms = now_ms_;
  const std::vector<int> partners = Partners();
  const auto is_missing = [&](int rank) { return heard_ms_[rank] <= called_ms; };
  while (!failed_ && !ended_ && std::any_of(partners.begin(), partners.end(), is_missing)) {
    Fail(Silence(kMoment));
    absl::SleepFor(kPulseTime / 5);
  }
  return failure();
}

// It calls nothing of MPI's, so it goes on when that hangs.
void World::Judge() {
  for (RunningTime time; !ended_; absl::SleepFor(kPulseTime)) {
    now_ms_ = absl::ToInt64Milliseconds(time.Elapsed());
    Fail(Silence(patience()));
    if (expects_waits_ && now_ms_ - waited_ms_ >= patience_ms_) {
      Fail(absl::InternalError(absl::StrCat(
          "it has stalled between two steps for ", absl::FormatDuration(patience()),
          ". Check that machine's memory and disks; if it is only slow, raise ", Option("timeout"))));
    }
  }
}

// The pulse between rank 0 and another. It goes back and forth, so that nothing piles up for a dead rank. On
// its way to rank 0 it carries the sender's failure, and from there the end.
struct World::Line {
  int partner;
  bool is_due;  // To be sent from here.
  bool is_over = false;
  std::shared_ptr<Parcel> parcel = {};  // On its way, in either direction.
  bool is_incoming = false;
};

// It goes on after a failure, so it cannot use Poll. After an error of MPI's, the line falls silent.
void World::Advance(Line& line) {
  const int tag = MessageTag{MessageTag::kPulse}.number();
  if (line.parcel == nullptr) {
    int bytes = 0;
    if (!line.is_due && (line.is_over || mpi_->Probe(line.partner, tag, bytes) != 0 || bytes < 0)) return;
    line.parcel = std::make_shared<Parcel>(Parcel{line.partner, Payload(bytes)});
    line.is_incoming = !std::exchange(line.is_due, false);
    Payload& payload = line.parcel->payload;
    if (line.is_incoming) {
      mpi_->Receive(payload.data(), bytes, line.partner, tag, line.parcel->request);
    } else {
      line.is_over = rank_ == 0 && finishing_;
      payload = rank_ == 0 ? Payload(line.is_over ? 1 : 0) : EncodeStatus(failure());
      mpi_->Send(payload.data(), static_cast<int>(payload.size()), line.partner, tag, line.parcel->request);
    }
  }
  const int error = mpi_->Test(line.parcel->request);
  if (line.parcel->request != nullptr) return;
  const std::shared_ptr<Parcel> parcel = std::exchange(line.parcel, nullptr);
  if (!line.is_incoming || error != 0) return;
  heard_ms_[line.partner] = now_ms_.load();
  if (rank_ == 0) Fail(DecodeStatus(parcel->payload, Name(line.partner)));
  line.is_over = rank_ != 0 && !parcel->payload.empty();
  line.is_due = !line.is_over;
}

void World::Pulse() {
  std::vector<Line> lines;
  for (const int partner : Partners()) lines.push_back({partner, /*is_due=*/rank_ == 0});
  for (; !ended_; absl::SleepFor(kPulseTime / 2)) {
    const std::lock_guard lock(calling_);
    for (Line& line : lines) Advance(line);
    if (std::all_of(lines.begin(), lines.end(), [](Line& line) { return line.is_over && !line.parcel; }))
      ended_ = true;
  }
}

absl::Status World::AwaitEnd() {
  const absl::Duration limit = std::max(patience(), kLauncherTime);
  while (!ended_) {
    if (const absl::Status silence = Silence(limit); !silence.ok()) return failed_ ? failure() : silence;
    absl::SleepFor(kPulseTime / 5);
  }
  return absl::OkStatus();
}

void World::StopThreads() {
  ended_ = true;
  for (std::thread* thread : {&pulse_, &judge_}) {
    if (thread->joinable()) thread->join();
  }
}

absl::Status World::Finish() {
  const Watchdog watchdog(absl::Minutes(3), "leaving the other ranks", "one does not end; check its machine");
  finishing_ = true;
  while (!ended_ && !failed_) absl::SleepFor(kPulseTime / 5);
  if (!ended_) return failure();
  StopThreads();
  mpi_->Finalize();
  return absl::OkStatus();
}

void World::Abort(int exit_status) {
  const Watchdog watchdog(kReportTime, "ending the other ranks", "MPI does not answer; end the launcher");
  std::unique_lock lock(calling_, std::defer_lock);
  for (Deadline deadline(kMoment); !lock.try_lock() && !deadline.Passed();) std::this_thread::yield();
  mpi_->Abort(exit_status);
}

}  // namespace tandem

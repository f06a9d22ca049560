// Dies of any kind with a transport between them, touched only through Backend and Transport.
#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/cuda/transports.h"
#include "tests/comm/script.h"

namespace tandem {

struct Wiring {
  std::string name;
  Comm comm = Comm::kPeer;
  int gpus = 0;  // 0: CPU dies. 1: two partitions.
  int dies = 2;
  int group_size = 2;
  bool routes_through_host = false;
};

inline void PrintTo(const Wiring& wiring, std::ostream* out) { *out << wiring.name; }

struct PlayOptions {
  int rounds = 1;
  bool replay = false;  // After the first round, from a graph, where the dies and the transport allow it.
  bool delays = false;  // Each die pauses at random before an exchange.
};

class LinkedDies {
 public:
  static absl::StatusOr<std::unique_ptr<LinkedDies>> Create(const Wiring& wiring, const LinkShape& shape,
                                                            absl::Duration timeout);
  ~LinkedDies();

  Transport& end(int die) { return *ends_[die]; }

  // Each round uploads new payloads, queues the whole script, downloads the results and verifies them.
  absl::Status Play(const Script& script, const PlayOptions& options = {});

  // Plays one round on die 0, while the others do nothing.
  absl::Status PlayAlone(const Script& script);

  // Waits, whatever the transport's health, until die 0 has nothing queued.
  absl::Status Drain();

 private:
  struct Buffers {
    Memory die;
    Memory host;
  };

  explicit LinkedDies(Wiring wiring) : wiring_(std::move(wiring)) {}

  // On a thread per die. Returns the first error, and aborts every end at once then.
  absl::Status OnEachDie(absl::FunctionRef<absl::Status(int die)> job);
  absl::Status Allocate(const Script& script);
  absl::Status Enqueue(const Script& script, int die, int round, bool delays);
  absl::Status PlayRound(const Script& script, int die, int round, bool delays, Graph* graph);
  absl::Status Finish(int die, bool watch_health);

  Wiring wiring_;
  std::vector<std::unique_ptr<Backend>> backends_;
  std::unique_ptr<PeerAccess> peer_access_;
  std::vector<Buffers> buffers_;
  Transports ends_;
  std::vector<uint32_t> next_tags_;  // Per die.
};

}  // namespace tandem

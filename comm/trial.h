#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/transport.h"
#include "kernels/backend.h"

namespace tandem {

// One die's part in trying a new transport: changing patterns go through every kind of exchange that the
// shape has, and are checked. Its memory is allocated before any die runs, and freed after all have stopped.
class Trial {
 public:
  static absl::StatusOr<Trial> Create(Backend& backend, const LinkShape& shape, int die);

  // All dies run this at once. Without `verify`, only the calls are made.
  absl::Status Run(Transport& transport, absl::Duration patience, bool verify);

  // Then, to try graphs with a transport that needs no tags: all dies record one for each kind of exchange,
  // and once all have, all replay them. DropGraphs must come before the transport's end.
  absl::Status Capture(Transport& transport);
  absl::Status Replay(Transport& transport, absl::Duration patience, bool verify);
  void DropGraphs() { graphs_.clear(); }

 private:
  // Afterwards the first `count` floats must be the sum of the patterns of dies `first` to `last`.
  struct Exchange {
    Op op;
    Step step;
    int pattern, count, first, last;
  };

  Trial(Backend& backend, LinkShape shape, int die)
      : backend_(&backend), shape_(std::move(shape)), die_(die) {}

  std::vector<Exchange> ExchangesOf(int round) const;
  absl::Status Check(const Exchange& exchange, Graph* graph, Transport& transport, absl::Duration patience,
                     bool verify);

  Backend* backend_;
  LinkShape shape_;
  int die_;
  Memory on_die_;
  Memory on_host_;
  std::vector<std::unique_ptr<Graph>> graphs_;
};

}  // namespace tandem

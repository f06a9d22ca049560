#pragma once

#include <memory>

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

 private:
  Trial(Backend& backend, const LinkShape& shape, int die) : backend_(&backend), shape_(&shape), die_(die) {}

  Backend* backend_;
  const LinkShape* shape_;
  int die_;
  Memory on_die_;
  Memory on_host_;
};

}  // namespace tandem

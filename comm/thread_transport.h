#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "comm/transport.h"

namespace tandem {

// Links `dies` CPU dies through shared memory. Sums are taken in rank order.
// `max_floats` bounds one exchange, and `timeout` the wait for another die.
std::vector<std::unique_ptr<Transport>> CreateThreadTransports(int dies, size_t max_floats,
                                                               absl::Duration timeout);

}  // namespace tandem

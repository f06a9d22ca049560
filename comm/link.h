// The links that a plan needs between its dies, and what they take. Nothing here touches a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/die_info.h"

namespace tandem {

// kNone: one die has nobody to talk to.
enum class Comm : uint8_t { kAuto, kNccl, kNcclSendRecv, kPeer, kCopy, kHost, kNone };

struct Route {
  int from = 0;
  int to = 0;
  bool operator==(const Route& other) const { return from == other.from && to == other.to; }
};

struct LinkShape {
  int dies = 1;
  int group_size = 1;         // All-reduces are among dies [g * group_size, (g + 1) * group_size).
  int width = 0;              // Of every all-reduce.
  int max_rows = 0;           // Of any all-reduce.
  std::vector<Route> routes;  // Where messages go, each once.
  size_t message_floats = 0;  // The largest message.
};

// Every count of exchanges starts just below its wrap, so that a fault there shows in each run, and not
// after 54 million tokens. Step::first_tag starts here too; a trial of the link uses the tags just before.
inline constexpr uint32_t kFirstCount = 0U - 200U;

// The memory that one end takes on its die.
size_t LinkBytes(Comm comm, DieKind kind, const LinkShape& shape, int die);

}  // namespace tandem

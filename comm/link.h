// The links that a plan needs between its dies, and what they take. Nothing here touches a device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/base/arithmetic.h"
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

  // Under Comm::kPeer, messages go through host memory: for boards that have peer access only inside.
  bool routes_through_host = false;

  int RankOf(int die) const { return die % group_size; }
  int FirstOfGroup(int die) const { return die - RankOf(die); }

  // The most floats that go from one die to another at once; 0 if none do.
  size_t FloatsAlong(Route route) const;

  // The size of one of the two slots that direct writes fill: larger exchanges go in pieces.
  size_t SumSlotFloats() const;
  size_t RingSlotFloats() const;
};

// Every count of exchanges starts just below its wrap, so that a fault there shows in each run, and not
// after 54 million tokens. Step::first_tag starts here too; a trial of the link uses the tags just before.
inline constexpr uint32_t kFirstCount = 0U - 200U;

// How many times --timeout a die may wait in a step of so many rows, or behind one: a long chunk is slow
// with no die at fault.
constexpr int TimeoutsFor(int rows, int rows_ahead) { return CeilDiv(std::max(rows, rows_ahead), 128); }

// Every direction in which dies exchange data, and its reverse.
std::vector<Route> AllRoutes(const LinkShape& shape);

// The memory that one end takes on its die.
size_t LinkBytes(Comm comm, DieKind kind, const LinkShape& shape, int die);

}  // namespace tandem

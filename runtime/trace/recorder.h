// Has one die's clock read along its steps, and keeps the readings.
#pragma once

#include <array>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "runtime/plan/program.h"
#include "runtime/trace/timeline.h"

namespace tandem {

// All calls but the two for the log are made on the die's thread.
class Recorder {
 public:
  // The kinds of step. Each has its own layout, and its own marks in the die's memory; but one with the head
  // starts with the marks of the one before, so that one graph serves both.
  enum Path : uint8_t { kOneRow, kRows, kLayers, kLayersAndHead, kFetching, kFetchingAndHead, kPaths };

  // The marks that are written when not recording, so that Locate can find a stall.
  enum class Track : uint8_t {
    kNothing,
    kLayers,  // In decode only those of each layer's first op, since all would slow a token.
    kIntervals,
  };

  explicit Recorder(Backend& backend) : backend_(backend) {}

  // `one_row` are the ops of such a decode step.
  absl::Status Prepare(const Program& program, absl::Span<const Op> one_row, int first_of_group,
                       Recording recording, Track track);

  // The calls below are about this path.
  void Follow(Path path) { path_ = path; }
  const MarkLayout& layout() const { return layouts_[path_]; }

  // For op `index` of the path: queues the stamp before it, if it needs one; and gives Step::times.
  absl::Status StampBefore(size_t index);
  OpTimes* TimesOf(size_t index) const;

  // After the last op: queues the last stamp, and the one copy of all marks to the host.
  absl::Status Close();

  // For each layer whose experts the host computes, in order.
  void NoteHost(const HostTimes& times) {
    if (recording_) host_times_.push_back(times);
  }

  // Once the die has finished: adds the step to the log.
  void Keep();

  // The interval that a GPU die is in, with its step unfinished; under Track::kLayers, one of that layer.
  absl::StatusOr<size_t> Locate();

  const DieLog& log() const { return log_; }
  void ClearLog() { log_.clear(); }

 private:
  bool IsSparse() const { return by_layers_ && (path_ == kOneRow || path_ == kRows); }
  absl::Status Stamp(int mark);
  uint64_t* MarksIn(const Memory& memory) const {
    return reinterpret_cast<uint64_t*>(memory.get()) + first_marks_[path_];
  }

  Backend& backend_;
  bool recording_ = false;
  bool by_layers_ = false;
  Path path_ = kOneRow;
  std::array<MarkLayout, kPaths> layouts_;
  std::array<size_t, kPaths> first_marks_ = {};
  Memory on_die_;  // Null if no marks are written.
  Memory on_host_;
  std::vector<HostTimes> host_times_;  // Of the step in hand.
  DieLog log_;
};

}  // namespace tandem

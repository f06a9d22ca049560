#include "runtime/trace/recorder.h"

#include <algorithm>

#include "comm/cuda/transports.h"
#include "kernels/base/status.h"

namespace tandem {

absl::Status Recorder::Prepare(const Program& program, absl::Span<const Op> one_row, int first_of_group,
                               Recording recording, Track track) {
  recording_ = recording != Recording::kOff;
  by_layers_ = !recording_ && track == Track::kLayers;
  layouts_[kOneRow] = LayOutMarks(one_row, program.decode_labels, first_of_group, Timing::kByOps);
  layouts_[kRows] = LayOutMarks(program.decode, program.decode_labels, first_of_group, Timing::kByOps);
  const Timing timing = recording == Recording::kFine ? Timing::kStamped : Timing::kBarriers;
  const auto lay_out = [&](Path layers, Path with_head, std::vector<Op> ops, std::vector<Label> labels) {
    layouts_[layers] = LayOutMarks(ops, labels, first_of_group, timing);
    ops.insert(ops.end(), {program.head, program.candidates});
    labels.insert(labels.end(), {Label{OpKind::kHead}, Label{OpKind::kCandidates}});
    layouts_[with_head] = LayOutMarks(ops, labels, first_of_group, timing);
  };
  lay_out(kLayers, kLayersAndHead, program.layers, program.layer_labels);
  if (!program.host.fetching.empty())
    lay_out(kFetching, kFetchingAndHead, program.host.fetching, program.host.fetching_labels);
  if (!recording_ && track == Track::kNothing) return absl::OkStatus();

  size_t marks = 0;
  for (int path = 0; path < kPaths; ++path) {
    first_marks_[path] = marks;
    if (path != kLayers && path != kFetching) marks += layouts_[path].marks;
  }
  const size_t bytes = sizeof(uint64_t) * (marks + 1);
  ASSIGN_OR_RETURN(on_die_, backend_.Allocate(bytes));
  ASSIGN_OR_RETURN(on_host_, backend_.AllocateHost(bytes));
  // Loads the stamp's kernel, while no die is waiting for another.
  return backend_.Stamp(reinterpret_cast<uint64_t*>(on_die_.get()) + marks);
}

absl::Status Recorder::Stamp(int mark) {
  if (on_die_ == nullptr || mark == MarkLayout::kNoMark) return absl::OkStatus();
  return backend_.Stamp(MarksIn(on_die_) + mark);
}

absl::Status Recorder::StampBefore(size_t index) {
  return IsSparse() ? absl::OkStatus() : Stamp(layout().ops[index].before);
}

OpTimes* Recorder::TimesOf(size_t index) const {
  const int mark = layout().ops[index].own;
  if (on_die_ == nullptr || mark == MarkLayout::kNoMark) return nullptr;
  const bool is_last = mark + 2 == layout().marks;
  if (IsSparse() && !layout().ops[index].opens_layer && !is_last) return nullptr;
  return reinterpret_cast<OpTimes*>(MarksIn(on_die_) + mark);
}

absl::Status Recorder::Close() {
  RETURN_IF_ERROR(Stamp(layout().last));
  if (!recording_ || layout().marks == 0) return absl::OkStatus();
  return backend_.Copy(MarksIn(on_host_), MarksIn(on_die_), sizeof(uint64_t) * layout().marks);
}

void Recorder::Keep() {
  if (!recording_) return;
  const uint64_t* marks = MarksIn(on_host_);
  const std::vector<Interval>& intervals = layout().intervals;
  auto host = host_times_.begin();
  for (const Interval& interval : intervals) {
    log_.push_back({&interval, marks[interval.begin], marks[interval.end], &interval == intervals.data()});
    if (interval.label.kind == OpKind::kFromHost && host != host_times_.end()) log_.back().host = *host++;
  }
  host_times_.clear();
}

// Marks that this step has not reached are older. If the last is the newest, all are from an earlier step.
absl::StatusOr<size_t> Recorder::Locate() {
  if (on_die_ == nullptr) return absl::UnavailableError("no marks are written");
  const int count = layout().marks;
  if (count == 0) return 0;
  uint64_t* marks = MarksIn(on_host_);
  RETURN_IF_ERROR(CopyPastQueue(backend_, marks, MarksIn(on_die_), sizeof(uint64_t) * count));
  int newest = 0;
  for (int mark = 1; mark < count; ++mark) {
    if (marks[mark] >= marks[newest]) newest = mark;
  }
  if (newest == count - 1) return 0;
  const std::vector<Interval>& intervals = layout().intervals;
  // Among sparse marks, the newest only tells which op last opened a layer.
  const auto holds = [&](const Interval& interval) {
    return IsSparse() ? interval.timed_by_op && interval.end >= newest : interval.end > newest;
  };
  return std::find_if(intervals.begin(), intervals.end(), holds) - intervals.begin();
}

}  // namespace tandem

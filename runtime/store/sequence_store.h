// The one owner of sequences: their tokens, KV pages, rings and recurrent states. See docs/scheduler.md.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "runtime/store/page_cache.h"

namespace tandem {

struct Prompt {
  absl::Span<const Token> tokens;          // Not empty.
  absl::Span<const int> snapshot_at = {};  // Lengths that later prompts are likely to share.
  std::string_view salt = {};              // Only prompts with the same one share anything.
  bool reuse = true;                       // If false, all of it is computed afresh.
};

// It touches the dies only through a Mover. An error means that a die has failed, and after one the store is
// only good for closing. Used by one thread at a time.
//
// Tokens are added so: Reserve, run them, Append. A sequence from Open shares its pages with other prompts,
// and they outlast it. Any other sequence starts empty, and has pages of its own.
class SequenceStore {
 public:
  SequenceStore(int sequences, int context, const CacheShape& shape, Mover& mover);

  // `host_bytes` bounds the pages and states off the dies. `interval` is the distance between the states that
  // are saved though no prompt asked for them.
  void SetLimits(size_t host_bytes, int interval);

  const PageCache& cache() const { return cache_; }
  int Length(int sequence) const { return sequences_[sequence].length; }

  // A sequence that holds the longest start of `prompt` that can be reused, and has room for the rest. Empty,
  // and nothing has changed, if every sequence is in use or the pool is too full.
  absl::StatusOr<std::optional<int>> Open(const Prompt& prompt);

  // Leaves what the sequence holds for later prompts. If it has `finished` its reply, the next is expected
  // rather at a snapshot, since templates rewrite replies.
  void Close(int sequence, bool finished);

  // Forgets all but the first `length` tokens; or all, if any must go and the model is hybrid or the sequence
  // is from Open, or if its ring has lost the window at `length`. An empty sequence is closed.
  void Truncate(int sequence, int length);

  // What Reserve would take of PageCache::available, which must be enough.
  int MissingPages(int sequence, int length) const;
  absl::Status Reserve(int sequence, int length);
  absl::Span<const int32_t> Pages(int sequence) const { return sequences_[sequence].pages; }

  // The next length at which the sequence's state is worth saving, or the largest int. It is saved if an
  // Append ends there.
  int NextSnapshot(int sequence) const;

  // Adds one at the end of a page that the sequence has yet to fill.
  void WantSnapshot(int sequence, int length);

  absl::Status Append(int sequence, absl::Span<const Token> tokens);

  // Tokens that end in drafts are added so: Reserve, BeginVerify, run them, Accept. Until then nothing knows
  // of them, and closing or truncating the sequence forgets all of it. No step may run before every sequence
  // has had its Accept.
  absl::Status BeginVerify(int sequence, absl::Span<const Token> tokens, int drafts);
  bool verifying() const { return !verifications_.empty(); }
  int Drafts(int sequence) const;  // Those that await Accept.

  // Appends the tokens up to the last of the `accepted` drafts. A recurrent state has taken in the others
  // too, so it is rolled back.
  absl::Status Accept(int sequence, int accepted);

 private:
  struct Due {
    int length;
    bool routine;  // Only because of the interval.
  };
  struct Sequence {
    Page* last = nullptr;  // It is pinned. Null if the sequence is closed.
    bool shared = false;
    int reused = 0;
    int length = 0;
    std::vector<int32_t> pages;  // With those that are reserved.
    std::set<int> ends;          // Of its messages and snapshots. Reuse may end there, as at pages.
    std::vector<Due> due;        // The next is last.
    int written = 0;  // The greatest length that was ever reserved. Its ring has nothing from further on.
    int prompt_length = 0;  // Reuse may end there too.
  };

  struct Verification {
    std::vector<Token> tokens;
    int drafts;
    int spare_state;
  };

  absl::StatusOr<std::optional<Match>> PinMatch(const Prompt& prompt);
  bool HasRoom(const Match& match, const Prompt& prompt) const;
  std::optional<int> ChooseSequence(const Match& match);
  absl::Status Resume(int sequence, const Match& match, const Prompt& prompt);
  std::set<int> PlanSnapshots(Sequence& sequence, const Prompt& prompt, int shared) const;
  absl::Status SaveIfDue(int sequence);
  void FreeReserve(Sequence& sequence);

  const int context_;
  int interval_ = 0;
  Mover& mover_;
  PageCache cache_;
  std::vector<Sequence> sequences_;
  std::map<int, Verification> verifications_;  // By sequence.
};

}  // namespace tandem

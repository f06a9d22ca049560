// Decides what stays on the dies, what goes to host memory, and what is forgotten.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/plan/ring.h"
#include "runtime/store/page_tree.h"
#include "runtime/store/transfer.h"

namespace tandem {

struct CacheShape {
  int pages = 0;           // In the dies' pool.
  size_t page_bytes = 0;   // Over all dies.
  size_t state_bytes = 0;  // Likewise. 0 unless the model is hybrid.
  Ring ring = {};
  size_t ring_page_bytes = 0;
};

// Owns the tree. Whatever no sequence uses may go, in the order of its worth: the work that it would save,
// for each byte that it takes, fading with the prompts that have come since its last use.
class PageCache {
 public:
  PageCache(const CacheShape& shape, Mover& mover);
  PageCache(const PageCache&) = delete;
  PageCache& operator=(const PageCache&) = delete;
  ~PageCache();

  bool hybrid() const { return shape_.state_bytes > 0; }
  const Ring& ring() const { return shape_.ring; }
  bool has_states() const { return hybrid() || ring().pages > 0; }
  void set_host_limit(size_t bytes) { host_limit_ = bytes; }
  bool can_save_states() const { return has_states() && BytesWith(ring().MostWindowPages()) <= host_limit_; }
  void NotePrompt() { ++clock_; }

  // The pages that Allocate can give.
  int available() const { return shape_.pages - pinned_ - unlisted_; }
  int idle_pages() const { return available() - static_cast<int>(free_.size()); }
  size_t host_bytes() const { return host_bytes_; }
  int host_states() const { return host_states_; }
  size_t snapshot_bytes() const {
    return host_states_ * shape_.state_bytes + host_ring_pages_ * shape_.ring_page_bytes;
  }

  // A root lasts until it is empty and unpinned. Nobody finds a private one.
  Page& Root(std::string_view salt);
  Page& PrivateRoot();

  // These count a user of `page` and of its ancestors. A page in use stays in the tree.
  void Pin(Page& page);
  void Unpin(Page& page);
  void Touch(Page& page) const;

  // Brings a pinned page and its ancestors back to the dies.
  absl::Status Load(Page& page);

  // A page of the pool that is not in the tree until it is given to AddPage, or freed.
  absl::StatusOr<int> Allocate();
  void Free(int index);

  // An empty page with one user, who has pinned `parent`.
  Page& AddPage(Page& parent, int index);

  // For that user: the same, with the first `count` tokens of `source`, which is pinned too, and the ends
  // among the first `with_ends`.
  absl::StatusOr<Page*> AddCopy(Page& source, int count, int with_ends);

  // Its user no longer has the page, but keeps its parent. It is forgotten unless something else needs it.
  void Abandon(Page& page);

  // An idle page with the same tokens takes the place and the user of `page`, which has no children.
  Page& Deduplicate(Page& page);

  // Notes that `sequence` has the state after all of `page`, which is pinned. It stays there.
  void KeepState(Page& page, int sequence, bool stale);

  // Copies it to the host instead, if it is worth its room.
  absl::Status SaveState(Page& page, int sequence, bool stale);

  // Copies a state that is in an idle sequence to the host, so that it outlasts the SetState that must
  // follow. False, and the state is as it was, if it is not worth its room.
  absl::StatusOr<bool> KeepCopy(SavedState& state);

  // Gives an idle sequence a state whose page is pinned, or none. The state that it had goes to the host.
  absl::Status SetState(int sequence, SavedState* state);

  // Of the state that an idle sequence has, or 0.
  double WorthOfSequence(int sequence);

  // For a prompt that goes through `page` up to `length`, and expects later ones at the `wanted` lengths.
  void ReviseStates(Page& page, int length, const std::set<int>& wanted);

 private:
  SavedState* StateIn(int sequence);
  SavedState& AddState(Page& page, int sequence, bool stale);
  size_t BytesWith(size_t ring_pages) const {
    return shape_.state_bytes + ring_pages * shape_.ring_page_bytes;
  }
  size_t BytesOf(const SavedState& state) const { return BytesWith(ring().WindowPages(state.length())); }
  absl::StatusOr<bool> CopyToHost(SavedState& state, int sequence, const SavedState* spared);
  absl::Status MoveToHost(SavedState& state, int sequence, const SavedState* spared);
  absl::Status Restore(const SavedState& state, int sequence);
  void FreeSnapshot(SavedState& state);
  void Forget(SavedState& state);

  double Fading(uint64_t used) const;
  int Saves(SavedState& state);
  double Worth(SavedState& state);
  double Worth(const Page& page);
  std::pair<double, Page*> Cheapest(const std::set<Page*>& pages);

  absl::Status Evict(Page& page);
  bool MakeHostRoom(size_t bytes, double worth, const SavedState* spared = nullptr);
  HostBlock TakeHost(size_t bytes);
  void FreeHost(HostBlock& block, size_t bytes);
  void Place(Page& page, int index);
  void Forget(Page& page);
  void Refile(Page& page);

  const CacheShape shape_;
  Mover& mover_;
  size_t host_limit_ = 0;
  uint64_t clock_ = 0;

  Page salted_;  // The parents of the roots.
  Page private_;
  std::list<SavedState> states_;
  bool saves_are_current_ = true;

  std::vector<int> free_;
  int pinned_ = 0;
  int unlisted_ = 0;  // Allocated, and not in the tree.
  // The idle pages that can go next: those with no child on the dies, and those on the host with none at all.
  std::set<Page*> die_leaves_;
  std::set<Page*> host_leaves_;

  size_t host_bytes_ = 0;
  int host_states_ = 0;
  int host_ring_pages_ = 0;
};

}  // namespace tandem

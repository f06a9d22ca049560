#include "runtime/store/page_cache.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <new>
#include <numeric>

#include "kernels/base/status.h"

namespace tandem {
namespace {

constexpr double kPriceless = std::numeric_limits<double>::infinity();
constexpr double kFadingPrompts = 16;     // After so many, an unused thing has a quarter of its worth.
constexpr double kDoublingDepth = 4096;   // Attention makes a token this deep cost about twice the first.
constexpr double kStaleShare = 1.0 / 16;  // Of its worth, for a stale state.
constexpr int kMaxHostStates = 1024;      // Each eviction looks at all of them.

template <typename T, typename Test>
void EraseIf(std::vector<T>& items, Test test) {
  items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

Page& AddChild(Page& parent) {
  Page& page = *parent.children.emplace_back(std::make_unique<Page>());
  page.parent = &parent;
  return page;
}

}  // namespace

PageCache::PageCache(const CacheShape& shape, Mover& mover)
    : shape_(shape), mover_(mover), free_(shape.pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

// A long text is a deep tree, too deep for destructors that call each other.
PageCache::~PageCache() {
  for (Page* top : {&salted_, &private_}) {
    while (!top->children.empty()) {
      const std::unique_ptr<Page> page = std::move(top->children.back());
      top->children.pop_back();
      std::move(page->children.begin(), page->children.end(), std::back_inserter(top->children));
    }
  }
}

Page& PageCache::Root(std::string_view salt) {
  for (const auto& root : salted_.children) {
    if (root->salt == salt) return *root;
  }
  Page& root = AddChild(salted_);
  root.salt = salt;
  return root;
}

Page& PageCache::PrivateRoot() { return AddChild(private_); }

void PageCache::Pin(Page& page) {
  for (Page* at = &page; at->parent != nullptr; at = at->parent) {
    if (at->users++ == 0 && !at->is_root()) ++pinned_;
    Refile(*at);
  }
}

void PageCache::Unpin(Page& page) {
  for (Page* next = &page; next->parent != nullptr;) {
    Page& at = *std::exchange(next, next->parent);
    if (--at.users == 0 && !at.is_root()) --pinned_;
    Refile(at);
  }
}

void PageCache::Touch(Page& page) const {
  for (Page* at = &page; at != nullptr; at = at->parent) at->used = clock_;
}

// Follows any change to a page's users, place or children. It is the end of a root that nothing needs.
void PageCache::Refile(Page& page) {
  if (page.is_root()) {
    if (page.users == 0 && page.children.empty())
      EraseIf(page.parent->children, [&](const auto& root) { return root.get() == &page; });
    return;
  }
  die_leaves_.erase(&page);
  host_leaves_.erase(&page);
  if (page.users > 0) return;
  if (page.on_dies() && page.children_on_dies == 0) die_leaves_.insert(&page);
  if (!page.on_dies() && page.children.empty()) host_leaves_.insert(&page);
}

// Gives the page its place in the pool, or none, and frees whatever it had.
void PageCache::Place(Page& page, int index) {
  page.parent->children_on_dies += (index != Page::kNowhere ? 1 : 0) - (page.on_dies() ? 1 : 0);
  if (page.on_dies()) free_.push_back(page.index);
  FreeHost(page.host, shape_.page_bytes);
  page.index = index;
  if (page.on_dies()) --unlisted_;
  Refile(page);
  Refile(*page.parent);
}

absl::Status PageCache::Load(Page& page) {
  std::vector<Page*> away;
  for (Page* at = &page; !at->is_root() && !at->on_dies(); at = at->parent) away.push_back(at);
  for (auto next = away.rbegin(); next != away.rend(); ++next) {
    ASSIGN_OR_RETURN(const int index, Allocate());
    const absl::Status copied = mover_.Copy({Transfer::kPageFromHost, index, (*next)->host.get()});
    Place(**next, index);
    RETURN_IF_ERROR(copied);
  }
  return absl::OkStatus();
}

absl::StatusOr<int> PageCache::Allocate() {
  if (free_.empty()) {
    if (die_leaves_.empty()) return absl::InternalError("the KV pool has given out more pages than it has");
    RETURN_IF_ERROR(Evict(*Cheapest(die_leaves_).second));
  }
  const int index = free_.back();
  free_.pop_back();
  ++unlisted_;
  return index;
}

void PageCache::Free(int index) {
  free_.push_back(index);
  --unlisted_;
}

Page& PageCache::AddPage(Page& parent, int index) {
  Page& page = AddChild(parent);
  page.position = parent.position + kPageTokens;
  page.tokens.reserve(kPageTokens);
  page.users = 1;
  ++pinned_;
  Place(page, index);
  return page;
}

absl::StatusOr<Page*> PageCache::AddCopy(Page& source, int count, int with_ends) {
  ASSIGN_OR_RETURN(const int index, Allocate());
  RETURN_IF_ERROR(mover_.Copy(source.on_dies()
                                  ? Transfer{Transfer::kCopyPage, index, nullptr, source.index}
                                  : Transfer{Transfer::kPageFromHost, index, source.host.get()}));
  Page& page = AddPage(*source.parent, index);
  page.tokens.assign(source.tokens.begin(), source.tokens.begin() + count);
  page.ends = source.ends & ((uint64_t{1} << with_ends) - 1);
  page.message_ends = source.message_ends & page.ends;
  return &page;
}

void PageCache::Abandon(Page& page) {
  if (--page.users > 0) return;
  --pinned_;
  page.children.empty() ? Forget(page) : Refile(page);
}

Page& PageCache::Deduplicate(Page& page) {
  if (page.is_root() || page.users > 1 || !page.children.empty()) return page;
  for (const auto& sibling : page.parent->children) {
    Page& twin = *sibling;
    if (twin.users > 0 || twin.tokens != page.tokens) continue;
    twin.ends |= page.ends;
    twin.message_ends |= page.message_ends;
    twin.users = std::exchange(page.users, 0);
    --page.parent->children_on_dies;
    ++unlisted_;
    Place(twin, std::exchange(page.index, Page::kNowhere));
    Forget(page);
    return twin;
  }
  return page;
}

SavedState* PageCache::StateIn(int sequence) {
  const auto found = std::find_if(states_.begin(), states_.end(),
                                  [&](const SavedState& state) { return state.sequence == sequence; });
  return found == states_.end() ? nullptr : &*found;
}

// Or the one that is there already.
SavedState& PageCache::AddState(Page& page, int sequence, bool stale) {
  saves_are_current_ = false;
  std::vector<SavedState*>& states = page.parent->states;
  const auto same = std::find_if(states.begin(), states.end(),
                                 [&](const SavedState* state) { return state->tail == page.tokens; });
  stale &= same == states.end() || (*same)->stale;
  SavedState& state = same != states.end() ? **same : *states.emplace_back(&states_.emplace_back());
  state.parent = page.parent;
  state.tail = page.tokens;
  state.used = clock_;
  state.stale = stale;
  if (state.host == nullptr) state.sequence = sequence;
  return state;
}

void PageCache::KeepState(Page& page, int sequence, bool stale) { AddState(page, sequence, stale); }

absl::Status PageCache::SaveState(Page& page, int sequence, bool stale) {
  SavedState& state = AddState(page, sequence, stale);
  return state.host != nullptr ? absl::OkStatus() : MoveToHost(state, sequence, nullptr);
}

// The state's page is pinned. Snapshots share the whole pages of their windows, so a chat's turn copies only
// what it has added.
absl::StatusOr<bool> PageCache::CopyToHost(SavedState& state, int sequence, const SavedState* spared) {
  const auto give_up = [&] {
    FreeSnapshot(state);
    return false;
  };
  if (BytesOf(state) > host_limit_) return give_up();
  const auto is_shared = [&](const Page& page) { return page.position + kPageTokens <= state.length(); };
  state.window.resize(ring().WindowPages(state.length()));
  Page* page = state.Holder();
  for (auto& block : state.window) {
    if (is_shared(*page)) block = page->windowed.lock();
    page = page->parent;
  }
  const size_t missing = std::count(state.window.begin(), state.window.end(), nullptr);
  if (MakeHostRoom(BytesWith(missing), Worth(state), spared)) state.host = TakeHost(shape_.state_bytes);
  if (state.host == nullptr) return give_up();
  ++host_states_;

  page = state.Holder();
  for (auto& block : state.window) {
    Page& own = *std::exchange(page, page->parent);
    if (block != nullptr) continue;
    if (HostBlock taken = TakeHost(shape_.ring_page_bytes)) block = std::move(taken);
    if (block == nullptr) return give_up();
    ++host_ring_pages_;
    if (is_shared(own)) own.windowed = block;
    RETURN_IF_ERROR(mover_.Copy(
        {Transfer::kRingPageToHost, ring().Index(sequence, own.position / kPageTokens), block.get()}));
  }
  if (hybrid()) RETURN_IF_ERROR(mover_.Copy({Transfer::kStateToHost, sequence, state.host.get()}));
  return true;
}

absl::Status PageCache::MoveToHost(SavedState& state, int sequence, const SavedState* spared) {
  ASSIGN_OR_RETURN(const bool copied, CopyToHost(state, sequence, spared));
  state.sequence = SavedState::kOnHost;
  if (!copied) Forget(state);
  return absl::OkStatus();
}

absl::StatusOr<bool> PageCache::KeepCopy(SavedState& state) {
  Page& holder = *state.Holder();
  Pin(holder);
  absl::StatusOr<bool> copied = CopyToHost(state, state.sequence, nullptr);
  Unpin(holder);
  return copied;
}

absl::Status PageCache::Restore(const SavedState& state, int sequence) {
  int page = (state.length() - 1) / kPageTokens;
  for (const auto& block : state.window)
    RETURN_IF_ERROR(mover_.Copy({Transfer::kRingPageFromHost, ring().Index(sequence, page--), block.get()}));
  return hybrid() ? mover_.Copy({Transfer::kStateFromHost, sequence, state.host.get()}) : absl::OkStatus();
}

absl::Status PageCache::SetState(int sequence, SavedState* state) {
  if (SavedState* old = StateIn(sequence); old != nullptr && old != state) {
    Page& holder = *old->Holder();
    Pin(holder);
    const absl::Status moved = MoveToHost(*old, sequence, state);
    Unpin(holder);
    RETURN_IF_ERROR(moved);
  }
  if (state == nullptr) return absl::OkStatus();
  ++state->hits;
  if (std::exchange(state->sequence, SavedState::kOnHost) != sequence) return Restore(*state, sequence);
  if (state->host == nullptr) Forget(*state);  // The sequence goes on from it.
  return absl::OkStatus();
}

double PageCache::WorthOfSequence(int sequence) {
  SavedState* state = StateIn(sequence);
  return state != nullptr ? Worth(*state) : 0;
}

// A state from which several prompts have resumed is where they part, as more probably will.
void PageCache::ReviseStates(Page& page, int length, const std::set<int>& wanted) {
  saves_are_current_ = false;
  for (const Page* at = &page; !at->is_root(); at = at->parent) {
    for (SavedState* state : at->parent->states) {
      if (state->length() > length || !at->Holds(*state)) continue;
      state->stale = wanted.count(state->length()) == 0 && state->hits < 2;
      state->used = clock_;
    }
  }
}

void PageCache::FreeSnapshot(SavedState& state) {
  if (state.host != nullptr) --host_states_;
  FreeHost(state.host, shape_.state_bytes);
  for (const auto& block : state.window) {
    if (block.use_count() != 1) continue;
    --host_ring_pages_;
    host_bytes_ -= shape_.ring_page_bytes;
  }
  state.window.clear();
}

void PageCache::Forget(SavedState& state) {
  saves_are_current_ = false;
  FreeSnapshot(state);
  EraseIf(state.parent->states, [&](const SavedState* other) { return other == &state; });
  states_.remove_if([&](const SavedState& other) { return &other == &state; });
}

double PageCache::Fading(uint64_t used) const {
  const double age = 1 + static_cast<double>(clock_ - used) / kFadingPrompts;
  return 1 / (age * age);
}

int PageCache::Saves(SavedState& state) {
  if (!std::exchange(saves_are_current_, true)) {
    for (SavedState& each : states_) each.saves = TokensSaved(each);
  }
  return state.saves;
}

double PageCache::Worth(SavedState& state) {
  return Saves(state) * (1 + state.length() / kDoublingDepth) * (state.stale ? kStaleShare : 1) *
         Fading(state.used) / static_cast<double>(std::max<size_t>(BytesOf(state), 1));
}

// If the model has states, pages are of use only up to one.
double PageCache::Worth(const Page& page) {
  double tokens = page.size();
  if (has_states() && page.children.empty()) {
    tokens = 0;
    for (SavedState* state : page.parent->states) {
      if (!page.Holds(*state)) continue;
      tokens = std::max(tokens, std::min(Saves(*state), kPageTokens) * (state->stale ? kStaleShare : 1));
    }
  }
  return tokens * (1 + page.position / kDoublingDepth) * Fading(page.used) /
         static_cast<double>(std::max<size_t>(shape_.page_bytes, 1));
}

std::pair<double, Page*> PageCache::Cheapest(const std::set<Page*>& pages) {
  std::pair<double, Page*> cheapest = {kPriceless, nullptr};
  for (Page* page : pages) {
    if (const double worth = Worth(*page); worth < cheapest.first) cheapest = {worth, page};
    if (cheapest.first == 0) break;
  }
  return cheapest;
}

// Its children, which are on the host, would be lost with it.
absl::Status PageCache::Evict(Page& page) {
  const bool has_room = MakeHostRoom(shape_.page_bytes, page.children.empty() ? Worth(page) : kPriceless);
  HostBlock block = has_room ? TakeHost(shape_.page_bytes) : nullptr;
  if (block == nullptr) {
    Forget(page);
    return absl::OkStatus();
  }
  absl::Status copied = mover_.Copy({Transfer::kPageToHost, page.index, block.get()});
  Place(page, Page::kNowhere);
  page.host = std::move(block);
  return copied;
}

// Whether there is any, once things of less worth have gone.
bool PageCache::MakeHostRoom(size_t bytes, double worth, const SavedState* spared) {
  if (bytes > host_limit_ || worth == 0) return false;
  while (host_bytes_ + bytes > host_limit_ || host_states_ >= kMaxHostStates) {
    auto [least, page] = host_states_ < kMaxHostStates ? Cheapest(host_leaves_) : Cheapest({});
    SavedState* cheapest = nullptr;
    for (SavedState& state : states_) {
      if (state.host == nullptr || &state == spared || Worth(state) >= least) continue;
      least = Worth(state);
      cheapest = &state;
    }
    if (least >= worth) return false;
    cheapest != nullptr ? Forget(*cheapest) : Forget(*page);
  }
  return true;
}

// Null if the host's memory has run out.
HostBlock PageCache::TakeHost(size_t bytes) {
  HostBlock block(new (std::nothrow) std::byte[bytes]);
  if (block != nullptr) host_bytes_ += bytes;
  return block;
}

void PageCache::FreeHost(HostBlock& block, size_t bytes) {
  if (block != nullptr) host_bytes_ -= bytes;
  block.reset();
}

// With its descendants, and the states that no other page holds.
void PageCache::Forget(Page& page) {
  for (Page* next = &page; next != nullptr;) {
    while (!next->children.empty()) next = next->children.back().get();
    Page& leaf = *next;
    Page& parent = *leaf.parent;
    next = &leaf == &page ? nullptr : &parent;
    Place(leaf, Page::kNowhere);
    host_leaves_.erase(&leaf);
    std::vector<SavedState*> held = parent.states;
    EraseIf(held, [&](const SavedState* state) { return !leaf.Holds(*state); });
    EraseIf(parent.children, [&](const auto& child) { return child.get() == &leaf; });
    for (SavedState* state : held) {
      if (state->Holder() == nullptr) Forget(*state);
    }
    Refile(parent);
  }
}

}  // namespace tandem

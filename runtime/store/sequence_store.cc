#include "runtime/store/sequence_store.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

// The end of a prompt that only opens the reply, and that the next turn may spell otherwise.
constexpr int kReplyOpening = 32;
// What Qwen's templates add from <think> on, which the next turn drops.
constexpr int kThinkingTokens = 4;
// Where two prompts part, a third probably will. That is worth a snapshot if it saves this many tokens.
constexpr int kWorthABranch = 128;

int PagesFor(int tokens) { return CeilDiv(tokens, kPageTokens); }

// Whether the match ends where a page, a message or the prompt does. Any other may be another client's guess
// at the prompt's next token, who must find it afterwards as it was.
bool EndsAtBoundary(const Match& match, const Prompt& prompt) {
  const int count = match.length - match.page->position;
  return match.length % kPageTokens == 0 || match.page->InWholeMessages(count) == count ||
         match.length + 1 == static_cast<int>(prompt.tokens.size()) ||
         absl::c_linear_search(prompt.snapshot_at, match.length);
}

// Whether a sequence can go on in the match's page: it ends there, and nobody else is adding to it. The match
// is pinned.
bool TakesPage(const Match& match, const Prompt& prompt) {
  const Page& page = *match.page;
  return page.is_root() || (page.position + page.size() == match.length &&
                            (page.whole() || page.users == 1) && EndsAtBoundary(match, prompt));
}

}  // namespace

SequenceStore::SequenceStore(int sequences, int context, const CacheShape& shape, Mover& mover)
    : context_(context), mover_(mover), cache_(shape, mover), sequences_(sequences) {}

void SequenceStore::SetLimits(size_t host_bytes, int interval) {
  cache_.set_host_limit(host_bytes);
  interval_ = std::max(interval, SavedState::kShortest);
}

absl::StatusOr<std::optional<int>> SequenceStore::Open(const Prompt& prompt) {
  const int size = static_cast<int>(prompt.tokens.size());
  ASSIGN_OR_RETURN(const std::optional<Match> match, PinMatch(prompt));
  if (!match) return std::nullopt;
  const std::optional<int> sequence = ChooseSequence(*match);
  if (!sequence) {
    cache_.Unpin(*match->page);
    return sequence;
  }
  cache_.NotePrompt();
  RETURN_IF_ERROR(Resume(*sequence, *match, prompt));

  Sequence& own = sequences_[*sequence];
  own.ends = {prompt.snapshot_at.begin(), prompt.snapshot_at.end()};
  own.prompt_length = size;
  if (cache_.can_save_states()) {
    cache_.ReviseStates(*own.last, own.length, PlanSnapshots(own, prompt, match->shared));
    RETURN_IF_ERROR(SaveIfDue(*sequence));
  }
  RETURN_IF_ERROR(Reserve(*sequence, size));
  return sequence;
}

// The longest match that the prompt can go on from without using up a state that must stay. Empty if the
// pool is too full.
absl::StatusOr<std::optional<Match>> SequenceStore::PinMatch(const Prompt& prompt) {
  for (int longest_state = context_;;) {
    Page& root = cache_.Root(prompt.salt);
    const Match match =
        prompt.reuse ? FindLongest(root, prompt.tokens, cache_.has_states(), longest_state) : Match{&root};
    cache_.Pin(*match.page);
    if (!HasRoom(match, prompt)) {
      cache_.Unpin(*match.page);
      return std::nullopt;
    }
    if (match.state == nullptr || match.state->host != nullptr || EndsAtBoundary(match, prompt)) return match;
    ASSIGN_OR_RETURN(const bool kept, cache_.KeepCopy(*match.state));
    if (kept) return match;
    cache_.Unpin(*match.page);
    longest_state = match.length - 1;
  }
}

// The match is pinned. Each sequence that may still grow is left a page, or it would soon push this one out.
bool SequenceStore::HasRoom(const Match& match, const Prompt& prompt) const {
  const auto growing = std::count_if(sequences_.begin(), sequences_.end(), [&](const Sequence& other) {
    return other.last != nullptr && static_cast<int>(other.pages.size()) < PagesFor(context_);
  });
  const int copied = TakesPage(match, prompt) ? 0 : 1;
  const int length = static_cast<int>(prompt.tokens.size());
  return PagesFor(length) - PagesFor(match.length) + copied + growing <= cache_.available();
}

std::optional<int> SequenceStore::ChooseSequence(const Match& match) {
  if (match.state != nullptr && match.state->sequence != SavedState::kOnHost) return match.state->sequence;
  std::optional<std::pair<double, int>> best;
  for (int sequence = 0; sequence < static_cast<int>(sequences_.size()); ++sequence) {
    if (sequences_[sequence].last != nullptr) continue;
    const std::pair choice(cache_.WorthOfSequence(sequence), sequence);
    best = std::min(best.value_or(choice), choice);
    if (choice.first == 0) break;
  }
  return best ? std::optional(best->second) : std::nullopt;
}

absl::Status SequenceStore::Resume(int sequence, const Match& match, const Prompt& prompt) {
  RETURN_IF_ERROR(cache_.SetState(sequence, match.state));
  Page* last = match.page;
  if (TakesPage(match, prompt)) {
    RETURN_IF_ERROR(cache_.Load(*last));
  } else {
    RETURN_IF_ERROR(cache_.Load(*last->parent));
    const int count = match.length - last->position;
    const int with_ends = EndsAtBoundary(match, prompt) ? count : last->InWholeMessages(count);
    ASSIGN_OR_RETURN(last, cache_.AddCopy(*match.page, count, with_ends));
    cache_.Pin(*last->parent);
    cache_.Unpin(*match.page);
  }
  Sequence& own = sequences_[sequence] = {last, /*shared=*/true, match.length, match.length, {}, {}, {}};
  own.pages.resize(PagesFor(match.length));
  for (const Page* page = last; !page->is_root(); page = page->parent)
    own.pages[page->position / kPageTokens] = page->index;
  return absl::OkStatus();
}

// Returns the lengths that later prompts are expected at.
std::set<int> SequenceStore::PlanSnapshots(Sequence& sequence, const Prompt& prompt, int shared) const {
  const int held = sequence.length;
  const int size = static_cast<int>(prompt.tokens.size());
  const int last = size - 1;
  std::map<int, bool> routine_at;
  const auto has_one_near = [&](int length, int distance) {
    const auto next = routine_at.lower_bound(length - distance);
    return next != routine_at.end() && next->first <= length + distance;
  };
  for (const int length : prompt.snapshot_at) routine_at[std::min(length, last)] = false;
  // Reuse may end at a snapshot, so those that the prompt has not asked for are where it may end anyway.
  if (!has_one_near(last, kReplyOpening))
    routine_at[(size - kThinkingTokens) / kPageTokens * kPageTokens] = false;
  const int branch = shared / kPageTokens * kPageTokens;  // One at `shared` would confirm a guess.
  if (branch - held >= kWorthABranch && shared < last && !has_one_near(branch, kReplyOpening))
    routine_at[branch] = false;
  for (int64_t next = (held / interval_ + int64_t{1}) * interval_; next <= last; next += interval_) {
    const int length = static_cast<int>(next);
    if (!has_one_near(length, interval_ / 8)) routine_at[length] = true;
  }

  std::set<int> wanted;
  for (auto point = routine_at.rbegin(); point != routine_at.rend(); ++point) {
    const auto [length, routine] = *point;
    if (length < SavedState::kShortest) break;
    sequence.ends.insert(length);
    if (!routine) wanted.insert(length);
    if (length >= held) sequence.due.push_back({length, routine});
  }
  return wanted;
}

void SequenceStore::FreeReserve(Sequence& sequence) {
  for (const size_t kept = PagesFor(sequence.length); sequence.pages.size() > kept; sequence.pages.pop_back())
    cache_.Free(sequence.pages.back());
}

void SequenceStore::WantSnapshot(int sequence, int length) {
  if (!cache_.can_save_states()) return;
  std::vector<Due>& due = sequences_[sequence].due;
  auto next = std::find_if(due.begin(), due.end(), [&](Due other) { return other.length <= length; });
  if (next == due.end() || next->length < length) next = due.insert(next, {length, false});
  next->routine = false;
}

void SequenceStore::Close(int sequence, bool finished) {
  Sequence& own = sequences_[sequence];
  if (!own.shared || own.length == 0 || Drafts(sequence) > 0) return Truncate(sequence, 0);
  FreeReserve(own);
  if (own.length > own.reused) own.last->AllowEnd(own.last->size());
  Page& last = cache_.Deduplicate(*own.last);
  // A state too short for the host would show, by being lost, which sequence another's prompt was given.
  if (cache_.has_states() && own.length >= SavedState::kShortest && last.Reusable(last.tokens) == last.size())
    cache_.KeepState(last, sequence, /*stale=*/finished && cache_.can_save_states());
  cache_.Touch(last);
  cache_.Unpin(last);
  own = {};
}

void SequenceStore::Truncate(int sequence, int length) {
  Sequence& own = sequences_[sequence];
  if (verifications_.erase(sequence) > 0) length = 0;
  if (own.last == nullptr || (length > 0 && length >= own.length)) return;
  FreeReserve(own);
  length = std::max(length, 0);
  own.length = cache_.hybrid() || own.shared || !cache_.ring().Holds(length, own.written) ? 0 : length;
  own.pages.resize(PagesFor(own.length));
  while (own.last->position >= own.length) cache_.Abandon(*std::exchange(own.last, own.last->parent));
  if (own.length > 0) return own.last->tokens.resize(own.length - own.last->position);
  cache_.Unpin(*own.last);
  own = {};
}

int SequenceStore::MissingPages(int sequence, int length) const {
  return std::max(0, PagesFor(length) - static_cast<int>(sequences_[sequence].pages.size()));
}

absl::Status SequenceStore::Reserve(int sequence, int length) {
  Sequence& own = sequences_[sequence];
  if (own.last == nullptr) {
    RETURN_IF_ERROR(cache_.SetState(sequence, nullptr));
    cache_.Pin(*(own.last = &cache_.PrivateRoot()));
  }
  own.written = std::max(own.written, length);
  while (MissingPages(sequence, length) > 0) {
    ASSIGN_OR_RETURN(const int index, cache_.Allocate());
    own.pages.push_back(index);
  }
  return absl::OkStatus();
}

int SequenceStore::NextSnapshot(int sequence) const {
  const std::vector<Due>& due = sequences_[sequence].due;
  return due.empty() ? std::numeric_limits<int>::max() : due.back().length;
}

absl::Status SequenceStore::Append(int sequence, absl::Span<const Token> tokens) {
  Sequence& own = sequences_[sequence];
  for (const Token token : tokens) {
    if (own.last->whole()) own.last = &cache_.AddPage(*own.last, own.pages[own.length / kPageTokens]);
    Page& page = *own.last;
    page.tokens.push_back(token);
    if (own.ends.count(++own.length) > 0 || page.whole()) page.EndMessage();
    if (own.length == own.prompt_length) page.AllowEnd(page.size());
    if (page.whole()) own.last = &cache_.Deduplicate(page);
  }
  return SaveIfDue(sequence);
}

absl::Status SequenceStore::BeginVerify(int sequence, absl::Span<const Token> tokens, int drafts) {
  const int spare = static_cast<int>(sequences_.size() + verifications_.size());
  verifications_[sequence] = {{tokens.begin(), tokens.end()}, drafts, spare};
  return cache_.hybrid() ? mover_.Copy({Transfer::kCopyState, spare, nullptr, sequence}) : absl::OkStatus();
}

int SequenceStore::Drafts(int sequence) const {
  const auto found = verifications_.find(sequence);
  return found == verifications_.end() ? 0 : found->second.drafts;
}

// Keys and values past a sequence's length are never read, and its next tokens overwrite them.
absl::Status SequenceStore::Accept(int sequence, int accepted) {
  Verification run = std::move(verifications_.extract(sequence).mapped());
  run.tokens.resize(run.tokens.size() - run.drafts + accepted);
  if (cache_.hybrid() && accepted < run.drafts)
    RETURN_IF_ERROR(mover_.RollBack(sequence, run.spare_state, static_cast<int>(run.tokens.size())));
  RETURN_IF_ERROR(Append(sequence, run.tokens));
  FreeReserve(sequences_[sequence]);
  return absl::OkStatus();
}

absl::Status SequenceStore::SaveIfDue(int sequence) {
  Sequence& own = sequences_[sequence];
  while (NextSnapshot(sequence) < own.length) own.due.pop_back();
  if (NextSnapshot(sequence) > own.length) return absl::OkStatus();
  const bool routine = own.due.back().routine;
  own.due.pop_back();
  return cache_.SaveState(*own.last, sequence, routine);
}

}  // namespace tandem

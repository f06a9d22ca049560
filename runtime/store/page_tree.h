// The texts that the engine remembers, as a tree of KV pages, and the states saved along them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/token.h"
#include "kernels/ops.h"

namespace tandem {

using HostBlock = std::unique_ptr<std::byte[]>;

struct SavedState;

// Up to kPageTokens tokens that follow those of its ancestors. Only a whole page has children. A root has no
// tokens, and stands for a salt.
//
// How much of a prompt was reused shows in its reply, and in the time that it takes. If reuse could end at
// any token, a client could read another's text by guessing a token at a time. So it ends only at a whole
// page, or at a place that the holder of the text has fixed: the end of a message, of its prompt, or of all
// that it holds.
//
// The last two can be anywhere, so a client could also leave a guess, and watch what another's prompt does
// with it. A prompt that goes on from such an end therefore takes copies, and leaves the original as it was.
struct Page {
  static constexpr int kNowhere = -1;

  Page* parent = nullptr;
  std::vector<std::unique_ptr<Page>> children;
  std::vector<SavedState*> states;  // Those that end in one of its children.
  int position = -kPageTokens;      // Of its first token.
  std::vector<Token> tokens;
  uint64_t ends = 0;          // Bit i: reuse may end after token i.
  uint64_t message_ends = 0;  // Those of them at which a message or the page ends.
  std::string salt;           // Of a root.

  int index = kNowhere;  // In the dies' pool. If it is there, so are its ancestors.
  HostBlock host;        // Otherwise.
  int children_on_dies = 0;
  int users = 0;      // The sequences that have it. They keep it on the dies.
  uint64_t used = 0;  // When the last one left.

  std::weak_ptr<std::byte[]> windowed;  // Its windowed layers' part, if it is whole and a snapshot has that.

  bool is_root() const { return position < 0; }
  bool on_dies() const { return index != kNowhere; }
  int size() const { return static_cast<int>(tokens.size()); }
  bool whole() const { return is_root() || size() == kPageTokens; }

  void AllowEnd(int count) { ends |= uint64_t{1} << (count - 1); }
  void EndMessage() {
    AllowEnd(size());
    message_ends |= uint64_t{1} << (size() - 1);
  }

  // Of its first `count` tokens, those up to the last end of a message.
  int InWholeMessages(int count) const;

  // The most of `text`, which starts where the page does, that may be reused from it.
  int Reusable(absl::Span<const Token> text) const;

  // Whether the state, which is one of the parent's, ends in this page.
  bool Holds(const SavedState& state) const;
};
static_assert(kPageTokens == 64, "Page::ends has a bit for each token");

// What a sequence has besides pages: a recurrent state, a window in its ring, or both. Neither can be rewound
// at will, so such a model resumes only from one of these.
struct SavedState {
  static constexpr int kShortest = 16;  // Fewer tokens are computed about as fast as a state is copied.
  static constexpr int kOnHost = -1;

  Page* parent = nullptr;
  std::vector<Token> tail;  // The 1 to kPageTokens tokens that it has seen after those of `parent`.
  int sequence = kOnHost;   // The idle sequence in which it still is.
  HostBlock host;           // The recurrent state. Not null in any snapshot, though it may have no bytes.
  std::vector<std::shared_ptr<std::byte[]>> window;  // A snapshot's pages of the ring, the last first.

  bool stale = false;  // No prompt is expected to resume from it, though one may.
  int hits = 0;
  uint64_t used = 0;
  int saves = 0;  // Tokens since the state before it.

  int length() const { return parent->position + kPageTokens + static_cast<int>(tail.size()); }

  // A page that holds it, or null if none is left.
  Page* Holder() const;
};

// Where a prompt can resume.
struct Match {
  Page* page = nullptr;  // That of the last token that is reused, or the root.
  int length = 0;
  SavedState* state = nullptr;  // At `length`, for a model with states.
  int shared = 0;               // What could be reused if there were a state everywhere.
};

// It stops short of the whole prompt, whose last token must run to predict the next. States of more than
// `longest_state` tokens are passed over.
Match FindLongest(Page& root, absl::Span<const Token> prompt, bool needs_state, int longest_state);

// The tokens from the nearest earlier state to this one. Unless it is stale itself, stale ones do not count,
// as they go first. A stale one never counts for more than the text before the earlier one, or a long reply's
// would displace the snapshots from which chats really resume.
int TokensSaved(const SavedState& state);

}  // namespace tandem

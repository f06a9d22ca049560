#include "runtime/store/page_tree.h"

#include <algorithm>

namespace tandem {
namespace {

bool StartsWith(absl::Span<const Token> tokens, absl::Span<const Token> start) {
  return tokens.subspan(0, start.size()) == start;
}

}  // namespace

int Page::Reusable(absl::Span<const Token> text) const {
  auto count = std::mismatch(tokens.begin(), tokens.end(), text.begin(), text.end()).first - tokens.begin();
  while (count > 0 && (ends >> (count - 1) & 1) == 0) --count;
  return static_cast<int>(count);
}

int Page::InWholeMessages(int count) const {
  while (count > 0 && (message_ends >> (count - 1) & 1) == 0) --count;
  return count;
}

bool Page::Holds(const SavedState& state) const {
  return Reusable(state.tail) == static_cast<int>(state.tail.size());
}

Page* SavedState::Holder() const {
  for (const auto& page : parent->children) {
    if (page->Holds(*this)) return page.get();
  }
  return nullptr;
}

// Two sequences that ran side by side may have left equal pages, so there can be several ways down.
Match FindLongest(Page& root, absl::Span<const Token> prompt, bool needs_state, int longest_state) {
  const int limit = static_cast<int>(prompt.size()) - 1;
  Match best = {&root};
  for (std::vector<Page*> open = {&root}; !open.empty();) {
    const Page& parent = *open.back();
    open.pop_back();
    const int position = parent.position + kPageTokens;
    if (position >= limit) continue;
    const absl::Span<const Token> text = prompt.subspan(position, kPageTokens);
    for (const auto& page : parent.children) {
      const int count = page->Reusable(text);
      if (count == 0) continue;
      if (count == kPageTokens) open.push_back(page.get());
      const int length = std::min(position + count, limit);
      if (!needs_state && length > best.length) best = {page.get(), length};
      best.shared = std::max(best.shared, length);
      for (SavedState* state : parent.states) {
        if (state->length() > best.length && state->length() <= std::min(length, longest_state) &&
            StartsWith(text, state->tail) && page->Holds(*state))
          best = {page.get(), state->length(), state, best.shared};
      }
    }
  }
  return best;
}

int TokensSaved(const SavedState& state) {
  absl::Span<const Token> text = absl::MakeSpan(state.tail).first(state.tail.size() - 1);
  for (const Page* page = state.parent;; text = page->tokens, page = page->parent) {
    int nearest = 0;
    for (const SavedState* earlier : page->states) {
      if ((state.stale || !earlier->stale) && StartsWith(text, earlier->tail))
        nearest = std::max(nearest, earlier->length());
    }
    if (nearest > 0 && state.stale) return std::min(state.length() - nearest, nearest);
    if (nearest > 0 || page->is_root()) return state.length() - nearest;
  }
}

}  // namespace tandem

// Where windowed layers keep their keys and values, if not in the KV pool: each sequence has a ring of pages,
// in which new positions overwrite those that have left the window.
#pragma once

#include <algorithm>

#include "kernels/base/arithmetic.h"
#include "kernels/ops.h"

namespace tandem {

struct Ring {
  int window = 0;  // The longest of any layer.
  int pages = 0;   // Of each sequence. 0 if there are no rings.

  // A step appends all its rows before the first attends, and must leave that row's first page whole: kernels
  // read from before the window, and snapshots share pages. So drafts, too, overwrite nothing that is needed.
  static Ring For(int window, int step_rows) {
    return {window, CeilDiv(window - 1 + step_rows, kPageTokens) + 1};
  }

  // Among the pages of all rings, that which takes a sequence's `page`th.
  int Index(int sequence, int page) const { return sequence * pages + page % pages; }

  // The first page that the token after `length` others reads, and how many of theirs it reads.
  int FirstPage(int length) const { return std::max(0, length + 1 - window) / kPageTokens; }
  int WindowPages(int length) const {
    return pages == 0 ? 0 : CeilDiv(length, kPageTokens) - FirstPage(length);
  }
  int MostWindowPages() const { return pages == 0 ? 0 : CeilDiv(window - 1, kPageTokens) + 1; }

  // Whether those pages are still whole, once the positions below `written` have been.
  bool Holds(int length, int written) const {
    return pages == 0 || CeilDiv(written, kPageTokens) <= FirstPage(length) + pages;
  }
};

}  // namespace tandem

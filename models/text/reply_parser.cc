#include "models/text/reply_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "models/text/code_fences.h"
#include "models/text/reply_stops.h"
#include "models/text/utf8.h"

namespace tandem {
namespace {

// The same however the arguments are ordered and spaced.
std::pair<std::string, std::string> MeaningOf(const ToolCall& call) {
  return {call.name, nlohmann::json::parse(call.arguments).dump()};
}

// Sorts valid UTF-8 into a reply's parts. A state machine that looks ahead by one tag, or by one call, which
// the family's syntax reads. Each step takes some of `rest_` or changes the state, unless it must wait for
// more text.
class Splitter {
 public:
  explicit Splitter(const ReplyFormat& format)
      : syntax_(*format.syntax),
        tools_(format.tools),
        exact_(format.exact),
        has_format_(format.has_format),
        starts_thinking_(format.starts_thinking),
        drops_stray_end_((format.may_think || format.starts_thinking) && !format.has_format &&
                         syntax_.skip_markup == nullptr),
        state_(format.may_think || format.starts_thinking ? &Splitter::AtStart : &Splitter::InContent),
        in_answer_(format.starts_answering && syntax_.has_headers()) {}

  ReplyParts Push(std::string_view text, ReplyEnd end) {
    pushed_bytes_ = text.size();
    unread_ += text;
    rest_ = unread_;
    end_ = end;
    waiting_ = false;
    while (!rest_.empty() && !waiting_) (this->*state_)();
    unread_.erase(0, unread_.size() - rest_.size());
    if (end != ReplyEnd::kMoreText) End();
    return std::exchange(settled_, {});
  }

 private:
  using State = void (Splitter::*)();

  // A call that has not ended is read again once it has grown by 1/16, which keeps the time linear, and up to
  // 16 times sooner, when a closing tag comes.
  static constexpr size_t kRereads = 16;

  // Whether `tag` comes next. If only more text can tell, sets `waiting_`, and nothing else is seen.
  bool Sees(std::string_view tag) {
    ReplyCursor text(rest_, end_);
    const bool seen = !waiting_ && text.Sees(tag);
    waiting_ |= text.starved();
    return seen;
  }

  void Move(size_t bytes, std::string& to) {
    to += rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
  }

  bool MovesSpace() {
    if (!absl::ascii_isspace(rest_[0])) return false;
    Move(1, gap_);
    return true;
  }

  bool Skips(std::string_view tag, State next) {
    if (!Sees(tag)) return false;
    rest_.remove_prefix(tag.size());
    gap_.clear();
    state_ = next;
    return true;
  }

  // The length of the closing tag that comes next, or 0.
  size_t CloserBytes() {
    for (const std::string_view closer : syntax_.closers) {
      if (Sees(closer)) return closer.size();
    }
    return 0;
  }

  bool IsWorthRereading() {
    if (end_ != ReplyEnd::kMoreText || (rest_.size() - read_bytes_) * kRereads >= rest_.size()) return true;
    const auto has_come = [&](std::string_view closer) {
      const size_t recent = std::min(rest_.size(), pushed_bytes_ + closer.size() - 1);
      return rest_.find(closer, rest_.size() - recent) != std::string_view::npos;
    };
    return std::any_of(syntax_.closers.begin(), syntax_.closers.end(), has_come) && early_reads_++ < kRereads;
  }

  // What comes next: `bytes` of calls or other markup or, with no `calls`, of text. Void if `waiting_`.
  struct Fragment {
    size_t bytes = 1;
    ReadCalls calls;
  };

  Fragment ReadPiece(CallForm::Place place, std::string_view think_end) {
    if (tools_.empty()) return {};
    if (exact_) return ReadExactPiece(place, think_end);
    if (!gap_.empty() && gap_.back() == '\n') place = std::max(place, CallForm::Place::kLineStart);
    for (const CallForm& form : syntax_.forms) {
      if (form.place > place || form.opener[0] != rest_[0] || !Sees(form.opener)) continue;
      return ReadCall([&](ReplyCursor& text) { return form.read(text, tools_); }, think_end);
    }
    return {};
  }

  Fragment ReadExactPiece(CallForm::Place place, std::string_view think_end) {
    const bool may_call =
        think_end.empty() ? exact_->in_text || place == CallForm::Place::kContentStart : exact_->in_reasoning;
    if (!may_call) return {};
    if (!syntax_.announcer.empty() && Sees(syntax_.announcer))
      return {syntax_.announcer.size(), std::vector<ToolCall>()};
    const CallLayout& layout = exact_->layout;
    if (!Sees(layout.open.empty() ? layout.before_name : layout.open)) return {};
    return ReadCall([&](ReplyCursor& text) { return exact_->Read(text); }, think_end);
  }

  Fragment ReadCall(absl::FunctionRef<ReadCalls(ReplyCursor&)> reader, std::string_view think_end) {
    waiting_ = !IsWorthRereading();
    if (waiting_) return {};
    ReplyCursor text(rest_, end_, think_end);
    ReadCalls calls = reader(text);
    waiting_ = text.starved();
    read_bytes_ = waiting_ ? rest_.size() : 0;
    if (waiting_) return {};
    early_reads_ = 0;
    std::string_view read = text.Since(0);
    if (!calls && !think_end.empty()) read = read.substr(0, read.find(think_end));
    return {std::max<size_t>(read.find_last_not_of(" \t\r\n") + 1, 1), std::move(calls)};
  }

  void AtStart() {
    if (MovesSpace() || Skips(syntax_.think, &Splitter::InReasoning) || waiting_) return;
    state_ = starts_thinking_ ? &Splitter::InReasoning : &Splitter::InContent;
  }

  // Calls wait in `gap_` and `drafts_`. They count if the reasoning ends with them.
  void InReasoning() {
    if ((rest_[0] == '\n' || !drafts_.empty()) && MovesSpace()) return;
    if (Skips(syntax_.think_end, &Splitter::AfterReasoning)) return AcceptDrafts();
    // A grammar takes such a header for more thinking.
    if (!exact_ && !has_format_ && !syntax_.next_header.empty() && Sees(syntax_.next_header)) {
      gap_.clear();
      state_ = &Splitter::InContent;
      return AcceptDrafts();
    }
    if (const size_t bytes = drafts_.empty() ? 0 : CloserBytes()) return Move(bytes, gap_);
    const bool is_first = !has_reasoning_ || !drafts_.empty();
    Fragment piece =
        ReadPiece(is_first ? CallForm::Place::kLineStart : CallForm::Place::kAnywhere, syntax_.think_end);
    if (waiting_) return;
    if (piece.calls && !piece.calls->empty()) {
      for (ToolCall& call : *piece.calls) drafts_.push_back(std::move(call));
      return Move(piece.bytes, gap_);
    }
    ResumeReasoning();
    Move(piece.bytes, settled_.reasoning);
  }

  void ResumeReasoning() {
    if (!std::exchange(has_reasoning_, true)) gap_.erase(0, gap_.find_first_not_of('\n'));
    settled_.reasoning += std::exchange(gap_, "");
    drafts_.clear();
  }

  void AcceptDrafts() {
    after_call_ = !drafts_.empty() || syntax_.has_headers();
    for (ToolCall& call : std::exchange(drafts_, {})) {
      made_in_reasoning_.insert(MeaningOf(call));
      settled_.tool_calls.push_back(std::move(call));
    }
  }

  void AfterReasoning() {
    if (!Skips("\n", state_)) state_ = &Splitter::InContent;
  }

  void InContent() {
    if (!tools_.empty() && MovesSpace()) return;
    if (after_call_ && !in_answer_) {
      if (Skips(syntax_.think_end, state_)) return;
      if (const size_t bytes = CloserBytes()) return DropMarkup(bytes);
    }
    const bool is_first = !in_answer_ && (!has_content_ || after_call_);
    if (SkipsMarkup(is_first) || TakesThinkingTag() || waiting_) return;
    Fragment piece = ReadPiece(is_first ? CallForm::Place::kContentStart : CallForm::Place::kAnywhere, "");
    if (waiting_) return;
    if (piece.calls) {
      for (ToolCall& call : *piece.calls) Accept(std::move(call));
      return DropMarkup(piece.bytes);
    }
    MoveContent(piece.bytes);
  }

  void MoveContent(size_t bytes) {
    const size_t before = settled_.content.size();
    if (has_content_ && after_call_ && syntax_.has_headers()) settled_.content += "\n\n";
    if (has_content_ || !after_call_ || syntax_.has_headers()) settled_.content += gap_;
    gap_.clear();
    has_content_ = true;
    after_call_ = false;
    Move(bytes, settled_.content);
    fences_.Add(std::string_view(settled_.content).substr(before));
  }

  // Models close their thinking twice, or although the prompt has closed it. Such a tag starts the content or
  // has a line of its own. In a block of code, or if the content has opened it, it is text.
  bool TakesThinkingTag() {
    if (!drops_stray_end_) return false;
    quotes_thinking_ |= Sees(syntax_.think);
    if (!Sees(syntax_.think_end)) return false;
    if (!has_content_) return Skips(syntax_.think_end, &Splitter::AfterReasoning);
    if (std::exchange(quotes_thinking_, false)) {
      MoveContent(syntax_.think_end.size());
      return true;
    }
    CodeFences fences = fences_;
    if (!gap_.empty()) fences.Add({&gap_.back(), 1});
    if (!fences.AtFreeLine()) return false;
    ReplyCursor text(rest_, end_);
    text.Takes(syntax_.think_end);
    const bool is_alone = text.AtEnd() || text.Takes("\n") || text.Takes("\r\n");
    waiting_ = text.starved();
    if (is_alone && !waiting_) rest_.remove_prefix(text.at());
    return is_alone;
  }

  bool SkipsMarkup(bool at_start) {
    if (syntax_.skip_markup == nullptr || waiting_ || (has_format_ && has_content_)) return false;
    ReplyCursor text(rest_, end_);
    const ReplySyntax::After after = syntax_.skip_markup(text, at_start);
    waiting_ = text.starved();
    if (waiting_ || after == ReplySyntax::After::kNoMarkup) return false;
    if (has_content_ && !after_call_) settled_.content += gap_;
    DropMarkup(text.at());
    in_answer_ = after == ReplySyntax::After::kAnswer;
    if (after == ReplySyntax::After::kReasoning) {
      state_ = &Splitter::InReasoning;
      if (has_reasoning_) gap_ = "\n\n";
    }
    return true;
  }

  void DropMarkup(size_t bytes) {
    rest_.remove_prefix(bytes);
    gap_.clear();
    after_call_ = true;
  }

  // A model that ends its reasoning with a call often writes it once more, and means it once.
  void Accept(ToolCall call) {
    const auto made =
        made_in_reasoning_.empty() ? made_in_reasoning_.end() : made_in_reasoning_.find(MeaningOf(call));
    if (made == made_in_reasoning_.end()) return settled_.tool_calls.push_back(std::move(call));
    made_in_reasoning_.erase(made);
  }

  void End() {
    if (!drafts_.empty() && end_ >= ReplyEnd::kStopString) {
      AcceptDrafts();
    } else if (state_ == &Splitter::InReasoning || (state_ == &Splitter::AtStart && starts_thinking_)) {
      if (has_reasoning_ || !drafts_.empty()) ResumeReasoning();
    } else if (!after_call_) {
      settled_.content += gap_;
    }
    gap_.clear();
  }

  const ReplySyntax& syntax_;
  const ToolSchemas tools_;
  const std::shared_ptr<const ExactCalls> exact_;
  const bool has_format_;
  const bool starts_thinking_;
  const bool drops_stray_end_;

  State state_;
  bool in_answer_;  // Within a message whose header has made it content.
  std::string unread_;
  std::string_view rest_;  // Of unread_, during a push.
  size_t pushed_bytes_ = 0;
  ReplyEnd end_ = ReplyEnd::kMoreText;
  bool waiting_ = false;
  size_t read_bytes_ = 0;  // Of the call that is waited for, when it was last read.
  size_t early_reads_ = 0;

  ReplyParts settled_;
  std::string gap_;  // Text that is dropped if markup follows.
  std::vector<ToolCall> drafts_;
  std::multiset<std::pair<std::string, std::string>> made_in_reasoning_;
  CodeFences fences_;             // Of the content.
  bool quotes_thinking_ = false;  // The content has an opening tag of thinking that it has not closed.
  bool has_reasoning_ = false;
  bool has_content_ = false;
  bool after_call_ = false;
};

}  // namespace

void ReplyParts::Append(ReplyParts piece) {
  reasoning += piece.reasoning;
  content += piece.content;
  for (ToolCall& call : piece.tool_calls) tool_calls.push_back(std::move(call));
}

struct ReplyParser::Stages {
  bool drops_space;
  Utf8Stream characters;
  StopFilter stops;
  Splitter splitter;
};

ReplyParser::ReplyParser(ReplyFormat format)
    : stages_(
          new Stages{format.drops_first_space, {}, StopFilter(std::move(format.stop)), Splitter(format)}) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

ReplyParts ReplyParser::Push(std::string_view bytes) {
  if (!bytes.empty() && std::exchange(stages_->drops_space, false) && bytes[0] == ' ') bytes.remove_prefix(1);
  return stages_->splitter.Push(stages_->stops.Push(stages_->characters.Push(bytes)), ReplyEnd::kMoreText);
}

bool ReplyParser::stopped() const { return stages_->stops.stopped(); }

ReplyParts ReplyParser::Finish(bool at_end_token) {
  std::string text = stages_->stops.Push(stages_->characters.Finish());
  text += stages_->stops.Finish();
  const ReplyEnd end = at_end_token ? ReplyEnd::kEndToken : ReplyEnd::kCut;
  return stages_->splitter.Push(text, stopped() ? ReplyEnd::kStopString : end);
}

}  // namespace tandem

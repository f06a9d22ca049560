#include "models/text/reply_parser.h"

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "models/text/reply_stops.h"
#include "models/text/reply_tags.h"
#include "models/text/utf8.h"

namespace tandem {
namespace {

// Sorts valid UTF-8 into a reply's parts. A state machine that reads each byte once, and looks ahead by at
// most one tag. Each step takes some of `rest_` or changes the state, unless it must wait for more text.
class Splitter {
 public:
  explicit Splitter(const ReplyFormat& format)
      : tools_(format.tools),
        starts_thinking_(format.starts_thinking),
        state_(format.may_think || format.starts_thinking ? &Splitter::AtStart : &Splitter::InContent),
        unread_(format.opening) {}

  ReplyParts Push(std::string_view text, bool last) {
    unread_ += text;
    rest_ = unread_;
    last_ = last;
    waiting_ = false;
    while (!rest_.empty() && !waiting_) (this->*state_)();
    unread_.erase(0, unread_.size() - rest_.size());
    if (last) End();
    return std::exchange(settled_, {});
  }

 private:
  using State = void (Splitter::*)();

  bool IsStartOf(std::string_view tag) const { return tag.substr(0, rest_.size()) == rest_; }

  // Whether `tag` comes next. If only more text can tell, sets `waiting_`.
  bool Sees(std::string_view tag) {
    if (rest_.substr(0, tag.size()) == tag) return true;
    waiting_ |= !last_ && IsStartOf(tag);
    return false;
  }

  void Move(size_t bytes, std::string& to) {
    to += rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
  }

  bool MovesSpace(std::string& to) {
    if (!absl::ascii_isspace(rest_[0])) return false;
    Move(1, to);
    return true;
  }

  bool Skips(std::string_view tag, State next) {
    if (!Sees(tag)) return false;
    rest_.remove_prefix(tag.size());
    gap_.clear();
    state_ = next;
    return true;
  }

  // As Skips, inside a call.
  bool Takes(std::string_view tag, State next) {
    if (!Sees(tag)) return false;
    Move(tag.size(), call_text_);
    mark_ = call_text_.size();
    state_ = next;
    return true;
  }

  void AtStart() {
    if (MovesSpace(gap_) || Skips(kThinkTag, &Splitter::InReasoning) || waiting_) return;
    state_ = starts_thinking_ ? &Splitter::InReasoning : &Splitter::InContent;
  }

  void InReasoning() {
    if (rest_[0] == '\n') return Move(1, gap_);
    if (Skips(kThinkEndTag, &Splitter::AfterReasoning) || waiting_) return;
    if (!std::exchange(has_reasoning_, true)) gap_.erase(0, gap_.find_first_not_of('\n'));
    settled_.reasoning += std::exchange(gap_, "");
    Move(1, settled_.reasoning);
  }

  void AfterReasoning() {
    if (!Skips("\n", state_)) state_ = &Splitter::InContent;
  }

  void InContent() {
    if (!tools_.empty() && (MovesSpace(gap_) || Takes(kCallTag, &Splitter::AtCall) || waiting_)) return;
    ResumeContent();
    Move(1, settled_.content);
  }

  void ResumeContent() {
    if (has_content_ || !after_call_) settled_.content += gap_;
    gap_.clear();
    has_content_ = true;
    after_call_ = false;
  }

  void AtCall() {
    if (MovesSpace(call_text_) || Takes(kFunctionTag, &Splitter::InName) || waiting_) return;
    if (rest_[0] != '{') return Reject();
    mark_ = call_text_.size();
    json_ = {};
    state_ = &Splitter::InJson;
  }

  void InJson() {
    // Giving up here keeps an unclosed string or brace from swallowing the next call.
    if (rest_[0] == (json_.in_string() ? '\n' : '<')) return Reject();
    json_.Push(rest_[0]);
    Move(1, call_text_);
    if (json_.depth() > 0) return;
    std::optional<ToolCall> call = CallFromJson(TextFrom(mark_));
    if (!call || tools_.count(call->name) == 0) return Reject();
    call_ = *std::move(call);
    state_ = &Splitter::AtCallEnd;
  }

  // Reads up to the '>' of <function=NAME> or <parameter=NAME>, and returns true once that has come.
  bool ReadsName(std::string& name, State next) {
    if (rest_[0] == '>') {
      name = TextFrom(mark_);
      return Takes(">", next);
    }
    if (rest_[0] == '<' || rest_[0] == '\n') {
      Reject();
    } else {
      Move(1, call_text_);
    }
    return false;
  }

  void InName() {
    if (!ReadsName(call_.name, &Splitter::InFunction)) return;
    if (tools_.count(call_.name) == 0) return Reject();
    call_.arguments = "{";
  }

  void InFunction() {
    if (MovesSpace(call_text_) || Takes(kParameterTag, &Splitter::InKey)) return;
    if (Takes(kFunctionEndTag, &Splitter::AtCallEnd)) {
      call_.arguments += '}';
    } else if (!waiting_) {
      Reject();
    }
  }

  void InKey() {
    if (ReadsName(key_, &Splitter::InValue)) value_start_ = mark_;
  }

  void InValue() {
    value_end_ = call_text_.size();
    if (Takes(kParameterEndTag, &Splitter::AfterValue)) return;
    if (Sees("</function>\n</tool_call>")) return Reject();  // The value was never closed.
    if (!waiting_) Move(1, call_text_);
  }

  // A closing tag that is followed by anything else is part of the value.
  void AfterValue() {
    if (MovesSpace(call_text_)) return;
    if (Sees(kParameterTag) || Sees(kFunctionEndTag)) {
      AddArgument();
      state_ = &Splitter::InFunction;
    } else if (!waiting_) {
      state_ = &Splitter::InValue;
    }
  }

  void AddArgument() {
    std::string_view value = TextFrom(value_start_).substr(0, value_end_ - value_start_);
    if (!value.empty() && value.front() == '\n') value.remove_prefix(1);
    if (!value.empty() && value.back() == '\n') value.remove_suffix(1);
    const ParameterTypes& types = tools_.at(call_.name);
    const auto type = types.find(key_);
    absl::StrAppend(&call_.arguments, call_.arguments.size() > 1 ? ", " : "", JsonString(key_), ": ",
                    TypedValue(value, type == types.end() ? 0 : type->second));
  }

  // A whole call counts even if the reply ends before its closing tag does.
  void AtCallEnd() {
    if (MovesSpace(call_text_)) return;
    if (Takes(kCallEndTag, state_)) return Accept();
    if (waiting_) return;
    if (!IsStartOf(kCallEndTag)) return Reject();
    Move(rest_.size(), call_text_);
  }

  std::string_view TextFrom(size_t start) const { return std::string_view{call_text_}.substr(start); }

  void Accept() {
    settled_.tool_calls.push_back(std::exchange(call_, {}));
    call_text_.clear();
    gap_.clear();
    after_call_ = true;
    state_ = &Splitter::InContent;
  }

  void Reject() {
    ResumeContent();
    settled_.content += std::exchange(call_text_, "");
    state_ = &Splitter::InContent;
  }

  void End() {
    if (state_ == &Splitter::AtCallEnd) {
      Accept();
    } else if (!call_text_.empty()) {
      Reject();
    } else if (state_ == &Splitter::InReasoning || (state_ == &Splitter::AtStart && starts_thinking_)) {
      if (has_reasoning_) settled_.reasoning += gap_;
    } else if (!after_call_) {
      settled_.content += gap_;
    }
    gap_.clear();
  }

  const ToolSchemas tools_;
  const bool starts_thinking_;

  State state_;
  std::string unread_;
  std::string_view rest_;  // Of unread_, during a push.
  bool last_ = false;
  bool waiting_ = false;

  ReplyParts settled_;
  std::string gap_;  // White space that is dropped if markup follows.
  bool has_reasoning_ = false;
  bool has_content_ = false;
  bool after_call_ = false;

  std::string call_text_;  // All of the open call, which becomes content if it turns out to be none.
  size_t mark_ = 0;        // In call_text_: where the name or the JSON that is being read starts.
  size_t value_start_ = 0;
  size_t value_end_ = 0;
  JsonScanner json_;
  std::string key_;
  ToolCall call_;
};

}  // namespace

void ReplyParts::Append(ReplyParts piece) {
  reasoning += piece.reasoning;
  content += piece.content;
  for (ToolCall& call : piece.tool_calls) tool_calls.push_back(std::move(call));
}

struct ReplyParser::Stages {
  Utf8Stream characters;
  StopFilter stops;
  Splitter splitter;
};

ReplyParser::ReplyParser(ReplyFormat format)
    : stages_(new Stages{{}, StopFilter(std::move(format.stop)), Splitter(format)}) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

ReplyParts ReplyParser::Push(std::string_view bytes) {
  return stages_->splitter.Push(stages_->stops.Push(stages_->characters.Push(bytes)), /*last=*/false);
}

bool ReplyParser::stopped() const { return stages_->stops.stopped(); }

ReplyParts ReplyParser::Finish() {
  std::string text = stages_->stops.Push(stages_->characters.Finish());
  text += stages_->stops.Finish();
  return stages_->splitter.Push(text, /*last=*/true);
}

}  // namespace tandem

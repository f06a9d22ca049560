// Qwen3.5 and Qwen3-Coder:
//
//   <tool_call>
//   <function=f>
//   <parameter=n>
//   1
//   </parameter>
//   </function>
//   </tool_call>
//
// Models drop and double these tags. But values are not escaped, so they may hold the same tags as text.
// FunctionScanner finds where a function ends, and reply_parameters.h divides it into arguments.
#include <algorithm>
#include <utility>

#include "models/text/reply_calls.h"
#include "models/text/reply_parameters.h"

namespace tandem {
namespace {

// </parameter> and the next <parameter=, run together.
constexpr std::string_view kFusedTag = "</parameter=";

// Reads <function=NAME> or <parameter=NAME>, also as <parameter name="NAME">, or with a line's end for '>'.
std::optional<std::string_view> TakeNamedTag(ReplyCursor& text, std::string_view tag) {
  const size_t start = text.at();
  if (text.Takes(tag.substr(0, tag.size() - 1)) && (text.Takes("=") || text.Takes(" name="))) {
    std::string_view name = text.TakeUntil("<>\n");
    if (text.Takes(">") || (text.Sees("\n") && !HasText(name, " "))) {
      name.remove_prefix(std::min(name.find_first_not_of(" \"'"), name.size()));
      return name.substr(0, name.find_last_not_of(" \r\"'") + 1);
    }
  }
  text.Seek(start);
  return std::nullopt;
}

// Outside of a call that a value quotes, a complete and balanced ending is final. Other closing tags may end
// the function or be text, and only what follows can tell. Then it reads on, to the next call or the end of
// the reply.
class FunctionScanner {
 public:
  // With null `tools`, a function of any name is the next call.
  FunctionScanner(ReplyCursor& text, const ToolSchemas* tools) : text_(text), tools_(tools) {}

  // Starts at the first parameter, and leaves the cursor after the function.
  std::optional<FunctionBody> Scan() {
    while (!is_over_ && Steps()) continue;
    if (!end_) return std::nullopt;
    // More parameters' tags after it suggest that a value was cut off.
    const bool is_doubtful = tags_.size() > end_->tags && text_.AtEnd();
    if (is_doubtful && text_.End() != ReplyEnd::kEndToken) return std::nullopt;
    if (!EndsAtLeast(text_, end_->needs)) return std::nullopt;
    tags_.resize(end_->tags);
    text_.Seek(end_->after);
    if (const std::optional<InnerFunction>& next = end_->next; next && tools_ != nullptr) {
      if (tools_->count(next->name) == 0) return std::nullopt;
      tags_.resize(next->tags);
      text_.Seek(end_->values_end = next->begin);
    }
    return FunctionBody{text_.Since(0).substr(0, end_->values_end), std::move(tags_)};
  }

 private:
  // One that starts a line of a value. It is the next call, unless that value turns out to be closed.
  struct InnerFunction {
    std::string_view name;
    size_t begin;
    size_t tags;  // How many came before it.
    size_t open_parameters;
  };

  struct End {
    size_t tags;
    size_t values_end;
    size_t after;
    ReplyEnd needs;
    std::optional<InnerFunction> next;  // If set, the rest describes the end of that one.
  };

  // A call that a value quotes.
  struct Quote {
    size_t tags;  // How many came before it.
    bool is_wrapped;
  };

  // Which kinds a run of closing tags has.
  struct Closers {
    bool parameter = false;
    bool function = false;
    bool call = false;
  };

  bool Steps() {
    text_.TakeUntil("<");
    if (text_.AtEnd() || (end_ && text_.SeesEndOfThinking())) return false;
    const size_t begin = text_.at();
    if (const auto key = TakeNamedTag(text_, kParameterTag)) {
      tags_.push_back({begin, text_.at(), key});
      ++open_parameters_;
      if (tags_.size() == 1) has_lines_ = text_.Sees("\n") || text_.Sees("\r\n");
    } else if (const auto fused = TakeNamedTag(text_, kFusedTag)) {
      const size_t end = text_.at();
      text_.TakeSpace();  // Without a value, it is only a misspelt closing tag.
      if (!text_.Sees(kParameterTag) && !text_.Sees("</")) tags_.push_back({begin, end, fused});
    } else if (text_.Sees(kParameterEndTag) || text_.Sees(kFunctionEndTag) || text_.Sees(kCallEndTag)) {
      ReadClosingTags();
    } else {
      const bool is_wrapped = text_.Takes(kCallTag);
      text_.TakeSpace();
      const auto name = TakeNamedTag(text_, kFunctionTag);
      if (name && end_ && (tools_ == nullptr || tools_->count(*name) != 0)) return false;
      text_.TakeSpace();
      if (name && (text_.Sees(kParameterTag) || text_.Sees(kFunctionEndTag))) {
        if (!is_wrapped && !inner_ && quotes_.empty() && StartsLaterLineOfValue(begin))
          inner_ = InnerFunction{*name, begin, tags_.size(), open_parameters_};
        quotes_.push_back({tags_.size(), is_wrapped});
      }
      has_openers_ |= is_wrapped || name;
      if (text_.at() == begin) text_.Next();
    }
    return true;
  }

  bool StartsLaterLineOfValue(size_t at) const {
    const std::string_view before = text_.Since(0).substr(0, at);
    return tags_.back().key && before.back() == '\n' &&
           before.find_first_not_of(" \t\r\n", tags_.back().end) != std::string_view::npos;
  }

  void TakeOuterClosers(Closers& run) {
    for (;; text_.TakeSpace()) {
      if (text_.Takes(kFunctionEndTag)) {
        run.function = true;
      } else if (text_.Takes(kCallEndTag)) {
        run.call = true;
      } else {
        return;
      }
    }
  }

  // After </function>, further closing tags up to a </tool_call> are misplaced or doubled, unless they close
  // a value that is open in the right order.
  void TakeLateClosers(Closers& run) {
    while (text_.Sees(kParameterEndTag) && (open_parameters_ == 0 || !run.parameter)) {
      const size_t start = text_.at();
      Closers late;
      while (text_.Takes(kParameterEndTag)) text_.TakeSpace();
      TakeOuterClosers(late);
      if (!late.call || (late.function && !run.parameter)) return text_.Seek(start);
      run.parameter = run.call = true;
    }
  }

  void ReadClosingTags() {
    const size_t begin = text_.at();
    Closers run;
    for (; text_.Takes(kParameterEndTag); text_.TakeSpace()) {
      tags_.push_back({text_.at() - kParameterEndTag.size(), text_.at(), std::nullopt});
      open_parameters_ -= open_parameters_ > 0 ? 1 : 0;
      run.parameter = true;
      if (inner_ && (quotes_.empty() || open_parameters_ < inner_->open_parameters)) inner_.reset();
    }
    const size_t values_end = text_.at();
    TakeOuterClosers(run);
    const auto is_lone = [&] { return run.parameter + run.function + run.call == 1; };
    // A </tool_call> that the quote did not open is this call's, and so the quote was only the start of one.
    if (!quotes_.empty() && (quotes_.back().is_wrapped || !run.call || end_)) {
      if (is_lone() && !(run.function && tags_.size() == quotes_.back().tags))
        return;  // Text within the quote.
      tags_.resize(quotes_.back().tags);
      quotes_.pop_back();
      if (quotes_.empty() && !text_.Sees(kFunctionTag)) inner_.reset();  // The value goes on.
      return;
    }
    // Within a line, though the call gives its tags lines of their own, they are likelier to be a value's.
    const std::string_view tags = text_.Since(begin - 1);
    const bool is_inline = has_lines_ && tags.find('\n') > tags.rfind('>');
    if (run.function && !is_inline) TakeLateClosers(run);
    const bool is_balanced = open_parameters_ == 0;

    std::optional<ReplyEnd> needs = ReplyEnd::kMoreText;
    if (!(run.parameter && run.function && run.call)) {
      needs = EndNeeded(text_, kCallEndTag);
      const bool lacks_only_wrapper = run.parameter && run.function && needs == ReplyEnd::kStopString;
      if (!needs || (end_ && !lacks_only_wrapper)) return;
      if (is_lone() && (has_openers_ || needs == ReplyEnd::kEndToken)) return;
      if (is_lone() && run.parameter && !is_balanced && needs == ReplyEnd::kMoreText)
        return;  // A value's own.
      if (needs == ReplyEnd::kStopString && !lacks_only_wrapper) needs = ReplyEnd::kEndToken;
    }
    if (end_ && end_->needs == ReplyEnd::kMoreText && !is_balanced) return;  // It is no better.
    end_ = End{tags_.size(), values_end, text_.at(), *needs, inner_};
    is_over_ = needs == ReplyEnd::kMoreText && is_balanced && !is_lone() && !is_inline;
    quotes_.clear();
  }

  ReplyCursor& text_;
  const ToolSchemas* tools_;
  std::vector<ParameterTag> tags_;  // Without those of whole quotes.
  std::vector<Quote> quotes_;       // The open ones.
  std::optional<InnerFunction> inner_;
  size_t open_parameters_ = 0;
  bool has_openers_ = false;  // Of calls or functions, in values.
  bool has_lines_ = false;    // Whether the first parameter's tag ends its line.
  bool is_over_ = false;
  std::optional<End> end_;  // The best so far.
};

// A function without parameters' tags: it has no arguments, or has them as JSON.
ReadCalls ReadPlainFunction(std::string_view name, ReplyCursor& text, const ToolSchemas& tools) {
  ReadCalls calls;
  if (text.Sees("{")) {
    calls = ReadCallTo(name, text, tools);
  } else if (tools.count(name) != 0) {
    calls = {{std::string(name), "{}"}};
    text.Takes(kParameterEndTag);
    text.TakeSpace();
    if (!text.Sees(kFunctionEndTag) && !text.Sees(kCallEndTag)) calls.reset();
  }
  while (text.TakesAfterSpace(kFunctionEndTag)) continue;
  return calls && ReadsCloser(text, kCallEndTag) ? calls : std::nullopt;
}

}  // namespace

ReadCalls ReadFunctionTags(ReplyCursor& text, const ToolSchemas& tools) {
  const std::optional<std::string_view> name = TakeNamedTag(text, kFunctionTag);
  if (!name) return std::nullopt;
  size_t start = 0;
  do {
    text.TakeSpace();
    start = text.at();
  } while (TakeNamedTag(text, kFunctionTag) == name);
  text.Seek(start);
  const bool has_parameters = TakeNamedTag(text, kParameterTag).has_value();
  text.Seek(start);
  if (!has_parameters) return ReadPlainFunction(*name, text, tools);

  // One to an unknown tool is read too, lest a call that it quotes be made.
  const auto tool = tools.find(*name);
  const std::optional<FunctionBody> body =
      FunctionScanner(text, tool == tools.end() ? nullptr : &tools).Scan();
  if (!body || tool == tools.end() || text.starved()) return std::nullopt;
  std::optional<std::string> arguments = TaggedArguments(*body, tool->second);
  if (!arguments) return std::nullopt;
  return std::vector<ToolCall>{{tool->first, *std::move(arguments)}};
}

ReplySyntax QwenSyntax() {
  ReplySyntax syntax = HermesSyntax();
  syntax.suits = [](std::string_view source) {
    return HasText(source, kCallTag) && HasText(source, kFunctionTag);
  };
  syntax.layout = [](std::string_view) {
    CallLayout layout = HermesSyntax().layout("");
    layout.before_name = "<tool_call>\n<function=";
    layout.after_name = ">\n";
    layout.after_arguments = "</function>\n</tool_call>";
    layout.tags = {kParameterTag, ">\n", kParameterEndTag};
    return layout;
  };
  return syntax;
}

}  // namespace tandem

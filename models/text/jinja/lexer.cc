#include "models/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "models/text/utf8.h"

namespace tandem::jinja {
namespace {

// Jinja reads any line end as a line feed, and drops the one that ends the file.
Text NormalizeLineEnds(const Text& source) {
  Text text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source[i] == '\r' && source[i + 1] == '\n') continue;
    text += source[i] == '\r' ? U'\n' : source[i];
  }
  if (!text.empty() && text.back() == '\n') text.pop_back();
  return text;
}

bool IsNameCharacter(char32_t c) { return c == '_' || IsAlphanumeric(c); }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : text_(NormalizeLineEnds(FromUtf8(source))) {}

  std::vector<Lexeme> Run() && {
    while (at_ < text_.size()) {
      size_t tag = text_.find(U'{', at_);
      while (tag != Text::npos && TextView(U"{%#").find(text_[tag + 1]) == TextView::npos) {
        tag = text_.find(U'{', tag + 1);
      }
      if (tag == Text::npos) {
        Emit(Lexeme::kData, "", Value(text_.substr(at_)));
        break;
      }
      const char32_t kind = text_[tag + 1];
      DataUntil(tag);
      if (kind == '#') {
        SkipComment();
      } else if (const size_t end = kind == '%' ? BareTagEnd(tag, U"raw") : Text::npos; end != Text::npos) {
        RawBlock(end);
      } else {
        Tag(kind == '%');
      }
    }
    Emit(Lexeme::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  char32_t Peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }
  bool Sees(TextView wanted, size_t at) const {
    return at <= text_.size() && text_.compare(at, wanted.size(), wanted) == 0;
  }
  bool IsModifier(size_t at) const { return Sees(U"-", at) || Sees(U"+", at); }

  size_t AfterSpace(size_t at) const {
    while (at < text_.size() && IsSpace(text_[at])) ++at;
    return at;
  }

  int Line() {
    for (; counted_ < std::min(at_, text_.size()); ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  void Emit(Lexeme::Type type, std::string spelling, Value value = Value()) {
    lexemes_.push_back({type, Line(), std::move(spelling), std::move(value)});
  }

  // Emits the data before the tag that opens at `tag`, and moves past the tag's opening.
  void DataUntil(size_t tag) {
    TextView data(text_.data() + at_, tag - at_);
    if (Sees(U"-", tag + 2)) {
      data = Strip(data, Side::kRight);
    } else if (!Sees(U"+", tag + 2) && text_[tag + 1] != '{') {
      const size_t last_line = data.rfind(U'\n') + 1;
      const bool starts_line = last_line > 0 || at_ == 0 || text_[at_ - 1] == '\n';
      if (starts_line && Strip(data.substr(last_line), Side::kLeft).empty()) data = data.substr(0, last_line);
    }
    if (!data.empty()) Emit(Lexeme::kData, "", Value(data));
    at_ = tag + (IsModifier(tag + 2) ? 3 : 2);
  }

  // Moves past a tag's closing, which starts here with its modifier if it has one.
  void Close(bool trim_line_feed) {
    const char32_t modifier = Peek();
    at_ += IsModifier(at_) ? 3 : 2;
    if (modifier == '-') at_ = AfterSpace(at_);
    if (modifier != '-' && modifier != '+' && trim_line_feed && Peek() == '\n') ++at_;
  }

  void SkipComment() {
    const size_t end = text_.find(U"#}", at_);
    if (end == Text::npos) Fail("the comment is not closed", Line());
    at_ = end > at_ && IsModifier(end - 1) ? end - 1 : end;
    Close(/*trim_line_feed=*/true);
  }

  // Where the closing starts, if the block tag at `tag` holds nothing but `name`.
  size_t BareTagEnd(size_t tag, TextView name) const {
    const size_t begin = AfterSpace(tag + (IsModifier(tag + 2) ? 3 : 2));
    if (!Sees(name, begin)) return Text::npos;
    const size_t end = AfterSpace(begin + name.size());
    return Sees(U"%}", end + (IsModifier(end) ? 1 : 0)) ? end : Text::npos;
  }

  void RawBlock(size_t opening_end) {
    at_ = opening_end;
    Close(/*trim_line_feed=*/false);
    for (size_t tag = text_.find(U"{%", at_); tag != Text::npos; tag = text_.find(U"{%", tag + 1)) {
      const size_t end = BareTagEnd(tag, U"endraw");
      if (end == Text::npos) continue;
      DataUntil(tag);
      at_ = end;
      Close(/*trim_line_feed=*/true);
      return;
    }
    Fail("'raw' has no 'endraw'", Line());
  }

  void Tag(bool is_block) {
    const TextView closing = is_block ? U"%}" : U"}}";
    const int line = Line();
    Emit(Lexeme::kSymbol, is_block ? "{%" : "{{");
    int open_braces = 0;  // Inside a dictionary, "}}" closes no tag.
    while ((at_ = AfterSpace(at_)) < text_.size()) {
      if (open_braces == 0 && Sees(closing, at_ + (Peek() == '-' || (is_block && Peek() == '+') ? 1 : 0))) {
        Emit(Lexeme::kSymbol, ToUtf8(closing));
        Close(/*trim_line_feed=*/is_block);
        return;
      }
      if (Peek() == '{') ++open_braces;
      if (Peek() == '}' && open_braces > 0) --open_braces;
      if (IsDigit(Peek())) {
        Number();
      } else if (IsNameCharacter(Peek())) {
        const size_t begin = at_;
        while (IsNameCharacter(Peek())) ++at_;
        Emit(Lexeme::kName, ToUtf8(text_.substr(begin, at_ - begin)));
      } else if (Peek() == '"' || Peek() == '\'') {
        String();
      } else {
        Symbol();
      }
    }
    Fail("the tag is not closed by '" + ToUtf8(closing) + "'", line);
  }

  void Symbol() {
    size_t size = 1;
    for (const TextView pair : {U"**", U"//", U"==", U"!=", U"<=", U">="}) {
      if (Sees(pair, at_)) size = 2;
    }
    Emit(Lexeme::kSymbol, ToUtf8(text_.substr(at_, size)));
    at_ += size;
  }

  void Number() {
    const bool is_index = text_[at_ - 1] == '.';  // As in `rows.0.1`.
    std::string digits;
    const auto take = [&](size_t prefix) {
      for (; prefix > 0; --prefix) digits += static_cast<char>(text_[at_++]);
      for (; IsDigit(Peek()) || (Peek() == '_' && IsDigit(Peek(1))); ++at_) {
        if (Peek() != '_') digits += static_cast<char>(Peek());
      }
    };
    take(0);
    const size_t whole_digits = digits.size();
    if (!is_index && Peek() == '.' && IsDigit(Peek(1))) take(1);
    const size_t exponent_prefix = IsModifier(at_ + 1) ? 2 : 1;
    if (!is_index && ToLower(Peek()) == 'e' && IsDigit(Peek(exponent_prefix))) take(exponent_prefix);

    const char* end = digits.data() + digits.size();
    const bool is_whole = digits.size() == whole_digits;
    int64_t whole = 0;
    double real = 0;
    if ((is_whole ? std::from_chars(digits.data(), end, whole) : std::from_chars(digits.data(), end, real))
            .ec != std::errc()) {
      Fail("the number " + digits + " is out of range", Line());
    }
    Emit(Lexeme::kLiteral, "", is_whole ? Value::Int(whole) : Value::Float(real));
  }

  void String() {
    const int line = Line();
    const char32_t quote = text_[at_++];
    Text text;
    while (Peek() != quote) {
      if (at_ >= text_.size()) Fail("the string is not closed", line);
      const char32_t character = text_[at_++];
      if (character == '\\') {
        Unescape(text);
      } else {
        text += character;
      }
    }
    ++at_;
    Emit(Lexeme::kLiteral, "", Value(std::move(text)));
  }

  // Reads what follows a backslash. Before anything unknown, the backslash stays.
  void Unescape(Text& text) {
    if (const size_t index = TextView(U"\\'\"abfnrtv").find(Peek()); index != TextView::npos) {
      text += U"\\'\"\a\b\f\n\r\t\v"[index];
      ++at_;
    } else if (Peek() == '\n') {
      ++at_;
    } else if (Peek() >= '0' && Peek() <= '7') {
      char32_t code = 0;
      for (int i = 0; i < 3 && Peek() >= '0' && Peek() <= '7'; ++i) code = code * 8 + (text_[at_++] - '0');
      text += code;
    } else if (const size_t form = TextView(U"xuU").find(Peek()); form != TextView::npos) {
      const size_t count = size_t{2} << form;
      const std::string digits = ToUtf8(text_.substr(at_ + 1, count));
      uint32_t code = 0;
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
      if (static_cast<size_t>(end - digits.data()) != count || !IsScalarValue(code)) {
        Fail("the escape with the digits '" + digits + "' names no character", Line());
      }
      text += static_cast<char32_t>(code);
      at_ += 1 + count;
    } else {
      text += U'\\';
    }
  }

  const Text text_;
  size_t at_ = 0;
  size_t counted_ = 0;  // line_ is the line of this position.
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> Lex(std::string_view source) { return Lexer(source).Run(); }

}  // namespace tandem::jinja

// Follows Markdown text as it grows, to tell whether it ends inside a fenced block of code.
#pragma once

#include <cstddef>
#include <string_view>

namespace tandem {

class CodeFences {
 public:
  void Add(std::string_view text) {
    for (const char byte : text) Add(byte);
  }

  // Whether what comes next starts a line, outside of any block.
  bool AtFreeLine() const { return at_line_start_ && opener_.size == 0; }

 private:
  // The backticks or tildes that a line starts with.
  struct Run {
    char byte = 0;
    size_t size = 0;
    bool has_ended = false;
    bool is_alone = true;
  };

  void Add(char byte) {
    at_line_start_ = byte == '\n';
    if (at_line_start_) return EndLine();
    if (byte == ' ' || byte == '\t' || byte == '\r') {
      line_.has_ended |= line_.size > 0;
    } else if (!line_.has_ended && (line_.size == 0 ? byte == '`' || byte == '~' : byte == line_.byte)) {
      line_.byte = byte;
      ++line_.size;
    } else {
      if (byte == '`') line_.size = 0;  // Code within a line.
      line_.has_ended = true;
      line_.is_alone = false;
    }
  }

  void EndLine() {
    if (opener_.size == 0) {
      if (line_.size >= 3) opener_ = line_;
    } else if (line_.is_alone && line_.byte == opener_.byte && line_.size >= opener_.size) {
      opener_ = {};
    }
    line_ = {};
  }

  Run line_;
  Run opener_;  // Of the open block, if any.
  bool at_line_start_ = true;
};

}  // namespace tandem

// The one spelling of its calls that a grammar holds a family to, and the reader of exactly that.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/text/reply_cursor.h"
#include "models/text/reply_tools.h"

namespace tandem {

// An argument between tags is: before_key KEY after_key VALUE closer, and a line break.
struct ArgumentTags {
  std::string_view before_key;
  std::string_view after_key;
  std::string_view closer;

  bool has_lines() const { return after_key.back() == '\n'; }  // A value has lines of its own.
};

// open CALL between CALL ... close, where a call is: before_name NAME after_name ARGUMENTS after_arguments.
struct CallLayout {
  std::string space;  // Before `open`, in a reply that has headers.
  std::string open;
  std::string before_name;
  std::string after_name;
  std::string after_name_again;  // If not empty, NAME comes a second time before ARGUMENTS, and then this.
  std::string after_arguments;
  std::string between;
  std::string close;  // If empty, each call stands by itself.

  // What commits a model to a call: a start of `open` and `before_name`. If empty, all up to the arguments.
  std::string trigger;
  std::optional<ArgumentTags> tags;  // Arguments are such, not JSON, where their schema allows that.
  std::string quote;    // If not empty, they are as bare_arguments.h has them, with this around strings.
  bool single = false;  // A reply ends with its first call.

  std::string Start(const std::string& name) const;
};

// How a value is written after its opening tag.
struct TaggedSpelling {
  bool is_json = true;        // Or else a string, without quotes.
  bool nullable = false;      // That string may be null or None, which means null.
  bool ends_in_line = false;  // Its closing tag may follow without a line break.

  std::string Closer(const ArgumentTags& tags) const {
    return std::string(tags.has_lines() && !ends_in_line ? "\n" : "").append(tags.closer);
  }
};

struct ExactCalls {
  using Parameters = std::map<std::string, TaggedSpelling>;

  CallLayout layout;
  std::map<std::string, std::optional<Parameters>> tools;  // Nothing if the arguments are JSON.
  bool in_text = false;       // Calls may stand anywhere in the content, not only at its start.
  bool in_reasoning = false;  // And also there.

  // Nothing unless the text starts with a whole call, or a whole group if the layout has groups.
  std::optional<std::vector<ToolCall>> Read(ReplyCursor& text) const;
};

}  // namespace tandem

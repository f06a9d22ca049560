// How a family of models marks up a reply. Each family has a file of its own, which defines one of the
// functions at the end; reply_syntax.cc lists them.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/text/call_layout.h"
#include "models/text/reply_cursor.h"
#include "models/text/reply_tags.h"
#include "models/text/reply_tools.h"

namespace tandem {

// Nothing if the text is no call, and an empty list if it is only markup.
using ReadCalls = std::optional<std::vector<ToolCall>>;

struct CallForm {
  // Each place is also all those before it. Right after a call counts as the start of the content.
  enum class Place : uint8_t { kAnywhere, kLineStart, kContentStart };

  std::string_view opener;
  Place place;
  // Reads from the opener on. What it passes over is markup, or else text in which no call is sought. So that
  // a reply takes linear time, it must not look further ahead than the next call of its own form.
  ReadCalls (*read)(ReplyCursor& text, const ToolSchemas& tools);
};

struct ReplySyntax {
  // Whether a chat template, given as its source, is of this family.
  bool (*suits)(std::string_view source) = nullptr;
  // The embedding lengths of models that have such a template, but were not taught the family's calls.
  std::vector<int64_t> untaught_widths;

  std::string_view think = kThinkTag;
  std::string_view think_end = kThinkEndTag;
  // Those tags as the model writes them, with what sets them apart.
  std::string_view before_thinking = "<think>\n";
  std::string_view after_thinking = "\n</think>\n\n";

  // For a family whose reply is a series of messages, each with a header. It thinks unasked.
  std::string_view answer_header;
  // What begins the next message, if the model may write it without having closed its thinking.
  std::string_view next_header;
  bool has_headers() const { return !answer_header.empty(); }

  // For a family that may think again, or write markup amid its content. It passes over any that comes next,
  // and says what follows that.
  // After kAnswer, nothing is `at_start`, or the start of the content, until further markup has come.
  enum class After : uint8_t { kNoMarkup, kContent, kAnswer, kReasoning };
  After (*skip_markup)(ReplyCursor& text, bool at_start) = nullptr;
  // Its answer cannot go back to thinking without this text.
  std::string_view think_again;

  // The first whose opener and place fit is read.
  std::vector<CallForm> forms;
  // What may close a call. After one, it is dropped.
  std::vector<std::string_view> closers;
  // What may come before a strict call, and means nothing.
  std::string_view announcer;
  // The markup that a vocabulary may have as control tokens.
  std::vector<std::string_view> tokens;

  // What no tool may be named, since a call to it would mean something else.
  std::vector<std::string_view> reserved_names;

  // How a strict or forced call is written. Null if that is not known.
  CallLayout (*layout)(std::string_view source) = nullptr;
  // Rewrites a request whose tools, calls or results the template cannot take as they are; may be null. Its
  // messages are as TemplateVariables gives them. It adds to `tools` any that the request offers in other
  // ways.
  void (*adapt)(std::string_view source, nlohmann::ordered_json& request, ToolSchemas& tools) = nullptr;
};

// For a template of no known family, it reads <tool_call> but has no layout. `width` is as
// ChatTemplate::model_width gives it.
const ReplySyntax& ReplySyntaxOf(std::string_view source, int64_t width = 0);

// Whether `token` is markup of any family. Headers count only in a vocabulary that `has` the first of their
// tokens, since others use such names otherwise.
bool IsReplyToken(std::string_view token, absl::FunctionRef<bool(std::string_view)> has);

ReplySyntax DeepSeekSyntax();
ReplySyntax GemmaSyntax();
ReplySyntax GlimmerSyntax();
ReplySyntax HarmonySyntax();
ReplySyntax HermesSyntax();
ReplySyntax LlamaSyntax();
ReplySyntax MistralSyntax();
ReplySyntax QwenSyntax();
ReplySyntax SmolLmSyntax();
ReplySyntax ThinkingMistralSyntax();

}  // namespace tandem

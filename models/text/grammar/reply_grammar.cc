#include "models/text/grammar/reply_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/chat_request.h"
#include "models/text/grammar/bare_grammar.h"
#include "models/text/grammar/gbnf.h"
#include "models/text/grammar/schema_subset.h"
#include "models/text/grammar/tag_nodes.h"
#include "models/text/reply_calls.h"
#include "models/text/request_json.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using tag::Counted, tag::Either, tag::Gbnf, tag::JsonValue, tag::Literal, tag::Maybe, tag::Repeated,
    tag::Sequence, tag::TextWithout;

constexpr size_t kMaxGbnfBytes = 64 << 10;
constexpr size_t kMaxTreeBytes = 4 << 20;

// Writes the arguments of one tool between tags.
class TagWriter {
 public:
  TagWriter(const Json& schema, const ArgumentTags& tags) : schema_(schema), tags_(tags) {}

  // Whether the tags can express all that the schema says.
  bool Suits() const {
    const Json& properties = MemberOf(schema_, "properties");
    const auto members = properties.items();
    return MemberOf(schema_, "type") == "object" && !schema_.contains("minProperties") &&
           !schema_.contains("maxProperties") &&
           (!properties.empty() || schema_["additionalProperties"] == false) &&
           std::none_of(members.begin(), members.end(), [&](const auto& member) {
             return member.key().find_first_of(std::string(tags_.after_key) + "\n") != std::string::npos;
           });
  }

  Json Write(ExactCalls::Parameters& spellings) const {
    std::vector<Json> parameters = {Literal("")};
    const Json& required = schema_["required"];
    for (const auto& member : schema_["properties"].items()) {
      TaggedSpelling& spelling = spellings[member.key()];
      const Json value = Value(member.value(), spelling);
      Json parameter =
          Sequence({Literal(std::string(tags_.before_key).append(member.key()).append(tags_.after_key)),
                    value, Literal(spelling.Closer(tags_) + "\n")});
      const bool is_required = std::find(required.begin(), required.end(), member.key()) != required.end();
      parameters.push_back(is_required ? std::move(parameter) : Maybe(std::move(parameter)));
    }
    return Sequence(parameters);
  }

 private:
  // False if there are too many, as in a schema that is its own alternative.
  bool ListAlternatives(const Json& schema, std::vector<const Json*>& all, int& steps) const {
    if (++steps > 64) return false;
    if (schema.contains("$ref"))
      return ListAlternatives(schema_[Json::json_pointer(schema["$ref"].get<std::string>().substr(1))], all,
                              steps);
    if (!schema.contains("anyOf")) all.push_back(&schema);
    const Json& more = MemberOf(schema, "anyOf");
    return std::all_of(more.begin(), more.end(),
                       [&](const Json& one) { return ListAlternatives(one, all, steps); });
  }

  // A string has no quotes, unless it could be taken for another value that the schema allows.
  Json Value(const Json& schema, TaggedSpelling& spelling) const {
    std::vector<const Json*> alternatives;
    int steps = 0;
    bool is_text = ListAlternatives(schema, alternatives, steps);
    bool is_free = false;
    std::vector<Json> texts;
    for (const Json* alternative : alternatives) {
      const Json& type = MemberOf(*alternative, "type");
      is_text &= type == "string" || type == "null" || alternative->contains("enum");
      is_free |= *alternative == Json{{"type", "string"}};
      spelling.nullable |= type == "null";
      if (type == "string") texts.push_back(Text(*alternative));
      for (const Json& value : MemberOf(*alternative, "enum")) {
        spelling.nullable |= value.is_null();
        is_text &= value.is_null() || (value.is_string() && !HasText(value.get<std::string>(), tags_.closer));
        if (value.is_string()) texts.push_back(Literal(value.get<std::string>()));
      }
    }
    spelling.is_json = !is_text || texts.empty();
    if (spelling.is_json) return tag::JsonValueIn(schema_, schema);
    spelling.ends_in_line = is_free;
    if (is_free) return TextWithout(tags_.closer);
    if (spelling.nullable) texts.insert(texts.end(), {Literal("null"), Literal("None")});
    return Either(texts);
  }

  Json Text(const Json& schema) const {
    if (schema.contains("pattern")) return tag::Matching(schema["pattern"]);
    // A counted text has either no line break or no '<', so it cannot hold the end of a value.
    const auto least = schema.value<int64_t>("minLength", 0);
    if (schema.contains("maxLength"))
      return Either(
          {Counted(R"([^\n])", least, schema["maxLength"]), Counted("[^<]", least, schema["maxLength"])});
    Json rest = TextWithout(TaggedSpelling().Closer(tags_));
    if (least == 0) return rest;
    if (!tags_.has_lines()) {  // Without a '/', the counted part can hold only the tag's first character.
      return Sequence({Either({Counted("[^<]", least, least), Counted("[^/]", least, least)}),
                       TextWithout(tags_.closer.substr(1))});
    }
    return Sequence({Either({Counted(R"([^\n])", least, least),
                             Sequence({Counted("[^<]", least - 1, least - 1), Counted(R"([^\n<])", 1, 1)})}),
                     rest});
  }

  const Json& schema_;
  const ArgumentTags tags_;
};

// The calls that a reply may make, from their arguments on.
class CallWriter {
 public:
  explicit CallWriter(const CallLayout& layout) { exact_.layout = layout; }

  absl::Status Add(const Json& function, const std::string& field) {
    const Json& given = MemberOf(function, "parameters");
    const Json parameters =
        given.is_object() || given.is_boolean() ? given : Json{{"properties", Json::object()}};
    ASSIGN_OR_RETURN(const Json schema,
                     MemberOf(function, "strict") == true
                         ? EnforceableSchema(parameters, field + ".parameters", /*object=*/true)
                         : LoosenedSchema(parameters));
    const auto name = function["name"].get<std::string>();
    std::optional<ExactCalls::Parameters>& spellings = exact_.tools[name] = std::nullopt;
    const CallLayout& layout = exact_.layout;
    const TagWriter tags(schema, layout.tags.value_or(ArgumentTags()));
    const bool is_tagged = layout.tags && tags.Suits();
    rests_[name] = Sequence({is_tagged              ? tags.Write(spellings.emplace())
                             : layout.quote.empty() ? JsonValue(schema)
                                                    : BareArguments(schema, layout.quote),
                             Literal((layout.tags && !is_tagged ? "\n" : "") + layout.after_arguments)});
    bytes_ += rests_[name].dump().size();
    return bytes_ <= kMaxTreeBytes ? absl::OkStatus()
                                   : InvalidField("tools", "be fewer or simpler, to be enforced");
  }

  // A group of calls, without the first `skipped` bytes of its text.
  Json Group(bool single, size_t skipped = 0) const {
    const CallLayout& layout = exact_.layout;
    std::vector<Json> parts = {Call(layout.space + layout.open, skipped)};
    if (!single && !layout.single) parts.push_back(Repeated(Call(layout.between)));
    parts.push_back(Literal(layout.close));
    return Sequence(parts);
  }

  // Any text, in which each call is valid.
  Json InText(bool single) const {
    const CallLayout& layout = exact_.layout;
    Json rules = Json::array();
    if (layout.trigger.empty()) {
      for (const auto& [name, rest] : rests_) rules.push_back(Json::array({layout.Start(name), rest}));
    } else {
      rules.push_back(
          Json::array({layout.trigger, Group(single || layout.close.empty(), layout.trigger.size())}));
    }
    return {{"type", "dispatch"}, {"rules", std::move(rules)}};
  }

  ExactCalls& exact() { return exact_; }

 private:
  Json Call(const std::string& before, size_t skipped = 0) const {
    std::vector<Json> calls;
    calls.reserve(rests_.size());
    for (const auto& [name, rest] : rests_)
      calls.push_back(Sequence({Literal((before + exact_.layout.Start(name)).substr(skipped)), rest}));
    return Either(calls);
  }

  ExactCalls exact_;
  std::map<std::string, Json> rests_;
  size_t bytes_ = 0;
};

// Null if it is free.
absl::StatusOr<Json> AnswerOf(const ReplyRules& rules) {
  if (rules.grammar.size() > kMaxGbnfBytes)
    return InvalidField(rules.field, absl::StrCat("be at most ", kMaxGbnfBytes >> 10, " KiB"));
  if (!rules.grammar.empty()) {
    ASSIGN_OR_RETURN(const std::string grammar, FromGbnf(rules.grammar, rules.field));
    return Gbnf(grammar);
  }
  if (rules.json_schema.empty()) return Json();
  ASSIGN_OR_RETURN(const Json given, ParseJsonObject(rules.json_schema, rules.field));
  ASSIGN_OR_RETURN(Json schema, EnforceableSchema(given, rules.field));
  return JsonValue(std::move(schema));
}

// `answer`, after the thinking that the reply starts in or may start with.
Json AfterThinking(Json answer, const ReplyFormat& reply, std::optional<int> budget) {
  const ReplySyntax& syntax = *reply.syntax;
  Json text = TextWithout(syntax.think_end);
  if (budget) text["max_tokens"] = *budget;
  const Json rest = syntax.has_headers()
                        ? Sequence({text, Literal(syntax.after_thinking)})
                        : Sequence({text, Literal(syntax.think_end), Gbnf(R"(root ::= "\n"{0,2})")});
  const bool is_free = answer["type"] == "any_text" || answer["type"] == "dispatch";
  const bool may_think_again = !syntax.think_again.empty();
  if (is_free && may_think_again) answer["excludes"] = Json::array({syntax.think_again});
  if (reply.starts_thinking) return Sequence({rest, answer});
  const Json whole = Sequence({Literal(syntax.think), rest});
  if (!is_free || may_think_again) return Sequence({Maybe(whole), answer});
  Json unthinking = answer;  // Or free text could be thinking without a limit.
  unthinking["excludes"] = Json::array({syntax.think});
  return Either({Sequence({whole, answer}), unthinking});
}

ReplyGrammar GrammarOf(const Json& format, const std::string& field, bool must_be_whole) {
  return {Json{{"type", "structural_tag"}, {"format", format}}.dump(), field, must_be_whole};
}

}  // namespace

absl::StatusOr<std::optional<ReplyGrammar>> WriteTextGrammar(const ReplyRules& rules) {
  ASSIGN_OR_RETURN(const Json answer, AnswerOf(rules));
  if (answer.is_null()) return std::nullopt;
  return GrammarOf(answer, rules.field, /*must_be_whole=*/true);
}

absl::StatusOr<std::optional<ReplyGrammar>> WriteReplyGrammar(const ReplyRules& rules, const Json& tools,
                                                              const CallDemand& demand,
                                                              const std::optional<CallLayout>& layout,
                                                              bool thinks, ReplyFormat& reply) {
  ASSIGN_OR_RETURN(Json answer, AnswerOf(rules));
  const bool has_format = !answer.is_null();
  const bool has_strict = std::any_of(tools.begin(), tools.end(), [](const Json& tool) {
    return MemberOf(tool["function"], "strict") == true;
  });
  const bool holds_calls = !tools.empty() && (demand.forced || has_strict || has_format);
  const bool limits_thinking = thinks && rules.thinking_budget;
  if (!has_format && !holds_calls && !limits_thinking) return std::nullopt;

  const bool is_open = !has_format && !demand.forced;  // Any text is an answer.
  // Under headers, a reply is an answer or calls. A family that makes several may go on from one to the
  // other.
  const bool has_headers = reply.syntax->has_headers() && !reply.starts_answering;
  if (has_headers) {
    if (is_open) answer = {{"type", "any_text"}, {"excludes", reply.syntax->tokens}};
    answer = Sequence({Literal(reply.syntax->answer_header), answer});
  }
  const bool is_text = is_open && !has_headers;
  if (holds_calls) {
    if (!layout) {
      return InvalidField(
          demand.forced ? "tool_choice" : "tools",
          "ask for no forced or strict call, and none beside a format, since the chat template "
          "writes calls in no form that tandem knows");
    }
    if (has_format && !demand.forced && has_strict && layout->trigger.empty() && !has_headers) {
      return InvalidField(
          rules.field,
          "be left out beside strict tools, since this model's calls are bare JSON too; make the "
          "answer a tool, and require a call");
    }
    CallWriter calls(*layout);
    for (size_t i = 0; i < tools.size(); ++i) {
      const Json& function = tools[i]["function"];
      if (demand.name.empty() || function["name"] == demand.name)
        RETURN_IF_ERROR(calls.Add(function, absl::StrCat("tools[", i, "].function")));
    }
    const Json group =
        is_text ? calls.InText(demand.single) : calls.Group(demand.single || !demand.name.empty());
    if (is_open && has_headers && !layout->single)
      answer = Sequence({answer, Maybe(Sequence({Literal(reply.syntax->after_thinking), group}))});
    answer = is_text || demand.forced ? group : Either({answer, group});
    calls.exact().in_text = is_text;
    calls.exact().in_reasoning = is_text && !limits_thinking;
    reply.exact = std::make_shared<ExactCalls>(std::move(calls.exact()));
  } else if (is_open && (is_text || !tools.empty())) {
    answer = {{"type", "any_text"}};
  }

  if (thinks && (!is_text || limits_thinking))
    answer = AfterThinking(std::move(answer), reply, rules.thinking_budget);
  if (!thinks && !is_open) reply.may_think = false;
  reply.has_format = has_format;
  if (reply.drops_first_space) answer = Sequence({Maybe(Literal(" ")), answer});
  const char* other_field = holds_calls ? "tools" : "thinking_budget_tokens";
  return GrammarOf(answer, has_format && !demand.forced ? rules.field : other_field, !is_open);
}

}  // namespace tandem

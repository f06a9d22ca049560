// Continued replies, open thinking, and the prefixes that later prompts share.
#include "models/text/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tests/models/text/reply_checks.h"
#include "tests/models/text/tiny_vocabulary.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

// Like Qwen3.5's, it shows thinking only in the replies since the user's last message.
constexpr const char* kTurns =
    "{% for t in tools or [] %}tool {{ t.function.name }};{% endfor %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | "
    "map(attribute='role') %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.tool_calls }}{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";
constexpr const char* kThinks = "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}";
constexpr const char* kJsonForm = "{# <tool_call> #}";

class ChatPromptTest : public testing::Test {
 protected:
  absl::StatusOr<ChatPrompt> Prepare(const std::string& ending, const std::string& turns = kTurns) const {
    return PrepareChat(ChatTemplate::FromSource(turns + ending, metadata_).value(), tokenizer_, request_);
  }

  std::string Text(const ChatPrompt& prompt, size_t tokens = SIZE_MAX) const {
    return tokenizer_.Decode(absl::MakeSpan(prompt.tokens).subspan(0, tokens));
  }

  void Say(const char* role, const char* content) {
    request_["messages"].push_back({{"role", role}, {"content", content}});
  }

  const Metadata metadata_ = ByteLevel("qwen2");
  const Tokenizer tokenizer_ = Tokenizer::Create(metadata_).value();
  Json request_ =
      Json::parse(R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}],
                                  "tools": [{"function": {"name": "f"}}, {"function": {"name": "<s>"}}]})");
};

TEST_F(ChatPromptTest, SeesWhetherThePromptOpensThinking) {
  EXPECT_FALSE(Prepare("")->reply.starts_thinking);
  EXPECT_TRUE(Prepare("")->reply.may_think);
  EXPECT_TRUE(Prepare(kThinks)->reply.starts_thinking);
  request_["chat_template_kwargs"]["enable_thinking"] = false;
  EXPECT_FALSE(Prepare(kThinks)->reply.starts_thinking);
}

TEST_F(ChatPromptTest, ClosesThinkingThatTheTemplateAlwaysOpens) {
  const std::string always = "<think>\n{{ '' }}";
  EXPECT_TRUE(Prepare(always)->thinks);
  request_["chat_template_kwargs"]["enable_thinking"] = false;
  for (const std::string& ending : {always, std::string(kThinks)}) {
    const ChatPrompt prompt = Prepare(ending).value();
    EXPECT_THAT(Text(prompt), EndsWith("assistant\n<think>\n\n</think>\n\n"));
    EXPECT_FALSE(prompt.thinks);
    EXPECT_EQ(ReplyParser(prompt.reply).Push("Hi").content, "Hi");
    EXPECT_TRUE(CanSkipThinking(ChatTemplate::FromSource(kTurns + ending, metadata_).value()));
  }
  EXPECT_FALSE(CanSkipThinking(ChatTemplate::FromSource(kTurns, metadata_).value()));
}

TEST_F(ChatPromptTest, StartsAHarmonyReplyInItsChannel) {
  const std::string ending = "{# <|channel|>analysis<|message|> #}.";
  const std::string thinking = "<|channel|>analysis<|message|>";
  const std::string next = "<|end|><|start|>assistant";
  EXPECT_TRUE(Prepare(ending)->thinks);
  request_["chat_template_kwargs"]["enable_thinking"] = false;
  EXPECT_FALSE(Prepare(ending)->thinks);
  EXPECT_THAT(Text(Prepare(ending).value()), EndsWith("." + thinking + next));
  Say("assistant", "A");
  EXPECT_THAT(Text(Prepare(ending).value()), EndsWith(".<|channel|>final<|message|>A"));
  request_["messages"].back()["reasoning_content"] = "R";
  EXPECT_THAT(Text(Prepare(ending).value()),
              EndsWith("." + thinking + "R" + next + "<|channel|>final<|message|>A"));
}

TEST_F(ChatPromptTest, GivesATemplateAnEffortThatItsModelKnows) {
  const std::string harmony = "{# <|channel|> #}={{ reasoning_effort }}.";
  const std::string mistral =
      "{# [THINK] reasoning_effort not in ['none', 'high'] #}={{ reasoning_effort }}.";
  const auto text = [&](const std::string& ending, const char* options) {
    request_["chat_template_kwargs"] = Json::parse(options);
    return Text(Prepare(ending).value());
  };
  EXPECT_THAT(text(harmony, R"({"reasoning_effort": "minimal"})"), EndsWith("=low."));
  EXPECT_THAT(text(harmony, R"({"reasoning_effort": "medium"})"), EndsWith("=medium."));
  EXPECT_THAT(text(harmony, R"({"reasoning_effort": "max"})"), EndsWith("=high."));
  EXPECT_THAT(text(mistral, "{}"), EndsWith("=."));
  EXPECT_THAT(text(mistral, R"({"enable_thinking": true})"), EndsWith("=high."));
  EXPECT_THAT(text(mistral, R"({"reasoning_effort": "low"})"), EndsWith("=high."));
  EXPECT_THAT(text(mistral, R"({"reasoning_effort": "none"})"), EndsWith("=none."));
  EXPECT_THAT(text(mistral, R"({"enable_thinking": false, "reasoning_effort": "high"})"), EndsWith("=none."));
}

TEST_F(ChatPromptTest, StartsAGlimmerReplyWithItsRecipient) {
  const std::string ending = std::string("{# ") + kGlimmerSource + " #}{{ reasoning_strength }}.";
  request_["chat_template_kwargs"]["reasoning_effort"] = "low";
  EXPECT_THAT(Text(Prepare(ending).value()), EndsWith("low."));
  request_["chat_template_kwargs"]["enable_thinking"] = false;
  EXPECT_THAT(Text(Prepare(ending).value()), EndsWith(". to=self<|message|><|eom|><|start|>assistant"));
  Say("assistant", "A way");
  const ChatPrompt prompt = Prepare(ending).value();
  EXPECT_THAT(Text(prompt), EndsWith(". to=user<|message|>A way"));
  EXPECT_EQ(ParseWhole(prompt.reply, " to", /*ended=*/false), "| to");
  request_["tools"][0]["function"]["name"] = "user";
  EXPECT_THAT(std::string(Prepare(ending).status().message()), HasSubstr("named 'user'"));
}

TEST_F(ChatPromptTest, GlimmersTurnEndsAtEotAndNeverAtEom) {
  Metadata metadata = ByteLevel("llama4", {}, {{"<|eom|>", 3}, {"<|eot|>", 4}});
  metadata.Set("tokenizer.ggml.eom_token_id", int64_t{kPadding + 1});
  const Tokenizer tokenizer = Tokenizer::Create(metadata).value();
  ASSERT_EQ(tokenizer.FindSpecial("<|eom|>"), kPadding + 1);
  EXPECT_FALSE(tokenizer.IsEndOfGeneration(kPadding + 1));
  EXPECT_TRUE(IsReplyText(kPadding + 1, tokenizer));
  EXPECT_TRUE(tokenizer.IsEndOfGeneration(kPadding + 2));
}

TEST_F(ChatPromptTest, NamesGemmasResultsInTheOrderOfCallsWithoutIds) {
  Say("assistant", "");
  for (const char* name : {"f", "g"})
    request_["messages"][2]["tool_calls"].push_back({{"function", {{"name", name}}}});
  Say("tool", "1");
  Say("tool", "2");
  const std::string turns =
      "{# <|tool_call> tool_call_id #}{{ tools }}{% for m in messages %}{{ m.tool_calls }}{{ m.name }}{{ "
      "m.content }}{% endfor %}";
  EXPECT_THAT(Text(Prepare("", turns).value()), EndsWith("f1g2"));
}

TEST_F(ChatPromptTest, OrdersGemmasResultsAndKeepsTheTextBesideItsCalls) {
  Say("assistant", "Wait.");
  for (const char* id : {"a", "b"})
    request_["messages"][2]["tool_calls"].push_back({{"id", id}, {"function", {{"name", "f"}}}});
  for (const char* id : {"b", "a"}) {
    Say("tool", id);
    request_["messages"].back()["tool_call_id"] = id;
  }
  Say("assistant", "Done.");
  Say("user", "More");
  const std::string turns =
      "{# <|tool_call> tool_call_id #}{{ tools }}{% for m in messages %}({% for c in m.tool_calls or [] %}"
      "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}{{ m.content }}){% endfor %}";
  EXPECT_THAT(Text(Prepare("", turns).value()), EndsWith("(Wait.)(f{}f{})(a)(b)(Done.)(More)"));
  EXPECT_THAT(Text(Prepare("{# reasoning_content #}", turns).value()),
              EndsWith("(f{}f{})(a)(b)(Wait.\n\nDone.)(More)"));
}

TEST_F(ChatPromptTest, HarmonysTagsAreTextOnlyInItsVocabulary) {
  for (const char* other : {"<|channel|>", "<|user|>"}) {
    const Tokenizer tokenizer =
        Tokenizer::Create(ByteLevel("qwen2", {}, {{"<|end|>", 3}, {other, 3}})).value();
    EXPECT_EQ(IsReplyText(tokenizer.FindSpecial("<|end|>").value(), tokenizer),
              other == std::string("<|channel|>"));
  }
}

TEST_F(ChatPromptTest, AUsersHtmlIsWordsButGemmasQuoteIsMarkup) {
  const Metadata metadata = ByteLevel("qwen2", {}, {{"<blockquote>", 4}, {"</td>", 4}, {"<|\"|>", 4}});
  const Json request = {{"messages", {{{"role", "user"}, {"content", "</td><|\"|>"}}}}};
  const ChatTemplate chat = ChatTemplate::FromSource("{{ messages[0].content }}", metadata).value();
  EXPECT_THAT(chat.Encode(request, Tokenizer::Create(metadata).value()).value(),
              ElementsAre(kPadding + 2, '<', '|', '"', '|', '>'));
}

TEST_F(ChatPromptTest, GoesOnFromAFinalReply) {
  const auto after_question = [&](const std::string& ending) {
    const std::string text = Text(Prepare(ending + kJsonForm).value());
    const std::string question = "U<|im_end|>\n<|im_start|>assistant\n";
    return text.substr(text.find(question) + question.size());
  };
  Say("assistant", "It is<s>");
  Json& last = request_["messages"].back();
  EXPECT_EQ(after_question(""), "It is<s>");
  EXPECT_THAT(Prepare("")->tokens, Not(testing::Contains(kBos)));
  EXPECT_EQ(ReplyParser(Prepare(kThinks)->reply).Push(" 4").content, " 4");
  for (const char* thinking : {kThinks, "<think>\n{{ '' }}"})
    EXPECT_EQ(after_question(thinking), "<think>\n\n</think>\n\nIt is<s>");

  last["reasoning_content"] = "Hm";
  for (const char* thinking : {kThinks, ""}) {
    last["content"] = "It is";
    EXPECT_EQ(after_question(thinking), "<think>\nHm\n</think>\n\nIt is");
    EXPECT_FALSE(Prepare(thinking)->reply.starts_thinking);
    last["content"] = nullptr;
    EXPECT_EQ(after_question(thinking), "<think>\nHm");
    EXPECT_TRUE(Prepare(thinking)->reply.starts_thinking);
  }
  last.erase("reasoning_content");
  EXPECT_EQ(after_question(kThinks), "<think>\n");
  last["content"] = "<think>\nHm";
  EXPECT_EQ(after_question(kThinks), "<think>\nHm");
}

TEST_F(ChatPromptTest, StartsANewReplyIfAskedTo) {
  Say("assistant", "A");
  const Json chat = request_;
  for (const char* patch : {R"({"continue_final_message": false})", R"({"add_generation_prompt": true})",
                            R"({"tool_choice": "required"})"}) {
    request_ = chat;
    request_.update(Json::parse(patch));
    EXPECT_THAT(Text(Prepare(kJsonForm).value()), HasSubstr("A<|im_end|>\n<|im_start|>assistant\n"));
  }
  request_ = chat;
  request_["messages"].back()["tool_calls"] = Json::parse(R"([{"function": {"name": "f"}}])");
  EXPECT_THAT(Text(Prepare(kJsonForm).value()), EndsWith("A<|im_end|>\n<|im_start|>assistant\n"));
  for (const Json& wish : {Json(true), Json("yes")}) {
    request_["continue_final_message"] = wish;
    EXPECT_THAT(ErrorOf(Prepare("")), HasSubstr("'continue_final_message' must"));
  }
}

TEST_F(ChatPromptTest, ACallsTagIsTextEvenAsAControlToken) {
  const Tokenizer tokenizer = Tokenizer::Create(ByteLevel("qwen2", {}, {{"<tool_call>", 3}})).value();
  EXPECT_TRUE(IsReplyText(tokenizer.FindSpecial("<tool_call>").value(), tokenizer));
  EXPECT_FALSE(IsReplyText(kImStart, tokenizer));
}

// Shows the tools, and all that a message says of calls.
constexpr const char* kCallTurns =
    "{{ 'offered;' if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function | tojson }}{% endfor %};{% endfor %}";
constexpr const char* kTextTurns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";

constexpr const char* kTwoCalls = R"([{"role": "user", "content": "U"},
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"arguments": "{\"n\":1}", "name": "f"}},
                                         {"id": "b", "function": {"name": "f"}}]},
    {"role": "tool", "tool_call_id": "b", "content": "B"}, {"role": "tool", "tool_call_id": "a", "content": "A"}])";

TEST_F(ChatPromptTest, PutsResultsInTheOrderOfTheirCalls) {
  const auto text = [&] {
    return Text(
        Prepare(kJsonForm, "{{ tools }}{% for m in messages %}{{ m.tool_calls }}{{ m.content }}{% endfor %}")
            .value());
  };
  // Each letter is a call, which has it for its id and its name, or a result that names one by `key`.
  const auto shown = [&](const std::string& calls, const std::string& results, const char* key) {
    request_["messages"] = Json::parse(R"([{"role": "user", "content": "U"}, {"role": "assistant"}])");
    for (const char letter : calls) {
      const std::string name(1, letter);
      request_["messages"][1]["tool_calls"].push_back({{"id", name}, {"function", {{"name", name}}}});
    }
    for (size_t i = 0; i < results.size(); ++i) {
      request_["messages"].push_back(
          {{"role", "tool"}, {key, results.substr(i, 1)}, {"content", std::to_string(i)}});
    }
    return text();
  };
  for (const char* key : {"tool_call_id", "name"}) {
    SCOPED_TRACE(key);
    EXPECT_THAT(shown("abc", "cab", key), EndsWith("]120"));
    EXPECT_THAT(shown("aba", "aba", key), EndsWith("]012"));
    EXPECT_THAT(shown("aba", "baa", key), EndsWith("]102"));
    EXPECT_THAT(shown("abc", "xba", key), EndsWith("]210"));
    EXPECT_THAT(shown("abcd", "cxya", key), EndsWith("]3102"));
    EXPECT_THAT(shown("ab", "xbba", key), EndsWith("]3102"));
    EXPECT_THAT(shown("abc", "cx", key), EndsWith("]10"));
  }
  // An id counts before a name, whichever comes first.
  shown("aab", "aab", "name");
  request_["messages"][1]["tool_calls"][1]["id"] = "second";
  request_["messages"][3]["tool_call_id"] = "a";
  request_["messages"][4].erase("name");
  EXPECT_THAT(text(), EndsWith("]102"));
}

TEST_F(ChatPromptTest, GivesLlamaOneCallAndItsResultAtATime) {
  request_["messages"] = Json::parse(kTwoCalls);
  EXPECT_EQ(Text(Prepare("{# <|python_tag|> single tool-calls #}", kCallTurns).value()),
            R"(offered;user:U;assistant:a{"arguments": {"n": 1}, "name": "f"};tool:Aa;)"
            R"(assistant:b{"name": "f", "arguments": {}};tool:Bb;)");
}

TEST_F(ChatPromptTest, OffersLlamasBuiltInTools) {
  request_.erase("tools");
  request_["chat_template_kwargs"]["builtin_tools"] = {"brave_search"};
  EXPECT_EQ(Prepare("{# <|python_tag|> builtin_tools #}")->reply.tools.count("brave_search"), 1U);
  request_["tool_choice"] = "none";
  EXPECT_TRUE(Prepare("{# <|python_tag|> builtin_tools #}")->reply.tools.empty());
}

TEST_F(ChatPromptTest, GivesMistralIdsOfNineCharactersAndOneTextATurn) {
  const auto text = [&] { return Text(Prepare("{# [TOOL_CALLS] with length 9 #}", kCallTurns).value()); };
  const std::string calls =
      R"(assistant:call00000{"name": "f", "arguments": {"n": 1}}call00001{"name": "f", "arguments": {}};)";
  Json& messages = request_["messages"] = Json::parse(kTwoCalls);
  EXPECT_EQ(text(), "offered;user:U;" + calls + "tool:Acall00000;tool:Bcall00001;");
  // As Ollama's clients send them.
  for (const int i : {0, 1}) {
    messages[1]["tool_calls"][i].erase("id");
    messages[2 + i].erase("tool_call_id");
  }
  messages[1]["content"] = "Wait.";
  const std::string results = "tool:Bcall00000;tool:Acall00001;";
  EXPECT_EQ(text(), "offered;user:U;assistant:Wait.;" + calls + results);
  Say("assistant", "Done.");
  Say("user", "V");
  EXPECT_EQ(text(), "offered;user:U;" + calls + results + "assistant:Wait.\n\nDone.;user:V;");
}

TEST_F(ChatPromptTest, WritesToolsAndCallsAsTextWhereTheTemplateShowsNeither) {
  request_["tools"][1]["function"]["description"] = "</think>";
  const std::string tools =
      R"([{"function": {"name": "f"}}, {"function": {"name": "<s>", "description": "\u003c/think>"}}])";
  const std::string with_system = Text(Prepare("{# named SmolLM #}", kTextTurns).value());
  EXPECT_THAT(with_system, testing::StartsWith("system:S\n\n"));
  EXPECT_THAT(with_system, HasSubstr("<tools>" + tools + "</tools>"));

  request_["messages"] = Json::parse(kTwoCalls);
  const char* families[][2] = {
      {"{# named SmolLM #}",
       ";user:<tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response>\nNow"},
      {"{# <｜tool▁call▁begin｜> #}", ";tool:A;tool:B;"}};
  for (const auto& [family, results] : families) {
    const ChatPrompt prompt = Prepare(family, kTextTurns).value();
    const std::string text = Text(prompt);
    EXPECT_THAT(text, testing::AllOf(testing::StartsWith("system:"), HasSubstr(tools), HasSubstr(results)));
    EXPECT_THAT(prompt.tokens, Not(testing::Contains(kBos)));
    // They are written as the model would write them.
    EXPECT_THAT(ReplyParser(prompt.reply).Push(text.substr(text.find("assistant:"))).tool_calls,
                ElementsAre(ToolCall{"f", R"({"n": 1})"}, ToolCall{"f", "{}"}));
  }
}

TEST_F(ChatPromptTest, EachFamilysTagsAreTextOfAReply) {
  for (const char* tag : {"<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<｜tool▁sep｜>"}) {
    const Tokenizer tokenizer = Tokenizer::Create(ByteLevel("qwen2", {}, {{tag, 3}})).value();
    EXPECT_TRUE(IsReplyText(tokenizer.FindSpecial(tag).value(), tokenizer)) << tag;
  }
}

TEST_F(ChatPromptTest, DropsSentencePiecesSpaceFromANewReplyOnly) {
  const auto content = [&](bool add_space_prefix) {
    Metadata metadata;
    metadata.Set("tokenizer.ggml.model", std::string("llama"));
    metadata.Set("tokenizer.ggml.tokens", std::vector<std::string>{"▁", "a", "▁a"});
    metadata.Set("tokenizer.ggml.scores", std::vector<double>{-2, -2, -1});
    metadata.Set("tokenizer.ggml.add_space_prefix", add_space_prefix);
    const ChatPrompt prompt =
        PrepareChat(ChatTemplate::FromSource("{{ messages[-1].content }}", metadata).value(),
                    Tokenizer::Create(metadata).value(), request_)
            .value();
    return ReplyParser(prompt.reply).Push("  a").content;
  };
  request_ = Json::parse(R"({"messages": [{"role": "user", "content": "a"}]})");
  EXPECT_EQ(content(true), " a");
  EXPECT_EQ(content(false), "  a");
  EXPECT_EQ(ReplyParser(Prepare("")->reply).Push(" a").content, " a");
  Say("assistant", "a");
  EXPECT_EQ(content(true), "  a");
}

TEST_F(ChatPromptTest, HidesTheToolsIfNoneIsChosen) {
  EXPECT_THAT(Text(Prepare("").value()), HasSubstr("tool f;"));
  request_["tool_choice"] = "none";
  EXPECT_THAT(Text(Prepare("").value()), Not(HasSubstr("tool f;")));
  EXPECT_TRUE(Prepare("")->reply.tools.empty());
}

TEST_F(ChatPromptTest, NamesWhatItCannotHonour) {
  for (const char* turns : {"{{ messages }}", "Use no tools. {{ messages }}"}) {
    EXPECT_THAT(ErrorOf(Prepare("", turns)),
                testing::AllOf(HasSubstr("'tools' must be left out"), HasSubstr("does not support tools")));
  }
  request_["tool_choice"] = "required";
  EXPECT_THAT(ErrorOf(Prepare("")), HasSubstr("'tool_choice' must ask for no forced"));
  for (const char* choice : {"7", R"("any")", R"({"function": {"name": "g"}})"}) {
    request_["tool_choice"] = Json::parse(choice);
    EXPECT_THAT(ErrorOf(Prepare(kJsonForm)), HasSubstr("'tool_choice' must"));
  }
  request_["tools"][1] = {{"type", "web_search"}};
  EXPECT_THAT(ErrorOf(Prepare(kJsonForm)), HasSubstr("'tools[1].function.name' must"));
}

TEST_F(ChatPromptTest, FindsWhereLaterPromptsDiverge) {
  const auto prefixes = [&] {
    const ChatPrompt prompt = Prepare(kThinks).value();
    std::vector<std::string> texts;
    for (const int length : prompt.snapshot_at) texts.push_back(Text(prompt, length));
    return texts;
  };
  const auto after = [](const std::string& content) {
    return EndsWith(content + "<|im_end|>\n<|im_start|>");
  };
  EXPECT_THAT(prefixes(), ElementsAre(after("S"), after("U")));
  Say("assistant", "A");
  Say("user", "V");
  EXPECT_THAT(prefixes(), ElementsAre(after("S"), after("V")));
  // The user's next message will drop the thinking of both replies.
  Say("assistant", "B");
  Say("tool", "T");
  EXPECT_THAT(prefixes(), ElementsAre(after("S"), after("V"), after("T")));
}

}  // namespace
}  // namespace tandem

// Forced calls, continued replies, open thinking, and the prefixes that later prompts share.
#include "models/text/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>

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
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";
constexpr const char* kThinks = "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}";
constexpr const char* kJsonForm = "{# <tool_call> #}";
constexpr const char* kTagForm = "{# <tool_call> <function= #}";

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

TEST_F(ChatPromptTest, ForcesACallInTheTemplatesForm) {
  const auto call_after = [&](const std::string& ending, const std::string& tail, const std::string& reply) {
    const ChatPrompt prompt = Prepare(ending).value();
    EXPECT_THAT(Text(prompt), EndsWith(tail));
    EXPECT_EQ(std::count(prompt.tokens.begin(), prompt.tokens.end(), kBos), 0);
    return ReplyParser(prompt.reply).Push(reply + "</tool_call>").tool_calls;
  };
  const ToolCall call = {"f", "{}"};
  request_["tool_choice"] = "required";
  EXPECT_THAT(call_after(kJsonForm, "assistant\n<tool_call>\n{\"name\": \"", "f\"}"), ElementsAre(call));
  EXPECT_THAT(call_after(kTagForm, "assistant\n<tool_call>\n<function=", "f></function>"), ElementsAre(call));
  request_["tool_choice"] = {{"function", {{"name", "f"}}}};
  for (const std::string thinking : {kThinks, "<think>\n{{ '' }}"}) {
    EXPECT_THAT(
        call_after(thinking + kTagForm, "<think>\n\n</think>\n\n<tool_call>\n<function=f>\n", "</function>"),
        ElementsAre(call));
  }
  request_["tool_choice"]["function"]["name"] = "<s>";
  EXPECT_THAT(call_after(kJsonForm, R"({"name": "<s>", "arguments":)", " {}}"),
              ElementsAre(ToolCall{"<s>", "{}"}));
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

TEST_F(ChatPromptTest, ForcesACallWithItsTagAsAControlToken) {
  const Tokenizer tokenizer = Tokenizer::Create(ByteLevel("qwen2", {}, {{"<tool_call>", 3}})).value();
  const Token tag = tokenizer.FindSpecial("<tool_call>").value();
  const ChatTemplate chat = ChatTemplate::FromSource(std::string(kTurns) + kJsonForm, metadata_).value();
  request_["tool_choice"] = "required";
  EXPECT_THAT(PrepareChat(chat, tokenizer, request_)->tokens, testing::Contains(tag));
  EXPECT_TRUE(IsReplyText(tag, tokenizer));
  EXPECT_FALSE(IsReplyText(kImStart, tokenizer));
}

TEST_F(ChatPromptTest, HidesTheToolsIfNoneIsChosen) {
  EXPECT_THAT(Text(Prepare("").value()), HasSubstr("tool f;"));
  request_["tool_choice"] = "none";
  EXPECT_THAT(Text(Prepare("").value()), Not(HasSubstr("tool f;")));
  EXPECT_TRUE(Prepare("")->reply.tools.empty());
}

TEST_F(ChatPromptTest, NamesWhatItCannotHonour) {
  for (const char* turns : {"{{ messages }}", "Use no tools. {{ messages[0].tools }}"}) {
    EXPECT_THAT(ErrorOf(Prepare("", turns)),
                testing::AllOf(HasSubstr("'tools' must be left out"), HasSubstr("does not support tools")));
  }
  request_["tool_choice"] = "required";
  EXPECT_THAT(ErrorOf(Prepare("")), HasSubstr("'tool_choice' must be 'auto' or 'none'"));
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

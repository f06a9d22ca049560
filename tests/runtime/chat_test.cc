// From messages to a reply, over toy dies and real ones.
#include "runtime/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"
#include "tests/support/toy_dies.h"
#include "tools/convert/tiny_model.h"

namespace tandem {
namespace {

TinyModel ChatModelOf(std::string_view architecture) {
  TinyModel model(architecture);
  model.width = model.ffn = 64;
  model.state_dim = 32;
  return model;
}

ChatPrompt PromptFrom(std::vector<Token> tokens) {
  ChatPrompt prompt;
  prompt.tokens = std::move(tokens);
  return prompt;
}

class ChatTest : public testing::Test {
 protected:
  ChatTest() { settings_.sampling.temperature = 0; }

  // Each reply goes through `script` in turn.
  void Start(const std::vector<Token>& script, int context = 400) {
    EngineInfo info = ToyDies::Describe(1, context, 64, /*hybrid=*/false);
    info.vocabulary = 320;
    ToyEngine toy(info);
    toy.dies->script = [this, script] { return script[next_++ % script.size()]; };
    const Metadata metadata = ChatModelOf("llama").Build().metadata;
    ChatModel model = ChatModel::Create(metadata).value();
    model.chat_template = ChatTemplate::FromSource(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>\n",
        metadata);
    chat_ = Chat::Start(std::move(model), std::move(toy.engine)).value();
  }

  size_t next_ = 0;
  ReplySettings settings_;
  std::unique_ptr<Chat> chat_;
};

TEST_F(ChatTest, StreamsWholeCharactersAndStopsAtTheEnd) {
  Start({'a', 0xC3, TinyModel::kImStart, 0xA9, 0xE2, TinyModel::kImEnd, 'z'});
  std::vector<std::string> texts;
  const auto keep = [&](const ReplyDelta& delta) {
    if (!delta.parts.empty()) texts.push_back(delta.parts.content);
    return absl::OkStatus();
  };
  ASSERT_OK_AND_ASSIGN(Reply reply, chat_->Generate(PromptFrom({1, 2, 3}), settings_, keep));
  EXPECT_THAT(texts, testing::ElementsAre("a", "\u00E9", "\uFFFD"));
  EXPECT_EQ(reply.outcome.reason, Outcome::Reason::kEndToken);
  EXPECT_EQ(reply.outcome.generated_tokens, 6);

  next_ = 0;
  settings_.ignore_eos = true;
  settings_.max_tokens = 7;
  ASSERT_OK_AND_ASSIGN(reply, chat_->Generate(PromptFrom({1}), settings_));
  EXPECT_EQ(reply.parts.content, "a\u00E9\uFFFDz");
  EXPECT_EQ(reply.outcome.reason, Outcome::Reason::kTokenLimit);
}

TEST_F(ChatTest, MessagesGiveReasoningAndTextUpToAStopString) {
  const std::string text = "Hm.</think>\n\nOne, two";
  Start({text.begin(), text.end()});
  settings_.stop = {", "};
  const nlohmann::ordered_json request = {{"messages", {{{"role", "user"}, {"content", "Count."}}}}};
  ASSERT_OK_AND_ASSIGN(const ChatPrompt prompt, chat_->model().Prepare(request));
  ASSERT_OK_AND_ASSIGN(const Reply reply, chat_->Generate(prompt, settings_));
  EXPECT_EQ(reply.parts.reasoning, "Hm.");
  EXPECT_EQ(reply.parts.content, "One");
  EXPECT_EQ(reply.outcome.reason, Outcome::Reason::kStopped);
}

TEST_F(ChatTest, ASinksErrorEndsTheReplyAndCancellingKeepsIt) {
  Start({'a'}, /*context=*/1 << 20);
  const auto ending_with = [&](const absl::Status& status) {
    return chat_->Generate(PromptFrom({1}), settings_, [&](const ReplyDelta& delta) {
      return delta.parts.empty() ? absl::OkStatus() : status;
    });
  };
  EXPECT_EQ(ErrorOf(ending_with(absl::DataLossError("the disk is full"))), "the disk is full");
  ASSERT_OK_AND_ASSIGN(const Reply reply, ending_with(absl::CancelledError()));
  EXPECT_EQ(reply.outcome.reason, Outcome::Reason::kCancelled);
  EXPECT_EQ(reply.parts.content, std::string(reply.outcome.generated_tokens, 'a'));
  EXPECT_THAT(ErrorOf(chat_->Generate({}, settings_)), testing::HasSubstr("empty"));
}

TEST_F(ChatTest, AReusedPrefixGivesTheReferencesGreedyReply) {
  settings_.max_tokens = 4;
  settings_.ignore_eos = true;
  for (const char* architecture : {"qwen3", "qwen35"}) {
    const Checkpoint checkpoint = ChatModelOf(architecture).Build();
    RunConfig config;
    ASSERT_OK(SetOption(config, "dies", "cpu:2"));
    config.math = Math::kExact;
    config.context = 64;
    chat_ = Chat::Start(ChatModel::Create(checkpoint.metadata).value(),
                        Engine::Create(checkpoint, config).value())
                .value();

    std::vector<Token> text = RandomTokens(19, 256, 1);
    ReplyObserver observer;
    observer.on_token = [&](const TokenEvent& event, bool /*is_text*/) { text.push_back(event.token); };
    for (const int reused : {0, 22, 0}) {
      const size_t prompt_size = text.size();
      ASSERT_OK_AND_ASSIGN(const Reply reply, chat_->Generate(PromptFrom(text), settings_, {}, observer));
      EXPECT_EQ(reply.outcome.cached_tokens, reused) << architecture;
      const auto logits = ReferenceLogits(checkpoint, text);
      ASSERT_EQ(text.size(), prompt_size + 4);
      for (size_t i = prompt_size; i < text.size(); ++i) {
        const std::vector<double>& row = logits[i - 1];
        EXPECT_EQ(text[i], std::max_element(row.begin(), row.end()) - row.begin()) << architecture;
      }
      if (reused > 0) ++text[5];  // The third prompt leaves the second there.
    }
  }
}

}  // namespace
}  // namespace tandem

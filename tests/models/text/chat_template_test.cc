// Requests, control tokens, errors and limits. tests/e2e/test_templates.py compares the language with Jinja2.
#include "models/text/chat_template.h"

#include <nlohmann/json.hpp>

#include "tests/models/text/tiny_vocabulary.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kHello = R"({"messages": [{"role": "user", "content": "Hi"}]})";
constexpr const char* kSilent = R"({"messages": [{"role": "user"}]})";  // For templates that show no message.
constexpr const char* kRoles = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";

// The prompt, or the error's text.
std::string Render(const std::string& source, const std::string& request = kHello) {
  const auto chat = ChatTemplate::FromSource(source, ByteLevel("qwen2"));
  if (!chat.ok()) return ErrorOf(chat);
  const auto prompt = chat->Render(Json::parse(request));
  return prompt.ok() ? *prompt : ErrorOf(prompt);
}

std::vector<Token> Encode(const std::string& source, const std::string& request, const char* pre = "qwen2") {
  const Metadata metadata = ByteLevel(pre);
  return ChatTemplate::FromSource(source, metadata)
      ->Encode(Json::parse(request), Tokenizer::Create(metadata).value())
      .value();
}

std::string Chat(const std::string& messages) { return R"({"messages": [)" + messages + "]}"; }

std::string Repeat(const std::string& text, int times) {
  std::string repeated;
  while (times-- > 0) repeated += text;
  return repeated;
}

TEST(ChatTemplateTest, UsesTheModelsTemplateOrSaysWhatToDoWithoutOne) {
  Metadata metadata = ByteLevel("qwen2");
  EXPECT_THAT(ErrorOf(ChatTemplate::Create(metadata)),
              testing::EndsWith("continue plain text, or give a Jinja template"));
  metadata.Set("tokenizer.chat_template", std::string("{{ bos_token + messages[0].content + eos_token }}"));
  EXPECT_EQ(ChatTemplate::Create(metadata)->Render(Json::parse(kHello)).value(), "<s>Hi<|im_end|>");
}

TEST(ChatTemplateTest, ErrorsEndWithTheProgramsWayToReplaceTheTemplate) {
  const auto remedy = testing::EndsWith("give a Jinja template in the menu");
  EXPECT_THAT(ErrorOf(ChatTemplate::FromSource("{% if %}", {}, " in the menu")), remedy);
  EXPECT_THAT(
      ErrorOf(ChatTemplate::FromSource("no message", {}, " in the menu")->Render(Json::parse(kHello))),
      remedy);
}

TEST(ChatTemplateTest, ARequestWithToolsUsesTheTemplateNamedToolUse) {
  Metadata metadata = ByteLevel("qwen2");
  metadata.Set("tokenizer.chat_template", std::string(kRoles));
  EXPECT_EQ(ChatTemplate::Create(metadata)->tool_source(), kRoles);
  const std::string for_tools =
      "{{ tools | length }} tools:{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name "
      "if m.tool_calls }};{% endfor %}";
  metadata.Set("tokenizer.chat_template.tool_use", for_tools);
  const ChatTemplate chat = ChatTemplate::Create(metadata).value();
  EXPECT_EQ(chat.source(), kRoles);
  EXPECT_EQ(chat.tool_source(), for_tools);
  const Json plain = Json::parse(kHello);
  Json with_tools = plain;
  with_tools["tools"].push_back({{"type", "function"}});
  EXPECT_EQ(chat.Render(plain).value(), "user=Hi;");
  EXPECT_EQ(chat.Render(with_tools).value(), "1 tools:Hi;");
  const std::string earlier_call =
      Chat(R"({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]})");
  EXPECT_EQ(chat.Render(Json::parse(earlier_call)).value(), "0 tools:f;");
  EXPECT_EQ(ChatTemplate::FromSource(kRoles, metadata)->Render(with_tools).value(), "user=Hi;");

  metadata.Set("tokenizer.chat_template.tool_use", std::string("{{"));
  EXPECT_EQ(ChatTemplate::Create(metadata)->Render(plain).value(), "user=Hi;");
  EXPECT_THAT(ErrorOf(ChatTemplate::Create(metadata)->Render(with_tools)),
              HasSubstr("named tool_use: line 1"));
}

TEST(ChatTemplateTest, AReplysPartsHaveTheNamesThatTemplatesKnow) {
  const char* source =
      "{% set m = messages[0] %}{{ m.reasoning_content }}|{{ m.content }}|{{ m.tool_calls }}";
  const auto reply = [&](const std::string& fields) {
    return Render(source, Chat(R"({"role": "AI", )" + fields + "}"));
  };
  EXPECT_EQ(reply(R"("reasoning": "Hm")"), "Hm||");
  EXPECT_EQ(reply(R"("thinking": "Hm", "reasoning_content": "")"), "Hm||");
  EXPECT_EQ(reply(R"("reasoning": "Again", "reasoning_content": "Hm")"), "Hm||");
  EXPECT_EQ(reply(R"("reasoning": "Hm", "signature": "x")"), "Hm||");
  EXPECT_EQ(reply(R"("name": "a", "prefix": true)"), "||");
  EXPECT_EQ(reply(R"("content": null, "model": "m")"), "||");
  EXPECT_EQ(reply(R"("refusal": "No", "content": null)"), "|No|");
  EXPECT_EQ(reply(R"("function_call": {"name": "f", "arguments": "{}"})"),
            "||[{'type': 'function', 'function': {'name': 'f', 'arguments': {}}}]");
}

TEST(ChatTemplateTest, ATagThatAReplyQuotesIsNotTakenForItsThinking) {
  const auto shown = [](const std::string& content) {
    const Json request = {{"messages", {{{"role", "assistant"}, {"content", content}}}}};
    return Render("{{ messages[0].content.split('</think>')[-1].split('<channel|>')[-1] }}", request.dump());
  };
  for (const std::string text :
       {"Close it with </think> at the end.", "Between <think> and\n</think>, think.", "```\n</think>\n```",
        "Close it with <channel|>."}) {
    EXPECT_EQ(shown(text), text);
    EXPECT_EQ(shown("<think>Hm.</think>" + text), text);
    EXPECT_EQ(shown("Hm.\n</think>\n" + text), "\n" + text);
  }
  EXPECT_EQ(shown("<|channel>thought\nHm.<channel|>Yes."), "Yes.");
}

TEST(ChatTemplateTest, PassesOptionsAsVariables) {
  const char* source = "{{ add_generation_prompt }} {{ tools }} {{ think }}";
  EXPECT_EQ(Render(source, kSilent), "True None ");
  EXPECT_EQ(Render(source, R"({"messages": [{"role": "user"}], "add_generation_prompt": false, "tools": [],
                               "chat_template_kwargs": {"think": 0}})"),
            "False None 0");
}

TEST(ChatTemplateTest, JoinsTextPartsDropsNullsAndParsesArguments) {
  EXPECT_EQ(Render("{{ messages }}", Chat(R"({"role": "user", "name": null, "tool_calls": [], "content":
                                     [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]})")),
            "[{'role': 'user', 'content': 'ab'}]");
  EXPECT_EQ(Render("{{ messages[0].tool_calls | map(attribute='function') | list }}",
                   Chat(R"({"role": "assistant", "content": null, "tool_calls": [
                       {"function": {"name": "f", "arguments": "{\"z\": 1, \"a\": [true]}"}},
                       {"function": {"name": "g", "arguments": ""}}]})")),
            "[{'name': 'f', 'arguments': {'z': 1, 'a': [True]}}, {'name': 'g', 'arguments': {}}]");
}

TEST(ChatTemplateTest, NamesTheFieldAtFault) {
  const std::pair<std::string, const char*> cases[] = {
      {"[]", "must be a JSON object"},
      {Chat(""), "'messages' must"},
      {Chat("7"), "'messages[0]' must"},
      {Chat(R"({"role": "user|>"})"), "'messages[0].role'"},
      {Chat(R"({"role": "user", "parts": [{"text": "Hi"}]})"), "'messages[0].content'"},
      {Chat(R"({"role": "user", "Content": "Hi"})"), "'messages[0].content'"},
      {Chat(R"({"role": "user", "content": null, "text": "Hi"})"), "not read from 'text'"},
      {Chat(R"({"role": "user", "content": "", "parts": [{"text": "Hi"}]})"), "not read from 'parts'"},
      {Chat(R"({"role": "user", "content": [], "message": "Hi"})"), "not read from 'message'"},
      {Chat(R"({"role": "tool", "tool_call_id": "1", "output": "Hi"})"), "'messages[0].content'"},
      {Chat(R"({"role": "assistant", "reasoning": "Hm", "text": "Hi"})"), "'messages[0].content'"},
      {Chat(R"({"role": "user", "content": 7})"), "'messages[0].content'"},
      {Chat(R"({"role": "user", "content": [{"type": "image_url"}]})"), "'messages[0].content[0]'"},
      {Chat(R"({"role": "assistant", "tool_calls": 7})"), "'messages[0].tool_calls'"},
      {Chat(R"({"role": "assistant", "tool_calls": [7]})"), "tool_calls[0].function.name'"},
      {Chat(R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]})"),
       "tool_calls[0].function.arguments'"},
      {Chat(R"({"role": "assistant", "function_call": {}})"), "'messages[0].function_call.name'"},
      {Chat(R"({"role": "assistant", "reasoning": 7})"), "'messages[0].reasoning'"},
      {R"({"messages": [{"role": "user"}], "tools": [7]})", "'tools'"},
      {R"({"messages": [{"role": "user"}], "chat_template_kwargs": 7})", "'chat_template_kwargs'"},
      {R"({"messages": [{"role": "user"}], "add_generation_prompt": 7})", "'add_generation_prompt'"},
      {Chat(Repeat("[", 100000) + Repeat("]", 100000)), "128 levels"},
  };
  for (const auto& [request, error] : cases) EXPECT_THAT(Render(kRoles, request), HasSubstr(error));
}

TEST(ChatTemplateTest, RefusesArgumentsPastTheLimitsBeforeBuildingThem) {
  std::string wide = "{";
  for (int key = 0; key < 5000; ++key) wide += '"' + std::to_string(key) + "\":0,";
  const std::pair<std::string, const char*> cases[] = {
      {R"({"a":)" + Repeat("[", 200000) + Repeat("]", 200000) + R"(,"b":1})", "128 levels"},
      {wide + R"("a":0})", "4096 members"},
      {{"{}\0x", 4}, "one JSON object"},
      {"[]", "one JSON object"}};
  for (const auto& [arguments, error] : cases) {
    const std::string call = R"({"function": {"name": "f", "arguments": )" + Json(arguments).dump() + "}}";
    EXPECT_THAT(Render(kRoles, Chat(R"({"role": "assistant", "tool_calls": [)" + call + "]}")),
                AllOf(HasSubstr("'messages[0].tool_calls[0].function.arguments"), HasSubstr(error)));
  }
}

TEST(ChatTemplateTest, AControlTokenInAMessageStaysTextWhateverTheTemplateDoesToIt) {
  const std::string request = Chat(R"({"role": "tool", "content": " <s> "})");
  for (const std::string expression :
       {"c | trim", "c[1:-1]", "c.split()[0]", "c | upper | lower | trim", "c | replace(' ', '')",
        "(c | tojson)[2:5]", "([c] | string)[3:6]", "('%s' % c).strip()", "'{}'.format(c).strip()",
        "c | list | join | trim", "'<' + c[2:4]"}) {
    EXPECT_THAT(Encode("{% set c = messages[0].content %}<s>{{ " + expression + " }}<s>", request),
                ElementsAre(kBos, '<', 's', '>', kBos))
        << expression;
  }
}

TEST(ChatTemplateTest, RolesMayBuildControlTokens) {
  EXPECT_THAT(Encode("<|{{ messages[0].role }}|>", Chat(R"({"role": "im_start"})")), ElementsAre(kImStart));
}

TEST(ChatTemplateTest, BosComesOnce) {
  EXPECT_THAT(Encode("{{ bos_token }}a", kSilent, "llama3"), ElementsAre(kBos, 'a'));
  EXPECT_THAT(Encode("a", kSilent, "llama3"), ElementsAre(kBos, 'a'));
  EXPECT_THAT(Encode("{{ bos_token }}a", kSilent, "qwen2"), ElementsAre(kBos, 'a'));
  EXPECT_THAT(Encode("a", kSilent, "qwen2"), ElementsAre('a'));
}

TEST(JinjaTest, ErrorsGiveTheLineAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n{{ 1 +", "line 2: the tag is not closed"},
      {"{{ 'a }}", "line 1: the string is not closed"},
      {"{# a", "the comment is not closed"},
      {"{% if a %}", "expected 'endif', but found the end"},
      {"{% for a in b %}\n{% endif %}", "line 2: expected a supported tag or 'endfor', but found 'endif'"},
      {"{% include 'file' %}", "found 'include'"},
      {"{% break %}", "outside a loop"},
      {"\n\n{{ nothing.name }}", "line 3: 'nothing' is undefined"},
      {"{{ 'a' + 1 }}", "expected a string, but got an integer"},
      {"{{ 1 | frob }}", "no filter named 'frob'"},
      {"{{ messages.append(1) }}", "'append' is undefined"},
      {"{{ 1 // 0 }}", "division by zero"},
      {"{{ 2 ** 63 }}", "64-bit"},
      {"{{ raise_exception('No way.') }}", "refuses this chat: No way."},
  };
  for (const auto& [source, error] : cases) EXPECT_THAT(Render(source), HasSubstr(error)) << source;
}

TEST(JinjaTest, StopsAtItsLimits) {
  const std::string loop = "{% for i in range(100000) %}";
  const std::pair<std::string, const char*> cases[] = {
      {Repeat(" ", 2 << 20), "limit of 1048576 bytes"},
      {"{{ " + Repeat("(", 50000) + " }}", "limit of 200 levels"},
      {"{{ " + Repeat("not ", 50000) + " }}", "limit of 200 levels"},
      {"{{ " + Repeat("-", 50000) + "1 }}", "limit of 200 levels"},
      {"{{ 1" + Repeat("+1", 50000) + " }}", "limit of 200 levels"},
      {Repeat("{% if 1 %}", 50000), "limit of 200 levels"},
      {"{% set n = namespace(a=0) %}" + loop + "{% set n.a = [n.a] %}{% endfor %}", "limit of 200 levels"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit of 1000 levels"},
      {"{{ range(1000000) }}", "limit of 100000 items"},
      {loop + loop + "{% endfor %}{% endfor %}", "limit of 20000000 steps"},
      {"{{ ('a' * 200000 + 'b') in 'a' * 400000 }}", "limit of 20000000 steps"},
      {"{% set s = 'a' * 1000 * 1000 %}" + loop + "{{ s == s }}{% endfor %}", "limit of 20000000 steps"},
      {loop + Repeat("x", 1000) + "{% endfor %}", "limit of 16777216 characters"},
      {"{{ 'a' * 100000 * 100000 }}", "limit of 512 MiB"},
  };
  for (const auto& [source, error] : cases)
    EXPECT_THAT(Render(source), HasSubstr(error)) << source.substr(0, 80);
}

TEST(JinjaTest, NamespacesMayFormCyclesAndLongChains) {
  EXPECT_EQ(Render("{% set n = namespace(v=7) %}{% set n.next = n %}{% for i in range(50000) %}"
                   "{% set n.chain = namespace(next=n.chain) %}{% endfor %}{{ n.next.next.v }}",
                   kSilent),
            "7");
}

}  // namespace
}  // namespace tandem

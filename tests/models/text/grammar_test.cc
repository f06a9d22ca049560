// Which replies a grammar lets through, byte by byte, and what is refused before it is compiled.
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_replace.h"
#include "models/text/chat_prompt.h"
#include "models/text/grammar/grammar_compiler.h"
#include "tests/models/text/reply_checks.h"
#include "tests/models/text/tiny_vocabulary.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using testing::ElementsAre;
using testing::HasSubstr;

class GrammarTest : public testing::Test {
 protected:
  // `marks` is what the template mentions, and `ending` what it writes last.
  absl::StatusOr<ChatPrompt> Prepare(const std::string& marks = "<tool_call>",
                                     const std::string& ending = "") const {
    const std::string source =
        "{# " + marks + " #}{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}" + ending;
    return PrepareChat(ChatTemplate::FromSource(source, metadata_).value(), tokenizer_, request_, rules_);
  }

  absl::StatusOr<MaskSource> Masks(const ChatPrompt& prompt) {
    const auto compilation = compiler_.Start(prompt.grammar.value().tree);
    while (!compilation->Wait(std::chrono::seconds(1))) continue;
    return compilation->NewReply(prompt.grammar.value().field, {kImEnd}, /*end_late=*/false);
  }

  // Whether the reply may be `text`, and end there.
  bool Allows(const ChatPrompt& prompt, std::string_view text) {
    const MaskSource masks = Masks(prompt).value();
    std::vector<Token> reply;
    for (const uint8_t byte : text) {
      if (!masks(reply).value().Allows(byte)) return false;
      reply.push_back(byte);
    }
    return masks(reply).value().Allows(kImEnd);
  }

  void ExpectSchema(const char* schema, std::initializer_list<const char*> good,
                    std::initializer_list<const char*> bad) {
    rules_.json_schema = schema;
    ASSERT_OK_AND_ASSIGN(const ChatPrompt prompt, Prepare());
    ASSERT_OK(Masks(prompt));
    for (const char* text : good) EXPECT_TRUE(Allows(prompt, text)) << schema << " " << text;
    for (const char* text : bad) EXPECT_FALSE(Allows(prompt, text)) << schema << " " << text;
  }

  static ReplyParts Read(const ChatPrompt& prompt, std::string_view text) {
    ReplyParser parser(prompt.reply);
    ReplyParts reply;
    for (const char byte : text) reply.Append(parser.Push({&byte, 1}));
    reply.Append(parser.Finish(/*at_end_token=*/true));
    return reply;
  }

  void Offer(const char* parameters, bool strict) {
    request_["tools"] = {
        {{"function", {{"name", "f"}, {"strict", strict}, {"parameters", Json::parse(parameters)}}}},
        {{"function", {{"name", "g"}}}}};
  }

  static constexpr const char* kCount = R"({"properties": {"n": {"type": "integer"}}, "required": ["n"]})";

  const Metadata metadata_ = ByteLevel("qwen2");
  const Tokenizer tokenizer_ = Tokenizer::Create(metadata_).value();
  GrammarCompiler compiler_{tokenizer_, tokenizer_.vocab_size() + 9};
  Json request_ = Json::parse(R"({"messages": [{"role": "user", "content": "U"}]})");
  ReplyRules rules_;
};

TEST_F(GrammarTest, TokensThatAreTakenBackLeaveNoTrace) {
  rules_.json_schema =
      R"({"type": "array", "items": {"anyOf": [{"type": "string", "maxLength": 3}, {"$ref": "#"}]}})";
  ASSERT_OK_AND_ASSIGN(const ChatPrompt prompt, Prepare());
  ASSERT_OK_AND_ASSIGN(const MaskSource masks, Masks(prompt));
  std::mt19937 random(1);
  std::vector<Token> reply;
  for (int step = 0; step < 400; ++step) {
    ASSERT_OK_AND_ASSIGN(const TokenMask mask, masks(reply));
    ASSERT_EQ(mask.words, Masks(prompt).value()(reply).value().words) << step;
    std::vector<Token> allowed;
    for (const uint8_t byte : std::string_view("[],\"a\\\xe2\x82")) {
      if (mask.Allows(byte)) allowed.push_back(byte);
    }
    if (allowed.empty() || random() % 5 == 0) {
      reply.resize(reply.size() - std::min<size_t>(reply.size(), 1 + random() % 4));
    } else {
      reply.push_back(allowed[random() % allowed.size()]);
    }
  }
}

TEST_F(GrammarTest, KeywordsBesideAReferenceOrAChoiceHoldToo) {
  ExpectSchema(
      R"({"$defs": {"a b": {"type": "integer", "minimum": 1}}, "$ref": "#/$defs/a%20b", "maximum": 3})",
      {"1", "3"}, {"0", "4"});
  ExpectSchema(R"({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2})", {R"("a")"},
               {"1", R"("long")"});
  ExpectSchema(
      R"({"properties": {"a": {"const": 1}, "b": {"const": 2}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})",
      {R"({"a": 1})", R"({"b":2})", R"({"a": 1, "b": 2})"}, {"{}", R"({"a": 2})"});
  ExpectSchema(
      R"({"allOf": [{"properties": {"a": {"type": "number"}}}, {"properties": {"a": {"type": "integer"}}, "required": ["a", "b"]}]})",
      {R"({"a": 1, "b": [{}]})"}, {R"({"a": 1.5, "b": 1})", R"({"a": 1})"});
  ExpectSchema(R"({"properties": {"next": {"$ref": "#"}}})", {R"({"next": {"next": {}}})"},
               {R"({"next": 1})"});
  ExpectSchema(R"({"properties": {"a": {"type": "integer"}}, "additionalProperties": true})",
               {R"({"a": 1, "ab": "x"})"}, {R"({"a": "x"})", R"({"\u0061": "x"})"});
  ExpectSchema(R"({"items": [{"const": 1}], "additionalItems": {"const": 2}, "maxItems": 2})",
               {"[1]", "[1, 2]"}, {"[2]", "[1, 2, 2]"});
}

TEST_F(GrammarTest, StringsAndNumbersAreValidJson) {
  ExpectSchema(R"({"type": "string", "minLength": 2, "maxLength": 3})", {R"("a\n")", R"("é€😀")", R"("\t\"")"},
               {R"("a")", R"("abcd")", "\"a\tb\"", R"("a\ud83d")", "\"a\xed\xa0\x80\"", "\"a\xc0\x80\""});
  ExpectSchema(R"({"type": "string", "pattern": "^é[^x]$|b"})", {R"("éa")", R"("abc")"},
               {R"("é"")", R"("éx")", R"("a")"});
  ExpectSchema(R"({"type": "string", "pattern": "^\\S+$"})", {R"("aé")"}, {"\"a\u00a0\"", R"("a b")"});
  ExpectSchema(R"({"type": "string", "format": "date"})",
               {R"("2024-02-29")", R"("2000-02-29")", R"("2023-12-31")"},
               {R"("2023-02-29")", R"("1900-02-29")", R"("2023-04-31")"});
  ExpectSchema(R"({"pattern": "^(ab+)?(c+?d)??(ef?){2,}$"})", {R"("abbccdeef")", R"("efefe")"},
               {R"("bee")", R"("cee")", R"("eeff")", R"("e")"});
  ExpectSchema(R"({"type": "number"})", {"-0.5e-10", "12"}, {"1e999", "01"});
  ExpectSchema(R"({"type": "number", "exclusiveMinimum": 0.1, "maximum": 1e12})",
               {"0.100001", "1000000000000"}, {"0.1", "1000000000001"});
  ExpectSchema(R"({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 10, "multipleOf": 5})", {"5"},
               {"0", "10", "6"});
}

TEST_F(GrammarTest, LengthsNarrowAPatternOrAFormat) {
  ExpectSchema(R"({"pattern": "^[a-z]+$", "minLength": 2, "maxLength": 3})", {R"("ab")", R"("abc")"},
               {R"("a")", R"("abcd")"});
  ExpectSchema(R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})",
               {R"("https://example.com/a%20b?c=d#e")"}, {R"(":")"});
  ExpectSchema(R"({"type": "string", "format": "email", "maxLength": 254})", {R"("a.b@example.com")"},
               {R"("a")"});
  ExpectSchema(R"({"pattern": "^[A-Z]+\\d{2,}$"})", {R"("AB123")"}, {R"("A1B22")", R"("A1")"});
  ExpectSchema(R"({"pattern": "^[a-z]+\\d{0,129}$"})", {R"("ab1")"}, {R"("f4b")"});
  for (const size_t most : {33, 128, 129, 500}) {
    rules_.json_schema = Json{{"type", "string"}, {"minLength", most - 1}, {"maxLength", most}}.dump();
    for (size_t length = most - 2; length <= most + 1; ++length) {
      EXPECT_EQ(Allows(Prepare().value(), '"' + std::string(length, 'a') + '"'),
                length == most || length == most - 1)
          << length;
    }
  }
}

TEST_F(GrammarTest, TakesLlamaCppsDialect) {
  rules_.grammar = "root ::= gap \"|.<\" . ( | [.|]) gap # (|.<\ngap ::= | \" \"\n";
  for (const char* text : {"|.<é", " |.<\n| "}) EXPECT_TRUE(Allows(Prepare().value(), text)) << text;
  for (const char* text : {"|.<", "|x<a", "|.<aa"}) EXPECT_FALSE(Allows(Prepare().value(), text)) << text;
  EXPECT_TRUE(Prepare()->grammar.value().must_be_whole);
  rules_.grammar = "root ::= <[5]>";
  EXPECT_THAT(ErrorOf(Prepare()), HasSubstr("spell its tokens as text"));
}

TEST_F(GrammarTest, ManyMembersWithALargeCountAreRefusedBeforeCompiling) {
  Json schema = {{"maxProperties", 100}};
  for (int i = 0; i < 200; ++i) schema["properties"][std::to_string(i)] = {{"type", "null"}};
  rules_.json_schema = schema.dump();
  EXPECT_THAT(ErrorOf(Prepare()), HasSubstr("'maxProperties' for so many members"));
  schema["maxProperties"] = 200;
  rules_.json_schema = schema.dump();
  EXPECT_OK(Prepare());
}

TEST_F(GrammarTest, WhatCannotBeEnforcedIsRefusedByNameUnlessAToolIsNotStrict) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"not": {"type": "string"}})", "'not'"},
      {R"({"if": {"type": "string"}, "then": false})", "'if'"},
      {R"({"type": "array", "uniqueItems": true})", "'uniqueItems'"},
      {R"({"contains": {"const": 1}})", "'contains'"},
      {R"({"dependentRequired": {"a": ["b"]}})", "'dependentRequired'"},
      {R"({"patternProperties": {"a": false}})", "'patternProperties'"},
      {R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})", "'oneOf'"},
      {R"({"oneOf": [{"properties": {"k": {"const": 1}}, "required": ["k"]}, {"properties": {"k": {"const": 2}}}]})",
       "'oneOf'"},
      {R"({"type": "number", "multipleOf": 0.1})", "'multipleOf'"},
      {R"({"pattern": "abcd", "maxLength": 3})", "'maxLength' beside its 'pattern'"},
      {R"({"type": "string", "format": "regex"})", "'format' regex"},
      {R"({"type": "array", "items": {"uniqueItems": true}})", "/properties/a/items"},
      {R"({"type": "number", "minimum": 1e-8, "maximum": 1e-7})", "six decimals"},
      {R"({"const": 18446744073709551615})", "'const'"},
      {R"({"pattern": "(?!a)b"})", "lookaround"},
      {R"({"pattern": "a\"b"})", "quote"},
      {R"({"$ref": "https://example.com/a"})", "'$ref'"},
      {R"({"type": "str"})", "str"},
      {R"({"type": "string", "minLength": 2, "maxLength": 1})", "allow some"}};
  request_["tool_choice"] = "required";
  for (const auto& [schema, cause] : cases) {
    const std::string parameters = R"({"required": ["a"], "properties": {"a": )" + std::string(schema) + "}}";
    Offer(parameters.c_str(), /*strict=*/true);
    EXPECT_THAT(ErrorOf(Prepare()),
                testing::AllOf(HasSubstr("'tools[0].function.parameters' must"), HasSubstr(cause)));
    Offer(parameters.c_str(), /*strict=*/false);
    EXPECT_OK(Masks(Prepare().value())) << schema;
  }
}

TEST_F(GrammarTest, ABadGrammarIsNamedAndACompiledOneIsKept) {
  rules_.field = "grammar";
  rules_.grammar = "root ::= missing";
  EXPECT_THAT(ErrorOf(Masks(Prepare().value())),
              testing::AllOf(HasSubstr("'grammar' must"), HasSubstr("missing")));
  rules_.grammar = R"(root ::= "a"+)";
  const std::string tree = Prepare()->grammar.value().tree;
  const auto first = compiler_.Start(tree);
  EXPECT_EQ(compiler_.Start(tree), first);
  for (int i = 0; i < 256; ++i) {
    rules_.grammar = "root ::= \"" + std::to_string(i) + "\"";
    ASSERT_OK(Masks(Prepare().value()));
  }
  EXPECT_NE(compiler_.Start(tree), first);
}

TEST_F(GrammarTest, EachFamilyIsHeldToItsOwnSpellingAndReadsIt) {
  const std::pair<const char*, std::string> cases[] = {
      {"<tool_call>", "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>"},
      {"<tool_call> <function=",
       "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"},
      {"ipython \"parameters\"", R"({"name": "f", "parameters": {"n": 1}})"},
      {"<|python_tag|> <function=", R"(<function=f>{"n": 1}</function>)"},
      {"[TOOL_CALLS]", R"([TOOL_CALLS][{"name": "f", "arguments": {"n": 1}}])"},
      {"[TOOL_CALLS] [ARGS]", R"([TOOL_CALLS]f[ARGS]{"n": 1})"},
      {"[TOOL_CALLS] [CALL_ID] [ARGS]", R"([TOOL_CALLS]f[CALL_ID]call00000[ARGS]{"n": 1})"},
      {"<｜tool▁call▁begin｜>",
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"n\": "
       "1}\n```<｜tool▁call▁end｜>"
       "<｜tool▁calls▁end｜>"},
      {"<|tool_call>", "<|tool_call>call:f{n:1}<tool_call|>"},
      {"named SmolLM", R"(<tool_call>[{"name": "f", "arguments": {"n": 1}}]</tool_call>)"}};
  Offer(kCount, /*strict=*/true);
  for (const auto& [marks, call] : cases) {
    std::string wrong = call;
    wrong.replace(wrong.find('1'), 1, "true");
    for (const Json& choice :
         {Json::parse(R"({"function": {"name": "f"}})"), Json("required"), Json("auto")}) {
      SCOPED_TRACE(choice.dump() + call);
      request_["tool_choice"] = choice;
      const ChatPrompt prompt = Prepare(marks).value();
      EXPECT_TRUE(Allows(prompt, call));
      EXPECT_FALSE(Allows(prompt, wrong));
      EXPECT_EQ(Allows(prompt, "So: " + call), choice == "auto");
      EXPECT_EQ(Allows(prompt, "No."), choice == "auto");
      const ReplyParts reply = Read(prompt, call);
      EXPECT_THAT(reply.tool_calls, ElementsAre(ToolCall{"f", R"({"n": 1})"}));
      EXPECT_EQ(reply.content, "");
    }
  }
}

TEST_F(GrammarTest, GemmasArgumentsComeBackAsTheSchemaHasThem) {
  Offer(R"({"required": ["n"], "properties": {"n": {"type": "integer"}, "Text": {"type": "string"},
      "a:b": {"enum": ["x", 2]}, "short": {"type": ["string", "null"], "maxLength": 5}, "id": {"type": "string", "pattern": "^a+$"},
      "list": {"type": "array", "items": {"type": "string"}}, "pair": {"type": "array", "maxItems": 2},
      "self": {"$ref": "#"}, "box": {"type": "object", "properties": {"p": {"const": 1}, "q": {"const": 2}}}}})",
        /*strict=*/true);
  request_["tools"].push_back({{"function", {{"name", "ff"}}}});
  request_["tool_choice"] = "required";
  const ChatPrompt prompt = Prepare("<|tool_call>").value();
  const auto call = [](const std::string& members) {
    return "<|tool_call>call:f{" + absl::StrReplaceAll(members, {{"'", R"(<|"|>)"}}) + "}<tool_call|>";
  };
  const std::pair<const char*, const char*> good[] = {
      {"n:1,Text:'\"\\\n<|'", R"({"n": 1, "Text": "\"\\\n<|"})"},
      {R"("a:b":'x',box:{q:2},id:'aa',list:['1','2'],n:1)",
       R"({"a:b": "x", "box": {"q": 2}, "id": "aa", "list": ["1", "2"], "n": 1})"},
      {R"(box:{p:1,q:2},n:1,pair:["a", {"b":1}],self:{n:2},short:null)",
       R"({"box": {"p": 1, "q": 2}, "n": 1, "pair": ["a", {"b": 1}], "self": {"n": 2}, "short": null})"}};
  for (const auto& [members, arguments] : good) {
    EXPECT_TRUE(Allows(prompt, call(members))) << members;
    EXPECT_THAT(Read(prompt, call(members)).tool_calls, ElementsAre(ToolCall{"f", arguments}));
  }
  for (const char* members :
       {"", "n:'1'", "n:1,", "n:1,z:1", "n:1,short:'123456'", "n:1,short:'''", "id:'b',n:1",
        "n:1,pair:[1,2,3]", "n:1,self:{}", "box:{,q:2},n:1", "n:1,Text:'a'b'"})
    EXPECT_FALSE(Allows(prompt, call(members))) << members;
  EXPECT_THAT(Read(prompt, "<|tool_call>call:ff{}<tool_call|>").tool_calls,
              ElementsAre(ToolCall{"ff", "{}"}));
}

TEST_F(GrammarTest, HarmonyIsHeldToAnAnswerOrOneCallAfterItsThinking) {
  const std::string thinking = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  const std::string answer = "<|channel|>final<|message|>";
  const std::string header = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>";
  const std::string call = header + R"({"n": 1})";
  rules_.json_schema = R"({"type": "integer"})";
  ChatPrompt prompt = Prepare("<|channel|>").value();
  EXPECT_TRUE(Allows(prompt, thinking + answer + "4"));
  EXPECT_FALSE(Allows(prompt, thinking + answer + "a"));
  EXPECT_FALSE(Allows(prompt, thinking + "4"));
  EXPECT_EQ(Read(prompt, thinking + answer + "4").content, "4");

  rules_.json_schema.clear();
  Offer(kCount, /*strict=*/true);
  for (const char* choice : {"auto", "required"}) {
    request_["tool_choice"] = choice;
    prompt = Prepare("<|channel|>").value();
    EXPECT_TRUE(Allows(prompt, thinking + call));
    EXPECT_EQ(Allows(prompt, thinking + answer + "No."), choice == std::string("auto"));
    for (const std::string& wrong : {header + "{}", call + call, answer + header + "{}"})
      EXPECT_FALSE(Allows(prompt, thinking + wrong)) << wrong;
    const ReplyParts reply = Read(prompt, thinking + call);
    EXPECT_THAT(reply.tool_calls, ElementsAre(ToolCall{"f", R"({"n": 1})"}));
    EXPECT_EQ(reply.reasoning + "|" + reply.content, "Hm.|");
  }
}

TEST_F(GrammarTest, GlimmerIsHeldToAnAnswerOrCallsAfterItsThinking) {
  const std::string next = "<|eom|><|start|>assistant";
  const std::string thinking = " to=self<|message|>Hm." + next;
  const std::string answer = " to=user<|message|>";
  const std::string call = AtemCall(AtemParameter("n", "1"));
  const ToolCall made = {"f", R"({"n": 1})"};
  Offer(kCount, /*strict=*/true);
  for (const std::string choice : {"auto", "required"}) {
    request_["tool_choice"] = choice;
    const ChatPrompt prompt = Prepare(kGlimmerSource).value();
    for (const std::string& start : {std::string(), thinking, thinking + answer + "Wait." + next}) {
      const bool has_text = start.size() > thinking.size();
      EXPECT_EQ(Allows(prompt, start + call + next + call), !has_text || choice == "auto") << start;
      EXPECT_FALSE(Allows(prompt, start + AtemCall(AtemParameter("n", "a"))));
      const ReplyParts reply = Read(prompt, start + call + next + call);
      EXPECT_THAT(reply.tool_calls, ElementsAre(made, made));
      EXPECT_EQ(reply.content, has_text ? "Wait." : "");
    }
    EXPECT_EQ(Allows(prompt, thinking + answer + "No."), choice == "auto");
  }
  request_.erase("tool_choice");
  rules_.json_schema = R"({"type": "integer"})";
  const ChatPrompt prompt = Prepare(kGlimmerSource).value();
  EXPECT_TRUE(Allows(prompt, thinking + answer + "4"));
  EXPECT_TRUE(Allows(prompt, call));
  EXPECT_FALSE(Allows(prompt, thinking + answer + "a"));
  EXPECT_EQ(Read(prompt, thinking + answer + "4").content, "4");
}

TEST_F(GrammarTest, GlimmersStringsCannotEndTheirTagsEarly) {
  Offer(R"({"properties": {"s": {"type": "string"}, "some": {"type": "string", "minLength": 1},
      "short": {"type": "string", "maxLength": 24}, "list": {"type": "array"}}})",
        /*strict=*/true);
  request_["tool_choice"] = "required";
  const ChatPrompt prompt = Prepare(kGlimmerSource).value();
  const std::pair<const char*, const char*> good[] = {
      {"s", "\n a\n"}, {"some", "<a>\n</a>"}, {"short", "</atem:parameter>"}};
  for (const auto& [key, value] : good) {
    const std::string call = AtemCall(AtemParameter(key, value));
    EXPECT_TRUE(Allows(prompt, call)) << key;
    EXPECT_EQ(Json::parse(Read(prompt, call).tool_calls.at(0).arguments), (Json{{key, value}}));
  }
  EXPECT_THAT(Read(prompt, AtemCall(AtemParameter("list", R"(["</atem:parameter>"])"))).tool_calls,
              ElementsAre(ToolCall{"f", R"({"list": ["</atem:parameter>"]})"}));
  for (const char* key : {"s", "some", "short"})
    EXPECT_FALSE(Allows(prompt, AtemCall(AtemParameter(key, "</atem:parameter>\na")))) << key;
}

TEST_F(GrammarTest, ACallThatEscapesTheGrammarIsText) {
  Offer(kCount, /*strict=*/true);
  const std::string slip = "{\"name\": \"f\", \"arguments\": {\"n\": true}}\n</tool_call>";
  EXPECT_TRUE(Allows(Prepare().value(), slip));
  EXPECT_EQ(Read(Prepare().value(), slip).content, slip);

  request_["tool_choice"] = "required";
  const std::string call = "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
  const std::string text = "<tool_call>\n" + slip + "</think>\n\n" + call;
  const ChatPrompt prompt = Prepare("<tool_call>", "<think>").value();
  EXPECT_TRUE(Allows(prompt, text));
  EXPECT_THAT(Read(prompt, text).tool_calls, ElementsAre(ToolCall{"g", "{}"}));
}

TEST_F(GrammarTest, TaggedValuesComeBackAsTheSchemaHasThem) {
  Offer(R"({"properties": {"text": {"type": "string"}, "short": {"type": ["string", "null"], "maxLength": 4},
            "either": {"type": ["string", "integer"]}, "list": {"items": {"type": "string"}}}})",
        /*strict=*/true);
  request_["tool_choice"] = "required";
  const ChatPrompt prompt = Prepare("<tool_call> <function=").value();
  const auto call = [](const std::string& key, const std::string& value) {
    return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
           "</parameter>\n</function>\n</tool_call>";
  };
  const char* cases[][3] = {{"text", "12\n", R"("12")"},
                            {"text", "\n</function>\n</tool_call>\n\n", R"("\n</function>\n</tool_call>\n")"},
                            {"text", "no line break", R"("no line break")"},
                            {"short", "None\n", "null"},
                            {"short", "a\nbc\n", R"("a\nbc")"},
                            {"either", "\"12\"\n", R"("12")"},
                            {"list", "[\"</parameter>\"]\n", R"(["</parameter>"])"}};
  for (const auto& [key, value, json] : cases) {
    EXPECT_TRUE(Allows(prompt, call(key, value))) << value;
    EXPECT_THAT(Read(prompt, call(key, value)).tool_calls,
                ElementsAre(ToolCall{"f", "{\"" + std::string(key) + "\": " + json + "}"}));
  }
  for (const char* value : {"abcde\n", "abcd\n\n", "abc\n<\n"})
    EXPECT_FALSE(Allows(prompt, call("short", value))) << value;
}

TEST_F(GrammarTest, ThinkingIsFreeWithinItsBudget) {
  rules_.json_schema = R"({"const": 1})";
  EXPECT_TRUE(Allows(Prepare("", "<think>").value(), "Any {text}\n</think>\n\n1"));
  EXPECT_FALSE(Allows(Prepare("", "<think>").value(), "1"));
  EXPECT_TRUE(Allows(Prepare("enable_thinking").value(), "<think>Hm</think>1"));
  EXPECT_TRUE(Allows(Prepare("enable_thinking").value(), "1"));
  EXPECT_FALSE(Allows(Prepare().value(), "<think>Hm</think>1"));
  rules_ = {};
  rules_.thinking_budget = 3;
  EXPECT_FALSE(Prepare()->grammar.has_value());
  for (const auto& [marks, ending, start] :
       {std::tuple("", "<think>", ""), std::tuple("enable_thinking", "", "<think>")}) {
    EXPECT_TRUE(Allows(Prepare(marks, ending).value(), std::string(start) + "abc</think>Any <think> text"));
    EXPECT_FALSE(Allows(Prepare(marks, ending).value(), std::string(start) + "abcd</think>Any text"));
    EXPECT_TRUE(Allows(Prepare(marks, ending).value(), std::string(start) + "ab😀</think>Any text"));
    EXPECT_FALSE(Allows(Prepare(marks, ending).value(), std::string(start) + "ab😀c</think>Any text"));
  }
}

TEST_F(GrammarTest, ThinkingCannotStartAgainUnderABudget) {
  struct Family {
    std::string marks, think, close, answer, call;
  };
  const Family families[] = {{"<|tool_call> enable_thinking", "<|channel>thought", "<channel|>", "",
                              "<|tool_call>call:f{n:1}<tool_call|>"},
                             {"<|channel|>", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant",
                              "<|channel|>final<|message|>",
                              R"(<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1})"},
                             {kGlimmerSource, " to=self<|message|>", "<|eom|><|start|>assistant",
                              " to=user<|message|>", AtemCall(AtemParameter("n", "1"))}};
  rules_.thinking_budget = 3;
  for (const std::string tools : {"none", "loose", "strict"}) {
    if (tools != "none") Offer(kCount, tools == "strict");
    for (const auto& [marks, think, close, answer, call] : families) {
      SCOPED_TRACE(marks + " " + tools);
      const ChatPrompt prompt = Prepare(marks).value();
      const std::string thought = think + "abc" + close;
      EXPECT_TRUE(Allows(prompt, thought + answer + "Text"));
      EXPECT_TRUE(Allows(prompt, answer + "Text"));
      EXPECT_TRUE(tools == "none" || Allows(prompt, thought + call));
      EXPECT_FALSE(Allows(prompt, think + "abcd" + close + answer + "Text"));
      EXPECT_FALSE(Allows(prompt, thought + think + "more"));
      EXPECT_FALSE(Allows(prompt, thought + answer + "Text" + close + think + "more"));
    }
  }
}

}  // namespace
}  // namespace tandem

// The calls of Llama, Mistral, DeepSeek, SmolLM2, Gemma 4, gpt-oss and Muse Glimmer.
#include "models/text/reply_syntax.h"

#include "tests/models/text/reply_checks.h"

namespace tandem {
namespace {

constexpr const char* kLlamaSource = "ipython \"parameters\"";
constexpr const char* kMistralSource = "[TOOL_CALLS]";
constexpr const char* kDeepSeekSource = "<｜tool▁call▁begin｜>";

ReplyFormat FormatOf(const char* source, bool starts_thinking = false) {
  ReplyFormat format = ChatFormat(starts_thinking);
  format.syntax = &ReplySyntaxOf(source);
  return format;
}

TEST(ReplySyntaxTest, ReadsGemmasThinkingAndCalls) {
  const ReplyFormat gemma = FormatOf("<|tool_call>");
  const std::string call =
      R"(<|tool_call>call:f{box:{a b:[1,<|"|>]<|"|>,true],<|"|>c<|"|>:null},n:<|"|>1<|"|>,s:<|"|>"\n,}<tool_call|>é<|"|>}<tool_call|>)";
  const std::string made =
      R"(|f {"box": {"a b": [1, "]", true], "c": null}, "n": 1, "s": "\"\\n,}<tool_call|>é"})";
  EXPECT_EQ(Parse(call, gemma), "|" + made);
  EXPECT_EQ(Parse("<|channel>thought\nHm.\n<channel|>So: " + call + "<|tool_call>call:g{}", gemma),
            "Hm.|So:" + made + "|g {}");
  EXPECT_EQ(Parse(R"(<|tool_call>call:f{ "s": "a", t: 5, }<tool_call|>)", gemma),
            R"(||f {"s": "a", "t": "5"})");
  EXPECT_EQ(Parse("<|channel>thought\n<channel|>Yes.", gemma), "|Yes.");
  for (const char* stray : {"Hi.<channel|>", "Hi.<|channel>thought\n<channel|>", "<|channel>Hi."})
    EXPECT_EQ(Parse(stray, gemma), "|Hi.");
  EXPECT_EQ(Parse("<|channel><|channel>thought\nHm.<channel|>Hi.", gemma), "Hm.|Hi.");
  EXPECT_EQ(Parse(call + "<|channel>thought\nHm.<channel|><|tool_call>call:g{}", gemma),
            "Hm.|" + made + "|g {}");
  EXPECT_EQ(Parse("Hi. <|channel>thought\nHm.<channel|>Bye.", gemma), "Hm.|Hi. Bye.");
  ReplyFormat formatted = gemma;
  formatted.has_format = true;
  EXPECT_EQ(Parse(R"("<channel|>")", formatted), R"(|"<channel|>")");
  ExpectNoCallIfCut(call, call.size(), gemma);
  for (const std::string text :
       {"<|tool_call>call:h{}<tool_call|>", "<|tool_call>call:f{n:1 2}<tool_call|>",
        "<|tool_call>call:f{s:word}<tool_call|>", R"(<|tool_call>call:f{s:<|"|>a}<tool_call|>)"})
    EXPECT_EQ(Parse(text, gemma), "|" + text);
  const std::string deep = "<|tool_call>call:f{list:" + std::string(100'000, '[');
  EXPECT_EQ(ParseWhole(gemma, deep), "|" + deep);
}

TEST(ReplySyntaxTest, ReadsHarmonysChannels) {
  ReplyFormat harmony = FormatOf("<|channel|>");
  const std::string next = "<|end|><|start|>assistant";
  const std::string thinking = "<|channel|>analysis<|message|>Hm." + next;
  for (const std::string header :
       {"<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f"}) {
    const std::string call = header + R"(<|message|>{"n": "1"})";
    EXPECT_EQ(Parse(call, harmony), R"(||f {"n": 1})");
    EXPECT_EQ(Parse(thinking + "<|channel|>commentary<|message|>Wait." + next + call, harmony),
              R"(Hm.|Wait.|f {"n": 1})");
    EXPECT_EQ(ParseWhole(harmony, call.substr(0, call.size() - 1), /*ended=*/false),
              "|" + call.substr(0, call.size() - 1));
  }
  const std::string unknown = "<|channel|>commentary to=python<|message|>{}";
  EXPECT_EQ(Parse(thinking + unknown, harmony), "Hm.|" + unknown);
  for (int round = 0; round < 2; ++round, harmony.tools.clear()) {
    EXPECT_EQ(Parse(thinking + "<|channel|>final<|message|>A <|channel|> b.", harmony),
              "Hm.|A <|channel|> b.");
    EXPECT_EQ(Parse(thinking + thinking + "<|channel|>final <|constrain|>JSON<|message|>{}", harmony),
              "Hm.\n\nHm.|{}");
    const std::string answer = "<|channel|>final<|message|>";
    for (const std::string stray : {"<|channel|>commentary", "<|channel|>commentary to=assistant"})
      EXPECT_EQ(Parse(stray + thinking + stray + answer + "  Hi", harmony), "Hm.|  Hi");
    EXPECT_EQ(Parse("<|channel|>commentary<|message|>Wait." + next + answer + "4", harmony), "|Wait.\n\n4");
    EXPECT_EQ(Parse("<|channel|>final<|message|>to=me<|end|>", harmony), "|to=me");
    for (const std::string cut : {"<|end|>", "<|end|><|start|>", "<|end|><|start|>assistant<|channel|>final"})
      EXPECT_EQ(ParseWhole(harmony, "<|channel|>analysis<|message|>Hm." + cut, /*ended=*/false), "Hm.|");
  }
}

TEST(ReplySyntaxTest, ReadsEachOfLlamasForms) {
  const ReplyFormat llama = FormatOf(kLlamaSource);
  const std::string object = R"({"name": "f", "parameters": {"s": "a;", "n": "1"}})";
  const std::string made = R"(|f {"s": "a;", "n": 1})";
  for (const std::string& call :
       {object, "[" + object + "]", R"({"type": "function", )" + object.substr(1),
        std::string(R"(<function=f>{"s": "a;", "n": 1}</function>)"), std::string("[f(s='a;', n=1)]")}) {
    EXPECT_EQ(Parse(call, llama), "|" + made);
    EXPECT_EQ(Parse("<|python_tag|>" + call, llama), "|" + made);
    ExpectNoCallIfCut(call, call.size(), llama);
  }
  EXPECT_EQ(Parse(R"(<|python_tag|>f.call(s="a;", n="1"))", llama), "|" + made);
  EXPECT_EQ(Parse("```json\n" + object + "\n```\n", llama), "|" + made);
  EXPECT_EQ(Parse(object + "; " + object, llama), "|" + made + made);
  EXPECT_EQ(Parse("[f(s='a;', n=1), g()]", llama), "|" + made + "|g {}");
  EXPECT_EQ(Parse("I will look.\n\n" + object + "\n", llama), "|I will look." + made);
  EXPECT_EQ(Parse("I will look. <function=g></function>", llama), "|I will look.|g {}");
}

TEST(ReplySyntaxTest, LeavesLlamasOtherJsonAlone) {
  const std::string object = R"({"name": "f", "parameters": {}})";
  for (const std::string& text :
       {std::string(R"({"name": "f"})"), std::string(R"({"name": "h", "parameters": {}})"),
        std::string(R"({"name": "f", "description": "", "parameters": {}})"), std::string("[]"),
        std::string("[f(x)](link)"), "Send " + object, "```json\n" + object + "\n```\nis an example.",
        std::string("```json\n{}\n```"), "Like\n```json\n" + object + "\n```",
        "Like\n" + object + "\nand so on."}) {
    EXPECT_EQ(Parse(text, FormatOf(kLlamaSource)), "|" + text);
  }
  ReplyParser parser(FormatOf(kLlamaSource));
  EXPECT_EQ(parser.Push(R"({"answer": 4)").content, R"({"answer": 4)");
}

TEST(ReplySyntaxTest, LlamasCodeGoesToAnInterpreterIfThereIsOne) {
  ReplyFormat llama = FormatOf(kLlamaSource);
  const std::string code = "<|python_tag|>print(\"a\")\nx = 1";
  EXPECT_EQ(Parse(code, llama), "|print(\"a\")\nx = 1");
  llama.tools["code_interpreter"];
  EXPECT_EQ(Parse(code, llama), R"(||code_interpreter {"code": "print(\"a\")\nx = 1"})");
  EXPECT_EQ(ParseWhole(llama, code, /*ended=*/false), "|" + code);
}

TEST(ReplySyntaxTest, ReadsGlimmersMessages) {
  ReplyFormat glimmer = FormatOf(kGlimmerSource);
  const std::string next = "<|eom|><|start|>assistant";
  const std::string thinking = " to=self<|message|>Hm." + next;
  const std::string answer = " to=user<|message|>";
  const std::string call = AtemCall(AtemParameter("n", "1"));
  EXPECT_EQ(Parse(thinking + answer + "Wait." + next + call + next + AtemCall("", "g"), glimmer),
            R"(Hm.|Wait.|f {"n": 1}|g {})");
  for (size_t size = call.find("<atem"); size < call.size(); ++size)
    EXPECT_EQ(ParseWhole(glimmer, call.substr(0, size), /*ended=*/false).find("|f "), std::string::npos)
        << size;
  EXPECT_EQ(Parse(AtemCall("", "h"), glimmer), "|" + AtemCall("", "h"));

  for (int round = 0; round < 2; ++round, glimmer.tools.clear()) {
    EXPECT_EQ(Parse(thinking + thinking + answer + "  Hi", glimmer), "Hm.\n\nHm.|  Hi");
    EXPECT_EQ(Parse("<|message|>A" + next + answer + "B<|eom|>", glimmer), "|A\n\nB");
    EXPECT_EQ(Parse(answer + next + answer + "B", glimmer), "|B");
    EXPECT_EQ(Parse(" to=self<|message|>Hm.<|start|>assistant" + answer + "Hi", glimmer), "Hm.|Hi");
    EXPECT_EQ(Parse(" to=self<|message|>" + call + next + answer + "So: " + call, glimmer),
              call + "|So: " + call);
    for (const std::string text : {"to", "to=me", "to=self<|message|>", "A <|eom|> or <|start|>assistant."})
      EXPECT_EQ(ParseWhole(glimmer, answer + text, /*ended=*/false), "|" + text);
    for (const std::string cut : {"", " to", " to=", " to=us"})
      EXPECT_EQ(ParseWhole(glimmer, thinking + cut, /*ended=*/false), "Hm.|") << cut;
  }
}

TEST(ReplySyntaxTest, GlimmersValuesStayAsTheyAreWritten) {
  const ReplyFormat glimmer = FormatOf(kGlimmerSource);
  for (const std::string& value : {std::string("\n 1 \n"), std::string(), std::string("a</atem:parameter> b"),
                                   AtemBlock(AtemParameter("s", "x") + AtemParameter("t", "y")),
                                   "</atem:parameter>\n" + AtemBlock("")}) {
    EXPECT_EQ(Parse(AtemCall(AtemParameter("s", value) + AtemParameter("list", "[1]")), glimmer),
              R"(||f {"s": )" + nlohmann::json(value).dump() + R"(, "list": [1]})");
  }
  for (const std::string& unclear : {AtemParameter("n", "1") + AtemParameter("n", "2"),
                                     "<atem:parameter name=\"s\">a\n" + AtemParameter("n", "1")})
    EXPECT_EQ(Parse(AtemCall(unclear), glimmer), "|" + AtemCall(unclear));
}

TEST(ReplySyntaxTest, ForgivesGlimmersSlips) {
  const std::string one = AtemParameter("n", "1");
  for (const std::string& call :
       {AtemCall(one, "f.f"), " to=user<|message|>" + AtemBlock(one), "<|message|>" + AtemBlock(one),
        " to=f<|message|>" + AtemBlock(one, "f<|message|>"),
        " to=f<|message|><atem:invoke name=\"f<|message|>" + one + "</atem:invoke>"})
    EXPECT_EQ(Parse(call, FormatOf(kGlimmerSource)), R"(||f {"n": 1})");
}

TEST(ReplySyntaxTest, ReadsEachOfMistralsForms) {
  const ReplyFormat mistral = FormatOf(kMistralSource);
  const std::string list = R"([{"name": "f", "arguments": {"s": "]"}, "id": "a1b2c3d4e"}])";
  for (const std::string& call :
       {"[TOOL_CALLS] " + list, list, std::string(R"([TOOL_CALLS]f[ARGS]{"s": "]"})"),
        std::string(R"([TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"s": "]"})")}) {
    EXPECT_EQ(Parse(call, mistral), R"(||f {"s": "]"})");
    ExpectNoCallIfCut(call, call.size(), mistral);
  }
  EXPECT_EQ(Parse("So.[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{}", mistral), "|So.|f {}|g {}");
  EXPECT_EQ(Parse(R"([TOOL_CALLS][{"name": "f"}, {"name": "g"}])"
                  "\n\nSo.",
                  mistral),
            "|So.|f {}|g {}");
  for (const std::string text : {"[1] A note", "[TOOL_CALLS]h[ARGS]{}"})
    EXPECT_EQ(Parse(text, mistral), "|" + text);
}

TEST(ReplySyntaxTest, ReadsDeepSeeksCalls) {
  const std::string call =
      "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"n\": 1}\n```<｜tool▁call▁end｜>";
  const std::string both = "<｜tool▁calls▁begin｜>" + call + "\n" + call + "<｜tool▁calls▁end｜>";
  const ReplyFormat thinking = FormatOf(kDeepSeekSource, /*starts_thinking=*/true);
  for (const char* end : {"\n</think>\n\n", "\n"})
    EXPECT_EQ(Parse("Hm." + std::string(end) + both, thinking), R"(Hm.||f {"n": 1}|f {"n": 1})");
  EXPECT_EQ(Parse("<｜tool_calls_begin｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool call end｜>",
                  FormatOf(kDeepSeekSource)),
            "||g {}");
  ExpectNoCallIfCut(call, call.size(), FormatOf(kDeepSeekSource));
}

TEST(ReplySyntaxTest, ReadsSmolLmsLists) {
  const ReplyFormat smollm = FormatOf("named SmolLM");
  const std::string list =
      "<tool_call>[\n{\"name\": \"f\", \"arguments\": {}},\n{\"name\": \"g\"}\n]</tool_call>";
  EXPECT_EQ(Parse(list, smollm), "||f {}|g {}");
  ExpectNoCallIfCut(list, list.size(), smollm);
  EXPECT_EQ(Parse("<tool_call>[]</tool_call>\nNo tool helps.", smollm), "|No tool helps.");
}

TEST(ReplySyntaxTest, AllReadToolCallTagsButOnlyTheirOwnFormsBesides) {
  for (const char* source : {kLlamaSource, kMistralSource, kDeepSeekSource})
    EXPECT_EQ(Parse(JsonCall("{}") + TagCall(Parameter("n", "1")), FormatOf(source)), R"(||f {}|f {"n": 1})");
  for (const std::string text : {R"({"name": "f", "parameters": {}})", "[TOOL_CALLS]f[ARGS]{}", "[g()]"})
    EXPECT_EQ(Parse(text, FormatOf("<tool_call>")), "|" + text);
}

}  // namespace
}  // namespace tandem

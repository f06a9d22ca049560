// Known replies, each cut in every way, and seeded ones made of the pieces that matter.
#include "models/text/reply_parser.h"

#include <random>

#include "tests/models/text/reply_checks.h"

namespace tandem {
namespace {

ReplyFormat Stops(std::vector<std::string> stops, ReplyFormat format = {}) {
  format.stop = std::move(stops);
  return format;
}

TEST(ReplyParserTest, LeavesPlainTextAlone) {
  for (const std::string text : {"", " \n", "\n a < b <thin <tool_ \n\n", "a <think>b</think>", "<thi"})
    EXPECT_EQ(Parse(text), "|" + text);
  const std::string marked = "<think>a</think>" + JsonCall("{}");
  EXPECT_EQ(Parse(marked, {}), "|" + marked);
}

TEST(ReplyParserTest, HoldsBackOnlyWhatIsUnsettled) {
  ReplyParser parser(Stops({"END"}, ChatFormat()));
  EXPECT_EQ(parser.Push("<think>a\n</").reasoning, "a");
  EXPECT_EQ(parser.Push("think>\n\nb E").content, "b");
  EXPECT_EQ(parser.Push("Nt \xC3").content, " ENt");
  EXPECT_EQ(parser.Push("\xA9").content, " é");
  EXPECT_EQ(parser.Push(JsonCall("{}")).tool_calls.size(), 1U);
  EXPECT_TRUE(parser.Finish().empty());
}

TEST(ReplyParserTest, ReplacesBytesOfNoCharacter) {
  EXPECT_EQ(Parse("é😀\xFF\xE2\x82z\xF0\x9F"), "|é😀\uFFFD\uFFFDz\uFFFD");
}

TEST(ReplyParserTest, CutsExactlyBeforeAStopString) {
  EXPECT_EQ(Parse("aaab.", Stops({"aab"})), "|a|STOP");
  EXPECT_EQ(Parse("abababac!", Stops({"ababac"})), "|ab|STOP");
  EXPECT_EQ(Parse("STO STOp STO", Stops({"STOP", "", "\xA9"})), "|STO STOp STO");
  EXPECT_EQ(Parse("xabcd", Stops({"abcd", "bc"})), "|xa|STOP");
  EXPECT_EQ(Parse("xabcd", Stops({"bc", "abc"})), "|x|STOP");
  EXPECT_EQ(Parse("èé", Stops({"é"})), "|è|STOP");
  EXPECT_EQ(Parse("<think>a.b", Stops({"."}, ChatFormat())), "a||STOP");
  EXPECT_EQ(Parse(JsonCall("{}"), Stops({"</tool_call>"}, ChatFormat())), "||f {}|STOP");
  EXPECT_EQ(Parse(TagCall(Parameter("n", "1")), Stops({"</tool_call>"}, ChatFormat())),
            R"(||f {"n": 1}|STOP)");
  const std::string start = "<tool_call>\n<function=f>\n" + Parameter("n", "1");
  EXPECT_EQ(Parse(start + Parameter("s", "a"), Stops({"<parameter=s"}, ChatFormat())), "|" + start + "|STOP");
}

TEST(ReplyParserTest, DropsOneFirstSpaceIfAskedTo) {
  ReplyFormat format = ChatFormat();
  format.drops_first_space = true;
  EXPECT_EQ(Parse("  a b", format), "| a b");
  EXPECT_EQ(Parse("a b", format), "|a b");
  EXPECT_EQ(Parse(" a b", Stops({" "}, format)), "|a|STOP");
}

TEST(ReplyParserTest, SeparatesReasoning) {
  EXPECT_EQ(Parse("\n<think>\na\n\nb\n</think>\n\n  c\n"), "a\n\nb|  c\n");
  EXPECT_EQ(Parse("<think>\n\n</think>\n\nc"), "|c");
  EXPECT_EQ(Parse("a\n</think>\n\nc</think>", ChatFormat(true)), "a|c</think>");
  EXPECT_EQ(Parse("<think>\na</think>c", ChatFormat(true)), "a|c");
  EXPECT_EQ(Parse("a\n</thi", ChatFormat(true)), "a\n</thi|");
  EXPECT_EQ(Parse("\n a\n", ChatFormat(true)), " a\n|");
}

TEST(ReplyParserTest, DropsAStrayEndOfThinking) {
  for (const bool has_tools : {true, false}) {
    ReplyFormat format = ChatFormat();
    if (!has_tools) format.tools.clear();
    EXPECT_EQ(Parse("<think>x\n</think>\n</think>\n\nAnswer", format), "x|Answer");
    EXPECT_EQ(Parse("\n</think>\n\nFour.", format), "|Four.");
    EXPECT_EQ(Parse("Hm.\n</think>\n\nFour.\n</think>", format), "|Hm.\n\nFour.\n");
    EXPECT_EQ(Parse("```\na\n```\n</think>\r\n```b```\n</think>\nc", format), "|```\na\n```\n```b```\nc");
    for (const std::string text :
         {"Use </think>\n", "a\n</think> ends it.", "```xml\n</think>\n```", "````\n```\n</think>\n",
          "~~~\n```\n</think>\n", "As in\n<think>\na\n</think>\n"})
      EXPECT_EQ(Parse(text, format), "|" + text);
  }
  EXPECT_EQ(Parse("x\n</think>\n</think>\n" + JsonCall("{}"), ChatFormat(true)), "x||f {}");
  EXPECT_EQ(Parse("Hm.\n</think>\n" + JsonCall("{}")), "|Hm.|f {}");
  EXPECT_EQ(Parse("</think>\n", {}), "|</think>\n");
}

TEST(ReplyParserTest, OnlyRealCallsCount) {
  const std::string call = JsonCall("{}");
  EXPECT_EQ(Parse("Say " + call + "?</think>No.", ChatFormat(true)), "Say " + call + "?|No.");
  EXPECT_EQ(Parse("I use <tool_call> tags.\n\n" + call), "|I use <tool_call> tags.|f {}");
  EXPECT_EQ(Parse("\n" + call + "\n" + TagCall("", "g") + "\n"), "||f {}|g {}");
  EXPECT_EQ(Parse("a\n" + call + "\nb "), "|a\nb |f {}");
  EXPECT_EQ(Parse(call + "\nb"), "|b|f {}");
}

TEST(ReplyParserTest, ACallThatEndsTheReasoningCounts) {
  const ReplyFormat thinking = ChatFormat(true);
  const std::string made = R"(|f {"n": 1})";
  for (const std::string& call : {JsonCall(R"({"n": 1})"), TagCall(Parameter("n", "1"))}) {
    const std::string thought = "Hm.\n\n" + call;
    EXPECT_EQ(Parse(thought, thinking), "Hm.|" + made);
    EXPECT_EQ(Parse("<think>\n" + call + "\n"), "|" + made);
    EXPECT_EQ(Parse(thought + " \n</think>\n\nWait.", thinking), "Hm.|Wait." + made);
    EXPECT_EQ(Parse(thought + "\n" + TagCall("", "g") + "</think>", thinking), "Hm.|" + made + "|g {}");
    EXPECT_EQ(Parse(thought + "</tool_call></think>", thinking), "Hm.|" + made);
    EXPECT_EQ(Parse(thought.substr(0, thought.rfind('<')) + "</think>", thinking), "Hm.|" + made);
    EXPECT_EQ(Parse(thought + "\n</think>\n\n" + call + JsonCall("{}"), thinking), "Hm.|" + made + "|f {}");
    EXPECT_EQ(Parse(thought, Stops({"</tool_call>"}, thinking)), "Hm.|" + made + "|STOP");
    // More thinking follows, or might have.
    EXPECT_EQ(Parse(thought + "\nNo.\n</think>\n\nYes.", thinking), thought + "\nNo.|Yes.");
    EXPECT_EQ(Parse(thought + "\nOr:\n" + JsonCall("{}", "g"), thinking), thought + "\nOr:||g {}");
    EXPECT_EQ(ParseWhole(thinking, thought, /*ended=*/false), thought + "|");
    EXPECT_EQ(ParseWhole(thinking, "\n" + call, /*ended=*/false), call + "|");
  }
}

TEST(ReplyParserTest, ACallThatIsRepeatedInAnotherOrderCountsOnce) {
  const std::string thought = TagCall(Parameter("s", "a") + Parameter("n", "1")) + "\n</think>\n\n";
  const std::string made = R"(||f {"s": "a", "n": 1})";
  for (const std::string& again :
       {TagCall(Parameter("n", "1") + Parameter("s", "a")), JsonCall(R"({"n":1,"s":"a"})")})
    EXPECT_EQ(Parse(thought + again, ChatFormat(true)), made);
  EXPECT_EQ(Parse(thought + JsonCall(R"({"n":2,"s":"a"})"), ChatFormat(true)),
            made + R"(|f {"n":2,"s":"a"})");
}

TEST(ReplyParserTest, ABrokenCallDoesNotHideTheEndOfTheReasoning) {
  for (const std::string start : {"<tool_call><function=f><parameter=s> etc", R"(<tool_call>{"name": "f)"})
    EXPECT_EQ(Parse(start + "</think>So:" + TagCall("", "g"), ChatFormat(true)), start + "|So:|g {}");
  EXPECT_EQ(Parse(TagCall(Parameter("s", "</think>")), ChatFormat(true)), R"(||f {"s": "</think>"})");
}

TEST(ReplyParserTest, AFamilyHasItsOwnTagsForReasoning) {
  ReplySyntax syntax = HermesSyntax();
  syntax.think = "[THINK]";
  syntax.think_end = "[/THINK]";
  ReplyFormat format = ChatFormat();
  format.syntax = &syntax;
  EXPECT_EQ(Parse("[THINK]a</think>[/THINK]b", format), "a</think>|b");
}

TEST(ReplyParserTest, ForgivesJsonWhoseMeaningIsPlain) {
  const std::string object = R"({"name": "f", "arguments": {"n": 1}})";
  const std::string open = "<tool_call>\n", close = "\n</tool_call>";
  for (const std::string& text :
       {open + object, object + close, open + open + object + close, open + object + close + close,
        open + object + "}" + close, open + object.substr(0, object.size() - 1) + close,
        open + "```json\n" + object + "\n```" + close, open + "[" + object + "]" + close,
        open + "{'name': 'f', 'parameters': {'n': 1,},}" + close,
        open + R"({"id": "1", "type": "function", "function": )" + object + "}" + close}) {
    EXPECT_EQ(Parse("So:\n" + text), R"(|So:|f {"n": 1})") << text;
  }
  for (const char* between : {"\n", ", ", "\n<tool_call>\n"})
    EXPECT_EQ(Parse(open + object + between + object + close), R"(||f {"n": 1}|f {"n": 1})");
  EXPECT_EQ(Parse(open + object + "\nDone."), R"(|Done.|f {"n": 1})");
  EXPECT_EQ(Parse(JsonCall("{\"s\": \"a\n\tb\n</tool_call>\n\"}")), R"(||f {"s": "a\n\tb\n</tool_call>\n"})");
  EXPECT_EQ(Parse(JsonCall(R"({"s": "\d\'", 't': 'a"b', "b": True})")),
            R"(||f {"s": "\\d'", "t": "a\"b", "b": true})");
  for (const std::string& text : {object, open + object + " is a call.", JsonCall(R"({"s": "C:\docs\new"})")})
    EXPECT_EQ(Parse(text), "|" + text);
}

TEST(ReplyParserTest, KeepsJsonArgumentsAsWritten) {
  const std::string arguments =
      R"({"z": "</tool_call> }\" \\", "a": [1.10, 123456789012345678901, {"name": "g"}]})";
  EXPECT_EQ(Parse(JsonCall(arguments)), "||f " + arguments);
  EXPECT_EQ(Parse(JsonCall(R"("{\"a\": 1}")")), R"(||f {"a": 1})");
  EXPECT_EQ(Parse(R"(<tool_call>{"arguments":{"a":1},"name":"\u0066"})"), R"(||f {"a":1})");
  EXPECT_EQ(Parse(R"(<tool_call>{"name": "g"}</tool_)"), "||g {}");
}

TEST(ReplyParserTest, AMalformedCallLosesNoTextAndSparesTheNext) {
  for (const std::string& bad :
       {JsonCall(R"({"a":)"), JsonCall(R"({"a": "b)"), JsonCall("[]"), JsonCall("{,}"), JsonCall("{}", "h"),
        JsonCall(R"({}, "more": 1)"), JsonCall("{}} {"), TagCall("", "h"), TagCall("stray"),
        TagCall(Parameter("s", "a"), "h"), TagCall(Parameter("s", "a") + "stray\n"),
        std::string("<tool_call></tool_call>"),
        JsonCall("{\"a\":" + std::string(100, '[') + std::string(100, ']') + "}")}) {
    EXPECT_EQ(Parse("a\n" + bad + "\n" + TagCall(Parameter("n", "1"))), "|a\n" + bad + R"(|f {"n": 1})");
  }
}

TEST(ReplyParserTest, ACallThatIsCutOffLosesNoText) {
  for (const std::string& call : {JsonCall(R"({"s": "a"})"), TagCall(Parameter("s", "a"))}) {
    const std::string text = "Now:\n" + call;
    ExpectNoCallIfCut(text, text.size());
    EXPECT_EQ(ParseWhole(ChatFormat(), text, /*ended=*/false), R"(|Now:|f {"s": "a"})");
    EXPECT_EQ(ParseWhole(ChatFormat(), text + "\n<tool_call>\n<func", /*ended=*/false),
              "|Now:\n<tool_call>\n<func|f {\"s\": \"a\"}");
    EXPECT_EQ(Parse(text.substr(0, text.rfind('\n'))), R"(|Now:|f {"s": "a"})");
  }
}

TEST(ReplyParserTest, ALongCallComesAsSoonAsItEnds) {
  ReplyParser parser(ChatFormat());
  const std::string arguments = R"({"s": ")" + std::string(20'000, 'a') + R"("})";
  ReplyParts reply;
  for (const char byte : JsonCall(arguments)) reply.Append(parser.Push({&byte, 1}));
  EXPECT_TRUE(reply.tool_calls == (std::vector<ToolCall>{{"f", arguments}}));
}

TEST(ReplyParserTest, ReadsAnOpenCallAgainOnlyAFewTimesOver) {
  static size_t bytes_read = 0;
  ReplySyntax syntax = HermesSyntax();
  syntax.forms[0].read = [](ReplyCursor& text, const ToolSchemas&) {
    bytes_read += text.TakeRest().size();
    return ReadCalls();
  };
  ReplyFormat format = ChatFormat();
  format.syntax = &syntax;
  std::string text = "<tool_call>";
  while (text.size() < 20'000) text += "</tool_call>";
  bytes_read = 0;
  EXPECT_EQ(ParseInPieces(format, text, [](size_t) { return true; }), "|" + text);
  EXPECT_LT(bytes_read, 34 * text.size());
}

std::string RandomReply(std::mt19937& random, size_t pieces) {
  static const std::vector<std::string> kPieces = {"<think>",
                                                   "</think>",
                                                   "<tool_call>",
                                                   "</tool_call>",
                                                   "<function=f>",
                                                   "</function>",
                                                   "<parameter=n>",
                                                   "<parameter=s>\n",
                                                   "<|python_tag|>",
                                                   "[TOOL_CALLS]",
                                                   "f[ARGS]{}",
                                                   "f(n=1)",
                                                   "```",
                                                   "\r\n",
                                                   "\\u",
                                                   "</s>",
                                                   "[",
                                                   "]",
                                                   "}",
                                                   ";",
                                                   R"({"name": "f", "parameters": {}})",
                                                   "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n{}",
                                                   "</parameter>",
                                                   R"({"name": "f"})",
                                                   JsonCall("{}"),
                                                   TagCall(Parameter("s", "é")),
                                                   "<tool_call><function=f>",
                                                   "\n",
                                                   " ",
                                                   "<",
                                                   "{",
                                                   "\"",
                                                   "a",
                                                   "ab",
                                                   "é",
                                                   "\xC3",
                                                   "\xA9",
                                                   "\xF0\x9F"};
  std::string text;
  while (pieces-- > 0) text += kPieces[random() % kPieces.size()];
  return text;
}

TEST(ReplyParserTest, TheJoinedStreamEqualsThePlainReply) {
  std::mt19937 random(1);
  const ReplyFormat formats[] = {ChatFormat(), ChatFormat(true), Stops({"aab", "\n<", "é "}, ChatFormat())};
  const char* sources[] = {"", "<|python_tag|>", "[TOOL_CALLS]", "<｜tool▁call▁begin｜>"};
  for (int trial = 0; trial < 4000; ++trial) {
    ReplyFormat format = formats[random() % 3];
    format.syntax = &ReplySyntaxOf(sources[random() % 4]);
    const bool ended = random() % 2 == 0;
    const std::string text = RandomReply(random, 1 + trial % 12);
    const std::string whole = ParseWhole(format, text, ended);
    for (const unsigned odds : {1, 2, 8})
      ASSERT_EQ(ParseInPieces(
                    format, text, [&](size_t) { return random() % odds == 0; }, ended),
                whole)
          << text;
  }
}

TEST(ReplyParserTest, EveryWayOfCuttingAShortReplyGivesTheSame) {
  const std::string text = "\n<think>é\naab";
  const ReplyFormat format = Stops({"ab"}, ChatFormat());
  for (unsigned cuts = 0; cuts < 1U << (text.size() - 1); ++cuts)
    ASSERT_EQ(ParseInPieces(format, text, [&](size_t byte) { return (cuts >> byte & 1) != 0; }),
              "é\na||STOP");
}

TEST(ReplyParserTest, StopsWhereASearchOfTheWholeTextDoes) {
  std::mt19937 random(2);
  const auto word = [&](size_t size) {
    std::string text;
    while (text.size() < size) text += random() % 3 == 0 ? 'b' : 'a';
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string stop = word(1 + trial % 8);
    const std::string text = word(30);
    const size_t found = text.find(stop);
    ASSERT_EQ(ParseInPieces(Stops({stop}), text, [&](size_t) { return random() % 2 == 0; }),
              "|" + text.substr(0, found) + (found == std::string::npos ? "" : "|STOP"));
  }
}

}  // namespace
}  // namespace tandem

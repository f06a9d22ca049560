// Calls as tags: with tags dropped or doubled, and with values that hold the same tags.
#include <random>

#include "absl/strings/str_replace.h"
#include "models/text/reply_values.h"
#include "tests/models/text/reply_checks.h"

namespace tandem {
namespace {

std::string TwoStrings(const std::string& s, const std::string& t) {
  return R"(|f {"s": )" + JsonString(s) + R"(, "t": )" + JsonString(t) + "}";
}

TEST(ReplyQwenTest, AnyTagMayBeDoubledAndAnyButANameDropped) {
  const std::vector<std::string> lines = {
      "<tool_call>",   "<function=f>", "<parameter=s>", "a.txt",       "</parameter>",
      "<parameter=t>", "hi",           "</parameter>",  "</function>", "</tool_call>"};
  for (const char* separator : {"\n", ""}) {
    for (size_t changed = 0; changed < lines.size(); ++changed) {
      for (const int copies : {0, 2}) {
        if (lines[changed][0] != '<' || (copies == 0 && lines[changed].find('=') != std::string::npos))
          continue;
        std::string text;
        for (size_t i = 0; i < lines.size(); ++i) {
          for (int copy = 0; copy < (i == changed ? copies : 1); ++copy) text += lines[i] + separator;
        }
        EXPECT_EQ(Parse(text), "|" + TwoStrings("a.txt", "hi")) << text;
        EXPECT_EQ(Parse(text + TagCall("", "g")), "|" + TwoStrings("a.txt", "hi") + "|g {}") << text;
        ExpectNoCallIfCut(text, text.find("hi") + 24);
      }
    }
  }
}

TEST(ReplyQwenTest, MissingLastTagsAreForgivenOnlyIfTheModelEnds) {
  for (const char* ending : {"</parameter>", "</function>", "</tool_call>", "</parameter>\n</function>",
                             "</parameter>\n</tool_call>", "</function>\n</tool_call>"}) {
    const std::string text =
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=t>\nb\n" + std::string(ending);
    EXPECT_EQ(Parse(text), "|" + TwoStrings("a", "b")) << ending;
    ExpectNoCallIfCut(text, text.size() + 1);
  }
  // The model may have meant to quote its end token.
  const std::string open = "<tool_call>\n<function=f>\n<parameter=s>\nChatML ends with ";
  for (const std::string& text : {open, open + TagCall(Parameter("n", "1"))})
    EXPECT_EQ(Parse(text), "|" + text);
}

TEST(ReplyQwenTest, ReadsTwoFunctionsInOneCall) {
  for (const char* between : {"</parameter>\n</function>\n", "</parameter>\n", "</function>\n", ""}) {
    EXPECT_EQ(
        Parse(TagCall("<parameter=n>\n1\n" + std::string(between) + "<function=f>\n" + Parameter("n", "2"))),
        R"(||f {"n": 1}|f {"n": 2})");
  }
  EXPECT_EQ(Parse(TagCall("</function>\n<function=f>\n", "g")), "||g {}|f {}");
}

TEST(ReplyQwenTest, AFunctionEndsAValueThatIsNeverClosed) {
  const std::string open = "<parameter=s>\na\n", made = R"(||f {"s": "a"})";
  const std::string second = "<function=f>\n" + Parameter("t", "b");
  EXPECT_EQ(Parse(TagCall(open + second)), made + R"(|f {"t": "b"})");
  EXPECT_EQ(Parse(TagCall(open + "<function=g>\n")), made + "|g {}");
  EXPECT_EQ(Parse(TagCall(open + "<function=f>\n<parameter=t>\nb\n<function=g>\n")),
            made + R"(|f {"t": "b"}|g {})");
  EXPECT_EQ(Parse(TagCall(open + second + "</function>\n<function=g>\n")), made + R"(|f {"t": "b"}|g {})");
  EXPECT_EQ(Parse(TagCall(open + second), ChatFormat(true)), made + R"(|f {"t": "b"})");
  ExpectNoCallIfCut(TagCall(open + second), TagCall(open + second).size());
  const std::string unknown = TagCall(open + "<function=h>\n" + Parameter("t", "b"));
  EXPECT_EQ(Parse(unknown), "|" + unknown);

  // The value is closed after all, or goes on after the function.
  for (const std::string& value : {"a\n" + second + "</function>", "a\n" + second + "more",
                                   "a\n" + second + "</function>\n</tool_call>\nmore"})
    EXPECT_EQ(Parse(TagCall(Parameter("s", value))), R"(||f {"s": )" + JsonString(value) + "}");
  const std::string prose = "a\n" + second + "</function>\nmore";
  EXPECT_EQ(Parse(TagCall("<parameter=s>\n" + prose + "\n")), R"(||f {"s": )" + JsonString(prose) + "}");
}

TEST(ReplyQwenTest, ReadsOtherSpellingsOfATag) {
  for (const char* fused :
       {"<parameter=s>\na\n</parameter=t>\nb\n</parameter>\n", "<parameter=s>a</parameter=t>b</parameter>"})
    EXPECT_EQ(Parse(TagCall(fused)), "|" + TwoStrings("a", "b"));
  EXPECT_EQ(Parse(TagCall(Parameter("\"s\"", "a") + "<parameter=t\nb\n</parameter>")),
            "|" + TwoStrings("a", "b"));
  EXPECT_EQ(Parse(TagCall("<parameter name=\"n\">1</parameter>" + Parameter("n", "1"))), R"(||f {"n": 1})");
  EXPECT_EQ(Parse(TagCall(R"({"n": "1"})")), R"(||f {"n": 1})");
}

TEST(ReplyQwenTest, AValueMayHoldTheTags) {
  const std::string call = TagCall(Parameter("s", "x") + Parameter("n", "1"));
  const std::string values[] = {call,
                                "Example:\n" + call + "\n" + call + "\nThat is all.",
                                TagCall(Parameter("s", call)),
                                JsonCall("{}") + "\n" + JsonCall("{}"),
                                "<function=f>\n" + Parameter("n", "1") + "</function>",
                                "<function=f>{}</function>\n<function=g>{}</function>",
                                Parameter("n", "1") + Parameter("b", "true") + "and so on",
                                "<parameter=n>1</parameter>",
                                "Use <tool_call>, <function=NAME> and <parameter=n> in turn.",
                                "Close it with </parameter>",
                                "end = '</parameter></function></tool_call>'\nand open it with <tool_call>.",
                                "Write <parameter=unknown>\nx",
                                "a\n</s>",
                                "a\n</t>",
                                "a\n</parameter",
                                "a\n</parameter=s>",
                                "a\n<parameter>",
                                "a\n</function>",
                                "\r\na\r\nb\r",
                                "a\n<parameter=s>",
                                "<function=g>\n<parameter=x>",
                                "<xsl:function>\n</function>",
                                "a\n</think>\nb"};
  for (const std::string& value : values) {
    EXPECT_EQ(Parse(TagCall(Parameter("s", value) + Parameter("t", "b"))), "|" + TwoStrings(value, "b"));
    EXPECT_EQ(Parse(TagCall(Parameter("s", "a") + Parameter("t", value)) + "\n" + TagCall("", "g")),
              "|" + TwoStrings("a", value) + "|g {}");
  }
  const std::string quoting = TagCall(Parameter("s", values[1]));
  ExpectNoCallIfCut(quoting, quoting.size());
  const std::string unknown = TagCall(Parameter("s", call), "h");
  EXPECT_EQ(Parse(unknown), "|" + unknown);
}

// Text in which every tag that is opened is closed, as in a document about calls.
std::string BalancedText(std::mt19937& random, int depth) {
  std::string text = "x";
  for (unsigned parts = depth == 0 ? 0 : random() % 3; parts > 0; --parts) {
    const std::string inner = Parameter(random() % 2 == 0 ? "t" : "n", BalancedText(random, depth - 1));
    const std::string choices[] = {inner, TagCall(inner), TagCall(inner + inner), JsonCall("{}"), "y"};
    text += "\n" + choices[random() % 5];
  }
  return text;
}

TEST(ReplyQwenTest, BalancedTagsInValuesAlwaysStay) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const std::string s = BalancedText(random, 3), t = BalancedText(random, 3);
    const std::string call = TagCall(Parameter("s", s) + Parameter("t", t));
    ASSERT_EQ(ParseWhole(ChatFormat(), call + "\n" + call), "|" + TwoStrings(s, t) + TwoStrings(s, t));
  }
}

TEST(ReplyQwenTest, AMissingArgumentSettlesWhatIsInDoubt) {
  ReplyFormat format = ChatFormat();
  format.tools["f"] = ValueSchema(nlohmann::ordered_json::parse(R"({"required": ["s", "t"]})"));
  EXPECT_EQ(Parse(TagCall(Parameter("s", "a\n<parameter=t>\nb\n</parameter>")), format),
            "|" + TwoStrings("a", "b"));
  const std::string nameless = TagCall(Parameter("s", "a") + "b\n</parameter>\n");
  EXPECT_EQ(Parse(nameless, format), "|" + nameless);
}

TEST(ReplyQwenTest, AWholeCallSwallowsNothingThatFollows) {
  const std::string open = "<tool_call>\n<function=f>\n", close = "</function>\n</tool_call>";
  const std::string made = R"(|f {"s": "a"})", other = Parameter("s", "b") + close;
  const std::string call = TagCall(Parameter("s", "a"));
  for (const std::string& rest :
       {"<tool_call>\n" + other, "<tool_call>\nfunction=f>\n" + other, "<tool_call>\n<f>\n" + other}) {
    EXPECT_EQ(Parse(call + "\n" + rest), "|" + rest + made);
    EXPECT_EQ(Parse(open + Parameter("s", "a") + "</function>\n" + rest), "|" + rest + made);
    EXPECT_EQ(Parse(TagCall("<parameter=s>\na\n") + "\n" + rest), "|" + rest + made);
  }
  const std::string prose = "It ends with\n</parameter>\n" + close;
  EXPECT_EQ(Parse(call + "\n" + prose), "|" + prose + made);
  for (const std::string& text : {call + "\n</parameter>\n" + close,
                                  open + Parameter("s", "a") + "</function>\n</parameter>\n</tool_call>",
                                  open + "<parameter=s>\na\n</function>\n</parameter>\n</tool_call>"}) {
    EXPECT_EQ(Parse(text), "|" + made);
  }
}

TEST(ReplyQwenTest, AnArgumentThatTheSchemaLacksEndsAnOpenValue) {
  for (const char* schema :
       {R"({"properties": {"s": {}}})", R"({"properties": {"s": {}}, "additionalProperties": true})"}) {
    ReplyFormat format = ChatFormat();
    format.tools["f"] = ValueSchema(nlohmann::ordered_json::parse(schema));
    EXPECT_EQ(Parse(TagCall("<parameter=s>\na\n" + Parameter("mode", "w")), format),
              R"(||f {"s": "a", "mode": "w"})");
  }
}

TEST(ReplyQwenTest, AWrongClosingTagIsNoPartOfAValue) {
  for (const std::string closer :
       {"</s>", "</parameter", "</parameter=s>", "<parameter>", "<parameter=s>", "</function>"}) {
    EXPECT_EQ(Parse(TagCall("<parameter=s>\na\n" + closer + "\n" + Parameter("t", "b"))),
              "|" + TwoStrings("a", "b"));
    EXPECT_EQ(Parse(TagCall("<parameter=s>a" + closer + Parameter("t", "b"))), "|" + TwoStrings("a", "b"));
    EXPECT_EQ(Parse(TagCall("<parameter=s>\na\n" + closer + "\n")), R"(||f {"s": "a"})");
  }
  EXPECT_EQ(Parse(TagCall("<parameter=s>\n<s>a</s>\n" + Parameter("t", "b"))),
            "|" + TwoStrings("<s>a</s>", "b"));
  EXPECT_EQ(Parse(TagCall("<parameter=s>\n<span>\n</s>\n" + Parameter("t", "b"))),
            "|" + TwoStrings("<span>", "b"));
  const std::string unclear = TagCall("<parameter=s>\na\n</value>\n" + Parameter("t", "b"));
  EXPECT_EQ(Parse(unclear), "|" + unclear);
}

TEST(ReplyQwenTest, AStrayClosingTagIsTextOnlyIfNoArgumentIsLeft) {
  ReplyFormat format = ChatFormat();
  format.tools["f"] = ValueSchema(nlohmann::ordered_json::parse(R"({"properties": {"s": {}, "t": {}}})"));
  const std::string value = "a\n</parameter>\nhi";
  for (const std::string& text :
       {TagCall(Parameter("s", value)), TagCall("<parameter=s>a</parameter>hi</parameter>")})
    EXPECT_EQ(Parse(text, format), "|" + text);
  EXPECT_EQ(Parse(TagCall(Parameter("s", value) + Parameter("t", "b")), format),
            "|" + TwoStrings(value, "b"));
}

TEST(ReplyQwenTest, LinesMayEndWithCarriageReturns) {
  for (const std::string& first : {Parameter("s", "a"), std::string("<parameter=s>\na\n")}) {
    const std::string text = absl::StrReplaceAll(TagCall(first + Parameter("t", "b\nc")), {{"\n", "\r\n"}});
    EXPECT_EQ(Parse(text), "|" + TwoStrings("a", "b\r\nc"));
  }
}

TEST(ReplyQwenTest, ACallOfUnclearMeaningIsText) {
  for (const std::string& text :
       {TagCall(Parameter("s", "a") + Parameter("s", "b")),
        TagCall("<parameter=s>\na\n" + Parameter("s", "b")), TagCall(Parameter("s", "a\nparameter=t>\nb")),
        TagCall(Parameter("s", "a") + "and\n" + Parameter("t", "b")),
        "```\n<function=f>\n" + Parameter("s", "a") + "</function>\n```",
        std::string("Write <function=g></function>")}) {
    EXPECT_EQ(Parse(text), "|" + text);
  }
}

}  // namespace
}  // namespace tandem

// Recording a reply, reading saved reports, and their views. tests/e2e/test_reports.py has the browser.
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_replace.h"
#include "tests/support/status_matchers.h"
#include "tools/measure/report/escape.h"
#include "tools/measure/report/layout.h"
#include "tools/measure/report/provenance.h"
#include "tools/measure/report/reader.h"
#include "tools/measure/report/recorder.h"
#include "tools/measure/report/render.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class SteadySensors final : public Sensors {
 public:
  SensorReading Read(const std::string& pci_address) override {
    SensorReading reading;
    reading.sm_mhz = pci_address == "0000:04:00.0" ? 875 : 562;
    reading.throttle_reasons = {{"power cap"}};
    return reading;
  }
};

// Two dies, of which the first waits for the second.
StepTrace StepOf(double ms) {
  StepTrace step = {ms, false, 1, std::vector<DieTrace>(2)};
  for (const int index : {0, 1}) {
    DieTrace& die = step.dies[index];
    die.compute_ms = ms * (index == 0 ? 0.5 : 0.75);
    die.transfer_ms = ms * 0.125;
    die.wait_ms = ms * 0.75 - die.compute_ms;
    die.barriers = 1;
    die.barrier_ms = die.transfer_ms + die.wait_ms;
    die.by_kind[static_cast<int>(OpKind::kMlpUp)] = {1, die.compute_ms, 1000000};
    die.by_layer = {{1, ms * 0.875, 1000000}};
    die.spans = {{0, die.compute_ms, Activity::kCompute, OpKind::kMlpUp, 0},
                 {die.compute_ms, ms * 0.75, Activity::kWait, OpKind::kAllReduce, 0},
                 {ms * 0.75, ms * 0.875, Activity::kTransfer, OpKind::kAllReduce, 0}};
  }
  return step;
}

Json Record(const std::vector<double>& token_ms, const std::string& text = "a",
            DieKind kind = DieKind::kCuda) {
  EngineInfo info;
  info.bytes_per_token = 2000000;
  for (const char* address : {"0000:04:00.0", "0000:05:00.0"}) {
    DieUsage& usage = info.dies.emplace_back();
    usage.die.kind = kind;
    usage.die.name = text;
    usage.pci_address = address;
    usage.memory_gb_per_s = 0.5;
  }
  SteadySensors sensors;
  RunRecorder recorder(info, sensors);
  recorder.SetPrompt(7, 0);
  recorder.AddStep(StepOf(16));
  recorder.AddToken(1, text, 100, StepOf(8));
  for (const double ms : token_ms) recorder.AddToken(2, text, ms, StepOf(ms));
  return recorder.Finish(StartReport("tandem.run", text, {info.dies[0].die, info.dies[1].die}));
}

std::vector<std::string> AllViews(const Document& document) {
  return {RenderText(document), RenderHtml(document), RenderCsv(document),
          RenderTrace(document).value_or("{}")};
}

TEST(RecorderTest, TheFirstTokenHoldsThePromptAndStaysOutOfTheSummary) {
  const Json report = Record({2, 4, 2, 8});
  EXPECT_EQ(report["ttft_ms"], 100);
  EXPECT_EQ(report["tokens"][0]["dies"][0].dump(), R"({"compute_ms":12.0,"transfer_ms":3.0,"wait_ms":6.0})");
  EXPECT_EQ(report["tokens"][4]["position"], 11);
  EXPECT_EQ(
      report["summary"].dump(),
      R"({"bytes_per_token":2000000,"drafted":0,"accepted":0,"p50_ms":2.0,"p90_ms":8.0,"p99_ms":8.0,"max_ms":8.0,)"
      R"("tokens_per_s":250.0,"gb_per_s":0.5,"memory_gb_per_s":1.0,"memory_share":0.5})");
  EXPECT_EQ(report["breakdown"]["dies"][0].dump(),
            R"({"compute_ms":2.0,"transfer_ms":0.5,"wait_ms":1.0,"barriers":1,"barrier_ms":1.5,)"
            R"("ops":[{"name":"mlp up","count":1,"ms":2.0,"bytes":1000000}],"layers_ms":[3.5]})");
  EXPECT_EQ(report["sensors"][1]["sm_mhz"]["median"], 562);
  EXPECT_FALSE(report["sensors"][1].contains("power_w"));
}

TEST(RecorderTest, WhatWasNotMeasuredIsLeftOut) {
  const Json report = Record({});
  EXPECT_EQ(report["summary"].dump(), R"({"bytes_per_token":2000000,"drafted":0,"accepted":0})");
  EXPECT_FALSE(report.contains("breakdown"));
  EXPECT_OK(ReadReport(ReportText(report), "report"));
}

TEST(RecorderTest, KeepsAFewTimelinesWithTheSlowestAmongThem) {
  std::vector<double> token_ms(1000, 2);
  token_ms[332] = 50;
  const Json report = Record(token_ms);
  std::vector<int> kept;
  for (const Json& timeline : report["timelines"]) kept.push_back(timeline["token"]);
  EXPECT_THAT(kept, ElementsAre(128, 256, 333, 384, 512, 640, 768, 896));
  EXPECT_EQ(Json::parse(ReportText(report)), report);
  EXPECT_LT(ReportText(report).size(), 200 * token_ms.size());
}

// A plain step of 4 ms, and one of 12 ms that gives three tokens.
Json RecordWithDrafts() {
  EngineInfo info;
  info.dies.resize(2);
  StepTrace plain = StepOf(4);
  StepTrace verify = StepOf(12);
  for (const int die : {0, 1}) {
    plain.dies[die].by_kind[static_cast<int>(OpKind::kHead)] = {1, 1, 3000000};
    verify.dies[die].by_kind = {};
    verify.dies[die].by_kind[static_cast<int>(OpKind::kWholeLayer)] = {1, 6, 0};
    verify.dies[die].by_kind[static_cast<int>(OpKind::kHead)] = {1, 2, 0};
  }
  SteadySensors sensors;
  RunRecorder recorder(info, sensors);
  recorder.SetDrafts(2, 2);
  recorder.AddToken(1, "a", 100, StepOf(8));
  recorder.AddToken(2, "a", 4.5, plain);
  for (int token = 0; token < 3; ++token) recorder.AddToken(2, "a", 4, verify, /*burst=*/3);
  return recorder.Finish(StartReport("tandem.run", "a", {info.dies[0].die, info.dies[1].die}));
}

TEST(RecorderTest, AnOpsBytesAndTimeAreMeansOverTheSameSteps) {
  EXPECT_EQ(
      RecordWithDrafts()["breakdown"]["dies"][0]["ops"].dump(),
      R"([{"name":"mlp up","count":1,"ms":1.0,"bytes":500000},)"
      R"({"name":"head","count":1,"ms":1.5,"bytes":3000000},{"name":"whole layer","count":1,"ms":3.0}])");
}

TEST(ViewsTest, AStepsBarrierBillAndTimelineAreSharedByItsTokens) {
  ASSERT_OK_AND_ASSIGN(const Document document, ReadReport(ReportText(RecordWithDrafts()), "report"));
  // Die 0 spent 1.5 and 4.5 ms in two barriers, of 16.5 ms for four tokens.
  EXPECT_THAT(RenderText(document), testing::ContainsRegex("die 0 [ .0-9]* 0\\.5 +1\\.500 +36\\.4%"));
  EXPECT_THAT(RenderHtml(document), HasSubstr("took 4.00 ms, as one of 3 from this step of 12.00 ms."));
}

TEST(EscapeTest, TextStaysText) {
  EXPECT_EQ(Printable("é\x1b[2J\xC2\x9B\r\n\xFF" + std::string(1, '\0')),
            "é\\u001b[2J\\u009b\\r\\n\xEF\xBF\xBD\\u0000");
  EXPECT_EQ(EscapeHtml("</script>\"'&"), "&lt;/script&gt;&quot;&#39;&amp;");
  EXPECT_EQ(QuoteJson("\"\\\n"), R"("\"\\\\n")");
  for (const std::string formula : {"=1", "+1", "-1", "@A", " =1", "\n=1", "\t1", "\r1", "'s"}) {
    EXPECT_EQ(QuoteCsv(formula), "\"'" + formula + "\"");
  }
  EXPECT_EQ(QuoteCsv("a=\"b\",\n"), "\"a=\"\"b\"\",\n\"");
  EXPECT_EQ(QuoteCsv(" "), "\" \"");
}

TEST(ViewsTest, NoViewPassesOnMarkupOrEscapeSequences) {
  ASSERT_OK_AND_ASSIGN(const Document document,
                       ReadReport(ReportText(Record({1, 2, 3, 4, 5, 6}, "<x>\"\x1b]0;\a")), "report"));
  for (const std::string& view : AllViews(document)) {
    EXPECT_THAT(view, AllOf(HasSubstr("u001b]0;"), Not(HasSubstr("\x1b")), Not(HasSubstr("\a"))));
  }
  EXPECT_THAT(RenderHtml(document), Not(HasSubstr("<x")));
}

TEST(ViewsTest, EveryViewWarnsOfPartitionsAndCpuDies) {
  for (const DieKind kind : {DieKind::kCuda, DieKind::kPartition, DieKind::kCpu}) {
    ASSERT_OK_AND_ASSIGN(const Document document, ReadReport(ReportText(Record({2}, "a", kind)), "report"));
    for (const std::string& view : AllViews(document)) {
      EXPECT_EQ(view.find("Partitions: ") != std::string::npos, kind == DieKind::kPartition);
      EXPECT_EQ(view.find("CPU dies: ") != std::string::npos, kind == DieKind::kCpu);
    }
  }
}

TEST(ViewsTest, ASliceOfATraceNeverOutlastsTheOneAroundIt) {
  Document document;
  document.trace = {{"kind"},
                    {{"die", {{"outer", 0, 0, 1.0 / 3}, {"inner", 0, 0.1, 5}, {"next", 0, 1.0 / 3, 1}}}}};
  ASSERT_OK_AND_ASSIGN(const std::string trace, RenderTrace(document));
  const Json events = Json::parse(trace)["traceEvents"];
  EXPECT_EQ(events[1].dump(), R"({"ph":"M","pid":1,"tid":1,"name":"thread_name","args":{"name":"die"}})");
  EXPECT_EQ(events[3].dump(),
            R"({"ph":"X","pid":1,"tid":1,"name":"inner","cat":"kind","ts":100.0,"dur":233.333})");
  EXPECT_EQ(events[4]["ts"], 333.333);
  EXPECT_EQ(events[4]["dur"], 1000);
}

TEST(LayoutTest, ThinningKeepsSpikesAndDips) {
  std::vector<LineChart::Point> points;
  for (int x = 0; x < 100000; ++x) points.push_back({1.0 * x, x == 54321 ? 90.0 : x == 99999 ? 0.5 : 1.0});
  const std::vector<LineChart::Point> kept = Thin(points, 100);
  ASSERT_EQ(kept.size(), 200U);
  std::vector<double> unusual;
  for (const LineChart::Point& point : kept) {
    if (point.y != 1) unusual.push_back(point.x);
  }
  EXPECT_THAT(unusual, ElementsAre(54321, 99999));
}

TEST(LayoutTest, ASpikeDoesNotSqueezeTheHistogram) {
  const Bins bins = MakeBins({10, 10.5, 11, 11.5, 11.5, 12, 12.5, 13, 14, 900}, 4);
  EXPECT_THAT(bins.counts, ElementsAre(2, 3, 2, 2));
  EXPECT_EQ(bins.beyond, 1U);
  EXPECT_THAT(MakeBins({7, 7}, 1).counts, ElementsAre(2));
}

TEST(ReaderTest, NamesTheFaultAndTheRemedy) {
  const std::string text = ReportText(Record({2}));
  const auto error = [&](const std::string& from, const std::string& to) {
    return ErrorOf(ReadReport(absl::StrReplaceAll(text, {{from, to}}), "f.json"));
  };
  EXPECT_THAT(error("\"version\": 1", "\"version\": 2"), HasSubstr("newer tandem"));
  EXPECT_THAT(error("tandem.run", "other"),
              AllOf(HasSubstr("f.json has the format"), HasSubstr("tandem.ab")));
  EXPECT_THAT(error("\"ms\":2.0", "\"ms\":\"2\""), HasSubstr("tokens[1].ms is not a number"));
  EXPECT_THAT(error("\"ms\":2.0", "\"ms\":-2"), HasSubstr("tokens[1].ms is not a number from 0"));
  EXPECT_THAT(error("\"tokens\": [", "\"others\": ["), HasSubstr("tokens is missing"));
  EXPECT_THAT(ErrorOf(ReadReport(text.substr(0, 300), "f.json")), HasSubstr("f.json is cut short"));
  EXPECT_THAT(ErrorOf(ReadReport(std::string(1 << 16, '['), "f.json")), HasSubstr("nested more than"));
  EXPECT_EQ(error("\"ttft_ms\"", "\"a_later_field\": [{}], \"ttft_ms\""), "");
}

TEST(ReaderTest, AnyDamageIsRefusedOrShownWithFiniteFigures) {
  const Json whole = Record({2, 3, 4, 5, 6, 7});
  std::vector<Json::json_pointer> places;
  const Json leaves = whole.flatten();
  for (const auto& leaf : leaves.items()) {
    places.emplace_back(leaf.key());
    places.push_back(places.back().parent_pointer());
  }
  const Json values = Json::parse(R"([null, 0, 1e-300, 1e18, 1e300, -1, 0.5, "", true, [], [[]], {}, [{}]])");
  std::mt19937 random(1);
  int shown = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Json report = whole;
    report[places[random() % places.size()]] = values[random() % values.size()];
    const absl::StatusOr<Document> document = ReadReport(report.dump(), "f.json");
    if (!document.ok()) continue;
    ++shown;
    const std::vector<std::string> views = AllViews(*document);
    ASSERT_TRUE(Json::accept(views[3]));
    for (const std::string& view : views) {
      ASSERT_THAT(view, AllOf(Not(HasSubstr("nan")), Not(HasSubstr("inf")))) << report.dump();
    }
  }
  EXPECT_THAT(shown, AllOf(testing::Gt(30), testing::Lt(270)));
}

}  // namespace
}  // namespace tandem

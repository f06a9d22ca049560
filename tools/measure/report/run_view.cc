// What a tandem.run report shows.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "runtime/plan/label.h"
#include "tools/measure/report/layout.h"
#include "tools/measure/report/shared_views.h"
#include "tools/measure/report/statistics.h"
#include "tools/measure/report/views.h"

namespace tandem {
namespace {

using absl::StrCat;

constexpr size_t kParts = std::size(kActivities);
constexpr size_t kMostTokensTimesDies = size_t{1} << 23;
constexpr size_t kSlowestShown = 5;
constexpr size_t kTextBytesShown = 600;

struct TokenRow {
  double id, position, ms;
  std::string text;
  std::optional<double> step = {};
  std::vector<std::array<double, kParts>> dies = {};  // Empty if they were not recorded.
};

struct Burst {
  size_t tokens;
  double ms;
};

class RunView {
 public:
  RunView(const Field& report, Document& document) : report_(report), document_(document) {
    for (const Field& die : DieItems(report["dies"])) {
      lane_names_.push_back(StrCat("die ", lane_names_.size(), ": ", die["name"].TextOr("")));
      const Field rank = die["rank"];
      labels_.push_back(
          StrCat("die ", labels_.size(), rank.present() ? StrCat(" on rank ", rank.Number()) : ""));
    }
    dies_ = lane_names_.size();
    if (report["config"]["host_experts"].present()) lane_names_.emplace_back(kHostLane);
    ReadTokens();
    for (const Field& timeline : report["timelines"].Items()) ReadTimeline(timeline);
  }

  void Show() {
    document_.title = "Latency per token";
    AddHeadline();
    AddLatency();
    AddDies();
    AddTimelines();
    AddOps();
    AddLayers();
    AddSlowest();
    AddSensors();
    AddText();
    AddCsv();
    AddTrace();
  }

 private:
  void Add(Section section) { document_.sections.push_back(std::move(section)); }

  // The entries of its dies and then that of its host, or none.
  std::vector<Field> Lanes(const Field& owner) const {
    std::vector<Field> items = owner["dies"].Items();
    if (items.empty()) return items;
    if (items.size() != dies_) {
      owner["dies"].Refuse(StrCat("has ", items.size(), " entries for ", dies_, " dies"));
      return {};
    }
    if (lane_names_.size() > dies_) items.push_back(owner["host"]);
    return items;
  }

  std::string LabelOf(size_t lane) const { return lane < dies_ ? labels_[lane] : kHostLane; }

  void ReadTokens() {
    const double prompt_tokens = report_["prompt_tokens"].Number();
    if (!report_["tokens"].present()) report_["tokens"].Refuse("is missing");
    const std::vector<Field> tokens = report_["tokens"].Items();
    if (const size_t most = kMostTokensTimesDies / std::max<size_t>(lane_names_.size(), 1);
        tokens.size() > most) {
      return report_["tokens"].Refuse(StrCat("has more than ", most, " entries"));
    }
    for (const Field& token : tokens) {
      const double position = prompt_tokens + static_cast<double>(tokens_.size());
      TokenRow row = {token["id"].Number(), token["position"].OptionalNumber().value_or(position),
                      token["ms"].Number(), token["text"].TextOr(""), token["step"].OptionalNumber()};
      for (const Field& die : Lanes(token)) {
        row.dies.push_back(
            {die["compute_ms"].Number(), die["transfer_ms"].Number(), die["wait_ms"].Number()});
      }
      if (!tokens_.empty()) decode_ms_.push_back(row.ms);
      tokens_.push_back(std::move(row));
    }
  }

  void ReadTimeline(const Field& saved) {
    const double index = saved["token"].Number();
    if (index >= static_cast<double>(tokens_.size())) return saved["token"].Refuse("is past the last token");
    Timeline timeline = {{kActivities, kActivities + kParts}};
    for (const Field& die : Lanes(saved)) {
      Timeline::Track track = {LabelOf(timeline.tracks.size())};
      for (const Field& span : die["spans"].Items()) {
        const std::string activity = span["activity"].Text();
        const size_t kind = std::find(kActivities, kActivities + kParts, activity) - kActivities;
        if (kind == kParts) span["activity"].Refuse("is not compute, transfer or wait");
        const double begin = span["begin_ms"].Number();
        track.spans.push_back({StrCat(kind == 0 ? "" : activity + ": ", span["op"].Text(),
                                      span["layer"].present() ? ", layer " : "", span["layer"].Shown()),
                               kind, begin, std::max(span["end_ms"].Number() - begin, 0.0)});
      }
      timeline.tracks.push_back(std::move(track));
    }
    if (!timeline.tracks.empty()) timelines_[static_cast<size_t>(index)] = std::move(timeline);
  }

  void AddHeadline() {
    const Field summary = report_["summary"];
    const auto add = [&](const char* label, const Field& figure, const char* unit) {
      if (figure.present()) document_.headline.push_back({label, Figure(figure.Number()), unit});
    };
    add("Time to first token", report_["ttft_ms"], "ms");
    add("p50", summary["p50_ms"], "ms");
    add("p90", summary["p90_ms"], "ms");
    add("p99", summary["p99_ms"], "ms");
    add("Maximum", summary["max_ms"], "ms");
    add("Rate", summary["tokens_per_s"], "tok/s");
    add("Tokens per step", summary["tokens_per_step"], "");
    add("p99 between steps", summary["p99_step_ms"], "ms");

    std::string& sentence = document_.conclusion;
    sentence = StrCat(tokens_.size(), tokens_.size() == 1 ? " token" : " tokens", " after a prompt of ",
                      report_["prompt_tokens"].Shown(), ".");
    if (report_["error"].present())
      document_.warnings.push_back("The reply ended early: " + report_["error"].Text());
    const bool has_drafts = summary["drafted"].OptionalNumber() > 0;
    if (has_drafts) {
      absl::StrAppend(&sentence, " ", summary["accepted"].Shown(), " of ", summary["drafted"].Shown(),
                      " drafts were accepted, and a step's time is divided among its tokens.");
    }
    if (!summary["gb_per_s"].present()) return;
    absl::StrAppend(&sentence, has_drafts ? " Each step reads " : " Each reads ",
                    Figure(summary["bytes_per_token"].Number() / 1e6), " MB of weights, at ",
                    Figure(summary["gb_per_s"].Number()), " GB/s");
    if (summary["memory_share"].present()) {
      absl::StrAppend(&sentence, ": ", Figure(100 * summary["memory_share"].Number(), 0),
                      "% of the measured memory rate of ", Figure(summary["memory_gb_per_s"].Number()),
                      " GB/s");
    }
    sentence += ".";
  }

  void AddLatency() {
    if (decode_ms_.empty()) return;
    const Mark median = {"p50", Percentile(decode_ms_, 50)};
    const Mark tail = {"p99", Percentile(decode_ms_, 99)};
    LineChart::Line line = {"latency"};
    for (size_t i = 0; i < decode_ms_.size(); ++i)
      line.points.push_back({static_cast<double>(i + 1), decode_ms_[i]});
    Add({"Latency over the tokens",
         "The first token, which waits for the prompt, is left out here and below.",
         LineChart{"token", "ms", {std::move(line)}, {median, tail}}});
    Add({"Distribution", "",
         Histogram{"ms", decode_ms_, {median, {"p90", Percentile(decode_ms_, 90)}, tail}}});
  }

  // From the tokens themselves, which every report has.
  std::vector<BarChart::Bar> MeanParts() const {
    std::vector<BarChart::Bar> bars;
    double count = 0;
    for (size_t index = 1; index < tokens_.size(); ++index) {
      const TokenRow& token = tokens_[index];
      count += token.dies.empty() ? 0 : 1;
      for (size_t die = 0; die < token.dies.size(); ++die) {
        if (die == bars.size()) bars.push_back({LabelOf(die), std::vector<double>(kParts + 1)});
        const std::array<double, kParts>& parts = token.dies[die];
        for (size_t part = 0; part < kParts; ++part) bars[die].values[part] += parts[part];
        bars[die].values[kParts] += std::max(token.ms - parts[0] - parts[1] - parts[2], 0.0);
      }
    }
    for (BarChart::Bar& bar : bars) {
      for (double& value : bar.values) value /= count;
    }
    return bars;
  }

  void AddDies() {
    BarChart chart = StartPartsChart();
    chart.bars = MeanParts();
    if (chart.bars.empty()) return;
    const std::vector<Field> bills = Lanes(report_["breakdown"]);
    const double tokens_per_step =
        std::max(report_["summary"]["tokens_per_step"].OptionalNumber().value_or(1), 1.0);
    Table table = {{"Die", "Compute ms", "Transfer ms", "Wait ms", "Host ms", "Barriers", "Barrier bill ms",
                    "Of a token"}};
    for (const BarChart::Bar& bar : chart.bars) {
      std::vector<Cell> row = {Cell::Text(bar.label)};
      for (const double value : bar.values) row.push_back(Cell::Fixed(value, 3));
      if (!bills.empty()) {
        const Field& bill = bills[table.rows.size()];
        const double ms = bill["barrier_ms"].Number() / tokens_per_step;
        const double barriers = bill["barriers"].Number() / tokens_per_step;
        row.insert(row.end(), {Cell::Fixed(barriers, tokens_per_step > 1 ? 1 : 0), Cell::Fixed(ms, 3),
                               Cell::Fixed(100 * Share(ms, Total(bar)), 1, "%")});
      }
      table.rows.push_back(std::move(row));
    }
    Add({"Time per die", "Of the mean token. The barrier bill is the transfer and waiting inside exchanges.",
         std::move(chart)});
    Add({"", "", std::move(table)});
  }

  // A timeline is that of a whole step, which may have given further tokens after its own.
  Burst BurstFrom(size_t first) const {
    const std::optional<double>& step = tokens_[first].step;
    Burst burst = {1, tokens_[first].ms};
    for (size_t next = first + 1; step && next < tokens_.size() && tokens_[next].step == step; ++next)
      burst = {burst.tokens + 1, burst.ms + tokens_[next].ms};
    return burst;
  }

  void AddTimelines() {
    if (timelines_.empty() || decode_ms_.empty()) return;
    const double median = Percentile(decode_ms_, 50);
    size_t typical = timelines_.begin()->first;
    size_t slowest = typical;
    for (const auto& [index, timeline] : timelines_) {
      if (std::fabs(tokens_[index].ms - median) < std::fabs(tokens_[typical].ms - median)) typical = index;
      if (tokens_[index].ms > tokens_[slowest].ms) slowest = index;
    }
    const auto note = [&](size_t index, const char* which) {
      const std::string took =
          StrCat("Token ", index, ", ", which, ", took ", Figure(tokens_[index].ms), " ms");
      const Burst burst = BurstFrom(index);
      if (burst.tokens == 1) return took + ".";
      return StrCat(took, ", as one of ", burst.tokens, " from this step of ", Figure(burst.ms), " ms.");
    };
    Add({"One token's timeline",
         note(typical, "the nearest to the median of those kept in full") +
             " The dies' clocks are aligned at barriers. Point at a span for its name.",
         timelines_[typical], /*page_only=*/true});
    if (slowest != typical) Add({"", note(slowest, "the slowest"), timelines_[slowest], /*page_only=*/true});
  }

  void AddOps() {
    struct Kind {
      std::vector<std::optional<double>> die_ms;
      double count = 0, ms = 0, bytes = 0;
    };
    const std::vector<Field> dies = Lanes(report_["breakdown"]);
    std::map<std::string, Kind> by_name;
    double all_ms = 0;
    Table table = {{"Op", "Count"}};
    for (size_t die = 0; die < dies.size(); ++die) {
      table.columns.push_back(die < dies_ ? StrCat("Die ", die, " ms") : "Host ms");
      for (const Field& op : dies[die]["ops"].Items()) {
        Kind& kind = by_name[op["name"].Text()];
        kind.die_ms.resize(dies.size());
        kind.ms += kind.die_ms[die].emplace(op["ms"].Number());
        kind.count = std::max(kind.count, op["count"].Number());
        kind.bytes += op["bytes"].OptionalNumber().value_or(0);
        all_ms += op["ms"].Number();
      }
    }
    if (by_name.empty()) return;
    std::vector<std::pair<std::string, Kind>> kinds(by_name.begin(), by_name.end());
    std::stable_sort(kinds.begin(), kinds.end(),
                     [](const auto& a, const auto& b) { return a.second.ms > b.second.ms; });
    table.columns.insert(table.columns.end(), {"Share", "GB/s per die"});
    for (const auto& [name, kind] : kinds) {
      std::vector<Cell> row = {Cell::Text(name), kind.count > 0 ? Cell::Fixed(kind.count, 0) : Cell()};
      for (const std::optional<double>& ms : kind.die_ms) row.push_back(Cell::Fixed(ms, 3));
      row.push_back(Cell::Fixed(100 * Share(kind.ms, all_ms), 1, "%"));
      if (kind.bytes > 0 && kind.ms > 0) row.push_back(Cell::Fixed(kind.bytes / kind.ms / 1e6, 1));
      table.rows.push_back(std::move(row));
    }
    std::string note = "Of the mean step.";
    if (by_name.count(std::string(ToString(OpKind::kWholeLayer))) > 0)
      note +=
          " Steps with drafts are timed by whole layers, so a layer's single ops are those of plain steps.";
    Add({"By kind of op", note, std::move(table)});
  }

  void AddLayers() {
    LineChart chart = {"layer", "ms"};
    for (const Field& die : Lanes(report_["breakdown"])) {
      LineChart::Line line = {LabelOf(chart.lines.size())};
      for (const Field& ms : die["layers_ms"].Items()) {
        line.points.push_back({static_cast<double>(line.points.size()), ms.Number()});
      }
      chart.lines.push_back(std::move(line));
    }
    if (chart.lines.empty()) return;
    Add({"By layer", "Each layer's ops and exchanges in the mean step, without the head.", std::move(chart)});
  }

  void AddSlowest() {
    if (decode_ms_.size() <= kSlowestShown) return;
    std::vector<size_t> indices(decode_ms_.size());
    std::iota(indices.begin(), indices.end(), 1);
    std::partial_sort(indices.begin(), indices.begin() + kSlowestShown, indices.end(),
                      [&](size_t a, size_t b) { return tokens_[a].ms > tokens_[b].ms; });
    indices.resize(kSlowestShown);
    Table table = {{"Token", "Position", "ms", "Longest compute ms", "Longest wait ms", "Text"}};
    for (const size_t index : indices) {
      const TokenRow& token = tokens_[index];
      const auto longest = [&](size_t part) {
        std::optional<double> ms;
        for (const auto& die : token.dies) ms = std::max(ms.value_or(0), die[part]);
        return Cell::Fixed(ms, 3);
      };
      table.rows.push_back({Cell::Text(StrCat(index)), Cell::Fixed(token.position, 0),
                            Cell::Fixed(token.ms, 3), longest(0), longest(2),
                            Cell::Text("“" + token.text + "”")});
    }
    Add({"The slowest tokens", "", std::move(table), /*page_only=*/true});
  }

  void AddSensors() {
    Table table = StartSensorTable("Dies");
    for (const Field& record : report_["sensors"].Items())
      AddSensorRow(record["dies"].Shown(), {record}, table);
    if (table.rows.empty()) {
      Add({"Clocks and power", "Not measured: that takes GPU dies and NVML."});
    } else {
      Add({"Clocks and power", "", std::move(table)});
    }
  }

  void AddText() {
    std::string text;
    size_t shown = 0;
    while (shown < tokens_.size() && text.size() < kTextBytesShown) text += tokens_[shown++].text;
    if (!text.empty())
      Add({"The reply", shown < tokens_.size() ? text + " …" : text, {}, /*page_only=*/true});
  }

  void AddCsv() {
    Table& csv = document_.csv;
    csv.columns = {"token", "position", "id", "text", "ms"};
    for (size_t die = 0; die < lane_names_.size(); ++die) {
      for (const char* activity : kActivities)
        csv.columns.push_back(StrCat(die < dies_ ? StrCat("die", die) : "host", "_", activity, "_ms"));
    }
    for (const TokenRow& token : tokens_) {
      std::vector<Cell> row = {Cell::Number(static_cast<double>(csv.rows.size())),
                               Cell::Number(token.position), Cell::Number(token.id), Cell::Text(token.text),
                               Cell::Number(token.ms)};
      for (const auto& die : token.dies) {
        for (const double ms : die) row.push_back(Cell::Number(ms));
      }
      csv.rows.push_back(std::move(row));
    }
  }

  // Tokens follow each other without gaps. One whose spans were not kept shows its three totals instead.
  void AddTrace() {
    Timeline& trace = document_.trace;
    trace.kinds = {kActivities[0], kActivities[1], kActivities[2], "token"};
    for (size_t die = 0; die < lane_names_.size(); ++die) {
      Timeline::Track track = {lane_names_[die]};
      double start = 0;
      double ms = 0;
      for (size_t index = 0, end = 0; index < tokens_.size(); index = end, start += ms) {
        const TokenRow& token = tokens_[index];
        const Burst burst = timelines_.count(index) > 0 ? BurstFrom(index) : Burst{1, token.ms};
        ms = burst.ms;
        end = index + burst.tokens;
        track.spans.push_back(
            {end - index > 1 ? StrCat("tokens ", index, " to ", end - 1) : StrCat("token ", index), kParts,
             start, ms});
        if (const auto timeline = timelines_.find(index); timeline != timelines_.end()) {
          for (Timeline::Span span : timeline->second.tracks[die].spans) {
            span.start_ms += start;
            track.spans.push_back(std::move(span));
          }
        } else if (!token.dies.empty()) {
          double at = start;
          for (size_t part = 0; part < kParts; at += token.dies[die][part++]) {
            track.spans.push_back({StrCat("all ", kActivities[part]), part, at, token.dies[die][part]});
          }
        }
      }
      trace.tracks.push_back(std::move(track));
    }
  }

  const Field& report_;
  Document& document_;
  std::vector<std::string> lane_names_;
  std::vector<std::string> labels_;  // Of the dies.
  size_t dies_ = 0;                  // The first so many lanes.
  std::vector<TokenRow> tokens_;
  std::vector<double> decode_ms_;         // Of all tokens but the first.
  std::map<size_t, Timeline> timelines_;  // By token.
};

}  // namespace

void ViewRun(const Field& report, Document& document) { RunView(report, document).Show(); }

}  // namespace tandem

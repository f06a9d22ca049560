// What a tandem.plan report shows.
#include "absl/strings/str_cat.h"
#include "tools/measure/report/views.h"

namespace tandem {
namespace {

constexpr double kMiB = 1 << 20;

struct Use {
  const char* field;
  const char* name;
};
constexpr Use kUses[] = {{"weights_bytes", "weights"},
                         {"cache_bytes", "caches"},
                         {"work_bytes", "work and link"},
                         {"overhead_bytes", "driver"}};

std::optional<double> MiB(const Field& bytes) {
  return bytes.present() ? std::optional(bytes.Number() / kMiB) : std::nullopt;
}

void AddMemory(const Field& report, Document& document) {
  BarChart chart = {"MiB"};
  Table table = {{"Die", "First layer", "Layers"}};
  document.csv.columns = {"die", "first_layer", "layers"};
  for (const Use& use : kUses) {
    chart.parts.emplace_back(use.name);
    document.csv.columns.emplace_back(use.field);
  }
  table.columns.insert(table.columns.end(),
                       {"Weights", "Caches", "Work and link", "Driver", "Total", "Capacity"});
  document.csv.columns.insert(document.csv.columns.end(), {"total_bytes", "capacity_bytes"});

  for (const Field& die : report["dies"].Items()) {
    const std::string name = die["name"].TextOr(absl::StrCat("die ", chart.bars.size()));
    const double capacity = die["capacity_bytes"].Number();
    BarChart::Bar bar = {name,
                         {},
                         absl::StrCat("of ", Figure(capacity / kMiB, 0),
                                      die["total_bytes"].Number() > capacity ? ", too large" : "")};
    for (const Use& use : kUses) bar.values.push_back(MiB(die[use.field]).value_or(0));
    chart.bars.push_back(std::move(bar));

    std::vector<Cell> row = {Cell::Text(name), Cell::Fixed(die["first_layer"].OptionalNumber(), 0),
                             Cell::Fixed(die["layers"].OptionalNumber(), 0)};
    std::vector<Cell> in_bytes = row;
    while (row.size() < document.csv.columns.size()) {
      const Field bytes = die[document.csv.columns[row.size()]];
      row.push_back(Cell::Fixed(MiB(bytes), 1));
      in_bytes.push_back(Cell::Number(bytes.OptionalNumber()));
    }
    table.rows.push_back(std::move(row));
    document.csv.rows.push_back(std::move(in_bytes));
  }
  document.csv.columns.emplace_back("remote_share");
  for (std::vector<Cell>& row : document.csv.rows)
    row.push_back(Cell::Number(report["remote_share"].OptionalNumber()));
  document.sections.push_back({"Memory per die", "In MiB.", std::move(chart)});
  document.sections.push_back({"", "", std::move(table)});
}

void AddDepths(const Field& report, Document& document) {
  Table table = {{"Depth", "Decode, ms per token", "Prefill, tok/s"}};
  for (const Field& row : report["predictions"].Items()) {
    table.rows.push_back({Cell::Fixed(row["depth"].Number(), 0), Cell::Number(row["predicted_ms"].Number()),
                          Cell::Fixed(row["predicted_prefill_tokens_per_s"].Number(), 0)});
  }
  if (!table.rows.empty()) document.sections.push_back({"Predicted speed", "", std::move(table)});
  Table steps = {{"Depth", "Tokens", "ms", "Break-even acceptance"}};
  for (const Field& row : report["predictions"].Items()) {
    for (const Field& step : row["verify"].Items()) {
      steps.rows.push_back({Cell::Fixed(row["depth"].Number(), 0), Cell::Fixed(step["tokens"].Number(), 0),
                            Cell::Number(step["predicted_ms"].Number()),
                            Cell::Fixed(step["break_even_acceptance"].OptionalNumber(), 2)});
    }
  }
  if (!steps.rows.empty()) document.sections.push_back({"Predicted steps with drafts", "", std::move(steps)});
}

void AddLines(const std::string& title, const Field& lines, Document& document) {
  std::string heading = title;
  for (const Field& line : lines.Items())
    document.sections.push_back({std::exchange(heading, ""), line.Text()});
}

}  // namespace

void ViewPlan(const Field& report, Document& document) {
  const bool fits = report["fits"].Bool();
  document.title = "Plan: a prediction, not a measurement";
  document.headline = {
      {"Fits", fits ? "yes" : "no"},
      {"Predicted decode", Figure(report["predicted_ms"].Number()), "ms per token"},
      {"Predicted prefill", Figure(report["predicted_prefill_tokens_per_s"].Number(), 0), "tok/s"},
      {"Barriers", Figure(report["barriers_per_token"].Number(), 0), "per token"}};
  if (const auto mib = MiB(report["bytes_per_token"]))
    document.headline.push_back({"Read", Figure(*mib), "MiB per token"});
  if (const auto share = report["remote_share"].OptionalNumber())
    document.headline.push_back({"Across the link", Figure(100 * *share, 1), "% of those bytes"});
  if (const auto mib = MiB(report["host_bytes"]); mib > 0)
    document.headline.push_back({"Experts in host memory", Figure(*mib, 0), "MiB"});
  AddMemory(report, document);
  AddDepths(report, document);
  AddLines("What auto chose", report["choices"], document);
  AddLines("What the prediction assumes", report["assumptions"], document);
  document.conclusion = fits ? "The model fits." : report["reason"].TextOr("The model does not fit.");
}

}  // namespace tandem

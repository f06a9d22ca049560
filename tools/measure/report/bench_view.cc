// What a tandem.bench report shows.
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tools/measure/report/views.h"

namespace tandem {
namespace {

void AddOps(const Field& result, const std::string& label, Document& document) {
  Table table = {{"Op", "Die", "Launches", "ms", "GB/s"}};
  const auto add = [&](const Field& lane, const Cell& name) {
    for (const Field& op : lane["ops"].Items()) {
      table.rows.push_back(
          {Cell::Text(op["name"].Text()), name, Cell::Fixed(op["launches"].OptionalNumber(), 0),
           Cell::Fixed(op["ms"].Number(), 3), Cell::Fixed(op["gb_per_s"].OptionalNumber(), 1)});
    }
  };
  double index = 0;
  for (const Field& die : result["dies"].Items()) add(die, Cell::Fixed(index++, 0));
  add(result["host"], Cell::Text("host"));
  if (!table.rows.empty()) document.sections.push_back({"Ops of " + label, "", std::move(table)});
}

std::string CaseOf(const Field& result) {
  const double depth = result["depth"].Number();
  const double parallel = result["parallel"].Number();
  return absl::StrCat(result["test"].Text(), depth > 0 ? " at depth " + Figure(depth, 0) : "",
                      parallel > 1 ? " × " + Figure(parallel, 0) : "");
}

}  // namespace

void ViewBench(const Field& report, Document& document) {
  const std::vector<Field> results = report["results"].Items();
  if (results.empty()) report["results"].Refuse("lists no result");
  document.title = "Throughput";
  document.csv.columns = {"test", "depth", "parallel", "tokens_per_s", "stddev", "p50_ms", "p99_ms"};
  Table table = {{"Test", "Depth", "Parallel", "tok/s", "Standard deviation", "p50 ms", "p99 ms"}};
  BarChart prompts = {"tok/s"};
  BarChart generations = {"tok/s"};
  for (const Field& result : results) {
    const std::string test = result["test"].Text();
    const double depth = result["depth"].Number();
    const double parallel = result["parallel"].Number();
    const double rate = result["tokens_per_s"].Number();
    const std::optional<double> deviation = result["stddev"].OptionalNumber();
    table.rows.push_back({Cell::Text(test), Cell::Fixed(depth, 0), Cell::Fixed(parallel, 0),
                          Cell::Fixed(rate, 2), Cell::Fixed(deviation, 2),
                          Cell::Number(result["p50_ms"].OptionalNumber()),
                          Cell::Number(result["p99_ms"].OptionalNumber())});
    (absl::StartsWith(test, "pp") ? prompts : generations)
        .bars.push_back({CaseOf(result), {rate}, deviation ? "± " + Figure(*deviation) : ""});
  }
  document.csv.rows = table.rows;
  if (!prompts.bars.empty())
    document.sections.push_back({"Prompts", "", std::move(prompts), /*page_only=*/true});
  if (!generations.bars.empty())
    document.sections.push_back({"Generation", "", std::move(generations), /*page_only=*/true});
  const std::string repetitions = report["reps"].Shown();
  document.sections.push_back(
      {"Results", repetitions.empty() ? "" : "Repetitions: " + repetitions + ".", std::move(table)});
  for (const Field& result : results) AddOps(result, CaseOf(result), document);
}

}  // namespace tandem

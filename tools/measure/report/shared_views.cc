#include "tools/measure/report/shared_views.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/measure/report/layout.h"

namespace tandem {
namespace {

constexpr size_t kMostDies = 64;

// As "562 to 875".
Cell SensorRange(const std::vector<Field>& records, const char* name) {
  double low = HUGE_VAL;
  double high = 0;
  for (const Field& record : records) {
    if (!record[name].present()) continue;
    low = std::min(low, record[name]["min"].Number());
    high = std::max(high, record[name]["max"].Number());
  }
  if (low == HUGE_VAL) return {};
  return Cell::Text(Figure(low, 0) == Figure(high, 0) ? Figure(low, 0)
                                                      : Figure(low, 0) + " to " + Figure(high, 0));
}

}  // namespace

std::vector<Field> DieItems(const Field& dies) {
  std::vector<Field> items = dies.Items();
  if (items.size() <= kMostDies) return items;
  dies.Refuse(absl::StrCat("has more than ", kMostDies, " entries"));
  return {};
}

BarChart StartPartsChart() { return {"ms", {kActivities[0], kActivities[1], kActivities[2], "host"}}; }

void AddPartsBars(const Field& breakdown, const std::string& prefix, BarChart& chart) {
  std::vector<Field> lanes = DieItems(breakdown["dies"]);
  const size_t dies = lanes.size();
  if (breakdown["host"].present()) lanes.push_back(breakdown["host"]);
  for (size_t index = 0; index < lanes.size(); ++index) {
    const Field& die = lanes[index];
    BarChart::Bar bar = {prefix + (index < dies ? absl::StrCat("die ", index) : kHostLane), {}};
    for (const char* activity : kActivities)
      bar.values.push_back(die[absl::StrCat(activity, "_ms")].Number());
    bar.values.push_back(std::max(breakdown["ms"].Number() - Total(bar), 0.0));
    bar.note = Figure(100 * Share(bar.values[0], Total(bar)), 0) + "% compute";
    chart.bars.push_back(std::move(bar));
  }
}

Table StartSensorTable(const std::string& first_column) {
  return {{first_column, "GPU", "SM MHz", "Memory MHz", "Power W", "Limit W", "°C", "Held back by"}};
}

void AddSensorRow(const std::string& label, const std::vector<Field>& records, Table& table) {
  std::vector<Cell> row = {Cell::Text(label), Cell::Text(records.at(0)["pci_address"].Text())};
  for (const char* name : {"sm_mhz", "memory_mhz", "power_w", "power_limit_w", "temperature_c"}) {
    row.push_back(SensorRange(records, name));
  }
  bool known = false;
  std::set<std::string> reasons;
  for (const Field& record : records) {
    known = known || record["throttle_reasons"].present();
    for (const Field& reason : record["throttle_reasons"].Items()) reasons.insert(reason.Text());
  }
  if (known) row.push_back(Cell::Text(reasons.empty() ? "nothing" : absl::StrJoin(reasons, ", ")));
  table.rows.push_back(std::move(row));
}

}  // namespace tandem

// The parts that reports of runs and of experiments have in common.
#pragma once

#include <string>
#include <vector>

#include "tools/measure/report/document.h"
#include "tools/measure/report/field.h"

namespace tandem {

// The three parts of a die's time, in the order of their colours.
inline constexpr const char* kActivities[] = {"compute", "transfer", "wait"};

// A list with an entry for each die, of which no engine has more than a few.
std::vector<Field> DieItems(const Field& dies);

// What the threads that compute experts in host memory are called beside the dies.
inline constexpr char kHostLane[] = "host experts";

// An empty chart of the three parts, and the rest of a token's time.
BarChart StartPartsChart();

// Adds a bar for each die of a "breakdown", labelled `prefix` and "die 0", and one for its host.
void AddPartsBars(const Field& breakdown, const std::string& prefix, BarChart& chart);

// An empty table for AddSensorRow, with a first column of this name.
Table StartSensorTable(const std::string& first_column);

// Sums up entries of "sensors" that belong to one GPU.
void AddSensorRow(const std::string& label, const std::vector<Field>& records, Table& table);

}  // namespace tandem

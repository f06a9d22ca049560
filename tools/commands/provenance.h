// Says what a measurement was made on.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "models/checkpoint.h"
#include "runtime/engine.h"

namespace tandem {

// As "tp over cuda:0,1". Partitions are called so, since their figures say nothing about a link.
std::string DescribeDies(const EngineInfo& info);

// What every saved report starts with: its format, the program, the model, the settings and the hardware.
nlohmann::ordered_json StartReport(const std::string& format, const std::string& model,
                                   const Checkpoint& checkpoint, const EngineInfo& info);

// A report as it is saved.
std::string ReportText(const nlohmann::ordered_json& report);

}  // namespace tandem

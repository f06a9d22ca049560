// What the fuzz targets share. Each defines Fuzz.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"

namespace tandem {

void Fuzz(std::string_view input);

// Aborts, which makes libFuzzer keep the input, unless the promise holds.
void Expect(bool holds, const char* promise);

// Cuts `input` at each line of "====", into exactly `count` parts. The last takes the rest.
std::vector<std::string_view> Parts(std::string_view input, size_t count);

// A folder that is removed when the process ends.
const std::string& ScratchFolder();

// Replaces a file in that folder, and returns its path.
std::string Save(const std::string& name, std::string_view bytes);

// The first and the last row of `tensor`.
std::vector<std::string> OuterRows(const Tensor& tensor);

bool IsUtf8(std::string_view text);

// Whether `status` is OK. A refusal must be one line that gives a cause and a remedy.
bool Accepted(const absl::Status& status);

}  // namespace tandem

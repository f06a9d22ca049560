// Divides a model's layers among the stages of a pipeline. Both functions give each stage's count.
#pragma once

#include <vector>

namespace tandem {

// In proportion to `shares`, to the nearest layer.
std::vector<int> SplitByShares(int layers, const std::vector<double>& shares);

// `bytes` has each layer's size and then the head's, which goes to the last stage. The fullest stage,
// relative to its `room` (above 0), is as empty as it can be; within that, the rest are filled evenly.
std::vector<int> SplitByRoom(const std::vector<double>& bytes, const std::vector<double>& room);

}  // namespace tandem

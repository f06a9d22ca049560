#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "kernels/quant/quant.h"
#include "models/checkpoint.h"

namespace tandem {

// A test with an empty folder of its own.
class ScratchFolderTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::string& folder() const { return folder_; }
  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  std::string Save(const std::string& name, const std::string& bytes) const {
    std::filesystem::remove(Path(name));  // Truncating would wait for the disk.
    std::ofstream(Path(name), std::ios::binary) << bytes;
    return Path(name);
  }

  std::string Load(const std::string& name) const {
    std::ifstream file(Path(name), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string folder_ = testing::TempDir() + "tandem ü XXXXXX";
};

template <typename T>
std::string BytesOf(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// The floats 1, 2, ... `count`.
inline std::string CountingFloats(int64_t count) {
  std::string bytes;
  for (int64_t i = 1; i <= count; ++i) bytes += BytesOf(static_cast<float>(i));
  return bytes;
}

// All of a tensor's weights, or none if it is absent.
inline std::vector<float> WeightsOf(const Checkpoint& checkpoint, const std::string& name) {
  const Tensor* tensor = checkpoint.Find(name);
  if (tensor == nullptr) return {};
  std::vector<float> weights(tensor->count * tensor->rows * tensor->cols);
  std::vector<uint8_t> scratch(tensor->row_bytes());
  for (int64_t i = 0; i < tensor->count * tensor->rows; ++i) {
    DequantizeRow(tensor->type, tensor->row(i, scratch.data()), tensor->cols, &weights[i * tensor->cols]);
  }
  return weights;
}

}  // namespace tandem

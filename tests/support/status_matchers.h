// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "kernels/base/status.h"

namespace tandem {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The error's text, or nothing on success: EXPECT_THAT(ErrorOf(Open("x")), HasSubstr("...")).
inline std::string ErrorOf(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

}  // namespace tandem

#define ASSERT_OK(expression) ASSERT_EQ(::tandem::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::tandem::StatusOf(expression), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TANDEM_ASSERT_OK_AND_ASSIGN(result, target, expression) \
  auto result = (expression);                                   \
  ASSERT_OK(result);                                            \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSERT_OK_AND_ASSIGN(target, expression) \
  TANDEM_ASSERT_OK_AND_ASSIGN(TANDEM_CONCAT(result_, __LINE__), target, expression)

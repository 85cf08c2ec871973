// GoogleTest assertions. They take the arguments of any `gradcheck`, and print its whole report on failure.
#pragma once

#include <gtest/gtest.h>

#include "nn/gradcheck.h"

namespace flashgrad::detail {
inline testing::AssertionResult as_assertion(const GradcheckResult& result) {
  return testing::AssertionResult(result.passed) << result.message;
}
}  // namespace flashgrad::detail

#define FG_EXPECT_GRADCHECK(...) EXPECT_TRUE(::flashgrad::detail::as_assertion(::flashgrad::gradcheck(__VA_ARGS__)))
#define FG_ASSERT_GRADCHECK(...) ASSERT_TRUE(::flashgrad::detail::as_assertion(::flashgrad::gradcheck(__VA_ARGS__)))

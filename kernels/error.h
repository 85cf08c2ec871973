#pragma once

#include <stdexcept>

namespace flashgrad {

/// Every failure that flashgrad reports. The message gives the op, the rule and the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A device refused an allocation. The message says what was asked for and what is held.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace flashgrad

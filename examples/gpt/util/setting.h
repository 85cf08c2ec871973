// One setting, as the flags, the help, the checks and the stored form all see it.
#pragma once

#include "../config/settings.h"

namespace flashgrad::gpt::detail {

struct Field {
  const char* name;
  /// A ModelConfig stands for its architecture.
  std::variant<int64_t*, double*, bool*, std::string*, ModelConfig*> value;
  const char* help;
  double least = 0;
  double most = 0;
  const char* choices = nullptr;
  Fixed fixed = Fixed::never;
  const char* group = "";

  std::string flag() const { return std::string("--") + name; }
  bool holds_text() const;
  /// As a person would type it.
  std::string text() const;
  SettingDescription describe() const;

  /// Throws, naming the flag and its value, unless that is in range.
  void check() const;
  void assign(const std::string& text) const;
};

}  // namespace flashgrad::gpt::detail

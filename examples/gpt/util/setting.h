// A setting: one definition for its flag, its help, its validation and its stored value. Built-in and custom settings
// both use it.
#pragma once

#include <flashgrad/kernels/error.h>

#include <functional>
#include <limits>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace flashgrad::gpt {

/// When a setting can no longer change. `--resume` may change only `never`; `--init-from` also `with_the_run`.
enum class Fixed : unsigned char { never, with_the_run, with_the_weights };

/// Values as a person would type them, by their flag's name, as in {"eval-every", "100"}.
using Overrides = std::map<std::string, std::string>;

/// A custom setting becomes a flag, and a name for --vary and --config. A run stores its value, even the default.
/// Giving it to a model or an optimizer that does not declare it is an error.
struct Setting {
  using Value = std::variant<int64_t, double, bool, std::string>;

  std::string name;  ///< the flag without its dashes: lower-case letters, digits and "-"
  std::string help;
  Value by_default;  ///< also gives the type
  double least = std::numeric_limits<double>::lowest();
  double most = std::numeric_limits<double>::max();
  Fixed fixed = Fixed::with_the_weights;
  std::string choices{};  ///< the allowed values, if limited, as in "cosine|linear"

  // The library fills in the rest.
  std::string group = "Custom settings";      ///< its heading in the help and in the report
  std::string value{};                        ///< as a person would type it
  std::function<void(const Value&)> store{};  ///< writes the value to its field

  /// Throws, naming the flag and the text, unless that is of the right type and in range.
  Value parse(const std::string& text) const;
  void assign(const std::string& text) const { store(parse(text)); }
  /// "INT", "FLOAT", "NAME" or the choices; empty for a switch.
  std::string type() const;
};

namespace detail {

std::string as_typed(const Setting::Value& value);

/// A setting bound to `member`, which must outlive it.
template <class T>
Setting bind(const char* name, T& member, Fixed fixed, const char* help, double least = 0, double most = 0) {
  Setting setting{name, help, member, least, most, fixed};
  setting.value = as_typed(member);
  setting.store = [&member](const Setting::Value& value) { member = std::get<T>(value); };
  return setting;
}
Setting bind_choice(const char* name, std::string& member, Fixed fixed, const char* choices, const char* help);
/// Binds custom settings to their text in `values`, sorted by name. An undeclared value is listed too, since it may
/// belong to code that this program lacks.
std::vector<Setting> bind_own(std::vector<Setting> declared, Overrides& values);

/// Appends `members` under one heading.
void add_group(std::vector<Setting>& all, const char* group, const std::vector<Setting>& members);
/// Null if there is none.
const Setting* find_setting(const std::vector<Setting>& settings, const std::string& name);
/// The value of one of `declared`, or its default. An error calls them the settings of `owners`.
Setting::Value own_value(const std::vector<Setting>& declared, const Overrides& values, const std::string& name,
                         const std::string& owners);
template <class T>
T value_as(const Setting::Value& value, const std::string& name) {
  if (!std::holds_alternative<T>(value))
    throw Error("--" + name + " is read with a type that differs from its default's");
  return std::get<T>(value);
}

}  // namespace detail
}  // namespace flashgrad::gpt

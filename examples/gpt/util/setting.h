// One setting, as the flags, the help, the checks and the stored run all see it. Ours and a user's are of this one
// kind.
#pragma once

#include <flashgrad/kernels/error.h>

#include <functional>
#include <limits>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace flashgrad::gpt {

/// When a setting is decided for good. `--resume` may change only those that are never fixed, and `--init-from` also
/// those that are fixed with the run.
enum class Fixed : unsigned char { never, with_the_run, with_the_weights };

/// Values as a person would type them, by their flag's name, as in {"eval-every", "100"}.
using Overrides = std::map<std::string, std::string>;

struct Setting {
  using Value = std::variant<int64_t, double, bool, std::string>;

  std::string name;  ///< the flag without its dashes: lower-case letters, digits and "-"
  std::string help;
  Value by_default;  ///< also gives the type
  double least = std::numeric_limits<double>::lowest();
  double most = std::numeric_limits<double>::max();
  Fixed fixed = Fixed::with_the_weights;
  std::string choices{};  ///< if only some texts will do, as in "cosine|linear"

  // The library fills in the rest.
  std::string group = "Own settings";         ///< its heading in the help and in the report
  std::string value{};                        ///< as a person would type it
  std::function<void(const Value&)> store{};  ///< changes the value where it is kept

  /// Throws, naming the flag and the text, unless that is of the right type and in range.
  Value parse(const std::string& text) const;
  void assign(const std::string& text) const { store(parse(text)); }
  /// "INT", "FLOAT", "NAME" or the choices; empty for a switch.
  std::string type() const;
};

namespace detail {

std::string as_typed(const Setting::Value& value);

/// A setting that is kept in `member`, which must outlive it.
template <class T>
Setting bind(const char* name, T& member, Fixed fixed, const char* help, double least = 0, double most = 0) {
  Setting setting{name, help, member, least, most, fixed};
  setting.value = as_typed(member);
  setting.store = [&member](const Setting::Value& value) { member = std::get<T>(value); };
  return setting;
}
Setting bind_choice(const char* name, std::string& member, Fixed fixed, const char* choices, const char* help);
/// Users' settings, which are kept as text in `values`, in the order of their names. A value that none declares is
/// listed too, since it may belong to code that this program lacks.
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
  if (!std::holds_alternative<T>(value)) throw Error("--" + name + " is read as another type than its default has");
  return std::get<T>(value);
}

}  // namespace detail
}  // namespace flashgrad::gpt

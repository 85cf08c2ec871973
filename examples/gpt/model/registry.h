// The choices of one flag, such as --architecture: the built-in ones first, and then those that a program registers.
#pragma once

#include <algorithm>
#include <set>

#include "../util/setting.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {

/// A Kind has a `name` and `settings`.
template <class Kind>
class Registry {
 public:
  Registry(const char* flag, std::vector<Kind> built_in) : flag_(flag), rows_(std::move(built_in)) {}

  /// A registered kind replaces a built-in one of the same name, so that a new built-in name cannot break a program.
  void add(Kind kind) {
    check_names(kind);
    if (!registered_.insert(kind.name).second) fail("{}: the name \"{}\" is taken", flag_, kind.name);
    if (std::erase_if(rows_, [&](const Kind& row) { return row.name == kind.name; }) > 0) replaced_.insert(kind.name);
    rows_.push_back(std::move(kind));
  }

  const std::vector<Kind>& rows() const { return rows_; }
  bool is_built_in(const std::string& name) const { return find(name) != nullptr && !registered_.contains(name); }
  bool has_replaced(const std::string& name) const { return replaced_.contains(name); }

  /// Null if this program lacks it.
  const Kind* find(const std::string& name) const {
    const auto found = std::ranges::find(rows_, name, &Kind::name);
    return found != rows_.end() ? &*found : nullptr;
  }
  const Kind& at(const std::string& name) const {
    if (const Kind* kind = find(name)) return *kind;
    fail("{} must be one of {}, not \"{}\"", flag_, choices(), name);
  }
  /// The settings that this kind declares; none if it is not registered.
  std::vector<Setting> settings_of(const std::string& name) const {
    const Kind* kind = find(name);
    return kind != nullptr ? kind->settings : std::vector<Setting>();
  }
  /// As in "gpt2|modern|llama".
  std::string choices() const {
    std::string text;
    for (const Kind& kind : rows_) {
      if (!text.empty()) text += "|";
      if constexpr (requires { kind.usage(); }) {
        text += kind.usage();
      } else {
        text += kind.name;
      }
    }
    return text;
  }

 private:
  void check_names(const Kind& kind) const {
    if (kind.name.empty() || kind.name.find_first_of(",|") != std::string::npos)
      fail(R"({}: a name cannot be empty or hold "," or "|": "{}")", flag_, kind.name);
    for (const Setting& setting : kind.settings) {
      const std::string& name = setting.name;
      if (name.empty() || name[0] == '-' ||
          name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != name.npos)
        fail(R"({} {}: a setting's name has lower-case letters, digits and "-", unlike "{}")", flag_, kind.name, name);
    }
  }

  const char* flag_;
  std::vector<Kind> rows_;
  std::set<std::string> registered_;
  std::set<std::string> replaced_;
};

}  // namespace flashgrad::gpt::detail

namespace flashgrad::gpt {
struct ModelKind;
struct AttentionKind;

namespace detail {
Registry<ModelKind>& model_registry();
Registry<AttentionKind>& attention_registry();

/// The kind in an --attention such as "window:128".
inline std::string attention_name(const std::string& text) { return text.substr(0, text.find(':')); }
}  // namespace detail
}  // namespace flashgrad::gpt

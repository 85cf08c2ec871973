#include "setting.h"

#include <algorithm>

#include "strings.h"

namespace flashgrad::gpt {
namespace {

void check_choice(const std::string& flag, const std::string& choices, const std::string& text) {
  const bool is_listed = ("|" + choices + "|").find("|" + text + "|") != std::string::npos;
  if (is_listed && text.find('|') == std::string::npos) return;
  fail("{} must be one of {}, not \"{}\"", flag, choices, text);
}

std::string describe_range(const Setting& setting, double wrong_value) {
  const bool has_least = setting.least != Setting().least;
  const bool has_most = setting.most != Setting().most;
  if (!has_least) return has_most ? fmt::format("at most {}", setting.most) : "finite";
  if (!has_most || wrong_value < setting.least) return fmt::format("at least {}", setting.least);
  return fmt::format("between {} and {}", setting.least, setting.most);
}

template <class T>
T parse_in_range(const Setting& setting, const std::string& text) {
  const T value = detail::parse_number<T>(text, "--" + setting.name);
  const auto number = static_cast<double>(value);
  if (number >= setting.least && number <= setting.most) return value;
  fail("--{} must be {}, not {}", setting.name, describe_range(setting, number), value);
}

}  // namespace

Setting::Value Setting::parse(const std::string& text) const {
  if (!choices.empty()) check_choice("--" + name, choices, text);
  if (std::holds_alternative<int64_t>(by_default)) return parse_in_range<int64_t>(*this, text);
  if (std::holds_alternative<double>(by_default)) return parse_in_range<double>(*this, text);
  if (std::holds_alternative<std::string>(by_default)) return text;
  check_choice("--" + name, "true|false", text);
  return text == "true";
}

std::string Setting::type() const {
  constexpr const char* by_alternative[] = {"INT", "FLOAT", "", "NAME"};
  return choices.empty() ? by_alternative[by_default.index()] : choices;
}

std::string detail::as_typed(const Setting::Value& value) {
  return std::visit([](const auto& each) { return fmt::to_string(each); }, value);
}

Setting detail::bind_choice(const char* name, std::string& member, Fixed fixed, const char* choices, const char* help) {
  Setting setting = bind(name, member, fixed, help);
  setting.choices = choices;
  return setting;
}

std::vector<Setting> detail::bind_own(std::vector<Setting> declared, Overrides& values) {
  for (const auto& [name, text] : values) {
    if (find_setting(declared, name) == nullptr) declared.push_back({.name = name, .by_default = text});
  }
  for (Setting& setting : declared) {
    setting.value = values.contains(setting.name) ? values.at(setting.name) : as_typed(setting.by_default);
    setting.store = [&values, name = setting.name](const Setting::Value& value) { values[name] = as_typed(value); };
  }
  std::ranges::stable_sort(declared, {}, &Setting::name);
  return declared;
}

void detail::add_group(std::vector<Setting>& all, const char* group, const std::vector<Setting>& members) {
  for (const Setting& setting : members) all.emplace_back(setting).group = group;
}

const Setting* detail::find_setting(const std::vector<Setting>& settings, const std::string& name) {
  const auto found = std::ranges::find(settings, name, &Setting::name);
  return found != settings.end() ? &*found : nullptr;
}

Setting::Value detail::own_value(const std::vector<Setting>& declared, const Overrides& values, const std::string& name,
                                 const std::string& owners) {
  const Setting* setting = find_setting(declared, name);
  if (setting == nullptr) fail("--{} is not a setting of {}", name, owners);
  return values.contains(name) ? setting->parse(values.at(name)) : setting->by_default;
}

}  // namespace flashgrad::gpt

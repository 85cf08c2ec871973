#include "setting.h"

#include <fmt/format.h>

#include "../model/model_registry.h"
#include "strings.h"

namespace flashgrad::gpt::detail {
namespace {

std::string type_of(const Field& field) {
  if (std::holds_alternative<ModelConfig*>(field.value)) return architecture_choices();
  if (field.choices != nullptr) return field.choices;
  if (field.holds_text()) return "NAME";
  if (std::holds_alternative<bool*>(field.value)) return "";
  return std::holds_alternative<double*>(field.value) ? "FLOAT" : "INT";
}

void check_choice(const Field& field, const char* choices, const std::string& text) {
  const bool listed = fmt::format("|{}|", choices).find("|" + text + "|") != std::string::npos;
  if (!listed || text.find('|') != std::string::npos) {
    throw Error(fmt::format("{} must be one of {}, not \"{}\"", field.flag(), choices, text));
  }
}

std::string range_of(const Field& field, double value) {
  const OwnSetting unbounded;
  if (field.least == unbounded.least)
    return field.most == unbounded.most ? "finite" : fmt::format("at most {}", field.most);
  if (value < field.least || field.most == unbounded.most) return fmt::format("at least {}", field.least);
  return fmt::format("between {} and {}", field.least, field.most);
}

}  // namespace

bool Field::holds_text() const {
  return std::holds_alternative<std::string*>(value) || std::holds_alternative<ModelConfig*>(value);
}

std::string Field::text() const {
  if (const auto* config = std::get_if<ModelConfig*>(&value)) return (*config)->architecture_name();
  if (const auto* word = std::get_if<std::string*>(&value)) return **word;
  if (const auto* whole = std::get_if<int64_t*>(&value)) return std::to_string(**whole);
  if (const auto* real = std::get_if<double*>(&value)) return fmt::to_string(**real);
  return *std::get<bool*>(value) ? "true" : "false";
}

SettingDescription Field::describe() const { return {name, type_of(*this), group, help, text(), fixed}; }

void Field::check() const {
  if (choices != nullptr) check_choice(*this, choices, text());
  if (holds_text() || std::holds_alternative<bool*>(value)) return;
  const auto number = parse_number<double>(text(), flag());
  if (number >= least && number <= most) return;
  throw Error(fmt::format("{} must be {}, not {}", flag(), range_of(*this, number), text()));
}

void Field::assign(const std::string& text) const {
  if (const auto* config = std::get_if<ModelConfig*>(&value)) {
    set_architecture(**config, text);
  } else if (const auto* word = std::get_if<std::string*>(&value)) {
    **word = text;
  } else if (const auto* whole = std::get_if<int64_t*>(&value)) {
    **whole = parse_number<int64_t>(text, flag());
  } else if (const auto* real = std::get_if<double*>(&value)) {
    **real = parse_number<double>(text, flag());
  } else {
    check_choice(*this, "true|false", text);
    *std::get<bool*>(value) = text == "true";
  }
  check();
}

}  // namespace flashgrad::gpt::detail

#include "json_lines.h"

#include <charconv>

namespace flashgrad::gpt::detail {
namespace {

constexpr size_t escape_length = 6;  // of \ud83d

enum class Surrogate : unsigned char { neither, high, low };

/// Which half of a pair the escape at the start of `text` is.
Surrogate surrogate_at(std::string_view text) {
  if (text.size() < escape_length || !text.starts_with("\\u")) return Surrogate::neither;
  unsigned unit = 0;
  std::from_chars(text.data() + 2, text.data() + escape_length, unit, 16);
  return unit < 0xD800 || unit > 0xDFFF ? Surrogate::neither : unit < 0xDC00 ? Surrogate::high : Surrogate::low;
}

/// Replaces Python's extensions by strict JSON of the same length, so that the parser's error offsets stay right.
std::string as_strict_json(std::string line) {
  const std::string_view text = line;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (rest[0] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      if (rest.starts_with("NaN")) line.replace(at, 3, "0.0");
      if (rest.starts_with("Infinity")) line.replace(at, 8, "0.000000");
    } else if (rest[0] == '\\') {
      const Surrogate half = surrogate_at(rest);
      const bool is_pair = half == Surrogate::high && surrogate_at(rest.substr(escape_length)) == Surrogate::low;
      if (half != Surrogate::neither && !is_pair) line.replace(at, escape_length, "\\ufffd");
      at += is_pair ? escape_length + 1 : 1;
    }
  }
  return line;
}

/// The parser's reason, without its preamble and without its quotation of the line, which may be long.
std::string_view cause_of(const nlohmann::json::parse_error& error) {
  std::string_view message = error.what();
  message = message.substr(0, message.find("; last read"));
  return message.substr(message.find(": ") + 2);
}

std::vector<std::string> keys_of(const nlohmann::json& object) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object.items()) keys.push_back(key);
  return keys;
}

[[noreturn]] void refuse_missing_field(const nlohmann::json& object, const std::string& field) {
  fail("lacks the field \"{}\"{}{}", field, object.empty() ? "" : "; it has ", quoted_names(keys_of(object)));
}

/// Quotes each number and literal of a valid line, since parsing as a double would turn 2.50 into 2.5, and round a long
/// number.
std::string with_bare_values_quoted(std::string_view line) {
  constexpr std::string_view punctuation = "\"{}[],: \t\r\n";
  std::string quoted;
  for (size_t at = 0, end = 0; at < line.size(); at = end) {
    end = line.find_first_of(punctuation, at);
    if (end > at) {
      quoted += fmt::format("\"{}\"", line.substr(at, end - at));
      continue;
    }
    for (++end; line[at] == '"' && line[end++] != '"';) end += line[end - 1] == '\\' ? 1 : 0;
    quoted += line.substr(at, end - at);
  }
  return quoted;
}

}  // namespace

nlohmann::json json_object(std::string line) {
  nlohmann::json json;
  try {
    json = parse_json(as_strict_json(std::move(line)));
  } catch (const nlohmann::json::parse_error& error) {
    fail("is not JSON, from its byte {} on ({}). Each line must be one whole object", error.byte, cause_of(error));
  } catch (const std::exception& error) {
    fail("is refused: {:.200}", error.what());
  }
  if (!json.is_object()) fail("is a JSON {}, not an object", json.type_name());
  return json;
}

const nlohmann::json& json_field(const nlohmann::json& object, const std::string& field) {
  if (!object.contains(field)) refuse_missing_field(object, field);
  return object[field];
}

std::string json_string(const nlohmann::json& object, const std::string& field) {
  const nlohmann::json& value = json_field(object, field);
  if (value.is_string()) return value;
  fail("has a JSON {}{} in \"{}\", not a string", value.type_name(), value.is_number() ? " or NaN" : "", field);
}

TwoCells json_cells(const std::string& line, const TwoCells& fields) {
  const nlohmann::json json = json_object(line);
  const std::vector<std::string> keys = keys_of(json);
  const auto cell = [&](size_t which) -> std::string {
    const std::string& field = fields[which];
    const std::optional<size_t> place = find_name(keys, fields, which);
    if (!place) refuse_missing_field(json, field);
    const nlohmann::json& value = json[keys[*place]];
    if (value.is_structured()) fail("has a JSON {} in \"{}\", not a string or a number", value.type_name(), field);
    if (value.is_string()) return value;
    if (!value.is_number_float()) return value.is_null() ? "" : value.dump();
    const std::string spelled = json_object(with_bare_values_quoted(line))[keys[*place]];
    return spelled == "NaN" ? "" : spelled;
  };
  return {cell(0), cell(1)};
}

}  // namespace flashgrad::gpt::detail

#include "json_lines.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include <charconv>

#include "../util/json.h"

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

/// Overwrites what the parser would refuse with JSON of the same length, so that its errors keep their places.
void make_strict(std::string& line) {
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
}

/// The parser's reason, without its preamble and without its quotation of the line, which may be long.
std::string_view cause_of(const nlohmann::json::parse_error& error) {
  std::string_view message = error.what();
  message = message.substr(0, message.find("; last read"));
  return message.substr(message.find(": ") + 2);
}

}  // namespace

std::string json_field(std::string line, const std::string& field) {
  make_strict(line);
  nlohmann::json json;
  try {
    json = parse_json(line);
  } catch (const nlohmann::json::parse_error& error) {
    throw Error(fmt::format("is not JSON, from its byte {} on ({}). Each line must be one whole object", error.byte,
                            cause_of(error)));
  } catch (const std::exception& error) {
    throw Error(fmt::format("is refused: {:.200}", error.what()));
  }
  if (!json.is_object()) throw Error(fmt::format("is a JSON {}, not an object", json.type_name()));
  const auto found = json.find(field);
  if (found == json.end()) {
    std::string names;
    for (const auto& [name, value] : json.items())
      names += fmt::format("{}\"{}\"", names.empty() ? "; it has " : ", ", name);
    throw Error(fmt::format("lacks the field \"{}\"{}", field, repair_utf8(names.substr(0, 200))));
  }
  if (found->is_string()) return std::move(found->get_ref<std::string&>());
  throw Error(fmt::format("has a JSON {}{} in \"{}\", not a string", found->type_name(),
                          found->is_number() ? " or NaN" : "", field));
}

}  // namespace flashgrad::gpt::detail

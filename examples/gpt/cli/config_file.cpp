// --config: flags from a TOML file.
#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <iomanip>
#include <map>
#include <sstream>

#include "../data/text.h"
#include "../util/strings.h"
#include "commands.h"
#include "suggestions.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr int64_t max_config_bytes = 1 << 20;
constexpr int max_config_dots = 1000;

/// As in "run.toml, line 3".
std::string file_and_line(const toml::source_region& source) {
  return fmt::format("{}, line {}", *source.path, source.begin.line);
}

/// toml++ recurses for each dot of a key with no limit, and overflows the stack. So this counts the dots outside
/// strings and comments.
void refuse_deep_keys(const std::string& text, const std::string& file) {
  int dots = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '#') at = std::min(text.find('\n', at), text.size());
    if (c == '"' || c == '\'') {
      const std::string quotes(text.compare(at, 3, std::string(3, c)) == 0 ? 3 : 1, c);
      at += quotes.size();
      while (at < text.size() && text.compare(at, quotes.size(), quotes) != 0)
        at += c == '"' && text[at] == '\\' ? 2 : 1;
      at = std::min(text.find_first_not_of(c, at), text.size()) - 1;
    }
    if (c == '.' && ++dots > max_config_dots)
      fail("{}, line {} has a key of too many dots; lines look like: steps = 100", file,
           1 + std::count(text.data(), &text[at], '\n'));
  }
}

/// The line that the parser refused with its value in quotes, or else an example.
std::string corrected_line(const std::string& text, const toml::parse_error& error) {
  std::istringstream lines(text);
  std::string line;
  for (size_t number = 0; number < error.source().begin.line; ++number) std::getline(lines, line);
  const size_t equals = std::min(line.find('='), line.size());
  const std::string value = detail::trimmed((line + " ").substr(equals + 1, line.find(" #", equals) - equals - 1));
  const bool is_repeated_key = error.description().find("redefine") != std::string_view::npos;
  if (value.empty() || value.find_first_of("\"'[{") == 0 || line.starts_with(';') || is_repeated_key)
    return "steps = 100";
  return (std::ostringstream() << detail::trimmed(line.substr(0, equals)) << " = " << std::quoted(value)).str();
}

toml::table read_config(const std::string& file) {
  if (!std::filesystem::is_regular_file(file)) throw Error("--config " + file + " is not a file");
  std::string text;
  Text::read({file}, {.encoding = "utf-8", .max_bytes = max_config_bytes})
      .for_each_piece([&](std::u32string_view piece) { text += detail::to_utf8(piece); });
  refuse_deep_keys(text, file);
  try {
    return toml::parse(text, file);
  } catch (const toml::parse_error& error) {
    fail(R"({} is not TOML ({}). Text needs quotes; lines look like: {}, or data = ["a.txt", "b.txt"])",
         file_and_line(error.source()), error.description(), corrected_line(text, error));
  }
}

void check_section_names(const std::vector<CommandInfo>& commands, const toml::table& config) {
  std::vector<std::string> names;
  std::string sections;
  for (const CommandInfo& command : commands) sections += " [" + names.emplace_back(command.name) + "]";
  for (const auto& [key, node] : config) {
    const std::string name(key.str());
    if (!node.is_table() || std::ranges::count(names, name) > 0) continue;
    const std::optional<std::string> meant = nearest_name(name, names);
    fail("{}: [{}] is not a command. {}", file_and_line(node.source()), name,
         meant ? "Did you mean [" + *meant + "]?" : "The sections are" + sections);
  }
}

/// The value in the file of each flag that it sets.
using ConfigValues = std::map<std::string, const toml::node*>;

ConfigValues flags_in(const CLI::App& app, const std::vector<CommandInfo>& commands, const toml::table& table,
                      bool skip_sections) {
  ConfigValues values;
  for (const auto& [key, node] : table) {
    if (skip_sections && node.is_table()) continue;
    std::string flag = "--" + std::string(key.str());
    std::ranges::replace(flag, '_', '-');
    if (flag == "--config" || flag == "--help")
      fail("{}: {} is only for the command line", file_and_line(node.source()), flag);
    if (app.get_option_no_throw(flag) == nullptr) {
      const std::string advice =
          advice_on_flag(flag, *std::ranges::find(commands, app.get_name(), &CommandInfo::name), commands);
      fail(R"({}: "{}" is not a flag of {}. {})", file_and_line(node.source()), key.str(), app.get_name(),
           advice.empty() ? "Lines look like: steps = 100" : advice);
    }
    if (const auto [other, is_new] = values.emplace(flag, &node); !is_new) {
      throw Error(file_and_line(node.source()) + ": " + flag + " is also set by " +
                  file_and_line(other->second->source()));
    }
  }
  return values;
}

/// As it would be typed on the command line.
std::string as_argument(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
  if (const auto* number = node.as_floating_point()) return fmt::to_string(number->get());
  if (!node.is_value()) throw Error("a flag takes a value or a list of values");
  return (std::ostringstream() << toml::node_view(node)).str();
}

void set_option(CLI::Option& option, const toml::node& node) try {
  std::vector<std::string> values;
  if (const toml::array* list = node.as_array()) {
    for (const toml::node& item : *list) values.push_back(as_argument(item));
  } else {
    values = {as_argument(node)};
  }
  if (values.size() > 1 && option.get_items_expected_max() <= 1) throw Error(option.get_name() + " takes one value");
  for (const std::string& value : values) option.add_result(value + literal_mark);
  if (!values.empty()) option.run_callback();
} catch (const std::runtime_error& error) {
  throw Error(file_and_line(node.source()) + ": " + error.what());
}

}  // namespace

int run_with_config(CLI::App& app, const std::string& file, const std::vector<CommandInfo>& commands,
                    const std::function<int()>& command) {
  const toml::table config = read_config(file);
  check_section_names(commands, config);
  ConfigValues applied;
  const auto is_set = [&](const std::string& flag) {
    const CLI::Option* option = app.get_option_no_throw(flag);
    return applied.contains(flag) || (option != nullptr && option->count() > 0);
  };
  // The command's section comes first, so that it wins over the lines at the top.
  for (const toml::table* table : {config[app.get_name()].as_table(), &config}) {
    if (table == nullptr) continue;
    const bool has_length = is_set("--steps") || is_set("--minutes");
    for (const auto& [flag, node] : flags_in(app, commands, *table, table == &config)) {
      if (is_set(flag) || (has_length && (flag == "--steps" || flag == "--minutes"))) continue;
      set_option(*app.get_option(flag), *node);
      applied[flag] = node;
    }
  }

  try {
    return command();
  } catch (const Error& error) {
    // Most values are checked only now, by an error that starts with their flag.
    const std::string message = error.what();
    const auto value = applied.find(message.substr(0, message.find_first_of(" :")));
    if (value == applied.end()) throw;
    throw Error(file_and_line(value->second->source()) + ": " + message);
  }
}

}  // namespace flashgrad::gpt::cli

#include "config_file.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>
#include <toml++/toml.h>

#include <set>
#include <sstream>

#include "../data/text.h"
#include "../util/strings.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr int64_t most_config_bytes = 1 << 20;
constexpr size_t most_bare_values = 256;
constexpr int most_key_dots = 16;

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

/// `line` as TOML, if it is a comment after a semicolon, or has a value or a list of them with no quotes.
std::optional<std::string> with_quotes(const std::string& line) {
  if (trimmed(line).starts_with(';')) return "";
  const size_t equals = line.find('=');
  if (equals == std::string::npos) return {};
  const std::string value = trimmed(line.substr(equals + 1, line.find(" #", equals) - equals - 1));
  const bool is_list = value.starts_with('[') && value.ends_with(']');
  if (value.empty() || value.find_first_of("\"'") < (is_list ? value.size() : 1)) return {};
  if (!is_list && (value[0] == '[' || value[0] == '{')) return {};
  if (value.starts_with("\u00A0")) return {};  // a no-break space, pasted from a page, would hide an opening quote

  std::ostringstream quoted;
  toml::array items;
  std::istringstream list(is_list ? value.substr(1, value.size() - 2) : "");
  for (std::string item; std::getline(list, item, ',');) items.push_back(trimmed(item));
  is_list ? quoted << items : quoted << toml::value(value);
  std::string one_line = quoted.str();
  std::erase(one_line, '\n');
  return line.substr(0, equals + 1) + one_line;
}

/// Whether `text` starts as a key with too many dots does.
bool starts_deep_key(std::string_view text) {
  const auto skip_to = [&](size_t at) { text.remove_prefix(std::min(at, text.size())); };
  for (int dots = 0; dots <= most_key_dots; ++dots) {
    skip_to(text.find_first_not_of(" \t"));
    size_t length = 0;
    if (text.starts_with('"') || text.starts_with('\'')) {
      for (++length; length < text.size() && text[length] != text[0]; ++length) {
        if (text[0] == '"' && text[length] == '\\') ++length;
      }
      ++length;
    } else {
      length = text.find_first_of(" \t\n.,=[{");
    }
    skip_to(text.find_first_not_of(" \t", length));
    if (length == 0 || !text.starts_with('.')) return false;
    skip_to(1);
  }
  return true;
}

class ConfigReader {
 public:
  explicit ConfigReader(std::string file) : file_(std::move(file)) {
    if (!std::filesystem::is_regular_file(file_)) throw Error("--config " + file_ + " is not a file");
    Text::read({file_}, {.encoding = Encoding::utf8, .max_bytes = most_config_bytes})
        .for_each_piece([&](std::u32string_view piece) { text_ += detail::to_utf8(piece); });
  }

  std::vector<ConfigEntry> entries() {
    refuse_deep_keys();
    std::vector<ConfigEntry> found;
    for (const toml::table table = parse(); const auto& [key, node] : table) {
      if (!node.is_table()) {
        found.push_back(entry("", key.str(), node));
        continue;
      }
      found.push_back({place(node.source()), std::string(key.str())});
      for (const auto& [flag, value] : *node.as_table()) found.push_back(entry(key.str(), flag.str(), value));
    }
    return found;
  }

 private:
  std::string place(const toml::source_region& region) const {
    return fmt::format("{}, line {}", file_, region.begin.line);
  }

  /// The parser recurses for each dot of a key, with no limit of its own.
  void refuse_deep_keys() const {
    for (size_t at = 0, line = 1; at < text_.size(); ++at) {
      const bool may_start_key = at == 0 || std::string_view("\n[{,").find(text_[at - 1]) != std::string_view::npos;
      if (may_start_key && starts_deep_key(std::string_view(text_).substr(at))) {
        throw Error(fmt::format("{}, line {} has a key of over {} dots; lines look like: steps = 100", file_, line,
                                most_key_dots));
      }
      if (text_[at] == '\n') ++line;
    }
  }

  /// Only a line that the parser refuses is mended, so whatever is TOML means what TOML says.
  toml::table parse() {
    for (;;) {
      try {
        return toml::parse(text_);
      } catch (const toml::parse_error& error) {
        const size_t number = error.source().begin.line;
        size_t start = 0;
        for (size_t line = 1; line < number; ++line) start = text_.find('\n', start) + 1;
        const std::string line = text_.substr(start, text_.find('\n', start) - start);
        const std::optional<std::string> mended = with_quotes(line);
        if (!mended || !bare_lines_.insert(number).second || bare_lines_.size() > most_bare_values) {
          throw Error(fmt::format(R"({} is not TOML ({}); lines look like: steps = 100, or data = "book.txt")",
                                  place(error.source()), error.description()));
        }
        text_.replace(start, line.size(), *mended);
      }
    }
  }

  std::string as_typed(const toml::node& node) const {
    if (const auto* text = node.as_string()) return text->get();
    if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
    if (const auto* real = node.as_floating_point()) return fmt::to_string(real->get());
    if (!node.is_value()) throw Error(place(node.source()) + ": a flag takes a value or a list of values");
    std::ostringstream text;
    text << toml::node_view(node);
    return text.str();
  }

  ConfigEntry entry(std::string_view section, std::string_view key, const toml::node& node) const {
    ConfigEntry made{place(node.source()), std::string(section), std::string(key)};
    if (const toml::array* list = node.as_array()) {
      for (const toml::node& item : *list) made.values.push_back(as_typed(item));
    } else {
      made.values = {as_typed(node)};
      made.is_bare = bare_lines_.contains(node.source().begin.line);
    }
    return made;
  }

  std::string file_;
  std::string text_;
  std::set<size_t> bare_lines_;
};

}  // namespace

std::vector<ConfigEntry> read_config(const std::string& file) { return ConfigReader(file).entries(); }

}  // namespace flashgrad::gpt::cli

#include "chat_spelling.h"

#include <algorithm>
#include <vector>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr std::string_view jinja_spaces = " \t\n\v\f";

bool is_name_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

/// A name, a number, one sign, or a string's text.
struct JinjaToken {
  std::string text;
  bool is_string = false;

  bool is(std::string_view sign) const { return !is_string && text == sign; }
  bool is_name() const { return !is_string && is_name_letter(text[0]); }
};

/// With `a['b']` as `a.b`.
std::string spell_code(const std::vector<JinjaToken>& tokens) {
  std::string code;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (i + 2 < tokens.size() && tokens[i].is("[") && tokens[i + 1].is_string && tokens[i + 2].is("]") &&
        std::ranges::all_of(tokens[i + 1].text, is_name_letter)) {
      code += "." + tokens[i + 1].text;
      i += 2;
    } else if (tokens[i].is_string) {
      code += "'" + tokens[i].text + "'";
    } else {
      code += (tokens[i].is_name() && !code.empty() && is_name_letter(code.back()) ? " " : "") + tokens[i].text;
    }
  }
  return code;
}

std::string spell_output(const std::vector<JinjaToken>& tokens) {
  std::vector<std::vector<JinjaToken>> terms(1);
  int depth = 0;
  for (const JinjaToken& token : tokens) {
    if (token.is("(") || token.is("[")) ++depth;
    if (token.is(")") || token.is("]")) --depth;
    if (depth == 0 && (token.is("+") || token.is("~"))) {
      terms.emplace_back();
    } else {
      terms.back().push_back(token);
    }
  }
  std::string output;
  for (const std::vector<JinjaToken>& term : terms) {
    const bool is_text = term.size() == 1 && term[0].is_string;
    output += is_text ? term[0].text : fmt::format("{}{}{}", code_start, spell_code(term), code_end);
  }
  return output;
}

/// Each step returns false at what it cannot read.
class TemplateSpeller {
 public:
  explicit TemplateSpeller(std::string_view source) : rest_(source) {}

  std::optional<std::string> spell() {
    for (take_text(); !rest_.empty(); take_text()) {
      if (!take_tag()) return {};
    }
    return spelled_;
  }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(jinja_spaces), rest_.size())); }

  bool skip(std::string_view start) {
    const bool is_there = rest_.starts_with(start);
    if (is_there) rest_.remove_prefix(start.size());
    return is_there;
  }

  /// Up to the next tag.
  void take_text() {
    size_t end = 0;
    while (end < rest_.size() && (rest_[end] != '{' || rest_.substr(end + 1, 1).find_first_of("{%#") != 0)) ++end;
    std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end);
    const size_t shown = text.find_last_not_of(jinja_spaces) + 1;
    const size_t last_line = text.rfind('\n') + 1;
    if (rest_.size() > 2 && rest_[2] == '-') {
      text = text.substr(0, shown);
    } else if (!rest_.empty() && rest_[1] != '{' && shown <= last_line && (last_line > 0 || starts_line_)) {
      text = text.substr(0, last_line);  // lstrip_blocks
    }
    spelled_ += text;
  }

  bool take_tag() {
    const char kind = rest_[1];
    const std::string closing = kind == '{' ? "}}" : std::string{kind, '}'};
    rest_.remove_prefix(2);
    skip("-");
    std::vector<JinjaToken> tokens;
    for (skip_spaces(); !rest_.starts_with(closing) && !rest_.starts_with("-" + closing); skip_spaces()) {
      if (rest_.empty()) return false;
      if (kind == '#') {
        rest_.remove_prefix(1);
      } else if (!take_token(tokens.emplace_back())) {
        return false;
      }
    }
    const bool strips = skip("-");
    skip(closing);
    if (strips) skip_spaces();
    starts_line_ = kind != '{' && skip("\n");  // trim_blocks

    if (kind == '{') spelled_ += spell_output(tokens);
    if (const std::string code = spell_code(tokens); kind == '%' && code != "generation" && code != "endgeneration")
      spelled_ += fmt::format("{}%{}{}", code_start, code, code_end);
    return true;
  }

  bool take_token(JinjaToken& token) {
    const char first = rest_[0];
    token.is_string = first == '\'' || first == '"';
    if (!token.is_string) {
      token.text =
          rest_.substr(0, std::max<size_t>(1, std::ranges::find_if_not(rest_, is_name_letter) - rest_.begin()));
      return skip(token.text);
    }
    constexpr std::string_view escapes = "nrt\\'\"";
    constexpr std::string_view meanings = "\n\r\t\\'\"";
    for (rest_.remove_prefix(1); rest_.size() > 1 && rest_[0] != first; rest_.remove_prefix(1)) {
      const bool is_escape = skip("\\");
      if (is_escape && escapes.find(rest_[0]) == escapes.npos) return false;
      token.text += is_escape ? meanings[escapes.find(rest_[0])] : rest_[0];
    }
    return skip({&first, 1});
  }

  std::string_view rest_;
  std::string spelled_;
  bool starts_line_ = true;
};

}  // namespace

std::optional<std::string> canonical_template(std::string_view source) {
  constexpr size_t longest = 1 << 17;  // known templates have a few thousand bytes
  if (source.size() > longest || source.find(code_start) != source.npos) return {};
  // Jinja reads every kind of line end as a line feed, and drops the last one.
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return TemplateSpeller(text).spell();
}

}  // namespace flashgrad::gpt::detail

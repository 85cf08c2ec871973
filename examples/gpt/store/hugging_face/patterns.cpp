// The patterns of a tokenizer.json are written for Oniguruma, and ours are matched by PCRE2.

#include <algorithm>
#include <cctype>

#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr int deepest_group = 32;
constexpr size_t longest_pattern = 1 << 16;
constexpr std::string_view hex_digits = "0123456789abcdefABCDEF";

/// Takes only what is known to have one meaning, so a rare construct is refused instead of misread.
class PatternTranslator {
 public:
  explicit PatternTranslator(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  std::string translate() {
    if (pattern_.size() > longest_pattern) refuse(fmt::format("more than {} bytes", longest_pattern));
    const Piece whole = alternatives(0, false);
    if (!rest_.empty()) refuse("a ) with no (");
    // Oniguruma's empty matches cut the text too, and they hide the alternatives after them.
    if (whole.may_be_empty) refuse("a way to match the empty text");
    return whole.text;
  }

 private:
  struct Piece {
    std::string text;
    bool may_be_empty = false;
  };

  [[noreturn]] void refuse(std::string_view part) const {
    fail("the pre_tokenizer's pattern {:.200} has {}, which flashgrad lacks", pattern_, part);
  }
  std::string take(size_t size) {
    std::string taken(rest_.substr(0, size));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string take_character() {
    if (rest_.empty()) refuse("an unfinished end");
    return take(next_utf8(rest_).length);
  }
  bool skip(std::string_view start) { return rest_.starts_with(start) && !take(start.size()).empty(); }

  Piece alternatives(int depth, bool caseless) {
    Piece all;
    bool branch_may_be_empty = true;
    while (!rest_.empty() && rest_[0] != ')') {
      if (skip("|")) {
        all.text += '|';
        all.may_be_empty |= branch_may_be_empty;
        branch_may_be_empty = true;
        continue;
      }
      const Piece piece = quantified(atom(depth, caseless));
      all.text += piece.text;
      branch_may_be_empty &= piece.may_be_empty;
    }
    all.may_be_empty |= branch_may_be_empty;
    return all;
  }

  Piece atom(int depth, bool caseless) {
    if (skip("(")) return group(depth + 1, caseless);
    if (skip("[")) return {character_class(caseless)};
    if (skip("{")) return {"\\{"};
    const std::string pair = lowercased(std::string(rest_.substr(0, 2)));
    // To Oniguruma, these also match one character, such as ß.
    if (caseless && (pair == "ss" || pair == "st" || pair == "ff" || pair == "fi" || pair == "fl"))
      refuse(pair + " under (?i:");
    return {character(false, caseless)};
  }

  Piece group(int depth, bool caseless) {
    if (depth > deepest_group) refuse(fmt::format("groups more than {} deep", deepest_group));
    const bool is_plain = !rest_.starts_with('?') && !rest_.starts_with('*');
    const std::string kind = is_plain ? "" : take(rest_.starts_with("?i:") ? 3 : 2);
    const bool looks_ahead = kind == "?=" || kind == "?!";
    if (!is_plain && !looks_ahead && kind != "?:" && kind != "?>" && kind != "?i:") refuse("(" + repair_utf8(kind));
    const Piece inner = alternatives(depth, caseless || kind == "?i:");
    if (!skip(")")) refuse("a ( with no )");
    return {"(" + kind + inner.text + ")", looks_ahead || inner.may_be_empty};
  }

  std::string character_class(bool caseless) {
    std::string text = skip("^") ? "[^" : "[";
    if (skip("]")) text += "\\]";
    while (!skip("]")) text += character(true, caseless);
    return text + "]";
  }

  /// One character, or an escape that stands for any of a set.
  std::string character(bool in_class, bool caseless) {
    std::string text = skip("\\") ? escape(in_class) : take_character();
    const bool is_beyond_ascii = static_cast<unsigned char>(text.back()) >= 0x80 || text.find('{') < text.size() - 1;
    if (caseless && is_beyond_ascii) refuse(text + " under (?i:");
    return text;
  }

  std::string escape(bool in_class) {
    std::string name = take_character();
    const unsigned char letter = name[0];
    const auto set = [&](const std::string& members) { return in_class ? members : "[" + members + "]"; };
    const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})" + std::string(in_class ? "" : "¹²³¼½¾");
    if (letter == 'h') return set("0-9a-fA-F");
    if (letter == 'w') return set(word);
    if (letter == 'H' && !in_class) return "[^0-9a-fA-F]";
    if (letter == 'W' && !in_class) return "[^" + word + "]";
    if (letter == 'S' && in_class) return R"(\P{White_Space})";
    if (letter == 'v') return R"(\x0B)";
    if (letter == 'u' && std::min(rest_.find_first_not_of(hex_digits), rest_.size()) >= 4)
      return "\\x{" + take(4) + "}";
    if (letter >= 0x80) return name;
    if (std::isalnum(letter) == 0 || std::string_view("adDefnrsSt").find(name) != std::string_view::npos)
      return "\\" + name;

    const std::string argument = take(rest_.starts_with('{') ? rest_.find('}') + 1 : letter == 'x' ? 2 : 0);
    // A script's name takes more characters in PCRE2, and \x80 and above are bytes to Oniguruma.
    const bool is_category =
        (letter == 'p' || letter == 'P') && argument.size() <= 4 && argument.find_first_of("CLMNPSZ") == 1;
    const bool is_ascii_code =
        argument.size() == 2 && argument[0] < '8' && argument.find_first_not_of(hex_digits) == std::string::npos;
    if (!is_category && !(letter == 'x' && (is_ascii_code || argument.starts_with('{'))))
      refuse("\\" + name + repair_utf8(argument));
    return "\\" + name + argument;
  }

  /// To Oniguruma, the + of {1,3}+ and the ? of {2}? are quantifiers of their own.
  Piece quantified(Piece piece) {
    for (bool is_first = true;; is_first = false) {
      const std::string text = quantifier();
      if (text.empty()) return piece;
      piece.text = (is_first ? piece.text : "(?:" + piece.text + ")") + text;
      piece.may_be_empty |= text[0] == '*' || text[0] == '?' || text.starts_with("{0");
    }
  }

  /// Empty if there is none.
  std::string quantifier() {
    if (rest_.starts_with('*') || rest_.starts_with('+') || rest_.starts_with('?'))
      return take(rest_.size() > 1 && (rest_[1] == '?' || rest_[1] == '+') ? 2 : 1);
    if (!rest_.starts_with('{')) return "";
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    const std::string_view counts = rest_.substr(1, end - 1);
    const auto commas = std::ranges::count(counts, ',');
    if (end == std::string_view::npos || rest_[end] != '}' || commas > 1 || commas == std::ssize(counts)) return "";
    rest_.remove_prefix(end + 1);
    return fmt::format("{{{}{}}}{}", counts[0] == ',' ? "0" : "", counts, commas == 1 && skip("?") ? "?" : "");
  }

  std::string_view pattern_;
  std::string_view rest_;
};

}  // namespace

std::string portable_pattern(const std::string& pattern) { return PatternTranslator(pattern).translate(); }

}  // namespace flashgrad::gpt::detail

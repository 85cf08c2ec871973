// What comes before a BPE's merges: normalising a text, finding its added tokens, and cutting the rest into words.
#include "bpe.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <set>
#include <utility>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

/// A word that has not ended after so many bytes is cut, so that any text takes linear time.
constexpr size_t max_word_bytes = 1 << 20;
/// How many bytes after a word may still change where it ends, but for white space and added tokens. The usual patterns
/// need 8, but one such as \S*\d|. reads on to the next space before it gives up.
constexpr size_t word_lookahead = 1024;

/// Spells out white space, because PCRE2's \s also takes U+180E, which Unicode's does not. Refuses what looks back
/// beyond a word's start or at the text's end, since the text is seen in pieces.
std::string for_pcre2(const std::string& rule) {
  const std::string space = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < rule.size(); ++i) {
    const std::string unit = rule[i] == '\\' ? rule.substr(i++, 2) : rule.substr(i, 1);
    const bool is_anchor = unit == "^" || unit == "$" || unit == "\\b" || rule.compare(i, 3, "(?<") == 0;
    if (in_class ? unit == "[" || rule.compare(i, 2, "&&") == 0 : is_anchor)
      fail("the pre_tokenizer's pattern {:.200} has an anchor, a look-behind or a nested class", rule);
    in_class = unit == "[" || (in_class && unit != "]");
    if (unit == "\\s") {
      result += in_class ? space : "[" + space + "]";
    } else {
      result += unit == "\\S" && !in_class ? "[^" + space + "]" : unit;
    }
  }
  return result;
}

bool is_ascii_byte(unsigned char byte) { return byte < 0x80; }

std::string normalised(std::string_view text) {
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  std::vector<utf8proc_int32_t> codes;
  for (const char32_t character : from_utf8(text)) {
    std::array<utf8proc_int32_t, 8> parts{};  // a character has at most four
    const auto count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  // utf8proc's own sort of a run of marks takes quadratic time.
  const auto mark_class = [](utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::ranges::find(run + 1, codes.end(), 0, mark_class);
    if (!std::ranges::is_sorted(run, end, {}, mark_class)) std::ranges::stable_sort(run, end, {}, mark_class);
    run = end;
  }
  // utf8proc 2.8 lets a Hangul syllable swallow the vowel U+11A7, so each of those starts a new part.
  std::string composed;
  for (auto part = codes.begin(); part != codes.end();) {
    const auto end = std::find(part + 1, codes.end(), 0x11A7);
    composed += to_utf8(std::u32string(part, part + utf8proc_normalize_utf32(&*part, end - part, options)));
    part = end;
  }
  return composed;
}

}  // namespace

std::string in_nfc(std::string_view text) {
  if (std::ranges::all_of(text, is_ascii_byte) || valid_utf8_prefix(text) < text.size()) return std::string(text);
  // Of a run of ASCII, only the last character can join what follows.
  std::string result;
  for (auto done = text.begin(); done != text.end();) {
    const auto beyond_ascii = std::find_if_not(done, text.end(), is_ascii_byte);
    const auto start = beyond_ascii == done ? done : beyond_ascii - 1;
    result.append(done, start);
    done = std::find_if(beyond_ascii, text.end(), is_ascii_byte);
    result += normalised({start, done});
  }
  return result;
}

bool changes_under_nfc(std::string_view text) { return in_nfc(text) != text; }

class PreTokenizer::Pattern {
 public:
  explicit Pattern(const std::string& rule) : code_(compile(rule), pcre2_code_free) {
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where this fails, matching is only slower
  }

  /// The first match, or the empty text at the end. No match holds bytes that are not UTF-8.
  std::string_view find(std::string_view text) const {
    thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const auto search = [&](uint32_t options) {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                         PCRE2_NOTEMPTY | options, match.get(), nullptr);
    };
    int status = search(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(PCRE2_NO_JIT);  // a group that repeats very often
    if (status == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
    if (status < 0) fail("BPE: cutting the text into words failed with PCRE2 error {}", status);
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
    return text.substr(ends[0], ends[1] - ends[0]);
  }

 private:
  static pcre2_code* compile(const std::string& given) {
    const std::string rule = for_pcre2(given);
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(rule.data()), rule.size(),
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF, &error, &offset, nullptr);
    if (code != nullptr) return code;
    fail("the pre_tokenizer's pattern {:.200} fails with PCRE2 error {}", given, error);
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_;
};

PreTokenizer::PreTokenizer(const BpeVocabulary& vocabulary)
    : prefix_space_(vocabulary.prefix_space), nfc_(vocabulary.nfc) {
  if (vocabulary.splits.size() > 16) throw Error("the pre_tokenizer has more than 16 steps");
  for (const std::string& rule : vocabulary.splits) splits_.emplace_back(rule);
  if (splits_.empty()) splits_.emplace_back(gpt2_words);
  for (const std::string& token : vocabulary.added_first) added_first_.add(token);
  const std::set<std::string> first(vocabulary.added_first.begin(), vocabulary.added_first.end());
  for (const std::string& token : vocabulary.added) {
    if (!first.contains(token)) added_later_.add(token);
  }
}

PreTokenizer::~PreTokenizer() = default;

void TokenFinder::add(const std::string& token) {
  if (token.empty() || repair_utf8(token) != token) throw Error("an added BPE token is empty or is not UTF-8");
  uint64_t node = 0;
  for (const unsigned char byte : token) node = children_.emplace(node << 8 | byte, children_.size() + 1).first->second;
  ends_token_.resize(children_.size() + 1);
  ends_token_[node] = true;
  starts_token_[static_cast<unsigned char>(token[0])] = true;
  longest_ = std::max(longest_, token.size());
}

std::string_view TokenFinder::find(std::string_view text) const {
  for (size_t start = 0; longest_ > 0 && start < text.size(); ++start) {
    if (!starts_token_[static_cast<unsigned char>(text[start])]) continue;
    size_t length = 0;
    uint64_t node = 0;
    for (size_t i = start; i < text.size(); ++i) {
      const auto child = children_.find(node << 8 | static_cast<unsigned char>(text[i]));
      if (child == children_.end()) break;
      node = child->second;
      if (ends_token_[node]) length = i + 1 - start;
    }
    if (length > 0) return text.substr(start, length);
  }
  return text.substr(text.size());
}

void WordStream::add(std::string_view bytes, bool last, const Visitor& visit) {
  std::string_view rest = unsearched_ += bytes;
  // A token that starts in the last bytes may go on in the next piece.
  const size_t held_back = last ? 0 : rules_.added_first_.longest();
  while (true) {
    const std::string_view token = rules_.added_first_.find(rest);
    const size_t start = token.data() - rest.data();
    if (start + held_back >= rest.size()) break;
    add_segment(rest.substr(0, start), true, visit);
    visit(token, true);
    rest.remove_prefix(start + token.size());
  }
  const size_t kept = std::min(held_back, rest.size());
  add_segment(rest.substr(0, rest.size() - kept), last, visit);
  unsearched_.erase(0, unsearched_.size() - kept);
}

void WordStream::add_segment(std::string_view bytes, bool last, const Visitor& visit) {
  if (!rules_.nfc_) {
    pending_ += bytes;
  } else {
    // Nothing joins an ASCII character to what comes before it.
    const auto ascii = std::find_if(bytes.rbegin(), bytes.rend(), is_ascii_byte);
    const size_t ready = last ? bytes.size() : bytes.rend() - ascii - 1;
    if (last || ascii != bytes.rend()) {
      pending_ += in_nfc(std::exchange(unnormalised_, {}).append(bytes.substr(0, ready)));
      bytes.remove_prefix(ready);
    }
    unnormalised_ += bytes;
  }
  if (last || pending_.size() > max_word_bytes) {
    consume(0, visit);
  } else {
    // How a run of white space is cut may depend on its very end.
    const size_t blank = pending_.size() - (pending_.find_last_not_of(" \t\n\v\f\r") + 1);
    consume(std::min<size_t>(blank, 1 << 17) + rules_.added_later_.longest() + word_lookahead, visit);
  }
  starts_segment_ = starts_segment_ || last;
}

void WordStream::consume(size_t held_back, const Visitor& visit) {
  while (used_ + held_back < pending_.size()) {
    std::string_view added = rules_.added_later_.find(std::string_view(pending_).substr(used_));
    const bool is_plain = added.data() != &pending_[used_];
    if (is_plain && std::exchange(starts_segment_, false) && rules_.prefix_space_ && pending_[used_] != ' ') {
      // Overwriting the added token that came before saves moving the rest.
      if (used_ == 0) {
        pending_.insert(0, " ");
      } else {
        pending_[--used_] = ' ';
      }
      continue;
    }
    const char* limit = pending_.data() + pending_.size() - held_back;
    if (!split({&pending_[used_], added.data()}, 0, limit, visit) || added.empty() ||
        added.data() + added.size() > limit)
      break;
    visit(added, true);
    used_ += added.size();
    starts_segment_ = true;
  }
  pending_.erase(0, std::exchange(used_, 0));
}

bool WordStream::split(std::string_view text, size_t level, const char* limit, const Visitor& visit) {
  if (text.empty()) return true;
  if (level == rules_.splits_.size()) {
    if (text.data() + text.size() > limit) return false;
    visit(text, false);
    used_ += text.size();
    return true;
  }
  while (!text.empty()) {
    const std::string_view match = rules_.splits_[level].find(text);
    if (!split({text.data(), match.data()}, level + 1, limit, visit) || !split(match, level + 1, limit, visit))
      return false;
    text.remove_prefix(match.data() + match.size() - text.data());
  }
  return true;
}

}  // namespace flashgrad::gpt::detail

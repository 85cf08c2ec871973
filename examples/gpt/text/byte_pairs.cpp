#include "byte_pairs.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <algorithm>
#include <queue>

#include "utf8.h"

namespace flashgrad::gpt::detail {

namespace {

/// GPT-2's rule for words. White space is spelled out because PCRE2's \s also takes U+180E, which Unicode's does not.
/// Runs are cut at PCRE2's largest count, so that a text with no spaces still takes linear time and little memory.
constexpr const char* word_rule = R"('s|'t|'re|'ve|'m|'ll|'d)"
                                  R"(| ?\p{L}{1,65535}| ?\p{N}{1,65535}| ?[^\t-\r\x{85}\p{Z}\p{L}\p{N}]{1,65535})"
                                  R"(|[\t-\r\x{85}\p{Z}]{1,65535}(?![^\t-\r\x{85}\p{Z}])|[\t-\r\x{85}\p{Z}])";

constexpr size_t max_remembered_words = 1 << 17;
constexpr size_t max_remembered_word_bytes = 32;

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

/// A rule that matches any of `tokens`, the longest first.
std::string rule_for_any(std::vector<std::string> tokens) {
  std::sort(tokens.begin(), tokens.end(), [](const auto& a, const auto& b) { return a.size() > b.size(); });
  std::string rule;
  for (const std::string& token : tokens) {
    if (!rule.empty()) rule += '|';
    for (const char32_t character : from_utf8(token)) rule += fmt::format("\\x{{{:x}}}", uint32_t{character});
  }
  return rule;
}

}  // namespace

std::string spell_byte(unsigned char byte) {
  // The unprintable bytes are 0 to 32, 127 to 160, and 173.
  const int character = byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 162 + byte : byte == 173 ? 323 : byte;
  return to_utf8(std::u32string(1, static_cast<char32_t>(character)));
}

/// A compiled regular expression, for valid UTF-8.
class BytePairs::Pattern {
 public:
  explicit Pattern(const std::string& rule) : code_(compile(rule), pcre2_code_free) {
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where this fails, matching is only slower
  }

  /// The first match, or the empty text at the end.
  std::string_view find(std::string_view text) const {
    thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
    if (status < 0) throw Error(fmt::format("BPE: cutting the text into words failed with PCRE2 error {}", status));
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
    return text.substr(ends[0], ends[1] - ends[0]);
  }

 private:
  static pcre2_code* compile(const std::string& rule) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(rule.data()), rule.size(), PCRE2_UTF, &error, &offset, nullptr);
    if (code == nullptr) throw Error(fmt::format("BPE: a splitting rule fails with PCRE2 error {}", error));
    return code;
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_;
};

void BytePairs::Stream::add(std::string_view bytes, bool last, std::vector<int32_t>& ids) {
  pending_ += bytes;
  const size_t unsettled = last ? 0 : pairs_.lookahead_;
  if (pending_.size() > unsettled) pending_.erase(0, consume(pending_.size() - unsettled, ids));
}

/// Takes the words and added tokens that lie within the first `limit` bytes. Returns how many bytes those are.
size_t BytePairs::Stream::consume(size_t limit, std::vector<int32_t>& ids) {
  size_t used = 0;
  while (used < limit) {
    const std::string_view rest = std::string_view(pending_).substr(used);
    const std::string_view added = pairs_.added_ ? pairs_.added_->find(rest) : rest.substr(rest.size());
    for (std::string_view plain = rest.substr(0, added.data() - rest.data()); !plain.empty();) {
      const std::string_view word = pairs_.words_->find(plain);
      if (used + word.size() > limit) return used;
      std::ranges::copy(ids_of(word), std::back_inserter(ids));
      plain.remove_prefix(word.size());
      used += word.size();
    }
    if (added.empty() || used + added.size() > limit) break;
    ids.push_back(pairs_.added_ids_.at(std::string(added)));
    used += added.size();
  }
  return used;
}

const std::vector<int32_t>& BytePairs::Stream::ids_of(std::string_view word) {
  if (word.size() > max_remembered_word_bytes) return long_word_ = pairs_.encode_word(word);
  if (remembered_.size() == max_remembered_words) remembered_.clear();
  std::vector<int32_t>& ids = remembered_[std::string(word)];
  if (ids.empty()) ids = pairs_.encode_word(word);
  return ids;
}

BytePairs::BytePairs(BpeVocabulary vocabulary)
    : vocabulary_(std::move(vocabulary)), words_(std::make_unique<Pattern>(word_rule)) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) ids.emplace(vocabulary_.tokens[id], id);
  const auto id_of = [&](std::string_view token) {
    const auto found = ids.find(token);
    if (found == ids.end()) throw Error(fmt::format("the BPE vocabulary lacks the token \"{}\"", token));
    return found->second;
  };

  std::unordered_map<char32_t, char> bytes;
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = id_of(spell_byte(byte));
    bytes[next_utf8(spell_byte(byte)).character] = static_cast<char>(byte);
  }
  for (const std::string& spelling : vocabulary_.tokens) {
    std::string& token = tokens_.emplace_back();
    for (const char32_t character : from_utf8(spelling)) {
      const auto found = bytes.find(character);
      token += found == bytes.end() ? to_utf8({&character, 1}) : std::string(1, found->second);
    }
  }

  for (size_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
    const std::string& merge = vocabulary_.merges[rank];
    const size_t space = merge.find(' ');
    if (space == std::string::npos) throw Error(fmt::format("the BPE merge \"{}\" is not two tokens", merge));
    const std::string left = merge.substr(0, space);
    const std::string right = merge.substr(space + 1);
    merges_[pair_key(id_of(left), id_of(right))] = {static_cast<int32_t>(rank), id_of(left + right)};
  }

  for (const std::string& token : vocabulary_.added) {
    if (token.empty() || repair_utf8(token) != token) throw Error("an added BPE token is empty or is not UTF-8");
    added_ids_[token] = id_of(token);
    tokens_[id_of(token)] = token;
    lookahead_ = std::max(lookahead_, token.size() + 4);
  }
  if (!added_ids_.empty()) added_ = std::make_unique<Pattern>(rule_for_any(vocabulary_.added));
}

BytePairs::~BytePairs() = default;

std::optional<int64_t> BytePairs::added_id(const std::string& token) const {
  const auto found = added_ids_.find(token);
  if (found == added_ids_.end()) return {};
  return found->second;
}

std::vector<int32_t> BytePairs::encode_word(std::string_view word) const {
  // A linked list, in which a merge keeps the left part and drops the right one.
  struct Part {
    int32_t id;
    int previous;
    int next;
  };
  const int size = static_cast<int>(word.size());
  std::vector<Part> parts(size);
  for (int i = 0; i < size; ++i) parts[i] = {byte_ids_[static_cast<unsigned char>(word[i])], i - 1, i + 1};

  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || parts[left].next == size) return nullptr;
    const auto found = merges_.find(pair_key(parts[left].id, parts[parts[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using RankAndPlace = std::pair<int32_t, int>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> queue;
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };

  for (int i = 0; i < size; ++i) offer(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // an earlier merge took one of the two
    Part& dropped = parts[parts[left].next];
    parts[left].id = merge->result;
    parts[left].next = dropped.next;
    if (dropped.next < size) parts[dropped.next].previous = left;
    dropped.next = size;
    offer(parts[left].previous);
    offer(left);
  }

  std::vector<int32_t> ids;
  for (int i = 0; i < size; i = parts[i].next) ids.push_back(parts[i].id);
  return ids;
}

}  // namespace flashgrad::gpt::detail

// String helpers: UTF-8, numbers and durations. Also error helpers and a scope guard.
#pragma once

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include <charconv>
#include <functional>

namespace flashgrad::gpt {

/// Throws an Error with this message.
template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> pattern, Values&&... values) {
  throw Error(fmt::format(pattern, std::forward<Values>(values)...));
}

}  // namespace flashgrad::gpt

namespace flashgrad::gpt::detail {

inline constexpr char32_t replacement_character = 0xFFFD;

struct Utf8Step {
  char32_t character;  ///< U+FFFD for invalid bytes
  size_t length;       ///< in bytes, at least 1
};

/// The first character of `bytes`, which may not be empty.
Utf8Step next_utf8(std::string_view bytes);
std::string to_utf8(std::u32string_view characters);
/// U+FFFD stands for whatever is not a character.
std::u32string from_utf8(std::string_view bytes);
inline std::string repair_utf8(std::string_view bytes) { return to_utf8(from_utf8(bytes)); }
/// How many bytes at the start are whole characters.
size_t valid_utf8_prefix(std::string_view bytes);
/// How many bytes at the end start a character without finishing it.
size_t unfinished_utf8(std::string_view bytes);

std::string lowercased(std::string text);
/// Without the spaces and tabs at its ends.
std::string trimmed(std::string_view text);
/// Valid UTF-8 with no character that would act on a terminal or reorder its neighbours. Tabs and line feeds stay.
std::string harmless(std::string_view text);
/// `text` as one word of a shell command.
std::string shell_word(const std::string& text);

/// As in "1,115,394".
std::string with_commas(int64_t number);
/// As in "950", "12.5k" or "3M".
std::string short_number(double value);
/// As in "8.2 s", "4 min 05 s" or "3 h 20 min".
std::string short_duration(double seconds);

/// All of `text` as a T. The error calls it `what`.
template <class T>
T parse_number(const std::string& text, const std::string& what, [[maybe_unused]] int base = 10) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = [&] {
    const char* start = text.data() + (text.starts_with('+') ? 1 : 0);
    if constexpr (std::is_integral_v<T>) {
      return std::from_chars(start, end, value, base);
    } else {
      return std::from_chars(start, end, value);
    }
  }();
  if (error != std::errc() || stop != end) {
    throw Error(what + (std::is_integral_v<T> ? " must be a whole number" : " must be a number") + ", not \"" + text +
                "\"");
  }
  return value;
}

/// Reads \n, \r, \t and \\ as C does. Any other backslash stays, as in \end.
inline std::string unescaped(std::string_view text) {
  constexpr std::string_view letters = "nrt\\";
  constexpr std::string_view meanings = "\n\r\t\\";
  std::string result;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t escape = text[at] == '\\' && at + 1 < text.size() ? letters.find(text[at + 1]) : letters.npos;
    result += escape == letters.npos ? text[at] : meanings[escape];
    if (escape != letters.npos) ++at;
  }
  return result;
}

/// A scope guard: calls a function when the scope ends, also by an exception.
class AtScopeEnd {
 public:
  explicit AtScopeEnd(std::function<void()> action) : action_(std::move(action)) {}
  ~AtScopeEnd() { action_(); }
  AtScopeEnd(const AtScopeEnd&) = delete;

 private:
  std::function<void()> action_;
};

/// Runs `work`, and prefixes `context` to any Error's message. OutOfMemory passes unchanged, since the input is not at
/// fault.
template <class Work>
auto explaining(const std::string& context, Work work) {
  try {
    return work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    throw Error(context + error.what());
  }
}

}  // namespace flashgrad::gpt::detail

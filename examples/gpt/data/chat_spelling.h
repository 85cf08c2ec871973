// One spelling for the many that a Jinja template can have, so that templates can be compared without being run.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

inline constexpr std::string_view code_start = "⟦";
inline constexpr std::string_view code_end = "⟧";

/// Text stands as it is written out, be it from a string or from between the tags. A statement becomes ⟦%if a.b=='c'⟧,
/// and each other term of an output's sum ⟦a.b|trim⟧. Comments, the white space that transformers' settings drop, and
/// its `generation` tags are gone. Empty if it is very long, leaves a tag open, or has a rare escape in a string.
std::optional<std::string> canonical_template(std::string_view source);

}  // namespace flashgrad::gpt::detail

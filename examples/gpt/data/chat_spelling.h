// A canonical form of Jinja templates, so that they can be compared without being run.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

inline constexpr std::string_view code_start = "⟦";
inline constexpr std::string_view code_end = "⟧";

/// Literal text appears as it would be output, whether it comes from a string or from between tags. A statement becomes
/// ⟦%if a.b=='c'⟧, and any other term of an output expression ⟦a.b|trim⟧. Comments, the white space that transformers'
/// settings strip, and its `generation` tags are dropped. Empty if the template is very long, leaves a tag open, or has
/// a rare escape in a string.
std::optional<std::string> canonical_template(std::string_view source);

}  // namespace flashgrad::gpt::detail

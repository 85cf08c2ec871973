// --items jsonl:FIELD: the text in a line of JSON.
#pragma once

#include <string>

namespace flashgrad::gpt::detail {

/// The string in that field of the line's object. It also takes what Python writes beyond JSON: NaN, Infinity, and half
/// of a surrogate pair, which becomes U+FFFD. An error's message goes on from the line's name, as in "is not JSON".
std::string json_field(std::string line, const std::string& field);

}  // namespace flashgrad::gpt::detail

// What must hold for any bytes at all. The tests give these seeded mutations, and ./fuzz gives them to libFuzzer.
#pragma once

#include <string_view>

namespace flashgrad::test {

/// Each returns whether the input was accepted, and throws std::logic_error if a rule is broken.
bool fuzz_safetensors(std::string_view input);
bool fuzz_text(std::string_view input);

}  // namespace flashgrad::test

#pragma once

#include "../data/tokenizer.h"
#include "../language_model.h"

namespace flashgrad::gpt::detail {

/// A section of the report: every head's attention weights for the start of `prompt`, and one of them enlarged.
std::string attention_section(const LanguageModel& model, const Tokenizer& tokenizer, std::vector<int64_t> prompt);

}  // namespace flashgrad::gpt::detail

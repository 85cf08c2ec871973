// What is learned of a user's code by running a copy of it on made-up tokens.
#pragma once

#include <flashgrad/tensor/generator.h>

#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// While it lives, what is drawn from the default generator does not count.
class TrialDraws {
 public:
  TrialDraws() = default;
  ~TrialDraws() { default_generator().set_state(before_); }
  TrialDraws(const TrialDraws&) = delete;
  TrialDraws& operator=(const TrialDraws&) = delete;

 private:
  Generator::State before_ = default_generator().state();
};

/// Whether this is one of the attentions that our tests put through both trials, so that a run need not.
bool is_tested_attention(const std::string& text);

/// Throws, naming the model or the attention, if a prediction depends on later tokens.
void check_no_look_ahead(const ModelConfig& config, Device device);

/// Whether a Gpt's attention gives an item the same alone as anywhere in a packed row. False if the context is too long
/// to try.
bool attention_keeps_items_apart(const ModelConfig& config, Device device);

}  // namespace flashgrad::gpt::detail

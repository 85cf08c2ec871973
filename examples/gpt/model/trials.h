// What is learned of a user's code by running it on a few tokens.
#pragma once

#include <flashgrad/tensor/generator.h>

#include "../model_registry.h"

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

/// Whether every layer's attention gives an item the same alone as packed after another. One that attends with the
/// options that it is given does; a recurrent one must read the items' positions.
bool attention_keeps_items_apart(const ModelConfig& config);

}  // namespace flashgrad::gpt::detail

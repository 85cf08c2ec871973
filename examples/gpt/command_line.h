// flashgrad-gpt as a function, for a program that brings its own model or attention. docs/extending.md is the guide.
#pragma once

#include "attention_registry.h"
#include "config/optimizers.h"
#include "model/model_registry.h"

namespace flashgrad::gpt {

/// Runs train, sweep, sample, chat, eval, score, compare or export, with whatever has been registered. It prints any
/// error, and returns the exit status.
int command_line(int argc, char** argv);

}  // namespace flashgrad::gpt

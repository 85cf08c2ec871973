// flashgrad-bench's command line.
#include <CLI/CLI.hpp>
#include <iostream>
#include <limits>

#include "bench.h"

namespace flashgrad::bench {
namespace {

CLI::Validator positive() { return CLI::Range(1, std::numeric_limits<int>::max()).description(""); }

/// A subcommand, and the options that its flags fill in.
struct Command {
  Command(CLI::App& program, const char* name, const char* help, void (*run)(const Options&), Options defaults = {})
      : app(program.add_subcommand(name, help)), options(std::make_shared<Options>(std::move(defaults))) {
    const CLI::Option* device =
        app->add_option("--device", "auto, cpu or cuda")->type_name("TEXT")->default_str("auto");
    app->add_flag("--json", options->json, "Print one JSON object a line");
    app->callback([run, device, options = options] {
      options->device = gpt::choose_device(device->as<std::string>());
      run(*options);
    });
  }

  CLI::Option* cases(const char* help) const { return app->add_option("cases", options->cases, help); }
  void number(const char* flag, int Options::*field, const char* help) const {
    app->add_option(flag, (*options).*field, help)->check(positive())->capture_default_str();
  }
  /// A flag of `flashgrad-gpt train`, which checks its value.
  void setting(const std::string& name, const char* help) const {
    const auto set = [name, options = options](const std::string& value) { options->settings[name] = value; };
    app->add_option_function<std::string>("--" + name, set, help);
  }
  void profile() const { app->add_flag("--profile", options->profile, "Then print each op's time"); }

  CLI::App* app;
  std::shared_ptr<Options> options;
};

void add_attention(CLI::App& program) {
  const Command command(program, "attention", "Attention, forward and backward: 16 bits on a GPU, float32 on the CPU",
                        run_attention, {.cases = {"plain", "variants"}, .rounds = 15});
  command.cases("memory gives the peak at two lengths [default: plain and variants]")
      ->check(CLI::IsMember({"plain", "variants", "memory"}));
  std::map<std::string, AttentionKernel> kernels;
  for (int i = 0; i <= static_cast<int>(AttentionKernel::turing); ++i) {
    kernels.emplace(name(static_cast<AttentionKernel>(i)), static_cast<AttentionKernel>(i));
  }
  const auto force = [kernels, options = command.options](const std::string& key) {
    options->kernel = kernels.at(key);
  };
  command.app->add_option_function<std::string>("--kernel", force, "Force this kernel")->check(CLI::IsMember(kernels));
  command.app->add_option("--shape", command.options->shape, "BATCHxHEADSxLENGTHxSIZE, in place of the standard shapes")
      ->delimiter('x')
      ->expected(4)
      ->allow_extra_args(false)
      ->check(positive());
  command.number("--rounds", &Options::rounds, "Timed rounds, of which the median counts");
}

void add_library_benchmarks(CLI::App& program) {
  add_attention(program);

  const Command fuse(program, "fuse", "SwiGLU, fused against composed, forward plus backward", run_fuse);
  fuse.number("--rows", &Options::rows, "Rows of each input");
  fuse.number("--width", &Options::width, "Columns of each input");

  const Command growth(program, "growth", "Work on the CPU that must grow linearly, at a size and at ten times it",
                       run_growth);

  const Command ops(program, "ops", "Every op in float32, forward plus backward", run_ops);
  ops.cases("Times only the cases whose code has one of these words");

  const Command recurrent(program, "recurrent", "Linear attention as the gated delta rule, forward plus backward",
                          run_recurrent, {.rounds = 7});
  recurrent.cases("A set of shapes [default: the device's]")->check(CLI::IsMember({"cpu", "cuda", "lengths", "small"}));
  recurrent.number("--rounds", &Options::rounds, "Timed rounds, of which the median counts");
  recurrent.app->add_option("--save", recurrent.options->save,
                            "A folder for the inputs and results, for a peer to check");
  recurrent.profile();

  const Command rows(program, "rows", "A matmul of a few rows, as in decoding, against the memory's bandwidth",
                     run_rows, {.rounds = 9});
  rows.number("--memory-mb", &Options::memory_mb, "The weight's size");
  rows.number("--rounds", &Options::rounds, "Pairs of timings, whose median ratio counts");

  const Command zoo(
      program, "zoo", "A training step of models in plain ops: large on a GPU, and small on the CPU", run_zoo,
      {.cases = {"llama", "speedrun", "experts", "gru", "vit", "resnet", "mamba", "kan"}, .rounds = 9, .steps = 3});
  zoo.cases("llama, speedrun, experts, gru, vit, resnet, mamba or kan [default: these]; or unet, tagger or gat");
  zoo.number("--steps", &Options::steps, "Steps in each timed round");
  zoo.number("--rounds", &Options::rounds, "Timed rounds with fusion, and as many without");
  zoo.app->add_flag("--small", zoo.options->small, "Take the CPU's sizes on a GPU too");
  zoo.app->add_flag("--count", zoo.options->count,
                    "Time nothing, but count a small step's passes over memory and their megabytes");
  zoo.profile();
}

void add_gpt_benchmarks(CLI::App& program) {
  const Command bpe(program, "bpe", "Training a BPE, and how many tokens the text then has", run_bpe);
  bpe.cases("Text files")->required();
  bpe.number("--size", &Options::vocabulary, "Tokens in the vocabulary");

  const Command lora(program, "lora", "A run's step with LoRA of rank 8", run_lora, {.settings = {{"context", "512"}}});
  lora.cases("Models' folders")->required();
  lora.setting("items", "The kind of items, such as chat or pairs [default: none]");
  lora.setting("context", "Tokens in each sequence [default: 512]");

  const Command settings(program, "settings",
                         "A run's step with some settings of `train`, against the preset's plain step", run_settings);
  settings.cases("NAME=VALUE, or several joined by commas [default: each attention, and each kind of items but chat]");
  settings.setting("preset", "[default: baby on a GPU, else tiny]");

  for (const Command& run : {lora, settings}) {
    run.app
        ->add_option("--steps", run.options->steps,
                     "Timed steps, of which the median counts [default: 50 on a GPU, else 5]")
        ->check(positive());
    run.setting("batch", "In place of what a run takes");
  }

  const Command parts(program, "parts", "A training step with one part of the GPT restated in plain ops", run_parts,
                      {.rounds = 41});
  parts.cases("Presets [default: tiny and tiny-fast on the CPU; baby and fast on a GPU]");
  parts.number("--rounds", &Options::rounds, "Pairs of timings, whose median ratio counts");
  for (const char* name : {"batch", "dtype"}) parts.setting(name, "In place of what a run takes");
  parts.profile();

  const Command sample(program, "sample",
                       "Generation: presets with and without the KV cache, and stored models after a prompt",
                       run_sample, {.cases = {"baby"}});
  sample.cases("Presets or models' folders [default: baby]");
  sample.number("--prompt", &Options::prompt, "Tokens in a stored model's prompt");
  sample.number("--tokens", &Options::tokens, "New tokens to time after it");
  sample.number("--memory-mb", &Options::memory_mb, "How much memory to measure its bandwidth on");

  const Command step(program, "step", "One training step of a GPT", run_step, {.steps = 10});
  step.cases("Presets [default: tiny on the CPU; baby and gpt2 on a GPU]");
  step.number("--steps", &Options::steps, "Steps in each of five timed rounds");
  for (const char* name : {"batch", "dropout", "dtype"}) step.setting(name, "In place of what a run takes");
  step.profile();
}

}  // namespace
}  // namespace flashgrad::bench

int main(int argc, char** argv) try {
  CLI::App program("Times flashgrad. bench/compare.py runs this beside PyTorch.", "flashgrad-bench");
  program.require_subcommand(1);
  flashgrad::bench::add_library_benchmarks(program);
  flashgrad::bench::add_gpt_benchmarks(program);
  CLI11_PARSE(program, argc, argv);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "flashgrad-bench: " << error.what() << '\n';
  return 1;
}

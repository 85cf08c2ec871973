// flashgrad-gpt's flags. docs/cli.md is its manual.
#include <CLI/CLI.hpp>
#include <iostream>

#include "commands.h"
#include "help.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr int usage_status = 2;

CLI::Option* add_path(CLI::App& app, const std::string& name, std::filesystem::path& path, const std::string& help) {
  return app.add_option_function<std::string>(
      name, [&path](const std::string& text) { path = text; }, help);
}

void add_model_choice(CLI::App& app, ModelChoice& choice) {
  app.add_option("model", choice.path, "A run's folder, a checkpoint file, or a folder with a Hugging Face GPT-2")
      ->required()
      ->type_name("DIR");
  app.add_option("--checkpoint", choice.checkpoint, "Which of a run's checkpoints to use [default: best]")
      ->check(CLI::IsMember({"best", "last"}));
  app.add_option("--device", choice.device, "auto, cpu or cuda")->capture_default_str();
}

void add_settings(CLI::App& app, Overrides& overrides) {
  for (const SettingDescription& setting : setting_descriptions()) {
    const std::string flag = "--" + setting.name;
    const auto set = [&overrides, name = setting.name](const std::string& value) { overrides[name] = value; };
    const auto turn = [set](int64_t count) { set(count > 0 ? "true" : "false"); };
    CLI::Option* option =
        setting.type.empty()
            ? app.add_flag_function(flag, turn, help_for(setting))
            : app.add_option_function<std::string>(flag, set, help_for(setting))->type_name(setting.type);
    option->group(setting.group)->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
}

void add_train(CLI::App& app, TrainCommand& command) {
  RunOptions& run = command.run;
  app.add_option("--data", run.data, "Text files, or folders of them")->type_name("PATH");
  app.add_option("--val-data", run.val_data, "The validation text [default: the last 10% of --data]")
      ->type_name("PATH");
  add_path(app, "--out", run.folder, "The folder for checkpoints, metrics.jsonl and report.html")->type_name("DIR");
  app.add_flag("--overwrite", run.overwrite, "Replace the run that --out holds");
  app.add_option("--resume", command.resume, "Continue this run; a larger --steps extends it")->type_name("DIR");
  add_path(app, "--init-from", run.init_from, "Fine-tune this run's model, or a Hugging Face GPT-2")->type_name("DIR");
  app.add_option("--stop-after", run.stop_after, "Save and stop after this step, as Ctrl-C would");
  app.add_flag("--profile", run.profile, "Print each op's time, FLOP/s and bytes/s over a few steps");
  add_settings(app, run.overrides);
  app.footer(train_footer);
}

void add_sample(CLI::App& app, SampleCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--prompt", command.prompt, "The text to continue [default: none]");
  app.add_option("--tokens", command.tokens, "The most tokens to generate")->capture_default_str();
  app.add_option("--temperature", command.temperature, "Higher is more varied; 0 is greedy")->capture_default_str();
  app.add_option("--top-k", command.top_k, "Draw among the K likeliest tokens; 0 among all")->capture_default_str();
  app.add_option("--top-p", command.top_p, "Draw among the fewest tokens with this total probability")
      ->capture_default_str();
  app.add_option("--stop", command.stop, "End just before this text; may be repeated")->allow_extra_args(false);
  app.add_option("--samples", command.samples, "How many texts to write")->capture_default_str();
  app.add_option_function<uint64_t>(
      "--seed", [&command](uint64_t seed) { command.seed = seed; },
      "Makes the text repeatable [default: a new seed each time]");
  app.add_flag("--no-cache", command.no_cache, "Read the whole window again for each token");
  app.footer(R"(Examples:
  flashgrad-gpt sample runs/book --prompt "Once upon" --tokens 300
  flashgrad-gpt sample runs/book --top-p 0.9 --stop . --samples 5 --seed 1)");
}

void add_eval(CLI::App& app, EvalCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--data", command.data, "Text files, or folders of them")->type_name("PATH");
  app.add_option("--encoding", command.encoding, "auto, utf-8, utf-16, windows-1252 or bytes")->capture_default_str();
  app.add_option("--replace-unseen", command.replace_unseen, "Read characters that the model has not seen as this one")
      ->type_name("CHAR");
  app.add_flag("--json", command.json, "Print one JSON object");
  app.footer("Example:\n  flashgrad-gpt eval runs/book --data other.txt --json");
}

void add_export(CLI::App& app, ExportCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--to", command.to, "The folder to write")->required()->type_name("FOLDER");
  app.add_flag("--overwrite", command.overwrite, "Replace a model that the folder holds");
  app.footer("Example:\n  flashgrad-gpt export runs/book --to book-gpt2");
}

void add_compare(CLI::App& app, CompareCommand& command) {
  app.add_option("runs", command.runs, "The runs' folders")->required()->type_name("DIR");
  app.add_option("--out", command.out, "The page with the curves")->type_name("FILE")->capture_default_str();
  app.footer("Example:\n  flashgrad-gpt compare runs/plain runs/alibi");
}

/// Takes from a file of `flag = value` lines what the command line has left out.
void apply_config(CLI::App& app, const std::string& file) {
  const auto given = [&](const std::string& flag) {
    const CLI::Option* option = app.get_option_no_throw(flag);
    return option != nullptr && option->count() > 0;
  };
  const bool length_given = given("--steps") || given("--minutes");
  if (!std::filesystem::is_regular_file(file)) throw Error("--config " + file + " is not a file");
  for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_file(file)) {
    const bool section_mark = item.name == "++" || item.name == "--";
    if (section_mark) continue;
    // The section of another command is for that command. Asking for one that does not exist throws.
    if (!item.parents.empty() && app.get_parent()->get_subcommand(item.parents[0]) != &app) continue;
    std::string flag = "--" + item.name;
    std::replace(flag.begin(), flag.end(), '_', '-');
    CLI::Option* option = app.get_option_no_throw(flag);
    if (option == nullptr || flag == "--config" || flag == "--help") {
      throw Error(file + ": \"" + item.name + "\" is not a flag of " + app.get_name() +
                  "; lines look like: steps = 100");
    }
    if (given(flag) || (length_given && (flag == "--steps" || flag == "--minutes"))) continue;
    option->add_result(item.inputs)->run_callback();
  }
}

template <class Command>
void add_command(CLI::App& program, const char* name, const char* summary, void (*add_flags)(CLI::App&, Command&),
                 int& status) {
  CLI::App* app = program.add_subcommand(name, summary);
  const auto command = std::make_shared<Command>();
  add_flags(*app, *command);
  const CLI::Option* config =
      app->add_option("--config", "A TOML file of lines `flag = value`; the command line wins")->type_name("FILE");
  app->callback([app, command, config, &status] {
    if (config->count() > 0) apply_config(*app, config->as<std::string>());
    status = run(*command);
  });
}

int run_program(int argc, char** argv) {
  CLI::App program("Trains a GPT on your own text, and writes more like it.", "flashgrad-gpt");
  program.set_version_flag("--version", "flashgrad-gpt " FLASHGRAD_VERSION);
  program.require_subcommand(0, 1);
  program.get_formatter()->column_width(34);
  int status = 0;
  add_command(program, "train", "Train a model, or resume or fine-tune one", add_train, status);
  add_command(program, "sample", "Write text with a model", add_sample, status);
  add_command(program, "eval", "Measure a model's loss on a text", add_eval, status);
  add_command(program, "compare", "Put runs side by side", add_compare, status);
  add_command(program, "export", "Write a model for Hugging Face transformers", add_export, status);
  program.footer(R"(Examples:
  flashgrad-gpt train --data book.txt --out runs/book
  flashgrad-gpt sample runs/book --prompt "Once upon"
  flashgrad-gpt train --help)");
  try {
    program.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : usage_status;
  }
  if (!program.get_subcommands().empty()) return status;
  std::cerr << program.help();
  return usage_status;
}

}  // namespace
}  // namespace flashgrad::gpt::cli

int main(int argc, char** argv) {
  try {
    return flashgrad::gpt::cli::run_program(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "flashgrad-gpt: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "flashgrad-gpt: " + std::string(error.what()) + "\n";
  }
  return 1;
}

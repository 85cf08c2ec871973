// The commands' flags, and what each means. help.cpp lays that out.
#include "../command_line.h"

#include <CLI/CLI.hpp>
#include <set>

#include "../util/strings.h"
#include "commands.h"
#include "suggestions.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr int usage_status = 2;

std::string marked(const std::string& argument) {
  const bool is_special = argument.ends_with(']') || argument.ends_with('=') || argument == "++";
  return is_special ? argument + literal_mark : argument;
}

std::string unmarked(std::string value) {
  if (value.ends_with(literal_mark)) value.pop_back();
  return value;
}

/// The error for a value that a flag without arguments cannot take, or nothing.
std::string unless_boolean(const std::string& value) {
  const std::set<std::string> known = {"true", "false", "yes", "no", "on", "off", "1", "0"};
  return known.contains(CLI::detail::to_lower(value)) ? "" : "must be true or false, not \"" + value + "\"";
}

CLI::Option* add_path(CLI::App& app, const std::string& name, std::filesystem::path& path, const std::string& help) {
  return app.add_option_function<std::string>(
      name, [&path](const std::string& text) { path = text; }, help);
}

/// CLI11 would take a leading zero for octal.
template <class T, class Target>
CLI::Option* add_whole(CLI::App& app, const std::string& name, Target& target, const std::string& help) {
  const auto set = [&target, name](const std::string& text) {
    const bool is_hexadecimal = text.starts_with("0x");
    target = detail::parse_number<T>(text.substr(is_hexadecimal ? 2 : 0), name, is_hexadecimal ? 16 : 10);
  };
  return app.add_option_function<std::string>(name, set, help)->type_name("INT");
}

/// Its error reads as that of a setting with choices.
CLI::Option* one_of(CLI::Option* option, const std::string& choices) {
  return option->type_name(choices)->check([choices](const std::string& value) {
    const std::vector<std::string> known = CLI::detail::split(choices, '|');
    return std::ranges::count(known, value) > 0 ? "" : "must be one of " + choices + ", not \"" + value + "\"";
  });
}

void add_model_choice(CLI::App& app, ModelChoice& choice) {
  app.add_option("MODEL", choice.path, "A run's folder, a checkpoint file, or the folder of a Hugging Face model")
      ->required()
      ->type_name("MODEL");
  one_of(app.add_option("--checkpoint", choice.checkpoint,
                        "A run's checkpoint with the lowest validation loss, or its latest [default: best]"),
         "best|last");
  app.add_option("--device", choice.device, "auto takes the GPU if there is one")
      ->type_name("auto|cpu|cuda")
      ->capture_default_str();
}

void add_settings(CLI::App& app, Overrides& overrides) {
  for (const Setting& setting : detail::all_settings()) {
    const std::string flag = "--" + setting.name;
    const auto set = [&overrides, name = setting.name](const std::string& value) { overrides[name] = value; };
    const auto set_switch = [set](int64_t count) { set(count > 0 ? "true" : "false"); };
    CLI::Option* option =
        setting.type().empty()
            ? app.add_flag_function(flag, set_switch, setting_help(setting))
            : app.add_option_function<std::string>(flag, set, setting_help(setting))->type_name(setting.type());
    option->group(setting.group)->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
}

void add_train(CLI::App& app, TrainCommand& command) {
  RunOptions& run = command.run;
  app.add_option("--data", run.data, "The text to learn: files, or folders of them")->type_name("PATH...");
  app.add_option("--val-data", run.val_data, "The validation text [default: a tenth of --data]")->type_name("PATH...");
  add_path(app, "--out", run.folder,
           "The folder for checkpoints, metrics.jsonl and report.html [default: a new one of runs/1, runs/2...]")
      ->type_name("DIR");
  app.add_flag("--overwrite", run.overwrite, "Replace the run that --out holds, once the new one first saves");
  app.add_option("--resume", command.resume,
                 "Continue this run; a larger --steps or --minutes extends it. Its text and its model's shape cannot "
                 "change")
      ->type_name("DIR");
  add_path(app, "--init-from", run.init_from,
           "Fine-tune a run's best checkpoint, a checkpoint file or a downloaded Hugging Face model, with a new "
           "optimizer")
      ->type_name("MODEL");
  add_whole<int64_t>(app, "--stop-after", run.stop_after,
                     "Save and stop after this step, as Ctrl-C would; the schedule stays that of --steps");
  app.add_flag("--profile", run.profile,
               "Print each op's time, FLOP/s and bytes/s over the five steps after the first, and train on");
  add_settings(app, run.overrides);
}

void add_sweep(CLI::App& app, SweepCommand& command) {
  app.add_option("--vary", command.vary,
                 "A setting and its values, the baseline first, as in lr=0.01,0.02; several give the grid")
      ->type_name("NAME=A,B");
  add_whole<int64_t>(app, "--seeds", command.seeds,
                     "Runs of each combination, with seeds that count up from --seed [default: 3]");
  add_train(app, command.train);
  app.get_option("--out")->description(
      "The folder for the runs' folders and compare.html [default: a new one of runs/1, runs/2...]");
  app.get_option("--overwrite")->description("Replace the sweep that --out holds");
  app.get_option("--resume")
      ->description("Continue this sweep. With other --vary or --seeds, it trains only the runs that are missing");
}

void add_sampling(CLI::App& app, SamplingCommand& command) {
  add_model_choice(app, command.model);
  add_whole<int64_t>(app, "--tokens", command.tokens,
                     "The most tokens to generate [default: 500, or twice the longest training item if that is more]");
  app.add_option("--temperature", command.options.temperature, "Divides the logits: higher is more varied, 0 is greedy")
      ->capture_default_str();
  add_whole<int64_t>(app, "--top-k", command.options.top_k,
                     "Draw among this many of the likeliest tokens [default: 0, for all]");
  app.add_option("--top-p", command.options.top_p,
                 "Draw among the fewest tokens whose probabilities add up to this; applied after --top-k")
      ->capture_default_str();
  app.add_option("--repetition-penalty", command.options.repetition_penalty,
                 "Above 1, makes the tokens that the prompt or the text already has less likely, as in transformers")
      ->capture_default_str();
  app.add_option(
         "--stop", command.options.stop,
         R"(End just before this text, in which \n is a line end, \t a tab and \\ a backslash; may be repeated)")
      ->allow_extra_args(false)
      ->transform([](const std::string& text) { return detail::unescaped(text); });
  add_whole<uint64_t>(app, "--seed", command.seed,
                      "The same seed gives the same text [default: a new one, which is printed]");
  const auto disable_cache = [&command](int64_t count) { command.options.cache = count <= 0; };
  app.add_flag_function("--no-cache", disable_cache,
                        "Use no KV cache, and read the whole sequence again for each token");
  one_of(
      app.add_option("--dtype", command.model.dtype, "Of the weights; auto is float32, but keeps a Llama's bfloat16"),
      "auto|bfloat16|float16|float32|float64")
      ->capture_default_str();
}

void add_sample(CLI::App& app, SampleCommand& command) {
  app.add_option("--prompt", command.prompt,
                 "The text to continue, the start of each item, or the input to answer. It is taken literally, so "
                 R"(write a line end as $'\n' [default: none])");
  add_whole<int64_t>(app, "--samples", command.samples,
                     "How many texts or items to write, with a line of three dashes between texts [default: 1]");
  add_sampling(app, command);
  app.get_option("--temperature")
      ->description("Divides the logits: higher is more varied. 0 is greedy, and the default for a model of pairs")
      ->each([&command](const std::string& /*value*/) { command.has_temperature = true; });
  app.add_flag("--new", command.only_new,
               "For a model of items: leave out repeats, and copies of the training items. Needs the run's "
               "private.safetensors, and exits with 1 if under about 1 draw in 50 is new");
  app.add_flag("--json", command.json,
               R"(Print a JSON object on a line for each sample, with "text". An item also has "whole" (false if it )"
               R"(was cut) and "copy"; an answer has "input", "answer" and "whole")");
}

void add_chat(CLI::App& app, ChatCommand& command) {
  app.add_option_function<std::string>(
      "--system", [&command](const std::string& text) { command.system = text; },
      "The system message [default: the chat template's]");
  add_sampling(app, command);
  app.add_flag("--json", command.json,
               R"(Print each reply as a JSON object on one line, with "text", "whole" (false if it was cut), )"
               R"("prompt_tokens" and "tokens")");
}

void add_eval(CLI::App& app, EvalCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--data", command.data, "The text to measure: files, or folders of them")->type_name("PATH...");
  app.add_option("--encoding", command.encoding, "How to decode the text: auto, bytes, or a name that iconv knows")
      ->type_name("NAME")
      ->capture_default_str();
  app.add_option("--items", command.items, "How to cut the text into items; see the list below [default: the model's]")
      ->type_name("RULE");
  add_whole<int64_t>(app, "--context", command.context,
                     "The sequence length, up to the model's [default: the model's]");
  app.add_option("--replace-unseen", command.replace_unseen,
                 "Read characters outside the model's vocabulary as this one; otherwise they are an error")
      ->type_name("CHAR");
  app.add_flag("--json", command.json,
               R"(Print one JSON object, with "loss" (in nats per token), "bits", "bits_per_byte", "unit", "windows" )"
               R"((the number of sequences), "tokens" and any "items". Pairs add "right_answers", "right_share" and )"
               R"("wrong")");
}

void add_score(CLI::App& app, ScoreCommand& command) {
  add_eval(app, command);
  app.get_option("--items")->description(
      "How to cut the text into items; see the list below [default: the model's, or else lines]");
  app.get_option("--json")->description(
      R"(Print a JSON object on a line for each item, with "text" (or "input" and "answer"), "tokens" and "loss")");
}

void add_export(CLI::App& app, ExportCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--to", command.to, "The folder to write, in float32 and with LoRA's changes merged")
      ->required()
      ->type_name("DIR");
  app.add_flag("--overwrite", command.overwrite, "Replace a model that the folder holds; other files stay");
  app.add_flag("--adapter", command.adapter, "Write only what --lora has learned, as an adapter for PEFT");
  app.add_option("--base", command.base,
                 "The model that the adapter is for, if that has moved [default: the run's --init-from]")
      ->type_name("DIR");
}

void add_compare(CLI::App& app, CompareCommand& command) {
  app.add_option("DIR", command.runs, "The folders of runs or sweeps, the baseline first")
      ->required()
      ->type_name("DIR...");
  app.add_option("--out", command.out, "The page with the curves; it replaces an earlier page, but no other file")
      ->type_name("FILE")
      ->capture_default_str();
  app.add_flag("--json", command.json,
               R"(Print one JSON object, with "unit" and "groups". A group has "label", "runs", "counted", "mean", )"
               R"("stddev", "parameters", "tokens_per_s", "difference", "interval", "paired" and "verdict")");
}

std::vector<CommandInfo> describe_commands(const CLI::App& program) {
  std::vector<CommandInfo> commands;
  for (const CLI::App* app : program.get_subcommands({})) {
    CommandInfo& command = commands.emplace_back(CommandInfo{app->get_name(), app->get_description()});
    for (const CLI::Option* option : app->get_options()) {
      const std::string by_default = option->get_default_str();
      const bool takes_value = option->get_items_expected_max() > 0;
      command.flags.push_back(
          {option->get_name(), takes_value ? option->get_type_name() : "",
           option->get_description() + (takes_value && !by_default.empty() ? " [default: " + by_default + "]" : ""),
           option->get_group() == app->get_help_ptr()->get_group() ? "" : option->get_group()});
    }
  }
  return commands;
}

const CommandInfo& given_command(const CLI::App& program, const std::vector<CommandInfo>& commands) {
  return *std::ranges::find(commands, program.get_subcommands()[0]->get_name(), &CommandInfo::name);
}

/// That of the command that was given, or else the program's.
std::string help_of(const CLI::App& program) {
  const std::vector<CommandInfo> commands = describe_commands(program);
  return program.get_subcommands().empty() ? program_help(commands) : command_help(given_command(program, commands));
}

std::string explain_refusal(const CLI::App& program, const std::vector<std::string>& arguments,
                            const CLI::ParseError& error) {
  const std::vector<CommandInfo> commands = describe_commands(program);
  std::string message = explain_unknown_words(arguments, commands);
  if (program.get_subcommands().empty()) return message.empty() ? error.what() : message;

  const CommandInfo& command = given_command(program, commands);
  if (const std::vector<std::string> extra = program.remaining(true); message.empty() && !extra.empty()) {
    const std::string word = unmarked(extra[0]);
    message = fmt::format("{} did not expect \"{}\". {}", command.name, word, advice_on_extra_word(word, command));
  }
  if (message.empty()) message = with_nearest_choice(error.what());
  return fmt::format("{}\nSee {} {} --help", message, program_as_typed(), command.name);
}

template <class Command>
void add_command(CLI::App& program, const char* name, const char* summary, void (*add_flags)(CLI::App&, Command&),
                 int& status) {
  CLI::App* app = program.add_subcommand(name, summary);
  const auto command = std::make_shared<Command>();
  add_flags(*app, *command);
  const CLI::Option* config =
      app->add_option(
             "--config",
             R"(Read flags from a TOML file, with lines such as device = "cpu". A section such as [train] wins over )"
             "the lines at the top, and the command line over both")
          ->type_name("FILE");
  for (CLI::Option* option : app->get_options()) {
    option->transform(unmarked);
    if (option->get_items_expected_max() == 0) option->check(unless_boolean);
  }
  app->callback([app, command, config, &status] {
    const auto run_command = [&] { return run(*command); };
    status = config->count() == 0
                 ? run_command()
                 : run_with_config(*app, config->as<std::string>(), describe_commands(*app->get_parent()), run_command);
  });
}

int run_program(int argc, char** argv) {
  CLI::App program;
  program.set_version_flag("--version", "flashgrad-gpt " FLASHGRAD_VERSION);
  program.require_subcommand(0, 1);
  program.set_help_flag("-h,--help", "Print this help");
  int status = 0;
  add_command(program, "train", "Train a model, or resume or fine-tune one", add_train, status);
  add_command(program, "sweep", "Train a grid of settings with several seeds, and compare them", add_sweep, status);
  add_command(program, "sample", "Write text with a model", add_sample, status);
  add_command(program, "chat", "Talk with a chat model, a message on each line", add_chat, status);
  add_command(program, "eval", "Measure a model's loss on a text, and its right answers to pairs", add_eval, status);
  add_command(program, "score", "Print each item's or line's loss", add_score, status);
  add_command(program, "compare", "Put runs side by side, and say which differences are noise", add_compare, status);
  add_command(program, "export", "Write a model for Hugging Face transformers", add_export, status);
  const std::vector<std::string> arguments(argv + std::min(argc, 1), argv + argc);
  std::vector<std::string> last_first(arguments.size());
  std::ranges::transform(arguments, last_first.rbegin(), marked);
  try {
    program.parse(last_first);
  } catch (const CLI::CallForHelp&) {
    print(help_of(program));
    return 0;
  } catch (const CLI::CallForVersion& version) {
    print(version.what() + std::string("\n"));
    return 0;
  } catch (const CLI::ParseError& error) {
    tell(program_name() + ": " + explain_refusal(program, arguments, error));
    return usage_status;
  }
  check_output();
  if (!program.get_subcommands().empty()) return status;
  tell(help_of(program));
  return usage_status;
}

std::string started_as = "flashgrad-gpt";

}  // namespace

std::string program_name() { return std::filesystem::path(started_as).filename(); }

std::string program_as_typed() { return detail::shell_word(started_as); }

}  // namespace flashgrad::gpt::cli

int flashgrad::gpt::command_line(int argc, char** argv) {
  if (argc > 0) cli::started_as = argv[0];
  try {
    return cli::run_program(argc, argv);
  } catch (const std::bad_alloc&) {
    cli::tell(cli::program_name() + ": out of memory");
  } catch (const std::exception& error) {
    cli::tell(cli::program_name() + ": " + cli::with_nearest_choice(error.what()));
  }
  return 1;
}

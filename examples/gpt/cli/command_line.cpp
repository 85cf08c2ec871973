// The commands' flags and their help. docs/cli.md is their manual.
#include "../command_line.h"

#include <CLI/CLI.hpp>
#include <set>
#include <sstream>

#include "../attention_registry.h"
#include "../config/optimizers.h"
#include "../config/presets.h"
#include "../model/model_registry.h"
#include "../util/strings.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr int usage_status = 2;

/// A setting's help, with its default.
std::string help_for(const Setting& setting) {
  if (setting.type().empty()) return setting.help;
  if (setting.name == "split") return setting.help + " [default: content, but last with a preset]";
  for (const Preset& preset : presets()) {
    for (const Setting& other : list_settings(preset.settings)) {
      const bool varies = other.name == setting.name && other.value != setting.value;
      if (varies && setting.name != "preset") return setting.help + " [default: the preset's]";
    }
  }
  return setting.help + " [default: " + setting.value + "]";
}

/// The presets, and what the flags that take a name can choose from.
std::string train_choices() {
  constexpr auto row = "  {:<10} {:<12} {:>6} {:>5} {:>5} {:>7} {:>5} {:>6} {:>7} {:>6}  {}\n";
  std::string text = "Presets:\n";
  text += fmt::format(row, "name", "architecture", "layers", "heads", "width", "context", "batch", "steps", "dropout",
                      "lr", "");
  for (const auto& [summary, s] : presets()) {
    const ModelConfig& m = s.model;
    text += fmt::format(row, s.preset, name(m.architecture), m.layers, m.heads, m.width, m.context, s.batch, s.steps,
                        m.dropout, s.lr, summary);
  }
  text += "  auto       modern, with its size and steps chosen for the device and the text, to take a few minutes\n";
  constexpr auto choice = "  {:<14} {}\n";
  text += "\nArchitectures:\n";
  for (const ModelKind& kind : model_kinds()) text += fmt::format(choice, kind.name, kind.help);
  text += "\nItems:\n" + fmt::format(choice, "none", "one long text") + fmt::format(choice, "lines", "each line") +
          fmt::format(choice, "paragraphs", "what lies between blank lines") +
          fmt::format(choice, "files", "each file") +
          fmt::format(choice, "separator:TEXT", R"(what lies between occurrences of TEXT, in which \n is a line end)") +
          fmt::format(choice, "exactly:TEXT", "the same, with every character of TEXT as it is") +
          fmt::format(choice, "jsonl:FIELD", "that string of each line's JSON object") +
          fmt::format(choice, "pairs:A,B", "columns A and B of a table, or fields of JSON Lines; B is learned from A") +
          fmt::format(choice, "chat", "each line's messages, of which the assistant's are learned");
  text += "\nAttention:\n";
  for (const AttentionKind& kind : attention_kinds()) text += fmt::format(choice, kind.usage(), kind.help);
  text += "\nOptimizers:\n";
  for (const OptimizerKind& kind : optimizer_kinds()) text += fmt::format(choice, kind.name, kind.help);
  return text + "\n";
}

/// Commands, in which "{}" stands for the program's name.
std::string examples(const std::vector<std::string>& lines) {
  std::string text = lines.size() == 1 ? "Example:" : "Examples:";
  for (const std::string& line : lines) text += "\n  " + fmt::format(fmt::runtime(line), program_name());
  return text;
}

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

void add_model_choice(CLI::App& app, ModelChoice& choice) {
  app.add_option("model", choice.path, "A run's folder, a checkpoint file, or a folder with a Hugging Face model")
      ->required()
      ->type_name("DIR");
  app.add_option("--checkpoint", choice.checkpoint, "Which of a run's checkpoints to use [default: best]")
      ->check(CLI::IsMember({"best", "last"}));
  app.add_option("--device", choice.device, "auto, cpu or cuda")->capture_default_str();
}

void add_settings(CLI::App& app, Overrides& overrides) {
  for (const Setting& setting : detail::all_settings()) {
    const std::string flag = "--" + setting.name;
    const auto set = [&overrides, name = setting.name](const std::string& value) { overrides[name] = value; };
    const auto turn = [set](int64_t count) { set(count > 0 ? "true" : "false"); };
    CLI::Option* option =
        setting.type().empty()
            ? app.add_flag_function(flag, turn, help_for(setting))
            : app.add_option_function<std::string>(flag, set, help_for(setting))->type_name(setting.type());
    option->group(setting.group)->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
}

void add_train(CLI::App& app, TrainCommand& command) {
  RunOptions& run = command.run;
  app.add_option("--data", run.data, "Text files, or folders of them")->type_name("PATH");
  app.add_option("--val-data", run.val_data, "The validation text [default: a tenth of --data]")->type_name("PATH");
  add_path(app, "--out", run.folder, "The folder for checkpoints, metrics.jsonl and report.html")->type_name("DIR");
  app.add_flag("--overwrite", run.overwrite, "Replace the run that --out holds");
  app.add_option("--resume", command.resume, "Continue this run; a larger --steps extends it")->type_name("DIR");
  add_path(app, "--init-from", run.init_from, "Fine-tune this run's model, or a Hugging Face model")->type_name("DIR");
  add_whole<int64_t>(app, "--stop-after", run.stop_after, "Save and stop after this step, as Ctrl-C would");
  app.add_flag("--profile", run.profile, "Print each op's time, FLOP/s and bytes/s over a few steps");
  add_settings(app, run.overrides);
  app.footer([] {
    return train_choices() +
           examples({"{} train --data book.txt --out runs/book",
                     "{} train --data names.txt --items lines --out runs/names",
                     "{} train --data sums.csv --items pairs:question,answer --out runs/sums",
                     "{} train --data notes/ letters/ --out runs/mine --minutes 10",
                     "{} train --data book.txt --out runs/alibi --preset tiny --attention alibi",
                     "{} train --resume runs/book --steps 8000",
                     "{} train --data poems.txt --init-from runs/book --out runs/poems",
                     "{} train --data poems.txt --init-from SmolLM2-135M --lora 8 --out runs/tuned",
                     "mpirun -n 4 --bind-to none {} train --data large.txt --out runs/large --preset gpt2"});
  });
}

void add_sweep(CLI::App& app, SweepCommand& command) {
  app.add_option("--vary", command.vary, "A setting and its values, the baseline first; several give the grid")
      ->type_name("NAME=A,B");
  add_whole<int64_t>(app, "--seeds", command.seeds,
                     "Runs of each combination, with seeds that count up from --seed [default: 3]");
  add_train(app, command.train);
  app.get_option("--out")->description("The folder for the runs' folders and compare.html");
  app.get_option("--overwrite")->description("Replace the sweep that --out holds");
  app.get_option("--resume")->description("Continue this sweep, as its own command also would");
  app.footer([] {
    return train_choices() +
           examples({"{} sweep --data book.txt --out runs/idea --preset tiny-fast --vary attention=causal,gated",
                     "{} sweep --data book.txt --out runs/grid --vary lr=0.01,0.02 --vary layers=2,4 --seeds 5",
                     "{} sweep --resume runs/idea --seeds 6"});
  });
}

void add_sampling(CLI::App& app, SamplingCommand& command) {
  add_model_choice(app, command.model);
  add_whole<int64_t>(app, "--tokens", command.tokens,
                     "The most tokens to generate [default: 500, or twice the longest training item]");
  app.add_option("--temperature", command.options.temperature, "Higher is more varied; 0 is greedy")
      ->capture_default_str();
  add_whole<int64_t>(app, "--top-k", command.options.top_k, "Draw among the K likeliest tokens [default: 0, for all]");
  app.add_option("--top-p", command.options.top_p, "Draw among the fewest tokens with this total probability")
      ->capture_default_str();
  app.add_option("--repetition-penalty", command.options.repetition_penalty,
                 "Above 1, makes tokens that have already occurred less likely")
      ->capture_default_str();
  app.add_option("--stop", command.options.stop,
                 R"(End just before this text, in which \n is a line end; may be repeated)")
      ->allow_extra_args(false)
      ->transform([](const std::string& text) { return detail::unescaped(text); });
  add_whole<uint64_t>(app, "--seed", command.seed, "Makes the text repeatable [default: a new seed each time]");
  const auto turn_off_cache = [&command](int64_t count) { command.options.cache = count <= 0; };
  app.add_flag_function("--no-cache", turn_off_cache, "Read the whole sequence again for each token");
  app.add_option("--dtype", command.model.dtype, "auto is float32, but keeps a Llama's bfloat16")
      ->check(CLI::IsMember({"auto", "bfloat16", "float16", "float32", "float64"}))
      ->capture_default_str();
}

void add_sample(CLI::App& app, SampleCommand& command) {
  app.add_option("--prompt", command.prompt, "The text to continue, or the input to answer [default: none]");
  add_whole<int64_t>(app, "--samples", command.samples, "How many texts or items to write [default: 1]");
  add_sampling(app, command);
  app.get_option("--temperature")
      ->description("Higher is more varied; 0 is greedy, and the default for a model of pairs")
      ->each([&command](const std::string& /*value*/) { command.has_temperature = true; });
  app.add_flag("--new", command.only_new, "Leave out repeats, and copies of the training items");
  app.add_flag("--json", command.json, "Print a JSON object for each text or item");
  app.footer(examples({"{} sample runs/book --prompt \"Once upon\" --tokens 300",
                       "{} sample runs/names --samples 20 --new", "{} sample runs/sums --prompt 123+456",
                       "{} sample runs/book --top-p 0.9 --stop . --samples 5 --seed 1"}));
}

void add_chat(CLI::App& app, ChatCommand& command) {
  app.add_option_function<std::string>(
      "--system", [&command](const std::string& text) { command.system = text; },
      "The system message [default: the chat template's]");
  add_sampling(app, command);
  app.add_flag("--json", command.json, "Print each reply as a JSON object on one line");
  app.footer(examples({"{} chat SmolLM2-135M-Instruct --system \"Answer briefly.\"",
                       "{} chat runs/tuned --temperature 0 --json < questions.txt"}));
}

void add_eval(CLI::App& app, EvalCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--data", command.data, "Text files, or folders of them")->type_name("PATH");
  app.add_option("--encoding", command.encoding, "auto, bytes, or a name that iconv knows")->capture_default_str();
  app.add_option("--items", command.items, "As for train [default: the model's]")->type_name("RULE");
  add_whole<int64_t>(app, "--context", command.context, "Tokens in each window [default: the model's context]");
  app.add_option("--replace-unseen", command.replace_unseen, "Read characters that the model has not seen as this one")
      ->type_name("CHAR");
  app.add_flag("--json", command.json, "Print one JSON object");
  app.footer(examples({"{} eval runs/book --data other.txt --json"}));
}

void add_score(CLI::App& app, ScoreCommand& command) {
  add_eval(app, command);
  app.get_option("--items")->description("As for train [default: the model's, or else lines]");
  app.get_option("--json")->description("Print a JSON object for each item");
  app.footer(examples({"{} score runs/names --data candidates.txt | sort -n"}));
}

void add_export(CLI::App& app, ExportCommand& command) {
  add_model_choice(app, command.model);
  app.add_option("--to", command.to, "The folder to write")->required()->type_name("FOLDER");
  app.add_flag("--overwrite", command.overwrite, "Replace a model that the folder holds");
  app.add_flag("--adapter", command.adapter, "Write only what --lora has learned, for PEFT");
  app.add_option("--base", command.base, "The model that the adapter is for [default: the run's --init-from]")
      ->type_name("FOLDER");
  app.footer(examples({"{} export runs/book --to book-model", "{} export runs/tuned --adapter --to tuned-adapter"}));
}

void add_compare(CLI::App& app, CompareCommand& command) {
  app.add_option("runs", command.runs, "The folders of runs or sweeps, the baseline first")
      ->required()
      ->type_name("DIR");
  app.add_option("--out", command.out, "The page with the curves")->type_name("FILE")->capture_default_str();
  app.add_flag("--json", command.json, "Print the groups as one JSON object");
  app.footer(examples({"{} compare runs/plain runs/alibi", "{} compare runs/sweep --json"}));
}

/// Newer versions of CLI11 reflow a footer as prose, which would undo its tables.
struct HelpFormatter : CLI::Formatter {
  std::string make_footer(const CLI::App* /*app*/) const override { return {}; }
  std::string make_help(const CLI::App* app, std::string name, CLI::AppFormatMode mode) const override {
    const std::string footer = mode == CLI::AppFormatMode::Sub ? "" : Formatter::make_footer(app);
    return Formatter::make_help(app, std::move(name), mode) + footer;
  }
};

template <class Command>
void add_command(CLI::App& program, const char* name, const char* summary, void (*add_flags)(CLI::App&, Command&),
                 int& status) {
  CLI::App* app = program.add_subcommand(name, summary);
  const auto command = std::make_shared<Command>();
  add_flags(*app, *command);
  const CLI::Option* config =
      app->add_option("--config", "A TOML file of lines `flag = value`; the command line wins")->type_name("FILE");
  for (CLI::Option* option : app->get_options()) {
    option->transform(unmarked);
    if (option->get_items_expected_max() == 0) option->check(unless_boolean);
  }
  app->callback([app, command, config, &status] {
    const auto run_command = [&] { return run(*command); };
    status = config->count() > 0 ? run_with_config(*app, config->as<std::string>(), run_command) : run_command();
  });
}

int run_program(int argc, char** argv) {
  CLI::App program("Trains a GPT on your own text, and writes more like it.", program_name());
  program.set_version_flag("--version", "flashgrad-gpt " FLASHGRAD_VERSION);
  program.require_subcommand(0, 1);
  program.formatter(std::make_shared<HelpFormatter>());
  program.get_formatter()->column_width(34);
  int status = 0;
  add_command(program, "train", "Train a model, or resume or fine-tune one", add_train, status);
  add_command(program, "sweep", "Train each combination of some settings with several seeds, and compare them",
              add_sweep, status);
  add_command(program, "sample", "Write text with a model", add_sample, status);
  add_command(program, "chat", "Talk with a chat model, a message on each line", add_chat, status);
  add_command(program, "eval", "Measure a model's loss on a text, and its right answers to pairs", add_eval, status);
  add_command(program, "score", "Give each item's or line's loss", add_score, status);
  add_command(program, "compare", "Put runs side by side, and say which differences are noise", add_compare, status);
  add_command(program, "export", "Write a model for Hugging Face transformers", add_export, status);
  program.footer(examples(
      {"{} train --data book.txt --out runs/book", "{} sample runs/book --prompt \"Once upon\"", "{} train --help"}));
  std::vector<std::string> last_first;
  for (int i = argc - 1; i > 0; --i) last_first.push_back(marked(argv[i]));
  try {
    program.parse(last_first);
  } catch (const CLI::ParseError& error) {
    std::ostringstream text;
    if (program.exit(error, text, text) != 0) {
      tell(CLI::detail::trim_copy(text.str()));
      return usage_status;
    }
    print(text.str());
    return 0;
  }
  check_output();
  if (!program.get_subcommands().empty()) return status;
  tell(program.help());
  return usage_status;
}

std::string started_as = "flashgrad-gpt";

}  // namespace

const std::string& program_name() { return started_as; }

}  // namespace flashgrad::gpt::cli

int flashgrad::gpt::command_line(int argc, char** argv) {
  if (argc > 0) cli::started_as = std::filesystem::path(argv[0]).filename();
  try {
    return cli::run_program(argc, argv);
  } catch (const std::bad_alloc&) {
    cli::tell(cli::started_as + ": out of memory");
  } catch (const std::exception& error) {
    cli::tell(cli::started_as + ": " + error.what());
  }
  return 1;
}

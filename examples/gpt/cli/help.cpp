#include "help.h"

#include <algorithm>
#include <sstream>

#include "../attention_registry.h"
#include "../config/optimizers.h"
#include "../config/presets.h"
#include "../model/model_registry.h"
#include "../report/plain_text.h"
#include "../util/strings.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr size_t flag_columns = 24;
constexpr size_t choice_columns = 18;

struct HelpPage {
  /// "{}" stands for the program's name. Each fits a line with "flashgrad-gpt".
  std::vector<const char*> examples;
  /// The flags that most people need.
  std::vector<std::string> first{};
  const char* about = "";
};

const HelpPage& help_page(const std::string& command) {
  static const std::map<std::string, HelpPage> pages = {
      {"",
       {{"{} train --data book.txt --out runs/book", "{} sample runs/book --prompt \"Once upon\"", "{} train --help"}}},
      {"train",
       {{"{} train --data book.txt", "{} train --data notes/ letters/ --minutes 10 --out runs/mine",
         "{} train --data names.txt --items lines", "{} train --data sums.csv --items pairs:question,answer",
         "{} train --resume runs/mine --minutes 20", "{} train --data poems.txt --init-from SmolLM2-135M --lora 8",
         "mpirun -n 4 --bind-to none {} train --data big.txt --preset gpt2"},
        {"--data", "--out", "--minutes", "--steps", "--preset", "--items", "--init-from", "--resume", "--batch",
         "--lr"},
        "Ctrl-C saves and stops, and --resume goes on from there."}},
      {"sweep",
       {{"{} sweep --data book.txt --vary attention=causal,gated",
         "{} sweep --data book.txt --vary lr=0.01,0.02 --vary layers=2,4", "{} sweep --resume runs/1 --seeds 6"},
        {"--data", "--vary", "--seeds", "--out", "--preset", "--steps", "--minutes", "--items", "--resume", "--seed"},
        "Every combination is checked before the first run starts. Ctrl-C saves and stops."}},
      {"sample",
       {{"{} sample runs/book --prompt \"Once upon\" --tokens 300",
         "{} sample runs/book --top-p 0.9 --stop '\\n\\n' --samples 5", "{} sample runs/names --samples 20 --new",
         "{} sample runs/sums --prompt 123+456"},
        {"--prompt", "--tokens", "--samples", "--temperature", "--top-k", "--top-p", "--seed", "--stop", "--new",
         "--checkpoint"},
        "The text goes to standard output, and all else to standard error."}},
      {"chat",
       {{"{} chat SmolLM2-135M-Instruct --system \"Answer briefly.\"",
         "{} chat runs/tuned --temperature 0 --json < questions.txt"},
        {"--system", "--tokens", "--temperature", "--seed", "--json", "--checkpoint"},
        "The model needs a chat template. Ctrl-C stops a reply, and Ctrl-D ends the chat."}},
      {"eval",
       {{"{} eval runs/book --data other.txt", "{} eval runs/sums --data more-sums.csv --json"},
        {"--data", "--json", "--checkpoint"},
        "It computes in float32, on non-overlapping sequences."}},
      {"score",
       {{"{} score runs/names --data candidates.txt | sort -n"},
        {"--data", "--items", "--json"},
        "Each line has the mean loss in nats per token, a tab and the item, in the order of the file."}},
      {"compare",
       {{"{} compare runs/plain runs/alibi", "{} compare runs/sweep --json"},
        {},
        "Runs that differ only in their seed form a group. A group is better or worse than the first if the 95% "
        "interval of their difference leaves out 0."}},
      {"export",
       {{"{} export runs/book --to book-model", "{} export runs/tuned --adapter --to tuned-adapter"},
        {"--to", "--adapter", "--checkpoint"}}}};
  return pages.at(command);
}

std::string help_examples(const HelpPage& page) {
  std::string text = page.examples.size() == 1 ? "Example:\n" : "Examples:\n";
  for (const char* line : page.examples) text += "  " + fmt::format(fmt::runtime(line), program_name()) + "\n";
  return text;
}

/// A term, and what it means in a column that starts at `indent`.
std::string help_entry(const std::string& term, const std::string& meaning, size_t indent) {
  std::string text;
  std::string start = "  " + term;
  if (detail::display_width(start) + 2 > indent) text = std::exchange(start, "") + "\n";
  std::istringstream lines(detail::wrapped(meaning, detail::line_columns - indent) + "\n");
  for (std::string line; std::getline(lines, line);)
    text += detail::padded(std::exchange(start, ""), indent) + line + "\n";
  return text;
}

std::string flag_entry(const FlagInfo& flag) {
  return help_entry(flag.name + (flag.type.empty() ? "" : " " + flag.type), flag.help, flag_columns);
}

std::string help_list(const std::string& heading, const detail::Rows& choices) {
  std::string text = "\n" + heading + ":\n";
  for (const auto& choice : choices) text += help_entry(choice[0], choice[1], choice_columns);
  return text;
}

template <class Kind>
detail::Rows names_and_help(const std::vector<Kind>& kinds) {
  detail::Rows rows;
  for (const Kind& kind : kinds) {
    if constexpr (requires { kind.usage(); }) {
      rows.push_back({kind.usage(), kind.help});
    } else {
      rows.push_back({kind.name, kind.help});
    }
  }
  return rows;
}

std::string preset_choices() {
  constexpr auto row = "  {:<10} {:<12} {:>6} {:>5} {:>5} {:>7} {:>5} {:>6} {:>7} {:>6}\n";
  detail::Rows summaries = {{"auto", "modern, sized for the device and the text, to take a few minutes"}};
  std::string table =
      fmt::format(row, "", "architecture", "layers", "heads", "width", "context", "batch", "steps", "dropout", "lr");
  for (const auto& [summary, s] : presets()) {
    const ModelConfig& m = s.model;
    summaries.push_back({s.preset, summary});
    table += fmt::format(row, s.preset, name(m.architecture), m.layers, m.heads, m.width, m.context, s.batch, s.steps,
                         m.dropout, s.lr);
  }
  return help_list("Choices of --preset", summaries) + "\n" + table;
}

std::string item_choices() {
  return help_list(
      "Choices of --items",
      {{"none", "the files are one long text"},
       {"lines", "each line is an item"},
       {"paragraphs", "what lies between blank lines"},
       {"files", "each file"},
       {"separator:TEXT",
        R"(what lies between occurrences of TEXT, in which \n is a line end, \t a tab and \\ a backslash, as in 'separator:\n%\n')"},
       {"exactly:TEXT", "the same, with every character of TEXT as it is"},
       {"jsonl:FIELD", "that string of each line's JSON object"},
       {"pairs:A,B",
        "columns A and B of a CSV or TSV file, or fields of JSON Lines; only the answer B is learned. A name with a "
        R"(comma goes in quotes: 'pairs:"last, first",initials')"},
       {"chat",
        R"(JSON Lines with "messages", each with a "role" and a "content"; only the assistant's are learned. Needs )"
        "--init-from with a chat model"}});
}

std::string training_choices() {
  return preset_choices() + item_choices() +
         help_list("Choices of --split",
                   {{"content",
                     "passages that a hash of the text before them chooses, so a passage and its copies stay on one "
                     "side, also when the text grows"},
                    {"last", "the last tenth, as in nanoGPT"},
                    {"blocks", "cuts the text into equal blocks, and takes the last tenth of each"}}) +
         help_list("Choices of --architecture", names_and_help(model_kinds())) +
         help_list("Choices of --attention", names_and_help(attention_kinds())) +
         help_list("Choices of --rope-scaling, with the numbers of rope_scaling in transformers",
                   {{"none", "plain RoPE"},
                    {"linear:FACTOR", "factor"},
                    {"llama3:FACTOR:LOW:HIGH:CONTEXT",
                     "factor, low_freq_factor, high_freq_factor, original_max_position_embeddings"},
                    {"yarn:FACTOR:CONTEXT:FAST:SLOW:ATTENTION",
                     "factor, original_max_position_embeddings, beta_fast, beta_slow, attention_factor"}}) +
         help_list("Choices of --optimizer", names_and_help(optimizer_kinds()));
}

}  // namespace

std::string program_help(const std::vector<CommandInfo>& commands) {
  std::string text = "Trains a GPT on your own text, and writes more like it.\n\n" + help_examples(help_page(""));
  text += fmt::format("\nUsage: {} COMMAND [FLAGS]\n\nCommands:\n", program_name());
  for (const CommandInfo& command : commands) text += help_entry(command.name, command.summary, 11);
  return text + "\n" +
         detail::wrapped(
             "COMMAND --help lists a command's flags, and --version prints the version. The exit status is 0 on "
             "success, 1 after an error, 2 for a malformed command line, and 128 plus the signal's number after a "
             "signal.\n");
}

std::string command_help(const CommandInfo& command) {
  const HelpPage& page = help_page(command.name);
  std::string usage = fmt::format("Usage: {} {}", program_name(), command.name);
  std::string arguments;
  std::vector<std::pair<std::string, std::string>> groups;
  for (const FlagInfo& flag : command.flags) {
    if (!flag.name.starts_with('-')) {
      usage += " " + flag.type;
      arguments += help_entry(flag.type, flag.help, flag_columns);
    } else if (std::ranges::count(page.first, flag.name) == 0) {
      const std::string heading = !flag.group.empty() ? flag.group : page.first.empty() ? "Flags" : "More flags";
      auto group = std::ranges::find_if(groups, [&](const auto& each) { return each.first == heading; });
      if (group == groups.end()) group = groups.insert(group, {heading, ""});
      group->second += flag_entry(flag);
    }
  }

  std::string text = fmt::format("{}\n\n{}\n{} [FLAGS]\n{}", detail::wrapped(command.summary + "."),
                                 help_examples(page), usage, arguments);
  if (!page.first.empty()) text += "\nMost people need only these:\n";
  for (const std::string& name : page.first)
    text += flag_entry(*std::ranges::find(command.flags, name, &FlagInfo::name));
  if (*page.about != '\0') text += "\n" + detail::wrapped(page.about) + "\n";
  for (const auto& [heading, entries] : groups) text += fmt::format("\n{}:\n{}", heading, entries);
  const auto has = [&](const char* flag) { return std::ranges::count(command.flags, flag, &FlagInfo::name) > 0; };
  return text + (has("--preset") ? training_choices() : has("--items") ? item_choices() : "");
}

std::string setting_help(const Setting& setting) {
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

}  // namespace flashgrad::gpt::cli

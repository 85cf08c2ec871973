#include "suggestions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "../util/strings.h"

namespace flashgrad::gpt::cli {
namespace {

/// A flag of nanoGPT's train.py or sample.py, or one that other trainers commonly have.
struct ForeignFlag {
  const char* names;        ///< with a space on both sides of each
  const char* ours;         ///< the flag that the command must have for this row to hold
  const char* advice = "";  ///< in place of "Use OURS."
};

constexpr ForeignFlag foreign_flags[] = {
    {" batch-size ", "--batch"},
    {" block-size seq-len sequence-length max-seq-len ", "--context"},
    {" n-layer n-layers num-layers depth ", "--layers"},
    {" n-head n-heads num-heads ", "--heads"},
    {" n-embd d-model hidden-size dim ", "--width"},
    {" max-iters max-steps iters iterations ", "--steps"},
    {" epochs num-epochs ", "--steps", "Give a run's length with --steps or --minutes."},
    {" learning-rate ", "--lr"},
    {" eval-interval ", "--eval-every"},
    {" eval-iters ", "--eval-windows", "Use --eval-windows, which counts sequences and not batches."},
    {" eval-only ", "--steps", "Use the command eval."},
    {" out-dir output-dir output ", "--out"},
    {" out-dir init-from model ", "--checkpoint", "Give the model's folder as an argument, with no flag."},
    {" init-from model ", "--init-from", "Use --init-from DIR to fine-tune, or --resume DIR to go on."},
    {" dataset data-dir input input-file ", "--data", "Use --data with the text files; they need no preparing."},
    {" gradient-accumulation-steps ", "--accumulate",
     "Use --accumulate, which splits --batch and does not multiply it."},
    {" warmup-iters warmup-steps ", "--warmup"},
    {" grad-clip ", "--clip"},
    {" lr-decay-iters ", "--steps", "It is not needed: the decay ends with --steps."},
    {" decay-lr min-lr ", "--schedule", "The rate always decays; --schedule cosine ends at a tenth, and linear at 0."},
    {" beta1 beta2 ", "--optimizer", "AdamW's betas are fixed; register your own --optimizer for others."},
    {" always-save-checkpoint ", "--save-every",
     "It is not needed: a run keeps its last and its best; see --save-every."},
    {" log-interval ", "--steps", "It is not needed: metrics.jsonl has every step."},
    {" wandb-log wandb-project wandb-run-name ", "--steps", "It is not needed: report.html has the curves."},
    {" backend ", "--steps", "It is not needed: start the ranks with mpirun."},
    {" compile ", "--device", "It is not needed: there is no compile step."},
    {" start ", "--prompt"},
    {" num-samples ", "--samples"},
    {" max-new-tokens max-tokens ", "--tokens"},
};

/// Commands that other tools have, and what does the same here.
constexpr std::pair<const char*, const char*> foreign_commands[] = {
    {"help", "--help"},         {"version", "--version"},          {"generate", "sample"},
    {"fit", "train"},           {"finetune", "train --init-from"}, {"resume", "train --resume"},
    {"prepare", "train --data"}};

/// Without leading dashes, in lower case, and with "-" for "_".
std::string plain_name(const std::string& word) {
  std::string name = detail::lowercased(word.substr(std::min(word.find_first_not_of('-'), word.size())));
  std::ranges::replace(name, '_', '-');
  return name;
}

/// How many insertions, deletions, changes and swaps of neighbours make one into the other.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector distance(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = distance[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min(
          {distance[i - 1][j] + 1, distance[i][j - 1] + 1, distance[i - 1][j - 1] + (a[i - 1] != b[j - 1] ? 1 : 0)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        best = std::min(best, distance[i - 2][j - 2] + 1);
    }
  }
  return distance.back().back();
}

bool is_misspelling(const std::string& word, const std::string& name) {
  return edit_distance(word, name) <= std::clamp<size_t>(std::max(word.size(), name.size()) / 3, 1, 3);
}

bool has_flag(const CommandInfo& command, const std::string& flag) {
  return std::ranges::count(command.flags, flag, &FlagInfo::name) > 0;
}

/// As in "--top-k is a flag of sample and chat." Empty if no command has it.
std::string name_owners(const std::string& flag, const std::vector<CommandInfo>& commands) {
  std::vector<std::string> owners;
  for (const CommandInfo& command : commands) {
    if (has_flag(command, flag)) owners.push_back(command.name);
  }
  if (owners.empty()) return "";
  const std::string last = owners.back();
  owners.pop_back();
  return fmt::format("{} is a flag of {}{}{}.", flag, fmt::join(owners, ", "), owners.empty() ? "" : " and ", last);
}

std::string explain_command(const std::string& word, const std::vector<CommandInfo>& commands) {
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const CommandInfo& command : commands) names.push_back(command.name);
  std::optional<std::string> meant = nearest_name(word, names);
  for (const auto& [theirs, ours] : foreign_commands) {
    if (plain_name(word) == theirs) meant = ours;
  }
  if (meant) return fmt::format("there is no command \"{}\". Did you mean {}?", word, *meant);
  return fmt::format("{} \"{}\". The commands are {}.",
                     word.starts_with('-') ? "a command must come before" : "there is no command", word,
                     fmt::join(names, ", "));
}

/// Whether `name` may be a typo of a folder that is here.
bool is_near_a_local_folder(const std::string& name) {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(".", unreadable)) {
    if (entry.is_directory(unreadable) && is_misspelling(name, entry.path().filename())) return true;
  }
  return false;
}

/// As in "HuggingFaceTB/SmolLM2-135M"; empty if `text` is more likely a path.
std::string hub_name(const std::string& text) {
  // These are older than owners, and nanoGPT names them so.
  for (const char* old : {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"}) {
    if (text == old) return "openai-community/" + text;
  }
  if (text == "distilgpt2") return "distilbert/" + text;

  const auto is_name = [](const std::string& part) {
    const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
    return !part.empty() && part[0] != '.' && part[0] != '-' && std::ranges::all_of(part, is_allowed);
  };
  const size_t slash = text.find('/');
  const std::string owner = text.substr(0, slash);
  if (slash == std::string::npos || !is_name(owner) || !is_name(text.substr(slash + 1))) return "";
  for (const char* usual : {"runs", "out", "models", "checkpoints"}) {
    if (is_misspelling(owner, usual)) return "";
  }
  return text.ends_with(".safetensors") || is_near_a_local_folder(owner) ? "" : text;
}

}  // namespace

std::optional<std::string> nearest_name(const std::string& word, const std::vector<std::string>& names) {
  constexpr size_t shortest_part = 3;
  const std::string typed = plain_name(word);
  std::optional<std::string> nearest;
  size_t least = SIZE_MAX;
  for (const std::string& candidate : names) {
    const std::string name = plain_name(candidate);
    const bool shares_a_part = std::min(typed.size(), name.size()) >= shortest_part &&
                               (name.starts_with(typed) || typed.starts_with(name) || typed.ends_with("-" + name));
    if (!shares_a_part && !is_misspelling(typed, name)) continue;
    const size_t distance = edit_distance(typed, name);
    if (distance >= least) continue;
    least = distance;
    nearest = candidate;
  }
  return nearest;
}

std::string advice_on_flag(const std::string& flag, const CommandInfo& command,
                           const std::vector<CommandInfo>& commands) {
  const std::string name = plain_name(flag);
  std::string elsewhere = name_owners("--" + name, commands);
  for (const auto& [names, ours, advice] : foreign_flags) {
    if (std::string_view(names).find(" " + name + " ") == std::string_view::npos) continue;
    if (has_flag(command, ours)) return *advice != '\0' ? advice : fmt::format("Use {}.", ours);
    if (elsewhere.empty() && *advice == '\0') elsewhere = "Our " + name_owners(ours, commands);
  }
  if (!elsewhere.empty() && !has_flag(command, "--" + name)) return elsewhere;

  std::vector<std::string> names;
  for (const FlagInfo& own : command.flags) {
    if (own.name.starts_with('-')) names.push_back(own.name);
  }
  const std::optional<std::string> meant = nearest_name(flag, names);
  return meant ? fmt::format("Did you mean {}?", *meant) : "";
}

std::string explain_unknown_words(const std::vector<std::string>& arguments, const std::vector<CommandInfo>& commands) {
  if (arguments.empty()) return "";
  const auto command = std::ranges::find(commands, arguments[0], &CommandInfo::name);
  if (command == commands.end()) return explain_command(arguments[0], commands);

  std::vector<std::string> lines;
  for (size_t i = 1; i < arguments.size() && arguments[i] != "--"; ++i) {
    const std::string flag = arguments[i].substr(0, arguments[i].find('='));
    const bool is_flag = flag.size() > 1 && flag[0] == '-' && std::isdigit(static_cast<unsigned char>(flag[1])) == 0;
    if (!is_flag || flag == "-h") continue;
    if (const auto known = std::ranges::find(command->flags, flag, &FlagInfo::name); known != command->flags.end()) {
      if (!known->type.empty() && flag == arguments[i]) ++i;  // Its value may start with a dash.
      continue;
    }
    const std::string advice = advice_on_flag(flag, *command, commands);
    lines.push_back(fmt::format("{} has no flag {}.{}{}", command->name, flag, advice.empty() ? "" : " ", advice));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

std::string advice_on_extra_word(const std::string& word, const CommandInfo& command) {
  const char* flag = word.ends_with(".toml") ? "--config" : has_flag(command, "--data") ? "--data" : "--prompt";
  if (word.ends_with(".py")) return "Give settings as flags, or in a TOML file with --config.";
  return has_flag(command, flag) ? fmt::format("Did you mean {} {}?", flag, detail::shell_word(word)) : "";
}

std::string with_nearest_choice(const std::string& message) {
  constexpr std::string_view before_choices = " one of ";
  constexpr std::string_view before_value = ", not \"";
  const size_t choices = message.find(before_choices);
  const size_t value = message.find(before_value, choices);
  if (value == std::string::npos || !message.ends_with('"')) return message;

  std::string list = message.substr(0, value).substr(choices + before_choices.size());
  std::ranges::replace_if(
      list, [](char c) { return c == '|' || c == ','; }, ' ');
  // A choice may have arguments, as in "window:N" and "softcap[:CAP]".
  std::vector<std::string> names;
  std::istringstream words(list);
  for (std::string word; words >> word;) names.push_back(word.substr(0, word.find_first_of(":[")));
  const std::string typed =
      message.substr(0, message.size() - 1).substr(std::min(value + before_value.size(), message.size() - 1));
  const size_t colon = std::min(typed.find(':'), typed.size());
  const std::optional<std::string> meant = nearest_name(typed.substr(0, colon), names);
  if (!meant || *meant == typed.substr(0, colon)) return message;
  return fmt::format("{}. Did you mean {}{}?", message, *meant, typed.substr(colon));
}

void refuse_hub_name(const std::filesystem::path& path) {
  std::error_code missing;
  if (exists(symlink_status(path, missing))) return;
  const std::string name = hub_name(path.string());
  if (name.empty()) return;
  const std::string folder = name.substr(name.find('/') + 1);
  if (std::filesystem::exists(folder, missing))
    fail("{} does not exist. Did you mean {}, which is here?", path.string(), folder);
  fail(
      "{0} does not exist. If it is a model on the Hugging Face hub, download it, and then give {2} in its place:\n"
      "  hf download {1} \\\n    --include '*.json' --include '*.safetensors' \\\n    --local-dir {2}",
      path.string(), detail::shell_word(name), detail::shell_word(folder));
}

}  // namespace flashgrad::gpt::cli

#include <fmt/format.h>

#include "../attention_registry.h"
#include "../config/optimizers.h"
#include "../config/presets.h"
#include "../model/model_registry.h"
#include "commands.h"

namespace flashgrad::gpt::cli {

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
          fmt::format(choice, "jsonl:FIELD", "that string of each line's JSON object");
  text += "\nAttention:\n";
  for (const AttentionKind& kind : attention_kinds()) text += fmt::format(choice, kind.usage(), kind.help);
  text += "\nOptimizers:\n";
  for (const OptimizerKind& kind : optimizer_kinds()) text += fmt::format(choice, kind.name, kind.help);
  return text + "\n";
}

std::string examples(const std::vector<std::string>& lines) {
  std::string text = lines.size() == 1 ? "Example:" : "Examples:";
  for (const std::string& line : lines) text += "\n  " + fmt::format(fmt::runtime(line), program_name());
  return text;
}

}  // namespace flashgrad::gpt::cli

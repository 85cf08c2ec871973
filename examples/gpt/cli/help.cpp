#include "help.h"

#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/presets.h>
#include <fmt/core.h>

namespace flashgrad::gpt::cli {

std::string help_for(const SettingDescription& setting) {
  if (setting.type.empty()) return setting.help;
  for (const Preset& preset : presets()) {
    for (const SettingDescription& other : setting_descriptions(preset.settings)) {
      const bool varies = other.name == setting.name && other.value != setting.value;
      if (varies && setting.name != "preset") return setting.help + " [default: the preset's]";
    }
  }
  return setting.help + " [default: " + setting.value + "]";
}

std::string train_footer() {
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
  text += "\nAttention variants:\n";
  for (const AttentionKind& kind : attention_kinds()) text += fmt::format("  {:<14} {}\n", kind.usage(), kind.help);
  return text + R"(
Examples:
  flashgrad-gpt train --data book.txt --out runs/book
  flashgrad-gpt train --data notes/ letters/ --out runs/mine --minutes 10
  flashgrad-gpt train --data book.txt --out runs/alibi --preset tiny --attention alibi
  flashgrad-gpt train --resume runs/book --steps 8000
  flashgrad-gpt train --data poems.txt --init-from runs/book --out runs/poems
  mpirun -n 4 flashgrad-gpt train --data large.txt --out runs/large --preset gpt2)";
}

}  // namespace flashgrad::gpt::cli

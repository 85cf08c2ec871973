#include "model_config.h"

#include "../attention_registry.h"
#include "architectures.h"
#include "registry.h"

namespace flashgrad::gpt {
namespace {

void check_heads(const ModelConfig& m) {
  if (m.head_width == 0 && m.width % m.heads != 0) fail("--width {} is not divisible by --heads {}", m.width, m.heads);
  if (m.heads % m.key_heads() != 0) fail("--heads {} is not divisible by --kv-heads {}", m.heads, m.kv_heads);
  const std::string head = m.head_width > 0 ? fmt::format("--head-size is {}", m.head_width)
                                            : fmt::format("--width {} and --heads {} give heads of size {}", m.width,
                                                          m.heads, m.head_size());
  if (m.head_size() > 256) throw Error(head + ", and attention takes at most 256");
  if (m.has_rope() && m.head_size() % 2 != 0) throw Error(head + ", and RoPE needs an even size");
}

}  // namespace

std::vector<Setting> detail::bind_model_settings(ModelConfig& m) {
  const Fixed weights = Fixed::with_the_weights;
  const Fixed run = Fixed::with_the_run;
  const Setting architecture{
      .name = "architecture",
      .help = "The model; see the list below",
      .by_default = m.architecture_name(),
      .value = m.architecture_name(),
      .store = [&m](const Setting::Value& name) { m.set_architecture(std::get<std::string>(name)); }};
  std::vector<Setting> all;
  add_group(
      all, "Model",
      {
          architecture,
          bind("layers", m.layers, weights, "Transformer blocks", 1, 4096),
          bind("heads", m.heads, weights,
               "Attention heads in each block; must divide the width, unless --head-size is given", 1, 4096),
          bind("kv-heads", m.kv_heads, weights, "Key/value heads (GQA); must divide --heads, 0 for as many", 0, 4096),
          bind("width", m.width, weights, "Embedding size (n_embd)", 1, 1 << 20),
          bind("mlp-width", m.mlp_width, weights,
               "Size of the MLP's hidden layer; 0 for 4 x width, or 8/3 x width in a Llama", 0, 1 << 22),
          bind("bias", m.bias, weights, "Give linear layers and LayerNorms a bias"),
          bind("context", m.context, run, "Sequence length in tokens (block_size)", 1, 1 << 24),
          bind("attention", m.attention, run, "The attention; see the list below"),
          bind("lora", m.lora, run, "With --init-from, train only LoRA adapters of this rank", 0, 4096),
          bind("dropout", m.dropout, Fixed::never, "Dropout rate, on the attention weights too", 0, 0.99),
          bind("attention-dropout", m.attention_dropout, Fixed::never, "Dropout rate on the attention weights alone", 0,
               0.99),
      });
  add_group(all, "Llama",
            {
                bind("tied", m.tied, weights, "Use the embedding as the output layer"),
                bind("head-size", m.head_width, weights, "Size of each head; 0 for width / heads", 0, 256),
                bind("qk-norm", m.qk_norm, weights, "An RMSNorm on each head of the queries and keys, as in Qwen 3"),
                bind_choice("biases", m.biases, weights, "none|qkv|attention|mlp",
                            "Which layers have a bias; --bias gives all of them one"),
                bind("norm-eps", m.norm_eps, weights, "What RMSNorm adds to the mean square", 0, 1),
                bind("rope-base", m.rope_base, run, "The base of RoPE's frequencies", 1.01, 1e30),
                bind("rope-scaling", m.rope_scaling, run, "Stretch RoPE for a longer context; see the list below"),
            });
  return all;
}

std::vector<Setting> detail::declared_settings(const ModelConfig& config) {
  std::vector<Setting> declared = model_registry().settings_of(config.architecture_name());
  for (const Setting& setting : attention_registry().settings_of(attention_name(config.attention)))
    declared.push_back(setting);
  return declared;
}

Setting::Value ModelConfig::own_value(const std::string& name) const {
  return detail::own_value(detail::declared_settings(*this), own_settings, name,
                           fmt::format("--architecture {} or of --attention {}", architecture_name(), attention));
}

void ModelConfig::set_architecture(const std::string& name) {
  if (name.empty()) throw Error("--architecture must not be empty");
  // A stored run may name a model that this program lacks. `check` refuses that.
  const ModelKind* kind = detail::model_registry().find(name);
  const std::string base = kind != nullptr ? kind->base : "";
  architecture = base == "modern" ? Architecture::modern : base == "llama" ? Architecture::llama : Architecture::gpt2;
  registered_name = base == name ? "" : name;
}

bool ModelConfig::is_gpt() const {
  const ModelKind* kind = detail::model_registry().find(architecture_name());
  return kind != nullptr && !kind->make;
}

void ModelConfig::check() const {
  ModelConfig copy = *this;
  ModelConfig plain;
  const std::vector<Setting> defaults = detail::bind_model_settings(plain);
  const ModelKind& kind = detail::model_registry().at(architecture_name());
  for (size_t i = 0; const Setting& setting : detail::bind_model_settings(copy)) {
    setting.parse(setting.value);
    if (setting.value != defaults[i++].value && setting.group == "Llama" && architecture != Architecture::llama)
      fail("--{} is for --architecture llama, not {}", setting.name, kind.name);
  }
  if (vocabulary < 1 || vocabulary > INT32_MAX)
    fail("the vocabulary must have between 1 and {} tokens, not {}", INT32_MAX, vocabulary);
  copy.set_architecture(kind.name);
  if (copy != *this)
    throw Error("ModelConfig: choose \"" + kind.name + "\" with set_architecture, which sets its base");

  if (lora > 0 && !is_gpt()) throw Error("--lora is not for --architecture " + kind.name);
  if (is_gpt()) check_heads(*this);
  const detail::RopeScaling known(rope_scaling);
  detail::attention_argument(attention);
  for (const auto& [name, text] : own_settings) own_value(name);
}

}  // namespace flashgrad::gpt

// The shape of a model.
#pragma once

#include "../util/setting.h"

namespace flashgrad::gpt {

/// The built-in GPTs. A registered model that replaces some parts names one of them as its base.
enum class Architecture : unsigned char {
  /// Learned positions, LayerNorm, GELU, and an output layer tied to the embedding.
  gpt2,
  /// RoPE on normalised queries and keys, RMSNorm, squared ReLU, and an output layer of its own.
  modern,
  /// RoPE, RMSNorm with weights, and SwiGLU. It also covers Qwen 2 and 3.
  llama,
};

constexpr const char* name(Architecture architecture) {
  constexpr const char* names[] = {"gpt2", "modern", "llama"};
  return names[static_cast<int>(architecture)];
}

/// In nanoGPT's terms: vocab_size, n_layer, n_head, n_embd and block_size, and then the options. A custom model gets
/// every flag here, and a flag does nothing unless the model reads it.
struct ModelConfig {
  int64_t vocabulary = 0;
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t width = 128;
  int64_t context = 64;
  Architecture architecture = Architecture::gpt2;  ///< of a registered model, its base
  bool bias = false;                               ///< in the blocks' linear layers and in every LayerNorm
  double dropout = 0;                              ///< on the embeddings and both residual branches
  double attention_dropout = 0;                    ///< on the attention weights
  std::string attention = "causal";                ///< a name from attention_registry.h, as in "window:128"
  int64_t kv_heads = 0;                            ///< for grouped-query attention; 0 for as many as `heads`
  std::string registered_name{};                   ///< empty for a built-in model; set it with `set_architecture`
  Overrides own_settings{};  ///< a registered model's or attention's settings; `setting` reads them
  int64_t mlp_width = 0;     ///< 0 for four times the width, or in a Llama 8/3 of it
  int64_t lora = 0;          ///< the LoRA rank; if positive, the pretrained weights are frozen

  // Only for Architecture::llama.
  int64_t head_width = 0;       ///< each head's size; 0 for width / heads
  bool tied = false;            ///< whether the embedding is also the output layer
  bool qk_norm = false;         ///< an RMSNorm on each head of the queries and keys
  std::string biases = "none";  ///< unless `bias` gives all layers one: "qkv", "attention" or "mlp"
  double norm_eps = 1e-6;
  double rope_base = 10000;
  std::string rope_scaling = "none";

  bool operator==(const ModelConfig&) const = default;
  /// Throws, naming the setting and its value, unless a model can have this shape.
  void check() const;

  /// What --architecture takes: a built-in name, or a registered one.
  std::string architecture_name() const { return registered_name.empty() ? name(architecture) : registered_name; }
  void set_architecture(const std::string& name);
  /// False for a custom LanguageModel, or for a name that this program has not registered.
  bool is_gpt() const;

  int64_t head_size() const { return head_width > 0 ? head_width : width / heads; }
  int64_t key_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  /// The size of the query projection. It equals `width`, unless `head_width` is set.
  int64_t attention_width() const { return heads * head_size(); }
  /// The size of the key projection, and of the value projection.
  int64_t kv_width() const { return key_heads() * head_size(); }
  /// The size of the MLP's hidden layer.
  int64_t hidden_width() const {
    return mlp_width > 0 ? mlp_width : architecture == Architecture::llama ? (width + 5) / 6 * 16 : 4 * width;
  }
  /// Whether a block's layer "qkv", "mix", "up" or "down" has a bias.
  bool has_bias(const std::string& layer) const {
    return bias || biases == layer || biases == (layer == "qkv" || layer == "mix" ? "attention" : "mlp");
  }
  bool has_rope() const { return architecture != Architecture::gpt2; }

  /// Reads a custom setting that this architecture or attention declares. T is the type of its default.
  template <class T>
  T setting(const std::string& name) const {
    return detail::value_as<T>(own_value(name), name);
  }

 private:
  Setting::Value own_value(const std::string& name) const;
};

namespace detail {
/// The settings that every model has, bound to the fields of `config`.
std::vector<Setting> bind_model_settings(ModelConfig& config);
/// Those that its architecture and its attention declare.
std::vector<Setting> declared_settings(const ModelConfig& config);
}  // namespace detail

}  // namespace flashgrad::gpt

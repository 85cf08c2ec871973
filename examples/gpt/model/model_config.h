#pragma once

#include <flashgrad/kernels/error.h>

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <variant>

namespace flashgrad::gpt {

enum class Architecture : unsigned char {
  /// Learned positions, LayerNorm, GELU, and an output layer tied to the embedding.
  gpt2,
  /// Rotary positions on normalised queries and keys, RMSNorm, squared ReLU, and an output layer of its own.
  modern,
  /// Rotary positions, RMSNorm with weights, and SwiGLU. It also holds Qwen 2 and 3.
  llama,
  /// A program's own model, from model_registry.h.
  registered,
};

constexpr const char* name(Architecture architecture) {
  constexpr const char* names[] = {"gpt2", "modern", "llama", "registered"};
  return names[static_cast<int>(architecture)];
}

/// When a setting is decided for good.
enum class Fixed : unsigned char { never, with_the_run, with_the_weights };

/// A setting that a registered model or attention declares. It becomes a flag, and is stored with the run.
struct OwnSetting {
  using Value = std::variant<int64_t, double, bool, std::string>;

  std::string name;  ///< the flag without its dashes: lower-case letters, digits and "-"
  std::string help;
  Value by_default;  ///< also gives the type
  double least = std::numeric_limits<double>::lowest();
  double most = std::numeric_limits<double>::max();
  Fixed fixed = Fixed::with_the_weights;
};

struct ModelConfig {
  int64_t vocabulary = 0;
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t width = 128;
  int64_t context = 64;
  Architecture architecture = Architecture::gpt2;
  bool bias = false;                 ///< in the blocks' linear layers and in every LayerNorm
  double dropout = 0;                ///< on the embeddings and both residual branches
  double attention_dropout = 0;      ///< on the attention weights
  std::string attention = "causal";  ///< a name from attention_registry.h, as in "window:128"
  int64_t kv_heads = 0;              ///< heads of keys and values, which the queries' heads share; 0 for `heads`
  std::string registered_name{};     ///< which model, if the architecture is `registered`
  /// The values of own settings, by name, as a person would type them. `setting` reads them.
  std::map<std::string, std::string> own_settings{};
  int64_t mlp_width = 0;  ///< 0 for four times the width, or in a Llama 8/3 of it
  int64_t lora = 0;       ///< if positive, the model is frozen but for changes of this rank to its blocks' matrices

  // For a Llama alone.
  int64_t head_width = 0;       ///< each head's size; 0 for width / heads
  bool tied = false;            ///< whether the embedding is also the output layer
  bool qk_norm = false;         ///< an RMSNorm on each head of the queries and keys
  std::string biases = "none";  ///< unless `bias` gives all layers one: "qkv", "attention" or "mlp"
  double norm_eps = 1e-6;
  double rope_base = 10000;
  std::string rope_scaling = "none";

  /// Throws, naming the setting and its value, unless a model can have this shape.
  void check() const;
  /// The elements of the model's matrices, which is nearly all of its parameters.
  double matrix_elements() const;

  /// What --architecture takes: "gpt2", "modern", "llama" or the registered name.
  std::string architecture_name() const {
    return architecture == Architecture::registered ? registered_name : name(architecture);
  }
  int64_t head_size() const { return head_width > 0 ? head_width : width / heads; }
  /// Of all heads side by side, which is the width unless a Llama says otherwise.
  int64_t attention_width() const { return heads * head_size(); }
  int64_t hidden_width() const {
    return mlp_width > 0 ? mlp_width : architecture == Architecture::llama ? (width + 5) / 6 * 16 : 4 * width;
  }
  /// Whether a block's layer "qkv", "mix", "up" or "down" has a bias.
  bool has_bias(const std::string& layer) const {
    return bias || biases == layer || biases == (layer == "qkv" || layer == "mix" ? "attention" : "mlp");
  }
  bool has_rotary_positions() const {
    return architecture == Architecture::modern || architecture == Architecture::llama;
  }
  int64_t key_heads() const { return kv_heads > 0 ? kv_heads : heads; }

  /// An own setting of this architecture or attention, or its default. T is its type among those of OwnSetting::Value.
  template <class T>
  T setting(const std::string& name) const {
    const OwnSetting::Value value = own_value(name);
    if (!std::holds_alternative<T>(value)) throw Error("--" + name + " is read as another type than its default has");
    return std::get<T>(value);
  }

 private:
  OwnSetting::Value own_value(const std::string& name) const;
};

}  // namespace flashgrad::gpt

// The three built-in architectures are one model with different traits. A Builder assembles it.
#pragma once

#include <mutex>

#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// With a larger vocabulary, the loss may compute the logits in chunks.
inline constexpr int64_t largest_small_vocabulary = 1024;

struct Traits {
  bool rms_norm = false;  ///< otherwise LayerNorm
  nn::NormOptions norm;
  Activation activation = Activation::gelu;
  std::optional<RotaryOptions> rope;  ///< without it, positions are learned
  std::optional<double> score_scale;
  bool normalizes_embeddings = false;
  bool tied = true;  ///< whether the embedding is also the output layer

  // The standard deviations of the initial weights.
  double embedding_deviation = 0;
  double input_deviation = 0;
  double output_deviation = 0;  ///< of the matrices that write to the residual stream
  Role embedding_role;

  bool has_gated_mlp() const { return activation == Activation::swiglu; }
};

Traits traits_of(const ModelConfig& config);
/// Ignores biases, norms, and whatever a program's parts change.
ModelSize size_of_gpt(const ModelConfig& config);

/// --rope-scaling: how RoPE is stretched for a longer context, as in "llama3:8:1:4:8192".
struct RopeScaling {
  /// Throws with the choices.
  explicit RopeScaling(const std::string& text);

  /// transformers' names for a scaling's numbers, in order. Throws for an unknown kind.
  static std::vector<std::string> number_names(const std::string& kind);

  /// Empty if there is no scaling.
  std::vector<double> frequencies(double base, int64_t head_size) const;
  /// YaRN's factor on both the queries and the keys.
  double attention_factor() const { return kind == "yarn" ? numbers[4] : 1; }

  std::string kind;
  std::vector<double> numbers;
};

/// Makes the parts and layers of one Gpt, and records what initialisation, LoRA and the optimizers need of them.
///
/// A "draw" is one call of the counter-based RNG. Each matrix of the base has a fixed draw number.
class Builder : public std::enable_shared_from_this<Builder> {
 public:
  enum Direction : unsigned char { input, output };

  /// `drawn_on` is the device on which to initialise the weights; empty if they will be loaded instead.
  Builder(const ModelConfig& config, std::optional<Device> drawn_on);

  /// Makes the registered part if there is one, and otherwise the built-in `Ours`.
  template <class Ours, class P>
  std::unique_ptr<P> make(PartFactory<P> ModelKind::*theirs, int64_t layer = 0) {
    const auto place = std::is_same_v<P, Attention> ? Site::attention
                       : std::is_same_v<P, Mlp>     ? Site::mlp
                                                    : Site::elsewhere;
    const Site site(shared_from_this(), config, layer, place);
    return kind_.*theirs ? (kind_.*theirs)(site) : std::make_unique<Ours>(site);
  }

  /// An embedding of `count` rows. The first `drawn` are random, from the draw of this number, and the rest are 0.
  nn::Embedding make_embedding(int64_t count, int64_t drawn, uint64_t draw) const;
  nn::LoraLinear make_linear(const Site& site, int64_t inputs, int64_t outputs, Direction direction);
  /// Records a layer from `make_linear` and its parameters' roles, once it has been added to the model.
  void record(const nn::LoraLinear& layer, int64_t row_blocks);
  Norm make_norm() const;
  nn::RMSNorm make_head_norm() const;
  /// Leaves the default generator after the base's last draw.
  void finish();

  const ModelConfig config;
  const Traits traits;
  const std::optional<Device> drawn_on;
  std::vector<const nn::LoraLinear*> linears;
  std::vector<std::pair<Tensor, Role>> roles;  ///< a later entry wins
  const Heads* first_heads = nullptr;
  std::once_flag checked_packing;
  bool packs_items = false;

 private:
  /// Uninitialised memory.
  Tensor unwritten(const Shape& shape) const;
  Tensor base_draw(uint64_t number, const Shape& shape) const;
  /// Standard normal values for a part's matrix.
  Tensor draw_for(const Site& site, Direction direction, const Shape& shape);
  template <class Layer>
  Layer frozen_under_lora(Layer layer) const;

  ModelKind kind_;
  Generator::State first_draw_;
  std::map<uint64_t, Tensor> unused_;  ///< by draw number, the values that no matrix has taken yet
};

}  // namespace flashgrad::gpt::detail

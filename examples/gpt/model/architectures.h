// Our three architectures are one model with different traits, and a Builder puts it together.
#pragma once

#include <mutex>

#include "model_registry.h"

namespace flashgrad::gpt::detail {

/// Beyond it, the loss may take the logits in chunks.
inline constexpr int64_t largest_small_vocabulary = 1024;

struct Traits {
  bool rms_norm = false;  ///< otherwise LayerNorm
  nn::NormOptions norm;
  Activation activation = Activation::gelu;
  std::optional<RotaryOptions> rope;  ///< without it, positions are learned
  std::optional<double> score_scale;
  bool normalizes_embeddings = false;
  bool tied = true;  ///< whether the embedding is also the output layer

  // The standard deviations that weights are drawn with.
  double embedding_deviation = 0;
  double input_deviation = 0;
  double output_deviation = 0;  ///< of the matrices that write to the residual stream
  Role embedding_role;

  bool has_gated_mlp() const { return activation == Activation::swiglu; }
};

Traits traits_of(const ModelConfig& config);
/// Leaves out vectors, and whatever a program's parts change.
ModelSize size_of_gpt(const ModelConfig& config);

/// --rope-scaling: how RoPE is stretched for a longer context, as in "llama3:8:1:4:8192".
struct RopeScaling {
  /// Throws with the choices.
  explicit RopeScaling(const std::string& text);

  /// The names that transformers has for a kind's numbers, in their order. Throws for an unknown kind.
  static std::vector<std::string> number_names(const std::string& kind);

  /// Empty if they are the plain powers of the base.
  std::vector<double> frequencies(double base, int64_t head_size) const;
  /// What multiplies the queries, and the keys too.
  double attention_factor() const { return kind == "yarn" ? numbers[4] : 1; }

  std::string kind;
  std::vector<double> numbers;
};

/// Makes the parts and the layers of one Gpt, and keeps what initialisation, LoRA and the optimizers must know of them.
class Builder : public std::enable_shared_from_this<Builder> {
 public:
  enum Direction : unsigned char { input, output };

  /// `drawn_on` is where the weights will be drawn, unless they will be given.
  Builder(const ModelConfig& config, std::optional<Device> drawn_on);

  /// The program's, or else ours.
  template <class Ours, class P>
  std::unique_ptr<P> make(PartFactory<P> ModelKind::*theirs, int64_t layer = 0) {
    const auto place = std::is_same_v<P, Attention> ? Site::attention
                       : std::is_same_v<P, Mlp>     ? Site::mlp
                                                    : Site::elsewhere;
    const Site site(shared_from_this(), config, layer, place);
    return kind_.*theirs ? (kind_.*theirs)(site) : std::make_unique<Ours>(site);
  }

  /// With `count` rows, of which the first `drawn` are filled from the base's draw of this number, and the rest are 0.
  nn::Embedding make_table(int64_t count, int64_t drawn, uint64_t draw) const;
  nn::LoraLinear make_linear(const Site& site, int64_t inputs, int64_t outputs, Direction direction);
  /// Takes note of a layer from `make_linear`, once it has its place in the model.
  void enrol(const nn::LoraLinear& layer, int64_t row_blocks);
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
  std::once_flag tried_packing;
  bool packs_items = false;

 private:
  /// Memory that is still to be filled.
  Tensor unwritten(const Shape& shape) const;
  Tensor base_draw(uint64_t number, const Shape& shape) const;
  /// Standard normal numbers for a matrix of a part.
  Tensor draw_for(const Site& site, Direction direction, const Shape& shape);
  template <class Layer>
  Layer frozen_under_lora(Layer layer) const;

  ModelKind kind_;
  Generator::State first_draw_;
  std::map<uint64_t, Tensor> unused_;  ///< what is left of each draw for the blocks that has been begun
};

}  // namespace flashgrad::gpt::detail

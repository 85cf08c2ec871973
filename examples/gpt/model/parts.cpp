// The support for each part's `forward`: making layers, checking shapes, and activation checkpointing.
#include "parts.h"

#include <flashgrad/flashgrad.h>

#include "../attention_registry.h"
#include "../util/strings.h"
#include "architectures.h"

namespace flashgrad::gpt {
namespace {

std::string describe_result(const Tensor& x) {
  if (!x.defined()) return "nothing";
  return is_floating(x.dtype()) ? to_string(x.shape()) : fmt::format("{} {}", name(x.dtype()), to_string(x.shape()));
}

}  // namespace

void Residual::operator+=(Tensor branch) {
  if (!branch.defined() || branch.shape() != sum_.shape())
    fail("what is added to the residual stream must be {}, not {}", to_string(sum_.shape()), describe_result(branch));
  value();
  branch_ = std::move(branch);
}

Residual& Residual::operator=(Tensor value) {
  sum_ = std::move(value);
  branch_ = {};
  return *this;
}

Tensor Residual::value() {
  if (branch_.defined()) sum_ = sum_ + dropout(std::exchange(branch_, {}), dropout_);
  return sum_;
}

Tensor Norm::operator()(Residual& x) const {
  if (!x.branch_.defined()) return (*this)(x.sum_);
  const AddNormResult result = add_and_normalize(x.sum_, std::exchange(x.branch_, {}), x.dropout_);
  x.sum_ = result.sum;
  return result.normalized;
}

nn::Linear& Part::add_input(const std::string& name, int64_t inputs, int64_t outputs, int64_t row_blocks) {
  if (row_blocks < 1 || outputs % row_blocks != 0)
    fail("the {} outputs of \"{}\" cannot be {} equal blocks", outputs, name, row_blocks);
  nn::LoraLinear& layer = add(name, builder().make_linear(site, inputs, outputs, detail::Builder::input));
  builder().record(layer, row_blocks);
  return layer;
}

nn::Linear& Part::add_output(const std::string& name, int64_t inputs, int64_t outputs) {
  nn::LoraLinear& layer = add(name, builder().make_linear(site, inputs, outputs, detail::Builder::output));
  builder().record(layer, 1);
  return layer;
}

nn::Embedding& Part::add_embedding(const std::string& name, int64_t width) {
  nn::Embedding& layer = add(name, nn::Embedding(traits().embedding_deviation * randn({config.vocabulary, width})));
  set_role(layer.weight, traits().embedding_role);
  return layer;
}

Norm& Part::add_norm(const std::string& name) { return add(name, builder().make_norm()); }

Heads& Part::add_heads() {
  auto& heads = static_cast<Heads&>(add_unnamed(std::make_unique<Heads>(site)));
  if (builder().first_heads == nullptr) builder().first_heads = &heads;
  return heads;
}

void Part::set_role(const Tensor& parameter, const Role& role) const { builder().roles.emplace_back(parameter, role); }

const detail::Traits& Part::traits() const { return builder().traits; }

AttentionOptions Part::attention_options(const Pass& pass) const {
  return {.variant = pass.within_items_,
          .causal = true,
          .dropout = training() ? config.attention_dropout : 0,
          .scale = traits().score_scale,
          .kernel = pass.kernel_};
}

Tensor Part::rope(const Tensor& x, const Pass& pass, std::optional<int64_t> heads) const {
  std::optional<RotaryOptions> options = traits().rope;
  if (!options || !pass.new_position_.defined() || x.device() == cpu) return rope(x, pass.start_, heads);
  options->positions = pass.new_position_;  // A CUDA graph would freeze a host-side offset.
  options->heads = heads;
  return rotary(x, *options);
}

Tensor Part::rope(const Tensor& x, int64_t start, std::optional<int64_t> heads) const {
  std::optional<RotaryOptions> options = traits().rope;
  if (!options) return x;
  options->offset = start;
  options->heads = heads;
  return rotary(x, *options);
}

Tensor Part::checked(const char* part, Tensor result, const Shape& shape) const {
  if (result.defined() && result.shape() == shape && is_floating(result.dtype())) return result;
  const std::string culprit = part == std::string("--attention")
                                  ? "--attention " + config.attention
                                  : fmt::format("--architecture {}: its {}", config.architecture_name(), part);
  const std::string expected = shape.empty() ? "a scalar" : "[batch, time, width], here " + to_string(shape);
  fail("{} must give {}, not {}", culprit, expected, describe_result(result));
}

Tensor Attention::operator()(const Tensor& x, const Pass& pass) const {
  return checked("attention", forward(x, pass), x.shape());
}

Tensor Mlp::operator()(const Tensor& x, const Pass& pass) const { return checked("MLP", forward(x, pass), x.shape()); }

Heads::Heads(const Site& site)
    : Part(site),
      q_norm_(config.qk_norm ? &add("q_norm", builder().make_head_norm()) : nullptr),
      k_norm_(config.qk_norm ? &add("k_norm", builder().make_head_norm()) : nullptr),
      kind_(add("attention", make_attention(config, site.layer))),
      is_only_variant_(dynamic_cast<const VariantAttention*>(&kind_) != nullptr) {
  for (const Tensor& parameter : kind_.parameters()) set_role(parameter, kind_.role(parameter));
}

Tensor Heads::with_qk_norm_and_value_embedding(const Tensor& qkv, const Pass& pass) const {
  if (!config.qk_norm && !pass.value_embedding.defined()) return qkv;
  const Tensors each = split(qkv, {config.heads, config.key_heads(), config.key_heads()}, 2);
  const Tensor q = config.qk_norm ? (*q_norm_)(each[0]) : each[0];
  const Tensor k = config.qk_norm ? (*k_norm_)(each[1]) : each[1];
  Tensor v = each[2];
  if (pass.value_embedding.defined()) v = v + flashgrad::to(reshape(pass.value_embedding, v.shape()), v.dtype());
  return cat({q, k, v}, 2);
}

AttentionOptions Heads::options(const Pass& pass) const {
  AttentionOptions options = attention_options(pass);
  options.variant = kind_.variant() & options.variant;
  return options;
}

template <class P>
P& Block::add_part(std::unique_ptr<P> part) {
  const std::string context = fmt::format(
      "--architecture {}: a block, its attention and its MLP share one set of names. ", config.architecture_name());
  return *detail::explaining(context, [&] { return &static_cast<P&>(add_unnamed(std::move(part))); });
}

Block::Block(const Site& site)
    : Part(site),
      norm1(add_norm("norm1")),
      attention(add_part(builder().make<SelfAttention>(&ModelKind::attention, site.layer))),
      norm2(add_norm("norm2")),
      mlp(add_part(builder().make<FeedForward>(&ModelKind::mlp, site.layer))) {}

void Block::operator()(Residual& x, const Pass& pass) const {
  const Shape shape = x.sum_.shape();
  if (pass.value_embedding.defined())
    checked("value embedding", pass.value_embedding, {shape[0], shape[1], config.kv_width()});
  if (pass.recomputes_ && grad_enabled()) {
    // Activation checkpointing: backward recomputes the block's activations instead of keeping them.
    const auto as_tensors = [](const Residual& r) {
      return r.branch_.defined() ? Tensors{r.sum_, r.branch_} : Tensors{r.sum_};
    };
    const auto from_tensors = [dropout = x.dropout_](const Tensors& tensors) {
      Residual r(tensors[0], dropout);
      if (tensors.size() > 1) r.branch_ = tensors[1];
      return r;
    };
    const auto run = [=, this](const Tensors& tensors) {
      Residual r = from_tensors(tensors);
      forward(r, pass);
      return as_tensors(r);
    };
    x = from_tensors(checkpoint(run, as_tensors(x)));
  } else {
    forward(x, pass);
  }
  checked("block", x.sum_, shape);
}

void Stack::operator()(Residual& x, const Blocks& blocks, const Pass& pass) const {
  const Shape shape = x.sum_.shape();
  forward(x, blocks, pass);
  checked("stack", x.sum_, shape);
}

Tensor Loss::operator()(const Tensor& features, const OutputLayer& output, const Batch& batch) const {
  return checked("loss", forward(features, output, batch), {});
}

Tensor OutputLayer::logits(const Tensor& features) const {
  return narrow(linear(features, weight_), -1, 0, vocabulary_);
}

bool OutputLayer::logits_fit_in_memory(int64_t tokens) const {
  const int64_t logits = tokens * vocabulary_;
  if (logits <= 1 << 25) return true;
  if (!grad_enabled()) return logits <= 1 << 27;
  // In float32 they may take an eighth of the device's memory.
  return !saves_memory_ && 32 * logits <= device_info(weight_.device()).memory_bytes;
}

Tensor OutputLayer::cross_entropy(const Tensor& features, const Tensor& targets, Reduction reduction) const {
  const CrossEntropyOptions options{.reduction = reduction, .classes = vocabulary_};
  if (vocabulary_ <= detail::largest_small_vocabulary)
    return flashgrad::cross_entropy(linear(features, weight_), targets, options);
  const int64_t chunk = logits_fit_in_memory(targets.numel()) ? targets.numel() : 0;
  return linear_cross_entropy(features, weight_, targets, options, chunk);
}

}  // namespace flashgrad::gpt

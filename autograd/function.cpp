#include "function.h"

#include <cmath>

#include "graph.h"
#include "recomputation.h"

namespace flashgrad {
namespace detail {
namespace {

/// A node owns the nodes before it, so plain destruction would recurse as deep as the graph is long.
void destroy_node(Node* node) {
  thread_local std::vector<Node*>* waiting = nullptr;
  if (waiting != nullptr) return waiting->push_back(node);
  std::vector<Node*> queue = {node};
  const ScopedValue<std::vector<Node*>*> scope(waiting, &queue);
  while (!queue.empty()) {
    const Node* next = queue.back();
    queue.pop_back();
    delete next;
  }
}

Tensor linked(const Tensor& values, const std::shared_ptr<Node>& node, int output) {
  Tensor result = alias(values);
  result.impl().node = node;
  result.impl().output_index = output;
  result.impl().requires_grad = node != nullptr;
  return result;
}

int position_in(const Tensors& tensors, const Tensor& x) {
  const auto found = std::find_if(tensors.begin(), tensors.end(), [&](const Tensor& entry) { return entry.is(x); });
  return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
}

SavedTensor save(const Tensor& x, const Tensors& inputs, const Tensors& outputs) {
  if (!x.defined()) return {};
  SavedTensor saved;
  if (position_in(inputs, x) < 0) saved.own_output = position_in(outputs, x);
  const auto& recomputation = Recomputation::active();
  if (const auto position = recomputation && !edge_of(x).leaf.defined() ? recomputation->take(x) : std::nullopt) {
    saved.position = *position;
    saved.recomputation = recomputation;
    saved.origin = edge_of(x);
  } else {
    saved.tensor = x;
    x.impl().storage->memory->is_saved = true;
    saved.stamp = VersionStamp(x);
  }
  return saved;
}

bool has_nan(const Tensor& x) {
  if (!x.defined() || !is_floating(x.dtype())) return false;
  const std::vector<float> values = x.to_vector<float>();
  return std::any_of(values.begin(), values.end(), [](float value) { return std::isnan(value); });
}

}  // namespace

Modes& modes() {
  thread_local Modes current;
  return current;
}

Edge edge_of(const Tensor& x) {
  if (!x.defined() || !x.requires_grad()) return {};
  return x.is_leaf() ? Edge{.leaf = x} : Edge{x.impl().node, x.impl().output_index};
}

Tensors unpack_saved(const std::shared_ptr<Node>& node) {
  check(!node->freed,
        "backward: the graph was already freed at {} by an earlier pass; give that pass {{.retain_graph = true}}",
        node->name);
  Tensors tensors;
  for (const SavedTensor& saved : node->saved) {
    Tensor x = saved.tensor;
    if (saved.recomputation) {
      x = linked(saved.recomputation->give(saved.position, node->name), saved.origin.node, saved.origin.output);
    } else if (x.defined()) {
      check(VersionStamp(x) == saved.stamp, "backward: {} saved a {} tensor {} that has since been changed in place",
            node->name, x.dtype(), x.shape());
    }
    const bool relink = saved.own_output >= 0 && is_floating(x.dtype());
    tensors.push_back(relink ? linked(x, node, saved.own_output) : x);
  }
  return tensors;
}

bool makes_nan(const Tensors& inputs, const Tensors& outputs) {
  return std::any_of(outputs.begin(), outputs.end(), has_nan) && std::none_of(inputs.begin(), inputs.end(), has_nan);
}

}  // namespace detail

GradMode::GradMode(bool enabled) : ScopedValue(detail::modes().grad, enabled) {
  if (!enabled) detail::BackwardWatch::note_left_graph();
}

bool needs_grad(const Tensors& inputs) {
  const auto requires_grad = [](const Tensor& x) { return x.defined() && x.requires_grad(); };
  return grad_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
}

Tensors record_outputs(Tensors outputs, Derivative derivative) {
  using namespace detail;
  check(!modes().anomaly || !makes_nan(derivative.inputs, outputs), "anomaly: {} made a NaN", derivative.name);
  if (!needs_grad(derivative.inputs)) return outputs;
  check(derivative.backward != nullptr, "{}: the derivative has no backward function", derivative.name);

  static std::atomic<uint64_t> next_sequence = 0;
  const std::shared_ptr<Node> node(new Node, destroy_node);
  node->name = std::move(derivative.name);
  node->caller = OpScope::name() != nullptr ? OpScope::name() : node->name;
  node->sequence = next_sequence++;
  node->forward_begin = node->forward_end = Storage::now();
  node->backward = std::move(derivative.backward);
  node->higher_order = derivative.higher_order;
  node->stays_unfused = !fusion::mode().value_or(true);
  node->outputs.resize(outputs.size());
  for (const Tensor& input : derivative.inputs) {
    node->inputs.push_back(edge_of(input));
    node->signatures.push_back(input.defined() ? Signature{input.shape(), input.dtype(), input.device()} : Signature{});
  }
  for (const Tensor& x : derivative.saved) node->saved.push_back(save(x, derivative.inputs, outputs));

  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined() && is_floating(outputs[i].dtype()))
      outputs[i] = linked(outputs[i], node, static_cast<int>(i));
  }
  return outputs;
}

Tensor record(Tensor output, Derivative derivative) {
  return record_outputs({std::move(output)}, std::move(derivative)).front();
}

Tensor custom_op(std::string name, const Tensors& inputs, const std::function<Tensor()>& forward,
                 std::function<Tensors(const Backward&)> backward) {
  const uint64_t forward_begin = detail::Storage::now();
  Tensors saved = inputs;
  {
    // Inside another op's backward, this NoGrad does not cut the graph, since the output is linked to its inputs below.
    const detail::ScopedValue<detail::BackwardWatch*> unwatched(detail::BackwardWatch::active(), nullptr);
    const NoGrad no_grad;
    const detail::OpScope scope(name.c_str());
    saved.push_back(forward());
  }
  detail::check(saved.back().defined(), "{}: the forward function returned an undefined tensor", name);
  Tensor output = record(saved.back(), {std::move(name), inputs, saved, std::move(backward), true});
  if (!output.is(saved.back())) {
    output.impl().node->is_custom = true;
    output.impl().node->forward_begin = forward_begin;
  }
  return output;
}

}  // namespace flashgrad

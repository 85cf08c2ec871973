#include "subject.h"

#include <cmath>

#include "../../tensor/impl.h"
#include "../engine.h"

namespace flashgrad::detail {
namespace {

Shape position_of(int64_t index, const Shape& shape) {
  Shape position = shape;
  for (int d = shape.size() - 1; d >= 0; --d) {
    position[d] = index % shape[d];
    index /= shape[d];
  }
  return position;
}

void set_element(const Tensor& x, int64_t index, double value) {
  const Shape position = position_of(index, x.shape());
  int64_t offset = 0;
  for (int d = 0; d < x.dim(); ++d) offset += position[d] * x.strides()[d];
  fill_values(alias(x, {}, {}, offset), value);
  mark_changed(x);
}

void set_values(const Tensor& x, const Values& values) {
  const Tensor on_host = allocate(x.shape(), float64, Device::cpu);
  std::copy(values.begin(), values.end(), view_of(on_host).as<double>());
  copy_values(x, on_host);
  mark_changed(x);
}

double typical_size(const Values& values) {
  double root = 0;
  for (const double value : values) root = std::isfinite(value) ? std::hypot(root, value) : root;
  return root > 0 ? root / std::sqrt(static_cast<double>(values.size())) : 1;
}

/// Runs `undo` when it goes out of scope, also after an error.
template <class Undo>
auto finally(Undo undo) {
  const auto run = [undo](const void*) { undo(); };
  return std::unique_ptr<const void, decltype(run)>("", run);
}

}  // namespace

double Variable::scale(int64_t element) const { return std::max(std::abs(values[element]), typical); }

std::string Variable::describe(int64_t element) const {
  return message("{}, element {}", name, position_of(element, tensor.shape()));
}

Subject::Subject(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                 const std::vector<std::string>& names)
    : function_(function), inputs_(inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& x = inputs[i];
    if (!x.defined() || !x.requires_grad()) continue;
    const std::string name = i < names.size() && !names[i].empty() ? names[i] : message("input {}", i);
    check(x.dtype() == float64, "gradcheck: {} is {}, and finite differences need float64", name, x.dtype());
    check(x.is_leaf(), "gradcheck: {} is not a leaf; detach it, and set_requires_grad", name);
    const Values values = x.to_vector<double>();
    variables_.push_back({x, name, values, typical_size(values)});
  }
  check(!variables_.empty(), "gradcheck: none of the {} inputs requires a gradient", inputs.size());
  output_ = run();
  check(output_.dtype() == float64, "gradcheck: the output is {}, and finite differences need float64",
        output_.dtype());
  outputs_ = output_.to_vector<double>();
}

std::string Subject::describe_output(int64_t element) const {
  return message("output element {}", position_of(element, output_.shape()));
}

std::vector<Values> Subject::gradients(const Values& incoming) {
  Tensors leaves;
  for (const Variable& variable : variables_) leaves.push_back(variable.tensor);
  Tensors grads(leaves.size());
  if (output_.requires_grad()) {
    const Tensor seed = allocate_like(output_);
    set_values(seed, incoming);
    grads = grad({output_}, leaves, {.grad_outputs = {seed}, .retain_graph = true, .allow_unused = true});
    changed_incoming_ = changed_incoming_ || seed.to_vector<double>() != incoming;
  }
  std::vector<Values> values;
  for (size_t i = 0; i < leaves.size(); ++i)
    values.push_back(grads[i].defined() ? grads[i].to_vector<double>() : Values(leaves[i].numel()));
  return values;
}

Tensor Subject::run() const {
  const GradMode recording(true);
  default_generator().set_state(random_);
  return function_(inputs_);
}

Values Subject::evaluate() const {
  Values values = run().to_vector<double>();
  check(values.size() == outputs_.size(), "gradcheck: the output had {} elements, and now has {}", outputs_.size(),
        values.size());
  return values;
}

Values Subject::evaluate_with(const Variable& variable, const Values& values) const {
  const auto restore = finally([&] { set_values(variable.tensor, variable.values); });
  set_values(variable.tensor, values);
  return evaluate();
}

Values Subject::evaluate_with(const Variable& variable, int64_t element, double value) const {
  const auto restore = finally([&] { set_element(variable.tensor, element, variable.values[element]); });
  set_element(variable.tensor, element, value);
  return evaluate();
}

}  // namespace flashgrad::detail

#include "gradcheck.h"

#include <cmath>

#include "../tensor/generator.h"
#include "../tensor/impl.h"
#include "engine.h"

namespace flashgrad {
namespace {

using detail::check;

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
  detail::fill_values(detail::alias(x, {}, {}, offset), value);
  detail::mark_changed(x);
}

/// jacobian[input][output element][input element], from one backward pass for each output element.
std::vector<std::vector<std::vector<double>>> analytic_jacobian(const Tensor& output, const Tensors& inputs) {
  std::vector<std::vector<std::vector<double>>> jacobian(inputs.size());
  for (int64_t row = 0; row < output.numel(); ++row) {
    Tensors grads(inputs.size());
    if (output.requires_grad()) {
      const Tensor seed = detail::allocate_like(output);
      detail::fill_values(seed, 0);
      set_element(seed, row, 1);
      grads = grad({output}, inputs, {.grad_outputs = {seed}, .retain_graph = true, .allow_unused = true});
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      jacobian[i].push_back(grads[i].defined() ? grads[i].to_vector<double>() : std::vector<double>(inputs[i].numel()));
    }
  }
  return jacobian;
}

}  // namespace

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options) {
  check(options.eps > 0, "gradcheck: eps must be positive, not {}", options.eps);
  Tensors checked;
  std::vector<size_t> numbers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad()) continue;
    check(inputs[i].dtype() == float64, "gradcheck: input {} is {}, and finite differences need float64", i,
          inputs[i].dtype());
    check(inputs[i].is_leaf(), "gradcheck: input {} is not a leaf; detach it, and set_requires_grad", i);
    checked.push_back(inputs[i]);
    numbers.push_back(i);
  }
  check(!checked.empty(), "gradcheck: none of the {} inputs requires a gradient", inputs.size());

  const GradMode recording(true);
  const auto evaluate = [&, start = default_generator().state()] {
    default_generator().set_state(start);
    return function(inputs);
  };
  const Tensor output = evaluate();
  check(output.dtype() == float64, "gradcheck: the output is {}, and finite differences need float64", output.dtype());
  const auto jacobian = analytic_jacobian(output, checked);

  for (size_t i = 0; i < checked.size(); ++i) {
    const Tensor& input = checked[i];
    const std::vector<double> values = input.to_vector<double>();
    for (int64_t column = 0; column < input.numel(); ++column) {
      const auto nudged = [&](double step) {
        const auto restore = [&](const void*) { set_element(input, column, values[column]); };
        const std::unique_ptr<const void, decltype(restore)> even_on_error(&input, restore);
        set_element(input, column, values[column] + step);
        return evaluate().to_vector<double>();
      };
      const std::vector<double> above = nudged(options.eps);
      const std::vector<double> below = nudged(-options.eps);
      for (int64_t row = 0; row < output.numel(); ++row) {
        // Equal infinities have not moved.
        const double numeric = above.at(row) == below.at(row) ? 0 : (above[row] - below[row]) / (2 * options.eps);
        const double analytic = jacobian[i][row][column];
        if (std::isfinite(numeric) && std::abs(analytic - numeric) <= options.atol + options.rtol * std::abs(numeric))
          continue;
        return {false, detail::message("gradcheck: input {}, element {}, for output element {}: backward gives {:.9g}, "
                                       "finite differences give {:.9g}",
                                       numbers[i], position_of(column, input.shape()), position_of(row, output.shape()),
                                       analytic, numeric)};
      }
    }
  }
  return {};
}

}  // namespace flashgrad

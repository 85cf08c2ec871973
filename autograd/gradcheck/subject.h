// The function under test, as plain numbers on the host.
#pragma once

#include "../../tensor/generator.h"
#include "differences.h"

namespace flashgrad::detail {

/// An input that requires a gradient.
struct Variable {
  Tensor tensor;
  std::string name;
  Values values;
  double typical;  ///< the root mean square of its finite values, or else 1

  double scale(int64_t element) const;
  /// As in "input 0, element [2, 1]".
  std::string describe(int64_t element) const;
};

class Subject {
 public:
  /// Runs the function once, and keeps its graph.
  Subject(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
          const std::vector<std::string>& names);

  const std::vector<Variable>& variables() const { return variables_; }
  const Values& outputs() const { return outputs_; }
  std::string describe_output(int64_t element) const;

  /// Each variable's gradient for this gradient of the output. Call it before any input is perturbed.
  std::vector<Values> gradients(const Values& incoming);
  bool changed_its_incoming_gradient() const { return changed_incoming_; }

  Values evaluate() const;
  /// These put the variable's own values back afterwards.
  Values evaluate_with(const Variable& variable, const Values& values) const;
  Values evaluate_with(const Variable& variable, int64_t element, double value) const;

 private:
  Tensor run() const;

  const std::function<Tensor(const Tensors&)>& function_;
  const Tensors& inputs_;
  Generator::State random_ = default_generator().state();
  std::vector<Variable> variables_;
  Tensor output_;
  Values outputs_;
  bool changed_incoming_ = false;
};

}  // namespace flashgrad::detail

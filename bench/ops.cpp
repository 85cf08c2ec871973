// Each case of op_cases.cpp, forward plus backward. Its rows also tell peers/ops.py what to run.
#include <sstream>

#include "bench.h"
#include "op_cases.h"

namespace flashgrad::bench {
namespace {

Tensor make_input(const std::string& description, Device device) {
  const size_t bracket = description.find('[');
  const std::string kind = description.substr(0, bracket);
  Shape shape;
  std::istringstream sizes(description.substr(bracket + 1));
  for (int64_t size = 0; sizes >> size; sizes.ignore()) shape.push_back(size);
  const TensorOptions there = {.device = device};
  if (kind == "mask") return rand(shape, there) < 0.5;
  if (kind.starts_with("below")) return randint(0, std::stoi(kind.substr(5)), shape, there);
  Tensor x = kind == "positive" ? rand(shape, there) + 0.5 : kind == "unit" ? rand(shape, there) : randn(shape, there);
  if (kind == "turned") x = transpose(contiguous(transpose(x)));
  return x.set_requires_grad(kind != "fixed");
}

void time_case(const OpCase& op, const std::string& description, const Arguments& arguments) {
  Tensors inputs;
  Tensors leaves;
  std::istringstream words(description);
  for (std::string word; words >> word;) {
    inputs.push_back(make_input(word, arguments.device));
    if (inputs.back().requires_grad()) leaves.push_back(inputs.back());
  }
  inputs.resize(4);
  const auto forward = [&] { return op.function(inputs[0], inputs[1], inputs[2], inputs[3]); };
  const Tensor first = forward();
  const Tensor incoming = first.requires_grad() ? randn(first.shape(), like(first)) : Tensor();
  const auto work = [&] {
    const Tensor output = forward();
    if (incoming.defined()) grad({output}, leaves, {.grad_outputs = {incoming}});
  };
  work();
  const int calls = std::clamp(static_cast<int>(0.002 / seconds(arguments.device, work)), 1, 100);

  std::string pytorch = op.pytorch != nullptr ? op.pytorch : op.code;
  std::ranges::replace(pytorch, '{', '[');
  std::ranges::replace(pytorch, '}', ']');
  Row row;
  row.text("op", op.code).text("inputs", description).number("ms", median_ms(arguments.device, work, calls, 7), 4);
  if (arguments.json) row.text("pytorch", pytorch);
  row.print(arguments);
}

void run(const Arguments& arguments) {
  for (const OpCase& op : op_cases()) {
    const auto is_wanted = [&](const std::string& word) {
      return std::string_view(op.code).find(word) != std::string::npos;
    };
    if (!arguments.cases.empty() && std::ranges::none_of(arguments.cases, is_wanted)) continue;
    std::istringstream sets(op.inputs);
    for (std::string set; std::getline(sets >> std::ws, set, '|');) {
      time_case(op, set.substr(0, set.find_last_not_of(' ') + 1), arguments);
    }
  }
}

const bool registered = register_benchmark({
    .name = "ops",
    .help = "Every op in float32, forward plus backward",
    .cases_help = "Times only the cases whose code has one of these words",
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench

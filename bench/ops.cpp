// Each timed case of the op table, forward plus backward. Its JSON also tells peers/ops.py what to run.
#include "../tests/ops/table/table.h"
#include "bench.h"

namespace flashgrad::bench {
namespace {

double op_ms(const test::OpCase& op, Device device) {
  Tensors inputs = op.random_values(device);
  Tensors leaves = inputs;
  std::erase_if(leaves, [](const Tensor& x) { return !x.requires_grad(); });
  inputs.resize(4);
  const auto forward = [&] { return op.row.function(inputs[0], inputs[1], inputs[2], inputs[3]); };
  const Tensor first = forward();
  const Tensor incoming = first.requires_grad() ? randn(first.shape(), like(first)) : Tensor();
  const auto work = [&] {
    const Tensor output = forward();
    if (incoming.defined()) grad({output}, leaves, {.grad_outputs = {incoming}});
  };
  work();
  const int calls = std::clamp(static_cast<int>(0.002 / seconds(device, work)), 1, 100);
  return median_ms(device, work, calls, 7);
}

}  // namespace

void run_ops(const Options& options) {
  for (const test::OpCase& op : test::timed_cases()) {
    const std::string code = op.row.code;
    const auto is_in_code = [&](const std::string& word) { return code.find(word) != std::string::npos; };
    if (!options.cases.empty() && std::ranges::none_of(options.cases, is_in_code)) continue;
    Row row = {{"op", code}, {"inputs", op.inputs}, {"ms", op_ms(op, options.device)}};
    if (options.json) row.emplace_back("pytorch", op.pytorch());
    print(row, options.json);
  }
}

}  // namespace flashgrad::bench

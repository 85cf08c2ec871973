#include <cmath>

#include "../ops/arithmetic.h"
#include "../ops/creation.h"
#include "../ops/elementwise.h"
#include "../ops/in_place.h"
#include "../ops/matmul.h"
#include "../ops/reduction.h"
#include "../ops/views.h"
#include "optimizer.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

/// Pushes every singular value of each matrix of [count, rows, columns] towards 1, with the quintic Newton-Schulz
/// iteration of Muon's authors (Jordan et al., 2024).
Tensor orthogonalize(const Tensor& matrices, int iterations) {
  constexpr double linear = 3.4445;
  constexpr double cubic = -4.7750;
  constexpr double quintic = 2.0315;
  // The Gram matrix is taken on the shorter side.
  const bool tall = matrices.size(1) > matrices.size(2);
  Tensor x = matrices / (norm(matrices, {1, 2}, true) + 1e-7);
  for (int i = 0; i < iterations; ++i) {
    const Tensor gram = tall ? matmul(transpose(x), x) : matmul(x, transpose(x));
    const Tensor polynomial = baddbmm(gram, gram, gram, cubic, quintic);
    x = tall ? baddbmm(x, x, polynomial, linear) : baddbmm(x, polynomial, x, linear);
  }
  return x;
}

DType iteration_dtype(const MuonOptions& options, const Tensor& parameter) {
  const bool fast = parameter.device() == Device::cuda && device_info(Device::cuda).compute_capability >= 80;
  return options.dtype.value_or(fast && parameter.dtype() == float32 ? bfloat16 : parameter.dtype());
}

}  // namespace

Muon::Muon(const Tensors& parameters, const MuonOptions& options) : Muon(std::vector<Group>{{parameters, options}}) {}

Muon::Muon(const std::vector<Group>& groups) : Optimizer("Muon", {"momentum"}) {
  for (const auto& [parameters, options] : groups) {
    check_fraction("Muon", "momentum", options.momentum);
    check_not_negative("Muon", "weight_decay", options.weight_decay);
    check(options.iterations > 0 && options.row_blocks > 0,
          "Muon: iterations and row_blocks must be positive, not {} and {}", options.iterations, options.row_blocks);
    for (const Tensor& parameter : parameters) {
      check(parameter.dim() >= 2 && parameter.numel() > 0,
            "Muon: updates matrices, not {}; give that parameter to AdamW", parameter.shape());
      check(parameter.size(0) % options.row_blocks == 0, "Muon: the rows of {} do not form {} blocks",
            parameter.shape(), options.row_blocks);
    }
    add_group(parameters, options.lr);
    options_.push_back(options);
  }
}

void Muon::update(const std::vector<std::vector<const Slot*>>& groups) {
  for (size_t group = 0; group < groups.size(); ++group) {
    const MuonOptions& options = options_[group];
    const auto lr = live_lr(static_cast<int>(group));
    // Matrices of one shape go through the iteration together, as batched products.
    std::map<std::tuple<int64_t, int64_t, DType, Device>, std::vector<const Slot*>> batches;
    for (const Slot* slot : groups[group]) {
      const Tensor& parameter = slot->parameter;
      batches[{parameter.size(0) / options.row_blocks, parameter.numel() / parameter.size(0),
               iteration_dtype(options, parameter), parameter.device()}]
          .push_back(slot);
    }

    for (const auto& [key, slots] : batches) {
      const auto [rows, columns, dtype, device] = key;
      const auto count = static_cast<int64_t>(slots.size());
      const auto share = [&, &members = slots](const Tensor& all, int64_t i) {
        return reshape(narrow(all, 0, i * options.row_blocks, options.row_blocks), members[i]->parameter.shape());
      };
      const Tensor directions = empty({count * options.row_blocks, rows, columns}, {dtype, device});
      for (int64_t i = 0; i < count; ++i) {
        const Tensor grad = slots[i]->parameter.grad();
        const Tensor momentum = lerp_(slots[i]->moments[0], grad, 1 - options.momentum);
        run_formula(Formula::lerp, grad.dtype(), share(directions, i),
                    {grad, momentum, options.nesterov ? options.momentum : 1});
      }

      const Tensor updates = orthogonalize(directions, options.iterations);
      const double scale = std::sqrt(std::max(1.0, static_cast<double>(rows) / static_cast<double>(columns)));
      const Operand step = live_number([lr, scale] { return -lr() * scale; }, device);
      const Operand shrink = live_number([lr, decay = options.weight_decay] { return 1 - lr() * decay; }, device);
      for (int64_t i = 0; i < count; ++i) {
        if (options.weight_decay != 0) mul_(slots[i]->parameter, shrink);
        add_(slots[i]->parameter, share(updates, i), step);
      }
    }
  }
}

}  // namespace flashgrad::nn

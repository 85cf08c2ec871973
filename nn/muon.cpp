#include <cmath>
#include <utility>

#include "../autograd/fusion.h"
#include "../kernels/runtime/capture.h"
#include "../ops/arithmetic.h"
#include "../ops/creation.h"
#include "../ops/matmul.h"
#include "../ops/unary.h"
#include "../ops/views.h"
#include "../tensor/impl.h"
#include "optimizer.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

/// Pushes every singular value of each matrix of [count, rows, columns] towards 1, with the quintic Newton-Schulz
/// iteration of Muon's authors (Jordan et al., 2024).
Tensor orthogonalize(const Tensor& matrices, int iterations, DType dtype) {
  constexpr double linear = 3.4445;
  constexpr double cubic = -4.7750;
  constexpr double quintic = 2.0315;
  const Fusion off(false);  // so that a model of built-in ops never loads NVRTC
  // The Gram matrix is taken on the shorter side.
  const bool tall = matrices.size(1) > matrices.size(2);
  // `norm` would add in float64, for a range that gradients do not need.
  const int64_t count = matrices.size(0);
  const Tensor squares = empty({count, 1, 1}, {wide(matrices.dtype()), matrices.device()});
  backend(matrices.device())
      .reduce({.combine = Combine::sum_of_squares,
               .out = view_as(squares, {count, 1}),
               .in = view_as(matrices, {count, matrices.numel() / count, 1})});
  Tensor x = to(matrices / (to(sqrt(squares), matrices.dtype()) + 1e-7), dtype);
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

/// Matrices of one shape go through the iteration together, as batched matmuls, whatever their groups.
class Batches {
 public:
  /// Where one parameter's matrices are.
  struct Place {
    std::tuple<int64_t, int64_t, int, DType, Device> batch;
    int64_t first;
    int64_t count;
    bool transposed;
  };

  Place reserve(const Tensor& parameter, const MuonOptions& options) {
    int64_t rows = parameter.size(0) / options.row_blocks;
    int64_t columns = parameter.numel() / parameter.size(0);
    // Launches are costly on a GPU, so there tall matrices are transposed and batched with the wide ones.
    const bool transposed = parameter.device() == Device::cuda && rows > columns;
    if (transposed) std::swap(rows, columns);
    const Key key = {rows, columns, options.iterations, iteration_dtype(options, parameter), parameter.device()};
    int64_t& count = batches_[key].count;
    return {key, std::exchange(count, count + options.row_blocks), options.row_blocks, transposed};
  }

  void allocate() {
    for (auto& [key, batch] : batches_) {
      const auto [rows, columns, iterations, dtype, device] = key;
      // Until they are normalised, gradients are too small for float16.
      batch.matrices = empty({batch.count, rows, columns}, {dtype == float16 ? float32 : dtype, device});
    }
  }
  void iterate() {
    for (auto& [key, batch] : batches_)
      batch.matrices = orthogonalize(batch.matrices, std::get<int>(key), std::get<DType>(key));
  }

  View view(const Place& place) const {
    const Tensor own = narrow(batches_.at(place.batch).matrices, 0, place.first, place.count);
    return view_of(place.transposed ? transpose(own) : own);
  }

 private:
  using Key = decltype(Place::batch);
  struct Batch {
    int64_t count = 0;
    Tensor matrices;
  };
  std::map<Key, Batch> batches_;
};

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

void Muon::update(const std::vector<std::vector<const Slot*>>& groups) { update_unless(groups, {}); }

void Muon::update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) {
  struct Member {
    const Slot* slot;
    Tensor grad;
    Batches::Place place;
  };
  Batches batches;
  // One kernel call serves all parameters that agree in these; nearly always, that is a whole group.
  std::map<std::tuple<int, DType, Device>, std::vector<Member>> calls;
  for (const auto& group : groups) {
    for (const Slot* slot : group) {
      const Tensor& parameter = slot->parameter;
      calls[{slot->group, parameter.dtype(), parameter.device()}].push_back(
          {slot, dense(parameter.grad()), batches.reserve(parameter, options_[slot->group])});
    }
  }
  const auto pass = [&](bool applies) {
    for (const auto& [key, members] : calls) {
      const int group = std::get<int>(key);
      const MuonOptions& options = options_[group];
      MuonArgs args{.momentum = options.momentum,
                    .look_ahead = options.nesterov ? options.momentum : 1,
                    .applies = applies,
                    .skip = view_of(skip)};
      if (applies)
        args.step = live([lr = live_lr(group), decay = options.weight_decay] {
          return MuonStep{lr(), 1 - lr() * decay};
        });
      for (const auto& [slot, grad, place] : members) {
        const View matrices = batches.view(place);
        const double tallness = static_cast<double>(matrices.shape[1]) / static_cast<double>(matrices.shape[2]);
        args.slots.push_back({view_of(slot->parameter), view_of(grad), view_of(slot->moments[0]),
                              applies ? low_precision_of(slot->parameter, skip) : View(), matrices,
                              std::sqrt(std::max(1.0, tallness))});
      }
      backend(std::get<Device>(key)).muon(args);
      for (const Member& member : members)
        applies ? mark_changed_with_low_precision(member.slot->parameter) : mark_changed(member.slot->moments[0]);
    }
  };
  batches.allocate();
  pass(false);
  batches.iterate();
  pass(true);
}

}  // namespace flashgrad::nn

// The optimizers' multi-tensor kernels, which treat many tensors as one long one.
#include <numeric>

#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Gives each of `parts` threads an equal share of the elements: `body(part, tensor, first, count)`, a piece at a time.
template <class Body>
void for_pieces(const std::vector<int64_t>& sizes, int parts, const Body& body) {
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  parallel_parts(parts, [&](int part) {
    int64_t begin = total * part / parts;
    int64_t end = total * (part + 1) / parts;
    for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
      const int64_t last = std::min(end, sizes[tensor]);
      for (int64_t first = std::max<int64_t>(begin, 0); first < last; first += piece) {
        body(part, tensor, first, std::min(piece, last - first));
      }
      begin -= sizes[tensor];
      end -= sizes[tensor];
    }
  });
}

int parts_for(const std::vector<int64_t>& sizes) {
  return part_count(std::accumulate(sizes.begin(), sizes.end(), int64_t{0}), 1);
}

}  // namespace

void CpuBackend::sum_of_squares(const SumOfSquaresArgs& args) {
  const std::vector<View>& tensors = args.tensors;
  std::vector<int64_t> sizes(tensors.size());
  std::transform(tensors.begin(), tensors.end(), sizes.begin(), [](const View& view) { return view.numel(); });
  std::vector<double> shares(parts_for(sizes));
  for_pieces(sizes, static_cast<int>(shares.size()), [&](int part, size_t tensor, int64_t first, int64_t count) {
    with_compute_type(tensors[tensor].dtype, [&]<class T>(T) {
      T scratch[piece];
      const T* values = read_row(tensors[tensor], first, 1, count, scratch);
      double total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < count; ++i) total += static_cast<double>(values[i]) * values[i];
      shares[part] += total;
    });
  });
  *args.out.as<double>() = std::accumulate(shares.begin(), shares.end(), 0.0);
}

void CpuBackend::adamw(const AdamWArgs& args) {
  if (args.slots.empty()) return;
  std::vector<int64_t> sizes(args.slots.size());
  std::transform(args.slots.begin(), args.slots.end(), sizes.begin(),
                 [](const AdamWSlot& slot) { return slot.value.numel(); });
  const double clip = args.sum_of_squares ? clip_factor(*args.sum_of_squares.as<double>(), args.max_norm) : 1;

  with_compute_type(args.slots[0].value.dtype, [&]<class T>(T) {
    for_pieces(sizes, parts_for(sizes), [&](int /*part*/, size_t tensor, int64_t first, int64_t count) {
      const AdamWRule<T> rule(args.step.get());
      const auto factor = static_cast<T>(clip);
      const AdamWSlot& slot = args.slots[tensor];
      T* value = slot.value.as<T>() + first;
      T* mean = slot.mean.as<T>() + first;
      T* square = slot.square.as<T>() + first;
      const T* grad = slot.grad.as<T>() + first;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) rule.update(value[i], mean[i], square[i], grad[i] * factor);
      if (slot.low_precision) write_row(slot.low_precision, first, 1, count, value);
    });
  });
}

void CpuBackend::muon(const MuonArgs& args) {
  std::vector<int64_t> sizes(args.slots.size());
  std::transform(args.slots.begin(), args.slots.end(), sizes.begin(),
                 [](const MuonSlot& slot) { return slot.value.numel(); });
  with_compute_type(args.slots[0].value.dtype, [&]<class T>(T) {
    for_pieces(sizes, parts_for(sizes), [&](int /*part*/, size_t tensor, int64_t first, int64_t count) {
      const MuonSlot& slot = args.slots[tensor];
      T scratch[piece];
      if (args.applies) {
        const auto shrink = static_cast<T>(args.step.get().shrink),
                   step = static_cast<T>(-args.step.get().lr * slot.scale);
        const T* update = read_row(slot.matrices, first, 1, count, scratch);
        T* value = slot.value.as<T>() + first;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) value[i] = update[i] * step + value[i] * shrink;
        if (slot.low_precision) write_row(slot.low_precision, first, 1, count, value);
        return;
      }
      const auto share = static_cast<T>(1 - args.momentum), look_ahead = static_cast<T>(args.look_ahead);
      T* momentum = slot.momentum.as<T>() + first;
      const T* grad = slot.grad.as<T>() + first;
      T* direction = row_target(slot.matrices, first, 1, scratch);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) direction[i] = muon_direction(momentum[i], grad[i], share, look_ahead);
      write_row(slot.matrices, first, 1, count, direction);
    });
  });
}

}  // namespace flashgrad::detail::cpu

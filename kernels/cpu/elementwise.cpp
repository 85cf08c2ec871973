#include "../backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
void map_as(const MapArgs& args) {
  std::array<View, 4> views = {args.out, args.inputs[0], args.inputs[1], args.inputs[2]};
  coalesce(views);
  const View& out = views[0];
  const int64_t longest = std::min(out.shape.back(), piece);

  parallel_for(Piece::count_in(out.shape), longest, [&](int64_t begin, int64_t end) {
    alignas(64) T scratch[4][piece];
    for (int i = 1; i < 4; ++i) {
      if (!views[i]) std::fill_n(scratch[i], longest, args.constants[i - 1].as<T>());
    }
    for (int64_t item = begin; item < end; ++item) {
      const Piece run = Piece::at(out.shape, item);
      const auto input = [&](int i) -> const T* { return views[i] ? run.read(views[i], scratch[i]) : scratch[i]; };
      T* result = run.target(out, scratch[0]);
      apply_formula(args.formula, run.count, result, input(1), input(2), input(3));
      run.write(out, result);
    }
  });
}

template <class T>
void generate_as(const GenerateArgs& args) {
  const RandomKey key = args.key.get();
  T* out = args.out.as<T>();
  parallel_for(args.out.numel(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if constexpr (same_type<T, int64_t>) {
        out[i] = args.distribution == Distribution::sequence ? i : random_below(key, i, args.bound);
      } else {
        out[i] = args.distribution == Distribution::uniform ? random_uniform<T>(key, i) : random_normal<T>(key, i);
      }
    }
  });
}

}  // namespace

void CpuBackend::map(const MapArgs& args) {
  if (args.out.numel() == 0) return;
  with_wide_type(args.compute, [&]<class T>(T) { map_as<T>(args); });
}

void CpuBackend::generate(const GenerateArgs& args) {
  if (args.out.dtype == int64) return generate_as<int64_t>(args);
  with_floating_type(args.out.dtype, [&]<class T>(T) { generate_as<T>(args); });
}

void CpuBackend::dropout(const DropoutArgs& args) {
  const View &out = args.out, &in = args.in;
  with_real_type(in.dtype, [&]<class T>(T) {
    parallel_for(in.numel(), 2, [&](int64_t begin, int64_t end) {
      T scratch[piece];
      for (int64_t first = begin; first < end; first += piece) {
        const int64_t count = std::min(piece, end - first);
        T* result = row_target(out, first, 1, scratch);
        drop_row(args.dropout, first, count, result, read_row(in, first, 1, count, scratch));
        write_row(out, first, 1, count, result);
      }
    });
  });
}

void CpuBackend::rescale(const RescaleArgs& args) {
  double scratch = 0;
  const double by = *read_row(args.factor, 0, 1, 1, &scratch);
  if (by != 1) map({Formula::mul, args.factor.dtype, args.values, {args.values}, {0, by}});
}

}  // namespace flashgrad::detail::cpu

// Elementwise formulas: a fast kernel for each that a training step uses heavily, and a general one for all the rest.
#include "../grid.h"

namespace flashgrad::detail::cuda {
namespace {

/// The output, then the inputs.
using Operands = std::array<View, 4>;

template <class T>
struct MapOperands {
  Elements out, inputs[3];
  T constants[3];
  Layout<4> layout;

  MapOperands(const MapArgs& args, const Operands& views) : out(elements(views[0])), layout(views) {
    for (int i = 0; i < 3; ++i) {
      inputs[i] = elements(views[i + 1]);
      constants[i] = inputs[i].data != nullptr ? T(0) : args.constants[i].as<T>();
    }
  }
};

/// A thread takes the same element from each of N parts of the views, so that it computes one offset for N loads, and
/// accesses stay coalesced.
template <class T, int N>
struct MapElements {
  Formula formula;
  MapOperands<T> operands;  ///< of the first part
  Pack<int64_t, 4> to_next_part;

  FG_DEVICE void operator()(int64_t i) const {
    const auto offsets = operands.layout.offsets(i);
    const auto x = make_pack<3>([&](int k) {
      auto values = make_pack<N>([&](int) { return operands.constants[k]; });
      const Elements& input = operands.inputs[k];
      if (input.data == nullptr) return values;
      with_stored_type(input.dtype, [&](auto type) {
        const auto* first = static_cast<const decltype(type)*>(input.data) + offsets[k + 1];
        values = make_pack<N>([&](int part) { return convert<T>(first[part * to_next_part[k + 1]]); });
      });
      return values;
    });
    Pack<T, N> results{};
    with_formula<T>(formula, [&](auto apply) {
      results =
          make_pack<N>([&](int part) { return evaluate_op<decltype(apply)>(x[0][part], x[1][part], x[2][part]); });
    });
    with_stored_type(operands.out.dtype, [&](auto type) {
      auto* first = static_cast<decltype(type)*>(operands.out.data) + offsets[0];
      FG_UNROLL
      for (int part = 0; part < N; ++part) first[part * to_next_part[0]] = convert<decltype(type)>(results[part]);
    });
  }
};

/// Cuts dimension `dim` into the N parts.
template <class T, int N>
void map_elements(const MapArgs& args, Operands views, int dim) {
  views[0].shape[dim] /= N;
  Pack<int64_t, 4> to_next_part{};
  for (int v = 0; v < 4; ++v) to_next_part.at[v] = views[v] ? views[0].shape[dim] * views[v].strides[dim] : 0;
  for_each(formula_name(args.formula), views[0].numel(), MapElements<T, N>{args.formula, {args, views}, to_next_part});
}

/// One input's pack, between the start of its load and its use.
template <class Half>
class Fetched {
 public:
  Fetched() = default;
  FG_DEVICE Fetched(const Elements& input, int64_t offset, bool repeats, float constant) {
    const auto* address = static_cast<const char*>(input.data) + offset * (input.dtype == half_dtype<Half> ? 2 : 4);
    if (repeats) {
      low_.parts[0] = input.data == nullptr             ? constant
                      : input.dtype == half_dtype<Half> ? convert<float>(*reinterpret_cast<const Half*>(address))
                                                        : *reinterpret_cast<const float*>(address);
    } else {
      low_ = fetch<4>(reinterpret_cast<const float*>(address));
      if (input.dtype == float32) high_ = fetch<4>(reinterpret_cast<const float*>(address) + 4);
    }
  }

  FG_DEVICE Pack<float, pack_size> values(DType dtype, bool repeats) const {
    if (repeats) return make_pack<pack_size>([&](int) { return low_.parts[0]; });
    if (dtype == float32) return make_pack<pack_size>([&](int i) { return (i < 4 ? low_ : high_).parts[i % 4]; });
    const auto words = make_pack<4>([&](int i) { return bit_cast<uint32_t>(low_.parts[i]); });
    return Stored<Half, pack_size>{words}.values();
  }

 private:
  Stored<float, 4> low_{}, high_{};
};

/// For any mix of Half and float32. The layout's last dimension counts packs.
template <class Half, class Apply>
struct MapPacks : KernelOf<block_threads, 3> {
  static constexpr int packs_per_thread = Apply::operands == 3 ? 1 : 2;

  int64_t packs;
  MapOperands<float> operands;
  bool repeats[3];  ///< whether an input is the same throughout a pack

  FG_DEVICE void operator()() const {
    const int64_t first = int64_t{block_index()} * threads * packs_per_thread + thread_index();
    Fetched<Half> fetched[packs_per_thread][Apply::operands];
    int64_t to[packs_per_thread] = {};
    FG_UNROLL
    for (int p = 0; p < packs_per_thread; ++p) {
      if (first + p * threads >= packs) continue;
      const auto offsets = operands.layout.offsets(first + p * threads);
      to[p] = offsets[0];
      FG_UNROLL
      for (int k = 0; k < Apply::operands; ++k) {
        fetched[p][k] = Fetched<Half>(operands.inputs[k], offsets[k + 1], repeats[k], operands.constants[k]);
      }
    }
    FG_UNROLL
    for (int p = 0; p < packs_per_thread; ++p) {
      if (first + p * threads >= packs) continue;
      Pack<float, pack_size> x[3] = {};
      FG_UNROLL
      for (int k = 0; k < Apply::operands; ++k) x[k] = fetched[p][k].values(operands.inputs[k].dtype, repeats[k]);
      operands.out.write<Half>(
          to[p], make_pack<pack_size>([&](int i) { return evaluate_op<Apply>(x[0][i], x[1][i], x[2][i]); }));
    }
  }
};

template <class Apply>
inline constexpr bool is_fast =
    one_of<Apply, math::formula_copy, math::formula_add, math::formula_sub, math::formula_mul, math::formula_div,
           math::formula_multiply_add, math::formula_lerp, math::formula_relu, math::formula_silu, math::formula_gelu,
           math::formula_gelu_backward, math::formula_relu_squared, math::formula_relu_squared_backward,
           math::formula_square, math::formula_square_backward, math::formula_relu_backward,
           math::formula_tanh_backward, math::formula_sigmoid_backward, math::formula_silu_backward, math::formula_neg,
           math::formula_tanh, math::formula_gelu_exact, math::formula_gelu_exact_backward>;

bool repeats_in_rows(const View& view) { return !view || view.strides.back() == 0; }

bool has_dtype(const Operands& views, DType dtype) {
  return std::any_of(views.begin(), views.end(), [&](const View& view) { return view.dtype == dtype; });
}

bool can_map_packs(const MapArgs& args, const Operands& views) {
  const auto suits = [](const View& view) {
    return in_packs(view) || (repeats_in_rows(view) && wide(view.dtype) == float32);
  };
  return args.compute == float32 && in_packs(views[0]) && std::all_of(views.begin() + 1, views.end(), suits) &&
         !(has_dtype(views, bfloat16) && has_dtype(views, float16));
}

/// Returns false if the formula has no fast kernel.
template <class Apply>
bool map_packs(const MapArgs& args, const Operands& views) {
  if constexpr (is_fast<Apply>) {
    Operands counted;
    std::transform(views.begin(), views.end(), counted.begin(), counted_in_packs);
    with_half_type(has_dtype(views, float16) ? float16 : bfloat16, [&](auto half) {
      using Kernel = MapPacks<decltype(half), Apply>;
      const int64_t packs = views[0].numel() / pack_size;
      launch(formula_name(args.formula), ceil_div<int64_t>(packs, Kernel::threads * Kernel::packs_per_thread),
             Kernel{{},
                    packs,
                    {args, counted},
                    {repeats_in_rows(views[1]), repeats_in_rows(views[2]), repeats_in_rows(views[3])}});
    });
  }
  return is_fast<Apply>;
}

void map_coalesced(const MapArgs& args, const Operands& views) {
  if (can_map_packs(args, views)) {
#define FG_ROW(name, count, expression) \
  if (args.formula == Formula::name && map_packs<math::formula_##name>(args, views)) return;
    FG_FORMULAS(FG_ROW)
#undef FG_ROW
  }
  // A small tensor needs a thread for each element to fill the GPU.
  constexpr int parts = 4;
  const Shape& shape = views[0].shape;
  if (args.compute == float32 && shape.numel() > 1 << 16) {
    for (int dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] % parts == 0) return map_elements<float, parts>(args, views, dim);
    }
  }
  with_wide_type(args.compute, [&](auto type) { map_elements<decltype(type), 1>(args, views, 0); });
}

/// Some of the elements of views that have one dimension.
Operands part_of(Operands views, int64_t first, int64_t count) {
  for (View& view : views) view = sliced(view, first, count);
  return views;
}

template <class T, int N>
struct Rescale : KernelOf<block_threads> {
  T* values;
  const Wide<T>* factor;
  int64_t packs;

  FG_DEVICE void operator()() const {
    const Wide<T> by = *factor;
    if (by == 1) return;
    const int64_t step = int64_t{block_count()} * threads;
    for (int64_t p = int64_t{block_index()} * threads + thread_index(); p < packs; p += step) {
      const auto x = load<N>(values + p * N);
      store(values + p * N, make_pack<N>([&](int i) { return x[i] * by; }));
    }
  }
};

}  // namespace

void CudaBackend::map(const MapArgs& args) {
  const int64_t count = args.out.numel();
  if (count == 0) return;
  Operands views = {args.out, args.inputs[0], args.inputs[1], args.inputs[2]};
  coalesce(views);
  // A long run that ends in a partial pack is worth a second launch.
  const int64_t whole = count - count % pack_size;
  if (views[0].shape.size() == 1 && whole != count && count > 4096 && can_map_packs(args, part_of(views, 0, whole))) {
    map_coalesced(args, part_of(views, 0, whole));
    views = part_of(views, whole, count - whole);
  }
  map_coalesced(args, views);
}

void CudaBackend::rescale(const RescaleArgs& args) {
  const View& values = args.values;
  with_packs(values.dtype, in_packs(reshaped(values, {values.numel()})), [&](auto type, auto n) {
    using T = decltype(type);
    const int64_t packs = values.numel() / n;
    launch("rescale", blocks_up_to(ceil_div<int64_t>(packs, block_threads), 8),
           Rescale<T, n>{{}, values.as<T>(), args.factor.as<Wide<T>>(), packs});
  });
}

}  // namespace flashgrad::detail::cuda

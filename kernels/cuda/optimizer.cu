// The optimizers' multi-tensor kernels. Addresses are passed as kernel arguments, so one launch serves dozens of
// tensors and a graph needs no table in memory.
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int block_elements = 4096;

/// Tensors that share a launch. A block takes `block_elements` of one.
template <class Pointers, int Capacity>
struct TensorList {
  static constexpr int capacity = Capacity;
  struct Item {
    Pointers pointers;
    int64_t count;
    int first_block;
    bool aligned;
  };
  Item items[Capacity];
  int size = 0;
  int blocks = 0;

  void add(const Pointers& pointers, int64_t count, bool aligned) {
    items[size++] = {pointers, count, blocks, aligned};
    blocks += static_cast<int>(ceil_div<int64_t>(count, block_elements));
  }

  /// Calls `visit` with the pointers, the offset and the size of each of this thread's packs. Sizes are N or 1.
  template <int N, class Visit>
  FG_DEVICE void each_pack(Visit visit) const {
    int found = 0;
    for (int step = Capacity / 2; step > 0; step /= 2) {
      if (found + step < size && items[found + step].first_block <= block_index()) found += step;
    }
    const Item& item = items[found];
    const int64_t first = int64_t{block_index() - item.first_block} * block_elements;
    const int count = static_cast<int>(item.count - first < block_elements ? item.count - first : block_elements);
    const int whole = item.aligned ? count - count % N : 0;
    for (int i = thread_index() * N; i < whole; i += block_threads * N) {
      visit(item.pointers, first + i, std::integral_constant<int, N>());
    }
    for (int i = whole + thread_index(); i < count; i += block_threads) {
      visit(item.pointers, first + i, std::integral_constant<int, 1>());
    }
  }
};

/// Fills lists through `add`, and passes each to `run`.
template <class List, class Tensor, class Add, class Run>
void in_lists(const std::vector<Tensor>& tensors, Add add, Run run) {
  for (size_t first = 0; first < tensors.size(); first += List::capacity) {
    List list{};
    for (size_t i = first; i < std::min(tensors.size(), first + List::capacity); ++i) add(list, tensors[i]);
    run(list);
  }
}

struct SumOfSquares : KernelOf<block_threads> {
  using List = TensorList<Elements, 64>;
  List list;
  double* of_block;

  FG_DEVICE void operator()() const {
    double total = 0;
    // One large pack for each thread, whose loads all start at once.
    list.each_pack<block_elements / threads>([&](const Elements& tensor, int64_t offset, auto size) {
      constexpr int n = decltype(size)::value;
      // Most GPUs are slow in float64, so a pack's own sum is in float32.
      using W = std::conditional_t<n == 1, double, float>;
      const auto x = tensor.read<W, n, BFloat16>(offset);
      W squares = 0;
      FG_UNROLL
      for (int i = 0; i < n; ++i) squares += x[i] * x[i];
      total += squares;
    });
    total = ThreadGroup<threads>{threads}.sum(total);
    if (thread_index() == 0) of_block[block_index()] = total;
  }
};

/// An update that is skipped if a flag on the device is set, as after an overflow in float16. The host never waits for
/// the flag, so a skipped step still counts for the schedule.
template <class Update>
struct SkippableUpdate : KernelOf<block_threads> {
  Update update;
  const bool* skip;

  FG_DEVICE void operator()() const {
    if (!*skip) update();
  }
};

template <class Update>
void launch_unless(const View& skip, const char* name, const Update& update) {
  const int blocks = update.list.blocks;
  skip ? launch(name, blocks, SkippableUpdate<Update>{{}, update, skip.as<bool>()}) : launch(name, blocks, update);
}

template <class T, class Half>
struct AdamW : KernelOf<block_threads> {
  struct Pointers {
    T *value, *mean, *square;
    const T* grad;
    Half* low_precision;
  };
  using List = TensorList<Pointers, 64>;
  List list;
  Live<AdamWStep> step;
  const double* sum_of_squares;
  double max_norm;

  FG_DEVICE void operator()() const {
    const AdamWRule<T> rule(step.get());
    const T clip = sum_of_squares != nullptr ? static_cast<T>(clip_factor(*sum_of_squares, max_norm)) : T(1);
    list.template each_pack<16 / sizeof(T)>([&](const Pointers& at, int64_t offset, auto size) {
      constexpr int n = decltype(size)::value;
      auto value = load<n>(at.value + offset);
      auto mean = load<n>(at.mean + offset);
      auto square = load<n>(at.square + offset);
      const auto grad = load<n>(at.grad + offset);
      FG_UNROLL
      for (int i = 0; i < n; ++i) rule.update(value[i], mean[i], square[i], grad[i] * clip);
      store(at.value + offset, value);
      store(at.mean + offset, mean);
      store(at.square + offset, square);
      if (at.low_precision != nullptr) store(at.low_precision + offset, value);
    });
  }
};

template <class T, class Half>
void update(const AdamWArgs& args) {
  using List = typename AdamW<T, Half>::List;
  const auto add = [](List& list, const AdamWSlot& s) {
    list.add({s.value.as<T>(), s.mean.as<T>(), s.square.as<T>(), s.grad.as<T>(), s.low_precision.as<Half>()},
             s.value.numel(),
             s.value.is_aligned(16) && s.mean.is_aligned(16) && s.square.is_aligned(16) && s.grad.is_aligned(16) &&
                 s.low_precision.is_aligned(16));
  };
  in_lists<List>(args.slots, add, [&](const List& list) {
    launch_unless(args.skip, "adamw",
                  AdamW<T, Half>{{}, list, args.step, args.sum_of_squares.as<double>(), args.max_norm});
  });
}

/// A warp's packs of a transposed matrix form a square with this side, so that both ways of laying it out are read and
/// written in whole sectors of 32 bytes.
constexpr int square_side = 16;

template <class T>
struct Muon : KernelOf<block_threads> {
  /// Where a pack starts in the parameter and in the matrices, and how far apart its elements lie in those.
  struct Place {
    int64_t in_parameter, in_matrices, stride;
  };
  struct Pointers {
    T *value, *momentum;
    const T* grad;
    Elements low_precision, matrices;
    int64_t rows, columns;  ///< `rows` is 0 unless they lie transposed
    T scale;

    template <int N>
    FG_DEVICE Place place(int64_t i) const {
      if (rows == 0) return {i, i, 1};
      constexpr int side = N == 1 ? 1 : square_side;
      const int64_t across = i / (side * side) * side;  // as if all the squares stood in one line
      const int64_t band = across / columns;
      const int64_t row = band * side + i / side % side;
      const int64_t column = across - band * columns + i % side;
      const int64_t matrix = row / rows;
      return {row * columns + column, (matrix * columns + column) * rows + row - matrix * rows, rows};
    }
  };
  using List = TensorList<Pointers, 32>;
  List list;
  T share, look_ahead;
  bool applies;
  Live<MuonStep> step;

  FG_DEVICE void operator()() const {
    const MuonStep now = step.get();
    list.template each_pack<same_type<T, float> ? pack_size : 1>([&](const Pointers& at, int64_t offset, auto size) {
      constexpr int n = decltype(size)::value;
      const Place place = at.template place<n>(offset);
      if (applies) {
        const T factor = static_cast<T>(-now.lr) * at.scale;
        const auto old = load<n>(at.value + place.in_parameter);
        const auto change = at.matrices.template read<T, n, BFloat16>(place.in_matrices, place.stride);
        const auto value =
            make_pack<n>([&](int i) { return change[i] * factor + old[i] * static_cast<T>(now.shrink); });
        store(at.value + place.in_parameter, value);
        if (at.low_precision.data != nullptr) at.low_precision.template write<BFloat16>(place.in_parameter, value);
      } else {
        auto momentum = load<n>(at.momentum + place.in_parameter);
        const auto grad = load<n>(at.grad + place.in_parameter);
        const auto direction =
            make_pack<n>([&](int i) { return muon_direction(momentum[i], grad[i], share, look_ahead); });
        store(at.momentum + place.in_parameter, momentum);
        at.matrices.template write<BFloat16>(place.in_matrices, place.stride, direction);
      }
    });
  }
};

bool suits_packs(const View& view) {
  return !view || ((view.dtype == float32 || view.dtype == bfloat16) && view.is_aligned(16));
}

template <class T>
void run_muon(const MuonArgs& args) {
  using List = typename Muon<T>::List;
  const auto add = [](List& list, const MuonSlot& s) {
    const View& m = s.matrices;
    const int64_t rows = is_contiguous(m.shape, m.strides) ? 0 : m.shape[1];
    const bool packed = std::ranges::all_of(std::array{s.value, s.momentum, s.grad, s.low_precision, m}, suits_packs) &&
                        (rows == 0 || (rows % square_side == 0 && m.shape[2] % square_side == 0));
    list.add({s.value.as<T>(), s.momentum.as<T>(), s.grad.as<T>(), elements(s.low_precision), elements(m), rows,
              m.shape[2], static_cast<T>(s.scale)},
             s.value.numel(), packed);
  };
  in_lists<List>(args.slots, add, [&](const List& list) {
    launch_unless(
        args.skip, "muon",
        Muon<T>{{}, list, static_cast<T>(1 - args.momentum), static_cast<T>(args.look_ahead), args.applies, args.step});
  });
}

}  // namespace

void CudaBackend::muon(const MuonArgs& args) {
  args.slots.front().value.dtype == float32 ? run_muon<float>(args) : run_muon<double>(args);
}

void CudaBackend::sum_of_squares(const SumOfSquaresArgs& args) {
  const std::vector<View>& tensors = args.tensors;
  int64_t blocks = 0;
  for (const View& tensor : tensors) blocks += ceil_div<int64_t>(tensor.numel(), block_elements);
  const Scratch partials(Device::cuda, {1, blocks, 1}, float64);
  auto* next = partials.view.as<double>();

  using List = SumOfSquares::List;
  const auto add = [](List& list, const View& tensor) {
    list.add(elements(tensor), tensor.numel(), suits_packs(tensor));
  };
  in_lists<List>(tensors, add, [&](const List& list) {
    launch("sum_of_squares", list.blocks, SumOfSquares{{}, list, next}, ThreadGroup<block_threads>::shared_bytes);
    next += list.blocks;
  });
  reduce({.out = reshaped(args.out, {1, 1}), .in = partials.view});
}

void CudaBackend::adamw(const AdamWArgs& args) {
  if (args.slots.empty()) return;
  const AdamWSlot& first = args.slots.front();
  if (first.low_precision.dtype == float16) return update<float, Float16>(args);
  first.value.dtype == float32 ? update<float, BFloat16>(args) : update<double, BFloat16>(args);
}

}  // namespace flashgrad::detail::cuda

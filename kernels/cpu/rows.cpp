#include "rows.h"

#include "lane_math.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
bool is_plain_row(const View& view, int64_t stride) {
  return stride == 1 && view.dtype == (same_type<T, float>     ? float32
                                       : same_type<T, double>  ? float64
                                       : same_type<T, int64_t> ? int64
                                                               : uint8);
}

template <class To, class From>
void convert_run(To* to, const From* from, int64_t count) {
  if constexpr (same_type<Wide<To>, float> && same_type<Wide<From>, float> && !same_type<To, From>) {
    for_lanes<float>(count, [=](int64_t at, auto n) { store_floats(load_floats(from + at, n), to + at, n); });
  } else {
    // GCC vectorises bytes, but not bools.
    using Source = std::conditional_t<same_type<From, bool>, uint8_t, From>;
    const auto* source = reinterpret_cast<const Source*>(from);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(source[i]);
  }
}

/// Flattened, since with so many formulas in one file the compiler would stop inlining Eigen's smallest functions.
template <class Function, class T>
[[gnu::flatten]] void apply(int64_t rows, int64_t columns, const std::array<Lines, 4>& operands) {
  T* out = static_cast<T*>(operands[0].data);
  const T *a = static_cast<T*>(operands[1].data), *b = static_cast<T*>(operands[2].data),
          *c = static_cast<T*>(operands[3].data);
  const int64_t out_pitch = operands[0].pitch, a_pitch = operands[1].pitch, b_pitch = operands[2].pitch,
                c_pitch = operands[3].pitch;
  for (; rows > 0; --rows, out += out_pitch, a += a_pitch, b += b_pitch, c += c_pitch) {
    if constexpr (std::is_floating_point_v<T>) {
      using L = Lanes<T>;
      for_lanes<T>(columns, [=](int64_t at, auto n) {
        Function{}(L::load(a + at, n), L::load(b + at, n), L::load(c + at, n)).store(out + at, n);
      });
    } else if constexpr (same_type<T, int64_t> || gives_truth(Function::row)) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) out[i] = Function{}(a[i], b[i], c[i]);
    }
  }
}

/// Calls `visit(i, keeps)` for `count` elements from element `first` on.
template <class Visit>
void for_dropout_bits(const Dropout& dropout, int64_t first, int64_t count, Visit visit) {
  constexpr int64_t groups = 32;
  const DropoutStream stream(dropout.key.get(), 0);
  for (int64_t done = 0; done < count;) {
    const int64_t first_group = (first + done) / 4;
    uint16_t bits[4 * groups];
    for (int64_t group = 0; group < groups; ++group) {
      const DropoutBits four = stream.element_group(first_group + group);
      for (int i = 0; i < 4; ++i) bits[4 * group + i] = static_cast<uint16_t>(four[i]);
    }
    const int64_t skipped = (first + done) % 4;
    const int64_t n = std::min(count - done, 4 * groups - skipped);
    for (int64_t i = 0; i < n; ++i) visit(done + i, dropout.keeps(bits[skipped + i]));
    done += n;
  }
}

}  // namespace

template <class T>
const T* read_row(const View& view, int64_t offset, int64_t stride, int64_t count, T* scratch) {
  if (is_plain_row<T>(view, stride)) return view.as<T>() + offset;
  with_stored_type(view.dtype, [&]<class Stored>(Stored) {
    const Stored* from = view.as<Stored>() + offset;
    if (stride == 0 && count > 0) {
      std::fill_n(scratch, count, convert<T>(*from));
    } else if (stride == 1) {
      convert_run(scratch, from, count);
    } else {
      for (int64_t i = 0; i < count; ++i) scratch[i] = convert<T>(from[i * stride]);
    }
  });
  return scratch;
}

template <class T>
T* row_target(const View& view, int64_t offset, int64_t stride, T* scratch) {
  return is_plain_row<T>(view, stride) ? view.as<T>() + offset : scratch;
}

template <class T>
void write_row(const View& view, int64_t offset, int64_t stride, int64_t count, const T* values) {
  if (is_plain_row<T>(view, stride)) {
    T* to = view.as<T>() + offset;
    if (values != to) std::copy_n(values, count, to);
    return;
  }
  with_stored_type(view.dtype, [&]<class Stored>(Stored) {
    Stored* to = view.as<Stored>() + offset;
    if (stride == 1) return convert_run(to, values, count);
    for (int64_t i = 0; i < count; ++i) to[i * stride] = convert<Stored>(values[i]);
  });
}

template <class T>
FormulaLoop formula_loop(Formula formula) {
  FormulaLoop loop = nullptr;
  with_formula<std::conditional_t<std::is_integral_v<T>, int64_t, T>>(
      formula, [&]<class Function>(Function) { loop = apply<Function, T>; });
  return loop;
}

template <class T>
void apply_formula(Formula formula, int64_t count, T* out, const T* a, const T* b, const T* c) {
  const auto input = [&](int i, const T* values) {
    return Lines{const_cast<T*>(i < operand_count(formula) ? values : a)};
  };
  formula_loop<T>(formula)(1, count, {Lines{out}, input(0, a), input(1, b), input(2, c)});
}

template <class T>
void drop_row(const Dropout& dropout, int64_t first, int64_t count, T* out, const T* in) {
  const auto scale = static_cast<T>(dropout.scale);
  for_dropout_bits(dropout, first, count, [=](int64_t i, bool keeps) { out[i] = keeps ? in[i] * scale : T(0); });
}

template <class T>
void mask_row(const Dropout& dropout, int64_t first, int64_t step, int64_t count, T* out) {
  if (step == 1) return for_dropout_bits(dropout, first, count, [=](int64_t i, bool keeps) { out[i] = keeps ? 1 : 0; });
  const DropoutStream stream(dropout.key.get(), 0);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = first + i * step;
    out[i] = dropout.keeps(stream.element_group(position / 4)[static_cast<int>(position % 4)]) ? 1 : 0;
  }
}

template <class T>
void spread_rows(int64_t rows, int64_t columns, const std::array<Lines, 4>& operands) {
  T* out = static_cast<T*>(operands[0].data);
  const T* values = static_cast<T*>(operands[1].data);
  const auto across_rows = [=](auto width) {
#pragma omp simd
    for (int64_t row = 0; row < rows; ++row) {
      for (int i = 0; i < decltype(width)::value; ++i) out[row * width + i] = values[row];
    }
  };
  if (with_narrow_width(columns, across_rows)) return;
  for (int64_t row = 0; row < rows; ++row, out += columns) {
    const Lanes<T> value = Lanes<T>::broadcast(values[row]);
    for_lanes<T>(columns, [&](int64_t at, auto n) { value.store(out + at, n); });
  }
}

#define FG_INSTANTIATE(T)                                                    \
  template const T* read_row(const View&, int64_t, int64_t, int64_t, T*);    \
  template T* row_target(const View&, int64_t, int64_t, T*);                 \
  template void write_row(const View&, int64_t, int64_t, int64_t, const T*); \
  template FormulaLoop formula_loop<T>(Formula);                             \
  template void apply_formula(Formula, int64_t, T*, const T*, const T*, const T*);
FG_INSTANTIATE(float)
FG_INSTANTIATE(double)
FG_INSTANTIATE(int64_t)
FG_INSTANTIATE(uint8_t)
template void spread_rows<float>(int64_t, int64_t, const std::array<Lines, 4>&);
template void spread_rows<double>(int64_t, int64_t, const std::array<Lines, 4>&);
template void spread_rows<int64_t>(int64_t, int64_t, const std::array<Lines, 4>&);
template void mask_row(const Dropout&, int64_t, int64_t, int64_t, float*);
template void mask_row(const Dropout&, int64_t, int64_t, int64_t, double*);
template void drop_row(const Dropout&, int64_t, int64_t, float*, const float*);
template void drop_row(const Dropout&, int64_t, int64_t, double*, const double*);

}  // namespace flashgrad::detail::cpu

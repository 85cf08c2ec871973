// Seeded random expressions, each built twice: of Exprs and of tensors.
#include <flashgrad/kernels/expr/bounds.h>
#include <flashgrad/ops/tracing.h>

#include <random>

#include "references.h"

namespace flashgrad::test {
namespace {

constexpr int64_t table_size = 150;

Expr look_up(const Tensor& table, const Expr& index) { return at(table, clamp(index, 0, table_size - 1)); }
Tensor look_up(const Tensor& table, const Tensor& index) {
  return reshape(index_select(table, 0, reshape(clamp(index, 0, table_size - 1), {-1})), index.shape());
}
Expr truncated(const Expr& x) { return to_integer(x); }
Tensor truncated(const Tensor& x) { return to(detach(x), int64); }
Expr as_float(const Expr& x) { return x * 1.0; }
Tensor as_float(const Tensor& x) { return to(x, float64); }

/// V is Expr or Tensor. One seed gives the same expression in both.
template <class V>
class Builder {
 public:
  Builder(unsigned seed, std::vector<V> positions, Tensor ids, Tensor table)
      : random_(seed), positions_(std::move(positions)), ids_(std::move(ids)), table_(std::move(table)) {}

  V integer(int depth) {
    if (depth == 0) return positions_[std::min(below(7), 2 + below(2))];
    const int n = 1 + below(40);
    const V a = integer(depth - 1);
    const V b = integer(below(depth));
    const V choices[] = {a - b,
                         b - a,
                         a + b,
                         a - n,
                         a * (n - 20),
                         a % n,
                         a % -n,
                         floor_divide(a, n),
                         floor_divide(a, -n),
                         abs(a - n),
                         minimum(a, b),
                         maximum(a, b),
                         -a,
                         look_up(ids_, a),
                         where(a < n, a, b),
                         a * b};
    return choices[below(std::size(choices))];
  }

  V mask(int depth) {
    const int n = below(60);
    const V a = integer(below(3));
    const V b = integer(below(3));
    if (depth == 0) {
      const V x = value(as_float(a) / 64, 2);
      const V choices[] = {a<n, a <= b, a> b + n,   a == b, a != b, a >= n, x < n / 31.7 - 0.513,
                           truncated(x * 2.71) == 0};
      return choices[below(std::size(choices))];
    }
    const V left = mask(depth - 1);
    const V right = mask(below(depth));
    const V choices[] = {left && right, left || right, !left, where(a < b, left, right)};
    return choices[below(std::size(choices))];
  }

  /// A float of moderate size, made from `x`, the positions and the table.
  V value(const V& x, int depth) {
    if (depth == 0) {
      const int kind = below(4);
      return kind < 2 ? x : kind == 2 ? look_up(table_, integer(1)) : sin(as_float(integer(0)) + 0.3);
    }
    const double c = 0.3183 + below(9) / 7.3;
    const V a = value(x, depth - 1);
    const V b = value(x, below(depth));
    const V positive = a * a + c;
    const V choices[] = {a + b,
                         a - c * b,
                         a * b,
                         b / positive,
                         -a,
                         abs(a - c),
                         relu(a + c),
                         sign(a - c) * b,
                         sqrt(positive),
                         rsqrt(positive),
                         exp(-positive),
                         expm1(tanh(a)),
                         log(positive),
                         log1p(positive),
                         sin(a),
                         cos(a),
                         erf(a),
                         sigmoid(a),
                         logsigmoid(a),
                         silu(a),
                         softplus(a),
                         gelu(a),
                         pow(positive, tanh(b)),
                         maximum(a, b + c),
                         minimum(a, b + c),
                         where(a < c, a, b),
                         floor(a + c) + b,
                         ceil(a + c) * b,
                         round(a + c) - b,
                         (b + c) % (positive + 0.0137),
                         floor_divide(b + c, positive + 0.0137) + a};
    return choices[below(std::size(choices))];
  }

 private:
  int below(size_t limit) { return static_cast<int>(random_() % limit); }

  std::mt19937 random_;
  std::vector<V> positions_;
  Tensor ids_, table_;
};

/// `x` ends with the ids and the table.
Builder<Expr> of_exprs(unsigned seed, const Position& p, const Tensors& x) {
  return {seed, {p.batch, p.head, p.query, p.key}, x[x.size() - 2], x.back()};
}
Builder<Tensor> of_tensors(unsigned seed, const Shape& sizes, const Tensors& x) {
  const Grid at(sizes);
  return {seed, {at.batch, at.head, at.query, at.key}, x[x.size() - 2], x.back()};
}
Tensors tables() { return {cumsum(rand({table_size}) < 0.03, 0), exact_randn({table_size})}; }

/// Several expressions go into one variant, since on a GPU each variant costs a compilation.
void expect_random_variant_agrees(const Target& kernel, unsigned seed, unsigned terms, const Shape& sizes) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  manual_seed(seed);
  const auto score = [&](auto builder, const auto& s) {
    auto sum = s;
    for (unsigned term = 0; term < terms; ++term) sum = sum + builder.value(s, 3);
    return sum;
  };
  const Function fused = [&](const Tensors& x) {
    return attention(x[0], x[1], x[2],
                     {.score = [&](const Expr& s, const Position& p) { return score(of_exprs(seed, p, x), s); },
                      .mask = [&](const Position& p) { return of_exprs(seed, p, x).mask(1) || p.key == p.query; },
                      .kernel = kernel.kernel});
  };
  const Function composed = [&](const Tensors& x) {
    const Grid at(sizes);
    const Tensor kept = of_tensors(seed, sizes, x).mask(1) || at.key == at.query;
    return mix(weights_of(masked(score(of_tensors(seed, sizes, x), scaled_scores(x[0], x[1])), kept)), x[2]);
  };
  expect_agreement(kernel, attention_inputs(sizes, 8, tables()), fused, composed);
}

TEST(RandomExpressions, HaveTheDerivativesOfTheirReferences) {
  for (unsigned seed = 0; seed < 150; ++seed) expect_random_variant_agrees(variant_targets()[0], seed, 1, {2, 2, 5, 7});
}

TEST(RandomExpressions, AgreeAcrossTiles) {
  for (unsigned seed = 200; seed < 212; ++seed)
    expect_random_variant_agrees(variant_targets()[0], seed, 1, {1, 1, 70, 135});
}

TEST(RandomExpressions, AgreeOn_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  for (unsigned seed = 0; seed < (emulated() ? 2 : 12); ++seed) {
    expect_random_variant_agrees(variant_targets()[3], seed, 4, {1, 2, 70, 135});
  }
}

TEST(RandomMasks, ASkippedTileIsEmptyAndAWholeOneIsFull) {
  using detail::Coverage;
  const Shape sizes = {2, 2, 48, 40};
  std::mt19937 random(0);
  const auto span_within = [&](int64_t size) {
    const auto first = static_cast<int64_t>(random() % size);
    return std::pair{first, std::min<int64_t>(first + static_cast<int64_t>(random() % 16), size - 1)};
  };
  const auto interval = [](int64_t first, int64_t last) {
    return detail::Interval{static_cast<double>(first), static_cast<double>(last)};
  };

  std::map<Coverage, int> verdicts;
  for (unsigned seed = 0; seed < 200; ++seed) {
    manual_seed(seed);
    const Tensors x = tables();
    const auto exact = expand(of_tensors(seed, sizes, x).mask(2), sizes).to_vector<uint8_t>();
    const detail::TracedVariant traced({.mask = [&](const Position& p) { return of_exprs(seed, p, x).mask(2); }},
                                       sizes);
    const detail::BoundVariant variant = detail::bind_variant(traced, sizes, float64, cpu).variant;
    detail::Bounds bounds(variant.program, {variant.mask}, true);

    for (int tile = 0; tile < 40; ++tile) {
      const auto [first_row, last_row] = span_within(48);
      const auto [first_key, last_key] = span_within(40);
      const int head = tile % 4;
      const detail::Interval inputs[] = {interval(head / 2, head / 2), interval(head % 2, head % 2),
                                         interval(first_row - 8, last_row - 8), interval(first_key, last_key)};
      bounds.compute(inputs);
      const Coverage coverage = detail::coverage_of(bounds[variant.mask]);
      ++verdicts[coverage];
      for (int64_t row = first_row; row <= last_row && coverage != Coverage::partial; ++row) {
        for (int64_t key = first_key; key <= last_key; ++key) {
          ASSERT_EQ(exact[(int64_t{head} * 48 + row) * 40 + key] != 0, coverage == Coverage::full) << "seed " << seed;
        }
      }
    }
  }
  // Calling every tile partial would be sound, and useless.
  EXPECT_GT(verdicts[Coverage::empty], 2000);
  EXPECT_GT(verdicts[Coverage::full], 2000);
}

}  // namespace
}  // namespace flashgrad::test

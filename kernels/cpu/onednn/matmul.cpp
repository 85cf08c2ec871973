#include "primitives.h"

namespace flashgrad::detail::cpu::onednn {
namespace {

template <class T>
Layout layout_of(const Block<T>& x, Type type) {
  return {{x.rows, x.columns}, type, x.by_columns ? dnnl::memory::dims{1, x.stride} : dnnl::memory::dims{x.stride, 1}};
}

bool may_use(dnnl::cpu_isa instructions) {
  const auto needed = static_cast<unsigned>(instructions);
  return is_enabled() && (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

}  // namespace

bool multiplies_bfloat16() {
  static const bool has = may_use(dnnl::cpu_isa::avx512_core_bf16);
  return has;
}

bool multiply_with_avx512(float alpha, const Block<const float>& a, const Block<const float>& b, float beta,
                          const Block<float>& out) {
  static const bool has = may_use(dnnl::cpu_isa::avx512_core);
  if (!has) return false;
  const LibraryThreads alone(1);
  return dnnl_sgemm(a.by_columns ? 'T' : 'N', b.by_columns ? 'T' : 'N', a.rows, b.columns, a.columns, alpha, a.data,
                    a.stride, b.data, b.stride, beta, out.data, out.stride) == dnnl_success;
}

bool multiply(float alpha, const Block<const BFloat16>& a, const Block<const BFloat16>& b, float beta,
              const Block<float>& out) {
  if (!multiplies_bfloat16() || alpha == 0) return false;
  const LibraryThreads alone(1);
  // alpha and beta are not part of the plan, which would otherwise be made again for each of their values.
  const bool adds = beta != 0;
  const std::array<int64_t, 9> key = {a.rows,     a.columns,    b.columns,    a.stride, b.stride,
                                      out.stride, a.by_columns, b.by_columns, adds};
  const Step* primitive = cached<Step>(key, [&] {
    dnnl::primitive_attr options = attributes();
    dnnl::post_ops after;
    if (adds) after.append_sum();
    options.set_post_ops(after);
    const Layout left = layout_of(a, Type::bf16), right = layout_of(b, Type::bf16), sums = layout_of(out, Type::f32);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc description({left, right, sums}, options, engine());
#else
    const dnnl::matmul::primitive_desc description(engine(), left, right, sums, options);
#endif
    return Step(description, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  });
  if (primitive == nullptr) return false;

  const auto scale = [&](float factor) {
    for (int64_t row = 0; row < out.rows && factor != 1; ++row) {
      for (float& value : std::span(out.data + row * out.stride, out.columns)) value *= factor;
    }
  };
  if (adds) scale(beta / alpha);
  (*primitive)({a.data, b.data, out.data});
  scale(alpha);
  return true;
}

}  // namespace flashgrad::detail::cpu::onednn

// What cuBLASLt leaves to its caller.
#include "backend.h"
#include "driver.h"
#include "epilogue.h"
#include "scratch.h"

namespace flashgrad::detail::cuda {
namespace {

// A grid holds no more along the dimension that cuBLASLt uses for the batch.
constexpr int64_t max_batch = 65535;

void copy(const View& to, const View& from) { backend().map({.out = to, .inputs = {from}}); }

View batch_part(View view, int64_t first, int64_t count) {
  if (!view) return view;
  view.data = view.as<char>() + first * view.strides[0] * element_size(view.dtype);
  view.shape[0] = count;
  return view;
}

/// A float32 copy of a factor. A matrix that the batch shares stays shared.
class Widened {
 public:
  explicit Widened(const View& factor)
      : matrices_(batch_part(factor, 0, factor.strides[0] == 0 ? 1 : factor.shape[0])),
        copy_(matrices_.shape, float32),
        view_(copy_.view()) {
    copy(view_, matrices_);
    view_.shape[0] = factor.shape[0];
    if (factor.strides[0] == 0) view_.strides[0] = 0;
  }
  const View& view() const { return view_; }

 private:
  View matrices_;
  Scratch copy_;
  View view_;
};

// Before compute capability 8.0 there are no bfloat16 products.
void multiply_in_float32(const MatmulArgs& args) {
  const Widened a(args.a);
  const Widened b(args.b);
  const Scratch out(args.out.shape, float32);
  if (args.beta != 0) copy(out.view(), args.out);
  driver::matmul({.out = out.view(), .a = a.view(), .b = b.view(), .alpha = args.alpha, .beta = args.beta});
  copy(args.out, out.view());
}

}  // namespace

MatmulArgs fold_bias(MatmulArgs args) {
  if (!args.bias) return args;
  const View bias{args.bias.data, args.bias.dtype, args.out.shape, {0, 0, 1}};
  backend().map({.formula = Formula::multiply_add,
                 .compute = wide(args.out.dtype),
                 .out = args.out,
                 .inputs = {args.beta != 0 ? args.out : View(), View(), bias},
                 .constants = {0, args.beta}});
  args.bias = {};
  args.beta = 1;
  return args;
}

void activate(const MatmulArgs& args) {
  const DType compute = wide(args.out.dtype);
  if (args.activated) backend().map({args.activation, compute, args.activated, {args.out}});
  if (args.slope_at) backend().map({args.activation, compute, args.out, {args.out, args.slope_at}});
}

void CudaBackend::matmul(const MatmulArgs& args) {
  if (multiply_and_activate(args)) return;
  const int64_t batch = args.out.shape[0];
  for (int64_t first = 0; first < batch; first += max_batch) {
    MatmulArgs part = args;
    for (View* view : {&part.out, &part.a, &part.b, &part.activated, &part.slope_at}) {
      *view = batch_part(*view, first, std::min(max_batch, batch - first));
    }
    const bool widens = args.a.dtype == bfloat16 && driver::properties().compute_capability < 80;
    if (widens || args.a.dtype == float64 || args.out.shape[2] % 8 != 0) part = fold_bias(part);
    if (widens) multiply_in_float32(part);
    if (widens || !driver::matmul(part)) activate(part);
  }
}

}  // namespace flashgrad::detail::cuda

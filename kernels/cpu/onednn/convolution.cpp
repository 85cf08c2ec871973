// oneDNN wants its own layouts. Each thread reorders a few images at a time, convolves them and reorders the result, so
// that the copies stay in its cache.
#include <atomic>

#include "../rows.h"
#include "primitives.h"

namespace flashgrad::detail::cpu::onednn {
namespace {

using Dims = dnnl::memory::dims;
using Target = ConvolutionArgs::Target;
using Tag = dnnl::memory::format_tag;

/// Converts between a plain tensor and the layout that a primitive chose.
struct Reorder {
  Reorder() = default;
  Reorder(const Layout& plain, const Layout& chosen, bool inwards) : bytes(chosen.get_size()) {
    if (plain == chosen) return;
    const dnnl::reorder::primitive_desc description(engine(), inwards ? plain : chosen, engine(),
                                                    inwards ? chosen : plain, attributes());
    step.emplace(description, std::initializer_list<int>{DNNL_ARG_FROM, DNNL_ARG_TO});
  }

  const void* in(const void* plain, std::optional<Buffer>& workspace) const {
    if (!step) return plain;
    (*step)({plain, workspace.emplace(Device::cpu, bytes).data()});
    return workspace->data();
  }
  /// Has `write` fill the chosen layout, and reorders the result into `plain`.
  template <class Write>
  void out(void* plain, Write write) const {
    if (!step) return write(plain);
    const Buffer workspace(Device::cpu, bytes);
    write(workspace.data());
    (*step)({workspace.data(), plain});
  }

  size_t bytes = 0;
  std::optional<Step> step;
};

struct Convolution {
  Step step;
  Reorder x, weight, out;
};

std::optional<Convolution> make_convolution(const ConvolutionArgs& args, int64_t images) {
  const Shape &in = args.x.shape, &w = args.weight.shape, &result = args.out.shape;
  const Type type = type_of(args.x.dtype);
  const Type weight_type = args.target == Target::weight_gradient ? Type::f32 : type;
  const Dims x_dims = {images, in[1], in[2], in[3]}, out_dims = {images, result[1], result[2], result[3]};
  const Dims weight_dims =
      args.groups > 1 ? Dims{args.groups, w[0] / args.groups, w[1], w[2], w[3]} : Dims{w[0], w[1], w[2], w[3]};
  const Layout x(x_dims, type, Tag::any), weight(weight_dims, weight_type, Tag::any), out(out_dims, type, Tag::any);
  const Layout bias = args.bias ? Layout({w[0]}, Type::f32, Tag::x) : Layout();
  const Sliding& s = args.sliding;
  const Dims stride = {s.stride[0], s.stride[1]}, gaps = {s.dilation[0] - 1, s.dilation[1] - 1};
  const Dims padding = {s.padding[0], s.padding[1]};
  constexpr auto direct = dnnl::algorithm::convolution_direct;

#if DNNL_VERSION_MAJOR < 3
#define FG_DESCRIBE(kind, arguments, ...) \
  dnnl::kind::primitive_desc(dnnl::kind::desc arguments, attributes(), engine() __VA_OPT__(, ) __VA_ARGS__)
#else
#define FG_LIST(...) __VA_ARGS__
#define FG_DESCRIBE(kind, arguments, ...) \
  dnnl::kind::primitive_desc(engine(), FG_LIST arguments, __VA_ARGS__ __VA_OPT__(, ) attributes())
#endif
  const auto forward = [&](const Layout& weights) {
    return FG_DESCRIBE(convolution_forward, (dnnl::prop_kind::forward_training, direct, x, weights, bias, out, stride,
                                             gaps, padding, padding));
  };
  const auto plan = [&](const dnnl::primitive_desc_base& description,
                        std::array<int, 3> arguments) -> std::optional<Convolution> {
    // Its reference code is far slower than our matmuls.
    if (std::string_view(description.impl_info_str()).starts_with("ref")) return {};
    const auto chosen = [&](int i) { return description.query_md(dnnl::query::exec_arg_md, arguments[i]); };
    return Convolution{args.bias ? Step(description, {arguments[0], arguments[1], arguments[2], DNNL_ARG_BIAS})
                                 : Step(description, {arguments[0], arguments[1], arguments[2]}),
                       {Layout(x_dims, type, Tag::nchw), chosen(0), args.target != Target::input_gradient},
                       {Layout(weight_dims, weight_type, args.groups > 1 ? Tag::goihw : Tag::oihw), chosen(1),
                        args.target != Target::weight_gradient},
                       {Layout(out_dims, type, Tag::nchw), chosen(2), args.target != Target::output}};
  };
  const auto hint = forward(Layout(weight_dims, type, Tag::any));
  if (args.target == Target::output) return plan(hint, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  if (args.target == Target::input_gradient) {
    return plan(FG_DESCRIBE(convolution_backward_data, (direct, x, weight, out, stride, gaps, padding, padding), hint),
                {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST});
  }
  return plan(FG_DESCRIBE(convolution_backward_weights, (direct, x, weight, out, stride, gaps, padding, padding), hint),
              {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST});
#undef FG_DESCRIBE
#undef FG_LIST
}

const Convolution* convolution_for(const ConvolutionArgs& args, int64_t images, int threads) {
  const Sliding& s = args.sliding;
  std::vector<int64_t> key = {static_cast<int64_t>(args.target),
                              static_cast<int64_t>(args.x.dtype),
                              args.bias ? 1 : 0,
                              args.groups,
                              images,
                              threads};
  key.insert(key.end(), args.x.shape.begin() + 1, args.x.shape.end());
  key.insert(key.end(), args.out.shape.begin() + 2, args.out.shape.end());
  key.insert(key.end(), args.weight.shape.begin(), args.weight.shape.end());
  for (const Sliding::Pair& pair : {s.stride, s.padding, s.dilation}) key.insert(key.end(), pair.begin(), pair.end());
  return cached<Convolution>(key, [&] { return make_convolution(args, images); });
}

/// Takes `count` images from `first` on through the convolution, `batch` at a time. `dweight` is added to.
bool convolve_images(const ConvolutionArgs& args, int64_t first, int64_t count, int64_t batch, int threads,
                     float* dweight) {
  const Convolution* plan = convolution_for(args, batch, threads);
  if (plan == nullptr) return false;
  std::optional<Buffer> weight_workspace;
  const void* weight =
      args.target == Target::weight_gradient ? nullptr : plan->weight.in(args.weight.data, weight_workspace);
  const size_t weight_bytes = args.target == Target::weight_gradient ? plan->weight.bytes : 0;
  const Buffer sums(Device::cpu, weight_bytes), terms(Device::cpu, count > batch ? weight_bytes : 0);

  for (int64_t done = 0; done < count; done += batch) {
    const auto at = [&](const View& view) { return sliced(view, first + done, batch).data; };
    std::optional<Buffer> x_workspace, out_workspace;
    const void* x = args.target == Target::input_gradient ? nullptr : plan->x.in(at(args.x), x_workspace);
    const void* dout = args.target == Target::output ? nullptr : plan->out.in(at(args.out), out_workspace);
    if (args.target == Target::output) {
      plan->out.out(at(args.out), [&](void* out) {
        args.bias ? plan->step({x, weight, out, args.bias.data}) : plan->step({x, weight, out});
      });
    } else if (args.target == Target::input_gradient) {
      plan->x.out(at(args.x), [&](void* dx) { plan->step({dx, weight, dout}); });
    } else {
      plan->step({x, (done == 0 ? sums : terms).data(), dout});
      if (done > 0) add_to(sums.data<float>(), terms.data<float>(), static_cast<int64_t>(weight_bytes / sizeof(float)));
    }
  }
  if (args.target != Target::weight_gradient) return true;
  const Buffer plain(Device::cpu, args.weight.bytes());
  if (plan->weight.step) (*plan->weight.step)({sums.data(), plain.data()});
  add_to(dweight, (plan->weight.step ? plain : sums).data<float>(), args.weight.numel());
  return true;
}

}  // namespace

bool convolve(const ConvolutionArgs& args) {
  if (!is_enabled() || (args.x.dtype != float32 && (args.x.dtype != bfloat16 || !multiplies_bfloat16()))) return false;
  const int64_t images = args.x.shape[0];
  const int64_t image_bytes = (args.x.bytes() + args.out.bytes()) / images;
  const int64_t weights = args.weight.numel();
  const bool fills_weight = args.target == Target::weight_gradient;
  // Large weights take more images at once, so that they are read less often.
  const int64_t most_at_once = std::max<int64_t>(std::max<int64_t>(1 << 18, 8 * args.weight.bytes()) / image_bytes, 1);
  const int parts = images < num_threads() ? 1 : part_count(images, image_bytes);
  const Buffer partials(Device::cpu, fills_weight ? (parts - 1) * weights * sizeof(float) : 0);
  std::atomic<bool> done = true;

  parallel_parts(parts, [&](int part) {
    // With fewer images than threads, oneDNN parallelises within each image instead.
    const LibraryThreads threads(images < num_threads() ? num_threads() : 1);
    float* dweight =
        part == 0 || !fills_weight ? args.weight.as<float>() : partials.data<float>() + (part - 1) * weights;
    if (fills_weight) std::fill_n(dweight, weights, 0);
    const int64_t first = images * part / parts, count = images * (part + 1) / parts - first;
    const int64_t batch = ceil_div(count, ceil_div(count, most_at_once)), rest = count % batch;
    if (!convolve_images(args, first, count - rest, batch, threads.count(), dweight) ||
        (rest > 0 && !convolve_images(args, first + count - rest, rest, rest, threads.count(), dweight)))
      done = false;
  });
  for (int part = 1; part < parts && fills_weight; ++part) {
    add_to(args.weight.as<float>(), partials.data<float>() + (part - 1) * weights, weights);
  }
  return done;
}

}  // namespace flashgrad::detail::cpu::onednn

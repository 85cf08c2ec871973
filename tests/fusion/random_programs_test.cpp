// Random programs give the same bits with fusion and without.
#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

/// In plain ops, with its rate and its count as tensors.
struct SignMomentum : nn::Optimizer {
  explicit SignMomentum(const Tensors& parameters) : Optimizer("SignMomentum", {"mean"}) {
    add_group(parameters, 0.01);
  }
  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    for (const Slot* slot : groups[0]) {
      lerp_(slot->moments[0], slot->parameter.grad(), 0.1);
      sub_(slot->parameter, lr_tensor(*slot) / sqrt(updates_tensor(*slot)) * sign(slot->moments[0]));
    }
  }
};

/// Two training steps of a model that is made up as it runs. Its choices depend on the seed and on shapes alone.
class RandomProgram {
 public:
  RandomProgram(unsigned seed, DType dtype, Device device, int length)
      : random_(seed), options_{dtype, device}, length_(length) {
    manual_seed(seed);
    shape_ = {pick({1, 2, 3}), pick({2, 4, 6}), pick({4, 6, 16, 24, 70, 272})};
    const DType exact = dtype == float64 ? float64 : float32;
    for (const Shape& shape : {shape_, shape_, shape_.sub(2, 3), Shape{}}) {
      parameters_.push_back(randn(shape, {exact, device, true}));
    }
    for (int i = 0; i < 2; ++i) buffers_.push_back(randn(shape_, options_));
  }

  /// Whatever it has read on the way, and all that it holds at the end.
  Tensors run(bool fuses) {
    nn::AdamW adamw({parameters_[0]}, {.lr = 0.1});
    nn::SGD sgd({parameters_[2]}, {.lr = 0.01, .momentum = 0.9});
    SignMomentum own({parameters_[1], parameters_[3]});
    const Fusion fusion(fuses);
    for (int step = 0; step < 2; ++step) {
      for (const Tensor& parameter : parameters_) {
        if (chance(2)) parameter.set_grad({});
      }
      backward(forward());
      // These must see the parameters as they were before the update.
      for (const Tensor& parameter : parameters_) seen_.push_back(detach(parameter) * 3);
      for (nn::Optimizer* optimizer : std::initializer_list<nn::Optimizer*>{&adamw, &sgd, &own}) optimizer->step();
    }
    for (const Tensor& parameter : parameters_) seen_.push_back(parameter.grad());
    for (const Tensors* held : {&parameters_, &buffers_}) seen_.insert(seen_.end(), held->begin(), held->end());
    return seen_;
  }

 private:
  int below(size_t count) { return static_cast<int>(random_() % count); }
  bool chance(int one_in) { return below(one_in) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  /// Mostly the latest, which makes chains.
  Tensor pick(const Tensors& pool) { return chance(2) ? pool.back() : pool[below(pool.size())]; }

  Tensor forward() {
    Tensors values = {to(parameters_[0], *options_.dtype), to(parameters_[1], *options_.dtype)};
    for (int i = 0; i < length_; ++i) {
      std::optional<Fusion> off;
      if (chance(8)) off.emplace(false);
      if (chance(off ? 1 : 4)) write_in_place();
      values.push_back(next_value(values));
      if (chance(6)) watch(values.back());
      // A result that no tensor holds need not be written.
      if (values.size() > 3) values.erase(values.begin() + below(values.size() - 1));
    }
    Tensor loss = mean(values[0]);
    for (const Tensor& x : values) loss = loss + mean(tanh(x));
    return loss + mean(parameters_[0] + parameters_[1]) * mean(parameters_[2]) * parameters_[3];
  }

  void watch(const Tensor& x) {
    if (chance(2)) return seen_.push_back(chance(2) ? to(clone(detach(x)), cpu) : detach(x));
    if (!x.requires_grad() || x.is_leaf()) return;
    register_hook(x, [this, replaces = chance(2)](const Tensor& gradient) {
      seen_.push_back(gradient);
      return replaces ? gradient * 0.5 : Tensor();
    });
  }

  /// Every value has the same shape, though not the same strides or dtype.
  Tensor next_value(const Tensors& values) {
    const Tensor a = pick(values), b = pick(values);
    switch (below(10)) {
      case 0:
      case 1:
        return unary(a);
      case 2:
      case 3:
        return binary(a, b);
      case 4:
        return binary(a, broadcast(b));
      case 5:
      case 6:
        return through_views(a, b);
      case 7:
        return binary(a, statistic(b));
      case 8:
        return binary(a, clone(pick(buffers_)));
      default:
        return layer(a, b);
    }
  }

  Tensor unary(const Tensor& x) {
    using Function = Tensor (*)(const Tensor&);
    switch (below(7)) {
      case 0:
        return to(to(x, pick({float32, bfloat16, float16, float64})), chance(3) ? float32 : *options_.dtype);
      case 1:
        return dropout(x, 0.3);
      case 2:
        return pow(abs(x), pick({0.5, 1.5, 3.0})) / 4;
      case 3:
        return x + to(to(clamp(detach(x), -9, 9) * 3, int32) % 4, x.dtype());
      default:
        return pick<Function>({tanh, sigmoid, silu, gelu, gelu_exact, relu, sin, softplus, neg, clone, erf})(x);
    }
  }

  Tensor binary(const Tensor& a, const Tensor& b) {
    switch (below(7)) {
      case 0:
        return a * tanh(b);
      case 1:
        return a - 0.7 * b;
      case 2:
        return a / (square(b) + 1);
      case 3:
        return where(a > b || a < -1, a, b * 0.3);
      case 4:
        return maximum(a, b);
      case 5:
        return lerp(a, b, 0.25);
      default:
        return a + b;
    }
  }

  Tensor broadcast(const Tensor& x) {
    if (chance(2)) return cos(to(parameters_[2 + below(2)], x.dtype()));
    return sigmoid(narrow(x, below(3), 0, 1));
  }

  Tensor statistic(const Tensor& x) {
    const int dim = chance(4) ? below(3) : -1;
    switch (below(5)) {
      case 0:
        return rsqrt(mean(x * x, dim, true) + 0.1);
      case 1:
        return unsqueeze(amax(x, dim), dim);
      case 2:
        return var(x, dim, {.correction = 0, .keepdim = true});
      case 3:
        return tanh(add_(sum(detach(x), dim, true), 1));
      default:
        return softmax(x, dim);
    }
  }

  Tensor through_views(const Tensor& a, const Tensor& b) {
    const int dim = 1 + below(2);
    switch (below(7)) {
      case 0: {
        const Tensors halves = chunk(unary(a), 2, dim);
        const Tensor mixed = binary(halves[0], halves[1]);
        return binary(cat({mixed, -halves[0]}, dim), b);
      }
      case 1:
        return transpose(unary(transpose(a, 0, dim)), 0, dim);
      case 2:
        return reshape(unary(flatten(a + b, dim - 1, dim)), shape_);
      case 3:
        return binary(reshape(transpose(unary(a), dim - 1, dim), shape_), b);
      case 4:
        return binary(pad(slice(unary(a), -1, 1), {1, 0}, 0.5), b);
      case 5: {
        const Tensors pair = unbind(unflatten(a * 2, 2, {-1, 2}), 3);
        return flatten(stack({pair[0] - pair[1], pair[0] * pair[1]}, 3), 2) / 4;
      }
      default:
        return stack(unbind(a, 1), 1) + b;
    }
  }

  Tensor layer(const Tensor& a, const Tensor& b) {
    if (chance(2)) return rms_norm(a) + b;
    const auto block = [](const Tensors& x) { return Tensors{dropout(silu(x[0]) * x[1], 0.2) + x[0]}; };
    return checkpoint(block, {a, b})[0];
  }

  /// On tensors outside the graph, some of which are views of others.
  void write_in_place() {
    const Tensor x = pick(buffers_), other = pick(buffers_);
    const int dim = 1 + below(2);
    switch (below(7)) {
      case 0:
        add_(x, other, 0.5);
        break;
      case 1:
        mul_(slice(x, dim, 1), tanh(slice(other, dim, 0, -1)));
        break;
      case 2:
        copy_(slice(x, dim, 0, -1), slice(other, dim, 1));
        break;
      case 3:
        fill_(select(x, dim, 1), 0.25);
        break;
      case 4:
        if (x.device() == cpu && x.dtype() == float32 && x.is_contiguous()) x.span<float>()[1] += 1;
        break;
      default: {
        // Its first step is cheap and still held, so it may be left unwritten while `x` changes.
        const Tensor step = sin(x);
        buffers_.push_back(step);
        buffers_.push_back(step * other);
        if (chance(2)) seen_.push_back(rms_norm(buffers_.back()));
      }
    }
    if (buffers_.size() > 5) buffers_.erase(buffers_.begin() + below(4));
  }

  std::mt19937 random_;
  TensorOptions options_;
  int length_;
  Shape shape_;
  Tensors parameters_, buffers_, seen_;
};

FG_DEVICE_SUITE(RandomPrograms);

TEST_P(RandomPrograms, GiveTheSameBitsWithFusionAndWithout) {
  // On a GPU, each new kernel has to be compiled.
  const char* asked = std::getenv("FLASHGRAD_TEST_PROGRAMS");
  const int programs = asked != nullptr ? std::stoi(asked) : device() == cuda ? 8 : sanitized ? 60 : 600;
  for (int seed = 0; seed < programs; ++seed) {
    const DType dtype = std::array{float32, bfloat16, float16, float64}[seed % 4];
    // Some are longer than the queue.
    const int length = device() == cuda ? 6 : seed % 5 == 0 ? 60 : 14;
    const Tensors plain = RandomProgram(seed, dtype, device(), length).run(false);
    const Tensors fused = RandomProgram(seed, dtype, device(), length).run(true);
    ASSERT_EQ(plain.size(), fused.size());
    for (size_t i = 0; i < plain.size(); ++i)
      ASSERT_TRUE(same_bits(fused[i], plain[i])) << "seed " << seed << ", " << i;
  }
}

}  // namespace
}  // namespace flashgrad::test

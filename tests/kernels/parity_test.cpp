// The CUDA kernels against the CPU's, at sizes and layouts that reach each of their paths.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

/// Makes the same inputs on either device, and remembers them so that their gradients are compared too.
class Inputs {
 public:
  Inputs(Device device, DType dtype) : device_(device), dtype_(dtype) {}

  Tensor real(const Shape& shape) { return leaf(shape, dtype_); }
  /// In the dtype of weights and statistics.
  Tensor wide(const Shape& shape) { return leaf(shape, detail::promote(dtype_, float32)); }
  Tensor ids(int64_t bound, const Shape& shape) const { return to(randint(0, bound, shape), device_); }
  /// Mostly small, as the ids of a text are.
  Tensor skewed_ids(int64_t bound, const Shape& shape) const {
    return to(to(pow(rand(shape), 6) * bound, int64), device_);
  }
  DType dtype() const { return dtype_; }
  const Tensors& leaves() const { return leaves_; }

 private:
  Tensor leaf(const Shape& shape, DType dtype) {
    return leaves_.emplace_back(to(randn(shape, {dtype}), device_).set_requires_grad());
  }

  Device device_;
  DType dtype_;
  Tensors leaves_;
};

struct Case {
  std::string name;
  std::function<Tensors(Inputs&)> run;
};

Case norm_case(int64_t rows, int64_t width, bool rms, double dropout) {
  return {(rms ? "rms_norm_" : "layer_norm_") + std::to_string(width), [=](Inputs& in) {
            const Tensor x = in.real({rows, width});
            const Tensor branch = in.real({rows, width});
            const Tensor weight = in.wide({width});
            const Tensor bias = rms ? Tensor() : in.wide({width});
            const auto [sum, out] = add_norm(x, branch, {weight, bias, rms, 1e-5, dropout});
            return Tensors{sum, out, rms ? rms_norm(x) : layer_norm(x, {}, bias)};
          }};
}

Case loss_case(int64_t rows, int64_t width, int64_t classes, double smoothing) {
  return {"cross_entropy_" + std::to_string(classes) + "_in_" + std::to_string(width), [=](Inputs& in) {
            const Tensor logits = in.real({rows, width}) * 4;
            const Tensor ids = in.ids(classes, {rows});
            copy_(select(ids, 0, 1), tensor({int64_t{-100}}, {}));
            return Tensors{cross_entropy(logits, ids, {.label_smoothing = smoothing, .classes = classes}),
                           cross_entropy(logits, ids, {.reduction = Reduction::none, .classes = classes})};
          }};
}

Case embedding_case(int64_t count, int64_t size, int64_t width) {
  return {"embedding_" + std::to_string(size) + "_by_" + std::to_string(width), [=](Inputs& in) {
            const Autocast autocast(in.dtype());
            const Tensor table = in.wide({size, width});
            return Tensors{embedding(in.skewed_ids(size, {count}), table)};
          }};
}

/// The table's other use gives it a gradient first, and the rows are added to that.
Tensors tied_embedding(Inputs& in) {
  const Tensor table = in.wide({20, 16});
  const Tensor rows = [&] {
    const Autocast autocast(in.dtype());
    return embedding(in.skewed_ids(20, {90}), table);
  }();
  return {rows, table * 2};
}

Case whole_rows_case(bool in_order) {
  return {in_order ? "whole_rows_in_order" : "whole_rows", [=](Inputs& in) {
            set_deterministic(in_order);
            const Tensor x = in.real({2, 9, 48});
            const Tensor index = in.ids(9, {30});
            const Tensor places = expand(in.ids(9, {2, 30, 1}), {2, 30, 40});
            return Tensors{index_select(x, 1, index), gather(x, 1, places),
                           scatter_add(x, 1, places, in.real({2, 30, 48}))};
          }};
}

Case rotary_case(int64_t size) {
  return {"rotary_" + std::to_string(size), [=](Inputs& in) {
            const Tensor x = in.real({2, 7, 6, size});
            return Tensors{rotary(x, {.offset = 3, .normalize = true, .heads = 4}), rotary(transpose(x, 1, 2))};
          }};
}

Case sum_case(const Shape& shape) {
  return {"reduce_" + std::to_string(shape[0]) + "_" + std::to_string(shape[1]) + "_" + std::to_string(shape[2]),
          [=](Inputs& in) {
            const Tensor x = in.real(shape);
            const Tensor tied = round(detach(x));
            return Tensors{sum(x + 1, 1),   max(x, 1).values, argmax(tied, 1),
                           argmin(tied, 1), sum(tied > 0, 1), norm(detach(x), 1)};
          }};
}

std::vector<Case> cases() {
  return {
      {"activations_with_a_tail",
       [](Inputs& in) {
         const Tensor x = in.real({4099}) * 3;
         return Tensors{gelu(x), relu(x), silu(x), tanh(x)};
       }},
      {"broadcast_packs",
       [](Inputs& in) {
         const Tensor x = in.real({3, 37, 40});
         const Tensor row = in.wide({40});
         const Tensor column = in.real({3, 37, 1});
         return Tensors{x + row, x * column, x / (column * column + 1), 2 - x, contiguous(transpose(x, 0, 1))};
       }},
      {"large_and_strided",
       [](Inputs& in) {
         const Tensor x = detach(in.real({3, 12, 1825}));
         const Tensor odd = detach(in.real({257, 257}));
         return Tensors{contiguous(transpose(x)), where(x > 0, x, narrow(x, 1, 0, 1)), to(x * 9, int32), abs(odd)};
       }},
      {"unaligned", [](Inputs& in) { return Tensors{gelu(narrow(in.real({600}), 0, 1, 512))}; }},
      {"dropout",
       [](Inputs& in) {
         return Tensors{dropout(in.real({33, 72}), 0.3), dropout(in.real({33, 7}), 0.3)};
       }},
      {"matmuls",
       [](Inputs& in) {
         const Tensor x = in.real({2, 24, 40});
         return Tensors{linear(x, in.real({48, 40}), in.real({48}), Activation::gelu),
                        linear(x, in.real({13, 40}), in.real({13}), Activation::relu_squared),
                        matmul(in.real({5, 24}), x), baddbmm(in.real({2, 24, 24}), x, transpose(x), 0.5, 0.25)};
       }},
      {"frozen_layer_after_another_use",
       [](Inputs& in) {
         const Tensor x = in.real({2, 24, 40});
         const Tensor frozen = linear(x, detach(in.real({48, 40})));
         return Tensors{frozen, x * 2};
       }},
      {"many_small_matmuls",
       [](Inputs& in) {
         return Tensors{matmul(detach(in.real({65540, 1, 2})), detach(in.real({65540, 2, 1})))};
       }},
      {"sort",
       [](Inputs& in) {
         const Tensor x = round(detach(in.real({2, 4200})) * 20);
         fill_(select(x, 1, 7), NAN);
         return Tensors{argsort(x),
                        argsort(narrow(x, 1, 0, 300), 1, true),
                        argsort(x > 0),
                        argsort(reshape(x, {-1, 7})),
                        argsort(reshape(x, {-1, 1})),
                        argsort(in.ids(50, {17000}))};
       }},
      {"cumsum",
       [](Inputs& in) {
         const Tensor x = in.real({3, 333});
         return Tensors{cumsum(x, 1), cumsum(x, 0), cumsum(x > 0, 1)};
       }},
      {"scatter_add_in_order",
       [](Inputs& in) {
         set_deterministic(true);
         const Tensor x = in.wide({5, 3});
         const Tensor index = in.skewed_ids(5, {400, 3});
         return Tensors{scatter_add(x, 0, index, in.wide({400, 3})), gather(x, 0, index),
                        scatter_add(narrow(index, 0, 0, 5), 0, index, index)};
       }},
      whole_rows_case(false),
      whole_rows_case(true),
      norm_case(70, 384, false, 0.2),
      norm_case(9, 768, true, 0),
      norm_case(5, 1024, false, 0.1),
      norm_case(300, 8, true, 0.5),
      norm_case(11, 1032, false, 0.2),
      norm_case(67, 37, false, 0.2),
      norm_case(1100, 3, false, 0),
      loss_case(150, 65, 65, 0),
      loss_case(150, 72, 65, 0.1),
      loss_case(8, 50304, 50257, 0),
      loss_case(3, 1001, 999, 0.2),
      embedding_case(700, 65, 48),
      embedding_case(300, 1000, 5),
      {"tied_embedding", tied_embedding},
      rotary_case(64),
      rotary_case(6),
      rotary_case(80),
      sum_case({1, 40000, 1}),
      sum_case({1, 1100, 24}),
      sum_case({3, 1100, 5}),
      sum_case({300, 9, 1}),
      sum_case({70, 72, 1}),
      sum_case({2, 5, 2400}),
      sum_case({1, 32, 264}),
  };
}

// The outputs, then the gradients of a randomly weighted sum of them.
Tensors outcome(const Case& test, Device device, DType dtype) {
  manual_seed(1);
  Inputs inputs(device, dtype);
  Tensors results = test.run(inputs);
  Tensors roots;
  Tensors weights;
  for (const Tensor& output : results) {
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    weights.push_back(to(randn(output.shape(), {output.dtype()}), device));
  }
  if (!roots.empty()) backward(roots, {.grad_outputs = weights});
  for (const Tensor& leaf : inputs.leaves()) {
    if (leaf.grad().defined()) results.push_back(leaf.grad());
  }
  return results;
}

using Parity = testing::TestWithParam<std::tuple<Case, DType>>;

TEST_P(Parity, MatchesTheCpu) {
  FG_SKIP_WITHOUT_CUDA();
  const auto& [test, dtype] = GetParam();
  const Tensors expected = outcome(test, cpu, dtype);
  const Tensors actual = outcome(test, cuda, dtype);
  ASSERT_EQ(actual.size(), expected.size());
  // A sum in another order may round a bfloat16 the other way, which is 2^-8 of it.
  const double tolerance = dtype == bfloat16 ? 4e-3 : dtype == float16 ? 5e-4 : dtype == float32 ? 2e-6 : 1e-13;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!is_floating(expected[i].dtype())) {
      EXPECT_TRUE(same(actual[i], expected[i])) << "result " << i;
      continue;
    }
    EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << "result " << i;
    EXPECT_TRUE(close(actual[i], expected[i], 32 * tolerance)) << "result " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(, Parity,
                         testing::Combine(testing::ValuesIn(cases()),
                                          testing::Values(bfloat16, float16, float32, float64)),
                         [](const auto& instance) {
                           return std::get<0>(instance.param).name + "_" + name(std::get<1>(instance.param)) + "_cuda";
                         });

// More tensors than one launch takes, of sizes that end in partial packs and span several blocks.
TEST(Optimizer, UpdatesManyTensorsAsTheCpuDoes_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const auto train = [](Device device) {
    manual_seed(2);
    Tensors parameters;
    for (int i = 0; i < 70; ++i) {
      const Tensor values = to(randn({i == 40 ? 9001 : i + 1}), device);
      parameters.push_back(detach(slice(values, 0, i % 2)).set_requires_grad());
    }
    nn::AdamW optimizer(parameters, {.lr = 0.1, .max_grad_norm = 1});
    for (int step = 0; step < 2; ++step) {
      for (const Tensor& x : parameters) x.set_grad(to(randn(x.shape()), device));
      optimizer.step();
    }
    return cat({cat(parameters), to(reshape(nn::clip_grad_norm(parameters, 1e9), {1}), float32)});
  };
  EXPECT_TRUE(close(train(cuda), train(cpu), 1e-6));
}

FG_DEVICE_SUITE(Extremes);

TEST_P(Extremes, CrossEntropyIgnoresImpossibleClassesAndPadding) {
  const Tensor logits =
      tensor({-INFINITY, 1e4F, 1e4F, -INFINITY, -3e38F, NAN, INFINITY, NAN}, {1, 8}, on(float32, true));
  const Tensor loss = cross_entropy(logits, to(tensor({1}), device()), {.classes = 5});
  backward(loss);
  EXPECT_NEAR(loss.item(), std::log(2), 1e-3);
  EXPECT_TRUE(close(logits.grad(), tensor({0., -0.5, 0.5, 0., 0., 0., 0., 0.}, {1, 8}), 1e-3));
}

TEST_P(Extremes, GeluSaturates) {
  const Tensor x = tensor({-1e10, -100., -20., 0., 20., 100., 1e10, 3e38}, {8}, on());
  EXPECT_TRUE(close(gelu(x), relu(x), 1e-6));
}

TEST_P(Extremes, BadIndexIsReportedOnce) {
  const Tensor table = ones({4, 8}, on());
  const auto look_up = [&](int id) { return sum(embedding(to(tensor({1, id}), device()), table)).item(); };
  EXPECT_TRUE(throws([&] { look_up(4); }, {"embedding: index 4 is out of range for size 4"}));
  EXPECT_TRUE(throws([&] { look_up(-1); }, {"index -1"}));
  EXPECT_EQ(look_up(3), 16);
}

TEST(Extremes_gpu_only, OffsetsPast31Bits_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  if (device_info(cuda).memory_bytes < int64_t{20} << 30) GTEST_SKIP() << "needs 20 GiB";
  const Tensor x = ones({(1 << 21) + 1, 1024}, {bfloat16, cuda});
  fill_(select(x, 0, -1), 4);
  EXPECT_EQ(argmax(x).item<int64_t>(), int64_t{1} << 31);
  EXPECT_EQ(sum(select(x + x, 0, -1)).item(), 8192);
  EXPECT_EQ(sum(select(rms_norm(x), 0, -1)).item(), 1024);
}

// Large enough for the candidates to be timed, which must leave no trace in an output that is added to.
TEST(Extremes_gpu_only, TuningLeavesAccumulatedGradientsRight_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor x = ones({1024, 512}, {.device = cuda});
  const Tensor weight = zeros({768, 512}, {.device = cuda, .requires_grad = true});
  const Autocast autocast(bfloat16);
  for (int pass = 0; pass < 3; ++pass) backward(sum(linear(x, weight, {}, Activation::gelu)));
  EXPECT_TRUE(close(weight.grad(), full({768, 512}, 3 * 1024 * 0.5), 1e-3));
}

}  // namespace
}  // namespace flashgrad::test

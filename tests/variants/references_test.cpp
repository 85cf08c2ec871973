// The ready-made variants and the four published ideas, on every kernel.
#include "references.h"

#include "../../examples/attention_ideas.h"

namespace flashgrad::test {
namespace {

/// Several tiles each way, and none of them whole at the end.
const Shape several_tiles = {2, 2, 70, 135};
constexpr int64_t head_size = 32;

Tensors captured(const Tensors& inputs) { return {inputs.begin() + 3, inputs.end()}; }

Tensor reference_scores(const Reference& reference, const Tensors& x) {
  const Tensor scores = scaled_scores(x[0], x[1]);
  return reference.scores(scores, Grid(scores.shape()), captured(x));
}

Function fused_form(const Reference& reference, AttentionKernel kernel, double dropout = 0) {
  return [=](const Tensors& x) {
    return attention(x[0], x[1], x[2],
                     {.variant = reference.variant(captured(x)), .dropout = dropout, .kernel = kernel});
  };
}

void expect_same_as_reference(const Target& kernel, const Reference& reference, const Shape& sizes) {
  expect_agreement(kernel, attention_inputs(sizes, head_size, reference.tensors(sizes)),
                   fused_form(reference, kernel.kernel),
                   [&](const Tensors& x) { return mix(weights_of(reference_scores(reference, x)), x[2]); });
}

template <class Subject>
class OnEachKernel : public testing::TestWithParam<std::tuple<Target, Subject>> {
 protected:
  void SetUp() override {
    FG_SKIP_UNLESS_RUNS(kernel());
    manual_seed(1);
  }
  const Target& kernel() const { return std::get<0>(this->GetParam()); }
  const Subject& subject() const { return std::get<1>(this->GetParam()); }
};

using ReadyMade = OnEachKernel<Reference>;
INSTANTIATE_TEST_SUITE_P(, ReadyMade,
                         testing::Combine(testing::ValuesIn(variant_targets()), testing::ValuesIn(references())),
                         [](const auto& instance) {
                           const Target& kernel = std::get<0>(instance.param);
                           const Reference& reference = std::get<1>(instance.param);
                           return kernel.name + "_" + reference.name +
                                  (kernel.device == cuda && !reference.emulate ? "_gpu_only" : "");
                         });

TEST_P(ReadyMade, MatchesItsReferenceAndPassesGradcheck) {
  expect_same_as_reference(kernel(), subject(), several_tiles);
  expect_same_as_reference(kernel(), subject(), {2, 2, 1, 70});
  if (kernel().dtype != float64) return;

  const Shape sizes = {2, 2, 3, 5};
  const Tensors inputs = kernel().place(attention_inputs(sizes, 2, subject().tensors(sizes)));
  const GradcheckResult result = gradcheck(fused_form(subject(), kernel().kernel, 0.25), inputs);
  EXPECT_TRUE(result) << result.message;
}

TEST(Weights, MatchEachReferenceAndAreDifferentiable) {
  for (const Reference& reference : references()) {
    SCOPED_TRACE(reference.name);
    const Shape sizes = {2, 2, 9, 14};
    expect_agreement(
        variant_targets()[0], attention_inputs(sizes, 8, reference.tensors(sizes)),
        [&](const Tensors& x) { return attention_weights(x[0], x[1], {.variant = reference.variant(captured(x))}); },
        [&](const Tensors& x) { return weights_of(reference_scores(reference, x)); });
  }
}

// Threads share the gradients of key heads and of captured tensors, and may part anywhere within a head.
TEST(CpuThreads, AnyCountGivesTheReferenceAndRepeats) {
  const int before = num_threads();
  const Reference& reference = reference_named("relative_bias");
  for (const int threads : {1, 2, 3, 5, 7}) {
    SCOPED_TRACE(threads);
    set_num_threads(threads);
    const Shape sizes = {1, 4, 190, 190};
    expect_same_as_reference(variant_targets()[0], reference, sizes);
    const Tensors x = variant_targets()[1].place(attention_inputs(sizes, head_size, reference.tensors(sizes)));
    const Tensor loss = sum(square(fused_form(reference, AttentionKernel::cpu)(x)));
    const Tensors first = grad({loss}, x, {.retain_graph = true});
    const Tensors second = grad({loss}, x);
    for (size_t i = 0; i < x.size(); ++i) EXPECT_TRUE(same(first[i], second[i]));
  }
  set_num_threads(before);
}

struct Idea {
  std::string name;
  Tensor (*fused)(const Tensor&, const Tensor&, const Tensor&, const Tensor&, AttentionKernel);
  /// Of q, k and the idea's own tensor.
  Tensor (*weights)(const Tensor&, const Tensor&, const Tensor&);

  Tensors inputs(int64_t length, int64_t size) const {
    const Tensor own = name == "forgetting" ? exact_randn({2, 2, length}) + 2 : exact_randn({2});
    return attention_inputs({2, 2, length, length}, size, {own});
  }
  Function on(AttentionKernel kernel) const {
    return [this, kernel](const Tensors& x) { return fused(x[0], x[1], x[2], x[3], kernel); };
  }
};
std::ostream& operator<<(std::ostream& out, const Idea& idea) { return out << idea.name; }

Tensor causal_scores(const Tensor& q, const Tensor& k) {
  const Tensor scores = scaled_scores(q, k);
  const Grid at(scores.shape());
  return masked(scores, at.key <= at.query);
}

const Idea published[] = {
    {"forgetting", ideas::forgetting_attention,
     [](const Tensor& q, const Tensor& k, const Tensor& gates) {
       // Row i, column j sums the logs of the gates from j + 1 to i.
       const Tensor logs = expand(unsqueeze(log(sigmoid(gates)), -1), {-1, -1, -1, k.size(2)});
       return softmax(causal_scores(q, k) + cumsum(tril(logs, -1), -2));
     }},
    {"sinks", ideas::sink_attention,
     [](const Tensor& q, const Tensor& k, const Tensor& sinks) {
       const Tensor column = expand(reshape(sinks, {1, -1, 1, 1}), {q.size(0), -1, q.size(2), 1});
       return slice(softmax(cat({column, causal_scores(q, k)}, -1)), -1, 1);
     }},
    {"sigmoid", ideas::sigmoid_attention,
     [](const Tensor& q, const Tensor& k, const Tensor& bias) {
       return tril(sigmoid(scaled_scores(q, k) + reshape(bias, {-1, 1, 1})));
     }},
    {"differential", ideas::differential_attention,
     [](const Tensor& q, const Tensor& k, const Tensor& lambda) {
       const auto map = [&](int i) { return softmax(causal_scores(chunk(q, 2, -1)[i], chunk(k, 2, -1)[i])); };
       return map(0) - reshape(lambda, {-1, 1, 1}) * map(1);
     }},
};

using Published = OnEachKernel<Idea>;
INSTANTIATE_TEST_SUITE_P(, Published,
                         testing::Combine(testing::ValuesIn(variant_targets()), testing::ValuesIn(published)),
                         [](const auto& instance) {
                           return std::get<0>(instance.param).name + "_" + std::get<1>(instance.param).name;
                         });

TEST_P(Published, MatchesItsReferenceAndPassesGradcheck) {
  expect_agreement(kernel(), subject().inputs(70, head_size), subject().on(kernel().kernel),
                   [&](const Tensors& x) { return mix(subject().weights(x[0], x[1], x[3]), x[2]); });
  if (kernel().dtype != float64) return;
  const GradcheckResult result = gradcheck(subject().on(kernel().kernel), kernel().place(subject().inputs(3, 2)));
  EXPECT_TRUE(result) << result.message;
}

/// The most that a forward and backward pass on the CPU holds beyond its inputs.
double peak_bytes(const Function& function, const Tensors& values) {
  const Tensors inputs = variant_targets()[1].place(values);
  const int64_t before = memory_stats(cpu).used_bytes;
  reset_peak_memory(cpu);
  backward(sum(function(inputs)));
  return static_cast<double>(memory_stats(cpu).peak_bytes - before);
}

TEST(Memory, EachPublishedIdeaIsLinear) {
  for (const Idea& idea : published) {
    const auto peak = [&](int64_t length) {
      return peak_bytes(idea.on(AttentionKernel::cpu), idea.inputs(length, 16));
    };
    EXPECT_LT(peak(1024), 4.1 * peak(256)) << idea.name;
  }
}

TEST(Memory, AVariantIsLinearUpTo65536) {
  const Function windowed = [](const Tensors& x) {
    return attention(x[0], x[1], x[2], {.variant = variants::sliding_window(32) & variants::alibi(x[3])});
  };
  const auto peak = [&](int64_t length) {
    return peak_bytes(windowed, attention_inputs({1, 1, length, length}, 16, {ones({1}, {float64})}));
  };
  EXPECT_LT(peak(65536), 16.5 * peak(4096));
}

}  // namespace
}  // namespace flashgrad::test

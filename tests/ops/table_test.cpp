// The checks that every case of the op table goes through.
#include <cmath>
#include <regex>
#include <set>
#include <sstream>

#include "table/table.h"
#include "testing.h"

namespace flashgrad::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr std::array floating_dtypes = {float64, float32, bfloat16, float16};

struct Setting {
  DType dtype = float64;
  Device device = cpu;
  bool strided = false;
};

// A copy of x. If strided, its dimensions lie in reverse order, with gaps and an offset.
Tensor place(const Tensor& x, const Setting& setting) {
  const TensorOptions options = {is_floating(x.dtype()) ? setting.dtype : x.dtype(), setting.device};
  if (!setting.strided) return copy_(empty(x.shape(), options), detach(x));
  Shape sizes = {2};
  Shape order;
  for (int dim = 0; dim < x.dim(); ++dim) {
    sizes.insert(0, x.size(dim));
    order.insert(0, dim);
  }
  return copy_(detach(permute(select(ones(sizes, options), -1, 1), order)), detach(x));
}

Tensors inputs_for(const OpCase& op, const Setting& setting = {}) {
  Tensors inputs;
  for (const Tensor& x : op.values()) inputs.push_back(place(x, setting).set_requires_grad(x.requires_grad()));
  return inputs;
}

Tensors differentiable(Tensors inputs) {
  std::erase_if(inputs, [](const Tensor& x) { return !x.requires_grad(); });
  return inputs;
}

// As in ops.py.
Tensor output_gradient(const Tensor& output, bool strided = false) {
  const Tensor weights = reshape((arange(output.numel(), {float64}) * 7 % 17 - 7.5) / 8, output.shape());
  return place(weights, {output.dtype(), output.device(), strided});
}

// The output, then the gradients if it has any.
Tensors evaluate(const OpCase& op, const Setting& setting = {}) {
  manual_seed(0);
  const Tensors inputs = inputs_for(op, setting);
  Tensors results = {op(inputs)};
  if (!results[0].requires_grad()) return results;
  backward(results[0], {.grad_outputs = {output_gradient(results[0], setting.strided)}});
  for (const Tensor& x : differentiable(inputs)) results.push_back(x.grad().defined() ? x.grad() : zeros_like(x));
  return results;
}

// `matches_pytorch` vouches for the NaNs. Errors count against the typical size of the elements, since one that is
// small by cancellation cannot be more exact.
AssertionResult agree(const Tensors& actual, const Tensors& expected, const Setting& setting) {
  if (actual.size() != expected.size()) return AssertionFailure() << "only one side has gradients";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i].device() != setting.device) return AssertionFailure() << "result " << i << " is on the wrong device";
    const Tensor wanted = to(detach(expected[i]), actual[i].dtype());
    const Tensor sizes = abs(to(wanted, float64));
    const double typical = wanted.numel() == 0 ? 0 : mean(where(sizes < 1e3, sizes, 0)).item();
    const double rounding = setting.dtype == float64   ? 1e-13
                            : setting.dtype == float32 ? 3e-6
                            : setting.dtype == float16 ? 0.0025
                                                       : 0.02;
    const double tolerance = is_floating(wanted.dtype()) ? rounding * std::max(1.0, typical) : 0;
    if (AssertionResult result = close(actual[i], wanted, tolerance, nan_matches); !result) {
      return result << " in result " << i << ", " << name(setting.dtype) << (setting.strided ? ", strided" : "");
    }
  }
  return AssertionSuccess();
}

// As in ops.py: up to 13 elements as they are, and more of them as 13 weighted means.
Tensor digest(const Tensor& x) {
  Tensor flat = to(flatten(detach(x)), float64);
  if (flat.numel() <= 13) return flat;
  const Tensor lines = reshape(pad(flat, {0, (13 - flat.numel() % 13) % 13}), {-1, 13});
  const Tensor weights = unsqueeze(arange(lines.size(0)) % 11 + 1, 1);
  return mean(lines * weights, 0);
}

AssertionResult matches_pytorch(const OpCase& op) {
  if (!op.row.equals_pytorch) return AssertionSuccess();
  static const StateDict fixtures = load_safetensors(fixture("ops.safetensors")).tensors;
  const std::string prefix = op.fixture_name() + " -> ";
  const auto stored = fixtures.lower_bound(prefix);
  if (stored == fixtures.end() || !stored->first.starts_with(prefix)) {
    return AssertionFailure() << "it has no fixture: run tests/fixtures/ops.py";
  }

  const Tensors results = evaluate(op);
  std::string signature = prefix + to_string(results[0].shape());
  const auto result_of = [&](DType dtype) { return op(inputs_for(op, {dtype})).dtype(); };
  for (const DType dtype : {float64, float32, bfloat16}) signature += std::string(" ") + name(result_of(dtype));
  const bool follows_input = result_of(bfloat16) == bfloat16 && result_of(float32) == float32;
  if (follows_input && result_of(float16) != float16) return AssertionFailure() << "it does not keep float16";
  if (signature != stored->first) return AssertionFailure() << signature << "\nbut PyTorch has\n" << stored->first;

  Tensors digests = results;
  for (Tensor& result : digests) result = digest(result);
  // Integer inputs give float32 results, which two libraries may round differently.
  return close(cat(digests), stored->second, results[0].dtype() == float32 ? 1e-6 : 1e-11, nan_matches);
}

AssertionResult holds_in_every_dtype_and_layout(const OpCase& op) {
  const Tensors expected = evaluate(op);
  for (const DType dtype : floating_dtypes) {
    // Its gradient at a probability of 0 is 1e12, which float16 cannot pass on to `abs`.
    if (dtype == float16 && op.title().starts_with("binary_cross_entropy(abs(a)")) continue;
    for (const bool strided : {false, true}) {
      const Setting setting = {dtype, cpu, strided};
      if (AssertionResult result = agree(evaluate(op, setting), expected, setting); !result) return result;
    }
  }
  return AssertionSuccess();
}

AssertionResult matches_cpu(const OpCase& op, DType dtype) {
  const Tensors expected = evaluate(op, {dtype});
  for (const bool strided : {false, true}) {
    const Tensors actual = evaluate(op, {dtype, cuda, strided});
    if (actual[0].dtype() != expected[0].dtype()) return AssertionFailure() << "the dtypes differ";
    const Setting setting = {dtype == float64 && actual[0].dtype() != float64 ? float32 : dtype, cuda, strided};
    if (AssertionResult result = agree(actual, expected, setting); !result) return result;
  }
  return AssertionSuccess();
}

AssertionResult holds_under_autocast(const OpCase& op) {
  if (op.large()) return AssertionSuccess();
  const Tensors expected = evaluate(op, {float32});
  for (const DType dtype : {bfloat16, float16}) {
    const Autocast autocast(dtype);
    const Tensors actual = evaluate(op, {float32});
    const auto is_narrow = [](const Tensor& x) { return detail::is_half(x.dtype()); };
    if (std::any_of(actual.begin() + 1, actual.end(), is_narrow)) return AssertionFailure() << "a gradient has 16 bits";
    if (AssertionResult result = agree(actual, expected, {dtype}); !result) return result;
  }
  return AssertionSuccess();
}

// A NaN that an op makes and discards inside itself is no anomaly.
AssertionResult raises_no_false_anomaly(const OpCase& op) {
  const auto has_nan = [](const Tensors& tensors) {
    return std::any_of(tensors.begin(), tensors.end(), [](Input x) { return any(isnan(x)).item<bool>(); });
  };
  if (op.large() || has_nan(op.values()) || has_nan(evaluate(op))) return AssertionSuccess();
  const DetectAnomaly detect;
  return AssertionResult(!has_nan(evaluate(op)));
}

// Backward may reuse memory, but none that the caller or a second pass still reads.
AssertionResult accumulates_twice(const OpCase& op) {
  const Tensors once = op.large() ? Tensors() : evaluate(op);
  if (once.size() < 2) return AssertionSuccess();
  manual_seed(0);
  const Tensors inputs = inputs_for(op);
  const Tensor output = op(inputs);
  const Tensor weights = output_gradient(output);
  for (const bool retain : {true, false}) backward(output, {.grad_outputs = {weights}, .retain_graph = retain});
  Tensors actual = {output};
  for (const Tensor& x : differentiable(inputs)) actual.push_back(x.grad().defined() ? x.grad() / 2 : zeros_like(x));
  if (!same(weights, output_gradient(output))) return AssertionFailure() << "the output's gradient has changed";
  return agree(actual, once, {});
}

AssertionResult is_the_same_with_fusion(const OpCase& op, const Setting& setting) {
  const Tensors plain = evaluate(op, setting);
  const Fusion fusion;
  const Tensors fused = evaluate(op, setting);
  for (size_t i = 0; i < plain.size(); ++i) {
    if (AssertionResult result = same_bits(fused.at(i), plain[i]); !result) {
      return result << " in result " << i << ", " << name(setting.dtype) << (setting.strided ? ", strided" : "");
    }
  }
  return AssertionSuccess();
}

// The third call of a captured step is a replay, which must draw and compute what a third plain call does.
AssertionResult replays_or_says_why_not(const OpCase& op) {
  if (op.large()) return AssertionSuccess();
  const auto third_result = [&](bool captured) {
    const Tensors inputs = inputs_for(op, {float32, cuda});
    const auto step = [&] {
      const Tensor output = op(inputs);
      Tensors flat = {flatten(output)};
      if (!output.requires_grad()) return flat[0];
      for (const Tensor& gradient : grad({sum(output * output)}, differentiable(inputs), {.allow_unused = true})) {
        if (gradient.defined()) flat.push_back(flatten(gradient));
      }
      return cat(flat);
    };
    manual_seed(0);
    CapturedStep call(step, {.device = cuda, .enabled = captured});
    call();
    call();
    return call();
  };
  const std::string_view code = op.row.code;
  for (const auto& [needs_host, called] : {std::pair("multinomial(", "multinomial"),
                                           {"tensor(", "tensor"},
                                           {"nonzero(", "nonzero"},
                                           {"clone(a)[b]", "nonzero"},
                                           {"to(to(a, cpu)", "copy"}}) {
    if (code.starts_with(needs_host)) return throws([&] { third_result(true); }, {called, "CapturedStep"});
  }
  return close(third_result(true), third_result(false), 1e-6, nan_matches);
}

bool suits_gradcheck(const OpCase& op) {
  if (!op.smooth() || op.large()) return false;
  const Tensor output = op(inputs_for(op));
  return output.requires_grad() && !any(isnan(output)).item<bool>();  // a mean of nothing is NaN
}

AssertionResult passes(const GradcheckResult& result) { return AssertionResult(result.passed) << result.message; }

AssertionResult passes_gradcheck(const OpCase& op) {
  return suits_gradcheck(op) ? passes(gradcheck(op, inputs_for(op))) : AssertionSuccess();
}

// Wherever the op and its gradients are finite.
AssertionResult passes_gradcheck_at_any_scale(const OpCase& op) {
  if (!suits_gradcheck(op)) return AssertionSuccess();
  for (const double scale : {1e-4, 1e-3, 1e-2, 1e-1, 1e1, 1e2, 1e3, 1e4}) {
    if (scale > 1 && op.inputs.find("unit") != std::string::npos) break;
    Tensors inputs;
    for (Input x : op.values()) {
      inputs.push_back(is_floating(x.dtype()) ? (detach(x) * scale).set_requires_grad(x.requires_grad()) : x);
    }
    Tensors results = {op(inputs)};
    for (Input gradient : grad({sum(results[0])}, differentiable(inputs), {.allow_unused = true})) {
      if (gradient.defined()) results.push_back(gradient);
    }
    if (!std::ranges::all_of(results, [](Input x) { return all(isfinite(x)).item<bool>(); })) continue;
    for (const bool quick : {false, true}) {
      AssertionResult result = passes(gradcheck(op, inputs, {.quick = quick}));
      if (!result) return result << "\nat scale " << scale << (quick ? ", quickly" : "");
    }
  }
  return AssertionSuccess();
}

AssertionResult passes_second_order(const OpCase& op) {
  if (!suits_gradcheck(op)) return AssertionSuccess();
  // A function of the op's inputs and, last, of its output's gradient.
  const auto gradients = [&](Tensors inputs) {
    const GradMode recording(true);
    const BackwardOptions options = {.grad_outputs = {inputs.back()}, .create_graph = true, .allow_unused = true};
    inputs.pop_back();
    Tensors flat = {zeros({0}, {float64})};
    for (const Tensor& gradient : grad({op(inputs)}, differentiable(inputs), options)) {
      if (gradient.defined()) flat.push_back(flatten(gradient));
    }
    return cat(flat) + 0 * sum(options.grad_outputs[0]);
  };
  Tensors inputs = inputs_for(op);
  inputs.push_back(output_gradient(op(inputs)).set_requires_grad());
  if (op.row.fused) return throws([&] { backward(sum(gradients(inputs))); }, {"higher-order"});
  return passes(gradcheck(gradients, inputs));
}

void expect_of_every_case(const std::function<AssertionResult(const OpCase&)>& check) {
  for (const OpCase& op : tested_cases()) {
    try {
      const AssertionResult result = check(op);
      if (!result) ADD_FAILURE() << op.title() << ": " << result.message();
    } catch (const Error& error) {
      ADD_FAILURE() << op.title() << " threw: " << error.what();
    }
  }
}

TEST(OpTable, MatchesPyTorch) { expect_of_every_case(matches_pytorch); }
TEST(OpTable, HoldsInEveryDtypeAndLayout) { expect_of_every_case(holds_in_every_dtype_and_layout); }
TEST(OpTable, IsTheSameWithFusion) {
  for (const DType dtype : floating_dtypes) {
    for (const bool strided : {false, true}) {
      expect_of_every_case([&](const OpCase& op) { return is_the_same_with_fusion(op, {dtype, cpu, strided}); });
    }
  }
}
TEST(OpTable, HoldsUnderAutocast) { expect_of_every_case(holds_under_autocast); }
TEST(OpTable, RaisesNoFalseAnomaly) { expect_of_every_case(raises_no_false_anomaly); }
TEST(OpTable, AccumulatesOverTwoBackwardPasses) { expect_of_every_case(accumulates_twice); }
TEST(OpTable, PassesGradcheck) { expect_of_every_case(passes_gradcheck); }
TEST(OpTable, PassesGradcheckAtAnyScale) { expect_of_every_case(passes_gradcheck_at_any_scale); }
TEST(OpTable, PassesSecondOrderGradcheckUnlessFused) { expect_of_every_case(passes_second_order); }

using OpTableOn = testing::TestWithParam<DType>;
INSTANTIATE_TEST_SUITE_P(cuda, OpTableOn, testing::ValuesIn(floating_dtypes),
                         [](const auto& instance) { return std::string(name(instance.param)); });

TEST_P(OpTableOn, MatchesCpu) {
  FG_SKIP_WITHOUT_CUDA();
  expect_of_every_case([](const OpCase& op) { return matches_cpu(op, GetParam()); });
}

// Most cases cost a run of the compiler, so by default each dtype takes a few, and other ones than the next dtype.
TEST_P(OpTableOn, IsTheSameWithFusion) {
  FG_SKIP_WITHOUT_CUDA();
  const int one_in = std::getenv("FLASHGRAD_TEST_THOROUGHLY") != nullptr ? 1 : 40;
  int index = static_cast<int>(GetParam());
  set_deterministic(true);
  expect_of_every_case([&](const OpCase& op) {
    return index++ % one_in == 0 ? is_the_same_with_fusion(op, {GetParam(), cuda}) : AssertionSuccess();
  });
  set_deterministic(false);
}

TEST(OpTable, ReplaysAsA_cuda_Graph) {
  FG_SKIP_WITHOUT_CUDA();
  const Fusion fusion(std::getenv("FLASHGRAD_TEST_THOROUGHLY") != nullptr);
  expect_of_every_case(replays_or_says_why_not);
}

Tensor sin_with_slope_times(double factor, const Tensor& x) {
  return custom_op(
      "sin", {x}, [&] { return sin(x); },
      [=](const Backward& pass) { return Tensors{pass.grad() * cos(pass.saved(0)) * factor}; });
}

TEST(OpTable, FailsAWrongGradient) {
  const OpCase right = {{OP(sin_with_slope_times(1, a)), .pytorch = "sin(a)"}, "[2,3]"};
  const OpCase wrong = {{OP(sin_with_slope_times(1.001, a)), .pytorch = "sin(a)"}, "[2,3]"};
  EXPECT_TRUE(passes_gradcheck(right));
  EXPECT_TRUE(matches_pytorch(right));
  EXPECT_FALSE(passes_gradcheck(wrong));
  EXPECT_FALSE(matches_pytorch(wrong));
}

// The functions that the headers in ops/ declare to return tensors, outside `detail`.
std::set<std::string> public_ops() {
  const std::regex declaration(R"(^(\S+ )?(Tensors?|ValuesAndIndices|AddNormResult|AttentionResult|auto) ([^ (]+)\()");
  std::set<std::string> ops;
  for (const auto& file : std::filesystem::directory_iterator(FLASHGRAD_SOURCES "/ops")) {
    if (file.path().extension() != ".h") continue;
    std::istringstream header(read_file(file));
    bool internal = false;
    for (std::string line; std::getline(header, line);) {
      internal = line.ends_with("detail {") || (internal && !line.starts_with("}  // namespace"));
      if (std::smatch match; !internal && std::regex_search(line, match, declaration)) ops.insert(match[3]);
    }
  }
  return ops;
}

bool calls(const std::vector<OpCase>& cases, const std::string& op) {
  return std::ranges::any_of(cases, [&](const OpCase& each) {
    const std::string code = std::string(" ") + each.row.code;
    const auto has = [&](const std::string& text) { return code.find(text) != std::string::npos; };
    if (op.starts_with("operator")) return has(op.substr(std::string("operator").size()));
    return has(" " + op + "(") || has("(" + op + "(") || has("{" + op + "(");
  });
}

TEST(OpTable, TestsAndTimesEveryPublicOp) {
  const std::set<std::string> ops = public_ops();
  EXPECT_TRUE(ops.contains("matmul") && ops.contains("gt") && ops.contains("topk") && !ops.contains("from_memory"));
  const std::vector<OpCase> tested = tested_cases(), timed = timed_cases();
  for (const std::string& op : ops) {
    EXPECT_TRUE(calls(tested, op)) << op << " has no row with .tested inputs in tests/ops/table/rows.cpp";
    EXPECT_TRUE(calls(timed, op)) << op << " has no row with .timed inputs in tests/ops/table/rows.cpp";
  }
}

}  // namespace
}  // namespace flashgrad::test

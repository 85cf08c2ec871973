// Whatever backward reads is what forward saw, or backward throws.
#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

/// Whether `gradient` gives `expected`. An Error counts, but not another value.
testing::AssertionResult true_or_refused(const std::function<Tensor()>& gradient, const Tensor& expected) try {
  return close(gradient(), expected, 1e-6);
} catch (const Error&) {
  return testing::AssertionSuccess();
}

FG_DEVICE_SUITE(SavedValues);

TEST_P(SavedValues, IncludeTheCopiesThatAutocastMakes) {
  const Tensor q = randn({1, 1, 4, 8}, on(float32, true));
  const Tensor kv = randn({1, 1, 4, 8}, on());
  const Autocast autocast(bfloat16);
  const Tensor expected = grad({sum(attention(q, kv, kv))}, {q})[0];
  const Tensor first = sum(attention(q, kv, kv));
  copy_(kv, randn(kv.shape(), on()));
  attention(q, kv, kv);
  EXPECT_TRUE(true_or_refused([&] { return grad({first}, {q})[0]; }, expected));
}

TEST_P(SavedValues, IncludeWhatACheckpointCaptures) {
  const Tensor x = ones({}, on(float32, true));
  Tensor c = full({}, 2, on());
  const auto scale = [&](const Tensors& in) { return Tensors{in[0] * c}; };
  const Tensor y = checkpoint(scale, {x})[0];
  fill_(c, 100);
  EXPECT_TRUE(true_or_refused([&] { return grad({y}, {x})[0]; }, full({}, 2)));

  Tensors chain = {x};
  for (const int factor : {2, 3}) {
    c = full({}, factor, on());
    chain = checkpoint(scale, chain);
  }
  EXPECT_TRUE(true_or_refused([&] { return grad(chain, {x})[0]; }, full({}, 6)));

  double number = 2;
  const Tensor z = checkpoint([&](const Tensors& in) { return Tensors{square(in[0] * number)}; }, {x})[0];
  number = 5;
  EXPECT_TRUE(true_or_refused([&] { return grad({z}, {x})[0]; }, full({}, 8)));
}

TEST(SavedSpans, AreSeenByAutocastAndByBackward) {
  const Tensor weight = zeros({1, 1});
  const std::span<float> kept = weight.span<float>();
  const Tensor x = ones({1, 1}, {.requires_grad = true});
  for (const float value : {1.F, 2.F, 3.F}) {
    const Autocast autocast(bfloat16);
    kept[0] = value;
    EXPECT_EQ(linear(x, weight).item(), value);
  }
  const Tensor y = sum(x * weight);
  kept[0] = 7;
  EXPECT_TRUE(true_or_refused([&] { return grad({y}, {x})[0]; }, full({1, 1}, 3)));
}

/// A few tensors, losses on them whose true gradients are taken at once, and random changes before the real backward.
class Scenario {
 public:
  Scenario(unsigned seed, Device device) : random_(seed), device_(device) {}

  /// Returns how many gradients were given.
  int play() {
    for (int event = 0; event < 8; ++event) pick(2) == 0 ? run_forward() : change_something();
    int given = 0;
    for (const auto& [loss, expected] : pending_) {
      const Autocast later_mode(pick(2) == 0 ? bfloat16 : float32);
      try {
        const Tensors actual = grad({loss}, {input_, weight_}, {.allow_unused = true});
        for (size_t i = 0; i < actual.size(); ++i) {
          if (expected[i].defined()) {
            EXPECT_TRUE(close(actual[i], expected[i], 1e-5));
          }
        }
        ++given;
      } catch (const Error& error) {
        EXPECT_TRUE(changed_) << "refused, although nothing has changed: " << error.what();
      }
    }
    return given;
  }

 private:
  size_t pick(size_t count) { return random_() % count; }
  Tensor fresh() { return randn({4, 4}, {.device = device_}, Generator(random_())); }

  Tensor apply(size_t op, const Tensor& x) const {
    const auto as_head = [](const Tensor& y) { return reshape(y, {1, 1, 4, 4}); };
    const auto bias = [&](const Expr& s, const Position& p) { return s * at(constant_, p.row, p.key); };
    // clang-format off
    switch (op) {
      case 0: return x * constant_;
      case 1: return linear(x, weight_);
      case 2: return matmul(x, constant_);
      case 3: return reshape(attention(as_head(x), keys_, keys_), {4, 4});
      case 4: return reshape(attention(as_head(x), as_head(x), as_head(x), {.score = bias}), {4, 4});
      case 5: return layer_norm(x, select(constant_, 0, 1));
      case 6: return feed_forward(x, weight_, constant_);
      case 7: return fuse([&](const Expr& y) { return tanh(y * at(constant_, 0, 0) * number_); })(x);
      case 8: return gather(x, 1, ids_);
      case 9: return embedding(select(ids_, 0, 0), x);
      case 10: return x * cross_entropy(x, select(ids_, 0, 0));
      case 11: return where(constant_ > 0, x, weight_) * x;
      case 12: return tanh(x * number_);
      default: return dropout(x, 0.5, training_) * x;
    }
    // clang-format on
  }

  void run_forward() {
    std::vector<size_t> ops(1 + pick(3));
    for (size_t& op : ops) op = pick(14);
    const auto function = [this, ops](const Tensors& in) {
      Tensor x = in[0];
      for (const size_t op : ops) x = apply(op, x);
      return Tensors{x};
    };
    const Autocast autocast(pick(2) == 0 ? bfloat16 : float32);
    const Generator::State draws = default_generator().state();
    const Tensors expected = grad({sum(square(function({input_})[0]))}, {input_, weight_}, {.allow_unused = true});
    default_generator().set_state(draws);
    pending_.emplace_back(sum(square((pick(2) == 0 ? checkpoint(function, {input_}) : function({input_}))[0])),
                          expected);
  }

  void change_something() {
    const NoGrad no_grad;
    const size_t change = pick(9);
    changed_ = changed_ || !pending_.empty();
    if (change == 0) copy_(constant_, fresh());
    if (change == 1) mul_(select(constant_, 0, 1), 3);
    if (change == 2) constant_ = fresh();
    if (change == 3) copy_(ids_, (ids_ + 1) % 4);
    if (change == 4) add_(input_, 1);
    if (change == 5) number_ += 0.5;
    if (change == 6) training_ = !training_;
    if (change == 7 && device_ == cpu) constant_.span<float>()[0] += 1;
    if (change == 8) {
      weight_.set_grad(fresh());
      optimizer_.step();
    }
  }

  std::mt19937 random_;
  Device device_;
  Tensor input_ = fresh().set_requires_grad();
  Tensor weight_ = fresh().set_requires_grad();
  Tensor constant_ = fresh();
  Tensor keys_ = reshape(constant_, {1, 1, 4, 4});
  Tensor ids_ = randint(0, 4, {4, 4}, {.device = device_}, Generator(random_()));
  double number_ = 0.75;
  bool training_ = true;
  nn::AdamW optimizer_{Tensors{weight_}, {.lr = 0.5}};
  std::vector<std::pair<Tensor, Tensors>> pending_;
  bool changed_ = false;
};

TEST_P(SavedValues, GiveTheTrueGradientOrAnErrorInRandomPrograms) {
  const unsigned seeds = device() == cpu ? (sanitized ? 200 : 2000) : 40;
  unsigned given = 0;
  for (unsigned seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    given += Scenario(seed, device()).play();
  }
  EXPECT_GT(given, seeds);  // or refusing everything would pass
}

}  // namespace
}  // namespace flashgrad::test

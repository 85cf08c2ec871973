// x[...], to read and to write.
#include <sstream>

#include "testing.h"

namespace flashgrad::test {
namespace {

// The readers of tests/fixtures/subscripts.txt, whose script says what it holds.
Shape read_sizes(std::istream& words) {
  int rank = 0;
  words >> rank;
  Shape shape = Shape::filled(rank, 0);
  for (int64_t& size : shape) words >> size;
  return shape;
}

Range::End read_end(std::istream& words) {
  std::string word;
  words >> word;
  return word == "n" ? Range::End(none) : std::stoi(word);
}

Index read_index(const std::string& kind, std::istream& words, Device device) {
  if (kind == "n") return none;
  if (kind == "e") return ellipsis;
  if (kind == "i") return *read_end(words).index;
  if (kind == "r") return Range{read_end(words), read_end(words), *read_end(words).index};
  const Shape shape = read_sizes(words);
  std::vector<int64_t> values(shape.numel());
  for (int64_t& value : values) words >> value;
  return tensor(values, shape, {kind == "m" ? boolean : int64, device});
}

int64_t weighted_sum(const Tensor& x) {
  return (x.flatten() * (arange(x.numel(), {.device = x.device()}) % 7 + 1)).sum().item<int64_t>();
}

void expect_as_pytorch(const std::string& line, Device device, bool strided) {
  std::istringstream parts(line);
  std::string part, kind;
  std::getline(parts, part, ';');
  std::istringstream words(part);
  const Shape shape = read_sizes(words);
  std::vector<Index> indices;
  while (std::getline(parts, part, ';')) {
    words = std::istringstream(part);
    words >> kind;
    if (kind != "=" && kind != "error") indices.push_back(read_index(kind, words, device));
  }

  Tensor x = arange(shape.numel(), {float64, device}).reshape(shape).detach();
  if (strided) x = x.transpose(0, -1).contiguous().transpose(0, -1);
  x.set_requires_grad();
  if (kind == "error") {
    // A GPU sees only the indices that it uses.
    bool is_empty = false;
    const auto refused = throws([&] { is_empty = x[indices].to_vector().empty(); }, {"index"});
    EXPECT_TRUE(refused || (is_empty && device == cuda)) << refused.message();
    return;
  }
  const Tensor chosen = x[indices];
  ASSERT_EQ(chosen.shape(), read_sizes(words));
  int64_t is_view = 0, read = 0, gradient = 0, written = 0;
  words >> is_view >> read >> gradient >> written;
  EXPECT_EQ(weighted_sum(chosen), read);
  const Tensor values = -arange(chosen.numel(), like(x)).reshape(chosen.shape());
  EXPECT_EQ(weighted_sum(grad({chosen}, {x}, {.grad_outputs = {values}})[0]), gradient);
  const NoGrad no_grad;
  x[indices] = values;
  EXPECT_EQ(weighted_sum(x), written);
  EXPECT_TRUE(is_view != 0 ? same(chosen, values) : testing::AssertionResult(weighted_sum(chosen) == read));
}

FG_DEVICE_SUITE(Subscripts);

TEST_P(Subscripts, MatchPyTorchOnRandomIndices) {
  std::istringstream lines(read_file(fixture("subscripts.txt")));
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    SCOPED_TRACE(line);
    expect_as_pytorch(line, device(), count % 2 == 1);
  }
  EXPECT_EQ(count, 600);
}

TEST_P(Subscripts, AssignNumbersAndBroadcastValuesInEveryDtype) {
  for (const DType dtype : {float64, float32, bfloat16, float16, int64, int32, uint16, uint8}) {
    const Tensor x = tensor({{1, 2, 3}, {4, 5, 6}}, on(dtype));
    x[x > 5] = 0;
    x[{0, -1}] = 9;
    x[{range(), tensor({0})}] = tensor({{{7}, {8}}}, on());  // an index may be on the CPU
    select(x, 1, 1) = 1;
    EXPECT_TRUE(same(x, tensor({{7, 1, 9}, {8, 1, 0}}))) << dtype;
  }
}

TEST_P(Subscripts, AssignFromTheTensorItself) {
  const Tensor x = arange(5, on());
  x[range(1, none)] = x[range(-1)];
  x[tensor({1, 0}, on(int32))] = x[range(3, 5)];
  x[2][none][tensor({0})] = 8;
  EXPECT_TRUE(same(x, tensor({3, 2, 8, 2, 3})));
  EXPECT_TRUE(same(x[{{0, 2}}], tensor({3, 8})) && same(x[{none, {-3}}], tensor({{8}})));

  const Tensor order = tensor({2, 0, 1}, on(int64));
  order[order] = arange(3, like(order));
  EXPECT_TRUE(same(order, tensor({1, 2, 0})));
}

TEST(SubscriptErrors, NeverLoseAWrite) {
  const Tensor x = zeros({3, 2}), y = ones({2, 2}), ids = tensor({0, 2});
  EXPECT_TRUE(throws([&] { copy_(index_select(x, 0, ids), y); }, {"temporary copy", "x[ids] = values"}));
  EXPECT_TRUE(throws([&] { fill_(gather(x, 0, zeros({1, 2}, {int64})), 1); }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { zero_(embedding(ids, x)); }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { add_(x[ids], y); }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { nn::init::ones_(x[x == 0]); }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { index_select(x, 0, ids) = y; }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { x[ids][0] = 1; }, {"one pair of brackets"}));
  EXPECT_TRUE(throws([&] { x[ids][ids / 2 > 0][0] = 1; }, {"one pair of brackets"}));
  EXPECT_TRUE(throws([&] { x.transpose().flatten() = 1; }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { x.transpose().flatten()[0] = 1; }, {"temporary copy"}));
  EXPECT_TRUE(throws([&] { x.grad() = {}; }, {"set_grad"}));
  EXPECT_TRUE(same(x, zeros({3, 2})));

  // A copy that has a name is a tensor like any other.
  const Tensor rows = x[ids];
  add_(rows, y);
  rows[0] = 5;
  EXPECT_TRUE(same(rows, tensor({{5, 5}, {1, 1}})) && same(x, zeros({3, 2})));
}

TEST(SubscriptErrors, NameWhatDoesNotFit) {
  const Tensor x = zeros({2, 3}), w = zeros({3}, {.requires_grad = true});
  EXPECT_TRUE(throws([&] { x[{0, 3}]; }, {"3 is out of range for dimension 1 of [2, 3]"}));
  EXPECT_TRUE(throws([&] { x[{none, range(), tensor({0, -4})}]; }, {"-4 is out of range for dimension 1 of [2, 3]"}));
  EXPECT_TRUE(throws([&] { x[{0, 0, 0}]; }, {"3 indices are too many", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { x[{ellipsis, ellipsis}]; }, {"one ellipsis"}));
  EXPECT_TRUE(throws([&] { x[w]; }, {"integers or bools", "float32"}));
  EXPECT_TRUE(throws([&] { x[w > 0]; }, {"the mask [3]", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { x[{tensor({0, 1}), tensor({0, 1, 2})}]; }, {"index", "[2]", "[3]"}));
  EXPECT_TRUE(throws([&] { x[range(none, none, -1)]; }, {"step", "flip"}));
  EXPECT_TRUE(throws([&] { x[0] = ones({2}); }, {"index assignment", "[2]", "[3]"}));
  EXPECT_TRUE(throws([&] { x[0] = w; }, {"no gradient", "stack"}));
  EXPECT_TRUE(throws([&] { x[0].expand({2, 3})[tensor({0})] = 1; }, {"share memory"}));
}

TEST(SubscriptErrors, LetBackwardSeeAnAssignment) {
  const Tensor x = ones({3}), w = ones({3}, {.requires_grad = true});
  const Tensor loss = (x * w).sum();
  x[tensor({1})] = 2;
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"changed in place"}));
}

TEST(Literals, NestAndTakeTheWidestKindOfNumber) {
  const Tensor x = tensor({{{1, 2.5}}, {{3, 4}}}, {.requires_grad = true});
  const auto [batch, rows, columns] = x.sizes<3>();
  EXPECT_EQ(Shape({batch, rows, columns}), Shape({2, 1, 2}));
  EXPECT_TRUE(x.requires_grad() && same_bits(x, tensor(std::vector<float>{1, 2.5, 3, 4}, {2, 1, 2})));
  EXPECT_TRUE(same_bits(tensor({{1}, {INT64_MAX}}), tensor(std::vector<int64_t>{1, INT64_MAX}, {2, 1})));
  EXPECT_TRUE(same_bits(tensor(true), full({}, true)) && same_bits(tensor({2.5}, {}), full({}, 2.5)));
  EXPECT_EQ(tensor({2.5}).shape(), Shape{1});
  EXPECT_TRUE(throws([] { tensor({{1, 2}, {3}}); }, {"rows", "[2]", "[1]"}));
  EXPECT_TRUE(throws([&] { x.sizes<2>(); }, {"sizes<2>", "[2, 1, 2]"}));
}

TEST(Methods, AreTheFreeFunctions) {
  const Tensor x = randn({2, 1, 3}, {.requires_grad = true});
  EXPECT_TRUE(same(x.squeeze(1).transpose().contiguous().unsqueeze(0).expand({2, -1, -1}).permute({1, 2, 0}).flatten(1),
                   flatten(permute(expand(unsqueeze(transpose(squeeze(x, 1)), 0), {2, -1, -1}), {1, 2, 0}), 1)));
  EXPECT_TRUE(same_bits(x.to(cpu).to(float64).clone().mean(-1, true), mean(to(x, float64), -1, true)));
  EXPECT_TRUE(same(x.detach().reshape({3, 2}).argmax(0), argmax(reshape(x, {3, 2}), 0)));
  x.sum({0, 2}).backward({.retain_graph = true});
  x.sum().backward();
  EXPECT_TRUE(same(x.grad(), full_like(x, 2)));
  EXPECT_EQ((std::ostringstream() << x.dtype() << ' ' << x.device()).str(), "float32 cpu");
}

}  // namespace
}  // namespace flashgrad::test

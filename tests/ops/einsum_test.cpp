#include <flashgrad/ops/einsum.h>

#include <sstream>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Einsum);

std::vector<std::string> fields_of(const std::string& text, char separator) {
  std::vector<std::string> fields;
  std::istringstream stream(text + separator);
  for (std::string field; std::getline(stream, field, separator);) fields.push_back(field);
  return fields;
}

std::vector<int64_t> integers_in(const std::string& text) {
  std::vector<int64_t> integers;
  std::istringstream stream(text);
  for (int64_t integer = 0; stream >> integer;) integers.push_back(integer);
  return integers;
}

// These two are as in einsum.py.
Tensor small_integers(const Shape& shape, size_t seed, Device device) {
  const Tensor position = arange(shape.numel(), {float64}) + 3 * seed;
  return to(reshape(position * (position + 5) % 23 - 10, shape), device);
}

int64_t exact_digest(const Tensor& x) {
  return sum(flatten(to(detach(x), cpu)) * (arange(x.numel()) % 101 + 1)).item<int64_t>();
}

TEST_P(Einsum, MatchesPyTorchOnRandomEquations) {
  std::istringstream lines(read_file(fixture("einsum.txt")));
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    if (emulated() && count % 5 != 0) continue;
    SCOPED_TRACE(line);
    const std::vector<std::string> fields = fields_of(line, '|');
    Tensors operands;
    for (const std::string& shape : fields_of(fields[1], ',')) {
      operands.push_back(small_integers(integers_in(shape), operands.size(), device()).set_requires_grad());
    }
    const Tensor output = einsum(fields[0], operands);
    ASSERT_EQ(output.shape(), Shape(integers_in(fields[2])));
    std::vector<int64_t> digests = {exact_digest(output)};
    const Tensor incoming = small_integers(output.shape(), operands.size(), device());
    for (const Tensor& gradient : grad({output}, operands, {.grad_outputs = {incoming}})) {
      digests.push_back(exact_digest(gradient));
    }
    EXPECT_EQ(digests, integers_in(fields[3]));
  }
  EXPECT_EQ(count, 300);
}

/// The most bytes that `einsum` holds at once, beyond its operands.
int64_t peak_bytes(const char* equation, const Tensors& operands) {
  const auto before = memory_stats(cpu).used_bytes;
  reset_peak_memory(cpu);
  einsum(equation, operands);
  return memory_stats(cpu).peak_bytes - before;
}

TEST(EinsumMemory, CopiesNoOperandThatAMatmulCanReadInPlace) {
  const Tensor x = ones({16, 64, 32}), weight = ones({2, 64});
  const int64_t copy = x.numel() * 4;
  EXPECT_LT(peak_bytes("bcp,oc->bop", {x, weight}), copy / 4);
  EXPECT_LT(peak_bytes("bpc,oc->pbo", {transpose(x), weight}), copy / 4);
  EXPECT_LT(peak_bytes("ajk,bjk->ba", {x, x}), copy / 4);
  EXPECT_LT(peak_bytes("akj,bkj->ab", {transpose(x), transpose(x)}), copy / 4);
  EXPECT_EQ(peak_bytes("bii->ib", {narrow(x, 1, 0, 32)}), 0);
}

TEST(EinsumMemory, AvoidsLargePartialResults) {
  const Tensor tall = ones({512, 2}), flat = ones({2, 512}), line = ones({512});
  const int64_t square = 512 * 512 * 4;
  EXPECT_LT(peak_bytes("ij,jk,kl->il", {tall, flat, tall}), square / 16);
  EXPECT_LT(peak_bytes("i,k,ij,jk->", {line, line, tall, flat}), square / 16);
}

TEST(EinsumDtypes, PromoteAndFollowAutocast) {
  const Tensor counts = arange(3), x = ones({2, 3});
  EXPECT_TRUE(same_bits(einsum("i,j", counts, counts), unsqueeze(counts, 1) * counts));
  EXPECT_TRUE(same_bits(einsum("ij,j", x, counts), full({2}, 3.0)));
  EXPECT_TRUE(same_bits(einsum("ij,j->ij", x, counts > 0), x * (counts > 0)));
  const Autocast autocast(bfloat16);
  for (const char* equation : {"ij,kj", "ij,ij->i", "ij,ij->ij", "ij,kl->i"}) {
    EXPECT_EQ(einsum(equation, x, to(x, bfloat16)).dtype(), bfloat16) << equation;
  }
}

TEST(EinsumErrors, NameTheCause) {
  const Tensor x = ones({2, 3}), five = ones({2, 2, 2, 2, 2});
  const auto refuses = [](const char* equation, const Tensors& operands, const char* cause) {
    EXPECT_TRUE(throws([&] { einsum(equation, operands); }, {"einsum:", cause})) << equation;
  };
  refuses("ij,jk", {x}, "is for 2 operands, not 1");
  refuses("", {}, "not 0");
  refuses("ijk", {x}, "has 3 letters, but operand 0 is [2, 3]");
  refuses("ij,...ijk", {x, x}, "has 3 letters, but operand 1 is [2, 3]");
  refuses("i1", {x}, "has \"1\" where it needs a letter");
  refuses("..i", {x}, "has \"..i\" where");
  refuses("ij-ji", {x}, "has \"-ji\" where");
  refuses("ij->i->j", {x}, "has \"->j\" where");
  refuses("...i...", {x}, "more than one");
  refuses("ii", {x}, "repeats i in operand 0");
  refuses("ij,jk", {x, x}, "j has the size 2 in operand 1, which is [2, 3], but 3");
  refuses("...,...", {x, transpose(x)}, "a dimension of \"...\" has the size 3");
  refuses("ij->ik", {x}, "has k, which no operand has");
  refuses("ij->ii", {x}, "has i twice");
  refuses("abcde,fghij", {five, five}, "has 10 dimensions");
  refuses("i,i", {arange(3), arange(3)}, "floating dtype, not int64");
}

}  // namespace
}  // namespace flashgrad::test

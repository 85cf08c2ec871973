// Turns the table's descriptions of inputs into tensors.
#include <cmath>
#include <numeric>
#include <random>
#include <sstream>

#include "table.h"

namespace flashgrad::test {
namespace {

// The standard fixes this engine's numbers, but not those of its distributions or of std::shuffle.
using Engine = std::minstd_rand;

// Draws the numbers below 256 without replacement, and starts again when they run out.
class ShuffledBytes {
 public:
  ShuffledBytes() { std::iota(bytes_.begin(), bytes_.end(), 0); }

  int next() {
    if (left_ == 0) left_ = bytes_.size();
    std::swap(bytes_[engine_() % left_], bytes_[left_ - 1]);
    return bytes_[--left_];
  }

 private:
  Engine engine_{1};
  std::array<int, 256> bytes_{};
  size_t left_ = 0;
};

double element(const std::string& kind, int byte, size_t position) {
  constexpr std::array ties = {-1.0, 0.0, 0.5, 1.0};
  constexpr std::array extreme = {0.0, 1024.0, -96.0, 0x1p-20, 32.0, -1.0, -1024.0, 96.0, -0x1p-20, -32.0, 1.0, 2.5};
  constexpr std::array nonfinite = {-HUGE_VAL, 0.5, HUGE_VAL, 0.0, double{NAN}, -2.0, -HUGE_VAL};
  if (kind.empty() || kind == "fixed" || kind == "transposed") return (2 * byte - 255) / 128.0;
  if (kind == "positive") return (byte | 1) / 128.0;
  if (kind == "unit") return (byte | 1) / 256.0;
  if (kind == "ties") return ties[byte % ties.size()];
  if (kind == "extreme") return extreme[position % extreme.size()];
  if (kind == "nonfinite") return nonfinite[position % nonfinite.size()];
  if (kind == "int") return byte % 18 < 9 ? byte % 18 - 9 : byte % 18 - 8;
  if (kind == "mask") return byte % 2;
  if (kind.starts_with("below")) return byte % std::stoi(kind.substr(5));
  throw Error("the op table has an unknown kind of input: " + kind);
}

struct InputSpec {
  std::string kind;
  Shape shape;
};

std::vector<InputSpec> parse_inputs(const std::string& inputs) {
  std::vector<InputSpec> specs;
  std::istringstream words(inputs);
  for (std::string word; words >> word;) {
    const size_t bracket = word.find('[');
    specs.push_back({word.substr(0, bracket)});
    std::istringstream sizes(word.substr(bracket + 1));
    for (int64_t size = 0; sizes >> size; sizes.ignore()) specs.back().shape.push_back(size);
  }
  return specs;
}

Tensor exact_input(const std::string& kind, const Shape& shape, ShuffledBytes& bytes) {
  std::vector<double> values(shape.numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = element(kind, bytes.next(), i);
  if (kind == "mask") return tensor(values, shape, {boolean});
  if (kind == "int" || kind.starts_with("below")) return tensor(values, shape, {int64});
  return tensor(values, shape, {.requires_grad = kind != "fixed" && kind != "nonfinite"});
}

// As in bench/peers/ops.py.
Tensor random_input(const std::string& kind, const Shape& shape, const TensorOptions& options) {
  if (kind.empty()) return randn(shape, options).set_requires_grad();
  if (kind == "positive") return (rand(shape, options) + 0.5).set_requires_grad();
  if (kind == "unit") return rand(shape, options).set_requires_grad();
  if (kind == "fixed") return randn(shape, options);
  if (kind == "transposed") return transpose(contiguous(transpose(randn(shape, options)))).set_requires_grad();
  if (kind.starts_with("below")) return randint(0, std::stoi(kind.substr(5)), shape, options);
  if (kind == "mask") return rand(shape, options) < 0.5;
  throw Error("the op table cannot time this kind of input: " + kind);
}

std::vector<OpCase> cases_of(const char* OpRow::*inputs) {
  std::vector<OpCase> cases;
  for (const OpRow& row : op_rows()) {
    std::istringstream sets(row.*inputs);
    for (std::string set; std::getline(sets >> std::ws, set, '|');) {
      cases.push_back({row, set.substr(0, set.find_last_not_of(' ') + 1)});
    }
  }
  return cases;
}

}  // namespace

std::string OpCase::pytorch() const {
  if (row.pytorch != nullptr) return row.pytorch;
  std::string expression = row.code;
  std::replace(expression.begin(), expression.end(), '{', '[');
  std::replace(expression.begin(), expression.end(), '}', ']');
  return expression;
}

const Tensors& OpCase::values() const {
  static std::map<std::string, Tensors> made;
  const auto [entry, is_new] = made.try_emplace(inputs);
  if (is_new) {
    ShuffledBytes bytes;
    for (const auto& [kind, shape] : parse_inputs(inputs)) entry->second.push_back(exact_input(kind, shape, bytes));
  }
  return entry->second;
}

Tensors OpCase::random_values(Device device) const {
  Tensors values;
  for (const auto& [kind, shape] : parse_inputs(inputs))
    values.push_back(random_input(kind, shape, {.device = device}));
  return values;
}

bool OpCase::large() const {
  return std::any_of(values().begin(), values().end(), [](Input x) { return x.numel() > 256; });
}

bool OpCase::smooth() const {
  const auto has = [&](const char* kind) { return inputs.find(kind) != std::string::npos; };
  return !has("ties") && !has("extreme") && !has("nonfinite");
}

Tensor OpCase::operator()(Tensors arguments) const {
  arguments.resize(4);
  return row.function(arguments[0], arguments[1], arguments[2], arguments[3]);
}

std::vector<OpCase> tested_cases() { return cases_of(&OpRow::tested); }
std::vector<OpCase> timed_cases() { return cases_of(&OpRow::timed); }

}  // namespace flashgrad::test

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

// Deals the numbers below 256 in a random order, and shuffles again when they run out.
class Deck {
 public:
  Deck() { std::iota(cards_.begin(), cards_.end(), 0); }

  int deal() {
    if (left_ == 0) left_ = cards_.size();
    std::swap(cards_[engine_() % left_], cards_[left_ - 1]);
    return cards_[--left_];
  }

 private:
  Engine engine_{1};
  std::array<int, 256> cards_{};
  size_t left_ = 0;
};

double element(const std::string& kind, int card, size_t position) {
  constexpr std::array ties = {-1.0, 0.0, 0.5, 1.0};
  constexpr std::array extreme = {0.0, 1024.0, -96.0, 0x1p-20, 32.0, -1.0, -1024.0, 96.0, -0x1p-20, -32.0, 1.0, 2.5};
  constexpr std::array nonfinite = {-HUGE_VAL, 0.5, HUGE_VAL, 0.0, double{NAN}, -2.0, -HUGE_VAL};
  if (kind.empty() || kind == "fixed") return (2 * card - 255) / 128.0;
  if (kind == "positive") return (card | 1) / 128.0;
  if (kind == "unit") return (card | 1) / 256.0;
  if (kind == "ties") return ties[card % ties.size()];
  if (kind == "extreme") return extreme[position % extreme.size()];
  if (kind == "nonfinite") return nonfinite[position % nonfinite.size()];
  if (kind == "int") return card % 18 < 9 ? card % 18 - 9 : card % 18 - 8;
  if (kind == "mask") return card % 2;
  if (kind.starts_with("below")) return card % std::stoi(kind.substr(5));
  throw Error("the op table has an unknown kind of input: " + kind);
}

Tensor make_input(const std::string& description, Deck& deck) {
  const size_t bracket = description.find('[');
  const std::string kind = description.substr(0, bracket);
  Shape shape;
  std::istringstream sizes(description.substr(bracket + 1));
  for (int64_t size = 0; sizes >> size; sizes.ignore()) shape.push_back(size);

  std::vector<double> values(shape.numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = element(kind, deck.deal(), i);
  if (kind == "mask") return tensor(values, shape, {boolean});
  if (kind == "int" || kind.starts_with("below")) return tensor(values, shape, {int64});
  return tensor(values, shape, {.requires_grad = kind != "fixed" && kind != "nonfinite"});
}

}  // namespace

std::string OpCase::fixture_name() const {
  std::string expression = row.pytorch;
  if (expression.empty()) {
    expression = row.code;
    std::replace(expression.begin(), expression.end(), '{', '[');
    std::replace(expression.begin(), expression.end(), '}', ']');
  }
  return expression + " on " + inputs;
}

const Tensors& OpCase::values() const {
  static std::map<std::string, Tensors> made;
  const auto [entry, is_new] = made.try_emplace(inputs);
  if (is_new) {
    Deck deck;
    std::istringstream words(inputs);
    for (std::string word; words >> word;) entry->second.push_back(make_input(word, deck));
  }
  return entry->second;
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

std::vector<OpCase> cases_of(std::span<const OpRow> rows) {
  std::vector<OpCase> cases;
  for (const OpRow& row : rows) {
    std::istringstream sets(row.inputs);
    for (std::string set; std::getline(sets >> std::ws, set, '|');) {
      cases.push_back({row, set.substr(0, set.find_last_not_of(' ') + 1)});
    }
  }
  return cases;
}

}  // namespace flashgrad::test

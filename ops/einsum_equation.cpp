#include "einsum_equation.h"

#include "../kernels/check.h"

namespace flashgrad::detail {
namespace {

constexpr std::string_view ellipsis = "...";
constexpr std::string_view ellipsis_labels = "76543210";
static_assert(ellipsis_labels.size() == Shape::max_rank);

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// One operand's part of an equation, or the output's.
struct Subscripts {
  Labels letters;
  size_t ellipsis_at = Labels::npos;

  Subscripts(std::string_view text, std::string_view term) {
    for (size_t i = 0; i < term.size(); ++i) {
      if (term.substr(i).starts_with(ellipsis)) {
        check(!has_ellipsis(), R"(einsum: "{}" has more than one "..." in "{}")", text, term);
        ellipsis_at = letters.size();
        i += ellipsis.size() - 1;
      } else if (term[i] != ' ') {
        check(is_letter(term[i]), R"(einsum: "{}" has "{}" where it needs a letter or "...")", text, term.substr(i));
        letters += term[i];
      }
    }
  }

  bool has_ellipsis() const { return ellipsis_at != Labels::npos; }
  /// With `rank` dimensions for "...".
  Labels labels(size_t rank) const {
    return has_ellipsis() ? Labels(letters).insert(ellipsis_at, ellipsis_labels.substr(Shape::max_rank - rank))
                          : letters;
  }
};

}  // namespace

Equation::Equation(std::string_view text, const Tensors& operands) {
  sizes_.fill(1);
  const size_t arrow = text.find("->");
  std::string_view terms = text.substr(0, arrow);
  const auto count = std::ranges::count(terms, ',') + 1;
  check(count == std::ssize(operands), R"(einsum: "{}" is for {} operands, not {})", text, count, operands.size());
  Labels all;
  for (const Tensor& x : operands) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(term.size() + 1, terms.size()));
    add_input(text, term, x.shape());
    all += inputs.back();
  }

  const auto ellipsis_rank = std::ranges::count_if(ellipsis_labels, [&](char label) { return has_label(all, label); });
  if (arrow == std::string_view::npos) {
    std::ranges::sort(all);
    output = ellipsis_labels.substr(Shape::max_rank - ellipsis_rank);
    for (const char label : all) {
      if (is_letter(label) && all.find(label) == all.rfind(label)) output += label;
    }
  } else {
    output = Subscripts(text, text.substr(arrow + 2)).labels(ellipsis_rank);
    for (const char label : output) {
      check(has_label(all, label), R"(einsum: the output of "{}" has {}, which no operand has)", text, label);
      check(output.find(label) == output.rfind(label), R"(einsum: the output of "{}" has {} twice)", text, label);
    }
  }
  check(output.size() <= Shape::max_rank, R"(einsum: the output of "{}" has {} dimensions, and the limit is {})", text,
        output.size(), Shape::max_rank);
}

void Equation::add_input(std::string_view text, std::string_view term, const Shape& shape) {
  const Subscripts subscripts(text, term);
  const auto spare = shape.size() - std::ssize(subscripts.letters);
  check(subscripts.has_ellipsis() ? spare >= 0 : spare == 0,
        R"(einsum: "{}" in "{}" has {} letters, but operand {} is {})", term, text, subscripts.letters.size(),
        inputs.size(), shape);
  Labels labels = subscripts.labels(spare);
  for (int d = 0; d < shape.size(); ++d) {
    const char label = labels[d];
    check(shape[d] == shape[static_cast<int>(labels.find(label))],
          R"(einsum: "{}" repeats {} in operand {}, whose sizes for it differ: {})", text, label, inputs.size(), shape);
    int64_t& size = sizes_[static_cast<unsigned char>(label)];
    check(size == shape[d] || size == 1 || shape[d] == 1,
          R"(einsum: in "{}", {} has the size {} in operand {}, which is {}, but {} in an earlier one)", text,
          is_letter(label) ? std::string_view(&label, 1) : R"(a dimension of "...")", shape[d], inputs.size(), shape,
          size);
    if (size == 1) size = shape[d];
  }
  inputs.push_back(std::move(labels));
}

Shape Equation::shape_of(const Labels& labels) const {
  Shape shape;
  for (const unsigned char label : labels) shape.push_back(sizes_[label]);
  return shape;
}

double Equation::count_of(const Labels& labels) const {
  double count = 1;
  for (const unsigned char label : labels) count *= static_cast<double>(sizes_[label]);
  return count;
}

}  // namespace flashgrad::detail

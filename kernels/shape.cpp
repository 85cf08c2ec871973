#include "shape.h"

#include <ostream>

#include "check.h"

namespace flashgrad {

Shape Shape::filled(int rank, int64_t value) {
  Shape shape;
  for (int i = 0; i < rank; ++i) shape.push_back(value);
  return shape;
}

void Shape::insert(int at, int64_t value) {
  detail::check(rank_ < max_rank, "a tensor has at most {} dimensions, and {} cannot take another", max_rank, *this);
  for (int i = rank_++; i > at; --i) values_[i] = values_[i - 1];
  values_[at] = value;
}

void Shape::erase(int at) {
  std::copy(begin() + at + 1, end(), begin() + at);
  --rank_;
}

Shape Shape::sub(int first, int last) const {
  Shape part;
  for (int i = first; i < last; ++i) part.push_back(values_[i]);
  return part;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (int i = 0; i < shape.size(); ++i) text += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

}  // namespace flashgrad

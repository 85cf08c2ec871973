#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace flashgrad {

/// Sizes or strides of up to eight dimensions, stored inline.
class Shape {
 public:
  static constexpr int max_rank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }
  Shape(const std::vector<int64_t>& values) {
    for (const int64_t value : values) push_back(value);
  }
  static Shape filled(int rank, int64_t value);

  int size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  int64_t& operator[](int i) { return values_[i]; }
  int64_t operator[](int i) const { return values_[i]; }
  int64_t& back() { return values_[rank_ - 1]; }
  int64_t back() const { return values_[rank_ - 1]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return values_.data() + rank_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }

  void push_back(int64_t value) { insert(rank_, value); }
  void insert(int at, int64_t value);
  void erase(int at);
  /// The entries from `first` up to but not including `last`.
  Shape sub(int first, int last) const;

  /// The product of the entries.
  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t value : *this) product *= value;
    return product;
  }

  friend bool operator==(const Shape& a, const Shape& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

 private:
  std::array<int64_t, max_rank> values_{};
  int rank_ = 0;
};

/// As in "[8, 32]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace flashgrad

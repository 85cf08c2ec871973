#pragma once

#include <array>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "../kernels/device.h"
#include "../kernels/dtype.h"
#include "../kernels/error.h"
#include "../kernels/number.h"
#include "dims.h"

// In C++20, x[i, j] means x[j]. The language has deprecated that, and here it would be a silently wrong result.
#ifdef __clang__
#pragma clang diagnostic error "-Wdeprecated-comma-subscript"
#else
#pragma GCC diagnostic error "-Wcomma-subscript"
#endif

namespace flashgrad {

struct BackwardOptions;
class Indices;

namespace detail {
struct TensorImpl;

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return boolean;
  } else if constexpr (std::is_floating_point_v<T> && sizeof(T) <= 8) {
    return sizeof(T) == 4 ? float32 : float64;
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4) {
    return sizeof(T) == 4 ? int32 : int64;
  } else {
    static_assert(std::is_same_v<T, uint8_t> || std::is_same_v<T, uint16_t>,
                  "an element is a bool, uint8_t, uint16_t, int32_t, int64_t, float or double");
    return sizeof(T) == 1 ? uint8 : uint16;
  }
}
}  // namespace detail

/// A handle to an n-dimensional array. Copying the handle shares the values and the gradient; `clone` copies them. A
/// tensor has up to 8 dimensions.
///
/// There is no separate variable type, and nothing is traced. Views and conversions are ops, so none of them cuts the
/// autograd graph by accident.
class Tensor {
 public:
  /// An undefined tensor, which plays the part of Python's None.
  Tensor() = default;
  Tensor(const Tensor& other) : impl_(other.impl_) {}
  Tensor(Tensor&& other) noexcept : impl_(std::move(other.impl_)) {}
  ~Tensor() = default;
  /// Points this handle to another tensor. A tensor that is assigned to a module's parameter becomes that parameter.
  Tensor& operator=(Tensor other) & {
    if (role_ != Role::handle) other = as_replacement(std::move(other));
    impl_ = std::move(other.impl_);
    return *this;
  }

  bool defined() const { return impl_ != nullptr; }

  const Shape& shape() const;
  /// In elements.
  const Shape& strides() const;
  int dim() const { return shape().size(); }
  /// A negative `dim` counts from the end, here and in every op.
  int64_t size(int dim) const;
  /// For `auto [batch, time] = x.sizes<2>()`. It throws unless there are that many dimensions.
  template <int Rank>
  std::array<int64_t, Rank> sizes() const {
    std::array<int64_t, Rank> all{};
    std::copy_n(shape_of_rank(Rank).begin(), Rank, all.begin());
    return all;
  }
  int64_t numel() const { return shape().numel(); }
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  /// Whether both are handles to one tensor, as tied parameters are.
  bool is(const Tensor& other) const { return impl_ == other.impl_; }

  bool requires_grad() const;
  /// True unless an op recorded how to differentiate this tensor. Only a leaf collects a gradient.
  bool is_leaf() const;
  const Tensor& set_requires_grad(bool required = true) const;
  /// Undefined until a backward pass has reached this leaf.
  Tensor grad() const;
  void set_grad(const Tensor& grad) const;

  /// The only element, converted to T. Like `to_vector`, it waits for a GPU.
  template <class T = double>
  T item() const {
    T value{};
    read("item", &value, detail::dtype_of<T>(), 1);
    return value;
  }
  /// The elements in row-major order, converted to T.
  template <class T = float>
  std::vector<T> to_vector() const {
    if constexpr (std::is_same_v<T, bool>) {
      const std::vector<double> values = to_vector<double>();
      return {values.begin(), values.end()};
    } else {
      std::vector<T> values(numel());
      copy_to(std::span<T>(values));
      return values;
    }
  }
  template <class T>
  void copy_to(std::span<T> values) const {
    read("copy_to", values.data(), detail::dtype_of<T>(), static_cast<int64_t>(values.size()));
  }
  /// The memory of a contiguous CPU tensor of T's dtype. A writable span may be kept and written at any time. So once
  /// one has been handed out, backward hashes the tensor to check that it is unchanged, and Autocast converts it at
  /// each use. Ask for `const T` to avoid those costs.
  template <class T>
  std::span<T> span() const {
    void* data = host_data(detail::dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>);
    return {static_cast<T*>(data), static_cast<size_t>(numel())};
  }

  // The members from here on call the free functions of the same names. They are defined in ops/, so no layer below
  // ops/ may call them.

  /// PyTorch's indexing, as in x[0], x[ids], x[mask] and x[{range(), range(1, -1), none}]: see ops/subscript.h.
  Tensor operator[](const Indices& indices) const&;
  Tensor operator[](const Indices& indices) &&;
  /// Writes in place to a part of another tensor, as in x[0] = y, x[ids] = y or x[mask] = 0. It has no gradient, and
  /// where indices repeat, the last wins. It returns nothing, because a chain of assignments would read a stale copy.
  // NOLINTBEGIN(misc-unconventional-assign-operator,bugprone-unhandled-self-assignment)
  void operator=(const Tensor& values) &&;
  template <detail::Scalar T>
  void operator=(T value) && {
    assign_number(value);
  }
  // NOLINTEND(misc-unconventional-assign-operator,bugprone-unhandled-self-assignment)

  [[nodiscard]] Tensor reshape(const Shape& shape) const;
  [[nodiscard]] Tensor flatten(Dim first = 0, Dim last = -1) const;
  [[nodiscard]] Tensor unsqueeze(Dim dim) const;
  [[nodiscard]] Tensor squeeze(const Dims& dims = {}) const;
  [[nodiscard]] Tensor transpose(Dim first = -2, Dim second = -1) const;
  [[nodiscard]] Tensor permute(const Dims& order) const;
  [[nodiscard]] Tensor expand(const Shape& shape) const;
  [[nodiscard]] Tensor contiguous() const;
  [[nodiscard]] Tensor clone() const;
  [[nodiscard]] Tensor detach() const;
  [[nodiscard]] Tensor to(DType dtype) const;
  [[nodiscard]] Tensor to(Device device) const;
  [[nodiscard]] Tensor sum(const Dims& dims = {}, KeepDim keepdim = false) const;
  [[nodiscard]] Tensor mean(const Dims& dims = {}, KeepDim keepdim = false) const;
  [[nodiscard]] Tensor argmax(std::optional<Dim> dim = {}, KeepDim keepdim = false) const;
  void backward() const;
  void backward(const BackwardOptions& options) const;

  // For the library's own use.
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  detail::TensorImpl& impl() const;
  const std::shared_ptr<detail::TensorImpl>& shared_impl() const { return impl_; }
  /// Marks the one handle that a module holds as its parameter or buffer. Copies of that handle do not inherit the
  /// role.
  enum class Role : unsigned char { handle, parameter, buffer };
  void set_role(Role role) { role_ = role; }

 private:
  Tensor as_replacement(Tensor value) const;
  const Shape& shape_of_rank(int rank) const;
  void assign_number(Number value);
  void read(const char* op, void* values, DType dtype, int64_t count) const;
  void* host_data(DType dtype, bool writable) const;

  std::shared_ptr<detail::TensorImpl> impl_;
  Role role_ = Role::handle;
};

/// Prints the values, shortened if there are many, then the shape, dtype and device.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const std::vector<Tensor>& tensors);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace flashgrad

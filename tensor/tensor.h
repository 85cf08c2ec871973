#pragma once

#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "../kernels/device.h"
#include "../kernels/dtype.h"
#include "../kernels/error.h"
#include "../kernels/shape.h"

namespace flashgrad {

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

/// A handle to an n-dimensional array. Copying the handle shares the values and the gradient; `clone` copies them.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  [[deprecated("this changes only a temporary handle: write copy_(view, values), or x.set_grad(gradient)")]] Tensor&
  operator=(const Tensor& other) && {  // NOLINT(bugprone-unhandled-self-assignment)
    impl_ = other.impl_;
    return *this;
  }

  bool defined() const { return impl_ != nullptr; }

  const Shape& shape() const;
  /// In elements.
  const Shape& strides() const;
  int dim() const { return shape().size(); }
  /// A negative `dim` counts from the end, here and in every op.
  int64_t size(int dim) const;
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
  /// The memory of a contiguous CPU tensor of T's dtype. A span of non-const T may be kept and written at any
  /// time. So from then on, backward reads the tensor once more to see that it is unchanged, and Autocast converts it
  /// for each use.
  template <class T>
  std::span<T> span() const {
    void* data = host_data(detail::dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>);
    return {static_cast<T*>(data), static_cast<size_t>(numel())};
  }

  // For the library's own use.
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  detail::TensorImpl& impl() const;
  const std::shared_ptr<detail::TensorImpl>& shared_impl() const { return impl_; }

 private:
  void read(const char* op, void* values, DType dtype, int64_t count) const;
  void* host_data(DType dtype, bool writable) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// Prints the values, shortened if there are many, then the shape, dtype and device.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace flashgrad

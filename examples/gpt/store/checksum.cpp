#include "checksum.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>
#include <zlib.h>

namespace flashgrad::gpt::detail {
namespace {

template <class T>
uLong extend_crc(uLong crc, std::span<const T> values) {
  return values.empty() ? crc : crc32_z(crc, reinterpret_cast<const Bytef*>(values.data()), values.size_bytes());
}

template <class T>
uLong extend_crc_as(uLong crc, const Tensor& tensor) {
  // In pieces, so that a large tensor of another dtype is never held twice.
  constexpr int64_t piece = 1 << 20;
  const Tensor all = reshape(tensor, {tensor.numel()});
  for (int64_t first = 0; first < all.numel(); first += piece) {
    const Tensor on_host =
        contiguous(to(to(slice(all, 0, first, first + piece), cpu), flashgrad::detail::dtype_of<T>()));
    crc = extend_crc(crc, on_host.span<const T>());
  }
  return crc;
}

}  // namespace

std::string checksum(const StateDict& tensors) {
  const NoGrad no_grad;
  uLong crc = 0;
  for (const auto& [name, tensor] : tensors) {
    crc = extend_crc(crc, std::span(name));
    if (!tensor.defined()) continue;
    crc = tensor.dtype() == float64     ? extend_crc_as<double>(crc, tensor)
          : is_floating(tensor.dtype()) ? extend_crc_as<float>(crc, tensor)
                                        : extend_crc_as<int64_t>(crc, tensor);
  }
  return fmt::format("{:08x}", crc);
}

}  // namespace flashgrad::gpt::detail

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
  const Tensor on_host = contiguous(to(to(tensor, cpu), flashgrad::detail::dtype_of<T>()));
  return extend_crc(crc, on_host.span<const T>());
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

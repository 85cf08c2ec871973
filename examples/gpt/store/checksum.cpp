#include "checksum.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>
#include <zlib.h>

namespace flashgrad::gpt::detail {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr const char* seal_key = "metadata_crc32";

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

std::string checksum_of_metadata(const Metadata& metadata) {
  uLong crc = 0;
  for (const auto& [key, value] : metadata) {
    if (key == seal_key) continue;
    // Each with the zero byte that ends it.
    for (const std::string* text : {&key, &value}) crc = extend_crc(crc, std::span(text->c_str(), text->size() + 1));
  }
  return fmt::format("{:08x}", crc);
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

void seal_metadata(Metadata& metadata) { metadata[seal_key] = checksum_of_metadata(metadata); }

void check_metadata(const Metadata& metadata) {
  if (metadata.contains(seal_key) && metadata.at(seal_key) == checksum_of_metadata(metadata)) return;
  throw Error("it is damaged: its metadata does not match its checksum");
}

}  // namespace flashgrad::gpt::detail

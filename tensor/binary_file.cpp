#include "binary_file.h"

#include <cerrno>

namespace flashgrad::detail {

Tensor piece_of(const Tensor& x, int64_t first) {
  return alias(x, {std::min(piece_elements, x.numel() - first)}, {1}, first);
}

bool is_storable(const Shape& shape) {
  int64_t extent = 1;
  for (const int64_t size : shape) {
    if (size > max_stored_elements / extent) return false;
    extent *= std::max<int64_t>(size, 1);
  }
  return true;
}

void write_elements(AtomicFile& file, const Tensor& tensor, DType dtype) {
  const Tensor x = dense(tensor);
  const bool is_direct = x.device() == Device::cpu && x.dtype() == dtype;
  for (int64_t first = 0; first < x.numel(); first += piece_elements) {
    const Tensor piece = is_direct ? piece_of(x, first) : copy_of(piece_of(x, first), dtype, Device::cpu);
    const View view = view_of(piece);
    file.write({static_cast<const char*>(view.data), static_cast<size_t>(view.bytes())});
  }
}

InputFile::InputFile(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_file = is_regular_file(path, error);
  check(is_file, "{}", error ? error.message() : "it is not a regular file");
  open(path, std::ios::binary | std::ios::ate);
  if (!is_open()) detail::fail("{}", std::generic_category().message(errno));
  // The size comes from the open file, since a trainer may put another under its name at any moment.
  total_bytes = tellg();
  seekg(0);
}

void InputFile::read_bytes(void* bytes, int64_t count) {
  check(!read(static_cast<char*>(bytes), count).fail(), "it is cut short");
}

void InputFile::read_elements(const Tensor& x) {
  const View view = view_of(x);
  char* bytes = static_cast<char*>(view.data);
  read_bytes(bytes, static_cast<int64_t>(view.bytes()));
  // To C++, a bool with any other bits is undefined.
  const auto is_set = [](char byte) { return byte != 0; };
  if (x.dtype() == boolean) std::replace_if(bytes, bytes + x.numel(), is_set, 1);
}

}  // namespace flashgrad::detail

#include "containers.h"

#include "../kernels/check.h"

namespace flashgrad {

size_t detail::checked_position(const char* container, int64_t index, int64_t size) {
  check(index >= -size && index < size, "{}: there is no layer {} among {}", container, index, size);
  return index < 0 ? index + size : index;
}

nn::Sequential::Entry& nn::Sequential::module_at(int index) {
  Entry& entry = layers_[detail::checked_position("Sequential", index, size())];
  detail::check(entry.module != nullptr, "replace: layer {} is a plain function, and not a module", index);
  return entry;
}

}  // namespace flashgrad

#include "containers.h"

#include "../kernels/check.h"

namespace flashgrad::nn {

Sequential::Entry& Sequential::module_at(int index) {
  detail::check(index >= -size() && index < size(), "replace: there is no layer {} in a Sequential of {}", index,
                size());
  Entry& entry = layers_[index < 0 ? index + size() : index];
  detail::check(entry.module != nullptr, "replace: layer {} is a plain function, and not a module", index);
  return entry;
}

}  // namespace flashgrad::nn

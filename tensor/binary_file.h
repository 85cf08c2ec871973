// What the readers and writers of tensor files share.
#pragma once

#include <bit>
#include <fstream>

#include "atomic_file.h"
#include "impl.h"

namespace flashgrad::detail {

static_assert(std::endian::native == std::endian::little, "elements are written as they lie in memory");

/// The most elements that a file may declare for a tensor, so that sizes in bytes cannot overflow.
inline constexpr int64_t max_stored_elements = int64_t{1} << 56;
/// Tensors are converted or moved between devices in pieces of this many elements, to avoid a second full copy.
inline constexpr int64_t piece_elements = 1 << 20;

/// The piece of contiguous `x` that starts at element `first`.
Tensor piece_of(const Tensor& x, int64_t first);
/// Whether `shape` is within `max_stored_elements`. Zeros are left out, since an empty tensor's strides must not
/// overflow either.
bool is_storable(const Shape& shape);

/// Writes the elements in row-major order, as `dtype`.
void write_elements(AtomicFile& file, const Tensor& tensor, DType dtype);

/// A regular file, open for reading. Its errors give the cause alone, and the caller adds the name.
struct InputFile : std::ifstream {
  explicit InputFile(const std::filesystem::path& path);

  void read_bytes(void* bytes, int64_t count);
  /// Fills a contiguous CPU tensor.
  void read_elements(const Tensor& x);

  int64_t total_bytes = 0;
};

}  // namespace flashgrad::detail

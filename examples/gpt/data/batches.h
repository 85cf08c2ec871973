// What each step trains on.
#pragma once

#include <flashgrad/tensor/tensor.h>

namespace flashgrad::gpt {

/// Each member is int64 [batch, time].
struct Batch {
  static constexpr int64_t padding = -100;  ///< a target that does not count

  Tensor ids;
  Tensor targets;  ///< the token that follows each id, or `padding`, as within the input of a pair
  /// Where rows are packed with items, each token's position in its own item. Otherwise undefined.
  Tensor positions{};

  int64_t rows() const { return ids.size(0); }
  /// The rows from `first` up to `end`.
  Batch slice(int64_t first, int64_t end) const;
};

namespace detail {

class Tokens;

/// Every process makes each whole batch, so the data does not depend on how a batch is shared out.
class DataLoader {
 public:
  virtual ~DataLoader() = default;

  virtual Batch next() = 0;
  /// All that the next batches depend on, besides the seed.
  virtual uint64_t position() const = 0;
  virtual void seek(uint64_t position) = 0;
};

struct LoaderOptions {
  int64_t batch;
  int64_t context;
  uint64_t seed;
  Device device;
};

/// Sequences from random places, cut on the device and so within a captured step; or items, which the host packs.
std::unique_ptr<DataLoader> make_loader(const Tokens& tokens, const LoaderOptions& options);

}  // namespace detail
}  // namespace flashgrad::gpt

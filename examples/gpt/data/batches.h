// What each step trains on.
#pragma once

#include <flashgrad/tensor/tensor.h>

namespace flashgrad::gpt {

/// Each member is int64 [batch, time].
struct Batch {
  static constexpr int64_t padding = -100;  ///< a target that the loss ignores

  Tensor ids;
  Tensor targets;  ///< the next token for each id, or `padding`
  /// Each token's position within its own document, if sequences are packed (--items). Otherwise undefined. This one
  /// tensor gives both the document mask and the learned positions.
  Tensor positions{};

  int64_t rows() const { return ids.size(0); }
  /// The rows from `first` up to `end`.
  Batch slice(int64_t first, int64_t end) const;
};

namespace detail {

class Tokens;

/// Every rank builds the whole global batch, so the data does not depend on the number of ranks.
class DataLoader {
 public:
  virtual ~DataLoader() = default;

  virtual Batch next() = 0;
  /// The loader's state for a checkpoint. The next batches depend only on this and the seed.
  virtual uint64_t position() const = 0;
  virtual void seek(uint64_t position) = 0;
};

struct LoaderOptions {
  int64_t batch;
  int64_t context;
  uint64_t seed;
  Device device;
};

/// For a text, sequences at random offsets, gathered on the device inside the CUDA graph. For items, shuffled epochs
/// that the host packs into sequences.
std::unique_ptr<DataLoader> make_loader(const Tokens& tokens, const LoaderOptions& options);

}  // namespace detail
}  // namespace flashgrad::gpt

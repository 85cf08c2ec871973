// What each step trains on.
#pragma once

#include "../checkpoint.h"
#include "tokens.h"

namespace flashgrad::gpt::detail {

/// Every process makes each whole batch, so the data does not depend on how a batch is shared out.
class Batches {
 public:
  virtual ~Batches() = default;

  /// [2, batch, context]: ids and their targets. Items have their positions as a third, and padding has negative
  /// targets.
  virtual Tensor next() = 0;
  /// All that the next batches depend on, besides the seed.
  virtual uint64_t position() const = 0;
  virtual void seek(uint64_t position) = 0;
};

/// Windows from random places, cut on the device and so within a captured step; or items, which the host packs.
std::unique_ptr<Batches> make_batches(const Passages& passages, const Settings& settings, uint64_t seed, Device device);

}  // namespace flashgrad::gpt::detail

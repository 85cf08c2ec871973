#pragma once

#include <array>
#include <utility>

#include "../autograd/function.h"
#include "../tensor/generator.h"

namespace flashgrad {

struct BatchOptions {
  bool shuffle = false;
  /// Drops the last batch unless it is full on every rank.
  bool drop_last = false;
  /// Under `mpirun`, each rank takes its own share of the examples, and all get the same number of batches. Every rank
  /// must call `batches` with the same example count, batch size and options, or all throw. The last batch may be one
  /// example shorter on some ranks, and a rank that would have none repeats one of the epoch's first.
  ///
  /// If false, this rank takes every example and waits for no other: use that for evaluation, or for data that is
  /// already split by rank.
  bool shard = true;
  Generator generator = default_generator();  ///< when sharding, rank 0's decides
};

namespace detail {

/// Which rows of the tensors make each of this rank's batches.
class Sampler {
 public:
  Sampler(Tensors tensors, int64_t batch_size, const BatchOptions& options);
  /// Returns a copy with a newly drawn order, on which `batch` can be called.
  Sampler epoch() const;
  int64_t size() const { return steps_; }
  Tensor batch(size_t tensor, int64_t step) const;
  size_t tensor_count() const { return tensors_.size(); }

 private:
  Tensors tensors_;
  Tensors rows_;  ///< for each tensor, the order on its device
  Generator generator_;
  int64_t batch_size_, rank_ = 0, ranks_ = 1, steps_ = 0;
  bool shuffle_;
};

template <class T>
concept TensorOrTensors = std::is_same_v<T, Tensor> || std::is_same_v<T, Tensors>;

}  // namespace detail

/// A range of batches, each an `Item` of new tensors. Each loop over it is an epoch with its own shuffle, and the same
/// seed gives the same shuffles.
template <class Item>
class Batches {
 public:
  struct End {};
  class Iterator {
   public:
    using value_type = Item;
    using difference_type = int64_t;

    explicit Iterator(detail::Sampler epoch) : epoch_(std::move(epoch)) {}
    Item& operator*() const {
      if constexpr (std::is_same_v<Item, Tensor>) {
        item_ = epoch_.batch(0, step_);
      } else {
        if constexpr (std::is_same_v<Item, Tensors>) item_.resize(epoch_.tensor_count());
        for (size_t i = 0; i < item_.size(); ++i) item_[i] = epoch_.batch(i, step_);
      }
      return item_;
    }
    Iterator& operator++() {
      ++step_;
      return *this;
    }
    void operator++(int) { ++step_; }
    bool operator==(End /*end*/) const { return step_ >= epoch_.size(); }

   private:
    detail::Sampler epoch_;
    int64_t step_ = 0;
    mutable Item item_;
  };

  explicit Batches(detail::Sampler sampler) : sampler_(std::move(sampler)) {}
  Iterator begin() const { return Iterator(sampler_.epoch()); }
  End end() const { return {}; }
  /// The number of batches, which is the same on every rank.
  int64_t size() const { return sampler_.size(); }

 private:
  detail::Sampler sampler_;
};

/// Splits the first dimension of each tensor, on any device, into batches, of which the last may be shorter. As in
/// PyTorch, `batch_size` is per rank.
///
///     for (auto [x, y] : batches({xs, ys}, 32, {.shuffle = true})) ...
template <size_t Count>
Batches<std::array<Tensor, Count>> batches(const Tensor (&tensors)[Count], int64_t batch_size,
                                           const BatchOptions& options = {}) {
  return Batches<std::array<Tensor, Count>>({Tensors(tensors, tensors + Count), batch_size, options});
}
/// The same for one Tensor, or for Tensors, whose batches are of that type too.
template <detail::TensorOrTensors Item>
Batches<Item> batches(const Item& tensors, int64_t batch_size, const BatchOptions& options = {}) {
  return Batches<Item>({Tensors{tensors}, batch_size, options});
}

}  // namespace flashgrad

#include "batches.h"

#include "../kernels/runtime/capture.h"
#include "../ops/indexing.h"
#include "../ops/joining.h"
#include "../ops/random.h"
#include "../ops/views.h"
#include "../tensor/impl.h"
#include "distributed.h"

namespace flashgrad::detail {
namespace {

/// Returns rank 0's seed, and checks that the ranks agree on the other arguments. Otherwise they would take different
/// numbers of steps, and hang.
int64_t agree_on_epoch(int64_t seed, int64_t count, int64_t batch_size, const BatchOptions& options) {
  const int64_t flags = (options.shuffle ? 1 : 0) + (options.drop_last ? 2 : 0);
  const Tensor own = tensor<int64_t>(
      {count, -count, batch_size, -batch_size, flags, -flags, distributed::rank() == 0 ? seed : 0}, {-1}, {float64});
  const std::vector<double> most = distributed::all_reduce(own, distributed::Reduce::max).to_vector<double>();
  check(most[0] == -most[1] && most[2] == -most[3] && most[4] == -most[5],
        "batches: the ranks differ in their number of examples, batch size or options; rank {} has {} in batches of "
        "{}. If each has its own data, give {{.shard = false}}",
        distributed::rank(), count, batch_size);
  return static_cast<int64_t>(most[6]);
}

}  // namespace

Sampler::Sampler(Tensors tensors, int64_t batch_size, const BatchOptions& options)
    : tensors_(std::move(tensors)), batch_size_(batch_size), shuffle_(options.shuffle) {
  check(batch_size >= 1, "batches: the batch size must be at least 1, not {}", batch_size);
  check(!tensors_.empty(), "batches: needs at least one tensor");
  for (const Tensor& x : tensors_) {
    check(x.defined() && x.dim() > 0, "batches: a tensor is undefined, or has no dimensions");
    check(x.size(0) == tensors_[0].size(0), "batches: the tensors differ in their first size: {} and {}",
          tensors_[0].shape(), x.shape());
  }
  const int64_t count = tensors_[0].size(0);
  // The seed has 53 bits, so that it survives being sent to the other ranks as a float64.
  int64_t seed = shuffle_ ? randint(0, int64_t{1} << 53, {}, {}, options.generator).item<int64_t>() : 0;
  if (options.shard && distributed::world_size() > 1) {
    rank_ = distributed::rank();
    ranks_ = distributed::world_size();
    seed = agree_on_epoch(seed, count, batch_size, options);
  }
  generator_ = Generator(seed);
  if (count > 0) steps_ = options.drop_last ? count / ranks_ / batch_size : (count - 1) / ranks_ / batch_size + 1;
}

Sampler Sampler::epoch() const {
  check_not_capturing("batches");
  const int64_t count = tensors_[0].size(0);
  const Tensor order = shuffle_ ? randperm(count, {}, generator_) : arange(count);
  Tensor own = slice(order, 0, rank_, to_end, ranks_);
  if (steps_ > 0 && own.size(0) <= (steps_ - 1) * batch_size_) {
    own = cat({own, narrow(order, 0, (own.size(0) * ranks_ + rank_) % count, 1)});
  }
  Sampler drawn = *this;
  for (const Tensor& x : tensors_) drawn.rows_.push_back(to(own, x.device()));
  return drawn;
}

Tensor Sampler::batch(size_t tensor, int64_t step) const {
  check(step < steps_, "batches: there are only {}", steps_);
  const OpScope scope("batches");
  const Tensor& rows = rows_[tensor];
  const int64_t first = step * batch_size_;
  return index_select(tensors_[tensor], 0, narrow(rows, 0, first, std::min(batch_size_, rows.size(0) - first)));
}

}  // namespace flashgrad::detail

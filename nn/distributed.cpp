#include "distributed.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "../kernels/runtime/capture.h"
#include "../kernels/runtime/machine.h"
#include "../ops/creation.h"
#include "../ops/in_place.h"
#include "../ops/views.h"
#include "../tensor/impl.h"
#include "transport.h"

namespace flashgrad {

using namespace detail;

Collectives* detail::collectives(const char* op, Device device) {
  distributed::init();
  if (world().host == nullptr) return nullptr;
  if (device == Device::cpu) {
    check_not_capturing(op);
    return world().host;
  }
  // Never destroyed: NCCL's shutdown would wait for ranks that may have failed.
  static Collectives* const connected = cuda::connect(world()).release();
  return connected;
}

namespace distributed {
namespace {

void share_machine(const World& world) {
  share_memory_among(world.local_size);
  if (world.size > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    const int share = std::max(machine_cores() / world.local_size, 1);
    const bool is_bound = 2 * num_threads() <= share && !cuda_available();
    if (is_bound && world.rank == 0) {
      std::fputs(message("note: each process uses {} of the {} cores that the machine has for it. To use all, give "
                         "mpirun --bind-to none\n",
                         num_threads(), share)
                     .c_str(),
                 stderr);
    }
    set_num_threads(std::min(share, num_threads()));
  }
  if (world.local_size > 1 && cuda_available()) set_cuda_device(world.local_rank % cuda_status().device_count);
}

/// Runs `start` on x's values as a contiguous tensor of `dtype`, and leaves the result in x.
template <class Start>
void exchange(const char* op, const Tensor& x, DType dtype, Start start) {
  check(!x.requires_grad() || !grad_enabled(), "{}: it has no gradient, so use NoGrad, or detach the tensor", op);
  Collectives* ranks = collectives(op, x.device());
  if (ranks == nullptr || x.numel() == 0) return;
  const Tensor sent = dense(x, dtype);
  start(*ranks, view_of(sent));
  ranks->wait();
  if (!sent.is(x)) copy_(x, sent);
  mark_changed(x);
}

}  // namespace

void init() {
  static std::once_flag once;
  std::call_once(once, [] { share_machine(world()); });
}

int rank() {
  init();
  return world().rank;
}

int world_size() {
  init();
  return world().size;
}

Tensor all_reduce(const Tensor& x, Reduce how) {
  check_floating("all_reduce", x);
  exchange("all_reduce", x, wide(x.dtype()), [&](Collectives& ranks, const View& values) {
    ranks.start_all_reduce(values, how == Reduce::max ? Combine::max : Combine::sum);
  });
  return how == Reduce::mean && world_size() > 1 ? div_(x, world_size()) : x;
}

double all_reduce(double value, Reduce how) { return all_reduce(full({}, value, {float64}), how).item(); }

Tensor broadcast(const Tensor& x) {
  exchange("broadcast", x, x.dtype(), [](Collectives& ranks, const View& values) { ranks.start_broadcast(values); });
  return x;
}

void barrier() { all_reduce(0.0); }

Tensor shard(const Tensor& batch) {
  check(batch.dim() > 0 && batch.size(0) % world_size() == 0,
        "shard: the first size of {} must be a multiple of the {} ranks", batch.shape(), world_size());
  const int64_t share = batch.size(0) / world_size();
  return narrow(batch, 0, rank() * share, share);
}

}  // namespace distributed
}  // namespace flashgrad

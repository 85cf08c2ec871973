// Collectives on NCCL. They run on a stream of their own, overlapping backward. Events tie it to the thread's stream,
// which also makes it part of a graph that is being recorded.
#include <utility>

#include "../../check.h"
#include "../../distributed/collectives.h"
#include "context.h"
#include "library.h"

#if __has_include(<nccl.h>)
#include <nccl.h>

namespace flashgrad::detail::cuda {
namespace {

struct Api {
  Library library{"libnccl.so.2", "data parallelism on GPUs"};
  FG_IMPORT(ncclGetErrorString);
  FG_IMPORT(ncclGetUniqueId);
  FG_IMPORT(ncclCommInitRank);
  FG_IMPORT(ncclAllReduce);
  FG_IMPORT(ncclBroadcast);

  void ok(ncclResult_t result) const {
    if (result != ncclSuccess) fail("NCCL: {}; set NCCL_DEBUG=WARN for details", ncclGetErrorString(result));
  }
};

class NcclCollectives final : public Collectives {
 public:
  explicit NcclCollectives(const World& world) {
    int lowest = 0;
    int highest = 0;
    driver::ok(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
    side_ = driver::new_stream(highest);

    ncclUniqueId id{};
    if (world.rank == 0) nccl_.ok(nccl_.ncclGetUniqueId(&id));
    world.host->start_broadcast({&id, uint8, {sizeof id}, {1}});
    world.host->wait();
    const ncclResult_t joined = nccl_.ncclCommInitRank(&ranks_, world.size, id, world.rank);
    // Not checked beforehand, because a scheduler may show each rank only its own GPU.
    check(joined == ncclSuccess || world.local_size <= cuda_status().device_count,
          "distributed: each rank needs a GPU of its own, but this machine has {} ranks and {} GPU(s)",
          world.local_size, cuda_status().device_count);
    nccl_.ok(joined);
  }

  void start_all_reduce(const View& values, Combine combine) override {
    const ncclRedOp_t op = combine == Combine::sum ? ncclSum : combine == Combine::max ? ncclMax : ncclMin;
    nccl_.ok(nccl_.ncclAllReduce(values.data, values.data, values.numel(),
                                 values.dtype == float32 ? ncclFloat32 : ncclFloat64, op, ranks_, branch_off()));
  }

  void start_broadcast(const View& values) override {
    nccl_.ok(nccl_.ncclBroadcast(values.data, values.data, values.bytes(), ncclUint8, 0, ranks_, branch_off()));
  }

  void wait() override {
    if (std::exchange(branched_, false)) order(side_.get(), driver::stream());
  }

 private:
  cudaStream_t branch_off() {
    order(driver::stream(), side_.get());
    branched_ = true;
    return side_.get();
  }

  // Work that `second` is given from now on waits for what `first` has been given so far.
  void order(cudaStream_t first, cudaStream_t second) const {
    driver::ok(cudaEventRecord(event_.get(), first), "ordering communication");
    driver::ok(cudaStreamWaitEvent(second, event_.get(), 0), "ordering communication");
  }

  Api nccl_;
  driver::Owned<cudaEvent_t> event_ = driver::new_event(cudaEventDisableTiming);
  driver::Owned<cudaStream_t> side_;
  ncclComm_t ranks_ = nullptr;
  bool branched_ = false;
};

}  // namespace

std::unique_ptr<Collectives> connect(const World& world) {
  driver::stream();
  return std::make_unique<NcclCollectives>(world);
}

}  // namespace flashgrad::detail::cuda

#else

std::unique_ptr<flashgrad::detail::Collectives> flashgrad::detail::cuda::connect(const World& /*world*/) {
  fail("distributed: flashgrad was built without NCCL; install it (libnccl-dev) and build again");
}

#endif

// Timing and communication for the emulated GPU, whose memory and clock are the host's.
#include "distributed/collectives.h"
#include "enqueue.h"
#include "runtime/stopwatch.h"

namespace flashgrad::detail::cuda {
namespace {

/// MPI stands in for NCCL, as work that a graph can record.
class QueuedCollectives final : public Collectives {
 public:
  explicit QueuedCollectives(Collectives* host) : host_(host) {}

  void start_all_reduce(const View& values, Combine combine) override {
    driver::enqueue([host = host_, values, combine] { host->start_all_reduce(values, combine); });
  }
  void start_broadcast(const View& values) override {
    driver::enqueue([host = host_, values] { host->start_broadcast(values); });
  }
  void wait() override {
    driver::enqueue([host = host_] { host->wait(); });
  }

 private:
  Collectives* host_;
};

}  // namespace

std::unique_ptr<Stopwatch> stopwatch(const char* /*name*/) { return host_stopwatch(); }
std::unique_ptr<Collectives> connect(const World& world) { return std::make_unique<QueuedCollectives>(world.host); }

}  // namespace flashgrad::detail::cuda

#include "data_parallel.h"

#include <set>

#include "../autograd/engine.h"
#include "../ops/creation.h"
#include "../ops/elementwise.h"
#include "transport.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

constexpr const char* op = "DataParallel";

/// Parameters whose gradients travel as one message. It holds copies, so backward may go on adding to the originals.
struct Bucket {
  struct Member {
    Tensor parameter;
    int64_t offset = 0;
    bool ready = false;
  };
  std::vector<Member> members;
  int64_t size = 0;
  Tensor values;
  bool stale = false;  ///< a gradient grew after it was sent

  bool accepts(const Tensor& parameter, int64_t most_bytes) const {
    const Tensor& first = members.front().parameter;
    return first.dtype() == parameter.dtype() && first.device() == parameter.device() &&
           (size + parameter.numel()) * element_size(wide(first.dtype())) <= most_bytes;
  }

  void add(const Tensor& parameter) {
    members.push_back({parameter, size});
    size += ceil_div<int64_t>(parameter.numel(), 8) * 8;  // keeps each part aligned for the fast kernels
  }

  bool full() const {
    return std::all_of(members.begin(), members.end(),
                       [](const Member& member) { return member.ready || !member.parameter.requires_grad(); });
  }

  Tensor part(const Member& member) const {
    return alias(values, member.parameter.shape(), contiguous_strides(member.parameter.shape()), member.offset);
  }
  Collectives& ranks() const { return *collectives(op, values.device()); }

  void send() {
    const Tensor& first = members.front().parameter;
    if (!values.defined() || values.device() != first.device() || values.dtype() != wide(first.dtype())) {
      values = zeros({size}, {wide(first.dtype()), first.device()});
    }
    for (const Member& member : members) {
      const Tensor grad = member.parameter.grad();
      grad.defined() ? copy_values(part(member), grad) : fill_values(part(member), 0);
    }
    ranks().start_all_reduce(view_of(values), Combine::sum);
    stale = false;
  }

  void receive() const {
    ranks().wait();
    for (const Member& member : members) {
      const Tensor& parameter = member.parameter;
      if (!parameter.requires_grad()) continue;
      if (!parameter.grad().defined()) parameter.set_grad(allocate_like(parameter));
      run_formula(Formula::mul, values.dtype(), parameter.grad(), {part(member), 1.0 / world().size});
      mark_changed(parameter.grad());
    }
  }
};

}  // namespace

struct DataParallel::State {
  std::vector<Bucket> buckets;
  size_t sent = 0;

  // Buckets are sent in a fixed order, so that the ranks agree even if their graphs differ.
  void on_gradient(size_t bucket, size_t member) {
    buckets[bucket].members[member].ready = true;
    if (bucket < sent) buckets[bucket].stale = true;
    while (sent < buckets.size() && buckets[sent].full()) buckets[sent++].send();
  }

  void backward_and_send(const Tensor& loss) {
    struct Hooks : std::vector<HookHandle> {
      ~Hooks() {
        for (const HookHandle& hook : *this) hook.remove();
      }
    } hooks;
    sent = 0;
    for (size_t b = 0; b < buckets.size(); ++b) {
      for (size_t m = 0; m < buckets[b].members.size(); ++m) {
        Bucket::Member& member = buckets[b].members[m];
        member.ready = false;
        if (!member.parameter.requires_grad()) continue;
        hooks.push_back(
            register_post_accumulate_hook(member.parameter, [this, b, m](const Tensor&) { on_gradient(b, m); }));
      }
    }
    flashgrad::backward(loss);
    while (sent < buckets.size()) buckets[sent++].send();
  }
};

DataParallel::DataParallel(const Tensors& parameters, const DataParallelOptions& options)
    : state_(std::make_unique<State>()) {
  check(options.bucket_bytes > 0, "{}: bucket_bytes must be positive, but is {}", op, options.bucket_bytes);
  for (const Tensor& parameter : parameters) check_floating(op, parameter);
  if (collectives(op, Device::cpu) == nullptr) return;

  // Sizes that differed would make the exchanges below overrun or hang.
  double fingerprint = 0;
  for (const Tensor& x : parameters) fingerprint = 1.001 * fingerprint + static_cast<double>(x.numel() + 1);
  const double largest = distributed::all_reduce(fingerprint, distributed::Reduce::max);
  check(largest == -distributed::all_reduce(-fingerprint, distributed::Reduce::max),
        "{}: the ranks' parameters differ in number or size; rank {} has {} tensors", op, world().rank,
        parameters.size());

  const NoGrad no_grad;
  std::vector<Bucket>& buckets = state_->buckets;
  std::set<const TensorImpl*> seen;
  // Backward reaches the last parameters first.
  for (const Tensor& parameter : Tensors(parameters.rbegin(), parameters.rend())) {
    if (!seen.insert(&parameter.impl()).second) continue;
    distributed::broadcast(parameter);
    if (buckets.empty() || !buckets.back().accepts(parameter, options.bucket_bytes)) buckets.emplace_back();
    buckets.back().add(parameter);
  }

  // Rank 0 keeps its seed, so what it stores in a checkpoint suits any world size.
  Generator::State random = default_generator().state();
  random.seed += 0x9E3779B97F4A7C15 * static_cast<uint64_t>(world().rank);
  default_generator().set_state(random);
}

DataParallel::~DataParallel() = default;
DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;

void DataParallel::backward(const Tensor& loss) {
  check(state_ != nullptr, "{}: it was moved from", op);
  state_->backward_and_send(loss);
  // Activation checkpoints that share a parameter each add to its gradient, and the bucket may be sent by then.
  for (Bucket& bucket : state_->buckets) {
    if (!bucket.stale) continue;
    bucket.ranks().wait();
    bucket.send();
  }
  for (const Bucket& bucket : state_->buckets) bucket.receive();
}

}  // namespace flashgrad::nn

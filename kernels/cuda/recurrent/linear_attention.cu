// Linear attention on a GPU: the choice of kernels, and the two that serve any dtype and size. In the general one, a
// block takes one head's slice of the values through all its chunks. All kernels add in a fixed order, so their results
// repeat.
#include <list>

#include "../../backend/recurrent_problem.h"
#include "../grid.h"
#include "block_executor.h"
#include "chunked.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int value_slice = 64;

template <class T, bool Backward>
struct Chunks : KernelOf<executor_threads> {
  using Executor = BlockExecutor<Wide<T>>;

  recurrent::Problem p;
  int shared_elements;
  Wide<T>* overflow;
  int64_t overflow_stride;

  FG_DEVICE void operator()() const {
    for (int64_t job = block_index(); job < p.batches * p.heads * p.slices; job += block_count()) {
      Executor executor(shared_elements, overflow + block_index() * overflow_stride);
      recurrent::Head<T, Executor> head(p, executor, job / p.slices, static_cast<int>(job % p.slices));
      if constexpr (Backward) {
        head.backward();
      } else {
        head.forward();
      }
    }
  }
};

template <class T, bool Backward>
void start_chunks(const recurrent::Problem& p) {
  using W = Wide<T>;
  const int64_t wanted = recurrent::elements_taken(p.size, p.slice, executor_row_gap, Backward);
  const int64_t shared = std::min<int64_t>(wanted, driver::properties().shared_bytes / sizeof(W));
  const int64_t jobs = p.batches * p.heads * p.slices;
  const int64_t blocks = shared < wanted ? blocks_up_to(jobs, 1) : std::min<int64_t>(jobs, 1 << 20);
  const int64_t stride = shared < wanted ? wanted : 0;
  const Buffer overflow(Device::cuda, std::max<int64_t>(blocks * stride, 1) * sizeof(W));
  launch(Backward ? "linear_attention_backward" : "linear_attention", blocks,
         Chunks<T, Backward>{{}, p, static_cast<int>(shared), overflow.data<W>(), stride}, shared * sizeof(W));
}

template <bool Backward>
void run_chunks(const recurrent::Problem& p, DType dtype) {
  with_floating_type(dtype, [&](auto type) { start_chunks<decltype(type), Backward>(p); });
}

/// A single token that needs no gradient, as in decoding. A thread takes one column of a state.
template <class T>
struct OneToken {
  using W = Wide<T>;
  recurrent::Problem p;

  FG_DEVICE T* row(const recurrent::Sequences& x, int64_t head) const {
    return static_cast<T*>(x.data) + head / p.heads * x.batch_stride + head % p.heads * x.head_stride;
  }

  FG_DEVICE void operator()(int64_t index) const {
    const int64_t head = index / p.value_size, column = index % p.value_size;
    const T *q = row(p.q, head), *k = row(p.k, head);
    const W gate = p.log_decay != nullptr ? math::exp(static_cast<const W*>(p.log_decay)[head]) : 1;
    const auto place = [&](int i) { return (head * p.size + i) * p.value_size + column; };
    const auto decayed = [&](int i) {
      return p.first_state != nullptr ? gate * static_cast<const W*>(p.first_state)[place(i)] : W(0);
    };

    W write = convert<W>(row(p.v, head)[column]);
    if (p.beta != nullptr) {
      for (int i = 0; i < p.size; ++i) write -= convert<W>(k[i]) * decayed(i);
      write *= static_cast<const W*>(p.beta)[head];
    }
    W out = 0;
    for (int i = 0; i < p.size; ++i) {
      const W state = decayed(i) + convert<W>(k[i]) * write;
      static_cast<W*>(p.last_state)[place(i)] = state;
      out += convert<W>(q[i]) * state;
    }
    row(p.out, head)[column] = convert<T>(out * static_cast<W>(p.scale));
  }
};

}  // namespace

int64_t CudaBackend::linear_attention_kept_bytes(const LinearAttentionArgs& args) {
  return chunked::serves(args) ? chunked::kept_bytes(args) : recurrent::states_bytes(args);
}

void CudaBackend::linear_attention(const LinearAttentionArgs& args) {
  const recurrent::Problem p = recurrent::problem_of(args, value_slice);
  if (p.time > 1 || args.kept)
    return chunked::serves(args) ? chunked::forward(args) : run_chunks<false>(p, args.q.dtype);
  with_floating_type(args.q.dtype, [&](auto type) {
    for_each("linear_attention_token", args.out.numel(), OneToken<decltype(type)>{p});
  });
}

void CudaBackend::linear_attention_backward(const LinearAttentionBackwardArgs& args) {
  // Where several blocks have shares of a gradient, each writes a copy, and the copies are added in a fixed order.
  LinearAttentionBackwardArgs shares = args;
  std::list<Scratch> copies;
  std::vector<ReduceArgs> sums;
  const auto share_out = [&](std::initializer_list<View*> gradients, int64_t count) {
    for (View* gradient : gradients) {
      if (count == 1 || !*gradient) continue;
      const View& copy =
          copies.emplace_back(Device::cuda, Shape{1, count, gradient->numel()}, wide(gradient->dtype)).view;
      sums.push_back({.out = reshaped(*gradient, {1, gradient->numel()}), .in = copy});
      gradient->data = copy.data;
    }
  };
  if (chunked::serves(args.forward)) {
    share_out({&shares.dlog_decay, &shares.dbeta}, chunked::key_parts(args.forward));
    chunked::backward(shares);
  } else {
    share_out({&shares.dq, &shares.dk, &shares.dlog_decay, &shares.dbeta},
              ceil_div<int64_t>(args.dv.shape[3], value_slice));
    run_chunks<true>(recurrent::problem_of(shares, value_slice), args.dq.dtype);
  }
  for (const ReduceArgs& sum : sums) reduce(sum);
}

}  // namespace flashgrad::detail::cuda

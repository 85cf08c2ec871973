#include "dropout_mask.h"
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T>
struct GenerateReal {
  T* out;
  Live<RandomKey> key;
  bool normal;

  FG_DEVICE void operator()(int64_t i) const {
    out[i] = normal ? random_normal<T>(key.get(), i) : random_uniform<T>(key.get(), i);
  }
};

struct GenerateInteger {
  Elements out;
  Live<RandomKey> key;
  uint64_t bound;
  bool sequence;

  FG_DEVICE void operator()(int64_t i) const { out.write(i, sequence ? i : random_below(key.get(), i, bound)); }
};

template <class T, int N>
struct Drop {
  T* out;
  const T* in;
  Dropout dropout;

  FG_DEVICE void operator()(int64_t i) const {
    const Stored<T, N> fetched = fetch<N>(in + i * N);
    store(out + i * N, DropoutMask<Wide<T>>(dropout)(fetched.values(), i * N));
  }
};

}  // namespace

void CudaBackend::generate(const GenerateArgs& args) {
  const int64_t count = args.out.numel();
  const Distribution kind = args.distribution;
  if (kind == Distribution::integers || kind == Distribution::sequence) {
    for_each("generate", count,
             GenerateInteger{elements(args.out), args.key, args.bound, kind == Distribution::sequence});
    return;
  }
  with_floating_type(args.out.dtype, [&](auto type) {
    using T = decltype(type);
    for_each("generate", count, GenerateReal<T>{args.out.as<T>(), args.key, kind == Distribution::normal});
  });
}

void CudaBackend::dropout(const DropoutArgs& args) {
  const View &out = args.out, &in = args.in;
  const int64_t count = in.numel();
  with_packs(in.dtype, in_packs({reshaped(out, {count}), reshaped(in, {count})}), [&](auto type, auto n) {
    using T = decltype(type);
    for_each("dropout", count / n, Drop<T, n>{out.as<T>(), in.as<T>(), args.dropout});
  });
}

}  // namespace flashgrad::detail::cuda

// Causal flash attention with a sigmoid in place of the softmax (Ramapuram et al., 2024), as custom CUDA kernels:
//
//     out[i] = the sum over j <= i of sigmoid(scale q[i] . k[j] + bias) v[j]
//
// Each thread owns one row, and its block loads the other rows into shared memory a tile at a time. The weights are
// never stored, so backward recomputes them.
#pragma once

#include <flashgrad/flashgrad.h>

#include <cmath>

namespace sigmoid_attention {

namespace fg = flashgrad;

inline const char* const shared_code = R"(
  // A block has THREADS rows of one head.
  struct Place {
    int64_t head, first_row, row, time;

    __device__ Place(int64_t time) : time(time) {
      const int64_t blocks = ceil_div<int64_t>(time, THREADS);
      head = blockIdx.x / blocks;
      first_row = blockIdx.x % blocks * THREADS;
      row = first_row + threadIdx.x;
    }
    __device__ int64_t at(int64_t any_row, int c) const { return (head * time + any_row) * SIZE + c; }
  };

  struct Row {
    Real at[SIZE];

    __device__ void load(const T* from, const Place& p) {
      for (int c = 0; c < SIZE; ++c) at[c] = p.row < p.time ? convert<Real>(from[p.at(p.row, c)]) : 0;
    }
    __device__ void store(T* to, const Place& p) const {
      for (int c = 0; c < SIZE && p.row < p.time; ++c) to[p.at(p.row, c)] = convert<T>(at[c]);
    }
    __device__ Real dot(const Row& other) const {
      Real sum = 0;
      for (int c = 0; c < SIZE; ++c) sum += at[c] * other.at[c];
      return sum;
    }
    __device__ void add(Real factor, const Row& other) {
      for (int c = 0; c < SIZE; ++c) at[c] += factor * other.at[c];
    }
  };

  // Calls visit(index, row of a, row of b) for the rows from `begin` up to `end`. The whole block calls it.
  template <class Visit>
  __device__ void for_each_row(const T* a, const T* b, const Place& p, int64_t begin, int64_t end, Visit visit) {
    __shared__ Row a_tile[TILE], b_tile[TILE];
    end = end < p.time ? end : p.time;
    for (int64_t first = begin; first < end; first += TILE) {
      const int rows = end - first < TILE ? end - first : TILE;
      for (int i = threadIdx.x; i < rows * SIZE; i += THREADS) {
        a_tile[i / SIZE].at[i % SIZE] = convert<Real>(a[p.at(first, i)]);
        b_tile[i / SIZE].at[i % SIZE] = convert<Real>(b[p.at(first, i)]);
      }
      __syncthreads();  // the tiles are loaded
      for (int i = 0; i < rows; ++i) visit(first + i, a_tile[i], b_tile[i]);
      __syncthreads();  // every thread has finished reading them
    }
  }
)";

inline fg::CudaKernel kernel(const std::string& name, std::vector<std::string> inputs, std::vector<std::string> outputs,
                             const std::string& body) {
  for (auto* tensors : {&inputs, &outputs}) {
    for (std::string& tensor : *tensors) tensor.insert(0, "T ").append("[batch, heads, time, SIZE]");
  }
  inputs.insert(inputs.end(), {"Real scale", "Real bias"});
  const auto grid = [](const fg::KernelConstants& n) {
    const int64_t threads = n.at("THREADS");
    return fg::KernelGrid{n.at("batch") * n.at("heads") * ((n.at("time") + threads - 1) / threads), threads};
  };
  return fg::CudaKernel({.name = name,
                         .inputs = std::move(inputs),
                         .outputs = std::move(outputs),
                         .body = body,
                         .header = shared_code,
                         .grid = grid,
                         .candidates = {{{"THREADS", 32}, {"TILE", 16}}, {{"THREADS", 64}, {"TILE", 32}}}});
}

inline const fg::CudaKernel forward = kernel("sigmoid_attention", {"q", "k", "v"}, {"out"}, R"(
  const Place p(time);
  Row query, sum{};
  query.load(q, p);
  for_each_row(k, v, p, 0, p.first_row + THREADS, [&](int64_t j, const Row& key, const Row& value) {
    if (j <= p.row) sum.add(sigmoid(scale * query.dot(key) + bias), value);
  });
  sum.store(out, p);
)");

// With w = sigmoid(s), the gradient of a score s is w (1 - w) dout[i] . v[j].
inline const fg::CudaKernel backward_dq = kernel("sigmoid_attention_dq", {"q", "k", "v", "dout"}, {"dq"}, R"(
  const Place p(time);
  Row query, out_grad, sum{};
  query.load(q, p);
  out_grad.load(dout, p);
  for_each_row(k, v, p, 0, p.first_row + THREADS, [&](int64_t j, const Row& key, const Row& value) {
    const Real w = sigmoid(scale * query.dot(key) + bias);
    if (j <= p.row) sum.add(scale * w * (1 - w) * out_grad.dot(value), key);
  });
  sum.store(dq, p);
)");

inline const fg::CudaKernel backward_dkv = kernel("sigmoid_attention_dkv", {"q", "k", "v", "dout"}, {"dk", "dv"}, R"(
  const Place p(time);
  Row key, value, key_grad{}, value_grad{};
  key.load(k, p);
  value.load(v, p);
  for_each_row(q, dout, p, p.first_row, time, [&](int64_t i, const Row& query, const Row& out_grad) {
    if (i < p.row) return;
    const Real w = sigmoid(scale * query.dot(key) + bias);
    value_grad.add(w, out_grad);
    key_grad.add(scale * w * (1 - w) * out_grad.dot(value), query);
  });
  key_grad.store(dk, p);
  value_grad.store(dv, p);
)");

/// For q, k and v [batch, heads, time, size]. The bias of -log(time) keeps a row's weights summing to about 1.
inline fg::Tensor attention(const fg::Tensor& q, const fg::Tensor& k, const fg::Tensor& v) {
  const double scale = 1 / std::sqrt(q.size(3));
  const double bias = -std::log(q.size(2));
  const auto backward = [=](const fg::Backward& pass) {
    const std::vector<fg::Operand> inputs = {pass.saved(0), pass.saved(1), pass.saved(2), pass.grad(), scale, bias};
    const fg::Tensors dkv = backward_dkv(inputs);
    return fg::Tensors{backward_dq(inputs)[0], dkv[0], dkv[1]};
  };
  return fg::custom_op(
      "sigmoid_attention", {q, k, v},
      [&] {
        return forward({q, k, v, scale, bias})[0];
      },
      backward);
}

}  // namespace sigmoid_attention

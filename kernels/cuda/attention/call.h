// The host's side of an attention kernel: what every family of kernels needs before and after its own launch.
#pragma once

#include <optional>
#include <string>

#include "../../backend/backend.h"
#include "../launch.h"
#include "problem.h"
#include "source.h"

namespace flashgrad::detail::cuda::flash {

/// A family's entry points for one variant, dtype and size.
struct Kernels {
  driver::Function forward, backward, mask_map;
};

/// Kernels that are compiled with the library.
template <class Forward, class Backward>
Kernels built_in() {
  return {{reinterpret_cast<const void*>(&entry<Forward>)}, {reinterpret_cast<const void*>(&entry<Backward>)}, {}};
}

/// Kernels from the cache, or else from the compiler.
Kernels on_demand(const AttentionArgs& args, const KernelSource& source);

/// The `has_score` of the variant that tensor-core kernels get.
bool changes_scores(const AttentionArgs& args);
/// Whether tensor-core kernels get the variant `Plain<float>`.
bool is_plain(const AttentionArgs& args);
/// Whether the mask map has `bits`.
bool keeps_mask_bits(const AttentionArgs& args);
/// Whether backward kernels need a GradientTable for each warp.
bool has_captured_gradients(const AttentionArgs& args);

/// Whether every row of a 16-bit tensor is made of whole, aligned chunks of 16 bytes.
bool in_whole_chunks(const View& tensor);

HeadTensor head_tensor(const View& view);

/// `kernel` is the kernel struct, or anything of its layout.
template <class Kernel>
void start(driver::Function function, const driver::Launch& launch, const Kernel& kernel) {
  driver::launch(function, launch, &kernel, sizeof kernel);
}

/// All but the mask map.
Problem problem_of(const AttentionArgs& args);

/// Describes the problem, and launches the pass that fills its mask map, unless the variant has one cached.
class Call {
 public:
  Call(const AttentionArgs& args, const Kernels& kernels);

  const Problem& problem() const { return p_; }
  /// For blocks of `rows` queries, in the order of QueryBlock.
  int64_t query_blocks(int rows) const { return int64_t{p_.batches} * p_.heads * ceil_div(p_.queries, rows); }

 protected:
  Problem p_;
};

/// Also computes `shift` and `delta`, and clears the sums that the main kernel adds to.
class BackwardCall : public Call {
 public:
  struct Layout {
    int rows;              ///< the queries are padded to a multiple of this
    int keys;              ///< the keys of one block
    int dq_columns;        ///< of `dq_sum`; 0 for a kernel that needs none
    float shift_unit = 1;  ///< multiplies `shift`
  };
  BackwardCall(const AttentionBackwardArgs& args, const Kernels& kernels, const Layout& layout);

  /// In the order of KeyBlock.
  int64_t key_blocks() const { return int64_t{p_.batches} * p_.kv_heads * p_.splits; }
  /// After the main kernel: writes the gradients of the captured tensors.
  void finish_captured() const;

 private:
  /// Returns the bytes of `dq_sum`, which are still to be cleared.
  int64_t prepare_dq(const Layout& layout);
  void prepare_captured();

  const AttentionBackwardArgs& args_;
  std::optional<Buffer> row_terms_, dq_sum_, captured_sums_, captured_exact_;
};

// The kernel families. Those on tensor cores take only tensors that are `in_whole_chunks`.
void simple_forward(const AttentionArgs& args);
void simple_backward(const AttentionBackwardArgs& args);
bool suits_split_keys(const AttentionArgs& args);
void split_keys_forward(const AttentionArgs& args);
/// These take Turing's form if `args.kernel` says so.
void tensor_core_forward(const AttentionArgs& args);
void tensor_core_backward(const AttentionBackwardArgs& args);
void hopper_forward(const AttentionArgs& args);
void hopper_backward(const AttentionBackwardArgs& args);

}  // namespace flashgrad::detail::cuda::flash

// Chooses the fastest attention kernel that supports the inputs, and gives it tensors that it can read. Every kernel
// takes dropout, grouped heads, unequal lengths, a value size of its own, strided inputs and variants.
//
//   kernel        compute capability   dtypes               head sizes, and what they are padded to on the chip
//   hopper        9.0                  bfloat16, float16    up to 128: 64 or 128
//   tensor_core   8.0 and up           bfloat16, float16    up to 256: 32, 64, 128 or 256
//   turing        any                  float16              up to 128: 32, 64 or 128
//   simple        any                  all                  up to 256
//
// To keep the build short, the library holds only the forms with no variant: all of `simple`, and the bfloat16 forms of
// `hopper` and `tensor_core` for sizes up to 128 and a positive scale. NVRTC compiles the others at first use.
//
// To read the kernels, start with simple_forward.h and simple_backward.h. head.h decides which tiles to visit, tile.h
// and strip.h are the tensor cores' counterparts of matrix.h and of the elementwise steps, and tensor_core_*.h and
// hopper_*.h put them together.
#include <list>

#include "../../backend/backend.h"
#include "../../check.h"
#include "call.h"

namespace flashgrad::detail::cuda {
namespace {

struct Family {
  AttentionKernel kernel;
  /// Why it does not support these arguments on this GPU; empty if it does.
  std::string (*obstacle)(const AttentionArgs&);
  void (*forward)(const AttentionArgs&);
  void (*backward)(const AttentionBackwardArgs&);
  /// Whether it can read a tensor in place, with no copy.
  bool (*takes)(const View&);
};

std::string no_obstacle(const AttentionArgs& /*args*/) { return {}; }

std::string lacks_capability(const char* needed) {
  const driver::Properties& gpu = driver::properties();
  return message("needs compute capability {}, and {} has {}.{}", needed, gpu.name, gpu.compute_capability / 10,
                 gpu.compute_capability % 10);
}

std::string tensor_core_obstacle(const AttentionArgs& args) {
  if (driver::properties().compute_capability < 80) return lacks_capability("8.0 or more");
  return is_half(args.q.dtype) ? "" : message("takes bfloat16 or float16, not {}", args.q.dtype);
}

std::string head_size_obstacle(const AttentionArgs& args) {
  const int64_t size = std::max(args.q.shape[3], args.v.shape[3]);
  return size <= 128 ? "" : message("takes head sizes up to 128, not {}", size);
}

std::string hopper_obstacle(const AttentionArgs& args) {
  if (driver::properties().compute_capability != 90) return lacks_capability("9.0");
  return is_half(args.q.dtype) ? head_size_obstacle(args) : tensor_core_obstacle(args);
}

std::string turing_obstacle(const AttentionArgs& args) {
  return args.q.dtype == float16 ? head_size_obstacle(args) : message("takes float16, not {}", args.q.dtype);
}

bool any_layout(const View& /*tensor*/) { return true; }

/// TMA is not documented to take a stride of 0, so a broadcast tensor is copied.
bool suits_tma(const View& tensor) {
  for (int dim = 0; dim < 3; ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] == 0) return false;
  }
  return flash::in_whole_chunks(tensor);
}

/// The fastest first.
constexpr Family families[] = {
    {AttentionKernel::hopper, hopper_obstacle, flash::hopper_forward, flash::hopper_backward, suits_tma},
    {AttentionKernel::tensor_core, tensor_core_obstacle, flash::tensor_core_forward, flash::tensor_core_backward,
     flash::in_whole_chunks},
    {AttentionKernel::turing, turing_obstacle, flash::tensor_core_forward, flash::tensor_core_backward,
     flash::in_whole_chunks},
    {AttentionKernel::simple, no_obstacle, flash::simple_forward, flash::simple_backward, any_layout},
};

const Family& choose(const AttentionArgs& args) {
  // Positions are 32-bit in the kernels, and sums of two must not overflow.
  constexpr int64_t most = 1'000'000'000;
  const Shape& q = args.q.shape;
  check(q[0] * q[1] <= most && q[2] <= most && args.k.shape[2] <= most,
        "attention: a GPU takes at most {} heads in a batch, queries and keys: q {}, k {}", most, q, args.k.shape);
  for (const Family& family : families) {
    if (args.kernel != AttentionKernel::automatic && args.kernel != family.kernel) continue;
    const std::string obstacle = family.obstacle(args);
    if (obstacle.empty()) return family;
    check(args.kernel == AttentionKernel::automatic, "attention: the {} kernel {}", name(family.kernel), obstacle);
  }
  fail("attention: the {} kernel does not run on tensors on cuda", name(args.kernel));
}

/// Tensor cores read rows in aligned chunks of 16 bytes. This replaces any other tensor, such as one of head size 59,
/// by a padded copy.
class Staging {
 public:
  explicit Staging(const Family& family) : family_(family) {}

  void input(View& tensor) {
    const View original = tensor;
    if (!replace(tensor)) return;
    if (tensor.shape != original.shape) driver::fill_zero(tensor.data, tensor.bytes());
    backend().copy(part_of(tensor, original), original);
  }

  void output(View& tensor) {
    const View original = tensor;
    if (replace(tensor)) outputs_.emplace_back(original, part_of(tensor, original));
  }

  void copy_outputs_back() const {
    for (const auto& [original, staged] : outputs_) backend().copy(original, staged);
  }

 private:
  bool replace(View& tensor) {
    if (family_.takes(tensor)) return false;
    tensor.shape.back() = ceil_div<int64_t>(tensor.shape.back(), 8) * 8;
    tensor = copies_.emplace_back(Device::cuda, tensor.shape, tensor.dtype).view;
    return true;
  }

  static View part_of(View padded, const View& original) {
    padded.shape = original.shape;
    return padded;
  }

  const Family& family_;
  std::list<Scratch> copies_;
  std::vector<std::pair<View, View>> outputs_;
};

}  // namespace

AttentionKernel CudaBackend::attention_kernel(const AttentionArgs& args) { return choose(args).kernel; }

void CudaBackend::attention(const AttentionArgs& args) {
  const Family& family = choose(args);
  if (flash::suits_split_keys(args)) return flash::split_keys_forward(args);
  AttentionArgs staged = args;
  staged.kernel = family.kernel;
  Staging staging(family);
  for (View* tensor : {&staged.q, &staged.k, &staged.v}) staging.input(*tensor);
  staging.output(staged.out);
  family.forward(staged);
  staging.copy_outputs_back();
}

void CudaBackend::attention_backward(const AttentionBackwardArgs& args) {
  const Family& family = choose(args.forward);
  AttentionBackwardArgs staged = args;
  AttentionArgs& forward = staged.forward;
  forward.kernel = family.kernel;
  Staging staging(family);
  for (View* tensor : {&forward.q, &forward.k, &forward.v, &forward.out, &staged.dout}) staging.input(*tensor);
  for (View* tensor : {&staged.dq, &staged.dk, &staged.dv}) staging.output(*tensor);
  family.backward(staged);
  staging.copy_outputs_back();
}

}  // namespace flashgrad::detail::cuda

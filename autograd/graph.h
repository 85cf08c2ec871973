// The autograd graph.
#pragma once

#include <map>

#include "../tensor/change_detection.h"
#include "function.h"

namespace flashgrad::detail {

class Recomputation;

/// Where a tensor's gradient goes: to an output of a node, to a leaf, or nowhere.
struct Edge {
  std::shared_ptr<Node> node;
  int output = 0;
  Tensor leaf;

  explicit operator bool() const { return node != nullptr || leaf.defined(); }
};
Edge edge_of(const Tensor& x);

/// What a gradient must look like.
struct Signature {
  Shape shape;
  DType dtype = float32;
  Device device = Device::cpu;
};

struct Hooks {
  int next_id = 0;
  std::map<int, std::function<Tensor(const Tensor&)>> on_gradient;
  std::map<int, std::function<void(const Tensor&)>> after_accumulation;
};

struct SavedTensor {
  Tensor tensor;
  VersionStamp stamp;
  /// Which output of its own node it is, if any. It then holds no link to the node, which would be a cycle.
  int own_output = -1;
  /// Under `checkpoint` there is no tensor: a second run brings it back, and `origin` links it to the graph.
  std::shared_ptr<Recomputation> recomputation;
  int position = 0;
  Edge origin;
};

struct Node {
  std::string name;
  std::string caller;  ///< the op that the program called, of which this may be a part
  /// Creation order, so a node's inputs always have smaller values than it does.
  uint64_t sequence = 0;
  /// `Storage::now()` before and after its forward. Only a custom op's start is known.
  uint64_t forward_begin = 0;
  uint64_t forward_end = 0;
  bool is_custom = false;
  std::vector<Edge> inputs;
  std::vector<Signature> signatures;
  std::vector<Hooks> outputs;
  std::vector<SavedTensor> saved;
  std::function<Tensors(const Backward&)> backward;
  /// Optional: adds the gradient of input `added_input` directly to a contiguous `total`, with no temporary. So
  /// backward through T slices of one tensor takes O(T) time instead of O(T^2), and a weight that is used T times needs
  /// no separate kernels to sum its gradients.
  std::function<void(const Tensor& total, const Backward&)> add_to;
  int added_input = 0;
  bool higher_order = false;
  bool freed = false;
  bool stays_unfused = false;  ///< its op was called under Fusion(false)
};

/// The node's saved tensors, after checking that they are still there and unchanged.
Tensors unpack_saved(const std::shared_ptr<Node>& node);

/// For DetectAnomaly: whether `outputs` hold a NaN although `inputs` hold none.
bool makes_nan(const Tensors& inputs, const Tensors& outputs);

}  // namespace flashgrad::detail

// Parses a CudaKernel's declarations, checks a call against them, and generates the kernel's source.
#pragma once

#include "cuda_kernel.h"

namespace flashgrad::detail {

/// The types and sizes that one call's arguments bind.
struct KernelCall {
  std::optional<DType> floating;  ///< T
  KernelConstants constants;      ///< the given ones, a candidate's, and the sizes in capitals
  KernelConstants sizes;          ///< the others, which the kernel gets at run time
};

class KernelSignature {
 public:
  struct Parameter {
    std::string text;
    std::string type;
    std::string name;
    std::optional<std::vector<std::string>> shape;  ///< of a tensor
  };

  explicit KernelSignature(const CudaKernelOptions& options);

  /// Throws, naming the argument, unless they all fit.
  KernelCall bind(const std::vector<Operand>& arguments, const KernelConstants& constants) const;
  DType dtype_of(const Parameter& parameter, const KernelCall& call) const;
  Shape shape_of(const Parameter& output, const KernelCall& call) const;
  /// Its kernel's struct has 8 bytes for each input, output and size, in that order.
  std::string source(const KernelCall& call, int64_t threads) const;

  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;

 private:
  Parameter parse(const std::string& text) const;
  void bind_tensor(const Parameter& parameter, const Tensor& tensor, KernelCall& call) const;

  const CudaKernelOptions& options_;
};

}  // namespace flashgrad::detail

// The ops that people chain, as members of Tensor.
#include "../autograd/engine.h"
#include "reduction.h"
#include "views.h"

namespace flashgrad {

Tensor Tensor::reshape(const Shape& shape) const { return flashgrad::reshape(*this, shape); }
Tensor Tensor::flatten(Dim first, Dim last) const { return flashgrad::flatten(*this, first, last); }
Tensor Tensor::unsqueeze(Dim dim) const { return flashgrad::unsqueeze(*this, dim); }
Tensor Tensor::squeeze(const Dims& dims) const { return flashgrad::squeeze(*this, dims); }
Tensor Tensor::transpose(Dim first, Dim second) const { return flashgrad::transpose(*this, first, second); }
Tensor Tensor::permute(const Dims& order) const { return flashgrad::permute(*this, order); }
Tensor Tensor::expand(const Shape& shape) const { return flashgrad::expand(*this, shape); }
Tensor Tensor::contiguous() const { return flashgrad::contiguous(*this); }
Tensor Tensor::clone() const { return flashgrad::clone(*this); }
Tensor Tensor::detach() const { return flashgrad::detach(*this); }
Tensor Tensor::to(DType dtype) const { return flashgrad::to(*this, dtype); }
Tensor Tensor::to(Device device) const { return flashgrad::to(*this, device); }
Tensor Tensor::sum(const Dims& dims, KeepDim keepdim) const { return flashgrad::sum(*this, dims, keepdim); }
Tensor Tensor::mean(const Dims& dims, KeepDim keepdim) const { return flashgrad::mean(*this, dims, keepdim); }
Tensor Tensor::argmax(std::optional<Dim> dim, KeepDim keepdim) const { return flashgrad::argmax(*this, dim, keepdim); }
void Tensor::backward() const { flashgrad::backward(*this); }
void Tensor::backward(const BackwardOptions& options) const { flashgrad::backward(*this, options); }

}  // namespace flashgrad

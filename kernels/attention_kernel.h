#pragma once

namespace flashgrad {

/// The implementations of attention. `automatic` takes the fastest that supports the inputs.
enum class AttentionKernel : unsigned char { automatic, cpu, simple, tensor_core, hopper, turing };

constexpr const char* name(AttentionKernel kernel) {
  constexpr const char* names[] = {"automatic", "cpu", "simple", "tensor-core", "hopper", "turing"};
  return names[static_cast<int>(kernel)];
}

}  // namespace flashgrad

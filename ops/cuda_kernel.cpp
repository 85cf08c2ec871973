#include "cuda_kernel.h"

#include <cmath>
#include <mutex>

#include "../kernels/runtime/capture.h"
#include "../kernels/runtime/kernel_cache.h"
#include "../kernels/runtime/stopwatch.h"
#include "kernel_signature.h"
#include "support.h"

namespace flashgrad {

using namespace detail;

struct CudaKernel::State {
  struct Candidate {
    std::string source;
    KernelGrid grid;
  };

  explicit State(CudaKernelOptions given) : options(std::move(given)), signature(options) {
    if (options.candidates.empty()) options.candidates.emplace_back();
  }

  Candidate candidate(KernelCall call, size_t number) const {
    for (const auto& [name, value] : options.candidates[number]) {
      check(call.constants.emplace(name, value).second, "{}: {} is both a candidate's constant and the call's",
            options.name, name);
    }
    KernelConstants all = call.constants;
    all.insert(call.sizes.begin(), call.sizes.end());
    const KernelGrid grid = options.grid(all);
    check(grid.blocks >= 0 && grid.blocks <= INT32_MAX && grid.threads >= 1 && grid.threads <= 1024,
          "{}: a grid has up to 2^31 - 1 blocks of 1 to 1024 threads, not {} of {}", options.name, grid.blocks,
          grid.threads);
    return {signature.source(call, grid.threads), grid};
  }

  void run(const Candidate& chosen, SourceKernelArgs args, const Tensors& outputs) const {
    for (const Tensor& output : outputs) {
      if (options.zeroes_outputs) fill_values(output, 0);
    }
    args.source = &chosen.source;
    args.blocks = chosen.grid.blocks;
    args.threads = static_cast<int>(chosen.grid.threads);
    if (args.blocks > 0) backend(Device::cuda).source_kernel(args);
  }

  /// Infinite for one that the card cannot run, unless it is the first.
  double time_of(const KernelCall& call, size_t number, const SourceKernelArgs& args, const Tensors& outputs) const
      try {
    const Candidate tried = candidate(call, number);
    run(tried, args, outputs);  // compiles it
    const std::unique_ptr<Stopwatch> watch = detail::cuda::stopwatch("tuning a kernel");
    for (int i = 0; i < 3; ++i) run(tried, args, outputs);
    watch->stop();
    return watch->seconds();
  } catch (const Error&) {
    if (number == 0) throw;
    return HUGE_VAL;
  }

  size_t fastest(const KernelCall& call, const SourceKernelArgs& args, const Tensors& outputs) {
    const size_t count = options.candidates.size();
    if (count == 1 || deterministic()) return 0;
    const std::lock_guard lock(mutex);
    const auto key = std::tuple(call.floating, call.constants, call.sizes);
    if (const auto found = choices.find(key); found != choices.end()) return found->second;
    if (active_capture() != nullptr && !active_capture()->only_watches) return 0;

    std::string question = device_info(Device::cuda).name;
    for (const auto& [name, value] : call.sizes) question += message(" {} {}", name, value);
    for (size_t number = 0; number < count; ++number) question += candidate(call, number).source;
    return choices[key] = remembered_choice(kernel_cache_folder(), question, count, [&] {
             std::vector<double> times(count);
             for (size_t number = 0; number < count; ++number) times[number] = time_of(call, number, args, outputs);
             return static_cast<size_t>(std::min_element(times.begin(), times.end()) - times.begin());
           });
  }

  CudaKernelOptions options;
  KernelSignature signature;
  std::mutex mutex;
  std::map<std::tuple<std::optional<DType>, KernelConstants, KernelConstants>, size_t> choices;
};

namespace {

/// In the low bytes.
uint64_t word_of(Number number, DType dtype) {
  if (dtype == float32) return bit_cast<uint32_t>(number.as<float>());
  return dtype == float64 ? bit_cast<uint64_t>(number.as<double>()) : static_cast<uint64_t>(number.as<int64_t>());
}

}  // namespace

CudaKernel::CudaKernel(CudaKernelOptions options) : state_(std::make_shared<State>(std::move(options))) {}

Tensors CudaKernel::operator()(const std::vector<Operand>& inputs, const KernelConstants& constants) const {
  const KernelSignature& signature = state_->signature;
  const std::string& name = state_->options.name;
  const OpScope scope(name.c_str());
  const KernelCall call = signature.bind(inputs, constants);
  SourceKernelArgs args{.name = name.c_str()};
  const auto pass = [&](const Tensor& tensor) {
    const View view = view_of(tensor);
    args.words.push_back(reinterpret_cast<uintptr_t>(view.data));
    args.bytes += static_cast<double>(view.bytes());
  };

  Tensors held;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& tensor = inputs[i].tensor;
    const std::string& declared = signature.inputs[i].text;
    if (!tensor.defined()) {
      args.words.push_back(word_of(*inputs[i].number, signature.dtype_of(signature.inputs[i], call)));
      continue;
    }
    check(tensor.device() == Device::cuda, "{}: {} must be on cuda, not on {}", name, declared, tensor.device());
    check(!needs_grad({tensor}),
          "{}: {} requires a gradient, which a kernel does not give; call it within custom_op or under NoGrad", name,
          declared);
    pass(held.emplace_back(dense(tensor)));
  }
  Tensors outputs;
  for (const auto& output : signature.outputs) {
    pass(outputs.emplace_back(
        allocate(signature.shape_of(output, call), signature.dtype_of(output, call), Device::cuda)));
  }
  for (const auto& [size, value] : call.sizes) args.words.push_back(value);
  check(args.words.size() <= 500, "{}: has {} inputs, outputs and sizes, and the limit is 500", name,
        args.words.size());
  state_->run(state_->candidate(call, state_->fastest(call, args, outputs)), args, outputs);
  return outputs;
}

std::vector<std::string> CudaKernel::sources(const std::vector<Operand>& inputs,
                                             const KernelConstants& constants) const {
  const KernelCall call = state_->signature.bind(inputs, constants);
  std::vector<std::string> all(state_->options.candidates.size());
  for (size_t number = 0; number < all.size(); ++number) all[number] = state_->candidate(call, number).source;
  return all;
}

}  // namespace flashgrad

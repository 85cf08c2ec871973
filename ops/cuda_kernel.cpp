#include "cuda_kernel.h"

#include <cmath>
#include <mutex>

#include "../kernels/runtime/capture.h"
#include "../kernels/runtime/emulator_fault.h"
#include "../kernels/runtime/kernel_cache.h"
#include "../kernels/runtime/stopwatch.h"
#include "kernel_signature.h"
#include "support.h"

namespace flashgrad {

using namespace detail;

namespace {

/// The number's bits as a kernel argument, in the low bytes of the word.
uint64_t word_of(Number number, DType dtype) {
  if (dtype == float32) return bit_cast<uint32_t>(number.as<float>());
  return dtype == float64 ? bit_cast<uint64_t>(number.as<double>()) : static_cast<uint64_t>(number.as<int64_t>());
}

void pass_tensor(SourceKernelArgs& args, const Tensor& tensor) {
  const View view = view_of(tensor);
  args.words.push_back(reinterpret_cast<uintptr_t>(view.data));
  args.bytes += static_cast<double>(view.bytes());
}

/// Whether two outputs are equal, allowing floats the error of a different summation order and of 16-bit rounding.
bool are_alike(const Tensor& first, const Tensor& second) {
  const std::vector<double> a = first.to_vector<double>(), b = second.to_vector<double>();
  double largest = 1e-3;  // outputs that should be 0 are nothing but rounding
  for (const double value : a) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const double allowed = is_floating(first.dtype()) ? 0.02 * largest : 0;
  return std::ranges::equal(a, b, [&](double x, double y) {
    return x == y || std::abs(x - y) <= allowed || (std::isnan(x) && std::isnan(y));
  });
}

}  // namespace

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
    return {signature.source(call, grid.threads), grid};
  }

  /// `args` holds the inputs alone. Each run has new outputs, so that none finds what an earlier one has left.
  Tensors run(const Candidate& chosen, const KernelCall& call, SourceKernelArgs args) const {
    const auto [blocks, threads] = chosen.grid;
    check(blocks >= 0 && blocks <= INT32_MAX && threads >= 1 && threads <= 1024,
          "{}: a grid has up to 2^31 - 1 blocks of 1 to 1024 threads, not {} of {}", options.name, blocks, threads);
    Tensors outputs;
    for (const auto& declared : signature.outputs) {
      outputs.push_back(allocate(signature.shape_of(declared, call), signature.dtype_of(declared, call), Device::cuda));
      if (options.zeroes_outputs) fill_values(outputs.back(), 0);
      pass_tensor(args, outputs.back());
    }
    for (const auto& [size, value] : call.sizes) args.words.push_back(value);
    check(args.words.size() <= 500, "{}: has {} inputs, outputs and sizes, and the limit is 500", options.name,
          args.words.size());
    args.source = &chosen.source;
    args.blocks = blocks;
    args.threads = static_cast<int>(threads);
    if (blocks > 0) backend(Device::cuda).source_kernel(args);
    return outputs;
  }

  /// Times a candidate. One that the GPU cannot run takes infinite time, except that the first one throws.
  double time_of(const KernelCall& call, size_t number, const SourceKernelArgs& args) const try {
    const Candidate tried = candidate(call, number);
    run(tried, call, args);  // compiles it
    const std::unique_ptr<Stopwatch> watch = detail::cuda::stopwatch("tuning a kernel");
    for (int i = 0; i < 3; ++i) run(tried, call, args);
    watch->stop();
    return watch->seconds();
  } catch (const EmulatorFault&) {
    throw;
  } catch (const Error&) {
    if (number == 0) throw;
    return HUGE_VAL;
  }

  /// A real GPU may choose any candidate, so on the emulator each is checked against the first.
  void compare_candidates(const KernelCall& call, const SourceKernelArgs& args,
                          const std::vector<double>& times) const {
    const Tensors expected = run(candidate(call, 0), call, args);
    for (size_t number = 1; number < times.size(); ++number) {
      if (std::isinf(times[number])) continue;
      const Tensors outputs = run(candidate(call, number), call, args);
      for (size_t i = 0; i < outputs.size(); ++i) {
        check(are_alike(outputs[i], expected[i]), "{}: candidates 0 and {} differ in {}; does one lack a barrier?",
              options.name, number, signature.outputs[i].text);
      }
    }
  }

  size_t fastest(const KernelCall& call, const SourceKernelArgs& args) {
    const size_t count = options.candidates.size();
    if (count == 1 || deterministic()) return 0;
    const std::lock_guard lock(mutex);
    const auto key = std::tuple(call.floating, call.constants, call.sizes);
    if (const auto found = choices.find(key); found != choices.end()) return found->second;
    if (active_capture() != nullptr && !active_capture()->only_watches) return 0;

    std::string cache_key = device_info(Device::cuda).name;
    for (const auto& [name, value] : call.sizes) cache_key += message(" {} {}", name, value);
    for (size_t number = 0; number < count; ++number) cache_key += candidate(call, number).source;
    return choices[key] = remembered_choice(kernel_cache_folder(), cache_key, count, [&] {
             std::vector<double> times(count);
             for (size_t number = 0; number < count; ++number) times[number] = time_of(call, number, args);
             if (device_info(Device::cuda).name.starts_with("emulated")) compare_candidates(call, args, times);
             return static_cast<size_t>(std::min_element(times.begin(), times.end()) - times.begin());
           });
  }

  CudaKernelOptions options;
  KernelSignature signature;
  std::mutex mutex;
  std::map<std::tuple<std::optional<DType>, KernelConstants, KernelConstants>, size_t> choices;
};

CudaKernel::CudaKernel(CudaKernelOptions options) : state_(std::make_shared<State>(std::move(options))) {}

Tensors CudaKernel::operator()(const std::vector<Operand>& inputs, const KernelConstants& constants) const {
  const KernelSignature& signature = state_->signature;
  const std::string& name = state_->options.name;
  const OpScope scope(name.c_str());
  const KernelCall call = signature.bind(inputs, constants);
  SourceKernelArgs args{.name = name.c_str()};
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
    pass_tensor(args, held.emplace_back(dense(tensor)));
  }
  return state_->run(state_->candidate(call, state_->fastest(call, args)), call, args);
}

std::vector<std::string> CudaKernel::sources(const std::vector<Operand>& inputs,
                                             const KernelConstants& constants) const {
  const KernelCall call = state_->signature.bind(inputs, constants);
  std::vector<std::string> all(state_->options.candidates.size());
  for (size_t number = 0; number < all.size(); ++number) all[number] = state_->candidate(call, number).source;
  return all;
}

}  // namespace flashgrad

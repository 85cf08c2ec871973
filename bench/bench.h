// The benchmarks of flashgrad-bench, and what they share.
#pragma once

#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/checkpoint.h>

#include "output.h"

namespace flashgrad::bench {

/// main.cpp says which of these each benchmark takes, what they mean to it, and their defaults.
struct Options {
  std::vector<std::string> cases;  ///< the positional arguments
  Device device = cpu;
  bool json = false;
  bool profile = false;
  int rounds = 0;
  int steps = 0;
  gpt::Overrides settings;  ///< flags of `flashgrad-gpt train`

  AttentionKernel kernel = AttentionKernel::automatic;  // attention
  std::vector<int64_t> shape;
  int vocabulary = 8192;                           // bpe
  int rows = 4096, width = 2048;                   // fuse
  std::string save;                                // recurrent
  int prompt = 256, tokens = 64, memory_mb = 256;  // sample and rows
  bool small = false, count = false;               // zoo

  /// The cases that were given, or else the device's usual ones.
  std::vector<std::string> cases_or(const std::vector<std::string>& for_cpu,
                                    const std::vector<std::string>& for_gpu) const {
    if (!cases.empty()) return cases;
    return device == cpu ? for_cpu : for_gpu;
  }
};

void run_attention(const Options& options);
void run_bpe(const Options& options);
void run_fuse(const Options& options);
void run_growth(const Options& options);
void run_lora(const Options& options);
void run_ops(const Options& options);
void run_parts(const Options& options);
void run_recurrent(const Options& options);
void run_rows(const Options& options);
void run_sample(const Options& options);
void run_settings(const Options& options);
void run_step(const Options& options);
void run_zoo(const Options& options);

/// What the PyTorch side computes in.
inline DType peer_dtype(Device device) {
  return device == cuda && device_info(cuda).fast_bfloat16 ? bfloat16 : float32;
}
inline std::vector<int64_t> sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }
inline double mib(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }
double median(std::vector<double> values);

/// The wall time of `work` and of all that it leaves the device to do.
double seconds(Device device, const std::function<void()>& work);
/// The time of one call: the median of `rounds` rounds of `calls` calls, after one round that is not counted.
double median_ms(Device device, const std::function<void()>& work, int calls, int rounds);
/// The device's memory bandwidth: on the CPU, how fast the threads read so many bytes; on a GPU, what a plain copy of
/// them reads and writes together.
double memory_gb_per_s(Device device, int64_t bytes);
/// Under --profile, calls `work` that many times and prints each op's time in one call.
void print_profile(const Options& options, const std::function<void()>& work, int calls = 1);

bool is_preset(const std::string& name);
/// What `flashgrad-gpt train` would choose with this preset and `options.settings`, for a text of that many tokens.
gpt::Settings preset_settings(const std::string& preset, const Options& options, int64_t vocabulary, int64_t tokens);

}  // namespace flashgrad::bench

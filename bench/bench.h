// What the benchmarks share. Each is one file that registers a subcommand of flashgrad-bench.
#pragma once

#include <flashgrad/flashgrad.h>

namespace flashgrad::bench {

struct Arguments {
  Device device = cpu;
  bool json = false;
  std::vector<std::string> cases;            ///< the positional arguments
  std::map<std::string, std::string> flags;  ///< the benchmark's own, each with its default if it was not given

  /// A flag's value as a positive whole number.
  int count(const std::string& flag) const;
};

struct Flag {
  std::string name;  ///< without the dashes
  std::string help;
  std::optional<std::string> by_default;  ///< left out, the flag is a switch, and is in `flags` only if given
};

struct Benchmark {
  std::string name;
  std::string help;
  std::string cases_help;
  std::vector<Flag> flags;
  std::function<void(const Arguments&)> run;
};

/// Returns true, so that it can initialise a variable at file scope.
bool register_benchmark(Benchmark benchmark);

inline const Flag profile_flag = {"profile", "Then print each op's time"};

/// One line of results: a JSON object, or `key value` pairs for a person to read.
class Row {
 public:
  Row& text(const std::string& key, const std::string& value);
  Row& number(const std::string& key, double value, int decimals = 0);
  Row& truth(const std::string& key, bool value);
  Row& shape(const std::string& key, const Shape& value);
  void print(const Arguments& arguments) const;

 private:
  std::vector<std::pair<std::string, std::string>> entries_;
};

/// What the PyTorch side computes in.
inline DType peer_dtype(Device device) {
  return device == cuda && device_info(cuda).fast_bfloat16 ? bfloat16 : float32;
}
/// The wall time of `work` and of all that it leaves the device to do.
double seconds(Device device, const std::function<void()>& work);
/// The time of one call: the median of `rounds` rounds of `calls` calls, after one round that is not counted.
double median_ms(Device device, const std::function<void()>& work, int calls, int rounds);
/// About all that the device's memory can give: on the CPU, what the threads read of so many bytes; on a GPU, what a
/// plain copy of them reads and writes together.
double memory_gb_per_s(Device device, int64_t bytes);
/// Under --profile, calls `work` that many times and prints each op's time in one call.
void print_profile(const Arguments& arguments, const std::function<void()>& work, int calls = 1);

}  // namespace flashgrad::bench

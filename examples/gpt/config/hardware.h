// What --device and --dtype mean on this machine, and what a run needs of it.
#pragma once

#include <flashgrad/kernels/device.h>
#include <flashgrad/kernels/dtype.h>

#include "settings.h"

namespace flashgrad::gpt {

/// From "auto", "cpu" or "cuda". Asking for a GPU that cannot be used is an error that says why.
Device choose_device(const std::string& choice);
/// The dtype of activations, from "auto" or a dtype's name. With 16 bits the parameters stay float32.
DType choose_dtype(const std::string& choice, Device device);
/// As in "cpu (AMD EPYC, 2 threads)".
std::string describe_device(Device device);

namespace detail {
/// Whether a frozen base may stay in bfloat16.
bool keeps_bfloat16(const Settings& settings, Device device);

/// In bytes, in each process.
struct MemoryNeed {
  double weights;  ///< with their gradients and moments
  double activations;
};
MemoryNeed least_memory(const Settings& settings, Device device, int processes = 1);
}  // namespace detail

}  // namespace flashgrad::gpt

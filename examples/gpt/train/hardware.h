// What --device and --dtype mean on this machine.
#pragma once

#include <flashgrad/kernels/device.h>
#include <flashgrad/kernels/dtype.h>

#include <string>

namespace flashgrad::gpt {

/// From "auto", "cpu" or "cuda". Asking for a GPU that cannot be used is an error that says why.
Device choose_device(const std::string& choice);
/// The dtype of activations, from "auto" or a dtype's name. With bfloat16 the parameters stay float32.
DType choose_dtype(const std::string& choice, Device device);
/// As in "cpu (AMD EPYC, 2 threads)".
std::string describe_device(Device device);

}  // namespace flashgrad::gpt

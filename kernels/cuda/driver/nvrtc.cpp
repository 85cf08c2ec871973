#include "nvrtc.h"

#include <cuda.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <vector>

#include "../../check.h"
#include "library.h"

namespace flashgrad::detail::cuda::nvrtc {
namespace {

struct Header {
  const char* path;
  const char* text;
};
constexpr Header headers[] = {
#include "kernel_headers.inc"
};

struct Api {
  Library library{message("libnvrtc.so.{}", CUDA_VERSION / 1000), "compiling a kernel at run time"};
  FG_IMPORT(nvrtcVersion);
  FG_IMPORT(nvrtcGetErrorString);
  FG_IMPORT(nvrtcGetNumSupportedArchs);
  FG_IMPORT(nvrtcGetSupportedArchs);
  FG_IMPORT(nvrtcCreateProgram);
  FG_IMPORT(nvrtcDestroyProgram);
  FG_IMPORT(nvrtcCompileProgram);
  FG_IMPORT(nvrtcGetProgramLogSize);
  FG_IMPORT(nvrtcGetProgramLog);
  FG_IMPORT(nvrtcGetCUBINSize);
  FG_IMPORT(nvrtcGetCUBIN);
  FG_IMPORT(nvrtcGetPTXSize);
  FG_IMPORT(nvrtcGetPTX);
  std::string version;
  std::vector<int> architectures;

  Api() {
    int major = 0;
    int minor = 0;
    ok(nvrtcVersion(&major, &minor));
    version = message("{}.{}", major, minor);
    // NVRTC opens this by its bare name, which fails if the toolkit is not on the loader's path.
    library.open_neighbour("libnvrtc-builtins.so." + version, "nvrtcVersion");
    int count = 0;
    ok(nvrtcGetNumSupportedArchs(&count));
    architectures.resize(count);
    ok(nvrtcGetSupportedArchs(architectures.data()));
  }

  void ok(nvrtcResult result) const { check(result == NVRTC_SUCCESS, "NVRTC: {}", nvrtcGetErrorString(result)); }

  template <class GetSize, class Get>
  std::string output(nvrtcProgram program, GetSize get_size, Get get) const {
    size_t size = 0;
    ok(get_size(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) ok(get(program, bytes.data()));
    return bytes;
  }
};

const Api& api() {
  static const Api instance;
  return instance;
}

std::string target(int capability) {
  const std::vector<int>& known = api().architectures;  // in ascending order
  const auto newer = std::upper_bound(known.begin(), known.end(), capability);
  check(newer != known.begin(), "NVRTC {} cannot compile for compute capability {}.{}", api().version, capability / 10,
        capability % 10);
  const int nearest = *(newer - 1);
  return nearest != capability ? message("compute_{}", nearest) : message("sm_{}{}", nearest, nearest == 90 ? "a" : "");
}

std::vector<std::string> options(int capability) {
  return {"--gpu-architecture=" + target(capability), "--std=c++20", "--device-as-default-execution-space",
          "--ptxas-options=--verbose"};
}

// NVRTC finds a header by the very text of its #include, so relative paths become paths under kernels/.
std::string with_rooted_includes(const Header& header) {
  constexpr std::string_view directive = "\n#include \"";
  const std::filesystem::path folder = std::filesystem::path(header.path).parent_path();
  std::string text = header.text;
  for (size_t at = text.find(directive); at != std::string::npos; at = text.find(directive, at)) {
    at += directive.size();
    const size_t length = text.find('"', at) - at;
    text.replace(at, length, (folder / text.substr(at, length)).lexically_normal().string());
  }
  return text;
}

std::vector<const char*> pointers(const std::vector<std::string>& strings) {
  std::vector<const char*> found(strings.size());
  std::transform(strings.begin(), strings.end(), found.begin(), [](const std::string& s) { return s.c_str(); });
  return found;
}

}  // namespace

Compiled compile(const std::string& source, int compute_capability) {
  const Api& nv = api();
  std::vector<const char*> paths;
  std::vector<std::string> texts;
  for (const Header& header : headers) {
    paths.push_back(header.path);
    texts.push_back(with_rooted_includes(header));
  }
  nvrtcProgram program = nullptr;
  nv.ok(nv.nvrtcCreateProgram(&program, source.c_str(), "generated.cu", static_cast<int>(paths.size()),
                              pointers(texts).data(), paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nv.nvrtcDestroyProgram)> owner(&program, nv.nvrtcDestroyProgram);

  std::vector<std::string> flags = options(compute_capability);
  if (source.starts_with("// --fmad=false\n")) flags.emplace_back("--fmad=false");
  const nvrtcResult result = nv.nvrtcCompileProgram(program, static_cast<int>(flags.size()), pointers(flags).data());
  std::string log = nv.output(program, nv.nvrtcGetProgramLogSize, nv.nvrtcGetProgramLog);
  std::erase(log, '\0');
  check(result == NVRTC_SUCCESS, "NVRTC: {}\n{}", nv.nvrtcGetErrorString(result), log);
  const bool is_cubin = target(compute_capability).starts_with("sm_");
  return {is_cubin ? nv.output(program, nv.nvrtcGetCUBINSize, nv.nvrtcGetCUBIN)
                   : nv.output(program, nv.nvrtcGetPTXSize, nv.nvrtcGetPTX),
          log};
}

std::string identity(int compute_capability) {
  std::string sources;
  for (const Header& header : headers) sources.append(header.path).append(header.text);
  std::string text = message("NVRTC {} headers {:016x}", api().version, std::hash<std::string>()(sources));
  for (const std::string& option : options(compute_capability)) text += ' ' + option;
  return text;
}

}  // namespace flashgrad::detail::cuda::nvrtc

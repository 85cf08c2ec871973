// The models of `flashgrad-bench zoo`: how many passes they make over memory, and what NVRTC makes of their kernels.
#include "testing.h"

#ifdef FLASHGRAD_BENCH
#include <flashgrad/kernels/cuda/driver/nvrtc.h>
#endif

namespace flashgrad::test {
namespace {

#ifdef FLASHGRAD_BENCH
struct Counts {
  double passes = 0, megabytes = 0;
};

Counts count_passes(const std::string& model) {
  const ScratchFolder folder;
  const std::string command = FLASHGRAD_BENCH " zoo --device cuda --count " + model + " > " + (folder / "row").string();
  EXPECT_EQ(std::system(command.c_str()), 0);
  const std::string row = read_file(folder / "row");
  const auto number_after = [&](const std::string& key) { return std::stod(row.substr(row.find(key) + key.size())); };
  return {number_after(", passes "), number_after(", mb ")};
}

void expect_good_machine_code(const std::string& source) {
  namespace nvrtc = detail::cuda::nvrtc;
  for (const int capability : {75, 90}) {
    const std::string log = nvrtc::compile(source, capability).log;
    EXPECT_EQ(log.find("warning"), std::string::npos) << log << source;
    EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << log << source;
  }
  // For a GPU that it does not know, NVRTC gives PTX.
  const std::string ptx = nvrtc::compile(source, 91).binary;
  const auto count = [](const std::string& text, const std::string& part) {
    int found = 0;
    for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
    return found;
  };
  const int wide_accesses = count(ptx, "global.v4.") + count(ptx, "global.v2.b64") + count(ptx, "global.v2.u64") +
                            count(ptx, "global.v2.f64");
  const int packs = count(source, "thread.load<") + count(source, "thread.store<") - count(source, "<bool>(");
  EXPECT_GE(wide_accesses, packs) << source;
  // Without a rounding mode, the assembler may contract these. Integers are divided by multiplying.
  for (const char* instruction : {"\tmul.f32", "\tadd.f32", "\tsub.f32", "\tdiv.u", "\tdiv.s", "\trem."}) {
    EXPECT_EQ(count(ptx, instruction), 0) << instruction << source;
  }
}
#endif

TEST(ZooOn_cuda, MakesFewPassesInKernelsThatCompileWell) {
  FG_SKIP_WITHOUT_CUDA();
#ifdef FLASHGRAD_BENCH
  if (!device_info(cuda).fast_bfloat16) GTEST_SKIP() << "the limits are for bfloat16";
  const std::vector<std::pair<std::string, Counts>> limits = {{"llama", {80, 49}},   {"speedrun", {95, 53}},
                                                              {"experts", {95, 64}}, {"gru", {150, 40}},
                                                              {"vit", {60, 39}},     {"resnet", {95, 100}}};
  const CompiledKernels compiled;
  std::vector<std::string> sources;
  for (const auto& [model, most] : limits) {
    const Counts counts = count_passes(model);
    EXPECT_LE(counts.passes, most.passes) << model;
    EXPECT_LE(counts.megabytes, most.megabytes) << model;
    if (sources.empty()) sources = compiled.sources();
  }
  if (std::getenv("FLASHGRAD_TEST_THOROUGHLY") != nullptr) {
    for (const char* model : {"mamba", "kan"}) count_passes(model);
    sources = compiled.sources();
  }
  EXPECT_GE(sources.size(), 8);
  for (const std::string& source : sources) expect_good_machine_code(source);
#else
  GTEST_SKIP() << "it needs the CUDA toolkit and flashgrad-bench";
#endif
}

}  // namespace
}  // namespace flashgrad::test

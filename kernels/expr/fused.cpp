#include "fused.h"

#include "../check.h"
#include "printer.h"

namespace flashgrad::detail {
namespace {

constexpr const char* fused_skeleton = R"(
#include "cuda/fused.h"
namespace flashgrad::detail::cuda {{
template <int Length>
struct Fused : FusedKernel {{
  FG_DEVICE void operator()() const {{
    const int64_t step = int64_t{{block_count()}} * threads;
    for (int64_t run = int64_t{{block_index()}} * threads + thread_index(); run < layout.runs; run += step) {{
      const RunPlace<{}, Length> place(layout, run);
{}      FG_UNROLL
      for (int i = 0; i < Length; ++i) {{
{}      }}
{}    }}
  }}
}};
FG_EXPORT_KERNEL(fused_elements, Fused<1>)
FG_EXPORT_KERNEL(fused_runs, Fused<FusedLayout::long_run>)
}}
)";

}  // namespace

std::vector<View> FusedArgs::coalesced_views() const {
  std::vector<View> views = outputs;
  views.insert(views.end(), inputs.begin(), inputs.end());
  coalesce(views);
  return views;
}

std::string FusedArgs::source() const {
  Printer printer{*program};
  std::string before, results_and_checks, after;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DType dtype = inputs[i].dtype;
    before +=
        message("      const auto in{} = place.template load<{}>({});\n", i, type_name(dtype), outputs.size() + i);
    printer.inputs.push_back(
        message("convert<{}>(in{}.at[i])", type_name(is_floating(dtype) ? program->real() : int64), i));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const char* type = type_name(outputs[i].dtype);
    before += message("      Aligned<{}, Length> out{};\n", type, i);
    results_and_checks += message("    out{}.at[i] = convert<{}>(v{});\n", i, type, results[i]);
    after += message("      place.store({0}, out{0});\n", i);
  }
  std::vector<Value> needed = results;
  for (const IndexCheck& read : checks) {
    needed.insert(needed.end(), {read.index, read.last_index});
    results_and_checks += message("    guard(v{}, v{} + 1);\n", read.index, read.last_index);
  }
  return message(fused_skeleton, inputs.size() + outputs.size(), before,
                 printer.statements(needed) + results_and_checks, after);
}

}  // namespace flashgrad::detail

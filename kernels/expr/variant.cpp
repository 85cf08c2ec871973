#include "variant.h"

#include "../check.h"

namespace flashgrad::detail {
namespace {

// A read's gradient G goes to `read_address`, which varies with the inputs in `read_depends`.
constexpr const char* variant_skeleton = R"(struct {0} {{
  using Real = {1};
  static constexpr bool has_score = {2};
  static constexpr bool has_mask = {3};
  static constexpr int read_gradients = {4};

  static FG_PORTABLE bool mask({5}) {{
{7}  }}
  static FG_PORTABLE Coverage coverage(const ProgramArguments& arguments, int batch, int head, int first_query,
                                       int last_query, int first_key, int last_key) {{
{8}  }}
  static FG_PORTABLE Real score({6}) {{
{9}  }}
  static FG_PORTABLE Real slope({6}) {{
{10}  }}
  template <int G>
  static FG_PORTABLE constexpr unsigned read_depends() {{
    return {11}0;
  }}
  template <int G>
  static FG_PORTABLE Real read_slope({6}) {{
{12}    {{ return 0; }}
  }}
  template <int G>
  static FG_PORTABLE Real* read_address({6}) {{
{13}    {{ return nullptr; }}
  }}
}};
)";

std::string returning(const Printer& printer, Value value, const char* if_left_out) {
  if (value == no_value) return message("    return {};\n", if_left_out);
  return printer.statements({value}) + message("    return v{};\n", value);
}

std::string coverage_body(const BoundVariant& variant) {
  if (variant.mask == no_value) return "    return Coverage::full;\n";
  const Printer printer{variant.program,
                        {"interval::point(batch)", "interval::point(head)", "{double(first_query), double(last_query)}",
                         "{double(first_key), double(last_key)}"}};
  return printer.bound_statements({variant.mask}) + message("    return coverage_of(v{});\n", variant.mask);
}

}  // namespace

std::string variant_source(const BoundVariant& variant, const std::string& name, const FormulaOverrides& overrides) {
  const Program& program = variant.program;
  // The mask uses no approximations, so that it agrees with its bounds and with the CPU.
  const Printer exact{program, {"batch", "head", "query", "key", "product"}, variant.narrow};
  const Printer fast{program, exact.inputs, variant.narrow, overrides, on_score};

  std::string depends, slopes, addresses;
  for (size_t g = 0; g < variant.read_gradients.size(); ++g) {
    const ReadGradient& read = variant.read_gradients[g];
    const std::string address = message("    return static_cast<Real*>(arguments.at[{}].address) + v{};\n",
                                        gradient_argument(read.slot), read.offset);
    depends += message("G == {} ? {} : ", g, program[read.offset].depends);
    slopes += message("    if constexpr (G == {}) {{\n{}    }} else\n", g, returning(fast, read.slope, ""));
    addresses += message("    if constexpr (G == {}) {{\n{}    }} else\n", g, fast.statements({read.offset}) + address);
  }

  return message(
      variant_skeleton, name, type_name(program.real()), variant.score != no_value, variant.mask != no_value,
      variant.read_gradients.size(), "const ProgramArguments& arguments, int batch, int head, int query, int key",
      "const ProgramArguments& arguments, Real product, int batch, int head, int query, int key",
      returning(exact, variant.mask, "true"), coverage_body(variant), returning(fast, variant.score, "product"),
      returning(fast, variant.slope, "1"), depends, slopes, addresses);
}

ProgramArguments variant_arguments(const BoundVariant& variant) {
  ProgramArguments arguments = arguments_of(variant.program);
  for (int tensor = 0; tensor < std::ssize(variant.gradients); ++tensor) {
    arguments.at[gradient_argument(tensor)].address = variant.gradients[tensor].data;
  }
  return arguments;
}

}  // namespace flashgrad::detail

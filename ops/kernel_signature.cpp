#include "kernel_signature.h"

#include <set>
#include <sstream>

#include "support.h"

namespace flashgrad::detail {
namespace {

const std::map<std::string, DType> declared_types = {{"bool", boolean},  {"uint8_t", uint8},  {"uint16_t", uint16},
                                                     {"int", int32},     {"int64_t", int64},  {"bfloat16", bfloat16},
                                                     {"float", float32}, {"double", float64}, {"float16", float16}};

std::string declared_type(DType dtype) {
  return std::find_if(declared_types.begin(), declared_types.end(),
                      [&](const auto& each) { return each.second == dtype; })
      ->first;
}

bool consists_of(const std::string& word, const std::string& characters) {
  return !word.empty() && word.find_first_not_of(characters) == std::string::npos;
}
const std::string digits = "0123456789";
const std::string capitals = "ABCDEFGHIJKLMNOPQRSTUVWXYZ_" + digits;
bool is_literal(const std::string& word) { return consists_of(word, digits) && word.size() < 19; }
bool is_identifier(const std::string& word) {
  return consists_of(word, capitals + "abcdefghijklmnopqrstuvwxyz") && !consists_of(word.substr(0, 1), digits) &&
         word != "T" && word != "Real";
}

/// The size's value if it is known.
std::optional<int64_t> known_size(const std::string& size, const KernelCall& call) {
  if (is_literal(size)) return std::stoll(size);
  if (call.constants.contains(size)) return call.constants.at(size);
  return call.sizes.contains(size) ? std::optional(call.sizes.at(size)) : std::nullopt;
}

}  // namespace

KernelSignature::KernelSignature(const CudaKernelOptions& options) : options_(options) {
  check(is_identifier(options.name), "CudaKernel: the name must be an identifier, not \"{}\"", options.name);
  check(!options.outputs.empty() && options.grid, "{}: a CudaKernel needs an output and a grid", options.name);
  for (const std::string& text : options.inputs) inputs.push_back(parse(text));
  for (const std::string& text : options.outputs) {
    check(outputs.emplace_back(parse(text)).shape.has_value(), "{}: the output \"{}\" needs a shape", options.name,
          text);
  }
  std::set<std::string> names;
  for (const auto* list : {&inputs, &outputs}) {
    for (const Parameter& each : *list)
      check(names.insert(each.name).second, "{}: {} is declared twice", options.name, each.name);
  }
}

KernelSignature::Parameter KernelSignature::parse(const std::string& text) const {
  Parameter parameter{text};
  const size_t bracket = text.find('[');
  std::string rest;
  std::istringstream(text.substr(0, bracket)) >> parameter.type >> parameter.name >> rest;
  const bool is_generic = parameter.type == "T" || parameter.type == "Real";
  bool is_sound =
      rest.empty() && is_identifier(parameter.name) && (is_generic || declared_types.contains(parameter.type));
  if (bracket != std::string::npos) {
    parameter.shape.emplace();
    std::string sizes = text.substr(bracket + 1, text.size() - bracket - 2);
    std::replace(sizes.begin(), sizes.end(), ',', ' ');
    std::istringstream words(sizes);
    for (std::string size; words >> size; parameter.shape->push_back(size))
      is_sound &= is_literal(size) || is_identifier(size);
    is_sound &= text.ends_with(']');
  } else {
    is_sound &= std::set<std::string>{"Real", "float", "double", "int", "int64_t", "bool"}.contains(parameter.type);
  }
  check(is_sound,
        "{}: \"{}\" declares neither a tensor, as in \"T x[rows, WIDTH]\", nor a number, as in \"float scale\"",
        options_.name, text);
  return parameter;
}

KernelCall KernelSignature::bind(const std::vector<Operand>& arguments, const KernelConstants& constants) const {
  const std::string& name = options_.name;
  check(arguments.size() == inputs.size(), "{}: takes {} inputs, not {}", name, inputs.size(), arguments.size());
  for (const auto& [constant, value] : constants)
    check(is_identifier(constant), "{}: \"{}\" cannot name a constant", name, constant);
  KernelCall call{.constants = constants};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Parameter& parameter = inputs[i];
    const bool fits = parameter.shape ? arguments[i].tensor.defined() : arguments[i].number.has_value();
    check(fits, "{}: input {}, {}, must be a {}", name, i, parameter.text,
          parameter.shape ? "defined tensor" : "number");
    if (parameter.shape) bind_tensor(parameter, arguments[i].tensor, call);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DType dtype = dtype_of(inputs[i], call);
    if (const Tensor& tensor = arguments[i].tensor; tensor.defined()) {
      check(tensor.dtype() == dtype, "{}: {} must be {}, not {}", name, inputs[i].text, dtype, tensor.dtype());
    } else if (!is_floating(dtype)) {
      check(!is_floating(arguments[i].number->dtype()), "{}: {} must be a whole number", name, inputs[i].text);
      check_holds(name.c_str(), dtype, *arguments[i].number);
    }
  }
  return call;
}

void KernelSignature::bind_tensor(const Parameter& parameter, const Tensor& tensor, KernelCall& call) const {
  const std::string& name = options_.name;
  if (parameter.type == "T" && !call.floating) {
    check(is_floating(tensor.dtype()), "{}: {} must be floating, not {}", name, parameter.text, tensor.dtype());
    call.floating = tensor.dtype();
  }
  check(tensor.dim() == std::ssize(*parameter.shape), "{}: {} cannot have the shape {}", name, parameter.text,
        tensor.shape());
  for (int dim = 0; dim < tensor.dim(); ++dim) {
    const std::string& size = (*parameter.shape)[dim];
    const std::optional<int64_t> known = known_size(size, call);
    check(!known || known == tensor.size(dim), "{}: {} cannot have the shape {}, since {} is {}", name, parameter.text,
          tensor.shape(), size, known.value_or(0));
    if (!known) (consists_of(size, capitals) ? call.constants : call.sizes)[size] = tensor.size(dim);
  }
}

DType KernelSignature::dtype_of(const Parameter& parameter, const KernelCall& call) const {
  if (declared_types.contains(parameter.type)) return declared_types.at(parameter.type);
  check(call.floating.has_value(), "{}: {} needs an input tensor of type T", options_.name, parameter.text);
  return parameter.type == "T" ? *call.floating : wide(*call.floating);
}

Shape KernelSignature::shape_of(const Parameter& output, const KernelCall& call) const {
  Shape shape;
  for (const std::string& size : *output.shape) {
    const std::optional<int64_t> known = known_size(size, call);
    check(known >= 0, "{}: in {}, {} must be a size of an input or a constant of the call, and not negative",
          options_.name, output.text, size);
    shape.push_back(*known);
  }
  return shape;
}

std::string KernelSignature::source(const KernelCall& call, int64_t threads) const {
  std::string text = "#include \"cuda/user_kernel.h\"\nnamespace flashgrad_user {\n";
  if (call.floating)
    text += message("using T = {};\nusing Real = {};\n", declared_type(*call.floating),
                    declared_type(wide(*call.floating)));
  for (const auto& [name, value] : call.constants) {
    text +=
        message("inline constexpr {} {} = {};\n", value == static_cast<int>(value) ? "int" : "int64_t", name, value);
  }
  text += message("#line 1 \"{} header\"\n{}\n#line 1 \"{} declarations\"\n", options_.name, options_.header,
                  options_.name);
  text += "struct Arguments {\n";
  for (const Parameter& each : inputs) {
    text += each.shape ? message("const {}* {};\n", each.type, each.name)
                       : message("alignas(8) {} {};\n", each.type, each.name);
  }
  for (const Parameter& each : outputs) text += message("{}* {};\n", each.type, each.name);
  for (const auto& [name, value] : call.sizes) text += message("int64_t {};\n", name);
  text += message("FG_DEVICE void run_body() const {{\n#line 1 \"{}\"\n{}\n}}\n}};\n", options_.name, options_.body);
  return text +
         message("FG_EXPORT_KERNEL(user_kernel, flashgrad::detail::cuda::UserKernel<Arguments, {}>)\n}}\n", threads);
}

}  // namespace flashgrad::detail

#include "fused_source.h"

#include <bit>

#include "../check.h"
#include "printer.h"

namespace flashgrad::detail {
namespace {

using Kind = Instruction::Kind;

// The first line tells cuda/driver/nvrtc.cpp to turn FMA contraction off. If one op's multiplication and the next op's
// addition became one FMA, a result would depend on how ops were grouped.
constexpr const char* fused_skeleton = R"(// --fmad=false
#include "cuda/fused.h"
namespace flashgrad::detail::cuda {{
struct Fused : KernelOf<{0}> {{
  FusedParameters<{1}> parameters;

  FG_DEVICE void operator()() const {{
    [[maybe_unused]] const ProgramArguments& arguments = parameters.arguments;
    const FusedThread<{2}, {1}> thread(parameters.grid, parameters.views);
{3}  }}
}};
FG_EXPORT_KERNEL(fused_kernel, Fused)
}}
)";

class SourceWriter {
 public:
  SourceWriter(const FusedArgs& args, const FusedForm& form) : args_(args), form_(form) {
    printer_.in_packs = per_row_values(args, form.per_row_views);
    printer_.in_packs.flip();
  }

  std::string body() {
    const std::vector<Value> needed = args_.needed();
    // All loads come first, so that they are in flight together, and so that an output may replace an input.
    for (size_t slot = 0; slot < args_.inputs.size(); ++slot) {
      const auto is_it = [&](Value v) { return program_[v].kind == Kind::input && program_[v].slot == int(slot); };
      if (!args_.is_mask(slot) && std::ranges::any_of(needed, is_it)) load(slot);
    }
    for (const Value value : needed) {
      define(value);
      for (size_t i = 0; i < args_.outputs.size(); ++i) {
        if (args_.results[i] == value) store(i, value);
      }
    }
    for (const IndexCheck& read : args_.checks) {
      line("FG_UNROLL for (int i = 0; i < pack_size; ++i) if (i < thread.count) parameters.guard({}, {} + 1);",
           printer_.name(read.index), printer_.name(read.last_index));
    }
    return text_;
  }

 private:
  template <class... Arguments>
  void line(fmt::format_string<const Arguments&...> format, const Arguments&... arguments) {
    text_ += "    " + fmt::format(format, arguments...) + '\n';
  }
  bool is_per_row(size_t view) const { return (form_.per_row_views >> view & 1U) != 0; }

  void load(size_t slot) {
    const size_t view = args_.outputs.size() + slot;
    line("const auto in{} = thread.{}<{}>({});", slot, is_per_row(view) ? "load_for_row" : "load",
         type_name(args_.inputs[slot].dtype), view);
  }

  void store(size_t output, Value value) {
    const char* function = is_per_row(output) ? "store_for_row" : "store";
    line("thread.{}<{}>({}, v{});", function, type_name(args_.outputs[output].dtype), output, value);
  }

  void define(Value value) {
    const Instruction& instruction = program_[value];
    const char* type = type_name(instruction.dtype);
    const Value first = instruction.operands[0];
    const int slot = instruction.slot;
    if (instruction.kind == Kind::input && args_.is_mask(slot)) {
      line("const auto v{} = thread.mask<{}>({}, parameters.masks[{}]);", value, type, args_.outputs.size() + slot,
           std::popcount(args_.masks & ((1U << slot) - 1)));
    } else if (instruction.kind == Kind::input) {
      line("const auto v{} = values_as<{}>(in{});", value, type, slot);
    } else if (instruction.kind == Kind::reduce) {
      line("const {0} v{1} = thread.reduce<{0}>(Combine({2}), as_pack(v{3}));", type, value, slot, first);
    } else if (!printer_.in_packs[value]) {
      line("const {} v{} = {};", type, value, printer_.definition(value));
    } else if (instruction.kind == Kind::round) {
      line("const auto v{} = values_as<{}>(Stored<{}, pack_size>::of(v{}));", value, type, type_name(DType(slot)),
           first);
    } else {
      line("Pack<{}, pack_size> v{};", type, value);
      line("FG_UNROLL for (int i = 0; i < pack_size; ++i) v{}[i] = {};", value, printer_.definition(value));
    }
  }

  const FusedArgs& args_;
  const FusedForm& form_;
  const Program& program_ = *args_.program;
  Printer printer_{.program = program_, .as_lone_ops = true};
  std::string text_;
};

}  // namespace

std::string fused_key(const FusedArgs& args, const FusedForm& form) {
  std::string key = message("{} {} {} {} ", args.outputs.size(), args.masks, form.per_row_views, form.needs_64_bits);
  for (const auto* views : {&args.outputs, &args.inputs}) {
    for (const View& view : *views) key += static_cast<char>('a' + static_cast<int>(view.dtype));
  }
  return key + ' ' + args.program->key(args.wanted());
}

std::string fused_source(const FusedArgs& args, const FusedForm& form) {
  return message(fused_skeleton, args.reduces() ? "most_row_threads" : "fused_threads",
                 args.inputs.size() + args.outputs.size(), form.needs_64_bits ? "uint64_t" : "uint32_t",
                 SourceWriter(args, form).body());
}

}  // namespace flashgrad::detail

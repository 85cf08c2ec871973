#include "fused_steps.h"

#include "../backend/arguments.h"

namespace flashgrad::detail::cpu {
namespace {

using Action = FusedStep::Action;

FormulaLoop loop_of(Formula formula, DType dtype) {
  FormulaLoop loop = nullptr;
  with_wide_type(dtype, [&]<class T>(T) { loop = formula_loop<T>(formula); });
  return loop;
}

/// Whether a step's values can be used in place in `view`.
bool suits(const View& view, const FusedStep& step) {
  // Short rows with gaps between them would leave most of each register empty, so they are copied together.
  const int64_t columns = view.shape.back(), pitch = view.strides[view.shape.size() - 2];
  const bool is_dense = step.per_row ? pitch == 1 : view.strides.back() == 1 && (columns >= 16 || pitch == columns);
  return view.dtype == step.dtype && is_dense && !step.is_constant;
}

class StepWriter {
 public:
  StepWriter(const FusedArgs& args, const std::vector<View>& views, std::vector<FusedStep>& steps)
      : args_(args), views_(views), steps_(steps), per_row_(per_row_values(args, per_row_views(views))) {}

  void write() {
    steps_.reserve(2 * program_.size());
    const std::vector<Value> needed = args_.needed();
    for (const Value value : needed) {
      // An input that an output overwrites is loaded before any store. Others are loaded when they are needed.
      if (program_[value].kind == Instruction::Kind::input && replacer_of(view_of_input(value)) >= 0) define(value);
    }
    for (const Value value : needed) {
      if (step_of_[value] < 0) define(value);
      for (int output = 0; output < std::ssize(args_.outputs); ++output) {
        if (args_.results[output] == value) store(output, value);
      }
    }
    for (int i = 0; i < std::ssize(args_.checks); ++i) {
      add({.action = Action::check, .dtype = int64, .view = i, .operands = {whole(args_.checks[i].index), -1, -1}});
    }
  }

  /// The output that overwrites this input, or -1.
  int replacer_of(int view) const {
    for (int output = 0; output < std::ssize(args_.outputs); ++output) {
      if (views_[output].data == views_[view].data) return output;
    }
    return -1;
  }

 private:
  int view_of_input(Value value) const { return static_cast<int>(args_.outputs.size()) + program_[value].slot; }

  int add(const FusedStep& step) {
    steps_.push_back(step);
    return static_cast<int>(steps_.size()) - 1;
  }

  /// The step that has `value` for each element.
  int whole(Value value) {
    const FusedStep& own = steps_[step_of_[value]];
    if (!own.per_row) return step_of_[value];
    if (spread_of_[value] < 0) {
      FusedStep step = {.action = Action::spread, .dtype = own.dtype, .operands = {step_of_[value], -1, -1}};
      with_wide_type(step.dtype, [&]<class T>(T) { step.loop = spread_rows<T>; });
      spread_of_[value] = add(step);
    }
    return spread_of_[value];
  }

  void define(Value value) {
    const Instruction& instruction = program_[value];
    FusedStep step = {.dtype = instruction.dtype, .per_row = per_row_[value], .is_constant = true, .value = value};
    if (instruction.kind == Instruction::Kind::input) {
      step.action = args_.is_mask(instruction.slot) ? Action::mask : Action::load;
      step.view = view_of_input(value);
      step.is_constant = std::ranges::count(views_[step.view].strides, 0) == views_[step.view].strides.size();
    } else if (instruction.kind == Instruction::Kind::reduce) {
      step.action = Action::reduce;
      step.loop = reduction_loop(Combine(instruction.slot), step.dtype, program_.dtype(instruction.operands[0]));
      step.is_constant = false;
    }
    for (int i = 0; i < 3 && instruction.operands[i] != no_value; ++i) {
      const Value operand = instruction.operands[i];
      step.is_constant = step.is_constant && steps_[step_of_[operand]].is_constant;
      step.operands[i] = step.per_row && step.action != Action::reduce ? step_of_[operand] : whole(operand);
    }
    // A constant fills a whole buffer, so it serves both for each row and for each element.
    if (step.is_constant) step.per_row = false;
    step.lies_in_view = step.action == Action::load && suits(views_[step.view], step);
    if (instruction.kind == Instruction::Kind::formula) step.loop = loop_of(instruction.formula, step.dtype);
    step_of_[value] = add(step);
  }

  void store(int output, Value value) {
    const bool per_row = views_[output].strides.back() == 0;
    const int source = per_row ? step_of_[value] : whole(value);
    FusedStep& maker = steps_[source];
    // Only the latest step may compute straight into the output: an earlier one could overwrite an input that is still
    // needed.
    if (!per_row && maker.action == Action::compute && maker.loop != nullptr && maker.view < 0 &&
        suits(views_[output], maker) && source + 1 == std::ssize(steps_)) {
      maker.view = output;
      maker.lies_in_view = true;
      return;
    }
    FusedStep step = {.action = Action::store,
                      .dtype = maker.dtype,
                      .per_row = per_row,
                      .view = output,
                      .operands = {source, -1, -1}};
    // Where a row is cut into patches, only the first may store its value, or two threads would.
    step.lies_in_view = suits(views_[output], step) && (!per_row || views_[output].shape.back() <= longest_fused_row);
    if (step.lies_in_view) step.loop = loop_of(Formula::copy, step.dtype);
    add(step);
  }

  const FusedArgs& args_;
  const Program& program_ = *args_.program;
  const std::vector<View>& views_;
  std::vector<FusedStep>& steps_;
  std::vector<bool> per_row_;
  std::vector<int> step_of_ = std::vector(program_.size(), -1), spread_of_ = step_of_;
};

}  // namespace

FusedSteps::FusedSteps(const FusedArgs& args, const std::vector<View>& views) {
  StepWriter writer(args, views, steps);
  writer.write();

  const int count = static_cast<int>(steps.size());
  std::vector<int> last_use(count);
  std::array<int, FusedArgs::max_views> stored_at{};
  for (int i = 0; i < count; ++i) {
    for (const int operand : steps[i].operands) {
      if (operand >= 0) last_use[operand] = i;
    }
    if (steps[i].view >= 0 && steps[i].action != Action::check) stored_at[steps[i].view] = i;
    widest_element = std::max(widest_element, element_size(steps[i].dtype));
  }

  std::vector<int> free;
  free.reserve(count);
  for (int i = 0; i < count; ++i) {
    FusedStep& step = steps[i];
    if (step.action == Action::load) {
      const int replacer = writer.replacer_of(step.view);
      if (replacer >= 0 && last_use[i] > stored_at[replacer]) step.lies_in_view = false;
    }
    const auto release_operands = [&] {
      for (const int operand : step.operands) {
        if (operand < 0 || last_use[operand] != i || steps[operand].is_constant || steps[operand].lies_in_view)
          continue;
        free.push_back(steps[operand].buffer);
        last_use[operand] = -1;
      }
    };
    // A formula may overwrite its own operand. Other steps change the length or the type.
    const bool in_place = step.action == Action::compute && step.loop != nullptr;
    if (in_place) release_operands();
    if (step.lies_in_view || step.action == Action::store || step.action == Action::check) {
      step.buffer = 0;
    } else if (free.empty() || step.is_constant) {
      step.buffer = buffers++;
    } else {
      step.buffer = free.back();
      free.pop_back();
    }
    if (!in_place) release_operands();
  }
}

}  // namespace flashgrad::detail::cpu

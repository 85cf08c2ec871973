// A scalar expression as a list of instructions, each of which uses only those before it.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "../backend/view.h"
#include "../number.h"
#include "../portable/program.h"

namespace flashgrad::detail {

/// An instruction's place in its program, which also names its result.
using Value = int;
inline constexpr Value no_value = -1;

/// As the slot of a maximum or minimum: it is one side of a clamp. Otherwise a tie shares the gradient evenly.
inline constexpr int tie_goes_to_bound = 1;

struct Instruction {
  enum class Kind : unsigned char {
    input,    ///< input number `slot`
    number,   ///< kernel argument `slot`: a captured number, or a captured tensor's size or stride
    literal,  ///< a number that is part of the source
    read,     ///< the element of tensor `slot` at the offset operands[0], which is always in range
    convert,  ///< operands[0] in another type
    formula,  ///< of operands that all have this instruction's type
    round,    ///< operands[0] as it would come back from a tensor of the dtype `slot`
    reduce,   ///< the Combine `slot` of operands[0] over the last dimension
  };

  Kind kind = Kind::formula;
  DType dtype = float32;  ///< float32, float64 or int64
  Formula formula = Formula::copy;
  std::array<Value, 3> operands = {no_value, no_value, no_value};
  int slot = 0;
  Number number;  ///< of a number or a literal

  unsigned depends = 0;  ///< a bit for each input that it depends on
  bool reads = false;    ///< whether it depends on a captured tensor

  bool integer() const { return dtype == int64; }
};

/// An element that an expression takes from a captured tensor.
struct Read {
  Value value = no_value;
  int tensor = 0;
  std::vector<Value> index;  ///< as the user gave it, before clamping
};

class Program {
 public:
  /// `real`, which is float32 or float64, is the floating type that integers are promoted to.
  explicit Program(DType real) : real_(real) {}

  DType real() const { return real_; }
  int size() const { return static_cast<int>(instructions_.size()); }
  const Instruction& operator[](Value value) const { return instructions_[value]; }
  DType dtype(Value value) const { return instructions_[value].dtype; }
  bool is_literal(Value value, double number) const;
  const std::vector<Read>& reads() const { return reads_; }
  /// The instructions that `results` need, in order. Entries that are `no_value` are skipped.
  std::vector<Value> needed_for(const std::vector<Value>& results) const;
  /// Equal for programs that compute `results` alike. Captured numbers and addresses do not enter into it.
  std::string key(const std::vector<Value>& results) const;

  // Each of these appends an instruction, unless an equal one exists. Numbers are never merged, so the program's form
  // does not depend on their values.
  Value input(int slot, bool integer);
  Value number(Number value) { return number(value, type_of(value.dtype() != float64)); }
  Value number(Number value, DType dtype);
  /// Literals that round to one float count as equal.
  Value literal(Number value);
  /// Adds a tensor, and returns its slot.
  int capture(const View& tensor);
  /// Clamps the index, so that a read is safe anywhere. The tensor must have elements.
  Value read(int tensor, const std::vector<Value>& index);
  Value as_real(Value x);
  Value as_integer(Value x);
  /// The integer 1 or 0.
  Value as_truth(Value x);
  /// Promotes the operands. Comparisons and logic give integers.
  Value apply(Formula formula, Value a, Value b = no_value, Value c = no_value, int slot = 0);
  /// The size of a captured tensor's dimension, less 1.
  Value last_index(int tensor, int dim);
  /// Where a read's element would lie if its tensor were contiguous, as its gradient is.
  Value contiguous_offset(const Read& read);

  void reserve(size_t instructions) { instructions_.reserve(instructions); }
  /// Appends an instruction as it stands: its operands are not promoted, and no equal one is looked for.
  Value push(Instruction instruction);

  /// Strided, of any dtypes.
  std::vector<View> tensors;

 private:
  DType type_of(bool integer) const { return integer ? int64 : real_; }
  Value append(Instruction instruction);
  void claim_arguments(int count);
  Value layout_number(std::array<int, 3> name, int64_t value);
  Value offset(int tensor, const std::vector<Value>& index, bool contiguous);

  DType real_;
  int numbers_ = 0;
  std::vector<Instruction> instructions_;
  std::vector<Read> reads_;
  std::map<std::array<int, 7>, Value> known_;
  std::map<std::array<int, 3>, Value> layout_numbers_;
};

/// d result / d by, times `incoming` if that is given. `by` is a floating input or a read. `no_value` stands for 0.
Value differentiate(Program& program, Value result, Value by, Value incoming = no_value);

}  // namespace flashgrad::detail

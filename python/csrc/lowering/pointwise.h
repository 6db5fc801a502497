// Pointwise operators. One row serves all overloads of an operator: with tensors or numbers, in place, and with `out=`.
#pragma once

#include "lowering/numbers.h"
#include "lowering/table.h"

#include <variant>

namespace opdock_torch {

// A row's traits. Its operands are its tensors, and the numbers that stand in for one, such as `other`. They are
// promoted to a common type by torch's rules.
enum Trait : unsigned {
    // The common types that the CPU takes. Formulas see a bool as an i32.
    FLOATS = 1 << 0,
    INTEGERS = 1 << 1,
    BOOLS = 1 << 2,
    NUMBERS = FLOATS | INTEGERS,
    ANY_TYPE = NUMBERS | BOOLS,
    // Integers and bools are promoted to the default float, unless the call names a rounding mode.
    TO_FLOAT = 1 << 3 | ANY_TYPE,
    // The result is bool, and `out` may have any type.
    PREDICATE = 1 << 4,
    // The tensors among the operands must have the common type.
    SAME_INPUTS = 1 << 5,
    // `out` must have the result's type. Otherwise any to which the result can be cast will do.
    SAME_OUT = 1 << 6,
    SAME_TYPE = SAME_INPUTS | SAME_OUT,
    // A second operand without dimensions is not rounded to 16 bits, so that `half * 65536` can be finite.
    WIDE_FACTOR = 1 << 7,
    // A new result is contiguous. Otherwise its strides follow the inputs'.
    CONTIGUOUS = 1 << 8,
    // As `SAME_OUT`, in the overloads that take a number in place of a tensor.
    SAME_OUT_WITH_NUMBERS = 1 << 9,
};

// The arguments of one call, by their positions in the schema.
class Terms {
  public:
    enum class Role { Operand, Mask, Parameter, Out };

    Terms(Pass &pass, std::span<const c10::IValue> arguments, std::span<const Role> roles, c10::ScalarType type,
          unsigned traits)
        : pass(pass), type(type), arguments_(arguments), roles_(roles), traits_(traits) {}

    // An operand in the common type, a mask as bool, or a parameter in the type of the computation.
    Expr operator[](size_t index);
    // A parameter or a bound that must fit the common type, and is rounded to it.
    Expr stored(size_t index);

    // None if the overload has no such argument.
    const c10::IValue &value(size_t index) const;
    bool has(size_t index) const { return !value(index).isNone(); }
    // An argument's value, unless it is on the device.
    std::optional<c10::Scalar> on_host(size_t index) const;
    c10::ScalarType type_of(size_t index) const;

    // A run-time number in the type of the computation.
    Expr number(const c10::Scalar &value) { return pass.scalar(value, type == c10::kBool ? c10::kInt : type); }

    Pass &pass;
    const c10::ScalarType type;

  private:
    Expr load(size_t index);

    std::span<const c10::IValue> arguments_;
    std::span<const Role> roles_;
    unsigned traits_;
    std::array<std::optional<Expr>, 8> loaded_;
};

// A function of the first arguments, or of them all.
using Formula = std::variant<Expr (*)(Expr), Expr (*)(Expr, Expr), Expr (*)(Expr, Expr, Expr),
                             Expr (*)(Expr, Expr, Expr, Expr), Expr (*)(Terms &)>;

struct PointwiseRow {
    const char *family;
    unsigned traits;
    Formula formula;
};

// The rows must last for ever.
void add_pointwise(Table &table, std::span<const PointwiseRow> rows);

// What a row computes, before it is stored.
struct PointwiseValue {
    Expr value;
    c10::ScalarType type;
    // The arguments whose shapes are broadcast to that of the result.
    c10::SmallVector<at::Tensor, 4> inputs;
};

// Writes one overload's formula into a pass, or declines. It takes all the arguments of the schema.
using PointwiseFormula = std::function<PointwiseValue(Pass &, std::span<const c10::IValue>)>;

// Empty unless the overload has a row, and returns a new tensor.
PointwiseFormula pointwise_formula(const Operator &op);

// A result with the inputs' broadcast shape, and with strides as on the CPU. If `out` is defined it is resized instead,
// and checked against the inputs. Raises the CPU's errors.
at::Tensor pointwise_result(at::TensorList inputs, c10::ScalarType type, const at::Tensor &out = {});

} // namespace opdock_torch

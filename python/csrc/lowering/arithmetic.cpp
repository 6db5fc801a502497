// Rows for arithmetic, comparisons, bits and elementary functions.
#include "core/torch_release.h"
#include "lowering/formulas.h"
#include "lowering/pointwise.h"
#include "lowering/rows.h"

namespace opdock_torch {
namespace arithmetic {
namespace {

using namespace formulas;

int bits_in(c10::ScalarType type) { return 8 * static_cast<int>(c10::elementSize(type)); }

Expr angle_of_real(Expr x) {
    // The releases differ at -0.
    const Expr is_negative = TORCH_IS_AT_LEAST(2, 16) ? sign_bit(x) : x < 0;
    return where(is_nan(x), x, where(is_negative, PI, x.like(0)));
}

// An operand of `add` or `sub`, times their `alpha`.
Expr times_alpha(Terms &t, size_t operand) {
    const c10::Scalar alpha = t.value(2).toScalar();
    require(!alpha.isComplex() && (alpha.isBoolean() ? t.type == c10::kBool
                                                     : alpha.isIntegral(false) || c10::isFloatingType(t.type)));
    return alpha.toDouble() == 1 ? t[operand] : t[operand] * t[2];
}

Expr subtract(Terms &t, size_t from, size_t taken) {
    require(t.type_of(0) != c10::kBool && t.type_of(1) != c10::kBool);
    return t[from] - times_alpha(t, taken);
}

// The CPU refuses to divide integers by zero. A zero on the device goes unnoticed.
Expr divisor(Terms &t) {
    const std::optional<c10::Scalar> known = t.on_host(1);
    require(t.type != c10::kBool && (c10::isFloatingType(t.type) || !known || known->toDouble() != 0));
    return t[1];
}

Expr divide(Terms &t) {
    if (!t.has(2)) {
        return t[0] / t[1];
    }
    if (t.value(2).toStringView() == "floor") {
        return floor_divide(t[0], divisor(t));
    }
    require(t.value(2).toStringView() == "trunc");
    const Expr quotient = t[0] / divisor(t);
    if (!quotient.is_float()) {
        return quotient;
    }
    const bool has_wide_divisor = !t.value(1).isTensor() || t.value(1).toTensor().numel() == 1;
    return trunc(has_wide_divisor ? quotient : quotient.cast(element_of(t.type)));
}

Expr integer_power(Expr base, Expr exponent, int bits) {
    Expr result = base.like(1);
    Expr factor = base;
    for (int bit = 0; bit < bits; ++bit) {
        result = where(((exponent >> bit) & 1) == 1, result * factor, result);
        factor = square(factor);
    }
    return where((exponent < 0) & (abs(base) != 1), 0, result);
}

Expr power(Terms &t) {
    const bool is_float = c10::isFloatingType(t.type);
    if (!t.value(1).isTensor()) {
        // The exponents that the CPU also treats apart, with other results at infinity and at -0.
        const double exponent = t.value(1).toScalar().toDouble();
        require(is_float || exponent >= 0);
        require_to_fit(t.value(1).toScalar(), t.type);
        const Expr x = t[0];
        const double size = std::abs(exponent);
        if (size == 0.5 || size == 1 || size == 2 || exponent == 3) {
            const Expr positive = size == 0.5 ? sqrt(x) : size == 1 ? x : size == 2 ? x * x : x * x * x;
            return exponent < 0 ? 1 / positive : positive;
        }
    }
    return is_float ? pow(t[0], t[1]) : integer_power(t[0], t[1], bits_in(t.type));
}

Expr greatest_common_divisor(Terms &t) {
    Expr a = abs(t[0]);
    Expr b = abs(t[1]);
    // Euclid's algorithm is slowest on Fibonacci's numbers, which gain 0.69 bits a step.
    for (int step = 0; step < bits_in(t.type) * 3 / 2; ++step) {
        const Expr rest = a % b;
        a = where(b == 0, a, b);
        b = rest;
    }
    return a;
}

Expr shift_left(Terms &t) { return where((t[1] < 0) | (t[1] >= bits_in(t.type)), 0, t[0] << t[1]); }

Expr shift_right(Terms &t) {
    const int most = t[0].dtype().bits - 1;
    return t[0] >> where((t[1] < 0) | (t[1] > most), most, t[1]);
}

Expr round_to_decimals(Terms &t) {
    if (!t.has(1)) {
        return t[0].is_float() ? rint(t[0]) : t[0];
    }
    require(t[0].is_float());
    const int64_t decimals = t.value(1).toInt();
    const Expr scale = t.number(std::pow(10.0, std::abs(decimals)));
    return decimals < 0 ? rint(t[0] / scale) * scale : rint(t[0] * scale) / scale;
}

// For `clamp_min` and `clamp_max`, which take bools only between tensors.
Expr only_bound(Terms &t) {
    require(t.type != c10::kBool || t.value(1).isTensor());
    return t.stored(1);
}

Expr clamp_between(Terms &t) {
    require(t.has(1) || t.has(2));
    const Expr raised = t.has(1) ? maximum(t[0], t.stored(1)) : t[0];
    return t.has(2) ? minimum(raised, t.stored(2)) : raised;
}

Expr interpolate(Terms &t) {
    const bool has_weights = t.value(2).isTensor() && t.value(2).toTensor().dim() != 0;
    require(t.type_of(0) == t.type && t.type_of(1) == t.type && (!has_weights || t.type_of(2) == t.type));
    // From the nearer end, so that weights of 0 and 1 are exact.
    const Expr span = t[1] - t[0];
    return where(abs(t[2]) < 0.5, t[0] + t[2] * span, t[1] - span * (1 - t[2]));
}

Expr add_quotient(Terms &t) {
    require(c10::isFloatingType(t.type_of(1)) || c10::isFloatingType(t.type_of(2)));
    return t[0] + t[3] * t[1] / t[2];
}

Expr fill_masked(Terms &t) {
    require(!t.value(2).isTensor() || t.value(2).toTensor().dim() == 0);
    return where(t[1], t.stored(2), t[0]);
}

Expr replace_non_finite(Terms &t) {
    const Expr x = t[0];
    if (!x.is_float()) {
        return x;
    }
    const auto given_or = [&](size_t index, double otherwise) {
        return t.number(t.has(index) ? t.value(index).toDouble() : otherwise);
    };
    const double largest = largest_float(t.type);
    const Expr bounded = where(x == INF, given_or(2, largest), where(x == -INF, given_or(3, -largest), x));
    return where(is_nan(x), given_or(1, 0), bounded);
}

Expr next_after(Terms &t) {
    if (t.type == c10::kHalf) {
        decline("the primitives cannot step through f16");
    }
    // A bf16 is the upper half of an f32.
    const Expr from = t[0];
    const Expr to = t[1];
    const Expr step = bits_of(from).like(t.type == c10::kBFloat16 ? 1 << 16 : 1);
    const Expr moved = (bits_of(from) + where((from < to) ^ (from < 0), step, -step)).bitcast(from.dtype());
    const Expr least = copy_sign(step.bitcast(from.dtype()), to);
    return where(is_nan(from) | is_nan(to), from + to, where(from == to, to, where(from == 0, least, moved)));
}

Expr load_exponent(Terms &t) {
    return c10::isFloatingType(t.type_of(1)) ? t[0] * exp2(t[1]) : times_power_of_two(t[0], t[1]);
}

Expr log_of_sum(Expr a, Expr b, Expr correction) {
    return where(is_infinite(a) & (a == b), a, maximum(a, b) + correction);
}

Expr times_logarithm(Expr x, Expr y, Expr logarithm) { return where((x == 0) & !is_nan(y), 0, x * logarithm); }
Expr sign(Expr x) { return (x > 0).cast(x.dtype()) - (x < 0).cast(x.dtype()); }
Expr other_leg(Expr x) { return sqrt((1 - x) * (1 + x)); }
Expr never(Expr x) { return x < x; }

const PointwiseRow ROWS[] = {
    {"add", ANY_TYPE, [](Terms &t) { return t[0] + times_alpha(t, 1); }},
    {"sub", NUMBERS, [](Terms &t) { return subtract(t, 0, 1); }},
    {"rsub", NUMBERS, [](Terms &t) { return subtract(t, 1, 0); }},
    {"mul", ANY_TYPE | WIDE_FACTOR, [](Expr a, Expr b) { return a * b; }},
    {"div", TO_FLOAT | WIDE_FACTOR, divide},
    {"floor_divide", NUMBERS | WIDE_FACTOR, [](Terms &t) { return floor_divide(t[0], divisor(t)); }},
    {"remainder", NUMBERS, [](Terms &t) { return remainder(t[0], divisor(t)); }},
    {"fmod", NUMBERS, [](Terms &t) { return t[0] % divisor(t); }},
    {"pow", NUMBERS, power},
    {"gcd", INTEGERS, greatest_common_divisor},
    {"lcm", INTEGERS, [](Terms &t) { return abs(t[0] / greatest_common_divisor(t) * t[1]); }},
    {"addcmul", NUMBERS, [](Expr x, Expr a, Expr b, Expr value) { return x + value * a * b; }},
    {"addcdiv", FLOATS, add_quotient},
    {"lerp", FLOATS, interpolate},

    {"neg", NUMBERS | SAME_TYPE, [](Expr x) { return -x; }},
    {"abs", NUMBERS | SAME_TYPE, [](Expr x) { return abs(x); }},
    {"sign", ANY_TYPE | SAME_TYPE, sign},
    {"sgn", ANY_TYPE | SAME_TYPE, sign},
    {"conj_physical", ANY_TYPE | SAME_TYPE, [](Expr x) { return x; }},
    {"angle", TO_FLOAT, angle_of_real},
    {"ceil", NUMBERS | SAME_TYPE, [](Expr x) { return x.is_float() ? ceil(x) : x; }},
    {"floor", NUMBERS | SAME_TYPE, [](Expr x) { return x.is_float() ? floor(x) : x; }},
    {"trunc", NUMBERS | SAME_TYPE, [](Expr x) { return x.is_float() ? trunc(x) : x; }},
    {"round", NUMBERS | SAME_TYPE, round_to_decimals},
    {"frac", FLOATS | SAME_TYPE, [](Expr x) { return x - trunc(x); }},
    {"copysign", TO_FLOAT, copy_sign},
    {"nextafter", FLOATS, next_after},
    {"ldexp", TO_FLOAT, load_exponent},
    {"nan_to_num", ANY_TYPE | SAME_TYPE, replace_non_finite},

    {"maximum", ANY_TYPE, [](Expr a, Expr b) { return maximum(a, b); }},
    {"minimum", ANY_TYPE, [](Expr a, Expr b) { return minimum(a, b); }},
    {"fmax", ANY_TYPE, [](Expr a, Expr b) { return where(is_nan(a) | (a < b), b, a); }},
    {"fmin", ANY_TYPE, [](Expr a, Expr b) { return where(is_nan(a) | (b < a), b, a); }},
    {"clamp", NUMBERS | SAME_OUT_WITH_NUMBERS, clamp_between},
    {"clamp_min", ANY_TYPE | SAME_OUT_WITH_NUMBERS, [](Terms &t) { return maximum(t[0], only_bound(t)); }},
    {"clamp_max", ANY_TYPE | SAME_OUT_WITH_NUMBERS, [](Terms &t) { return minimum(t[0], only_bound(t)); }},
    {"heaviside", ANY_TYPE | SAME_TYPE, [](Expr x, Expr y) { return where(x == 0, y, (x > 0).cast(x.dtype())); }},
    {"where", ANY_TYPE | SAME_OUT, [](Expr condition, Expr a, Expr b) { return where(condition, a, b); }},
    {"masked_fill", ANY_TYPE | SAME_OUT | CONTIGUOUS, fill_masked},

    {"eq", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a == b; }},
    {"ne", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a != b; }},
    {"lt", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a < b; }},
    {"le", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a <= b; }},
    {"gt", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a > b; }},
    {"ge", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return a >= b; }},
    {"logical_not", ANY_TYPE | PREDICATE, [](Expr x) { return x == 0; }},
    {"logical_and", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return (a != 0) & (b != 0); }},
    {"logical_or", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return (a != 0) | (b != 0); }},
    {"logical_xor", ANY_TYPE | PREDICATE, [](Expr a, Expr b) { return (a != 0) ^ (b != 0); }},
    {"isnan", ANY_TYPE | PREDICATE | SAME_OUT, is_nan},
    {"isinf", ANY_TYPE | PREDICATE | SAME_OUT, [](Expr x) { return x.is_float() ? is_infinite(x) : never(x); }},
    {"isposinf", ANY_TYPE | PREDICATE | SAME_OUT, [](Expr x) { return x.is_float() ? x == INF : never(x); }},
    {"isneginf", ANY_TYPE | PREDICATE | SAME_OUT, [](Expr x) { return x.is_float() ? x == -INF : never(x); }},
    {"signbit", ANY_TYPE | PREDICATE | SAME_OUT, [](Expr x) { return x.is_float() ? sign_bit(x) : x < 0; }},

    {"bitwise_not", INTEGERS | BOOLS | SAME_TYPE, [](Terms &t) { return t.type == c10::kBool ? t[0] == 0 : ~t[0]; }},
    {"bitwise_and", INTEGERS | BOOLS, [](Expr a, Expr b) { return a & b; }},
    {"bitwise_or", INTEGERS | BOOLS, [](Expr a, Expr b) { return a | b; }},
    {"bitwise_xor", INTEGERS | BOOLS, [](Expr a, Expr b) { return a ^ b; }},
    {"bitwise_left_shift", INTEGERS, shift_left},
    {"bitwise_right_shift", INTEGERS, shift_right},
    {"__lshift__", INTEGERS, shift_left},
    {"__ilshift__", INTEGERS, shift_left},
    {"__rshift__", INTEGERS, shift_right},
    {"__irshift__", INTEGERS, shift_right},

    {"reciprocal", TO_FLOAT, [](Expr x) { return 1 / x; }},
    {"sqrt", TO_FLOAT, [](Expr x) { return sqrt(x); }},
    {"rsqrt", TO_FLOAT, [](Expr x) { return 1 / sqrt(x); }},
    {"hypot", FLOATS, formulas::hypot},
    {"exp", TO_FLOAT, [](Expr x) { return exp(x); }},
    {"exp2", TO_FLOAT, formulas::exp2},
    {"expm1", TO_FLOAT, [](Expr x) { return expm1(x); }},
    {"log", TO_FLOAT, [](Expr x) { return log(x); }},
    {"log2", TO_FLOAT, formulas::log2},
    {"log10", TO_FLOAT, formulas::log10},
    {"log1p", TO_FLOAT, [](Expr x) { return log1p(x); }},
    {"logaddexp", FLOATS, [](Expr a, Expr b) { return log_of_sum(a, b, log1p(exp(-abs(a - b)))); }},
    {"logaddexp2", FLOATS, [](Expr a, Expr b) { return log_of_sum(a, b, log1p(exp2(-abs(a - b))) / LN2); }},
    {"xlogy", TO_FLOAT, [](Expr x, Expr y) { return times_logarithm(x, y, log(y)); }},
    {"special_xlog1py", TO_FLOAT, [](Expr x, Expr y) { return times_logarithm(x, y, log1p(y)); }},
    {"sin", TO_FLOAT, [](Expr x) { return sin(x); }},
    {"cos", TO_FLOAT, [](Expr x) { return cos(x); }},
    {"tan", TO_FLOAT, [](Expr x) { return tan(x); }},
    {"asin", TO_FLOAT, [](Expr x) { return atan2(x, other_leg(x)); }},
    {"acos", TO_FLOAT, [](Expr x) { return atan2(other_leg(x), x); }},
    {"atan", TO_FLOAT, [](Expr x) { return atan2(x, 1); }},
    {"atan2", TO_FLOAT, [](Expr y, Expr x) { return atan2(y, x); }},
    {"sinh", TO_FLOAT, formulas::sinh},
    {"cosh", TO_FLOAT, formulas::cosh},
    {"tanh", TO_FLOAT, [](Expr x) { return tanh(x); }},
    {"asinh", TO_FLOAT, formulas::asinh},
    {"acosh", TO_FLOAT, formulas::acosh},
    {"atanh", TO_FLOAT, formulas::atanh},
};

std::tuple<at::Tensor, at::Tensor> lower_frexp(const at::Tensor &self) {
    require_floats(self);
    const at::Tensor mantissa = pointwise_result(self, self.scalar_type());
    const at::Tensor exponent = pointwise_result(self, c10::kInt);
    Pass pass;
    const Split parts = split_exponent(pass.load(self));
    pass.store(mantissa, parts.mantissa);
    pass.store(exponent, parts.exponent);
    pass.map();
    return {mantissa, exponent};
}

} // namespace
} // namespace arithmetic

void add_arithmetic_rows(Table &table) {
    add_pointwise(table, arithmetic::ROWS);
    table.add("aten::frexp.Tensor", arithmetic::lower_frexp);
}

} // namespace opdock_torch

#include "lowering/formulas.h"

namespace opdock_torch::formulas {
namespace {

// Past this, `x * x + 1` rounds to `x * x`.
constexpr double HUGE_ARGUMENT = 1e9;

int fraction_bits(Expr x) { return is_double(x) ? 52 : 23; }
int exponent_bias(Expr x) { return is_double(x) ? 1023 : 127; }

// For a whole number `n` in the range of normal exponents.
Expr power_of_two(Expr n) {
    const Expr biased = n.cast(is_double(n) ? OPDOCK_I64 : OPDOCK_I32) + exponent_bias(n);
    return (biased << fraction_bits(n)).bitcast(n.dtype());
}

// Whether a truncated quotient with this remainder is one more than the floored quotient.
Expr was_rounded_up(Expr rest, Expr divisor) { return (rest != 0) & ((rest < 0) ^ (divisor < 0)); }

} // namespace

Split split_exponent(Expr x) {
    const int shift = fraction_bits(x);
    const int bias = exponent_bias(x);
    const Expr is_subnormal = abs(x) < std::ldexp(1.0, 1 - bias);
    const Expr bits = bits_of(where(is_subnormal, x * std::ldexp(1.0, shift), x));
    const Expr exponent = ((bits >> shift) & (2 * bias + 1)) - (bias - 1);
    const Expr mantissa = (bits - (exponent << shift)).bitcast(x.dtype());
    const Expr splits = is_finite(x) & (x != 0);
    const Expr unscaled = where(is_subnormal, exponent - shift, exponent);
    return {where(splits, mantissa, x), where(splits, unscaled.cast(x.dtype()), 0)};
}

Expr times_power_of_two(Expr x, Expr n) {
    // Three normal factors reach from the least number to the greatest.
    const int most = 3 * (exponent_bias(x) - 3);
    const Expr total = clamp(n, -most, most);
    const Expr third = trunc(total / 3);
    const Expr factor = power_of_two(third);
    return x * power_of_two(total - 2 * third) * factor * factor;
}

Expr exp2(Expr x) {
    const Expr bounded = clamp(x, -2000, 2000);
    const Expr whole = rint(bounded);
    return times_power_of_two(exp((bounded - whole) * LN2), whole);
}

Expr log2(Expr x) {
    const auto [mantissa, exponent] = split_exponent(x);
    const Expr is_low = mantissa < SQRT_HALF;
    return where(is_low, exponent - 1, exponent) + log(where(is_low, 2 * mantissa, mantissa)) * std::numbers::log2e;
}

Expr log10(Expr x) {
    const Expr estimate = log(x) * std::numbers::log10e;
    const Expr whole = rint(estimate);
    return where(pow(10, whole) == x, whole, estimate);
}

Expr sinh(Expr x) {
    const Expr grown = expm1(abs(x));
    // `exp(x)` overflows a little before the result does.
    const Expr root = exp(abs(x) / 2);
    return copy_sign(where(abs(x) < 40, (grown + grown / (grown + 1)) / 2, root / 2 * root), x);
}

Expr cosh(Expr x) {
    const Expr root = exp(abs(x) / 2);
    return root / 2 * root + 0.5 / root / root;
}

Expr asinh(Expr x) {
    const Expr a = abs(x);
    return copy_sign(where(a > HUGE_ARGUMENT, log(a) + LN2, log1p(a + a * a / (1 + sqrt(1 + a * a)))), x);
}

Expr acosh(Expr x) {
    const Expr past_one = x - 1;
    return where(x > HUGE_ARGUMENT, log(x) + LN2, log1p(past_one + sqrt(past_one) * sqrt(x + 1)));
}

Expr atanh(Expr x) { return copy_sign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x); }

Expr hypot(Expr a, Expr b) {
    const Expr larger = maximum(abs(a), abs(b));
    // A power of two, so that scaling is exact, and the squares neither overflow nor vanish.
    const double far = std::ldexp(1.0, is_double(a) ? 600 : 90);
    const double near = std::ldexp(1.0, is_double(a) ? 450 : 45);
    const Expr scale = where(larger > near, 1 / far, where(larger < 1 / near, far, a.like(1)));
    return where(is_infinite(a) | is_infinite(b), INF, sqrt(square(a * scale) + square(b * scale)) / scale);
}

Expr floor_divide(Expr a, Expr b) {
    const Expr rest = a % b;
    const Expr excess = was_rounded_up(rest, b).cast(a.dtype());
    if (!a.is_float()) {
        return a / b - excess;
    }
    // `floor(a / b)` would be one too many where the division rounds up to a whole number.
    const Expr quotient = (a - rest) / b - excess;
    const Expr whole = floor(quotient) + (quotient - floor(quotient) > 0.5).cast(a.dtype());
    return where(b == 0, a / b, where(quotient == 0, copy_sign(a.like(0), a / b), whole));
}

Expr remainder(Expr a, Expr b) {
    const Expr rest = a % b;
    return where(was_rounded_up(rest, b), rest + b, rest);
}

} // namespace opdock_torch::formulas

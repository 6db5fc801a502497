// Elementary functions that programs have no instruction for. Each takes and gives floats of one type.
#pragma once

#include "lowering/launch.h"

#include <limits>
#include <numbers>

namespace opdock_torch::formulas {

inline constexpr double PI = std::numbers::pi;
inline constexpr double LN2 = std::numbers::ln2;
inline constexpr double SQRT_HALF = std::numbers::sqrt2 / 2;
inline constexpr double INF = std::numeric_limits<double>::infinity();
inline constexpr double NOT_A_NUMBER = std::numeric_limits<double>::quiet_NaN();

inline bool is_double(Expr x) { return x.dtype().bits == 64; }
inline Expr is_nan(Expr x) { return x != x; }
inline Expr is_infinite(Expr x) { return abs(x) == INF; }
inline Expr is_finite(Expr x) { return abs(x) < INF; }
inline Expr square(Expr x) { return x * x; }
inline Expr sigmoid(Expr x) { return 1 / (1 + exp(-x)); }
inline Expr clamp(Expr x, Expr low, Expr high) { return minimum(maximum(x, low), high); }

// As an integer of the same width.
inline Expr bits_of(Expr x) { return x.bitcast(is_double(x) ? OPDOCK_I64 : OPDOCK_I32); }
inline Expr sign_bit(Expr x) { return bits_of(x) < 0; }
inline Expr copy_sign(Expr magnitude, Expr sign) { return where(sign_bit(sign), -abs(magnitude), abs(magnitude)); }

// `x` is `mantissa * 2^exponent`, with a mantissa from 1/2 to 1. The exponent is a float, and 0 if there is none.
struct Split {
    Expr mantissa;
    Expr exponent;
};
Split split_exponent(Expr x);

// `x * 2^n`, for a whole number `n`.
Expr times_power_of_two(Expr x, Expr n);

// These are exact at whole powers.
Expr exp2(Expr x);
Expr log2(Expr x);
Expr log10(Expr x);

Expr sinh(Expr x);
Expr cosh(Expr x);
Expr asinh(Expr x);
Expr acosh(Expr x);
Expr atanh(Expr x);
Expr hypot(Expr a, Expr b);

// These two also take integers, and round the quotient down, as Python does.
Expr floor_divide(Expr a, Expr b);
Expr remainder(Expr a, Expr b);

} // namespace opdock_torch::formulas

// Rows for special functions. A program has no loops, so each is a series or an iteration of fixed length.
#include "lowering/formulas.h"
#include "lowering/pointwise.h"
#include "lowering/rows.h"

namespace opdock_torch {
namespace special {
namespace {

using namespace formulas;

constexpr double HALF_SQRT_PI = 0.5 / std::numbers::inv_sqrtpi;
// B2, B4 and so on.
constexpr double BERNOULLI[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
// How far a recurrence moves an argument, so that an asymptotic series in these numbers converges fast.
constexpr int SHIFT = 10;

Expr digamma(Expr x) {
    const Expr positive = where(x < 0, 1 - x, x);
    const Expr far = positive + SHIFT;
    Expr series = x.like(0);
    for (int k = std::size(BERNOULLI); k > 0; --k) {
        series = (series + BERNOULLI[k - 1] / (2 * k)) / square(far);
    }
    Expr value = log(far) - 0.5 / far - series;
    for (int k = SHIFT - 1; k > 0; --k) {
        value = value - 1 / (positive + k);
    }
    value = value - 1 / positive;
    const Expr fraction = x - rint(x);
    return where(x < 0, where(fraction == 0, NOT_A_NUMBER, value - PI / tan(PI * fraction)), value);
}

// The sum of `(q + k)^-s` for positive `q`, by the Euler-Maclaurin formula.
Expr zeta_of_positive(Expr s, Expr q) {
    const Expr far = q + SHIFT;
    const Expr first_left_out = pow(far, -s);
    Expr sum = pow(far, 1 - s) / (s - 1) + first_left_out / 2;
    Expr derivative = first_left_out * s / far / 2;
    for (int k = 1; k <= int{std::size(BERNOULLI)}; ++k) {
        sum = sum + derivative * BERNOULLI[k - 1];
        derivative = derivative * (s + (2 * k - 1)) / far * (s + 2 * k) / far / ((2 * k + 1) * (2 * k + 2));
    }
    for (int k = SHIFT - 1; k >= 0; --k) {
        sum = sum + pow(q + k, -s);
    }
    return sum;
}

Expr zeta(Expr s, Expr q) {
    // For a negative `q`, the terms below 0 are the start of another sum, mirrored.
    const Expr fraction = q - floor(q);
    const Expr above = zeta_of_positive(s, where(q > 0, q, fraction));
    const Expr below = zeta_of_positive(s, 1 - fraction) - zeta_of_positive(s, 1 - q);
    const Expr mirrored = where(s == floor(s), above + where(s % 2 == 0, below, -below), NOT_A_NUMBER);
    const Expr value = where(q <= 0, where(fraction == 0, INF, mirrored), above);
    return where(s == 1, INF, where(s < 1, NOT_A_NUMBER, value));
}

Expr polygamma(Terms &t) {
    // The in-place form has its arguments the other way round.
    const size_t self = t.value(0).isTensor() ? 0 : 1;
    const int64_t order = t.value(1 - self).toInt();
    require(order >= 0);
    if (order == 0) {
        return digamma(t[self]);
    }
    return t.number((order % 2 ? 1 : -1) * std::tgamma(order + 1.0)) * zeta(t.number(order + 1.0), t[self]);
}

Expr multivariate_log_gamma(Terms &t) {
    constexpr int64_t MOST_TERMS = 256;
    const int64_t dimension = t.value(1).toInt();
    require(dimension >= 1 && dimension <= MOST_TERMS && t.type_of(0) != c10::kBool);
    Expr sum = t[0].like(dimension * (dimension - 1) * std::log(PI) / 4);
    for (int64_t term = 0; term < dimension; ++term) {
        sum = sum + lgamma(t[0] - term / 2.0);
    }
    return sum;
}

// `exp(x * x) * erfc(x)`, from Laplace's continued fraction where the factors would leave the range.
Expr erfcx(Expr x) {
    Expr fraction = x;
    for (int k = is_double(x) ? 30 : 12; k > 0; --k) {
        fraction = x + (k / 2.0) / fraction;
    }
    return where(x < (is_double(x) ? 4 : 3), exp(x * x) * erfc(x), std::numbers::inv_sqrtpi / fraction);
}

// The `x` at which `erf(x)` is `y` and `erfc(x)` is `rest`, for `y` from 0 to 1. Both are given, since only the smaller
// is known to full precision. Newton's method starts from Winitzki's approximation, and uses logarithms in the tail.
Expr inverse_erf(Expr y, Expr rest) {
    constexpr double WINITZKI = 0.147;
    const Expr logarithm = log(rest * (1 + y));
    const Expr middle = 2 / (PI * WINITZKI) + logarithm / 2;
    const Expr is_central = y < 0.5;
    Expr x = where(is_central, y * HALF_SQRT_PI * (1 + PI / 12 * y * y),
                   sqrt(sqrt(square(middle) - logarithm / WINITZKI) - middle));
    for (int step = 0; step < (is_double(y) ? 3 : 2); ++step) {
        const Expr scaled = erfcx(x);
        x = x + HALF_SQRT_PI * where(is_central, (y - erf(x)) * exp(x * x), (log(scaled) - x * x - log(rest)) * scaled);
    }
    return where(rest == 0, INF, x);
}

Expr normal_quantile(Expr p) {
    const Expr centered = 2 * p - 1;
    return copy_sign(std::numbers::sqrt2 * inverse_erf(abs(centered), 2 * minimum(p, 1 - p)), centered);
}

Expr log_normal_distribution(Expr x) {
    const Expr scaled = x * SQRT_HALF;
    return where(x < -1, log(erfcx(-scaled) / 2) - square(scaled), log1p(-erfc(scaled) / 2));
}

// `exp(-|x|)` times the modified Bessel function of order 0 or 1: a power series, and further out an asymptotic one.
Expr scaled_bessel_i(Expr x, int order) {
    const Expr a = abs(x);
    Expr near = x.like(1);
    for (int k = is_double(x) ? 36 : 18; k > 0; --k) {
        near = 1 + near * square(a) * (0.25 / (k * (k + order)));
    }
    Expr far = x.like(1);
    for (int k = is_double(x) ? 28 : 12; k > 0; --k) {
        far = 1 + far * (1 / a) * (((2 * k - 1) * (2 * k - 1) - 4 * order) / (8.0 * k));
    }
    const Expr value = where(a < (is_double(x) ? 19 : 9), (order == 0 ? near : near * a / 2) * exp(-a),
                             far / sqrt(a) * (SQRT_HALF * std::numbers::inv_sqrtpi));
    return order == 0 ? value : copy_sign(value, x);
}

Expr bessel_i0(Expr x) { return scaled_bessel_i(x, 0) * exp(abs(x)); }
Expr bessel_i1(Expr x) { return scaled_bessel_i(x, 1) * exp(abs(x)); }

// `exp(x)` times the modified Bessel function of the second kind, which is the integral of
// `exp(x - x * cosh(t)) * cosh(order * t)` over positive `t`. The trapezoid rule converges geometrically on it.
Expr scaled_bessel_k(Expr x, int order) {
    const int nodes = is_double(x) ? 96 : 40;
    // Below this, the first term of the power series is exact.
    const Expr is_tiny = x < (is_double(x) ? 1e-8 : 1e-4);
    const Expr step = 2 * asinh(sqrt((is_double(x) ? 20 : 10) / x)) / nodes;
    Expr sum = x.like(0.5);
    for (int node = 1; node <= nodes; ++node) {
        const Expr grown = expm1(step * node);
        const Expr cosh_less_one = square(grown) / (2 * grown + 2);
        const Expr height = exp(-x * cosh_less_one);
        sum = sum + (order == 0 ? height : height * (1 + cosh_less_one));
    }
    const Expr first_term = order == 0 ? LN2 - std::numbers::egamma - log(x) : 1 / abs(x);
    return where(x < 0, NOT_A_NUMBER, where(is_tiny, first_term * exp(x), where(x == INF, 0, sum * step)));
}

Expr sine_over_angle(Expr x) { return where(x == 0, 1, sin(x) / x); }

const PointwiseRow ROWS[] = {
    {"erf", TO_FLOAT, [](Expr x) { return erf(x); }},
    {"erfc", TO_FLOAT, [](Expr x) { return erfc(x); }},
    {"erfinv", TO_FLOAT, [](Expr y) { return copy_sign(inverse_erf(abs(y), 1 - abs(y)), y); }},
    {"special_erfcx", TO_FLOAT, erfcx},
    {"special_ndtri", TO_FLOAT, normal_quantile},
    {"special_log_ndtr", TO_FLOAT, log_normal_distribution},
    {"special_entr", TO_FLOAT, [](Expr x) { return where(x < 0, -INF, where(x == 0, 0, -x * log(x))); }},
    {"lgamma", TO_FLOAT, [](Expr x) { return lgamma(x); }},
    {"mvlgamma", TO_FLOAT, multivariate_log_gamma},
    {"digamma", TO_FLOAT, digamma},
    {"polygamma", TO_FLOAT, polygamma},
    {"special_zeta", TO_FLOAT, zeta},
    {"sinc", TO_FLOAT, [](Expr x) { return sine_over_angle(PI * x); }},
    {"special_spherical_bessel_j0", TO_FLOAT, [](Expr x) { return where(is_infinite(x), 0, sine_over_angle(x)); }},
    {"i0", TO_FLOAT, bessel_i0},
    {"special_i1", TO_FLOAT, bessel_i1},
    {"special_modified_bessel_i0", TO_FLOAT, bessel_i0},
    {"special_modified_bessel_i1", TO_FLOAT, bessel_i1},
    {"special_i0e", TO_FLOAT, [](Expr x) { return scaled_bessel_i(x, 0); }},
    {"special_i1e", TO_FLOAT, [](Expr x) { return scaled_bessel_i(x, 1); }},
    {"special_modified_bessel_k0", TO_FLOAT, [](Expr x) { return scaled_bessel_k(x, 0) * exp(-x); }},
    {"special_modified_bessel_k1", TO_FLOAT, [](Expr x) { return scaled_bessel_k(x, 1) * exp(-x); }},
    {"special_scaled_modified_bessel_k0", TO_FLOAT, [](Expr x) { return scaled_bessel_k(x, 0); }},
    {"special_scaled_modified_bessel_k1", TO_FLOAT, [](Expr x) { return scaled_bessel_k(x, 1); }},
};

} // namespace
} // namespace special

void add_special_rows(Table &table) { add_pointwise(table, special::ROWS); }

} // namespace opdock_torch

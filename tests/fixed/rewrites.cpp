// The rewritten instructions against C's `long double` functions. Takes the library, an adapter whose kernels have only
// the basic instructions, its device, and how many random arguments to draw from each range. Prints the worst errors.

#include <cmath>
#include <functional>
#include <limits>
#include <opdock.hpp>
#include <random>

#define LAST_ERROR opdock::api().opdock_last_error
#include "../support/assertions.h"

using opdock::Expr;
using Exact = long double;

struct Function {
    const char *name;
    double most_ulps;
    std::function<Expr(Expr, Expr)> in_program;
    std::function<Exact(Exact, Exact)> exact;
};

#define FUNCTION(name, ulps, ...)                                                    \
    Function{#name, ulps, [](Expr x, Expr y) { return (void)y, name(__VA_ARGS__); }, \
             [](Exact x, Exact y) { return (void)y, std::name(__VA_ARGS__); }}
#define UNARY(name, ulps) FUNCTION(name, ulps, x)

// docs/primitives.md states these bounds.
static const Function FUNCTIONS[] = {
    UNARY(abs, 0),   UNARY(ceil, 0), UNARY(trunc, 0), UNARY(rint, 0), UNARY(expm1, 3),  UNARY(log1p, 3),
    UNARY(tan, 3),   UNARY(tanh, 5), UNARY(erf, 3),   UNARY(erfc, 7), UNARY(lgamma, 5), FUNCTION(pow, 3, x, y),
    FUNCTION(atan2, 3, x, y),
};

template <typename Real>
using Limits = std::numeric_limits<Real>;

template <typename Real>
static std::vector<Real> special_values() {
    std::vector<Real> values{Limits<Real>::quiet_NaN()};
    const Real whole = 1 / Limits<Real>::epsilon();
    const Real sizes[] = {0, Limits<Real>::denorm_min(), Limits<Real>::min(), 1 / whole, 0.25, 0.5, 1, 1.5, 2, 2.5, 3,
                          8, 10, 28, whole / 2, whole, whole * 2, Limits<Real>::max(), Limits<Real>::infinity()};
    for (const Real size : sizes) {
        for (const Real value : {std::nextafter(size, Real{0}), size, std::nextafter(size, 2 * size + 1)}) {
            values.insert(values.end(), {value, -value});
        }
    }
    return values;
}

template <typename Real>
struct Arguments {
    std::vector<Real> x, y;

    // Every pair of special values, and random ones of every size.
    explicit Arguments(int count) {
        for (const Real first : special_values<Real>()) {
            for (const Real second : special_values<Real>()) add(first, second);
        }
        std::mt19937_64 random(1);
        const auto within = [&](double most) { return std::uniform_real_distribution<double>(-most, most)(random); };
        const auto of_any_size = [&](double octaves) { return std::copysign(std::exp2(within(octaves)), within(1)); };
        const double octaves = Limits<Real>::max_exponent;
        for (int index = 0; index < count; index++) {
            for (const double most : {1, 3, 9, 30}) add(within(most), within(most));
            add(of_any_size(octaves), of_any_size(octaves));
            add(within(9), std::rint(within(30)));
            // Powers that span the whole range, from bases of any size and from those next to 1.
            for (const double base : {std::abs(of_any_size(octaves)), 1 + within(0.5), 1 + of_any_size(10) / 2048}) {
                add(base, within(octaves + 20) / std::log2(static_cast<Real>(base)));
            }
        }
    }

    void add(double first, double second) {
        x.push_back(static_cast<Real>(first));
        y.push_back(static_cast<Real>(second));
    }
};

// In units in the last place of `size`. NaN, infinity and the sign of zero must be right.
template <typename Real>
static double error_of(Real got, Exact exact, Exact size) {
    const Real rounded = static_cast<Real>(exact);
    if (std::isnan(rounded) || std::isnan(got)) return std::isnan(rounded) == std::isnan(got) ? 0 : INFINITY;
    if (got == rounded) return std::signbit(got) == std::signbit(rounded) ? 0 : INFINITY;
    if (std::isinf(exact)) return INFINITY;
    const Exact past_the_end = std::copysign(std::ldexp(Exact{1}, Limits<Real>::max_exponent), got);
    const int exponent = std::max(std::ilogb(size), Limits<Real>::min_exponent - 1);
    const Exact unit = std::ldexp(Exact{Limits<Real>::epsilon()}, exponent);
    return std::abs((std::isinf(got) ? past_the_end : got) - exact) / unit;
}

// Below 0, `lgamma` is a difference, and has the error of its terms.
static Exact size_of(const Function &function, Exact x, Exact exact) {
    const bool is_difference = function.name == std::string("lgamma") && x < 0 && std::isfinite(x);
    return is_difference ? std::max({std::abs(exact), std::lgamma(-x), Exact{1}}) : exact;
}

template <typename Real>
static bool is_accurate(const opdock::Context &context, opdock_dtype dtype, int count) {
    const Arguments<Real> arguments(count);
    const std::vector<int64_t> shape{static_cast<int64_t>(arguments.x.size())};
    const opdock::Tensor xs(context, dtype, shape, arguments.x), ys(context, dtype, shape, arguments.y);
    const opdock::Tensor output(context, dtype, shape);
    bool is_within_bounds = true;
    for (const Function &function : FUNCTIONS) {
        opdock::ProgramBuilder builder;
        const Expr x = builder.load(0, dtype), y = builder.load(1, dtype);
        builder.store(0, dtype, function.in_program(x, y));
        builder.finish().map(context, {xs.get(), ys.get()}, {output.get()});
        const std::vector<Real> results = output.read<Real>();
        double worst = 0;
        size_t at = 0;
        for (size_t index = 0; index < results.size(); index++) {
            const Exact exact = function.exact(arguments.x[index], arguments.y[index]);
            const double error = error_of(results[index], exact, size_of(function, arguments.x[index], exact));
            if (!(error <= worst)) worst = error, at = index;
        }
        const bool passes = worst <= function.most_ulps;
        std::printf("%-7s f%d %5.2f ulp at (%.17g, %.17g), giving %.17g%s\n", function.name, dtype.bits, worst,
                    double{arguments.x[at]}, double{arguments.y[at]}, double{results[at]}, passes ? "" : "  TOO LARGE");
        is_within_bounds &= passes;
    }
    return is_within_bounds;
}

// Rewritten, this program is past the limit on instructions, so even a kernel for whole programs gets it in steps.
static void a_program_may_outgrow_the_limit(const opdock::Context &context) {
    const int terms = 60;
    const opdock::Tensor input(context, OPDOCK_F64, {2}, std::vector<double>{0.5, 7.25});
    const opdock::Tensor sums(context, OPDOCK_F64, {2}), total(context, OPDOCK_F64, {1});
    opdock::ProgramBuilder builder;
    const Expr x = builder.load(0, OPDOCK_F64);
    Expr sum = x;
    std::vector<double> expected = input.read<double>();
    for (int term = 0; term < terms; term++) {
        sum = sum + lgamma(x + term);
        expected = {expected[0] + std::lgamma(0.5 + term), expected[1] + std::lgamma(7.25 + term)};
    }
    builder.store(0, OPDOCK_F64, sum);
    builder.finish().map(context, {input.get()}, {sums.get()});
    builder.finish().reduce(context, OPDOCK_REDUCE_SUM, {0}, {input.get()}, {total.get()});
    for (const int index : {0, 1}) CHECK(std::abs(sums.read<double>()[index] - expected[index]) < 1e-10);
    CHECK(std::abs(total.read<double>()[0] - expected[0] - expected[1]) < 1e-10);
}

// The host would give right answers too.
static void nothing_fell_back(const char *name, const opdock::Device &device) {
    const opdock_op *op = nullptr;
    opdock_route_info route = opdock::sized<opdock_route_info>();
    opdock::check(opdock::api().opdock_op_find(name, &op));
    opdock::check(opdock::api().opdock_op_route_describe(op, device.get(), &route));
    CHECK(route.fallback_calls == 0);
}

int main(int, char **arguments) {
    opdock::load(arguments[1]);
    opdock::load_adapter(arguments[2]);
    const opdock::Device device(arguments[3]);
    const opdock::Context context(device);
    const int count = std::atoi(arguments[4]);
    const bool single = is_accurate<float>(context, OPDOCK_F32, count);
    const bool wide = is_accurate<double>(context, OPDOCK_F64, count);
    a_program_may_outgrow_the_limit(context);
    nothing_fell_back("map", device);
    nothing_fell_back("map_reduce", device);
    return single && wide ? 0 : 1;
}

// The program builder of opdock.hpp, against C++'s own arithmetic.

#include <cmath>
#include <opdock.hpp>

#define LAST_ERROR opdock::api().opdock_last_error
#include "../support/assertions.h"

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

static void maps_and_reduces(const opdock::Context &context) {
    const opdock::Tensor rows(context, OPDOCK_F32, {2, 3}, Floats{1, -2, 3, -4, 5, -6});
    const opdock::Tensor biases(context, OPDOCK_F32, {3}, Floats{1, 0, -1});
    const opdock::Tensor result(context, OPDOCK_F32, {2, 3}), sums(context, OPDOCK_F32, {2, 1});

    opdock::ProgramBuilder builder;
    const opdock::Expr x = builder.load(0, OPDOCK_F32), bias = builder.load(1, OPDOCK_F32);
    const opdock::Expr slope = builder.scalar(0, OPDOCK_F32), y = x + bias;
    builder.store(0, OPDOCK_F32, where(y > 0, y, y * slope));
    const opdock::Program biased_relu = builder.finish();

    biased_relu.map(context, {rows.get(), biases.get()}, {result.get()}, opdock::reals({0.5}));
    biased_relu.reduce(context, OPDOCK_REDUCE_SUM, {1}, {rows.get(), biases.get()}, {sums.get()}, opdock::reals({0}));

    CHECK(result.read<float>() == (Floats{2, -1, 2, -1.5, 5, -3.5}));
    CHECK(sums.read<float>() == (Floats{4, 5}));
    CHECK(builder.finish().get() == biased_relu.get());
}

// `formula` takes a double or an `Expr`, so the same text is its own reference.
template <typename Formula>
static void agrees_on_reals(const opdock::Context &context, Formula formula) {
    const std::vector<double> values{0.25, 0.5, 1.5, 2.75};
    const opdock::Tensor input(context, OPDOCK_F64, {4}, values), output(context, OPDOCK_F64, {4});
    opdock::ProgramBuilder builder;
    builder.store(0, OPDOCK_F64, formula(builder.load(0, OPDOCK_F64)));
    builder.finish().map(context, {input.get()}, {output.get()});
    const std::vector<double> results = output.read<double>();
    for (size_t index = 0; index < values.size(); index++) {
        const double expected = formula(values[index]);
        CHECK(std::abs(results[index] - expected) < 1e-12, "%g is not %g", results[index], expected);
    }
}

static void every_function_is_the_one_that_it_is_named_for(const opdock::Context &context) {
#define AGREES(formula) agrees_on_reals(context, [](auto x) { using namespace std; return formula; })
    AGREES((1 - x) / 3 + -x * 0.1);
    AGREES(floor(x) + 3 * ceil(x) + 9 * trunc(-x) + 27 * rint(x) + abs(1 - x));
    AGREES(sqrt(x) + 2 * exp(x) + 3 * expm1(x) + 5 * log(x) + 7 * log1p(x) + pow(2, x));
    AGREES(sin(x) + 2 * cos(x) + 3 * tan(x) + 5 * tanh(x) + 7 * atan2(x, 2));
    AGREES(erf(x) + 2 * erfc(x) + 3 * lgamma(x));
    AGREES(x < 1.5);
    AGREES(x <= 1.5);
    AGREES(x > 1.5);
    AGREES(x >= 1.5);
    AGREES((x == 0.5) | !(x != 1.5));
#undef AGREES
}

static void integers_are_exact(const opdock::Context &context) {
    const auto formula = [](auto count, auto step) { return ((count * step) % 7 ^ (count << 3)) & ~(count >> 50); };
    const int64_t start = (int64_t{1} << 53) + 1;
    const opdock::Tensor output(context, OPDOCK_I64, {2}), clamped(context, OPDOCK_I64, {2});
    opdock::ProgramBuilder builder;
    const opdock::Expr count = builder.counter(0), step = builder.scalar(0, OPDOCK_I64);
    builder.store(0, OPDOCK_I64, formula(count, step));
    builder.store(1, OPDOCK_I64, minimum(maximum(count, start + 1), start + 2));
    builder.finish().map(context, {}, {output.get(), clamped.get()}, {{5}, {}, {start, 4}});
    CHECK(output.read<int64_t>() == (Integers{formula(start, 5), formula(start + 4, 5)}));
    CHECK(clamped.read<int64_t>() == (Integers{start + 1, start + 2}));
}

static void slots_do_not_depend_on_the_order_of_evaluation(const opdock::Context &context) {
    const opdock::Tensor five(context, OPDOCK_F32, {1}, Floats{5}), three(context, OPDOCK_F32, {1}, Floats{3});
    opdock::ProgramBuilder builder;
    builder.store(0, OPDOCK_F32, builder.load(0, OPDOCK_F32) - builder.load(1, OPDOCK_F32));
    builder.finish().map(context, {five.get(), three.get()}, {five.get()});
    CHECK(five.read<float>() == Floats{2});
}

// Broadcasting leaves more loops than a kernel has, so the product reaches it in blocks.
static void a_later_block_that_is_declined_goes_to_the_host_alone() {
    const opdock::Context context{opdock::Device("sim")};
    const opdock::Op matmul("matmul");
    static int blocks = 0;
    const auto accepts_one = [](const opdock_call &, const void *) {
        if (blocks++ > 0) throw opdock::Error(OPDOCK_UNSUPPORTED, "not this one");
    };
    matmul.register_kernel("sim", sizeof(opdock_matmul_args), accepts_one, OPDOCK_KERNEL_REPLACE);
    const opdock::Tensor a(context, OPDOCK_F32, {2, 1, 2, 1, 1, 1}, Floats{1, 2, 3, 4});
    const opdock::Tensor b(context, OPDOCK_F32, {1, 2, 1, 2, 1, 1}, Floats{1, 10, 100, 1000});
    const opdock::Tensor product(context, OPDOCK_F32, {2, 2, 2, 2, 1, 1}, Floats(16, 1));
    matmul(context, a, b, product, 1, 1, product);
    // The kernel has left its block as it was, and the host has added to each of the others once.
    const Floats expected{1, 1, 1, 1, 101, 1001, 201, 2001, 4, 31, 5, 41, 301, 3001, 401, 4001};
    CHECK(product.read<float>() == expected);
}

static void a_primitive_has_no_composite() {
    for (const char *name : {"map", "map_reduce", "matmul", "gather", "scatter"}) {
        opdock_kernel_desc desc = opdock::sized<opdock_kernel_desc>();
        desc.op = name;
        desc.run = [](void *, const opdock_call *, const void *) -> opdock_status { return OPDOCK_OK; };
        desc.args_size = sizeof(opdock_map_reduce_args);
        CHECK(opdock::api().opdock_kernel_register(&desc) == OPDOCK_INVALID_ARGUMENT);
        CHECK(std::string(LAST_ERROR()).find("device_kind is NULL") != std::string::npos);
    }
}

static void a_kernel_gets_only_the_opcodes_that_it_names() {
    const opdock::Context context{opdock::Device("sim")};
    static uint64_t given = 0;
    const auto note = [](const opdock_call &, const void *args) {
        given = static_cast<const opdock_map_args *>(args)->program->opcodes;
    };
    const uint64_t erf_bit = OPDOCK_OPCODE_BIT(OPDOCK_OPCODE_ERF), opcodes = OPDOCK_OPCODES_BASIC | erf_bit;
    opdock::Op("map").register_kernel("sim", sizeof(opdock_map_args), note, OPDOCK_KERNEL_REPLACE, opcodes);
    opdock::ProgramBuilder builder;
    builder.store(0, OPDOCK_F32, tanh(erf(builder.load(0, OPDOCK_F32))));
    const opdock::Tensor x(context, OPDOCK_F32, {1});
    builder.finish().map(context, {x.get()}, {x.get()});
    CHECK((given & erf_bit) && !(given & ~opcodes));
}

template <typename Build>
static void is_refused(const char *cause, Build build) {
    std::string message;
    try {
        opdock::ProgramBuilder builder;
        builder.store(0, OPDOCK_F32, build(builder, builder.load(0, OPDOCK_I32)));
        builder.finish();
    } catch (const opdock::Error &error) {
        message = error.what();
    }
    CHECK(message.find(cause) != std::string::npos, "expected '%s', got '%s'", cause, message.c_str());
}

int main(int, char **arguments) {
    opdock::load(arguments[1]);
    for (const char *name : {"cpu", "sim"}) {
        const opdock::Context context{opdock::Device(name)};
        maps_and_reduces(context);
        every_function_is_the_one_that_it_is_named_for(context);
        integers_are_exact(context);
        slots_do_not_depend_on_the_order_of_evaluation(context);
    }
    a_later_block_that_is_declined_goes_to_the_host_alone();
    a_kernel_gets_only_the_opcodes_that_it_names();
    a_primitive_has_no_composite();
    opdock::ProgramBuilder other;
    is_refused("its operands are (i32, f32)", [](auto &builder, auto x) { return x + builder.scalar(0, OPDOCK_F32); });
    is_refused("meets an integer", [](auto &, auto x) { return x * 0.5; });
    is_refused("has no type", [](auto &, auto x) { return where(x > 0, 1, 2); });
    is_refused("another builder", [&](auto &, auto x) { return x + other.load(0, OPDOCK_I32); });
    is_refused("input 2, but not 1", [](auto &builder, auto x) { return x + builder.load(2, OPDOCK_I32); });
}

// What 1.1 added to opdock.hpp, as a dispatcher uses it.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <opdock.hpp>

#define CHECK(condition) \
    ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)))

using opdock::Expr;
using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

static void maps_and_reduces(const opdock::Context &context) {
    const opdock::Tensor rows(context, OPDOCK_F32, {2, 2}, Floats{1, -2, -4, 8}), result(context, OPDOCK_F32, {2, 2});
    const opdock::Tensor least(context, OPDOCK_F32, {2, 1}), positions(context, OPDOCK_I64, {2, 1});
    opdock::ProgramBuilder builder;
    const Expr x = builder.load(0, OPDOCK_F32);
    builder.store(0, OPDOCK_F32, where(x > 0, x, x * builder.scalar(0, OPDOCK_F32)));
    const opdock::Program leaky_relu = builder.finish();
    CHECK(builder.size() > 0 && leaky_relu.get()->inputs == 1);

    leaky_relu.map(context, {rows.get()}, {result.get()}, opdock::reals({0.5}));
    CHECK(result.read<float>() == (Floats{1, -1, -2, 8}));
    const opdock::Program::Tensors inputs{rows.get()};
    leaky_relu.reduce(context, OPDOCK_REDUCE_MIN, {1}, inputs, {least.get()}, opdock::reals({1}), positions.get());
    CHECK(least.read<float>() == (Floats{-2, -4}) && positions.read<int64_t>() == (Integers{1, 0}));
}

static void computes_with_floats(const opdock::Context &context) {
    const auto formula = [](auto x) {
        using namespace std;
        const auto rounded = floor(x) + ceil(x) + trunc(x) + rint(x) + abs(-x) / 2;
        const auto powers = sqrt(x) + exp(x) + expm1(x) + log(x) + log1p(x) + pow(x, 3);
        return rounded - powers + sin(x) + cos(x) + tan(x) + tanh(x) + atan2(x, 2) + erf(x) * erfc(x) + lgamma(x);
    };
    const opdock::Tensor value(context, OPDOCK_F64, {1}, std::vector<double>{0.75});
    opdock::ProgramBuilder builder;
    builder.store(0, OPDOCK_F64, formula(builder.load(0, OPDOCK_F64)));
    builder.finish().map(context, {value.get()}, {value.get()});
    CHECK(std::abs(value.read<double>()[0] - formula(0.75)) < 1e-12);
}

static void computes_with_integers(const opdock::Context &context) {
    const auto formula = [](auto count, auto step) {
        return (((count * step) % 7 ^ (count << 3)) & ~(count >> 1)) | 1;
    };
    const opdock::Tensor mixed(context, OPDOCK_I64, {2}), tests(context, OPDOCK_I64, {2});
    const opdock::Tensor random(context, OPDOCK_I64, {2});
    opdock::ProgramBuilder builder;
    const Expr count = builder.counter(0), zero = builder.constant(OPDOCK_I64, 0);
    CHECK(!count.is_float() && opdock_dtype_equal(count.like(1).dtype(), opdock::widened(OPDOCK_I64)));
    builder.store(0, OPDOCK_I64, formula(count, builder.scalar(0, OPDOCK_I64)));
    const Expr is_ten = (count < 11) & (count <= 10) & (count >= 10) & (count == 10) & !(count != 10);
    builder.store(1, OPDOCK_I64, maximum(minimum(is_ten.cast(OPDOCK_I64), 5), zero));
    builder.store(2, OPDOCK_I64, philox(zero, 0, 0).bitcast(OPDOCK_F64).bitcast(OPDOCK_I64) & 0xffffffff);
    const opdock::ProgramNumbers numbers{{5}, {}, {10, 4}};
    builder.finish().map(context, {}, {mixed.get(), tests.get(), random.get()}, numbers);
    CHECK(mixed.read<int64_t>() == (Integers{formula(10, 5), formula(14, 5)}));
    CHECK(tests.read<int64_t>() == (Integers{1, 0}) && random.read<int64_t>()[0] == 0x6627e8d5);
}

static void takes_instructions_and_registers_a_kernel_for_them(const opdock::Context &context) {
    const opdock::Program fill({{OPDOCK_OPCODE_CONSTANT, OPDOCK_F32, {0, 0, 0}, 0, 0, 2.5},
                                {OPDOCK_OPCODE_STORE, OPDOCK_F32, {0, 0, 0}, 0, 0, 0}});
    static int calls = 0;
    const opdock::Kernel decline = [](const opdock_call &, const void *) {
        calls++;
        throw opdock::Error(OPDOCK_UNSUPPORTED, "not yet");
    };
    const opdock::Op map("map");
    map.register_kernel("handles", sizeof(opdock_map_args), decline, 0, OPDOCK_OPCODES_1_1);
    const opdock::Tensor value(context, OPDOCK_F32, {1});
    map(context, fill, opdock::Program::Tensors{}, nullptr, nullptr, nullptr, opdock::Program::Tensors{value.get()});
    CHECK(calls > 0 && value.read<float>()[0] == 2.5);
}

static void uses_the_plain_parts(const opdock::Context &context) {
    const opdock::Api &api = opdock::api();
    auto info = opdock::sized<opdock_adapter_info>();
    CHECK(opdock::guard([&] { opdock::check(api.opdock_adapter_describe(0, &info)); }) == OPDOCK_OK);
    CHECK(opdock::guard([] { throw opdock::Error(OPDOCK_TIMEOUT, "late"); }) == OPDOCK_TIMEOUT);

    uint64_t slot = 0;
    CHECK(opdock::Argument(7).to_slot(OPDOCK_TYPE_I64, slot) && slot == 7);
    const opdock::Tensor value(context, OPDOCK_F32, {1});
    CHECK(value.buffer().get() == value.get()->data);
    const opdock::ProgramNumbers numbers{{1}, {2}, {3, 4}};
    CHECK(numbers.integers[0] == 1 && numbers.reals[0] == 2 && numbers.counters[1] == 4);
    static_assert(std::is_void_v<decltype(opdock::load())>);
}

int main(int, char **arguments) {
    opdock::load(arguments[1]);
    opdock::load_adapter(arguments[2]);
    for (const char *name : {"cpu", "sim", "handles"}) {
        const opdock::Context context{opdock::Device(name)};
        maps_and_reduces(context);
        computes_with_floats(context);
        computes_with_integers(context);
    }
    takes_instructions_and_registers_a_kernel_for_them(opdock::Context(opdock::Device("handles")));
    uses_the_plain_parts(opdock::Context(opdock::Device("cpu")));
    opdock::Group group;
    group.set_timeout(5);
    CHECK(group.info().timeout_seconds == 5);
}

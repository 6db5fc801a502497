// Uses OpenCL as a framework would: `client LIBOPDOCK SCENARIO`. It prints the library's log, and any error.

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <opdock.hpp>
#include <utility>

#define LAST_ERROR opdock::api().opdock_last_error
#include "../support/assertions.h"

using opdock::api;

static opdock::Context on_opencl() { return opdock::Context(opdock::Device("opencl")); }

static opdock::Program scaling(opdock_dtype dtype) {
    opdock::ProgramBuilder builder;
    const opdock::Expr x = builder.load(0, dtype), factor = builder.scalar(0, dtype);
    builder.store(0, dtype, x * factor);
    return builder.finish();
}

// Multiplies the rows of a matrix by `factor`, and checks the result.
template <typename Real>
static void scale(const opdock::Context &context, opdock_dtype dtype, int64_t rows, int64_t columns, Real factor) {
    std::vector<Real> values(static_cast<size_t>(columns));
    std::iota(values.begin(), values.end(), Real{1});
    const opdock::Tensor row(context, dtype, {columns}, values), output(context, dtype, {rows, columns});
    scaling(dtype).map(context, {row.get()}, {output.get()}, opdock::reals({factor}));
    const std::vector<Real> results = output.read<Real>();
    for (size_t index = 0; index < results.size(); index++) {
        CHECK(results[index] == values[index % values.size()] * factor, "at %zu", index);
    }
}

static void compute() { scale(on_opencl(), OPDOCK_F32, 3, 21, 0.5f); }

static void vary() {
    const opdock::Context context = on_opencl();
    for (const int64_t rows : {1, 2, 300}) {
        for (const int64_t columns : {1, 3, 16, 1000}) scale(context, OPDOCK_F32, rows, columns, float(rows + columns));
    }
}

static void both_floats() {
    compute();
    scale(on_opencl(), OPDOCK_F64, 3, 21, 0.1);
    const opdock_route_info route = opdock::Op("map").route(opdock::Device("opencl"));
    std::printf("%d fell back\n", int(route.fallback_calls));
}

static void remove_cache() {
    compute();
    std::filesystem::remove_all(std::getenv("OPDOCK_OPENCL_CACHE"));
    both_floats();
}

// Small whole numbers, so that sums are exact in any order.
static std::vector<float> numbers(int64_t count) {
    std::vector<float> values(static_cast<size_t>(count));
    for (size_t index = 0; index < values.size(); index++) values[index] = float(index * 7 % 11) - 4;
    return values;
}

static void add_ones(const opdock::Context &context, int64_t count, int ones) {
    opdock::ProgramBuilder builder;
    opdock::Expr x = builder.load(0, OPDOCK_F32);
    for (int done = 0; done < ones; done++) x = x + 1;
    builder.store(0, OPDOCK_F32, x);
    std::vector<float> expected = numbers(count);
    const opdock::Tensor values(context, OPDOCK_F32, {count}, expected);
    builder.finish().map(context, {values.get()}, {values.get()});
    for (float &value : expected) value += float(ones);
    CHECK(values.read<float>() == expected);
}

// Sums each row of a column times a row.
static void sum_rows(const opdock::Context &context, int64_t rows, int64_t columns) {
    opdock::ProgramBuilder builder;
    const opdock::Expr x = builder.load(0, OPDOCK_F32), y = builder.load(1, OPDOCK_F32);
    builder.store(0, OPDOCK_F32, x * y);
    std::vector<float> expected = numbers(rows);
    const std::vector<float> terms = numbers(columns);
    const opdock::Tensor column(context, OPDOCK_F32, {rows, 1}, expected), row(context, OPDOCK_F32, {columns}, terms);
    const opdock::Tensor sums(context, OPDOCK_F32, {rows, 1}, std::vector<float>(expected.size(), 0.5f));
    builder.finish().reduce(context, OPDOCK_REDUCE_SUM, {1}, {column.get(), row.get()}, {sums.get()});
    const float total = std::accumulate(terms.begin(), terms.end(), 0.0f);
    for (float &value : expected) value *= total;
    CHECK(sums.read<float>() == expected);
}

// Adds a product in place, so a block that is done twice shows. The first factor repeats one column.
static void multiply(const opdock::Context &context, int64_t side, int64_t depth) {
    const std::vector<float> left = numbers(side), right = numbers(depth * side);
    const opdock::Tensor column(context, OPDOCK_F32, {side, 1}, left), b(context, OPDOCK_F32, {depth, side}, right);
    const int64_t shape[] = {side, depth}, strides[] = {1, 0};
    opdock_tensor a = *column.get();
    a.shape = shape;
    a.strides = strides;
    std::vector<float> expected = numbers(side * side), sums(left.size());
    const opdock::Tensor c(context, OPDOCK_F32, {side, side}, expected);
    opdock::Op("matmul")(context, &std::as_const(a), b, c, 1.0, 1.0, c);
    for (size_t index = 0; index < right.size(); index++) sums[index % sums.size()] += right[index];
    for (size_t index = 0; index < expected.size(); index++) {
        expected[index] += left[index / sums.size()] * sums[index % sums.size()];
    }
    CHECK(c.read<float>() == expected);
}

static void reverse(const opdock::Context &context, int64_t count) {
    std::vector<int64_t> places(static_cast<size_t>(count));
    std::iota(places.rbegin(), places.rend(), 0);
    const std::vector<float> values = numbers(count);
    const opdock::Tensor table(context, OPDOCK_F32, {count, 1}, values), index(context, OPDOCK_I64, {count}, places);
    const opdock::Tensor output(context, OPDOCK_F32, {count});
    opdock::Op("gather")(context, table, opdock::Program::Tensors{index.get()}, 0, output);
    CHECK(output.read<float>() == std::vector<float>(values.rbegin(), values.rend()));
}

// The sum and the product are long enough to be split.
static void each_kernel() {
    const opdock::Context context = on_opencl();
    add_ones(context, 1000, 1);
    sum_rows(context, 3, 9000);
    multiply(context, 20, 1100);
    reverse(context, 1000);
}

static void product() { multiply(on_opencl(), 20, 20); }

static void long_calls() {
    const opdock::Context context = on_opencl();
    add_ones(context, 2'200'000, 250);
    sum_rows(context, 8200, 4200);
    multiply(context, 520, 3500);
}

static void divide() {
    opdock::ProgramBuilder builder;
    const opdock::Expr x = builder.load(0, OPDOCK_F32), y = builder.load(1, OPDOCK_F32);
    builder.store(0, OPDOCK_F32, x / y);
    const opdock::Context context = on_opencl();
    const opdock::Tensor value(context, OPDOCK_F32, {1}, std::vector<float>{41});
    builder.finish().map(context, {value.get(), value.get()}, {value.get()});
    std::printf("41 / 41 = %.9g\n", value.read<float>()[0]);
}

static void list_devices() {
    const opdock_device *device = nullptr;
    for (int64_t index = 0; api().opdock_device_at(index, &device) == OPDOCK_OK; index++) {
        std::printf("%s\n", opdock::Device(device).info().name);
    }
}

static void never_ask() {
    scale(opdock::Context(opdock::Device("cpu")), OPDOCK_F32, 1, 4, 2.0f);
    list_devices();
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        CHECK(line.find("libOpenCL") == line.npos && line.find("libopdock_opencl") == line.npos, "%s", line.c_str());
    }
}

static void ask_for_all() {
    opdock::check(api().opdock_adapter_load_on_demand());
    list_devices();
}

template <typename Body>
static void in_child(Body body) {
    std::fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        alarm(120);
        body();
        std::fflush(stdout);
        _exit(0);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0, "status %d", status);
}

static void forks() {
    list_devices();
    in_child(compute);
    const opdock::Context context = on_opencl();
    auto tensor = std::make_unique<opdock::Tensor>(context, OPDOCK_F32, std::vector<int64_t>{4});
    in_child([&] {
        CHECK(api().opdock_context_synchronize(&context) == OPDOCK_DEVICE_ERROR);
        std::printf("%s\n", api().opdock_last_error());
        tensor.reset();
    });
    compute();
}

static void exit_while_busy() {
    const opdock::Context context = on_opencl();
    const opdock::Tensor values(context, OPDOCK_F32, {1 << 22});
    const opdock::Program program = scaling(OPDOCK_F32);
    for (int call = 0; call < 50; call++) program.map(context, {values.get()}, {values.get()}, opdock::reals({0}));
    std::exit(0);
}

static void *allocated(const opdock_context &context, uint64_t bytes) {
    void *base = nullptr;
    opdock::check(api().opdock_memory_allocate(&context, bytes, 0, OPDOCK_MEMORY_DEVICE, &base));
    return base;
}

static void *freed(const opdock_context &context, void *base) {
    opdock::check(api().opdock_memory_free(&context, base, OPDOCK_MEMORY_DEVICE));
    return base;
}

static void reuse_memory() {
    const opdock::Context first = on_opencl();
    opdock::Context second = first;
    opdock_stream *stream = nullptr;
    opdock::check(api().opdock_stream_create(first.device, &stream));
    second.stream = stream;

    void *block = freed(first, allocated(first, 100000));
    CHECK(freed(first, allocated(first, 100001)) == block, "its own stream gets a block at once");
    CHECK(allocated(second, 100000) != block, "another stream must not, since queued work may use it");
    first.synchronize();
    CHECK(allocated(second, 100000) == block, "after a wait it may");
    allocated(first, uint64_t{1} << 50);
}

constexpr uint64_t MIB = 1 << 20;

static void report(const char *action, opdock_status status) {
    std::printf("%s: %s\n", action, api().opdock_status_name(status));
}

// For a device with 3 MiB free.
static void run_out() {
    const opdock::Context first = on_opencl();
    const opdock::Stream stream{opdock::Device(first.device)};
    const opdock::Context second(opdock::Device(first.device), stream);
    void *base = allocated(second, 2 * MIB), *refused = nullptr;
    report("device", api().opdock_memory_allocate(&first, 2 * MIB, 0, OPDOCK_MEMORY_DEVICE, &refused));
    report("pinned", api().opdock_memory_allocate(&first, 2 * MIB, 0, OPDOCK_MEMORY_PINNED, &refused));
    opdock::check(api().opdock_memory_copy(&second, base, 0, base, MIB, MIB, OPDOCK_COPY_ON_DEVICE));
    freed(second, base);
    report("freed by a busy stream", api().opdock_memory_allocate(&first, 2 * MIB, 0, OPDOCK_MEMORY_DEVICE, &base));
    compute();
}

// As a framework's cache does it: frees, and then a wait. The second wait is for the layer to report.
static void empty_cache() {
    const opdock::Context context = on_opencl();
    std::vector<void *> segments;
    for (int count = 0; count < 10; count++) segments.push_back(allocated(context, 16 * MIB));
    for (void *segment : segments) freed(context, segment);
    context.synchronize();
    context.synchronize();
}

static void lose_device() {
    compute();
    const opdock::Context context = on_opencl();
    const opdock::Tensor values(context, OPDOCK_F32, {4});
    scaling(OPDOCK_F32).map(context, {values.get()}, {values.get()}, opdock::reals({0}));
    void *base = nullptr;
    report("device", api().opdock_memory_allocate(&context, MIB, 0, OPDOCK_MEMORY_DEVICE, &base));
    report("pinned", api().opdock_memory_allocate(&context, MIB, 0, OPDOCK_MEMORY_PINNED, &base));
    context.synchronize();
}

int main(int count, char **arguments) {
#define SCENARIO(name) {#name, name}
    const std::map<std::string, void (*)()> scenarios{
        SCENARIO(compute),      SCENARIO(vary),        SCENARIO(both_floats),     SCENARIO(remove_cache),
        SCENARIO(each_kernel),  SCENARIO(long_calls),  SCENARIO(divide),          SCENARIO(never_ask),
        SCENARIO(ask_for_all),  SCENARIO(forks),       SCENARIO(exit_while_busy), SCENARIO(reuse_memory),
        SCENARIO(run_out),      SCENARIO(empty_cache), SCENARIO(lose_device),     SCENARIO(product),
    };
    try {
        CHECK(count == 3);
        opdock::load(arguments[1]);
        auto logger = opdock::sized<opdock_logger>();
        logger.level = OPDOCK_LOG_DEBUG;
        logger.write = [](void *, int32_t, const char *message) { std::printf("%s\n", message); };
        opdock::check(api().opdock_logger_set(&logger));
        scenarios.at(arguments[2])();
    } catch (const opdock::Error &error) {
        std::printf("%s: %s\n", api().opdock_status_name(error.status()), error.what());
        return 1;
    }
}

// Uses OpenCL as a framework would: `client LIBOPDOCK SCENARIO`. It prints the library's log, and any error.

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <numeric>
#include <opdock.hpp>

#define LAST_ERROR opdock::api().opdock_last_error
#include "../support/assertions.h"

using opdock::api;

static opdock::Context on_opencl() { return opdock::Context(opdock::Device("opencl")); }

static opdock::Program scaling(opdock_dtype dtype) {
    opdock::ProgramBuilder builder;
    const opdock::Expr x = builder.load(dtype), factor = builder.scalar(dtype);
    builder.store(dtype, x * factor);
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

int main(int count, char **arguments) {
    const std::map<std::string, void (*)()> scenarios{
        {"compute", compute},         {"vary", vary},
        {"both_floats", both_floats}, {"never_ask", never_ask},
        {"ask_for_all", ask_for_all}, {"forks", forks},
        {"reuse_memory", reuse_memory}, {"exit_while_busy", exit_while_busy},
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

// opdock.hpp, as a dispatcher uses it: through `dlopen`, with kernels that throw, on many threads.

#include <cstdio>
#include <cstdlib>
#include <opdock.hpp>
#include <optional>
#include <thread>

#define CHECK(condition) \
    ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)))

template <typename Body>
static bool throws(opdock_status status, const std::string &text, Body body) {
    try {
        body();
    } catch (const opdock::Error &error) {
        if (error.status() == status && std::string(error.what()).find(text) != std::string::npos) return true;
        std::fprintf(stderr, "got %d: %s\n", error.status(), error.what());
    }
    return false;
}

struct ScaleArgs {
    uint64_t size;
    const opdock_tensor *x;
    double factor;
    const opdock_list *offsets;
    const opdock_tensor *y;
};

static float &at(const opdock_tensor *tensor, int64_t index) {
    return reinterpret_cast<float *>(static_cast<char *>(tensor->data) +
                                     tensor->byte_offset)[index * tensor->strides[0]];
}

static opdock::Op define_scale() {
    const auto scale = opdock::Op::define("test::scale(tensor x, f64 factor, i64[]? offsets, out tensor y aliases x)",
                                          [](const opdock_call &, const void *slots) {
                                              const auto &args = *static_cast<const ScaleArgs *>(slots);
                                              if (args.x->shape[0] != args.y->shape[0])
                                                  throw opdock::Error(OPDOCK_INVALID_ARGUMENT, "sizes differ");
                                          });
    scale.register_kernel("cpu", sizeof(ScaleArgs), [](const opdock_call &, const void *slots) {
        const auto &args = *static_cast<const ScaleArgs *>(slots);
        if (args.factor < 0) throw std::domain_error("negative factor");
        for (int64_t index = 0; index < args.x->shape[0]; index++) {
            const int64_t offset = args.offsets ? static_cast<const int64_t *>(args.offsets->items)[index] : 0;
            at(args.y, index) = static_cast<float>(at(args.x, index) * args.factor + static_cast<double>(offset));
        }
    });
    return scale;
}

static void calls_and_exceptions(const opdock::Op &scale) {
    const opdock::Device sim("sim");
    const opdock::Stream stream(sim);
    const opdock::Context context(sim, stream);
    const opdock::Tensor x(context, OPDOCK_F32, {2}, std::vector<float>{1, 2}), longer(context, OPDOCK_F32, {3});
    scale(context, x, 3, std::vector<int64_t>{10, 20}, x);
    opdock::Event done(sim);
    done.record(context);
    done.synchronize();
    CHECK(done.done() && x.read<float>() == (std::vector<float>{13, 26}));
    CHECK(throws(OPDOCK_INVALID_ARGUMENT, "test::scale: sizes differ", [&] { scale(context, x, 1, nullptr, longer); }));
    CHECK(throws(OPDOCK_INTERNAL, "test::scale: negative factor", [&] { scale(context, x, -1.0, nullptr, x); }));
    CHECK(throws(OPDOCK_INVALID_ARGUMENT, "argument 1 does not fit", [&] { scale(context, x, x, nullptr, x); }));
    CHECK(throws(OPDOCK_INVALID_ARGUMENT, "have 32 bits, not 64", [&] { x.read<double>(); }));
    CHECK(throws(OPDOCK_INVALID_ARGUMENT, "overflows", [&] { opdock::Tensor(context, OPDOCK_F32, {1LL << 62}); }));
    CHECK(x.read<float>() == (std::vector<float>{13, 26}));
}

// A `new tensor` made by the CPU kernel reaches the caller on the device.
static void output_of_unknown_size() {
    struct Args {
        uint64_t size;
        const opdock_tensor *x;
        uint64_t kept;
    };
    const auto positive = opdock::Op::define("test::positive(tensor x, new tensor kept)");
    positive.register_kernel("cpu", sizeof(Args), [](const opdock_call &call, const void *slots) {
        const opdock_tensor *x = static_cast<const Args *>(slots)->x;
        std::vector<float> values;
        for (int64_t index = 0; index < x->shape[0]; index++) {
            if (at(x, index) > 0) values.push_back(at(x, index));
        }
        int64_t count = static_cast<int64_t>(values.size()), stride = 0;
        opdock_tensor kept;
        opdock::check(call.host->output_allocate(call.context, 1, OPDOCK_F32, 1, &count, &stride, &kept));
        for (int64_t index = 0; index < count; index++) at(&kept, index) = values[index];
    });
    struct Caller {
        opdock::Context context{opdock::Device("sim")};
        std::optional<opdock::Tensor> made;
    } caller;
    const opdock::Tensor x(caller.context, OPDOCK_F32, {4}, std::vector<float>{-1, 2, -3, 4});
    CHECK(throws(OPDOCK_INVALID_ARGUMENT, "needs context.output_allocate",
                 [&] { positive(caller.context, x, nullptr); }));
    caller.context.user = &caller;
    caller.context.output_allocate = [](void *user, int64_t, opdock_dtype dtype, int32_t ndim, const int64_t *shape,
                                        const opdock_tensor **out) {
        auto &[context, made] = *static_cast<Caller *>(user);
        *out = made.emplace(context, dtype, std::vector<int64_t>(shape, shape + ndim)).get();
        return opdock_status{OPDOCK_OK};
    };
    positive(caller.context, x, nullptr);
    CHECK(caller.made->read<float>() == (std::vector<float>{2, 4}));
}

static void groups_and_metrics() {
    const opdock::Device sim("sim");
    const opdock::Context context(sim);
    opdock::Group world;
    world.attach(sim);
    opdock::Group group = world.split(0, 0);
    CHECK(group.rank() == 0 && group.size() == 1 && group.info().device == sim.get() && !world.split(-1, 0).get());
    const opdock::Tensor x(context, OPDOCK_F32, {1}, std::vector<float>{3}), y(context, OPDOCK_F32, x.shape());
    const opdock::Op all_reduce("all_reduce");
    all_reduce(context, group, x, y, OPDOCK_REDUCE_SUM);
    CHECK(y.read<float>()[0] == 3 && all_reduce.route(sim).route == OPDOCK_ROUTE_COMPOSITE);
    CHECK(all_reduce.argument(0).value_type == OPDOCK_TYPE_GROUP && all_reduce.info().argument_count == 4);

    opdock::Metrics metrics;
    metrics.declare("samples", OPDOCK_METRIC_COUNTER);
    metrics.declare("loss", OPDOCK_METRIC_MEAN);
    metrics.add("samples", 5);
    metrics.record("loss", 1);
    metrics.record("loss", 4, 2);
    metrics.reduce(group.get());
    CHECK(metrics["samples"].count == 5 && metrics["loss"].value == 3);

    group.abort("enough");
    CHECK(throws(OPDOCK_ABORTED, "enough", [&] { group.check(); }) && group.shrink().size() == 1);
}

static void buffers_and_events() {
    const opdock::Device sim("sim");
    const opdock::Stream imported(sim, nullptr);
    const opdock::Context context(sim, imported);
    opdock::Event start(sim), end(sim);
    start.record(context);
    for (const int32_t memory : {OPDOCK_MEMORY_DEVICE, OPDOCK_MEMORY_PINNED}) {
        const opdock::Buffer buffer(context, 4, memory);
        char text[3] = {};
        buffer.write("abcd", buffer.bytes());
        buffer.read(text, 2, 1);
        CHECK(text == std::string("bc") && throws(OPDOCK_INVALID_ARGUMENT, "fit", [&] { buffer.read(text, 2, 3); }));
    }
    end.record(context);
    end.wait(context);
    CHECK(start.seconds_until(end) > 0);
}

static void dispatch_while_adapters_load(const opdock::Op &scale, const std::string &adapter) {
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 6; thread++) {
        threads.emplace_back([&, thread] {
            const opdock::Context context{opdock::Device(thread % 2 ? "sim" : "cpu")};
            const opdock::Tensor x(context, OPDOCK_F32, {1}, std::vector<float>{0});
            for (int step = 0; step < 40; step++) {
                scale(context, x, 1, std::vector<int64_t>{1}, x);
                opdock::Op::define("test::extra" + std::to_string(step) + "()");
                if (step == 20) CHECK(opdock::load_adapter(adapter).name == std::string("handles"));
            }
            CHECK(x.read<float>()[0] == 40);
        });
    }
    for (auto &thread : threads) thread.join();
}

int main(int, char **arguments) {
    const std::string library = arguments[1], adapter = arguments[2];
    CHECK(throws(OPDOCK_LOAD_FAILED, "call opdock::load first", [] { opdock::Device("cpu"); }));
    CHECK(throws(OPDOCK_LOAD_FAILED, "missing.so", [] { opdock::load("/missing.so"); }));
    CHECK(throws(OPDOCK_LOAD_FAILED, "so it is not libopdock", [&] { opdock::load(adapter); }));

    // What the library has registered survives its being closed and opened again.
    void *first = dlopen(library.c_str(), RTLD_NOW);
    const auto load_adapter = reinterpret_cast<decltype(&opdock_adapter_load)>(dlsym(first, "opdock_adapter_load"));
    CHECK(load_adapter("/missing.so", nullptr) == OPDOCK_NOT_FOUND && dlclose(first) == 0);
    opdock::load(library);
    CHECK(std::strstr(opdock::api().opdock_last_error(), "/missing.so"));

    const opdock::Op scale = define_scale();
    calls_and_exceptions(scale);
    output_of_unknown_size();
    groups_and_metrics();
    buffers_and_events();
    dispatch_while_adapters_load(scale, adapter);
    for (const char *device : {"sim:0", "sim:1"}) opdock::Context(opdock::Device(device)).synchronize();
}

// Times a cached `map` of 16 elements beside the driver's bare launch of the same sum, on one queue.
// Usage: launch LIBOPDOCK LAUNCHES. It waits after that many, and prints the seconds for each: ours, then the bare one.

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <opdock.hpp>

constexpr int64_t elements = 16;
constexpr int rounds = 201;

static void check(cl_int status) {
    if (status != CL_SUCCESS) throw std::runtime_error("OpenCL's error " + std::to_string(status));
}

static cl_kernel build_sum(cl_command_queue queue) {
    const char *source =
        "kernel void add(global const float16 *a, global const float16 *b, global float16 *sum) { *sum = *a + *b; }";
    cl_context context;
    check(clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, nullptr));
    cl_int status;
    const cl_program program = clCreateProgramWithSource(context, 1, &source, nullptr, &status);
    check(status);
    check(clBuildProgram(program, 0, nullptr, "-w", nullptr, nullptr));
    const cl_kernel kernel = clCreateKernel(program, "add", &status);
    check(status);
    return kernel;
}

template <typename Launch>
static double seconds_for_each(int launches, cl_command_queue queue, Launch launch) {
    const auto start = std::chrono::steady_clock::now();
    for (int done = 0; done < launches; done++) launch();
    check(clFinish(queue));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / launches;
}

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

int main(int count, char **arguments) {
    const int launches = count == 3 ? std::atoi(arguments[2]) : 0;
    if (launches < 1) throw std::runtime_error("usage: launch LIBOPDOCK LAUNCHES");
    opdock::load(arguments[1]);
    const opdock::Device device("opencl");
    const opdock::Stream stream(device);
    const opdock::Context context(device, stream);
    void *native;
    opdock::check(opdock::api().opdock_stream_native(stream.get(), &native));
    const auto queue = static_cast<cl_command_queue>(native);

    const std::vector<float> ones(elements, 1), twos(elements, 2);
    const opdock::Tensor a(context, OPDOCK_F32, {elements}, ones), b(context, OPDOCK_F32, {elements}, ones);
    const opdock::Tensor our_sum(context, OPDOCK_F32, {elements}), bare_sum(context, OPDOCK_F32, {elements});
    opdock::ProgramBuilder builder;
    const opdock::Expr first = builder.load(0, OPDOCK_F32), second = builder.load(1, OPDOCK_F32);
    builder.store(0, OPDOCK_F32, first + second);
    const opdock::Program program = builder.finish();
    const opdock::Program::Tensors inputs{a.get(), b.get()}, outputs{our_sum.get()};
    const auto ours = [&] { program.map(context, inputs, outputs); };

    const cl_kernel kernel = build_sum(queue);
    const void *buffers[] = {a.buffer().get(), b.buffer().get(), bare_sum.buffer().get()};
    const auto bare = [&] {
        const size_t one = 1;
        for (cl_uint index = 0; index < 3; index++) check(clSetKernelArg(kernel, index, sizeof(cl_mem), &buffers[index]));
        check(clEnqueueNDRangeKernel(queue, kernel, 1, nullptr, &one, &one, 0, nullptr, nullptr));
        check(clFlush(queue));
    };

    std::vector<double> our_times, bare_times;
    for (int round = 0; round < rounds; round++) {
        our_times.push_back(seconds_for_each(launches, queue, ours));
        bare_times.push_back(seconds_for_each(launches, queue, bare));
    }
    if (our_sum.read<float>() != twos || bare_sum.read<float>() != twos) throw std::runtime_error("a sum is wrong");
    std::printf("%g %g\n", median(our_times), median(bare_times));
}

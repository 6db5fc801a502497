// Devices, contexts and kernels. Variables named STAND_IN_* choose the hardware.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver.h"
#include "fibers.h"

using namespace stand_in;

struct CUmod_st {
    CUcontext context;
    const char *ptx;
};

struct CUfunc_st {
    CUcontext context;
    const Kernel *kernel;
};

namespace {

constexpr int MAX_DEVICES = 8;

// Never destroyed, since streams may still run while the process exits.
CUctx_st *const contexts = new CUctx_st[MAX_DEVICES];
std::atomic<pid_t> started_in{0};
thread_local CUcontext context_stack[8];
thread_local int context_depth;

// As with the real driver, a child forked after cuInit cannot use CUDA.
bool started() { return started_in == getpid(); }

int device_count() { return setting("STAND_IN_DEVICES", 2); }

template <class T>
T *keep_forever(const T &value) {
    static std::mutex mutex;
    static auto &kept = *new std::deque<T>;
    const std::lock_guard lock(mutex);
    return &kept.emplace_back(value);
}

}  // namespace

int stand_in::setting(const char *variable, int otherwise) {
    const char *text = std::getenv(variable);
    return text ? std::atoi(text) : otherwise;
}

CUcontext stand_in::current_context() {
    return started() && context_depth > 0 ? context_stack[context_depth - 1] : nullptr;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    REQUIRE(!setting("STAND_IN_STUB", 0), STUB_LIBRARY);
    *version = setting("STAND_IN_DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(device_count() > 0, NO_DEVICE);
    pid_t nobody = 0;
    started_in.compare_exchange_strong(nobody, getpid());
    REQUIRE(started(), NOT_INITIALIZED);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    REQUIRE(started(), NOT_INITIALIZED);
    *count = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(started(), NOT_INITIALIZED);
    REQUIRE(ordinal >= 0 && ordinal < device_count() && ordinal < MAX_DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    std::snprintf(name, length, "Stand-in GPU");
    return CUDA_SUCCESS;
}

// The adapter uses the first version, which gives all parts of a partitioned GPU the same answer.
#undef cuDeviceGetUuid
extern "C" CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    std::memset(uuid, 'a' + device, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    REQUIRE(started(), NOT_INITIALIZED);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("STAND_IN_CAPABILITY", 90) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = setting("STAND_IN_CAPABILITY", 90) % 10; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
    // Few, so that small tensors reach the loops that large ones reach on a real GPU.
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = setting("STAND_IN_MULTIPROCESSORS", 3); break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE(started(), NOT_INITIALIZED);
    contexts[device].device = device;
    contexts[device].retained = true;
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    REQUIRE(started(), NOT_INITIALIZED);
    *flags = 0;
    *active = contexts[device].retained;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    REQUIRE(started(), NOT_INITIALIZED);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && context->retained, INVALID_CONTEXT);
    context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    *context = context_stack[--context_depth];
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned, CUjit_option *, void **) {
    REQUIRE(current_context(), INVALID_CONTEXT);
    TRY(forbid_during_capture());
    const auto *ptx = static_cast<const char *>(image);
    REQUIRE(std::strstr(ptx, ".target sm_80"), INVALID_PTX);
    drain_context();
    *module = keep_forever(CUmod_st{current_context(), ptx});
    return CUDA_SUCCESS;
}

// What runs is the host's build of the source, but the PTX must have the kernel too, with a struct of the same size.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE(module->context == current_context(), INVALID_CONTEXT);
    const Kernel *kernel = find_kernel(name);
    REQUIRE(kernel, NOT_FOUND);
    const std::string params = " " + std::string(name) + "_param_0[" + std::to_string(kernel->params_size) + "]";
    REQUIRE(std::strstr(module->ptx, params.c_str()), NOT_FOUND);
    TRY(forbid_during_capture());
    drain_context();
    *function = keep_forever(CUfunc_st{module->context, kernel});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **params,
                        void **extra) {
    TRY(resolve(stream));
    REQUIRE(function->context == stream->context, INVALID_HANDLE);
    const Kernel &kernel = *function->kernel;
    REQUIRE(grid_x >= 1 && grid_x < 1u << 31 && grid_y >= 1 && grid_y < 1u << 16, INVALID_VALUE);
    REQUIRE(block_x >= 1 && block_x <= kernel.max_threads, INVALID_VALUE);
    REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 && !params, NOT_SUPPORTED);
    REQUIRE(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE, INVALID_VALUE);
    REQUIRE(extra[4] == CU_LAUNCH_PARAM_END, INVALID_VALUE);
    // This is where a Rust struct that has drifted from the kernel's shows.
    REQUIRE(*static_cast<size_t *>(extra[3]) == kernel.params_size && kernel.params_size <= 4096, INVALID_VALUE);
    const auto *bytes = static_cast<const char *>(extra[1]);
    stream->submit([=, &kernel, copy = std::vector(bytes, bytes + kernel.params_size)] {
        run_grid(kernel, {grid_x, grid_y, 1}, block_x, copy.data());
    });
    return CUDA_SUCCESS;
}

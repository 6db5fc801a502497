// A layer of OpenCL's loader (`OPENCL_LAYERS`) that makes a CPU's driver as strict as a GPU's may be. Variables set it:
//
//   CL_DEVICE_NAME, ...   The answer to a query in `QUERIES`: a number, or an ending for the text. Limits are enforced.
//   GPU_MEMORY            The bytes that are really free. A buffer past them is made, and fails once it is used.
//   GPU_LOST              The second launch loses the device. Events show it, and if this is `loudly`, `clFinish` too.
//   GPU_ROUGH_DIVISION    A division of f32 is approximate unless the options ask for more.
//   GPU_TRACE             Prints each launch, and the bytes held after each wait.

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const cl_icd_dispatch *driver;

// ---- Queries ----

#define QUERIES(X)                                                                                          \
    X(CL_PLATFORM_NAME) X(CL_PLATFORM_VERSION) X(CL_DEVICE_NAME) X(CL_DEVICE_VERSION) X(CL_DRIVER_VERSION)  \
    X(CL_DEVICE_EXTENSIONS) X(CL_DEVICE_VENDOR_ID) X(CL_DEVICE_ADDRESS_BITS) X(CL_DEVICE_SINGLE_FP_CONFIG)  \
    X(CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT) X(CL_DEVICE_MAX_COMPUTE_UNITS) X(CL_DEVICE_MAX_WORK_ITEM_SIZES)  \
    X(CL_DEVICE_LOCAL_MEM_SIZE) X(CL_DEVICE_MAX_PARAMETER_SIZE) X(CL_KERNEL_WORK_GROUP_SIZE)

static uint64_t limit(const char *variable) { return getenv(variable) ? strtoull(getenv(variable), NULL, 0) : ~0ull; }

static cl_int change_answer(cl_int status, cl_uint query, size_t size, char *answer) {
#define VARIABLE_OF(name) query == name ? #name:
    const char *variable = QUERIES(VARIABLE_OF) "", *setting = getenv(variable);
    if (status != CL_SUCCESS || !answer || !setting) return status;
    const uint64_t number = limit(variable);
    if (number) {
        memcpy(answer, &number, size < sizeof number ? size : sizeof number);
    } else {
        strcpy(answer + strlen(answer) - strlen(setting), setting);
    }
    return status;
}

static cl_int platform_info(cl_platform_id platform, cl_uint query, size_t size, void *answer, size_t *needed) {
    return change_answer(driver->clGetPlatformInfo(platform, query, size, answer, needed), query, size, answer);
}

static cl_int device_info(cl_device_id device, cl_uint query, size_t size, void *answer, size_t *needed) {
    return change_answer(driver->clGetDeviceInfo(device, query, size, answer, needed), query, size, answer);
}

static cl_int kernel_info(cl_kernel kernel, cl_device_id device, cl_uint query, size_t size, void *answer,
                          size_t *needed) {
    const cl_int status = driver->clGetKernelWorkGroupInfo(kernel, device, query, size, answer, needed);
    return change_answer(status, query, size, answer);
}

// ---- Kernels ----

static _Atomic bool is_lost;
static _Thread_local size_t argument_bytes;

static cl_int build(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                    void (*notify)(cl_program, void *), void *user) {
    const bool is_exact = strstr(options, "-cl-fp32-correctly-rounded-divide-sqrt");
    if (is_exact && !(limit("CL_DEVICE_SINGLE_FP_CONFIG") & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)) {
        return CL_INVALID_BUILD_OPTIONS;
    }
    const bool is_rough = !is_exact && getenv("GPU_ROUGH_DIVISION");
    char all[4096];
    snprintf(all, sizeof all, "%s%s", options, is_rough ? " -DOPDOCK_DIVIDE_F32(a,b)=(a*(1.0f/b))" : "");
    return driver->clBuildProgram(program, count, devices, all, notify, user);
}

static cl_int set_argument(cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    argument_bytes = (index ? argument_bytes : 0) + size;
    if (argument_bytes > limit("CL_DEVICE_MAX_PARAMETER_SIZE")) return CL_OUT_OF_RESOURCES;
    return driver->clSetKernelArg(kernel, index, size, value);
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dims, const size_t *offset, const size_t *global,
                     const size_t *local, cl_uint waits, const cl_event *events, cl_event *event) {
    char name[64];
    cl_ulong local_bytes = 0;
    driver->clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL);
    driver->clGetKernelWorkGroupInfo(kernel, NULL, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
    if (local[0] > limit("CL_DEVICE_MAX_WORK_ITEM_SIZES")) return CL_INVALID_WORK_ITEM_SIZE;
    if (local[0] > limit("CL_KERNEL_WORK_GROUP_SIZE")) return CL_INVALID_WORK_GROUP_SIZE;
    if (local_bytes > limit("CL_DEVICE_LOCAL_MEM_SIZE")) return CL_OUT_OF_RESOURCES;
    if (getenv("GPU_TRACE")) printf("gpu: %s in groups of %zu\n", name, local[0]);
    static _Atomic int launches;
    is_lost = ++launches >= 2 && getenv("GPU_LOST");
    return driver->clEnqueueNDRangeKernel(queue, kernel, dims, offset, global, local, waits, events, event);
}

// ---- Memory ----

// A released buffer is held until the queue that last copied into it has been waited for.
static struct Buffer {
    cl_mem handle;  // NULL once it is released.
    size_t bytes;
    cl_command_queue busy_on;
} buffers[1 << 14];
static size_t buffer_count;
static pthread_mutex_t buffers_lock = PTHREAD_MUTEX_INITIALIZER;

#define FOR_EACH_BUFFER(statement)                                                                 \
    pthread_mutex_lock(&buffers_lock);                                                             \
    for (struct Buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++) { statement; } \
    pthread_mutex_unlock(&buffers_lock)

static size_t held_bytes(void) {
    size_t bytes = 0;
    FOR_EACH_BUFFER(if (buffer->handle || buffer->busy_on) bytes += buffer->bytes);
    return bytes;
}

static cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t bytes, void *host, cl_int *status) {
    *status = CL_OUT_OF_RESOURCES;
    const cl_mem handle = is_lost ? NULL : driver->clCreateBuffer(context, flags, bytes, host, status);
    pthread_mutex_lock(&buffers_lock);
    size_t slot = 0;
    while (slot < buffer_count && (buffers[slot].handle || buffers[slot].busy_on)) slot++;
    if (slot == sizeof buffers / sizeof *buffers) abort();
    buffer_count += slot == buffer_count;
    buffers[slot] = (struct Buffer){handle, bytes, NULL};
    pthread_mutex_unlock(&buffers_lock);
    return handle;
}

static cl_int release_buffer(cl_mem handle) {
    FOR_EACH_BUFFER(if (buffer->handle == handle) buffer->handle = NULL);
    return driver->clReleaseMemObject(handle);
}

static cl_int copy(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset, size_t to_offset, size_t bytes,
                   cl_uint waits, const cl_event *events, cl_event *event) {
    FOR_EACH_BUFFER(if (buffer->handle == to) buffer->busy_on = queue);
    return driver->clEnqueueCopyBuffer(queue, from, to, from_offset, to_offset, bytes, waits, events, event);
}

// A command that is queued, and then fails with `status`.
static cl_int fail_later(cl_command_queue queue, cl_event *event, cl_int status) {
    if (!event) return CL_SUCCESS;
    cl_context context;
    driver->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
    *event = driver->clCreateUserEvent(context, NULL);
    return driver->clSetUserEventStatus(*event, status);
}

static cl_int migrate(cl_command_queue queue, cl_uint count, const cl_mem *handles, cl_mem_migration_flags flags,
                      cl_uint waits, const cl_event *events, cl_event *event) {
    if (held_bytes() > limit("GPU_MEMORY")) return fail_later(queue, event, CL_MEM_OBJECT_ALLOCATION_FAILURE);
    return driver->clEnqueueMigrateMemObjects(queue, count, handles, flags, waits, events, event);
}

static void *map(cl_command_queue queue, cl_mem handle, cl_bool blocks, cl_map_flags flags, size_t offset, size_t bytes,
                 cl_uint waits, const cl_event *events, cl_event *event, cl_int *status) {
    *status = CL_MAP_FAILURE;
    if (held_bytes() > limit("GPU_MEMORY")) return NULL;
    return driver->clEnqueueMapBuffer(queue, handle, blocks, flags, offset, bytes, waits, events, event, status);
}

// ---- Waits ----

static cl_int mark(cl_command_queue queue, cl_uint waits, const cl_event *events, cl_event *event) {
    if (is_lost) return fail_later(queue, event, CL_OUT_OF_RESOURCES);
    return driver->clEnqueueMarkerWithWaitList(queue, waits, events, event);
}

static cl_int finish(cl_command_queue queue) {
    const cl_int status = driver->clFinish(queue);
    FOR_EACH_BUFFER(if (buffer->busy_on == queue) buffer->busy_on = NULL);
    if (getenv("GPU_TRACE")) printf("gpu: holds %zu bytes\n", held_bytes());
    return is_lost && strcmp(getenv("GPU_LOST"), "loudly") == 0 ? CL_INVALID_COMMAND_QUEUE : status;
}

// ---- What the loader calls ----

cl_int clGetLayerInfo(cl_layer_info query, size_t size, void *answer, size_t *needed) {
    const cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    if (query != CL_LAYER_API_VERSION || (answer && size < sizeof version)) return CL_INVALID_VALUE;
    if (answer) memcpy(answer, &version, sizeof version);
    if (needed) *needed = sizeof version;
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *next, cl_uint *own_count, const cl_icd_dispatch **own) {
    static const cl_icd_dispatch functions = {
        .clGetPlatformInfo = platform_info,
        .clGetDeviceInfo = device_info,
        .clGetKernelWorkGroupInfo = kernel_info,
        .clBuildProgram = build,
        .clSetKernelArg = set_argument,
        .clEnqueueNDRangeKernel = launch,
        .clCreateBuffer = create_buffer,
        .clReleaseMemObject = release_buffer,
        .clEnqueueCopyBuffer = copy,
        .clEnqueueMigrateMemObjects = migrate,
        .clEnqueueMapBuffer = map,
        .clEnqueueMarkerWithWaitList = mark,
        .clFinish = finish,
    };
    const cl_uint ours = sizeof functions / sizeof(void *);
    driver = next;
    *own = &functions;
    *own_count = count < ours ? count : ours;
    return CL_SUCCESS;
}

// A simulated accelerator, and the example to copy when writing an adapter. It is as unforgiving as real hardware:
// the host faults if it touches device memory, and queued work does not run until something waits for it.

#ifndef SIM_H
#define SIM_H

#include <opdock_adapter.h>
#include <stddef.h>

// Set by the entry point.
extern const opdock_host *sim_host;

typedef struct sim_job sim_job;

typedef struct sim_stream {
    sim_job *first, *last;
    int length;
    // The first failure of its work that no wait has reported yet.
    opdock_status failure;
    char cause[128];
} sim_stream;

typedef struct sim_device {
    sim_stream default_stream;
    uint64_t used_bytes;
} sim_device;

// memory.c

void sim_describe_memory(opdock_device_desc *desc);

// Where the simulated chip finds a byte of device memory. Only queued work may use the result.
void *sim_address(const void *base, uint64_t offset);

// stream.c

void sim_describe_streams(opdock_device_desc *desc);

// Queues `run` on a stream of `device`, with a copy of the `size` bytes at `payload`.
opdock_status sim_queue(void *device, void *stream, void (*run)(void *payload), const void *payload, size_t size);

// For queued work: leaves a failure on its stream, and returns `status`.
opdock_status sim_fail_at_next_wait(opdock_status status, const char *cause);

// tensor.c

// A tensor's descriptor lives only for the call, so queued work keeps one of these.
typedef struct sim_tensor {
    void *data;  // NULL for an absent argument
    int ndim;
    int64_t shape[OPDOCK_MAX_DIMS], strides[OPDOCK_MAX_DIMS];
} sim_tensor;

// `tensor` may be NULL.
sim_tensor sim_tensor_from(const opdock_tensor *tensor);

int64_t sim_tensor_count(const sim_tensor *tensor);

// The element at `index` in row-major order.
float *sim_f32_at(const sim_tensor *tensor, int64_t index);

// True for an absent tensor too.
int sim_is_f32(const opdock_tensor *tensor);

// adapter.c

opdock_status sim_register_kernel(opdock_registrar *registrar, const char *op, opdock_kernel_fn run, size_t args_size);

// aten.c

opdock_status sim_register_aten(opdock_registrar *registrar);

// batch_norm.c

opdock_status sim_register_batch_norm(opdock_registrar *registrar);

// primitives.c

opdock_status sim_register_primitives(opdock_registrar *registrar);

#endif

// The least that makes a device: allocate, free and copy, over handles that are not addresses.
// It aborts on any range outside an allocation. Each macro below changes its entry point in one way.

#define _POSIX_C_SOURCE 200809L

#include <opdock_adapter.h>
#include <stdlib.h>
#include <string.h>

#ifndef NAME
#define NAME "handles"
#endif
#ifndef DEVICES
#define DEVICES 1
#endif
#ifndef MAJOR
#define MAJOR OPDOCK_ABI_MAJOR
#endif
#ifndef MINOR
#define MINOR OPDOCK_ABI_MINOR
#endif

// Handles are small consecutive numbers, so treating one as an address makes allocations seem to overlap.
#ifndef MAX_HANDLES
#define MAX_HANDLES 4096
#endif

static struct {
    char *bytes;
    uint64_t size;
    char taken;
} table[MAX_HANDLES];

static const opdock_host *host;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t kind, void *stream, void **out) {
    (void)user, (void)alignment, (void)kind, (void)stream;
    uintptr_t handle = 1;
    while (handle < MAX_HANDLES && __atomic_test_and_set(&table[handle].taken, __ATOMIC_ACQUIRE)) handle++;
    if (handle == MAX_HANDLES) return host->fail(OPDOCK_OUT_OF_MEMORY, "no handle is left");
    table[handle].bytes = malloc(bytes);
    table[handle].size = bytes;
    if (!table[handle].bytes) {
        __atomic_clear(&table[handle].taken, __ATOMIC_RELEASE);
        return host->fail(OPDOCK_OUT_OF_MEMORY, "no memory is left");
    }
    *out = (void *)handle;
    return OPDOCK_OK;
}

static char *range(const void *base, uint64_t offset, uint64_t bytes) {
    uintptr_t handle = (uintptr_t)base;
    if (handle >= MAX_HANDLES || !table[handle].taken || offset + bytes > table[handle].size) abort();
    return table[handle].bytes + offset;
}

static opdock_status release(void *user, void *base, int32_t kind, void *stream) {
    (void)user, (void)kind, (void)stream;
    free(range(base, 0, 0));
    __atomic_clear(&table[(uintptr_t)base].taken, __ATOMIC_RELEASE);
    return OPDOCK_OK;
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)user, (void)stream;
    memcpy(direction == OPDOCK_COPY_TO_HOST ? (char *)to + to_offset : range(to, to_offset, bytes),
           direction == OPDOCK_COPY_TO_DEVICE ? (const char *)from + from_offset : range(from, from_offset, bytes),
           bytes);
    return OPDOCK_OK;
}

#ifdef TOTAL_BYTES
static opdock_status memory_info(void *user, uint64_t *free_bytes, uint64_t *total_bytes) {
    (void)user;
    *free_bytes = *total_bytes = TOTAL_BYTES;
    return OPDOCK_OK;
}
#endif

#ifdef MISNAMED_ENTRY
#define opdock_adapter_init opdock_adapter_start
#endif

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
#ifdef LOGS
    host->log(OPDOCK_LOG_INFO, "starting");
#endif
#ifdef UNRESOLVED_SYMBOL
    extern void vendor_driver_start(void);
    vendor_driver_start();
#endif
#ifndef UNDECLARED
    opdock_status declared = host->adapter_declare(registrar, MAJOR, MINOR, NAME);
    if (declared != OPDOCK_OK) return declared;
#endif
    opdock_device_desc device = {
        .struct_size = sizeof device, .kind = NAME, .allocate = allocate, .free = release, .copy = copy};
#ifdef TOTAL_BYTES
    device.memory_info = memory_info;
#endif
    opdock_status status = OPDOCK_OK;
    for (int index = 0; index < DEVICES && status == OPDOCK_OK; index++) {
        status = host->device_register(registrar, &device);
    }
#ifdef FAILS_HALF_WAY
    opdock_op_desc op = {.struct_size = sizeof op, .schema = "half::way()"};
    host->op_define(registrar, &op);
    status = host->fail(OPDOCK_DEVICE_ERROR, "the firmware is too old");
#endif
#ifdef IGNORES_A_REFUSAL
    device.copy = NULL;
    host->device_register(registrar, &device);
#endif
    return status;
}

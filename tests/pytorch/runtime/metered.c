// Offers the devices of the adapter at METERED_ADAPTER as `metered`, counts what is asked of them, and limits their
// memory. With METERED_REDUCED they say that their memory is handles, and can neither time events nor reach each other.

#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <opdock_adapter.h>
#include <pthread.h>
#include <stdlib.h>

enum { MAX_ALLOCATIONS = 8192 };

// The tests read and write this. The arrays are by `OPDOCK_MEMORY_*`, and add up all devices.
struct {
    uint64_t allocations[2], bytes[2], limit[2], peer_copies;
} meter = {.limit = {UINT64_MAX, UINT64_MAX}};

static struct {
    void *base;
    uint64_t bytes;
} live[MAX_ALLOCATIONS];
static int live_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static const opdock_host *library;
static opdock_device_desc inner;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                              void **out) {
    pthread_mutex_lock(&lock);
    meter.allocations[memory]++;
    int fits = meter.bytes[memory] + bytes <= meter.limit[memory] && live_count < MAX_ALLOCATIONS;
    opdock_status status = fits ? inner.allocate(user, bytes, alignment, memory, stream, out)
                                : library->fail(OPDOCK_OUT_OF_MEMORY, "the meter has run out");
    if (status == OPDOCK_OK) {
        meter.bytes[memory] += bytes;
        live[live_count].base = *out;
        live[live_count++].bytes = bytes;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

// Aborts for what `allocate` did not give.
static opdock_status release(void *user, void *base, int32_t memory, void *stream) {
    pthread_mutex_lock(&lock);
    int index = 0;
    while (index < live_count && live[index].base != base) index++;
    if (index == live_count) abort();
    meter.bytes[memory] -= live[index].bytes;
    live[index] = live[--live_count];
    pthread_mutex_unlock(&lock);
    return inner.free(user, base, memory, stream);
}

static opdock_status copy_from_peer(void *user, void *to, uint64_t to_offset, void *peer, const void *from,
                                    uint64_t from_offset, uint64_t bytes, void *stream) {
    __atomic_fetch_add(&meter.peer_copies, 1, __ATOMIC_RELAXED);
    return inner.copy_from_peer(user, to, to_offset, peer, from, from_offset, bytes, stream);
}

static opdock_status adapter_declare(opdock_registrar *registrar, uint32_t major, uint32_t minor, const char *name) {
    (void)name;
    return library->adapter_declare(registrar, major, minor, "metered");
}

static opdock_status device_register(opdock_registrar *registrar, const opdock_device_desc *original) {
    opdock_device_desc desc = inner = *original;
    desc.kind = "metered";
    desc.allocate = allocate;
    desc.free = release;
    if (inner.copy_from_peer) desc.copy_from_peer = copy_from_peer;
    if (getenv("METERED_REDUCED")) {
        desc.flags &= ~(uint64_t)OPDOCK_DEVICE_FLAT_ADDRESSES;
        desc.event_elapsed = NULL;
        desc.copy_from_peer = NULL;
    }
    return library->device_register(registrar, &desc);
}

static opdock_status kernel_register(opdock_registrar *registrar, const opdock_kernel_desc *original) {
    opdock_kernel_desc desc = *original;
    if (desc.device_kind) desc.device_kind = "metered";
    return library->kernel_register(registrar, &desc);
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    static opdock_host proxy;
    library = host;
    proxy = *host;
    proxy.adapter_declare = adapter_declare;
    proxy.device_register = device_register;
    proxy.kernel_register = kernel_register;
    void *adapter = dlopen(getenv("METERED_ADAPTER"), RTLD_NOW | RTLD_LOCAL);
    if (!adapter) return host->fail(OPDOCK_LOAD_FAILED, dlerror());
    __typeof__(&opdock_adapter_init) init = dlsym(adapter, "opdock_adapter_init");
    return init(&proxy, registrar);
}

// The least that an adapter can be: allocate, free and copy. Its allocations are small numbers, so that anything which
// takes one for an address, or adds an offset to it, fails.

#include <opdock_adapter.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BLOCKS = 1 << 16 };

static const opdock_host *host;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int device_ids[2];

static struct block {
    void *device;
    char *memory;
    uint64_t bytes;
} blocks[MAX_BLOCKS];

static opdock_status allocate(void *device, uint64_t bytes, uint64_t alignment, int32_t kind, void *stream,
                              void **out) {
    (void)alignment, (void)kind, (void)stream;
    pthread_mutex_lock(&lock);
    uintptr_t handle = 1;
    while (handle < MAX_BLOCKS && blocks[handle].memory) handle++;
    char *memory = handle < MAX_BLOCKS && bytes < UINT64_C(1) << 34 ? malloc(bytes) : NULL;
    if (memory) blocks[handle] = (struct block){device, memory, bytes};
    pthread_mutex_unlock(&lock);
    *out = (void *)handle;
    return memory ? OPDOCK_OK : host->fail(OPDOCK_OUT_OF_MEMORY, "no room");
}

// NULL unless the range lies in a live allocation of this device.
static char *locate(void *device, const void *handle, uint64_t offset, uint64_t bytes) {
    struct block *block = &blocks[(uintptr_t)handle < MAX_BLOCKS ? (uintptr_t)handle : 0];
    return block->memory && block->device == device && offset + bytes <= block->bytes ? block->memory + offset : NULL;
}

static opdock_status release(void *device, void *handle, int32_t kind, void *stream) {
    (void)kind, (void)stream;
    pthread_mutex_lock(&lock);
    char *memory = locate(device, handle, 0, 0);
    if (memory) blocks[(uintptr_t)handle].memory = NULL;
    pthread_mutex_unlock(&lock);
    if (!memory) return host->fail(OPDOCK_DEVICE_ERROR, "no such allocation");
    free(memory);
    return OPDOCK_OK;
}

static opdock_status copy(void *device, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)stream;
    char *target = direction == OPDOCK_COPY_TO_HOST ? (char *)to + to_offset : locate(device, to, to_offset, bytes);
    const char *source = direction == OPDOCK_COPY_TO_DEVICE ? (const char *)from + from_offset
                                                            : locate(device, from, from_offset, bytes);
    if (!target || !source) return host->fail(OPDOCK_DEVICE_ERROR, "the copy is outside every allocation");
    memcpy(target, source, bytes);
    return OPDOCK_OK;
}

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "bare");
    for (int index = 0; index < 2 && status == OPDOCK_OK; index++) {
        opdock_device_desc desc = {.struct_size = sizeof desc, .user = &device_ids[index], .kind = "bare",
                                   .allocate = allocate, .free = release, .copy = copy};
        status = host->device_register(registrar, &desc);
    }
    return status;
}

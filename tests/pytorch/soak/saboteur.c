// The metered adapter, made to fail on request. It also counts the streams and events that are alive.
// `saboteur.py` has the same structs and lists.

#define opdock_adapter_init init_metered
#include "../runtime/metered.c"
#undef opdock_adapter_init

#include <stdio.h>
#include <time.h>

enum { MAX_KERNELS = 64, MAX_STREAMS = 128 };

// Failures that the ABI allows. QUEUED leaves out a kernel or a copy, and fails the next wait for its stream.
// PAUSE only delays one, which lets other threads overtake it.
typedef enum fault { ALLOCATION, PINNED, LAUNCH, DECLINE, COPY, EVENT, QUEUED, PAUSE, FAULTS } fault;
static const char *const FAULT_NAMES[] = {"allocation", "pinned", "launch", "decline", "copy", "event", "queued"};

// Bugs, which the soak must find.
enum { NO_BUG, WRONG_RESULT, LOST_FAILURE, MISSING_WAIT, MEMORY_LEAK, PINNED_LEAK, EVENT_LEAK, HOST_LEAK, HANG };

// For each fault: how many calls succeed first, how many then fail, and how many have failed so far.
typedef struct plan {
    int64_t spared[FAULTS], doomed[FAULTS], injected[FAULTS];
    int64_t pause_milliseconds;
} plan;

struct {
    int64_t streams, events, launches, planted_bug;
} saboteur;

static __thread plan *followed;
static pthread_mutex_t saboteur_lock = PTHREAD_MUTEX_INITIALIZER;

static const opdock_host *real_host;
static opdock_device_desc honest;
static opdock_kernel_desc kernels[MAX_KERNELS];
static int kernel_count;

// The streams whose next wait fails.
static struct {
    void *device, *stream;
} spoiled[MAX_STREAMS];
static int spoiled_count;

// The calling thread's calls fail as `chosen` says, or never if it is NULL.
void saboteur_follow(plan *chosen) { followed = chosen; }

static void count(int64_t *figure, int64_t change) { __atomic_fetch_add(figure, change, __ATOMIC_RELAXED); }

static int strikes(fault kind) {
    if (!followed) return 0;
    pthread_mutex_lock(&saboteur_lock);
    int is_due = followed->doomed[kind] > 0 && followed->spared[kind]-- <= 0;
    followed->doomed[kind] -= is_due;
    followed->injected[kind] += is_due;
    pthread_mutex_unlock(&saboteur_lock);
    return is_due;
}

static opdock_status inject(opdock_status status, fault kind) {
    char message[64];
    snprintf(message, sizeof message, "injected %s fault", FAULT_NAMES[kind]);
    return real_host->fail(status, message);
}

// Gives whether the stream was spoiled before.
static int set_spoiled(void *device, void *stream, int is_spoiled) {
    pthread_mutex_lock(&saboteur_lock);
    int index = 0;
    while (index < spoiled_count && (spoiled[index].device != device || spoiled[index].stream != stream)) index++;
    int was_spoiled = index < spoiled_count;
    if (was_spoiled) spoiled[index] = spoiled[--spoiled_count];
    if (is_spoiled) {
        spoiled[spoiled_count].device = device;
        spoiled[spoiled_count++].stream = stream;
    }
    pthread_mutex_unlock(&saboteur_lock);
    return was_spoiled;
}

static void sleep_a_millisecond(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

// For work that is about to be queued.
static int is_left_out(void *device, void *stream) {
    if (strikes(PAUSE)) {
        while (__atomic_fetch_sub(&followed->pause_milliseconds, 1, __ATOMIC_RELAXED) > 0) sleep_a_millisecond();
    }
    while (__atomic_load_n(&saboteur.planted_bug, __ATOMIC_RELAXED) == HANG) sleep_a_millisecond();
    if (!honest.stream_synchronize || !strikes(QUEUED)) return 0;
    if (saboteur.planted_bug != LOST_FAILURE) set_spoiled(device, stream, 1);
    return 1;
}

static opdock_status run_kernel(void *user, const opdock_call *call, const void *args) {
    const opdock_kernel_desc *kernel = user;
    int64_t number = __atomic_add_fetch(&saboteur.launches, 1, __ATOMIC_RELAXED);
    if (saboteur.planted_bug == WRONG_RESULT && number % 100 == 0) return OPDOCK_OK;
    if (saboteur.planted_bug == HOST_LEAK && !malloc(1024)) abort();
    if (strikes(LAUNCH)) return inject(OPDOCK_DEVICE_ERROR, LAUNCH);
    if (strikes(DECLINE)) return inject(OPDOCK_UNSUPPORTED, DECLINE);
    return is_left_out(call->device_user, call->stream) ? OPDOCK_OK : kernel->run(kernel->user, call, args);
}

static opdock_status try_allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream,
                                  void **out) {
    fault kind = memory == OPDOCK_MEMORY_DEVICE ? ALLOCATION : PINNED;
    if (strikes(kind)) return inject(OPDOCK_OUT_OF_MEMORY, kind);
    return honest.allocate(user, bytes, alignment, memory, stream, out);
}

static opdock_status try_free(void *user, void *base, int32_t memory, void *stream) {
    if (saboteur.planted_bug == (memory == OPDOCK_MEMORY_DEVICE ? MEMORY_LEAK : PINNED_LEAK)) return OPDOCK_OK;
    return honest.free(user, base, memory, stream);
}

static opdock_status try_copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                              uint64_t bytes, int32_t direction, void *stream) {
    if (strikes(COPY)) return inject(OPDOCK_DEVICE_ERROR, COPY);
    if (is_left_out(user, stream)) return OPDOCK_OK;
    return honest.copy(user, to, to_offset, from, from_offset, bytes, direction, stream);
}

static opdock_status try_synchronize(void *user, void *stream) {
    opdock_status status = honest.stream_synchronize(user, stream);
    return set_spoiled(user, stream, 0) ? inject(OPDOCK_DEVICE_ERROR, QUEUED) : status;
}

static opdock_status create_stream(void *user, void **out) {
    opdock_status status = honest.stream_create(user, out);
    count(&saboteur.streams, status == OPDOCK_OK);
    return status;
}

static opdock_status destroy_stream(void *user, void *stream) {
    count(&saboteur.streams, -1);
    return honest.stream_destroy(user, stream);
}

static opdock_status try_create_event(void *user, void **out) {
    opdock_status status = strikes(EVENT) ? inject(OPDOCK_OUT_OF_MEMORY, EVENT) : honest.event_create(user, out);
    count(&saboteur.events, status == OPDOCK_OK);
    return status;
}

static opdock_status destroy_event(void *user, void *event) {
    if (saboteur.planted_bug == EVENT_LEAK) return OPDOCK_OK;
    count(&saboteur.events, -1);
    return honest.event_destroy(user, event);
}

static opdock_status try_record(void *user, void *event, void *stream) {
    return strikes(EVENT) ? inject(OPDOCK_DEVICE_ERROR, EVENT) : honest.event_record(user, event, stream);
}

static opdock_status try_query(void *user, void *event, int32_t *done) {
    return strikes(EVENT) ? inject(OPDOCK_DEVICE_ERROR, EVENT) : honest.event_query(user, event, done);
}

static opdock_status try_wait(void *user, void *event, void *stream) {
    if (saboteur.planted_bug == MISSING_WAIT) return OPDOCK_OK;
    return strikes(EVENT) ? inject(OPDOCK_DEVICE_ERROR, EVENT) : honest.event_wait(user, event, stream);
}

static opdock_status register_unreliable_device(opdock_registrar *registrar, const opdock_device_desc *original) {
    opdock_device_desc desc = honest = *original;
    desc.allocate = try_allocate;
    desc.free = try_free;
    desc.copy = try_copy;
    if (desc.stream_synchronize) desc.stream_synchronize = try_synchronize;
    if (desc.stream_create) {
        desc.stream_create = create_stream;
        desc.stream_destroy = destroy_stream;
    }
    if (desc.event_create) {
        desc.event_create = try_create_event;
        desc.event_destroy = destroy_event;
        desc.event_record = try_record;
        desc.event_query = try_query;
        desc.event_wait = try_wait;
    }
    return real_host->device_register(registrar, &desc);
}

static opdock_status register_unreliable_kernel(opdock_registrar *registrar, const opdock_kernel_desc *original) {
    if (kernel_count == MAX_KERNELS) return real_host->fail(OPDOCK_INTERNAL, "the saboteur has too many kernels");
    opdock_kernel_desc desc = kernels[kernel_count] = *original;
    desc.user = &kernels[kernel_count++];
    desc.release = NULL;
    desc.run = run_kernel;
    return real_host->kernel_register(registrar, &desc);
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    static opdock_host proxy;
    real_host = host;
    proxy = *host;
    proxy.device_register = register_unreliable_device;
    proxy.kernel_register = register_unreliable_kernel;
    return init_metered(&proxy, registrar);
}

// What a framework would supply: a store, a transport and a poll.

#include "rank.h"

#include <limits.h>
#include <sys/stat.h>
#include <sys/wait.h>

int unreleased, relayed;

static void release(void *user) {
    (void)user;
    unreleased--;
}

static void path_of(char *path, const char *folder, const char *key) {
    snprintf(path, PATH_MAX, "%s/%s", folder, key);
    for (char *slash = path + strlen(folder) + 1; (slash = strchr(slash, '/'));) *slash = '_';
}

static opdock_status store_set(void *folder, const char *key, const void *value, uint64_t bytes) {
    char path[PATH_MAX], draft[PATH_MAX];
    path_of(path, folder, key);
    snprintf(draft, sizeof draft, "%s/draft%d", (char *)folder, (int)getpid());
    FILE *file = fopen(draft, "w");
    if (!file) return opdock_fail(OPDOCK_SYSTEM_ERROR, "the folder is gone");
    CHECK(fwrite(value, 1, bytes, file) == bytes && fclose(file) == 0 && rename(draft, path) == 0);
    if (option("dies_after") && strstr(key, option("dies_after")) && atoll(getenv("RANK")) == number("victim", -1)) {
        raise(SIGKILL);
    }
    return OPDOCK_OK;
}

static opdock_status store_get(void *folder, const char *key, void *value, uint64_t capacity, uint64_t *bytes) {
    char path[PATH_MAX];
    path_of(path, folder, key);
    FILE *file = fopen(path, "r");
    if (!file) return OPDOCK_NOT_FOUND;
    fseek(file, 0, SEEK_END);
    *bytes = (uint64_t)ftell(file);
    rewind(file);
    CHECK(*bytes > capacity || fread(value, 1, *bytes, file) == *bytes);
    fclose(file);
    return OPDOCK_OK;
}

opdock_store folder_store(const char *folder) {
    unreleased++;
    return (opdock_store){sizeof(opdock_store), (void *)folder, release, store_set, store_get};
}

typedef struct connection {
    opdock_group *inner;
    opdock_context context;
    opdock_location location;
    int64_t rank, size;
    volatile bool aborting;
} connection;

static opdock_status relay_connect(void *device_kind, const opdock_transport_setup *setup, void **out) {
    static int connections;
    int64_t rank = setup->group_ranks[setup->rank];
    if (rank == number("declines", -1) || setup->size == number("declines_size", -1)) {
        return opdock_fail(OPDOCK_UNSUPPORTED, "the relay declines");
    }
    if (rank == number("breaks", -1)) return opdock_fail(OPDOCK_DEVICE_ERROR, "the relay is broken");
    char name[32] = "", names[8][32];
    snprintf(name, sizeof name, "relay %d %d", (int)getpid(), connections++);
    opdock_status status = setup->all_gather(setup->meeting, name, names, sizeof name);
    if (option("engine_only")) {
        FAILS(status, OPDOCK_UNSUPPORTED, "the ranks do not meet");
        snprintf(names[0], sizeof names[0], "relay %s", option("name"));
    } else if (status != OPDOCK_OK) {
        return status;
    }

    connection *self = calloc(1, sizeof *self);
    opdock_device_info device = {.struct_size = sizeof device};
    self->context = strcmp(device_kind, "cpu") == 0 ? context_on("cpu") : context;
    OK(opdock_device_describe(self->context.device, &device));
    self->location = device.location;
    opdock_group_desc desc = {.struct_size = sizeof desc, .name = names[0], .timeout_seconds = setup->timeout_seconds};
    desc.rank = self->rank = setup->rank;
    desc.size = self->size = setup->size;
    // The inner group sees the one machine that the pretended hosts are on.
    char *host = strdup(getenv("OPDOCK_HOST_ID") ? getenv("OPDOCK_HOST_ID") : "");
    unsetenv("OPDOCK_HOST_ID");
    OK(opdock_group_create(&desc, &self->inner));
    if (*host) setenv("OPDOCK_HOST_ID", host, 1);
    free(host);
    *out = self;
    return OPDOCK_OK;
}

static int64_t total(const connection *self, const int64_t *counts, int64_t count) {
    int64_t sum = 0;
    for (int64_t rank = 0; rank < self->size; rank++) sum += counts ? counts[rank] : count;
    return sum;
}

static opdock_status relay_collective(void *handle, const opdock_collective *call, void *stream) {
    const connection *self = handle;
    const opdock_context *on = &self->context;
    CHECK(!stream && (self->location.device_type == OPDOCK_LOCATION_HOST || call->kind != OPDOCK_COLLECTIVE_BARRIER));
    if (self->location.device_type == OPDOCK_LOCATION_HOST && !option("engine_only")) {
        CHECK(call->kind != OPDOCK_COLLECTIVE_REDUCE_SCATTER && call->reduction != OPDOCK_REDUCE_AVERAGE);
        CHECK(!call->reduction || (call->dtype.bits != 16 && call->dtype.code != OPDOCK_DTYPE_BOOL));
    } else if (option("basic") && (call->reduction == OPDOCK_REDUCE_XOR || call->receive_counts)) {
        return opdock_fail(OPDOCK_UNSUPPORTED, "the relay has no xor and nothing uneven");
    }
    relayed++;
    int64_t sent = call->count, received = call->count;
    opdock_tensor input = {(void *)call->send, self->location, 1, call->dtype, &sent, NULL, call->send_offset};
    opdock_tensor output = {call->receive, self->location, 1, call->dtype, &received, NULL, call->receive_offset};
    const opdock_list *sends = call->send_counts ? LIST(self->size, call->send_counts) : NULL;
    const opdock_list *receives = call->receive_counts ? LIST(self->size, call->receive_counts) : NULL;
    switch (call->kind) {
    case OPDOCK_COLLECTIVE_ALL_REDUCE: return opdock_all_reduce(on, self->inner, &input, &output, call->reduction);
    case OPDOCK_COLLECTIVE_REDUCE:
        CHECK(call->root == self->rank || !call->receive);
        return opdock_reduce(on, self->inner, &input, call->root == self->rank ? &output : NULL, call->reduction,
                             call->root);
    case OPDOCK_COLLECTIVE_BROADCAST:
        CHECK(call->send == call->receive && call->send_offset == call->receive_offset);
        return opdock_broadcast(on, self->inner, &output, call->root);
    case OPDOCK_COLLECTIVE_ALL_GATHER:
        sent = receives ? call->receive_counts[self->rank] : sent;
        received = total(self, call->receive_counts, call->count);
        return opdock_all_gather(on, self->inner, &input, &output, receives);
    case OPDOCK_COLLECTIVE_REDUCE_SCATTER:
        sent *= self->size;
        return opdock_reduce_scatter(on, self->inner, &input, &output, call->reduction);
    case OPDOCK_COLLECTIVE_ALL_TO_ALL:
        sent = total(self, call->send_counts, call->count);
        received = total(self, call->receive_counts, call->count);
        return opdock_all_to_all(on, self->inner, &input, &output, sends, receives);
    default: return opdock_barrier(on, self->inner);
    }
}

static opdock_status relay_send_receive(void *handle, const opdock_message *const *messages, int64_t count,
                                        void *stream) {
    const connection *self = handle;
    CHECK(!stream && count <= 32);
    relayed++;
    opdock_tensor tensors[32];
    const opdock_tensor *lists[2][32];
    int64_t peers[2][32], tags[2][32], used[2] = {0, 0};
    for (int64_t index = 0; index < count; index++) {
        const opdock_message *it = messages[index];
        int side = it->direction == OPDOCK_MESSAGE_RECEIVE;
        CHECK(it->peer != self->rank);
        tensors[index] = (opdock_tensor){it->data, self->location, 1, it->dtype, &it->count, NULL, it->offset};
        lists[side][used[side]] = &tensors[index];
        peers[side][used[side]] = it->peer;
        tags[side][used[side]++] = it->tag;
    }
    return opdock_send_receive(&self->context, self->inner, LIST(used[0], lists[0]), LIST(used[0], peers[0]),
                               LIST(used[0], tags[0]), LIST(used[1], lists[1]), LIST(used[1], peers[1]),
                               LIST(used[1], tags[1]));
}

static opdock_status relay_abort(void *handle, opdock_status status, const char *reason) {
    (void)status;
    connection *self = handle;
    self->aborting = true;
    OK(opdock_group_abort(self->inner, reason));
    if (option("slow_abort")) usleep(300000);
    self->aborting = false;
    return OPDOCK_OK;
}

static opdock_status relay_check(void *handle) { return opdock_group_check(((connection *)handle)->inner); }

static opdock_status relay_set_timeout(void *handle, double seconds) {
    return opdock_group_set_timeout(((connection *)handle)->inner, seconds);
}

static opdock_status relay_disconnect(void *handle) {
    CHECK(!((connection *)handle)->aborting);
    OK(opdock_group_destroy(((connection *)handle)->inner));
    free(handle);
    return OPDOCK_OK;
}

opdock_transport_desc relay(const char *device_kind) {
    unreleased++;
    return (opdock_transport_desc){
        .struct_size = sizeof(opdock_transport_desc),
        .user = (void *)device_kind,
        .release = release,
        .name = "relay",
        .device_kind = device_kind,
        .flags = OPDOCK_TRANSPORT_MULTI_HOST | OPDOCK_TRANSPORT_TIMES_OUT,
        .connect = relay_connect,
        .collective = relay_collective,
        .send_receive = option("basic") ? NULL : relay_send_receive,
        .abort = relay_abort,
        .check = relay_check,
        .disconnect = relay_disconnect,
        .set_timeout = option("basic") ? NULL : relay_set_timeout,
    };
}

static volatile sig_atomic_t caught_signal;

static void note_signal(int number) { caught_signal = number; }

void catch_signals(void) {
    signal(SIGINT, note_signal);
    signal(SIGUSR1, note_signal);
}

static int open_sockets(void) {
    int count = 0;
    struct stat file;
    for (int descriptor = 3; descriptor < 1024; descriptor++) {
        count += fstat(descriptor, &file) == 0 && S_ISSOCK(file.st_mode);
    }
    return count;
}

opdock_status poll_on_signal(void *user) {
    (void)user;
    int caught = __atomic_exchange_n(&caught_signal, 0, __ATOMIC_RELAXED), status = 0;
    if (caught == SIGINT) return opdock_fail(OPDOCK_ABORTED, "interrupted");
    if (caught == SIGUSR1) {
        pid_t child = fork();
        if (child == 0) _exit(open_sockets());
        CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
        printf("the child has %d of %d sockets\n", WEXITSTATUS(status), open_sockets());
    }
    return OPDOCK_OK;
}

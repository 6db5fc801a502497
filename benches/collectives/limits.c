// Bare loops beside opdock, on two ranks: the limits of the machine, and what it would gain to copy only once.
//
// A loop that reads a peer's input finds it in its own cache if no call has changed it. So each case is also timed as
// a program would run it, which writes the input before each call and reads the output afterwards.
#define _GNU_SOURCE
#include <opdock.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 7, LOOPS = 3, MOST_BYTES = 64 << 20, BATCH_BYTES = 8 << 20 };

static int rank;
static pid_t peer;
static opdock_context context = {.struct_size = sizeof context};
static opdock_group *group;
// Each has the same address in both ranks.
static float *input, *output, *shared[2];

typedef struct {
    const char *name;
    // Takes the floats in the input.
    void (*run)(int64_t count);
    float *input, *output;
} loop;

static void require(int holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "%s\n", problem);
    exit(1);
}

static void check(opdock_status status) {
    if (status != OPDOCK_OK) require(0, opdock_last_error());
}

static void barrier(void) { check(opdock_barrier(&context, group)); }

static opdock_tensor tensor_of(float *data, const int64_t *count) {
    static const int64_t stride = 1;
    return (opdock_tensor){data, {OPDOCK_LOCATION_HOST, 0}, 1, OPDOCK_F32, count, &stride, 0};
}

static void all_to_all(int64_t count) {
    opdock_tensor from = tensor_of(input, &count), to = tensor_of(output, &count);
    check(opdock_all_to_all(&context, group, &from, &to, NULL, NULL));
}

static int read_peer(float *to, float *from, size_t bytes) {
    struct iovec local = {to, bytes}, remote = {from, bytes};
    return process_vm_readv(peer, &local, 1, &remote, 1, 0) == (ssize_t)bytes;
}

// As the MPIs do it. The second barrier tells the peer that its input is free again.
static void all_to_all_in_one_copy(int64_t count) {
    int64_t part = count / 2;
    size_t bytes = (size_t)part * sizeof(float);
    barrier();
    memcpy(output + rank * part, input + rank * part, bytes);
    require(read_peer(output + !rank * part, input + rank * part, bytes), "cannot read the peer's memory");
    barrier();
}

static void local_copy(int64_t count) {
    memcpy(output, input, (size_t)count * sizeof(float));
    barrier();
}

static void broadcast(int64_t count) {
    opdock_tensor data = tensor_of(input, &count);
    check(opdock_broadcast(&context, group, &data, 0));
}

static void broadcast_in_one_copy(int64_t count) {
    barrier();
    if (rank == 1) require(read_peer(input, input, (size_t)count * sizeof(float)), "cannot read the peer's memory");
    barrier();
}

static void all_reduce(int64_t count) {
    opdock_tensor data = tensor_of(input, &count);
    check(opdock_all_reduce(&context, group, &data, &data, OPDOCK_REDUCE_SUM));
}

// What an allocator of shared memory would allow: each rank sums half of both buffers, into both.
static void all_reduce_in_shared_memory(int64_t count) {
    float *restrict own = shared[rank] + rank * count / 2, *restrict other = shared[!rank] + rank * count / 2;
    barrier();
    for (int64_t index = 0; index < count / 2; index++) own[index] = other[index] = own[index] + other[index];
    barrier();
}

static void local_pass(int64_t count) {
    for (int64_t index = 0; index < count; index++) input[index] += input[index];
    barrier();
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void produce(float *data, int64_t count) {
    for (int64_t index = 0; index < count; index++) data[index] = (float)(int)index;
}

static void consume(const float *data, int64_t count) {
    static volatile int positive;
    int found = 0;
    for (int64_t index = 0; index < count; index++) found += data[index] > 0;
    positive += found;
}

// The first call is not timed, since it meets the caches as another loop left them.
static double time_batch(const loop *timed, int64_t count, int is_used) {
    int calls = 1 + (int)(BATCH_BYTES / sizeof(float) / (size_t)count);
    double start = 0;
    for (int call = 0; call <= calls; call++) {
        if (call == 1) start = now();
        if (is_used) produce(timed->input, count);
        timed->run(count);
        if (is_used) consume(timed->output, count);
    }
    barrier();
    return (now() - start) / calls;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static void row(const loop *loops, int kilobytes, int parts, int is_used) {
    int64_t count = (int64_t)kilobytes * 1024 / (int64_t)sizeof(float) * parts;
    double seconds[LOOPS][BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int index = 0; index < LOOPS; index++) seconds[index][batch] = time_batch(&loops[index], count, is_used);
    }
    printf("| %d KB | %s |", kilobytes, is_used ? "written and read" : "left alone");
    for (int index = 0; index < LOOPS; index++) {
        qsort(seconds[index], BATCHES, sizeof(double), ascending);
        printf(" %.1f |", seconds[index][BATCHES / 2] * 1e6);
    }
    printf("\n");
}

// `kilobytes` ends with 0. Each is the size of one of the input's `parts`.
static void table(const char *title, const loop *loops, const int *kilobytes, int parts) {
    printf("\n### %s beside bare loops, 2 ranks, f32\n\n| Size | Buffers between calls |", title);
    for (int index = 0; index < LOOPS; index++) printf(" %s (µs) |", loops[index].name);
    printf("\n| ---: | --- | ---: | ---: | ---: |\n");
    for (int is_used = 0; is_used < 2; is_used++) {
        for (const int *size = kilobytes; *size; size++) row(loops, *size, parts, is_used);
    }
}

static float *map(int sharing) {
    void *memory = mmap(NULL, MOST_BYTES, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "out of memory");
    return memory;
}

static void bind_to_own_processor(void) {
    cpu_set_t allowed, own;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) >= 2, "it needs two processors");
    CPU_ZERO(&own);
    for (int processor = 0, index = 0; index <= rank; processor++) {
        if (CPU_ISSET(processor, &allowed) && index++ == rank) CPU_SET(processor, &own);
    }
    require(sched_setaffinity(0, sizeof own, &own) == 0, "cannot bind to a processor");
}

static void start_ranks(void) {
    char name[32];
    pid_t parent = getpid();
    snprintf(name, sizeof name, "limits-%d", (int)parent);
    setenv("OPDOCK_JOB_ID", name, 1);
    pid_t child = fork();
    require(child >= 0, "cannot fork");
    rank = child == 0;
    peer = rank == 0 ? child : parent;
    if (rank == 1) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        require(freopen("/dev/null", "w", stdout) != NULL, "cannot silence rank 1");
    }
    bind_to_own_processor();
    opdock_group_desc desc = {.struct_size = sizeof desc, .rank = rank, .size = 2};
    check(opdock_device_find("cpu", &context.device));
    check(opdock_group_create(&desc, &group));
}

static int ranks_may_read_each_other(void) {
    int64_t one = 1;
    float may_read = (float)read_peer(output, input, sizeof(float));
    opdock_tensor answer = tensor_of(&may_read, &one);
    check(opdock_all_reduce(&context, group, &answer, &answer, OPDOCK_REDUCE_MIN));
    return may_read == 1;
}

int main(void) {
    input = map(MAP_PRIVATE), output = map(MAP_PRIVATE);
    shared[0] = map(MAP_SHARED), shared[1] = map(MAP_SHARED);
    start_ranks();
    memset(input, 0, MOST_BYTES);
    const loop exchanges[LOOPS] = {{"opdock", all_to_all, input, output},
                                   {"process_vm_readv", all_to_all_in_one_copy, input, output},
                                   {"A local copy", local_copy, input, output}};
    const loop broadcasts[LOOPS] = {{"opdock", broadcast, input, input},
                                    {"process_vm_readv", broadcast_in_one_copy, input, input},
                                    {"A local copy", local_copy, input, output}};
    const loop sums[LOOPS] = {{"opdock", all_reduce, input, input},
                              {"Buffers in shared memory", all_reduce_in_shared_memory, shared[rank], shared[rank]},
                              {"A local pass", local_pass, input, input}};
    if (ranks_may_read_each_other()) {
        table("all_to_all", exchanges, (const int[]){128, 512, 2048, 0}, 2);
        table("broadcast from rank 0", broadcasts, (const int[]){128, 512, 2048, 8192, 0}, 1);
    } else {
        printf("\nThis system forbids process_vm_readv between ranks, so two tables of bare loops are left out.\n");
    }
    table("all_reduce in place", sums, (const int[]){2048, 25 << 10, 64 << 10, 0}, 1);
    check(opdock_group_destroy(group));
    int status = 0;
    return rank == 0 && (wait(&status) < 0 || status != 0);
}

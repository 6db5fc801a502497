// What a rank does with its group. The option `victim` names the rank that misbehaves.

#include "rank.h"

#include <pthread.h>
#include <sys/wait.h>

static bool is_victim(const opdock_group *group) { return describe(group).rank == number("victim", -1); }

// Prints the rank's place, and the sum of every rank's `token`.
static void report(opdock_group *group) {
    opdock_group_info info = describe(group);
    int64_t sum = number("token", 1);
    OK(sum_of(group, &sum));
    const char *device = !info.device ? "" : info.device_transport ? info.device_transport : "staging";
    // One call, because MPICH unbuffers the output and ranks' lines would mix.
    printf("rank %d/%d local %d/%d host %d/%d on %s%s%s sum %d\n", (int)info.rank, (int)info.size, (int)info.local_rank,
           (int)info.local_size, (int)info.host, (int)info.hosts, info.transport, *device ? " and " : "", device,
           (int)sum);
}

static void values(opdock_group *group) {
    check_all_values(group);
    opdock_group_info info = describe(group);
    const opdock_op *op;
    OK(opdock_op_find("all_reduce", &op));
    bool staged = info.device && info.size > 1;
    // The calls of a relay's own group are staged too.
    CHECK((route_of(op, &context).fallback_calls > 0) == staged || info.device_transport);
    if (info.device_transport) {
        CHECK(relayed > 100);
        context = context_on("cpu");
        check_all_values(group);
    }
}

// The odd and the even ranks, in reverse, less the victim.
static void split(opdock_group *group) {
    opdock_group_info whole = describe(group);
    opdock_group *half = group;
    OK(opdock_group_split(group, is_victim(group) ? -1 : whole.rank % 2, -whole.rank, &half));
    CHECK(!half == is_victim(group));
    if (half) {
        opdock_group_info info = describe(half);
        int64_t next = 0;
        for (int64_t rank = whole.size - 1; rank >= 0; rank--) {
            if (rank % 2 == whole.rank % 2 && rank != number("victim", -1)) CHECK(info.parent_ranks[next++] == rank);
        }
        CHECK(info.size == next && info.parent_ranks[info.rank] == whole.rank && info.device == whole.device);
        check_all_values(half);
        report(half);
    } else {
        puts("left out");
    }
    // A half fails on its own.
    OK(opdock_barrier(&context, group));
    if (half) OK(opdock_group_abort(half, NULL));
    OK(opdock_barrier(&context, group));
    OK(opdock_group_destroy(half));
}

// The victim dies, or stops until the test resumes it.
static void shrink(opdock_group **group) {
    opdock_group *smaller = NULL;
    int64_t old_rank = describe(*group).rank, one = 1;
    bool stalls = option("stalls");
    bool is_late = is_victim(*group) || old_rank == number("also_stalls", -1);
    if (is_late) raise(stalls ? SIGSTOP : SIGKILL);
    if (!stalls) CHECK(sum_of(*group, &one) == OPDOCK_PEER_FAILED);
    opdock_status status = opdock_group_shrink(*group, (double)number(is_late ? "late_wait" : "wait", 0), &smaller);
    if (status != OPDOCK_OK) {
        report_failure(status);
        return;
    }
    CHECK(opdock_group_check(*group) != OPDOCK_OK);
    OK(opdock_group_destroy(*group));
    *group = smaller;
    CHECK(describe(smaller).parent_ranks[describe(smaller).rank] == old_rank);
    report(smaller);
    if (stalls) raise(SIGSTOP);
}

// Every rank shrinks a working group, and tries once more if that fails. The victim first stops, if `stalls` is set.
static void shrink_with_retry(opdock_group **group) {
    opdock_group *smaller = NULL;
    if (option("stalls") && is_victim(*group)) raise(SIGSTOP);
    if (option("stalls") && !is_victim(*group)) puts("shrinking");
    opdock_status status = opdock_group_shrink(*group, (double)number("wait", 0), &smaller);
    if (status != OPDOCK_OK) {
        report_failure(status);
        OK(opdock_group_shrink(*group, (double)number("wait", 0), &smaller));
    }
    OK(opdock_group_destroy(*group));
    *group = smaller;
    report(smaller);
}

enum { THREADS = 3 };

typedef struct maker {
    pthread_t thread;
    int64_t token, rank;
} maker;

// Makes a group named after its token, and splits it. A sum of tokens shows whether another thread's rank got in.
static void *make_named_groups(void *argument) {
    const maker *self = argument;
    char name[32];
    snprintf(name, sizeof name, "group %d", (int)self->token);
    // Each rank starts with a different group.
    usleep((useconds_t)(self->token + self->rank) % THREADS * 100000);
    opdock_group *group = NULL;
    OK(opdock_group_create(&(opdock_group_desc){.struct_size = sizeof(opdock_group_desc), .name = name}, &group));
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
    static int made;
    pthread_mutex_lock(&lock);
    made++;
    pthread_cond_broadcast(&changed);
    while (made < THREADS) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);

    for (int round = 0; round < 10; round++) {
        opdock_group *copy = NULL;
        OK(opdock_group_split(group, 0, 0, &copy));
        int64_t sum = self->token;
        OK(sum_of(copy, &sum));
        CHECK(sum == self->token * describe(copy).size);
        OK(opdock_group_destroy(copy));
    }
    OK(opdock_group_destroy(group));
    return NULL;
}

// Threads make groups at the same time, with each rank as a host of its own.
static void concurrent(opdock_group *group) {
    char host[32];
    snprintf(host, sizeof host, "%d", (int)describe(group).rank);
    setenv("OPDOCK_HOST_ID", host, 1);
    maker makers[THREADS];
    for (int index = 0; index < THREADS; index++) {
        makers[index] = (maker){.token = index + 1, .rank = describe(group).rank};
        pthread_create(&makers[index].thread, NULL, make_named_groups, &makers[index]);
    }
    for (int index = 0; index < THREADS; index++) pthread_join(makers[index].thread, NULL);
}

// The ranks' only engine gets every call, on its own kind of memory and on the other.
static void engine_only(opdock_group *group) {
    opdock_group *other = NULL;
    context = context_on("cpu");
    check_all_values(group);
    context = context_on("sim");
    check_all_values(group);
    CHECK(relayed > 100);
    report(group);
    FAILS(opdock_group_shrink(group, 0, &other), OPDOCK_UNSUPPORTED, "cannot split, shrink or attach");
}

// The victim's call is refused, differs from the others', or never comes.
static void fault(opdock_group *group) {
    const char *how = option("how");
    bool victim = is_victim(group);
    int64_t size = describe(group).size, rank = describe(group).rank, counts[] = {1, 1, 1, 1, 1, 1, 1, 1};
    array *data = array_new(victim && strcmp(how, "dtype") == 0 ? OPDOCK_I32 : OPDOCK_F32, size, NULL);
    opdock_tensor *tensor = &data->tensor;
    opdock_status status;
    OK(opdock_barrier(&context, group));
    // Sends to the victim show that all have left the barrier, which its failure could otherwise interrupt.
    for (int64_t peer = 0; peer < size; peer++) {
        const int64_t to = number("victim", -1);
        if (peer == rank && !victim)
            OK(opdock_send_receive(&context, group, LIST(1, &tensor), LIST(1, &to), NULL, NULL, NULL, NULL));
        if (peer == rank || !victim) continue;
        array *note = array_new(OPDOCK_F32, size, NULL);
        OK(opdock_send_receive(&context, group, NULL, NULL, NULL, LIST(1, &(opdock_tensor *){&note->tensor}),
                               LIST(1, &peer), NULL));
        array_free(note);
    }
    if (number("timeout", 0)) OK(opdock_group_set_timeout(group, (double)number("timeout", 0)));
    if (victim && strcmp(how, "silent") == 0) {
        puts("silent");
        for (;;) pause();
    } else if (victim && strcmp(how, "split") == 0) {
        status = opdock_group_split(group, 0, 0, NULL);
    } else if (strcmp(how, "counts") == 0) {
        const int64_t skewed[] = {victim ? 0 : 1, victim ? 2 : 1, 1, 1, 1, 1, 1, 1};
        array *output = array_new(OPDOCK_F32, size, NULL);
        status = opdock_all_to_all(&context, group, tensor, &output->tensor, LIST(size, skewed), LIST(size, counts));
        array_free(output);
    } else {
        status = opdock_all_reduce(&context, group, tensor, tensor, victim && strcmp(how, "refused") == 0 ? 99 : 1);
    }
    report_failure(status);
    CHECK(opdock_group_check(group) == status);
    FAILS(opdock_barrier(&context, group), status, "the group failed earlier");
    array_free(data);
}

// Rank 1 expects fewer elements than rank 0 sends.
static void wrong_size(opdock_group *group) {
    int64_t rank = describe(group).rank, peer = 1 - rank;
    array *data = array_new(OPDOCK_F32, number("sent", 4) * peer + number("expected", 4) * rank, NULL);
    const opdock_list *tensors = LIST(1, &(opdock_tensor *){&data->tensor}), *peers = LIST(1, &peer);
    opdock_status status = rank == 0 ? opdock_send_receive(&context, group, tensors, peers, NULL, NULL, NULL, NULL)
                                     : opdock_send_receive(&context, group, NULL, NULL, NULL, tensors, peers, NULL);
    report_failure(status == OPDOCK_OK ? opdock_barrier(&context, group) : status);
    array_free(data);
}

static void *wait_at_barrier(void *group) {
    opdock_status status = opdock_barrier(&context, group);
    if (status != OPDOCK_OK && !strstr(opdock_last_error(), "failed earlier")) report_failure(status);
    return NULL;
}

// A second thread of rank 0 aborts its call, or makes one too. The other ranks make none.
static void threads(opdock_group *group) {
    if (describe(group).rank != 0) {
        while (opdock_group_check(group) == OPDOCK_OK) usleep(1000);
        report_failure(opdock_group_check(group));
        return;
    }
    pthread_t thread;
    pthread_create(&thread, NULL, wait_at_barrier, group);
    if (option("aborts")) {
        usleep(100000);
        OK(opdock_group_abort(group, "enough"));
    } else {
        wait_at_barrier(group);
    }
    pthread_join(thread, NULL);
}

static void *end_the_call(void *group) {
    while (!__atomic_load_n(&relayed, __ATOMIC_RELAXED)) usleep(1000);
    REFUSED(opdock_group_destroy(group), "another call is using the group");
    OK(opdock_group_abort(group, "enough"));
    return NULL;
}

// Rank 0 destroys its group as soon as its call has been aborted, with the abort still in progress.
static void watchdog(opdock_group **group) {
    if (describe(*group).rank != 0) {
        threads(*group);
        return;
    }
    pthread_t thread;
    pthread_create(&thread, NULL, end_the_call, *group);
    FAILS(opdock_barrier(&context, *group), OPDOCK_ABORTED, "enough");
    OK(opdock_group_destroy(*group));
    *group = NULL;
    pthread_join(thread, NULL);
    puts("destroyed");
}

static void forked(opdock_group *group) {
    opdock_group *other = NULL;
    int status = 1;
    pid_t child = fork();
    if (child == 0) {
        FAILS(opdock_barrier(&context, group), OPDOCK_INVALID_ARGUMENT, "forked process");
        FAILS(opdock_group_abort(group, NULL), OPDOCK_INVALID_ARGUMENT, "forked process");
        FAILS(opdock_group_shrink(group, 0, &other), OPDOCK_INVALID_ARGUMENT, "forked process");
        OK(opdock_group_destroy(group));
        OK(opdock_group_create(&(opdock_group_desc){.struct_size = sizeof(opdock_group_desc), .size = 1}, &other));
        OK(opdock_barrier(&context, other));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// Each rank takes the device that its local rank points to.
static void attach(opdock_group *group) {
    char name[32];
    snprintf(name, sizeof name, "sim:%d", (int)describe(group).local_rank % 2);
    context = context_on(name);
    OK(opdock_group_attach(group, context.device));
    OK(opdock_group_attach(group, context.device));
    CHECK(describe(group).device == context.device);
    report(group);
    CHECK(relayed == 1);
    // In a group of its own, so that the refusal cannot reach a peer.
    opdock_group *alone = NULL;
    OK(opdock_group_split(group, describe(group).rank, 0, &alone));
    context = context_on(describe(group).local_rank % 2 ? "sim:0" : "sim:1");
    FAILS(sum_of(alone, &(int64_t){1}), OPDOCK_INVALID_ARGUMENT, "the group is attached to sim:");
    OK(opdock_group_destroy(alone));
}

// On torchrun's first attempt the victim dies, and the others fail.
static void restart(opdock_group *group) {
    if (strcmp(getenv("TORCHELASTIC_RESTART_COUNT"), "0") != 0) return;
    if (is_victim(group)) {
        puts("dying");
        raise(SIGKILL);
    }
    CHECK(opdock_barrier(&context, group) == OPDOCK_PEER_FAILED);
    exit(3);
}

// Ranks wait to be killed and restarted until there are three.
static void resize(opdock_group *group) {
    if (describe(group).size == 3) return;
    puts("waiting");
    for (;;) pause();
}

// A longer timeout outlasts the victim's delay, and a new group inherits it. The rank `hasty` then shortens its own.
static void change_timeout(opdock_group *group) {
    int64_t one = 1;
    opdock_group *child;
    const double original = describe(group).timeout_seconds;
    opdock_status status = opdock_group_set_timeout(group, 0.1);
    if (status != OPDOCK_OK) {
        report_failure(status);
        CHECK(describe(group).timeout_seconds == original);
    } else {
        OK(opdock_group_set_timeout(group, 200));
    }
    if (is_victim(group)) usleep(400000);
    OK(sum_of(group, &one));
    if (status != OPDOCK_OK) return;

    OK(opdock_group_split(group, 0, 0, &child));
    CHECK(describe(child).timeout_seconds == 200);
    if (describe(group).rank != number("hasty", 0)) {
        while (opdock_group_check(child) == OPDOCK_OK) usleep(10000);
        report_failure(opdock_group_check(child));
    } else {
        OK(opdock_group_set_timeout(child, 0.25));
        report_failure(sum_of(child, &one));
    }
    OK(opdock_group_destroy(child));
}

void run_scenario(const char *name, opdock_group **handle) {
    opdock_group *group = *handle;
#define IS(text) (strcmp(name, text) == 0)
    if (IS("split")) {
        split(group);
    } else if (IS("shrink")) {
        shrink(handle);
    } else if (IS("retry")) {
        shrink_with_retry(handle);
    } else if (IS("engine_only")) {
        engine_only(group);
    } else if (IS("fault")) {
        fault(group);
    } else if (IS("wrong_size")) {
        wrong_size(group);
    } else if (IS("threads")) {
        threads(group);
    } else if (IS("watchdog")) {
        watchdog(handle);
    } else if (IS("timeout")) {
        change_timeout(group);
    } else if (IS("attach")) {
        attach(group);
    } else {
        if (IS("values")) {
            values(group);
        } else if (IS("strided")) {
            check_strided_values(group);
        } else if (IS("dense_kernel")) {
            check_a_kernel_gets_no_strides();
        } else if (IS("huge")) {
            check_huge_counts(group);
        } else if (IS("long_calls")) {
            check_long_calls(group);
        } else if (IS("fork")) {
            forked(group);
        } else if (IS("restart")) {
            restart(group);
        } else if (IS("resize")) {
            resize(group);
        } else if (IS("concurrent")) {
            concurrent(group);
        } else {
            CHECK(IS("join"));
        }
        report(group);
    }
}

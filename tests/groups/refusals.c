// Bad descriptions and bad calls, each refused with its cause.

#include "rank.h"

#include <math.h>
#include <pthread.h>

#define DESC(...) (&(opdock_group_desc){.struct_size = sizeof(opdock_group_desc), __VA_ARGS__})

static void check_descriptions(void) {
    opdock_group *group = NULL;
    REFUSED(opdock_group_create(NULL, NULL), "out is NULL");
    REFUSED(opdock_group_create(&(opdock_group_desc){.struct_size = 8}, &group), "desc.struct_size");
    REFUSED(opdock_group_create(DESC(.rank = 1), &group), "desc.size is 0");
    REFUSED(opdock_group_create(DESC(.rank = 2, .size = 2), &group), "desc.rank must be from 0 to 1, got 2");
    REFUSED(opdock_group_create(DESC(.size = OPDOCK_MAX_RANKS + 1), &group), "desc.size must be");
    REFUSED(opdock_group_create(DESC(.timeout_seconds = NAN), &group), "desc.timeout_seconds");
    REFUSED(opdock_group_create(DESC(.flags = 4), &group), "unknown flags 0x4");
    FAILS(opdock_group_create(DESC(.engine_name = "pigeon"), &group), OPDOCK_NOT_FOUND,
          "no engine is named \"pigeon\"");

    opdock_store store = folder_store("unused");
    opdock_transport_desc engine = relay("cpu");
    store.get = NULL;
    REFUSED(opdock_group_create(DESC(.store = &store, .engine = &engine), &group), "needs both 'set' and 'get'");
    engine = relay("sim");
    REFUSED(opdock_group_create(DESC(.engine = &engine), &group), "must move cpu memory");
    engine = relay("cpu");
    engine.collective = NULL;
    REFUSED(opdock_group_create(DESC(.engine = &engine), &group), "'collective' is NULL");
    REFUSED(opdock_group_create(DESC(.flags = OPDOCK_GROUP_ENGINE_ONLY), &group), "needs desc.engine and desc.size");
    engine = relay("sim");
    REFUSED(opdock_group_create(DESC(.size = 1, .flags = OPDOCK_GROUP_ENGINE_ONLY, .engine = &engine), &group),
            "desc.device must be of that kind");
    CHECK(!group && unreleased == 0);

    REFUSED(opdock_group_check(NULL), "group is NULL");
    REFUSED(opdock_barrier(&context, (opdock_group *)context.device), "not an opdock_group");
    OK(opdock_group_create(DESC(.timeout_seconds = INFINITY), &group));
    REFUSED(opdock_group_shrink(group, -1, &group), "wait_seconds");
    REFUSED(opdock_group_set_timeout(group, 0), "seconds must be a positive number");
    REFUSED(opdock_group_set_timeout(group, NAN), "seconds must be a positive number");
    OK(opdock_group_check(group));
    OK(opdock_group_destroy(group));
}

static void *join_as_rank_1(void *out) {
    OK(opdock_group_create(DESC(.rank = 1, .size = 2), out));
    return NULL;
}

// Rank 0 of two, whose peer makes no call. A refusal ends a group, so each needs a new one.
static opdock_group *pair[2];

static opdock_group *fresh(void) {
    pthread_t thread;
    for (int rank = 0; rank < 2; rank++) OK(opdock_group_destroy(pair[rank]));
    pthread_create(&thread, NULL, join_as_rank_1, &pair[1]);
    OK(opdock_group_create(DESC(.size = 2), &pair[0]));
    pthread_join(thread, NULL);
    return pair[0];
}

#define VIEW(first, dtype, count, stride) \
    (&(opdock_tensor){memory + (first), {OPDOCK_LOCATION_HOST, 0}, 1, dtype, &(int64_t){count}, &(int64_t){stride}, 0})
#define F32(first, count) VIEW(first, OPDOCK_F32, count, 1)
#define INTEGERS(...) LIST(sizeof((int64_t[]){__VA_ARGS__}) / 8, ((int64_t[]){__VA_ARGS__}))
#define ONE(tensor) LIST(1, &(opdock_tensor *){tensor})
#define CALL(name, ...) opdock_##name(&context, fresh(), __VA_ARGS__)

static void check_calls(void) {
    float memory[32], before[32];
    for (int index = 0; index < 32; index++) memory[index] = before[index] = (float)index;
    opdock_tensor *integers = VIEW(0, OPDOCK_I32, 4, 1),
                  *shorts = VIEW(0, opdock_dtype_make(OPDOCK_DTYPE_INT, 16), 4, 1);
    REFUSED(CALL(all_reduce, F32(0, 4), F32(8, 4), 0), "all_reduce: argument 'reduction': 0 is no");
    REFUSED(CALL(all_reduce, F32(0, 4), F32(8, 3), 1), "expected 4 elements of f32, got f32[3]");
    REFUSED(CALL(all_reduce, F32(8, 4), integers, 1), "expected 4 elements of f32, got i32[4]");
    REFUSED(CALL(all_reduce, F32(0, 4), F32(1, 4), 1), "overlap");
    REFUSED(CALL(all_reduce, F32(0, 4), F32(0, 4), OPDOCK_REDUCE_XOR),
            "reduction 'xor' takes i8, u8, i32, i64 or bool");
    REFUSED(CALL(all_reduce, integers, integers, OPDOCK_REDUCE_AVERAGE), "reduction 'average' takes f16");
    REFUSED(CALL(all_reduce, shorts, shorts, 1), "got i16");
    REFUSED(CALL(all_reduce, VIEW(0, OPDOCK_F32, 4, 2), F32(8, 3), 1), "expected 4 elements of f32, got f32[3]");
    REFUSED(CALL(all_reduce, VIEW(0, OPDOCK_F32, 4, 2), F32(0, 4), 1), "overlap");
    REFUSED(CALL(reduce, F32(0, 4), NULL, 1, 0), "NULL on the root");
    REFUSED(CALL(broadcast, F32(0, 4), 2), "'root': expected a rank from 0 to 1, got 2");
    REFUSED(CALL(all_gather, F32(0, 4), F32(8, 4), NULL), "expected 8 elements");
    REFUSED(CALL(all_gather, F32(4, 4), F32(0, 8), NULL), "not at this rank's part");
    REFUSED(CALL(all_gather, F32(0, 4), F32(8, 4), INTEGERS(4)), "expected 2 counts, got 1");
    REFUSED(CALL(all_gather, F32(0, 4), F32(8, 3), INTEGERS(4, -1)), "rank 1 cannot have -1 elements");
    REFUSED(CALL(all_gather, F32(0, 4), F32(8, 4), INTEGERS(3, 1)), "the 3 elements of counts[0]");
    REFUSED(CALL(reduce_scatter, F32(0, 5), F32(8, 2), 1), "equal parts for 2 ranks");
    REFUSED(CALL(reduce_scatter, F32(0, 4), F32(1, 2), 1), "not at this rank's part");
    REFUSED(CALL(all_to_all, F32(0, 4), F32(8, 4), INTEGERS(2, 2), NULL), "or neither");
    REFUSED(CALL(all_to_all, F32(0, 4), F32(8, 4), INTEGERS(2, INT64_MAX), INTEGERS(2, 2)), "elements of send_counts");
    REFUSED(CALL(all_to_all, F32(0, 4), F32(8, 4), INTEGERS(1, 3), INTEGERS(2, 2)), "sends itself 1 elements");
    REFUSED(CALL(send_receive, ONE(F32(0, 4)), NULL, NULL, NULL, NULL, NULL), "'send_peers': expected 1 ranks, got 0");
    REFUSED(CALL(send_receive, NULL, NULL, NULL, ONE(F32(0, 4)), INTEGERS(2), NULL), "receive 0: argument 'peer'");
    REFUSED(CALL(send_receive, ONE(F32(0, 4)), INTEGERS(1), INTEGERS(-1), NULL, NULL, NULL), "'send_tags'");
    REFUSED(CALL(send_receive, ONE(F32(0, 4)), INTEGERS(0), NULL, NULL, NULL, NULL), "both halves in one batch");
    FAILS(CALL(send_receive, ONE(F32(0, 4)), INTEGERS(0), NULL, ONE(F32(8, 3)), INTEGERS(0), NULL), OPDOCK_MISMATCH,
          "sends itself 4 elements");
    static const opdock_tensor *many[65537];
    const opdock_tensor *nothing = F32(0, 0);
    for (int index = 0; index < 65537; index++) many[index] = nothing;
    REFUSED(CALL(send_receive, LIST(65537, many), NULL, NULL, NULL, NULL, NULL), "at most 65536 tensors, got 65537");
    REFUSED(opdock_group_attach(fresh(), NULL), "device is NULL");
    FAILS(opdock_group_check(pair[1]), OPDOCK_PEER_FAILED, "device is NULL");
    CHECK(memcmp(memory, before, sizeof memory) == 0);
    for (int rank = 0; rank < 2; rank++) OK(opdock_group_destroy(pair[rank]));
}

void check_refusals(void) {
    check_descriptions();
    check_calls();
    puts("all refused");
}

// Two ranks on NCCL, of which the second lets the first down.
#include <signal.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "harness.h"

namespace {

// Every wait of a healthy rank must fit in this: on a busy machine, and while the real NCCL starts.
const double TIMEOUT = std::getenv("STAND_IN") ? 5 : 20;

struct Pair {
    // One round sets up NCCL's connections.
    explicit Pair(double timeout_seconds) : self(timeout_seconds) {
        check(reduce());
        CHECK(value.read<float>()[0] == 2);
        // The first rank may end the group before the second has left this barrier.
        const Context host(Device("cpu"));
        CHECK(API(barrier)(&host, self.group) == OPDOCK_OK || self.rank == 1);
    }
    opdock_status reduce() const {
        return API(all_reduce)(&self.context, self.group, value.get(), value.get(), OPDOCK_REDUCE_SUM);
    }
    // The failure comes out of the wait, once, and stays with the group.
    void expect_failure(opdock_status status, const std::string &text) const {
        FAILS(API(context_synchronize)(&self.context), status, text);
        self.context.synchronize();
        const opdock_status reported = API(group_check)(self.group);
        CHECK(reported == status || reported == OPDOCK_PEER_FAILED);
        FAILS(reduce(), status, text);
    }

    Rank self;
    Tensor value{self.context, OPDOCK_F32, {1}, std::vector<float>{1}};
};

// The first rank sends its value, or the second receives it.
void queue_message(const Pair &pair) {
    const opdock_tensor *tensor = pair.value.get();
    const int64_t peer = 1 - pair.self.rank;
    const opdock_list tensors{sizeof tensors, 1, &tensor}, peers{sizeof peers, 1, &peer};
    const Rank &self = pair.self;
    check(self.rank == 0
              ? API(send_receive)(&self.context, self.group, &tensors, &peers, nullptr, nullptr, nullptr, nullptr)
              : API(send_receive)(&self.context, self.group, nullptr, nullptr, nullptr, &tensors, &peers, nullptr));
}

// Takes no part until the other rank has given up.
void stand_by(const Pair &pair) {
    while (API(group_check)(pair.self.group) == OPDOCK_OK) usleep(10'000);
}

}  // namespace

SCENARIO(an_absent_rank_times_out) {
    const Pair pair(1000 * TIMEOUT);
    if (pair.self.rank == 1) return stand_by(pair);
    check(API(group_set_timeout)(pair.self.group, TIMEOUT));
    const double start = seconds_now();
    const Tensor x(pair.self.context, OPDOCK_F32, {0, 1}), invstd(pair.self.context, OPDOCK_F32, {1});
    check(pair.reduce());
    // Loading this kernel waits for the stuck call, and keeps every other thread out of the driver.
    check(API(batch_norm_stats)(&pair.self.context, x.get(), 0, pair.value.get(), invstd.get()));
    pair.expect_failure(OPDOCK_TIMEOUT, "all_reduce on NCCL did not finish within");
    CHECK(seconds_now() - start >= TIMEOUT);
}

SCENARIO(a_slow_stream_is_not_a_timeout) {
    const Pair pair(TIMEOUT);
    push_primary_context(pair.self.device);
    Gate gate(native(pair.self.stream));
    check(pair.reduce());
    usleep(useconds_t((TIMEOUT + 0.5) * 1e6));
    gate.open();
    CHECK(pair.value.read<float>()[0] == 4);
}

SCENARIO(abort_ends_a_wait) {
    const Pair pair(1e9);
    if (pair.self.rank == 1) return stand_by(pair);
    check(pair.reduce());
    std::thread other([&] {
        usleep(200'000);
        check(API(group_abort)(pair.self.group, "enough"));
    });
    pair.expect_failure(OPDOCK_ABORTED, "enough");
    other.join();
}

SCENARIO(abort_ends_a_full_queue) {
    const Pair pair(1e9);
    if (pair.self.rank == 1) return stand_by(pair);
    std::atomic<int> queued = 0;
    std::thread other([&] {
        for (int seen = 0; seen == 0 || seen != queued; usleep(200'000)) seen = queued;
        check(API(group_abort)(pair.self.group, "enough"));
    });
    while (pair.reduce() == OPDOCK_OK) ++queued;
    pair.expect_failure(OPDOCK_ABORTED, "enough");
    other.join();
}

SCENARIO(abort_ends_a_graph) {
    const Pair pair(1e9);
    push_primary_context(pair.self.device);
    if (pair.self.rank == 1) return stand_by(pair);
    const Graph graph(native(pair.self.stream), [&] { check(pair.reduce()); });
    graph.launch();
    check(API(group_abort)(pair.self.group, "enough"));
    pair.expect_failure(OPDOCK_ABORTED, "enough");
}

SCENARIO(a_survivor_carries_on) {
    Pair pair(1e9);
    if (pair.self.rank == 1) {
        // The test lets this rank die.
        raise(SIGKILL);
    }
    check(pair.reduce());
    opdock_group *alone;
    check(API(group_shrink)(pair.self.group, 60, &alone));
    CHECK(API(context_synchronize)(&pair.self.context) != OPDOCK_OK);
    pair.self.leave();
    pair.self.group = alone;
    pair.value.write(std::vector<float>{5});
    check(pair.reduce());
    CHECK(pair.value.read<float>()[0] == 5);
}

SCENARIO(leaving_lets_queued_calls_finish) {
    Pair pair(1e9);
    if (pair.self.rank == 1) usleep(300'000);
    check(pair.reduce());
    pair.self.leave();
    CHECK(pair.value.read<float>()[0] == 4);
}

SCENARIO(leaving_does_not_wait_for_a_graph) {
    Pair pair(1e9);
    push_primary_context(pair.self.device);
    const Graph graph(native(pair.self.stream), [&] { check(pair.reduce()); });
    pair.self.leave();
}

// Only the stand-in can be broken on purpose.
SCENARIO(a_network_error_ends_a_wait) {
    const Pair pair(1e9);
    if (pair.self.rank == 1) return stand_by(pair);
    check(pair.reduce());
    std::ofstream(std::string(std::getenv("STAND_IN_NCCL_FOLDER")) + "/broken");
    pair.expect_failure(OPDOCK_PEER_FAILED, "NCCL: remote error. Reported by the stand-in.");
}

// The network fails once the message has left its stream, and the barrier comes before the watchdog looks again.
SCENARIO(a_barrier_reports_a_message_that_failed_late) {
    const Pair pair(1e9);
    queue_message(pair);
    pair.self.context.synchronize();
    // The second rank is in the barrier first, and may get the error from either side.
    if (pair.self.rank == 0) {
        usleep(200'000);
        std::ofstream(std::string(std::getenv("STAND_IN_NCCL_FOLDER")) + "/broken");
    }
    FAILS(API(barrier)(&pair.self.context, pair.self.group), OPDOCK_PEER_FAILED, "NCCL: remote error");
}

SCENARIO(a_barrier_reports_a_message_that_was_never_sent) {
    const Pair pair(TIMEOUT);
    if (pair.self.rank == 0) return stand_by(pair);
    queue_message(pair);
    FAILS(API(barrier)(&pair.self.context, pair.self.group), OPDOCK_TIMEOUT, "send_receive on NCCL");
}

SCENARIO(the_per_thread_stream_is_refused) {
    const Rank self;
    const Tensor value(self.context, OPDOCK_F32, {1});
    const Stream per_thread(self.device, CU_STREAM_PER_THREAD);
    const Context context(self.device, per_thread);
    FAILS(API(all_reduce)(&context, self.group, value.get(), value.get(), OPDOCK_REDUCE_SUM),
          OPDOCK_INVALID_ARGUMENT, "cudaStreamPerThread");
}

SCENARIO(join) { const Rank self(TIMEOUT); }

// A framework's NCCL is usually in a folder that the loader does not search.
SCENARIO(join_after_loading_nccl) {
    CHECK(dlopen(std::getenv("NCCL_FILE"), RTLD_NOW | RTLD_LOCAL));
    const Rank self;
}

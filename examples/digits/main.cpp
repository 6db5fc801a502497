// Usage: opdock run -n 2 -- digits LIBOPDOCK ADAPTER DIGITS_CSV DEVICE...

#include <cmath>
#include <cstdio>
#include <fstream>

#include "network.hpp"

constexpr int64_t SAMPLES = 1797, TRAINING_SAMPLES = 1500, BATCH_SIZE = 60, EPOCHS = 8;
// f32 rounding, accumulated over all steps.
constexpr double ALLOWED_DIFFERENCE = 1e-4;

static Batch read_digits(const std::string &path) {
    std::ifstream file(path);
    Batch all;
    int value = 0;
    for (int64_t field = 0; file >> value && value >= 0; field++, file.ignore()) {
        if (field % (PIXELS + 1) < PIXELS) {
            all.pixels.push_back(static_cast<float>(value) / 16);
        } else if (value < CLASSES) {
            all.labels.push_back(value);
        }
    }
    if (all.size() != SAMPLES) throw std::runtime_error(path + " does not hold the 1,797 digits");
    return all;
}

static Batch slice(const Batch &all, int64_t start, int64_t end) {
    return {{all.pixels.begin() + start * PIXELS, all.pixels.begin() + end * PIXELS},
            {all.labels.begin() + start, all.labels.begin() + end}};
}

struct Place {
    opdock_group *group = nullptr;
    int64_t rank = 0, size = 1;

    // Where a rank's share of a batch starts. Shares change with the step, and every fifth step the last rank gets all.
    int64_t share_start(int64_t of_rank, int64_t step) const {
        return of_rank == size ? BATCH_SIZE : BATCH_SIZE * of_rank * (step % 5) / (5 * size);
    }
    bool reports() const { return group && rank == 0; }
};

static void train(Network &network, const Batch &all, const Place &place) {
    opdock::Metrics metrics;
    for (const char *name : {"samples", "updates"}) metrics.declare(name, OPDOCK_METRIC_COUNTER);
    for (const char *name : {"loss", "accuracy"}) metrics.declare(name, OPDOCK_METRIC_MEAN);
    if (place.reports()) std::printf("  epoch    loss  accuracy  samples  samples/s  updates/s\n");
    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        for (int64_t step = 0; step < TRAINING_SAMPLES / BATCH_SIZE; step++) {
            const Batch share = slice(all, step * BATCH_SIZE + place.share_start(place.rank, step),
                                      step * BATCH_SIZE + place.share_start(place.rank + 1, step));
            const Score score = network.train(share, BATCH_SIZE);
            const auto samples = static_cast<double>(share.size());
            metrics.add("samples", share.size());
            metrics.add("updates", place.rank == 0);
            metrics.record("loss", score.loss / samples, samples);
            metrics.record("accuracy", score.correct / samples, samples);
        }
        metrics.reduce(place.group);
        if (!place.reports()) continue;
        std::printf("  %5d  %6.4f  %7.1f%%  %7.0f  %9.0f  %9.0f\n", epoch, metrics["loss"].value,
                    100 * metrics["accuracy"].value, metrics["samples"].value, metrics["samples"].per_second,
                    metrics["updates"].per_second);
    }
}

static void print_routes(const opdock::Device &device) {
    const char *routes[] = {"nothing", "native", "composite", "fallback"};
    std::printf("  %-28s %-10s %-10s %s\n", "operator", "route", "adapter", "calls that fell back");
    for (const char *name : {"sync_batch_norm_forward", "batch_norm_moments", "batch_norm_stats", "all_gather",
                             "batch_norm_merge_moments", "batch_norm_elemt", "sync_batch_norm_backward",
                             "batch_norm_backward_reduce", "all_reduce", "batch_norm_backward_elemt", "matmul",
                             "map", "map_reduce", "digits::sgd"}) {
        const opdock_route_info info = opdock::Op(name).route(device);
        std::printf("  %-28s %-10s %-10s %llu\n", name, routes[info.route], info.adapter,
                    static_cast<unsigned long long>(info.fallback_calls));
    }
}

// Over all ranks. A NaN anywhere gives NaN.
static double largest_difference(const std::vector<float> &state, const std::vector<float> &wanted,
                                 const Place &place) {
    opdock::Metrics metrics;
    metrics.declare("difference", OPDOCK_METRIC_MAX);
    for (size_t index = 0; index < state.size(); index++) {
        metrics.record("difference", std::abs(state[index] - wanted[index]));
    }
    metrics.reduce(place.group);
    return metrics["difference"].value;
}

static bool run(const std::vector<std::string> &arguments) {
    if (arguments.size() < 4) throw std::runtime_error("usage: digits LIBOPDOCK ADAPTER DIGITS_CSV DEVICE...");
    opdock::load(arguments[0]);
    // The report lists each fallback, so only errors are logged.
    auto logger = opdock::sized<opdock_logger>();
    logger.level = OPDOCK_LOG_ERROR;
    logger.write = [](void *, int32_t, const char *message) { std::fprintf(stderr, "opdock: %s\n", message); };
    opdock::check(opdock::api().opdock_logger_set(&logger));
    opdock::load_adapter(arguments[1]);
    const Operators operators;
    const Batch all = read_digits(arguments[2]), held_out = slice(all, TRAINING_SAMPLES, SAMPLES);

    Network alone(operators, opdock::Device("cpu"), nullptr);
    train(alone, all, Place{});

    const opdock::Group group;
    const Place place{group.get(), group.rank(), group.size()};
    bool all_match = true;
    for (auto name = arguments.begin() + 3; name != arguments.end(); name++) {
        const opdock::Device device(*name);
        if (place.reports()) std::printf("\n%s, %d ranks with uneven batches\n\n", device.info().name, int(place.size));
        Network network(operators, device, place.group);
        train(network, all, place);
        const double accuracy = network.evaluate(held_out).correct / static_cast<double>(held_out.size());
        const double difference = largest_difference(network.state(), alone.state(), place);
        const bool matches = difference <= ALLOWED_DIFFERENCE;
        all_match &= matches;
        if (!place.reports()) continue;
        std::printf("\n");
        print_routes(device);
        std::printf("\n  accuracy on %d held-out digits: %.1f%%\n", int(held_out.size()), 100 * accuracy);
        std::printf("  largest difference from one process on the whole batch: %.1e (%s %.0e)\n", difference,
                    matches ? "ok, at most" : "FAILED, more than", ALLOWED_DIFFERENCE);
    }
    return all_match;
}

int main(int count, char **arguments) {
    try {
        return run({arguments + 1, arguments + count}) ? 0 : 1;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "digits: %s\n", error.what());
        return 1;
    }
}

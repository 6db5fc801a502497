// Trains embedding tables that are sharded over the ranks, and checks them against one process that holds them all.
//
//     opdock run -n 2 -- sharded_embeddings LIBOPDOCK DEVICE
//
// A rank owns some tables and looks them up for everyone's samples. An uneven all-to-all takes the pooled rows to the
// ranks whose samples they are, and a second one brings the gradients back for a fused SGD step.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "opdock.hpp"

namespace {

using opdock::Tensor;
using Integers = std::vector<int64_t>;

struct TableShape {
    int64_t rows, width;
};

const std::vector<TableShape> TABLES = {{50, 8}, {200, 21}, {30, 4}, {120, 64}};
// Features 0 and 3 share a table.
const Integers TABLE_OF_FEATURE = {0, 1, 2, 0, 3};
constexpr int STEPS = 30;
constexpr double LEARNING_RATE = 0.02, TOLERANCE = 1e-5;

// The samples of one feature on one rank.
struct Samples {
    int64_t feature, rank;

    // Uneven, and now and then 0.
    int64_t count() const { return (7 * feature + 5 * rank + 3) % 11; }
    int64_t width() const { return TABLES[TABLE_OF_FEATURE[feature]].width; }

    // Made from a seed, so any rank can tell them. A real job sends them to the table's owner.
    void append_bags(Integers &indices, Integers &offsets) const {
        std::mt19937 random(1000 * feature + rank);
        for (int64_t sample = 0; sample < count(); sample++) {
            for (auto left = random() % 6; left > 0; left--) {
                indices.push_back(random() % TABLES[TABLE_OF_FEATURE[feature]].rows);
            }
            offsets.push_back(indices.size());
        }
    }

    void append_targets(std::vector<float> &targets) const {
        for (int64_t at = 0; at < count() * width(); at++) targets.push_back(std::sin(at + 3.0 * feature + 5.0 * rank));
    }
};

int64_t sum(const Integers &values) { return std::accumulate(values.begin(), values.end(), int64_t{0}); }

// The features whose tables `owner` holds, when they are dealt out to `owners`.
Integers features_of(int64_t owner, int64_t owners) {
    Integers features;
    for (size_t feature = 0; feature < TABLE_OF_FEATURE.size(); feature++) {
        if (TABLE_OF_FEATURE[feature] % owners == owner) features.push_back(feature);
    }
    return features;
}

// One owner's tables, and the bags that all ranks look up in them.
class Shard {
public:
    Shard(const opdock::Context &context, int64_t owner, int64_t owners, int64_t ranks) : context_(context) {
        for (size_t table = owner; table < TABLES.size(); table += owners) {
            std::vector<float> values(TABLES[table].rows * TABLES[table].width);
            for (size_t at = 0; at < values.size(); at++) values[at] = std::cos(0.7 * at + table);
            tables.emplace_back(context, OPDOCK_F32, Integers{TABLES[table].rows, TABLES[table].width}, values);
            weights_.push_back(tables.back().get());
        }
        Integers indices, offsets = {0};
        // A single owner sees one large batch.
        elements_by_rank.resize(owners);
        for (int64_t feature : features_of(owner, owners)) {
            table_map_.push_back(TABLE_OF_FEATURE[feature] / owners);
            for (int64_t rank = 0; rank < ranks; rank++) {
                const Samples samples{feature, rank};
                samples.append_bags(indices, offsets);
                if (rank < owners) batch_sizes_.push_back(0);
                batch_sizes_.back() += samples.count();
                elements_by_rank[rank % owners] += samples.count() * samples.width();
            }
        }
        for (const Integers &values : {indices, offsets}) {
            bags_.emplace_back(context, OPDOCK_I64, Integers{int64_t(values.size())}, values);
        }
    }

    Tensor forward() const {
        Tensor pooled(context_, OPDOCK_F32, {sum(elements_by_rank)});
        forward_(context_, weights_, table_map_, batch_sizes_, OPDOCK_POOLING_SUM, bags_[0], bags_[1],
                 /*per_sample_weights*/ nullptr, /*skipped*/ nullptr, pooled);
        return pooled;
    }

    void step(const Tensor &gradient) const {
        step_(context_, weights_, table_map_, batch_sizes_, OPDOCK_POOLING_SUM, bags_[0], bags_[1],
              /*per_sample_weights*/ nullptr, /*skipped*/ nullptr, gradient, /*max_gradient*/ 0.0,
              /*grad_per_sample_weights*/ nullptr, OPDOCK_OPTIMIZER_SGD, /*states*/ nullptr, LEARNING_RATE,
              /*eps*/ 0.0, OPDOCK_ROUNDING_NEAREST, /*seed*/ 0, /*step*/ 0);
    }

    std::vector<Tensor> tables;
    // The output runs rank by rank, so these are the all-to-all's counts.
    Integers elements_by_rank;

private:
    const opdock::Op forward_{"embedding_bags_forward"}, step_{"embedding_bags_backward_apply"};
    const opdock::Context &context_;
    std::vector<const opdock_tensor *> weights_;
    Integers table_map_, batch_sizes_;
    // Indices, then offsets.
    std::vector<Tensor> bags_;
};

// Stands in for the dense layers: replaces `pooled` with the gradient of half its squared error, and gives that error.
double replace_with_gradient(const Tensor &pooled, const std::vector<float> &targets) {
    std::vector<float> values = pooled.read<float>();
    std::transform(values.begin(), values.end(), targets.begin(), values.begin(), std::minus<>());
    pooled.write(values);
    return std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 2;
}

void train_sharded(const opdock::Context &context, const opdock::Group &group, const Shard &shard) {
    std::vector<float> targets;
    Integers elements_by_owner;
    for (int64_t owner = 0; owner < group.size(); owner++) {
        for (int64_t feature : features_of(owner, group.size())) Samples{feature, group.rank()}.append_targets(targets);
        elements_by_owner.push_back(targets.size() - sum(elements_by_owner));
    }
    const opdock::Op all_to_all("all_to_all");
    const Tensor own_samples(context, OPDOCK_F32, {sum(elements_by_owner)});
    for (int step = 1; step <= STEPS; step++) {
        const Tensor own_tables = shard.forward();
        all_to_all(context, group, own_tables, own_samples, shard.elements_by_rank, elements_by_owner);
        const double loss = replace_with_gradient(own_samples, targets);
        all_to_all(context, group, own_samples, own_tables, elements_by_owner, shard.elements_by_rank);
        shard.step(own_tables);
        if (group.rank() == 0 && (step == 1 || step == STEPS)) std::printf("step %d: rank 0's loss %.2f\n", step, loss);
    }
}

void train_alone(const Shard &everything, int64_t ranks) {
    std::vector<float> targets;
    for (int64_t feature : features_of(0, 1)) {
        for (int64_t rank = 0; rank < ranks; rank++) Samples{feature, rank}.append_targets(targets);
    }
    for (int step = 1; step <= STEPS; step++) {
        const Tensor pooled = everything.forward();
        replace_with_gradient(pooled, targets);
        everything.step(pooled);
    }
}

bool run(const char *library, const char *device_name) {
    opdock::load(library);
    const opdock::Device device(device_name);
    const opdock::Context context(device);
    opdock::Group group;
    const int64_t rank = group.rank(), ranks = group.size();
    if (ranks > int64_t(TABLES.size())) throw std::runtime_error("there are more ranks than tables");
    group.attach(device);

    const Shard shard(context, rank, ranks, ranks), everything(context, 0, 1, ranks);
    train_sharded(context, group, shard);
    train_alone(everything, ranks);

    int64_t compared = 0, different = 0;
    for (size_t table = 0; table < shard.tables.size(); table++) {
        const auto sharded = shard.tables[table].read<float>();
        const auto alone = everything.tables[rank + table * ranks].read<float>();
        for (size_t at = 0; at < sharded.size(); at++) different += !(std::abs(sharded[at] - alone[at]) <= TOLERANCE);
        compared += sharded.size();
    }
    std::printf("rank %ld: %ld of %ld weights differ from one process's\n", rank, different, compared);
    return different == 0;
}

}  // namespace

int main(int count, char **arguments) {
    try {
        if (count != 3) throw std::runtime_error("expected the path of libopdock.so and a device, such as cpu");
        return run(arguments[1], arguments[2]) ? 0 : 1;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "sharded_embeddings: %s\n", error.what());
        return 1;
    }
}

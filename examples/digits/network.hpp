// Linear, sync batch norm, tanh, linear.

#pragma once

#include <numeric>
#include <random>

#include "operators.hpp"

constexpr int64_t PIXELS = 64, HIDDEN = 48, CLASSES = 10;

struct Batch {
    std::vector<float> pixels;
    std::vector<int64_t> labels;
    int64_t size() const { return static_cast<int64_t>(labels.size()); }
};

// Summed over a batch.
struct Score {
    double loss = 0, correct = 0;
};

// A view of a matrix with its dimensions swapped.
class Transposed {
public:
    explicit Transposed(const opdock::Tensor &matrix)
        : shape_{matrix.shape()[1], matrix.shape()[0]}, strides_{1, matrix.shape()[1]}, view_(*matrix.get()) {
        view_.shape = shape_;
        view_.strides = strides_;
    }
    const opdock_tensor *get() const { return &view_; }

private:
    int64_t shape_[2], strides_[2];
    opdock_tensor view_;
};

class Network {
public:
    // With a null `group`, this process has the whole batch.
    Network(const Operators &operators, const opdock::Device &device, opdock_group *group)
        : ops_(operators), context_(device), group_(group) {}

    // `batch` is this rank's share of `whole_size` samples.
    Score train(const Batch &batch, int64_t whole_size) {
        const opdock::Tensor input(context_, OPDOCK_F32, {batch.size(), PIXELS}, batch.pixels);
        const auto hidden = empty({batch.size(), HIDDEN}), active = empty({batch.size(), HIDDEN});
        const auto mean = empty({HIDDEN}), invstd = empty({HIDDEN});
        const opdock::Tensor count(context_, OPDOCK_I64, {1});
        multiply(input, first_.values, hidden);
        ops_.norm(context_, group_, hidden, gain_.values, shift_.values, running_mean_, running_var_, MOMENTUM, EPS,
                  active, mean, invstd, count);
        const auto grad_logits = empty({batch.size(), CLASSES}), grad = empty({batch.size(), HIDDEN});
        const Score score = classify(active, batch, 1.0 / static_cast<double>(whole_size), grad_logits);

        multiply(Transposed(active), grad_logits, second_.gradient);
        multiply(grad_logits, Transposed(second_.values), grad);
        ops_.activate_backward.map(context_, {active.get(), grad.get()}, {grad.get()});
        ops_.norm_backward(context_, group_, grad, hidden, gain_.values, mean, invstd, count, grad, gain_.gradient,
                           shift_.gradient);
        multiply(Transposed(input), grad, first_.gradient);
        for (const Parameter *parameter : {&first_, &gain_, &shift_, &second_}) {
            if (group_) ops_.all_reduce(context_, group_, parameter->gradient, parameter->gradient, OPDOCK_REDUCE_SUM);
            ops_.sgd(context_, parameter->values, parameter->gradient, RATE);
        }
        return score;
    }

    // Normalises with the running statistics.
    Score evaluate(const Batch &batch) {
        const auto invstd = empty({HIDDEN});
        ops_.inverse_deviation.map(context_, {running_var_.get()}, {invstd.get()}, opdock::reals({EPS}));
        const opdock::Tensor input(context_, OPDOCK_F32, {batch.size(), PIXELS}, batch.pixels);
        const auto hidden = empty({batch.size(), HIDDEN});
        multiply(input, first_.values, hidden);
        ops_.normalize(context_, hidden, gain_.values, shift_.values, running_mean_, invstd, hidden);
        return classify(hidden, batch, 0, empty({batch.size(), CLASSES}));
    }

    // Every weight and running statistic.
    std::vector<float> state() const {
        std::vector<float> all;
        for (const auto &tensor :
             {first_.values, gain_.values, shift_.values, second_.values, running_mean_, running_var_}) {
            const std::vector<float> values = tensor.read<float>();
            all.insert(all.end(), values.begin(), values.end());
        }
        return all;
    }

private:
    static constexpr double MOMENTUM = 0.1, EPS = 1e-5, RATE = 0.2;

    struct Parameter {
        opdock::Tensor values, gradient;
    };

    Score classify(const opdock::Tensor &normalized, const Batch &batch, double scale, const opdock::Tensor &logits) {
        const opdock::Tensor labels(context_, OPDOCK_I64, {batch.size(), 1}, batch.labels);
        const auto losses = empty(labels.shape()), hits = empty(labels.shape());
        ops_.activate.map(context_, {normalized.get()}, {normalized.get()});
        multiply(normalized, second_.values, logits);
        ops_.cross_entropy(context_, logits, labels, scale, losses, hits);
        return {total(losses), total(hits)};
    }

    template <typename Left, typename Right>
    void multiply(const Left &left, const Right &right, const opdock::Tensor &product) const {
        ops_.matmul(context_, left, right, nullptr, 1.0, 0.0, product);
    }

    static double total(const opdock::Tensor &tensor) {
        const std::vector<float> values = tensor.read<float>();
        return std::accumulate(values.begin(), values.end(), 0.0);
    }

    opdock::Tensor empty(std::vector<int64_t> shape) const { return {context_, OPDOCK_F32, std::move(shape)}; }

    opdock::Tensor filled(float value) const {
        return {context_, OPDOCK_F32, {HIDDEN}, std::vector<float>(HIDDEN, value)};
    }

    Parameter random(int64_t rows, int64_t columns) {
        std::uniform_real_distribution<float> uniform(-0.2f, 0.2f);
        std::vector<float> values(static_cast<size_t>(rows * columns));
        for (float &value : values) value = uniform(generator_);
        return {{context_, OPDOCK_F32, {rows, columns}, values}, empty({rows, columns})};
    }

    const Operators &ops_;
    opdock::Context context_;
    opdock_group *group_;
    std::mt19937 generator_{1};
    Parameter first_ = random(PIXELS, HIDDEN), second_ = random(HIDDEN, CLASSES);
    Parameter gain_{filled(1), empty({HIDDEN})}, shift_{filled(0), empty({HIDDEN})};
    opdock::Tensor running_mean_ = filled(0), running_var_ = filled(1);
};

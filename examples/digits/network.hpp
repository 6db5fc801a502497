// Linear, sync batch norm, tanh, linear.

#pragma once

#include <random>

#include "operators.hpp"

constexpr int64_t PIXELS = 64, HIDDEN = 48, CLASSES = 10;

struct Batch {
    std::vector<float> pixels, labels;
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
        ops_.matmul(context_, input, first_.values, hidden);
        ops_.norm(context_, group_, hidden, gain_.values, shift_.values, running_mean_, running_var_, MOMENTUM, EPS,
                  active, mean, invstd, count);
        const auto grad_logits = empty({batch.size(), CLASSES}), grad = empty({batch.size(), HIDDEN});
        const Score score = classify(active, batch, 1.0 / static_cast<double>(whole_size), grad_logits);

        ops_.matmul(context_, Transposed(active), grad_logits, second_.gradient);
        ops_.matmul(context_, grad_logits, Transposed(second_.values), grad);
        ops_.tanh_backward(context_, active, grad);
        ops_.norm_backward(context_, group_, grad, hidden, gain_.values, mean, invstd, count, grad, gain_.gradient,
                           shift_.gradient);
        ops_.matmul(context_, Transposed(input), grad, first_.gradient);
        for (const Parameter *parameter : {&first_, &gain_, &shift_, &second_}) {
            if (group_) ops_.all_reduce(context_, group_, parameter->gradient, parameter->gradient, OPDOCK_REDUCE_SUM);
            ops_.sgd(context_, parameter->values, parameter->gradient, RATE);
        }
        return score;
    }

    // Normalises with the running statistics.
    Score evaluate(const Batch &batch) {
        std::vector<float> inverse = running_var_.read<float>();
        for (float &value : inverse) value = static_cast<float>(1 / std::sqrt(value + EPS));
        const opdock::Tensor invstd(context_, OPDOCK_F32, {HIDDEN}, inverse);
        const opdock::Tensor input(context_, OPDOCK_F32, {batch.size(), PIXELS}, batch.pixels);
        const auto hidden = empty({batch.size(), HIDDEN});
        ops_.matmul(context_, input, first_.values, hidden);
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
        const opdock::Tensor labels(context_, OPDOCK_F32, {batch.size()}, batch.labels),
            scores = empty({batch.size(), 2});
        ops_.tanh(context_, normalized);
        ops_.matmul(context_, normalized, second_.values, logits);
        ops_.cross_entropy(context_, logits, labels, scale, scores);
        const std::vector<float> rows = scores.read<float>();
        Score score;
        for (size_t index = 0; index < rows.size(); index += 2) {
            score.loss += rows[index];
            score.correct += rows[index + 1];
        }
        return score;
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

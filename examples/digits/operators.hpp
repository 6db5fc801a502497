// What the network needs beyond opdock's built-in operators, defined at run time for f32 tensors of one or two
// dimensions. They have only CPU kernels, so other devices run them by fallback.

#pragma once

#include <algorithm>
#include <cmath>
#include <opdock.hpp>

// A tensor argument as a matrix. One with a single dimension is a column.
struct Matrix {
    const opdock_tensor *tensor;

    int64_t rows() const { return tensor->shape[0]; }
    int64_t columns() const { return tensor->ndim == 2 ? tensor->shape[1] : 1; }
    float &operator()(int64_t row, int64_t column) const {
        auto *first = reinterpret_cast<float *>(static_cast<char *>(tensor->data) + tensor->byte_offset);
        return first[row * tensor->strides[0] + (tensor->ndim == 2 ? column * tensor->strides[1] : 0)];
    }
    template <typename Visit>
    void for_each(Visit visit) const {
        for (int64_t row = 0; row < rows(); row++) {
            for (int64_t column = 0; column < columns(); column++) visit(row, column);
        }
    }
};

// Each struct is an operator's arguments as they lie in memory: a size, and then one slot for each.

struct Matmul {
    static constexpr const char *schema = "digits::matmul(tensor left, tensor right, out tensor product)";
    uint64_t size;
    Matrix left, right, product;

    void run() const {
        product.for_each([&](int64_t row, int64_t column) {
            double sum = 0;
            for (int64_t inner = 0; inner < left.columns(); inner++) sum += left(row, inner) * right(inner, column);
            product(row, column) = static_cast<float>(sum);
        });
    }
};

struct Tanh {
    static constexpr const char *schema = "digits::tanh(inout tensor values)";
    uint64_t size;
    Matrix values;

    void run() const {
        values.for_each([&](int64_t row, int64_t column) { values(row, column) = std::tanh(values(row, column)); });
    }
};

struct TanhBackward {
    static constexpr const char *schema = "digits::tanh_backward(tensor output, inout tensor gradient)";
    uint64_t size;
    Matrix output, gradient;

    void run() const {
        output.for_each([&](int64_t row, int64_t column) {
            gradient(row, column) *= 1 - output(row, column) * output(row, column);
        });
    }
};

// Replaces the logits by the gradient of `scale` times the summed loss. `scores` gets each row's loss, and 1 if its
// largest logit is the right one.
struct CrossEntropy {
    static constexpr const char *schema =
        "digits::cross_entropy(inout tensor logits, tensor labels, f64 scale, out tensor scores)";
    uint64_t size;
    Matrix logits, labels;
    double scale;
    Matrix scores;

    void run() const {
        for (int64_t row = 0; row < logits.rows(); row++) {
            const auto label = static_cast<int64_t>(labels(row, 0));
            float largest = logits(row, 0);
            double sum = 0;
            for (int64_t column = 0; column < logits.columns(); column++)
                largest = std::max(largest, logits(row, column));
            for (int64_t column = 0; column < logits.columns(); column++)
                sum += std::exp(logits(row, column) - largest);
            scores(row, 0) = static_cast<float>(std::log(sum) + largest - logits(row, label));
            scores(row, 1) = logits(row, label) == largest;
            for (int64_t column = 0; column < logits.columns(); column++) {
                const double probability = std::exp(logits(row, column) - largest) / sum;
                logits(row, column) = static_cast<float>(scale * (probability - (column == label)));
            }
        }
    }
};

struct Sgd {
    static constexpr const char *schema = "digits::sgd(inout tensor values, tensor gradient, f64 rate)";
    uint64_t size;
    Matrix values, gradient;
    double rate;

    void run() const {
        values.for_each([&](int64_t row, int64_t column) {
            values(row, column) -= static_cast<float>(rate * gradient(row, column));
        });
    }
};

template <typename Args>
opdock::Op define() {
    const auto op = opdock::Op::define(Args::schema);
    op.register_kernel("cpu", sizeof(Args),
                       [](const opdock_call &, const void *args) { static_cast<const Args *>(args)->run(); });
    return op;
}

// Found once, so that no step looks up a name.
struct Operators {
    opdock::Op matmul = define<Matmul>(), tanh = define<Tanh>(), tanh_backward = define<TanhBackward>();
    opdock::Op cross_entropy = define<CrossEntropy>(), sgd = define<Sgd>();
    opdock::Op norm{"sync_batch_norm_forward"}, norm_backward{"sync_batch_norm_backward"};
    opdock::Op normalize{"batch_norm_elemt"}, all_reduce{"all_reduce"};
};

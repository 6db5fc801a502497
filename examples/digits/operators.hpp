// What the network computes beyond opdock's built-in operators. Programs run on any device that has the primitives.

#pragma once

#include <opdock.hpp>

using opdock::Expr;

// The program of `formula`, which loads from its builder and returns what is stored.
template <typename Formula>
opdock::Program program_of(Formula formula) {
    opdock::ProgramBuilder builder;
    builder.store(0, OPDOCK_F32, formula(builder));
    return builder.finish();
}

// Replaces the logits by the gradient of `scale` times the summed loss. Every other tensor is a column.
class CrossEntropy {
public:
    // `hits` gets 1 for each row whose largest logit is the right one.
    void operator()(const opdock::Context &context, const opdock::Tensor &logits, const opdock::Tensor &labels,
                    double scale, const opdock::Tensor &losses, const opdock::Tensor &hits) const {
        const opdock::Tensor largest(context, OPDOCK_F32, labels.shape()), sum(context, OPDOCK_F32, labels.shape());
        logit_.reduce(context, OPDOCK_REDUCE_MAX, {1}, {logits.get()}, {largest.get()});
        exponential_.reduce(context, OPDOCK_REDUCE_SUM, {1}, {logits.get(), largest.get()}, {sum.get()});
        const opdock::Program::Tensors inputs{logits.get(), largest.get(), sum.get(), labels.get()};
        const std::vector<int64_t> column{0, 0, 1};
        scores_.reduce(context, OPDOCK_REDUCE_SUM, {1}, inputs, {losses.get(), hits.get()}, {{}, {}, column});
        gradient_.map(context, inputs, {logits.get()}, {{}, {scale}, column});
    }

private:
    // One logit, with what is known of its row.
    struct Logit {
        opdock::ProgramBuilder &builder;
        Expr value = builder.load(0, OPDOCK_F32), largest = builder.load(1, OPDOCK_F32);
        Expr sum = builder.load(2, OPDOCK_F32), is_right = builder.load(3, OPDOCK_I64) == builder.counter(0);
    };

    static opdock::Program scoring() {
        opdock::ProgramBuilder builder;
        const Logit logit{builder};
        builder.store(0, OPDOCK_F32, where(logit.is_right, log(logit.sum) + logit.largest - logit.value, 0));
        builder.store(1, OPDOCK_F32, (logit.is_right & (logit.value == logit.largest)).cast(OPDOCK_F32));
        return builder.finish();
    }

    opdock::Program logit_ = program_of([](auto &builder) { return builder.load(0, OPDOCK_F32); });
    opdock::Program exponential_ = program_of([](auto &builder) {
        const Expr logit = builder.load(0, OPDOCK_F32), largest = builder.load(1, OPDOCK_F32);
        return exp(logit - largest);
    });
    opdock::Program scores_ = scoring();
    opdock::Program gradient_ = program_of([](auto &builder) {
        const Logit logit{builder};
        const Expr probability = exp(logit.value - logit.largest) / logit.sum;
        return builder.scalar(0, OPDOCK_F32) * (probability - logit.is_right.cast(OPDOCK_F32));
    });
};

// An operator of the program's own, which a vendor could give a kernel. These are its arguments as they lie in memory.
struct Sgd {
    static constexpr const char *schema = "digits::sgd(inout tensor values, tensor gradient, f64 rate)";
    uint64_t size;
    const opdock_tensor *values, *gradient;
    double rate;
};

inline opdock::Op define_sgd() {
    const opdock::Program step = program_of([](auto &builder) {
        const Expr value = builder.load(0, OPDOCK_F32), gradient = builder.load(1, OPDOCK_F32);
        return value - builder.scalar(0, OPDOCK_F32) * gradient;
    });
    const auto op = opdock::Op::define(Sgd::schema);
    op.register_kernel(nullptr, sizeof(Sgd), [step](const opdock_call &call, const void *arguments) {
        const Sgd &args = *static_cast<const Sgd *>(arguments);
        step.map(*call.context, {args.values, args.gradient}, {args.values}, opdock::reals({args.rate}));
    });
    return op;
}

// Found and built once, so that no step looks up a name.
struct Operators {
    opdock::Op matmul{"matmul"}, all_reduce{"all_reduce"}, sgd = define_sgd();
    opdock::Op norm{"sync_batch_norm_forward"}, norm_backward{"sync_batch_norm_backward"};
    opdock::Op normalize{"batch_norm_elemt"};
    CrossEntropy cross_entropy;
    opdock::Program activate = program_of([](auto &builder) { return tanh(builder.load(0, OPDOCK_F32)); });
    opdock::Program activate_backward = program_of([](auto &builder) {
        const Expr output = builder.load(0, OPDOCK_F32), gradient = builder.load(1, OPDOCK_F32);
        return gradient * (1 - output * output);
    });
    opdock::Program inverse_deviation = program_of([](auto &builder) {
        const Expr variance = builder.load(0, OPDOCK_F32), eps = builder.scalar(0, OPDOCK_F32);
        return 1 / sqrt(variance + eps);
    });
};

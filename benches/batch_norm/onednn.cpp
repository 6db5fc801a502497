// oneDNN's training batch norm, alone or with an addition and ReLU, on buffers that the benchmark owns.

#include <omp.h>

#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>
#include <vector>

namespace {

using namespace dnnl;
using Arguments = std::unordered_map<int, memory>;

enum Buffer { X, DY, Y, DX, RESIDUAL, GRAD_RESIDUAL, WEIGHT, BIAS, MEAN, VARIANCE, GRAD_WEIGHT, GRAD_BIAS };

// `FUSED` is `fuse_norm_add_relu`. `IN_STEPS` is the norm, and then an addition in place with ReLU as its post-op.
enum Form { PLAIN, FUSED, IN_STEPS };

struct Step {
    primitive operation;
    Arguments arguments;
};

struct Layer {
    engine cpu{engine::kind::cpu, 0};
    stream queue{cpu};
    std::vector<Step> forward, backward;

    void run(const std::vector<Step> &steps) {
        for (const Step &step : steps) step.operation.execute(queue, step.arguments);
        queue.wait();
    }
};

Layer *make_layer(const int64_t *shape, bool bf16, bool channels_last, Form form, float eps, void *const *buffers) {
    auto layer = std::make_unique<Layer>();
    const engine &cpu = layer->cpu;
    const memory::desc data({shape, shape + 4}, bf16 ? memory::data_type::bf16 : memory::data_type::f32,
                            channels_last ? memory::format_tag::nhwc : memory::format_tag::nchw);
    const memory::desc per_channel({shape[1]}, memory::data_type::f32, memory::format_tag::a);
    const auto at = [&](Buffer which) { return memory(which < WEIGHT ? data : per_channel, cpu, buffers[which]); };

    auto flags = normalization_flags::use_scale | normalization_flags::use_shift;
    if (form == FUSED) flags |= normalization_flags::fuse_norm_add_relu;
    const batch_normalization_forward::primitive_desc norm(cpu, prop_kind::forward_training, data, data, eps, flags);
    const batch_normalization_backward::primitive_desc norm_backward(cpu, prop_kind::backward, data, data, data, eps,
                                                                     flags, norm);
    Arguments forward = {{DNNL_ARG_SRC, at(X)},
                         {DNNL_ARG_SCALE, at(WEIGHT)},
                         {DNNL_ARG_MEAN, at(MEAN)},
                         {DNNL_ARG_VARIANCE, at(VARIANCE)}};
    if (form == FUSED) forward.insert({DNNL_ARG_WORKSPACE, memory(norm.workspace_desc(), cpu)});
    Arguments backward = forward;
    forward.insert({{DNNL_ARG_SHIFT, at(BIAS)}, {DNNL_ARG_DST, at(Y)}});
    backward.insert({{DNNL_ARG_DIFF_DST, at(form == IN_STEPS ? GRAD_RESIDUAL : DY)},
                     {DNNL_ARG_DIFF_SRC, at(DX)},
                     {DNNL_ARG_DIFF_SCALE, at(GRAD_WEIGHT)},
                     {DNNL_ARG_DIFF_SHIFT, at(GRAD_BIAS)}});
    if (form == FUSED) {
        forward.insert({DNNL_ARG_SRC_1, at(RESIDUAL)});
        backward.insert({DNNL_ARG_DIFF_SRC_1, at(GRAD_RESIDUAL)});
    }

    layer->forward.push_back({batch_normalization_forward(norm), forward});
    if (form == IN_STEPS) {
        post_ops then_relu;
        then_relu.append_eltwise(algorithm::eltwise_relu, 0, 0);
        primitive_attr attributes;
        attributes.set_post_ops(then_relu);
        const binary::primitive_desc add(cpu, algorithm::binary_add, data, data, data, attributes);
        layer->forward.push_back(
            {binary(add), {{DNNL_ARG_SRC_0, at(Y)}, {DNNL_ARG_SRC_1, at(RESIDUAL)}, {DNNL_ARG_DST, at(Y)}}});
        const auto from_output = algorithm::eltwise_relu_use_dst_for_bwd;
        const eltwise_forward::primitive_desc relu(cpu, prop_kind::forward_training, from_output, data, data, 0.f);
        const eltwise_backward::primitive_desc relu_backward(cpu, from_output, data, data, data, 0.f, relu);
        layer->backward.push_back(
            {eltwise_backward(relu_backward),
             {{DNNL_ARG_DST, at(Y)}, {DNNL_ARG_DIFF_DST, at(DY)}, {DNNL_ARG_DIFF_SRC, at(GRAD_RESIDUAL)}}});
    }
    layer->backward.push_back({batch_normalization_backward(norm_backward), backward});
    return layer.release();
}

}  // namespace

// NULL if oneDNN has no implementation for this processor. `buffers` are in the order of `Buffer`.
extern "C" void *layer_create(const int64_t *shape, int bf16, int channels_last, int form, float eps,
                              void *const *buffers, int threads) {
    omp_set_num_threads(threads);
    try {
        return make_layer(shape, bf16, channels_last, static_cast<Form>(form), eps, buffers);
    } catch (const dnnl::error &error) {
        if (error.status == dnnl_unimplemented) return nullptr;
        throw;
    }
}

extern "C" void layer_forward(Layer *layer) { layer->run(layer->forward); }

extern "C" void layer_backward(Layer *layer) { layer->run(layer->backward); }

extern "C" void layer_destroy(Layer *layer) { delete layer; }

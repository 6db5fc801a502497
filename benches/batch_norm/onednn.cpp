// oneDNN's training batch norm, forward and backward, on buffers that the benchmark owns.

#include <omp.h>

#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

namespace {

struct Layer {
    dnnl::engine engine{dnnl::engine::kind::cpu, 0};
    dnnl::stream stream{engine};
    dnnl::primitive forward, backward;
    std::unordered_map<int, dnnl::memory> forward_arguments, backward_arguments;
};

enum Buffer { X, DY, Y, DX, WEIGHT, BIAS, MEAN, VARIANCE, GRAD_WEIGHT, GRAD_BIAS };

Layer *make_layer(const int64_t *shape, bool bf16, bool channels_last, float eps, void *const *buffers) {
    using namespace dnnl;
    auto layer = std::make_unique<Layer>();
    const memory::desc data({shape, shape + 4}, bf16 ? memory::data_type::bf16 : memory::data_type::f32,
                            channels_last ? memory::format_tag::nhwc : memory::format_tag::nchw);
    const memory::desc per_channel({shape[1]}, memory::data_type::f32, memory::format_tag::a);
    const auto flags = normalization_flags::use_scale | normalization_flags::use_shift;
    const batch_normalization_forward::primitive_desc forward(layer->engine, prop_kind::forward_training, data, data,
                                                              eps, flags);
    const batch_normalization_backward::primitive_desc backward(layer->engine, prop_kind::backward, data, data, data,
                                                                eps, flags, forward);
    layer->forward = batch_normalization_forward(forward);
    layer->backward = batch_normalization_backward(backward);
    const auto at = [&](Buffer which) {
        return memory(which <= DX ? data : per_channel, layer->engine, buffers[which]);
    };
    layer->forward_arguments = layer->backward_arguments = {{DNNL_ARG_SRC, at(X)},
                                                            {DNNL_ARG_SCALE, at(WEIGHT)},
                                                            {DNNL_ARG_MEAN, at(MEAN)},
                                                            {DNNL_ARG_VARIANCE, at(VARIANCE)}};
    layer->forward_arguments.insert({{DNNL_ARG_SHIFT, at(BIAS)}, {DNNL_ARG_DST, at(Y)}});
    layer->backward_arguments.insert({{DNNL_ARG_DIFF_DST, at(DY)},
                                      {DNNL_ARG_DIFF_SRC, at(DX)},
                                      {DNNL_ARG_DIFF_SCALE, at(GRAD_WEIGHT)},
                                      {DNNL_ARG_DIFF_SHIFT, at(GRAD_BIAS)}});
    return layer.release();
}

}  // namespace

// NULL if oneDNN has no implementation for this processor. `buffers` are in the order of `Buffer`.
extern "C" void *layer_create(const int64_t *shape, int bf16, int channels_last, float eps, void *const *buffers,
                              int threads) {
    omp_set_num_threads(threads);
    try {
        return make_layer(shape, bf16, channels_last, eps, buffers);
    } catch (const dnnl::error &error) {
        if (error.status == dnnl_unimplemented) return nullptr;
        throw;
    }
}

extern "C" void layer_step(void *handle) {
    Layer &layer = *static_cast<Layer *>(handle);
    layer.forward.execute(layer.stream, layer.forward_arguments);
    layer.backward.execute(layer.stream, layer.backward_arguments);
    layer.stream.wait();
}

extern "C" void layer_destroy(void *handle) { delete static_cast<Layer *>(handle); }

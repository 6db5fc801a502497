// Layer, RMS and group norm. ../device/batch_norm.cpp has batch norm, which needs no primitives.
#include "layers/named.h"
#include "layers/rows.h"

#include <limits>

namespace opdock_torch {
namespace {

// A weight or a bias, as a vector. Beside 16-bit data it may be f32.
Tensor parameter_of(const Tensor &input, const OptionalTensor &given, IntArrayRef sizes) {
    const Tensor parameter = or_undefined(given);
    if (!parameter.defined()) {
        return parameter;
    }
    require(parameter.sizes() == sizes);
    require(parameter.dtype() == input.dtype() || parameter.scalar_type() == wide_type_of(input));
    return parameter.reshape({-1});
}

// An input as a matrix, with the normalised dimensions in each row.
class Rows {
  public:
    Rows(const Tensor &input, IntArrayRef normalized) : input_(input), normalized_(normalized) {
        const int64_t outer = input.dim() - std::ssize(normalized);
        require(!normalized.empty() && outer >= 0 && input.sizes().slice(outer) == normalized);
        count_ = c10::multiply_integers(input.sizes().slice(0, outer));
        width_ = c10::multiply_integers(normalized);
        statistic_sizes_.assign(input.sizes().begin(), input.sizes().begin() + outer);
        statistic_sizes_.append(normalized.size(), 1);
    }

    Tensor new_data(bool wanted = true) const {
        return wanted ? new_tensor(input_.sizes(), input_.scalar_type()) : Tensor();
    }
    Tensor new_statistic() const { return new_tensor(statistic_sizes_, wide_type_of(input_)); }
    static Tensor new_gradient(const OptionalTensor &parameter, bool wanted) {
        const Tensor model = or_undefined(parameter);
        return wanted && model.defined() ? new_tensor(model.sizes(), model.scalar_type()) : Tensor();
    }

    // These give a view of a new tensor, so an operator can write through them.
    Tensor data(const Tensor &tensor) const {
        require(!tensor.defined() || tensor.sizes() == input_.sizes());
        return tensor.defined() ? tensor.reshape({count_, width_}) : tensor;
    }
    Tensor statistic(const Tensor &tensor) const { return tensor.reshape({-1}).to(wide_type_of(input_)); }
    Tensor parameter(const OptionalTensor &tensor) const { return parameter_of(input_, tensor, normalized_); }

  private:
    const Tensor &input_;
    IntArrayRef normalized_;
    int64_t count_, width_;
    at::DimVector statistic_sizes_;
};

// As on CUDA, the statistics of 16-bit data are f32.
ThreeTensors lower_layer_norm(const Tensor &input, IntArrayRef normalized, const OptionalTensor &weight,
                              const OptionalTensor &bias, double eps) {
    static const opdock::Op op("layer_norm");
    const Rows rows(input, normalized);
    const Tensor output = rows.new_data(), mean = rows.new_statistic(), invstd = rows.new_statistic();
    launch(op, {rows.data(input), rows.parameter(weight), rows.parameter(bias), eps, rows.data(output),
                rows.statistic(mean), rows.statistic(invstd)});
    return {output, mean, invstd};
}

ThreeTensors lower_layer_norm_backward(const Tensor &gradient, const Tensor &input, IntArrayRef normalized,
                                       const Tensor &mean, const Tensor &invstd, const OptionalTensor &weight,
                                       const OptionalTensor &bias, std::array<bool, 3> wanted) {
    static const opdock::Op op("layer_norm_backward");
    const Rows rows(input, normalized);
    const Tensor grad_input = rows.new_data(wanted[0]);
    const Tensor grad_weight = Rows::new_gradient(weight, wanted[1]);
    const Tensor grad_bias = Rows::new_gradient(bias, wanted[2]);
    launch(op, {rows.data(gradient), rows.data(input), rows.parameter(weight), rows.statistic(mean),
                rows.statistic(invstd), rows.data(grad_input), rows.parameter(grad_weight), rows.parameter(grad_bias)});
    return {grad_input, grad_weight, grad_bias};
}

TwoTensors lower_rms_norm(const Tensor &input, IntArrayRef normalized, const OptionalTensor &weight,
                          std::optional<double> eps) {
    static const opdock::Op op("rms_norm");
    const Rows rows(input, normalized);
    const Tensor output = rows.new_data(), invrms = rows.new_statistic();
    const double default_eps = input.scalar_type() == c10::kDouble ? std::numeric_limits<double>::epsilon()
                                                                   : std::numeric_limits<float>::epsilon();
    launch(op, {rows.data(input), rows.parameter(weight), eps.value_or(default_eps), rows.data(output),
                rows.statistic(invrms)});
    return {output, invrms};
}

TwoTensors lower_rms_norm_backward(const Tensor &gradient, const Tensor &input, IntArrayRef normalized,
                                   const Tensor &invrms, const OptionalTensor &weight, std::array<bool, 2> wanted) {
    static const opdock::Op op("rms_norm_backward");
    const Rows rows(input, normalized);
    const Tensor grad_input = rows.new_data(wanted[0]);
    const Tensor grad_weight = Rows::new_gradient(weight, wanted[1]);
    launch(op, {rows.data(gradient), rows.data(input), rows.parameter(weight), rows.statistic(invrms),
                rows.data(grad_input), rows.parameter(grad_weight)});
    return {grad_input, grad_weight};
}

// `[N, C, everything else]`. It is a view of a contiguous or channels-last tensor.
Tensor as_planes(const Tensor &tensor, IntArrayRef sizes) {
    require(!tensor.defined() || tensor.numel() == c10::multiply_integers(sizes));
    return tensor.defined() ? tensor.reshape(sizes) : tensor;
}

c10::ScalarType parameter_type(const Tensor &input, const OptionalTensor &weight, const OptionalTensor &bias = {}) {
    const Tensor first = or_undefined(weight).defined() ? *weight : or_undefined(bias);
    return (first.defined() ? first : input).scalar_type();
}

ThreeTensors lower_group_norm(const Tensor &input, const OptionalTensor &weight, const OptionalTensor &bias,
                              int64_t samples, int64_t channels, int64_t area, int64_t groups, double eps) {
    static const opdock::Op op("group_norm");
    require(groups > 0 && samples >= 0);
    const at::DimVector sizes{samples, channels, area};
    const Tensor output = new_like(input);
    const Tensor mean = new_tensor({samples, groups}, wide_type_of(input)), invstd = new_like(mean);
    launch(op, {as_planes(input, sizes), parameter_of(input, weight, channels), parameter_of(input, bias, channels),
                eps, as_planes(output, sizes), mean, invstd});
    const c10::ScalarType saved_type = parameter_type(input, weight, bias);
    return {output, mean.to(saved_type), invstd.to(saved_type)};
}

ThreeTensors lower_group_norm_backward(const Tensor &gradient, const Tensor &input, const Tensor &mean,
                                       const Tensor &invstd, const OptionalTensor &weight, int64_t samples,
                                       int64_t channels, int64_t area, int64_t groups, std::array<bool, 3> wanted) {
    static const opdock::Op op("group_norm_backward");
    require(mean.sizes() == IntArrayRef{samples, groups} && channels >= 0);
    const at::DimVector sizes{samples, channels, area};
    const Tensor grad_input = new_like(input, wanted[0]);
    const Tensor grad_weight = wanted[1] ? new_tensor({channels}, parameter_type(input, weight)) : Tensor();
    const Tensor grad_bias = wanted[2] ? new_tensor({channels}, parameter_type(input, weight)) : Tensor();
    launch(op, {as_planes(gradient, sizes), as_planes(input, sizes), parameter_of(input, weight, channels),
                mean.to(wide_type_of(input)), invstd.to(wide_type_of(input)), as_planes(grad_input, sizes), grad_weight,
                grad_bias});
    return {grad_input, grad_weight, grad_bias};
}

} // namespace

void add_norm_rows(Table &table) {
    table.add("aten::native_layer_norm", lower_layer_norm);
    table.add("aten::native_layer_norm_backward", lower_layer_norm_backward);
    table.add("aten::native_group_norm", lower_group_norm);
    table.add("aten::native_group_norm_backward", lower_group_norm_backward);
}

void add_rms_norm_rows(Table &table) {
    table.add("aten::_fused_rms_norm", lower_rms_norm);
    table.add("aten::_fused_rms_norm_backward", lower_rms_norm_backward);
}

} // namespace opdock_torch

// Rows for activations and their gradients.
#include "lowering/formulas.h"
#include "lowering/pointwise.h"
#include "lowering/rows.h"

namespace opdock_torch {
namespace activations {
namespace {

using namespace formulas;

// GELU's approximation is `x * (1 + tanh(GELU_SLOPE * (x + GELU_CUBIC * x^3))) / 2`.
constexpr double GELU_SLOPE = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double GELU_CUBIC = 0.044715;

bool approximates(const c10::IValue &mode) {
    require(mode.toStringView() == "none" || mode.toStringView() == "tanh");
    return mode.toStringView() == "tanh";
}

// `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`, which costs less.
Expr gelu_gate(Expr x, bool approximate) {
    return approximate ? sigmoid(2 * GELU_SLOPE * (x + GELU_CUBIC * x * x * x)) : (1 + erf(x * SQRT_HALF)) * 0.5;
}

Expr gelu_gradient(Terms &t) {
    const Expr x = t[1];
    const bool approximate = approximates(t.value(2));
    const Expr gate = gelu_gate(x, approximate);
    const Expr slope = approximate ? gate * (1 - gate) * (2 * GELU_SLOPE) * (1 + 3 * GELU_CUBIC * x * x)
                                   : exp(-0.5 * x * x) * (GELU_SLOPE / 2);
    return t[0] * (gate + x * slope);
}

// Declines a gradient that is to be had from the result, if a negative slope has mixed up the two sides.
void require_sides_apart(Terms &t, size_t is_result, size_t slope) {
    require(!t.value(is_result).toBool() || t.value(slope).toScalar().toDouble() >= 0);
}

Expr elu(Expr x, Expr alpha, Expr scale, Expr input_scale) {
    return where(x <= 0, expm1(x * input_scale) * (alpha * scale), x * scale);
}

Expr elu_gradient(Terms &t) {
    enum { GRADIENT, ALPHA, SCALE, INPUT_SCALE, IS_RESULT, X };
    const Expr depth = t[ALPHA] * t[SCALE];
    require_sides_apart(t, IS_RESULT, ALPHA);
    const Expr height = t.value(IS_RESULT).toBool() ? t[X] + depth : depth * exp(t[X] * t[INPUT_SCALE]);
    return t[GRADIENT] * where(t[X] <= 0, t[INPUT_SCALE] * height, t[SCALE]);
}

Expr leaky_relu_gradient(Terms &t) {
    enum { GRADIENT, X, SLOPE, IS_RESULT };
    require_sides_apart(t, IS_RESULT, SLOPE);
    return where(t[X] > 0, t[GRADIENT], t[GRADIENT] * t[SLOPE]);
}

Expr hard_tanh(Terms &t) {
    const auto is_negative = [&](size_t index) { return t.value(index).toScalar().toDouble() < 0; };
    require(t.type != c10::kByte || !(is_negative(1) || is_negative(2)));
    return clamp(t[0], t.stored(1), t.stored(2));
}

Expr soft_shrink(Terms &t) {
    require(t.value(1).toScalar().toDouble() >= 0);
    const Expr width = t.stored(1);
    return t[0] - clamp(t[0], -width, width);
}

Expr zero_within(Expr x, Expr width, Expr value) { return where(abs(x) <= width, 0, value); }
Expr hard_sigmoid(Expr x) { return clamp(x + 3, 0, 6) / 6; }
Expr softplus(Expr x) { return log1p(exp(x)); }

Expr mish_gradient(Expr gradient, Expr x) {
    const Expr gate = tanh(softplus(x));
    return gradient * (gate + x * sigmoid(x) * (1 - gate * gate));
}

Expr logit(Terms &t) {
    const bool is_bounded = t.has(1) && t.value(1).toDouble() >= 0;
    const Expr p = is_bounded ? where(t[0] < t[1], t[1], minimum(t[0], 1 - t[1])) : t[0];
    return log(p / (1 - p));
}

Expr logit_gradient(Terms &t) {
    const Expr p = t[1];
    const Expr inside = t[0] / (p * (1 - p));
    if (t.has(2) && t.value(2).toDouble() >= 0) {
        return where((p < t[2]) | (p > 1 - t[2]), 0, inside);
    }
    return where((p < 0) | (p > 1), NOT_A_NUMBER, inside);
}

// In the formula of a gradient, `g` is that of the result, `x` the input and `y` the result.
const PointwiseRow ROWS[] = {
    {"relu", NUMBERS | SAME_TYPE, [](Expr x) { return maximum(x, 0); }},
    {"_add_relu", NUMBERS, [](Expr a, Expr b, Expr alpha) { return maximum(a + alpha * b, 0); }},
    {"threshold", NUMBERS, [](Terms &t) { return where(t[0] <= t[1], t.stored(2), t[0]); }},
    {"threshold_backward", NUMBERS, [](Expr g, Expr x, Expr threshold) { return where(x <= threshold, 0, g); }},
    {"leaky_relu", FLOATS | SAME_TYPE, [](Expr x, Expr slope) { return where(x > 0, x, x * slope); }},
    {"leaky_relu_backward", FLOATS, leaky_relu_gradient},
    {"_prelu_kernel", FLOATS | SAME_TYPE, [](Expr x, Expr slope) { return where(x > 0, x, x * slope); }},
    {"elu", FLOATS | SAME_TYPE, elu},
    {"elu_backward", FLOATS, elu_gradient},
    {"gelu", FLOATS | SAME_TYPE, [](Terms &t) { return t[0] * gelu_gate(t[0], approximates(t.value(1))); }},
    {"gelu_backward", FLOATS, gelu_gradient},
    {"sigmoid", TO_FLOAT, sigmoid},
    {"sigmoid_backward", FLOATS, [](Expr g, Expr y) { return g * (1 - y) * y; }},
    {"tanh_backward", FLOATS, [](Expr g, Expr y) { return g * (1 - y * y); }},
    {"silu", FLOATS | SAME_TYPE, [](Expr x) { return x / (1 + exp(-x)); }},
    {"silu_backward", FLOATS, [](Expr g, Expr x) { return g * sigmoid(x) * (1 + x * (1 - sigmoid(x))); }},
    {"mish", FLOATS | SAME_TYPE, [](Expr x) { return x * tanh(softplus(x)); }},
    {"mish_backward", FLOATS, mish_gradient},
    {"softplus", FLOATS | SAME_TYPE,
     [](Expr x, Expr beta, Expr threshold) { return where(x * beta > threshold, x, softplus(x * beta) / beta); }},
    {"softplus_backward", FLOATS,
     [](Expr g, Expr x, Expr beta, Expr threshold) { return where(x * beta > threshold, g, g * sigmoid(x * beta)); }},
    {"log_sigmoid_backward", FLOATS | SAME_TYPE, [](Expr g, Expr x) { return g * sigmoid(-x); }},
    {"logit", TO_FLOAT, logit},
    {"logit_backward", FLOATS, logit_gradient},
    {"hardtanh", NUMBERS | SAME_TYPE, hard_tanh},
    {"hardtanh_backward", FLOATS,
     [](Expr g, Expr x, Expr low, Expr high) { return where((x <= low) | (x >= high), 0, g); }},
    {"hardsigmoid", FLOATS | SAME_TYPE, hard_sigmoid},
    {"hardsigmoid_backward", FLOATS, [](Expr g, Expr x) { return where(abs(x) < 3, g / 6, 0); }},
    {"hardswish", FLOATS | SAME_TYPE, [](Expr x) { return x * hard_sigmoid(x); }},
    {"hardswish_backward", FLOATS,
     [](Expr g, Expr x) { return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)); }},
    {"hardshrink", FLOATS | SAME_TYPE, [](Terms &t) { return zero_within(t[0], t.stored(1), t[0]); }},
    {"hardshrink_backward", FLOATS, [](Terms &t) { return zero_within(t[1], t.stored(2), t[0]); }},
    {"softshrink", FLOATS | SAME_TYPE, soft_shrink},
    {"softshrink_backward", FLOATS, [](Terms &t) { return zero_within(t[1], t.stored(2), t[0]); }},
    {"native_dropout_backward", TO_FLOAT, [](Expr g, Expr mask, Expr scale) { return g * where(mask, scale, 0); }},
};

// The second result is what the CPU's gradient reads, should that run on the host.
std::tuple<at::Tensor, at::Tensor> lower_log_sigmoid(const at::Tensor &self) {
    require_floats(self);
    const at::Tensor result = new_tensor(self.sizes(), self.scalar_type());
    const at::Tensor buffer = new_tensor(self.sizes(), self.scalar_type());
    Pass pass;
    const Expr x = pass.load(self);
    pass.store(result, minimum(x, 0) - softplus(-abs(x)));
    pass.store(buffer, exp(-abs(x)));
    pass.map();
    return {result, buffer};
}

std::tuple<at::Tensor, at::Tensor> lower_prelu_backward(const at::Tensor &gradient, const at::Tensor &self,
                                                        const at::Tensor &weight) {
    require_floats(self);
    require(gradient.dtype() == self.dtype() && weight.dtype() == self.dtype());
    const at::Tensor of_self = pointwise_result({self, weight, gradient}, self.scalar_type());
    const at::Tensor of_weight = new_tensor(of_self.sizes(), self.scalar_type(), of_self.strides());
    Pass pass;
    const Expr g = pass.load(gradient);
    const Expr x = pass.load(self);
    pass.store(of_self, where(x > 0, g, g * pass.load(weight)));
    pass.store(of_weight, where(x > 0, 0, g * x));
    pass.map();
    return {of_self, of_weight};
}

std::pair<at::Tensor, at::Tensor> halves_of(const at::Tensor &tensor, int64_t dim) {
    require_floats(tensor);
    require(tensor.dim() > 0 && tensor.size(dim) % 2 == 0);
    const int64_t half = tensor.size(dim) / 2;
    return {tensor.narrow(dim, 0, half), tensor.narrow(dim, half, half)};
}

at::Tensor lower_glu(const at::Tensor &self, int64_t dim) {
    const auto [values, gates] = halves_of(self, dim);
    const at::Tensor result = pointwise_result({values, gates}, self.scalar_type());
    Pass pass;
    const Expr value = pass.load(values);
    pass.store(result, value * sigmoid(pass.load(gates)));
    pass.map();
    return result;
}

at::Tensor lower_glu_backward(const at::Tensor &gradient, const at::Tensor &self, int64_t dim) {
    const auto [values, gates] = halves_of(self, dim);
    require(gradient.sizes() == values.sizes() && gradient.dtype() == self.dtype());
    const at::Tensor result = new_tensor(self.sizes(), self.scalar_type());
    const auto [of_values, of_gates] = halves_of(result, dim);
    for (const bool is_of_gates : {false, true}) {
        Pass pass;
        const Expr gate = sigmoid(pass.load(gates));
        const Expr passed = pass.load(gradient) * gate;
        pass.store(is_of_gates ? of_gates : of_values, is_of_gates ? passed * (1 - gate) * pass.load(values) : passed);
        pass.map();
    }
    return result;
}

} // namespace
} // namespace activations

void add_activation_rows(Table &table) {
    add_pointwise(table, activations::ROWS);
    table.add("aten::log_sigmoid_forward", activations::lower_log_sigmoid);
    table.add("aten::_prelu_kernel_backward", activations::lower_prelu_backward);
    table.add("aten::glu", activations::lower_glu);
    table.add("aten::glu_backward", activations::lower_glu_backward);
}

} // namespace opdock_torch

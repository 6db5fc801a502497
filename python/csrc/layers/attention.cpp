// `scaled_dot_product_attention`, through the two operators that torch sets aside for a device's own attention.
#include "device/generator.h"
#include "layers/named.h"
#include "layers/rows.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>

namespace opdock_torch {
namespace {

int64_t heads_of(const Tensor &tensor) { return tensor.dim() >= 3 ? tensor.size(-3) : 1; }

IntArrayRef batch_of(const Tensor &tensor) { return tensor.sizes().slice(0, std::max<int64_t>(tensor.dim() - 3, 0)); }

// Broadcasts the dimensions before the heads to `batch`, and merges them into one.
Tensor with_one_batch_dim(Tensor tensor, IntArrayRef batch) {
    if (!tensor.defined()) {
        return tensor;
    }
    while (tensor.dim() < 3) {
        tensor = tensor.unsqueeze(0);
    }
    const int64_t samples = c10::multiply_integers(batch);
    at::DimVector sizes(batch);
    sizes.append({tensor.size(-3), tensor.size(-2), tensor.size(-1)});
    return tensor.expand(sizes).reshape({samples, tensor.size(-3), tensor.size(-2), tensor.size(-1)});
}

// Torch's tensors have any number of dimensions before the heads, and broadcast them. opdock's have one.
class Attention {
  public:
    // The shapes of a call. Empty if they are invalid, or if keys and values differ in their heads.
    static std::optional<Attention> of(const Tensor &query, const Tensor &key, const Tensor &value,
                                       const Tensor &mask) {
        Attention result;
        for (const Tensor &tensor : {query, key, value}) {
            if (tensor.dim() < 2 || tensor.numel() == 0 || !at::are_expandable(result.batch_, batch_of(tensor))) {
                return std::nullopt;
            }
            result.batch_ = at::infer_size_dimvector(result.batch_, batch_of(tensor));
        }
        const bool fits = heads_of(key) == heads_of(value) && heads_of(query) % heads_of(key) == 0 &&
                          query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2);
        at::DimVector score_sizes = result.batch_;
        if (std::max({query.dim(), key.dim(), value.dim()}) >= 3) {
            score_sizes.push_back(heads_of(query));
        }
        score_sizes.append({query.size(-2), key.size(-2)});
        if (!fits || (mask.defined() && !at::is_expandable_to(mask.sizes(), score_sizes))) {
            return std::nullopt;
        }
        result.output_sizes_ = score_sizes;
        result.output_sizes_.back() = value.size(-1);
        return result;
    }

    // As `[samples, heads, rows, columns]`.
    Tensor in_4d(const Tensor &tensor) const { return with_one_batch_dim(tensor, batch_); }

    // The same for a mask, which may be undefined. One that all samples share stays one.
    Tensor mask_in_4d(const Tensor &mask) const {
        if (!mask.defined()) {
            return mask;
        }
        const bool is_shared = c10::multiply_integers(batch_of(mask)) == 1;
        return with_one_batch_dim(mask, is_shared ? batch_of(mask) : IntArrayRef(batch_));
    }

    // The gradient of `tensor`, from that of `in_4d(tensor)`.
    Tensor gradient_of(const Tensor &tensor, const Tensor &gradient) const {
        if (!gradient.defined()) {
            return gradient;
        }
        if (gradient.numel() == tensor.numel()) {
            return gradient.view(tensor.sizes());
        }
        return gradient.unflatten(0, batch_).sum_to_size(tensor.sizes());
    }

    IntArrayRef output_sizes() const { return output_sizes_; }

  private:
    at::DimVector batch_, output_sizes_;
};

// A new tensor like `model`, but `width` wide. Heads lie within positions if they do so in `model`, so that the
// caller's transposition back is contiguous.
Tensor new_heads_like(const Tensor &model, int64_t width, bool wanted = true) {
    if (!wanted) {
        return {};
    }
    if (model.stride(1) < model.stride(2)) {
        return new_tensor({model.size(0), model.size(2), model.size(1), width}, model.scalar_type()).transpose(1, 2);
    }
    return new_tensor({model.size(0), model.size(1), model.size(2), width}, model.scalar_type());
}

double scale_for(const Tensor &query, std::optional<double> scale) {
    return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
}

using AttentionResults = std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t, Tensor, Tensor, Tensor>;

AttentionResults lower_attention(const Tensor &query, const Tensor &key, const Tensor &value,
                                 const OptionalTensor &mask, double dropout, bool is_causal, bool /*return_debug_mask*/,
                                 std::optional<double> scale) {
    static const opdock::Op op("attention");
    const std::optional<Attention> shapes = Attention::of(query, key, value, or_undefined(mask));
    require(shapes.has_value());
    const Tensor queries = shapes->in_4d(query);
    const Tensor output = new_heads_like(queries, value.size(-1));
    const Tensor log_sum_exp = new_tensor(queries.sizes().slice(0, 3), wide_type_of(query));
    const int64_t seed = dropout > 0 ? static_cast<int64_t>(draw_seed(std::nullopt, query.device())) : 0;
    launch(op, {queries, shapes->in_4d(key), shapes->in_4d(value), shapes->mask_in_4d(or_undefined(mask)),
                scale_for(query, scale), is_causal ? OPDOCK_ATTENTION_CAUSAL : 0, dropout, seed, 0, output,
                log_sum_exp});
    // On the host, so that the backward pass can read it without a wait.
    const Tensor saved_seed = at::scalar_tensor(seed, c10::kLong);
    return {output.view(shapes->output_sizes()), log_sum_exp, {}, {}, query.size(-2), key.size(-2),
            saved_seed, at::scalar_tensor(0, c10::kLong), {}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor>
lower_attention_backward(const Tensor &gradient, const Tensor &query, const Tensor &key, const Tensor &value,
                         const Tensor &mask, std::array<bool, 4> wanted, const Tensor &output,
                         const Tensor &log_sum_exp, const Tensor &, const Tensor &, int64_t, int64_t, double dropout,
                         bool is_causal, const Tensor &seed, const Tensor &, std::optional<double> scale) {
    static const opdock::Op op("attention_backward");
    const std::optional<Attention> shapes = Attention::of(query, key, value, mask);
    require(shapes.has_value());
    const Tensor queries = shapes->in_4d(query), keys = shapes->in_4d(key), values = shapes->in_4d(value);
    const Tensor masks = shapes->mask_in_4d(mask);
    const Tensor grad_query = new_heads_like(queries, query.size(-1), wanted[0]);
    const Tensor grad_key = new_heads_like(keys, key.size(-1), wanted[1]);
    const Tensor grad_value = new_heads_like(values, value.size(-1), wanted[2]);
    const Tensor grad_mask = new_like(masks, wanted[3]);
    launch(op, {shapes->in_4d(gradient), queries, keys, values, masks, shapes->in_4d(output), log_sum_exp,
                scale_for(query, scale), is_causal ? OPDOCK_ATTENTION_CAUSAL : 0, dropout, seed.item<int64_t>(), 0,
                grad_query, grad_key, grad_value, grad_mask});
    return {shapes->gradient_of(query, grad_query), shapes->gradient_of(key, grad_key),
            shapes->gradient_of(value, grad_value), shapes->gradient_of(mask, grad_mask)};
}

// Whether `Attention::of` takes these. Their sizes may be symbols, while `torch.compile` traces a call. Only what a
// valid call can differ in is then compared, and opdock/device/_compile/_attention.py checks the rest.
bool shapes_suit(const Tensor &query, const Tensor &key, const Tensor &value, const Tensor &mask, bool enable_gqa) {
    const auto heads = [](const Tensor &tensor) { return tensor.dim() >= 3 ? tensor.sym_size(-3) : c10::SymInt(1); };
    if (!enable_gqa && heads(key) != heads(query) && heads(key) != 1) {
        return false;
    }
    const auto is_symbolic = [](const Tensor &it) { return it.unsafeGetTensorImpl()->has_symbolic_sizes_strides(); };
    if (!is_symbolic(query) && !is_symbolic(key) && !is_symbolic(value) && !is_symbolic(mask)) {
        return Attention::of(query, key, value, mask).has_value();
    }
    const auto has_rows = [](const Tensor &it) {
        return it.dim() >= 2 && !TORCH_GUARD_OR_FALSE(it.sym_numel().sym_eq(0));
    };
    return has_rows(query) && has_rows(key) && has_rows(value) && heads(key) == heads(value) &&
           heads(query) % heads(key) == 0 &&
           (!mask.defined() || mask.dim() <= std::max({query.dim(), key.dim(), value.dim()}));
}

// Whether `lower_attention` takes the call.
bool can_lower_attention(const Tensor &query, const Tensor &key, const Tensor &value, const Tensor &mask,
                         double dropout, bool is_causal, bool enable_gqa) {
    const auto is_plain = [&](const Tensor &tensor) {
        return !tensor.is_nested() && tensor.layout() == c10::kStrided && !tensor.is_neg() &&
               tensor.device() == query.device();
    };
    const c10::ScalarType type = query.scalar_type();
    const bool is_float = type == c10::kFloat || type == c10::kDouble || type == c10::kHalf || type == c10::kBFloat16;
    const bool is_probability = dropout >= 0 && dropout <= 1;
    if (!is_plain(query) || !is_plain(key) || !is_plain(value) || !is_float || !is_probability) {
        return false;
    }
    if (mask.defined()) {
        const bool is_too_narrow = type == c10::kDouble && mask.scalar_type() == c10::kFloat;
        if (!is_plain(mask) || is_too_narrow || (is_causal && query.dim() != 4)) {
            return false;
        }
    }
    return shapes_suit(query, key, value, mask, enable_gqa);
}

// Chooses between the rows here and torch's plain formula. That gets every call that the rows would decline, since the
// host has no kernel to stand in for them.
int64_t choose_attention(const Tensor &query, const Tensor &key, const Tensor &value, const OptionalTensor &mask,
                         double dropout, bool is_causal, std::optional<double> /*scale*/, bool enable_gqa) {
    const at::Context &settings = at::globalContext();
    const bool is_allowed = settings.userEnabledOverrideableSDP() || settings.userEnabledFlashSDP() ||
                            settings.userEnabledMemEfficientSDP() || !settings.userEnabledMathSDP();
    const bool suits =
        is_allowed && can_lower_attention(query, key, value, or_undefined(mask), dropout, is_causal, enable_gqa);
    return static_cast<int64_t>(suits ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

} // namespace

void add_attention_rows(Table &table) {
    table.add("aten::_scaled_dot_product_fused_attention_overrideable", lower_attention);
    table.add("aten::_scaled_dot_product_fused_attention_overrideable_backward", lower_attention_backward);
    table.add("aten::_fused_sdp_choice", choose_attention);
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

} // namespace opdock_torch

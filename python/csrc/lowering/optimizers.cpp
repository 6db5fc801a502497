// Rows for the fused optimizers and `GradScaler`. None waits: a step is skipped on the device, by a selection.
#include "lowering/formulas.h"
#include "lowering/numbers.h"
#include "lowering/reduction.h"
#include "lowering/rows.h"

namespace opdock_torch {
namespace optimizers {
namespace {

using namespace formulas;
using at::Tensor;

// A fused optimizer's arguments, by name.
class Options {
  public:
    Options(const Operator &op, Stack &stack) : schema_(op.schema()), values_(arguments_of(op, stack)) {}

    const c10::IValue &operator[](std::string_view name) const { return values_[*schema_.argumentIndexWithName(name)]; }
    size_t count(std::string_view list) const { return (*this)[list].toListRef().size(); }

    // Declines unless each tensor of the list can be updated along with its parameter.
    void require_like_parameters(std::string_view list) const {
        require(count(list) == count("self"));
        for (size_t index = 0; index < count(list); ++index) {
            const Tensor &tensor = item(list, index);
            require_floats(tensor);
            require(tensor.sizes() == item("self", index).sizes() && tensor.is_non_overlapping_and_dense());
        }
    }

    const Tensor &item(std::string_view list, size_t index) const {
        return (*this)[list].toListRef()[index].toTensor();
    }

  private:
    const c10::FunctionSchema &schema_;
    std::span<const c10::IValue> values_;
};

// A view without dimensions. Declines unless the tensor has one element.
Tensor only_element(const Tensor &single) {
    require(single.numel() == 1);
    return single.dim() == 0 ? single : view_of(single, {}, {});
}

// The update of one parameter.
class Update : public Pass {
  public:
    Update(const Options &options, size_t index)
        : options_(options), index_(index), type_(wide_type_of(options.item("self", index))) {
        if (!options["found_inf"].isNone()) {
            is_skipped_ = option("found_inf") == 1;
        }
    }

    Expr number(double value) { return scalar(value, type_); }

    // A number, or a tensor of one element.
    Expr option(std::string_view name) {
        const c10::IValue &value = options_[name];
        return value.isTensor() ? load(only_element(value.toTensor()), type_) : number(value.toDouble());
    }

    Expr read(std::string_view list) { return load(options_.item(list, index_), type_); }

    void write(std::string_view list, Expr before, Expr after) {
        store(options_.item(list, index_), is_skipped_ ? where(*is_skipped_, before, after) : after);
    }

    // The gradient, unscaled, and negated if the optimizer maximizes. The unscaled one is also written back.
    Expr gradient() {
        Expr gradient = read("grads");
        if (!options_["grad_scale"].isNone()) {
            const Expr scaled = gradient;
            gradient = scaled / option("grad_scale");
            write("grads", scaled, gradient);
        }
        return options_["maximize"].toBool() ? -gradient : gradient;
    }

    Expr with_decay(Expr gradient, Expr parameter) {
        return options_["weight_decay"].toDouble() == 0 ? gradient : gradient + option("weight_decay") * parameter;
    }

  private:
    const Options &options_;
    size_t index_;
    c10::ScalarType type_;
    std::optional<Expr> is_skipped_;
};

// Runs `update` for each position of a list. Only the first may decline, since the host cannot take over a call once
// some of its tensors have changed.
void for_each_position(size_t count, c10::function_ref<void(size_t)> update) {
    for (size_t index = 0; index < count; ++index) {
        try {
            update(index);
        } catch (const Declined &declined) {
            TORCH_CHECK(index == 0, "opdock: cannot update tensor ", index, " of the list: ", declined.reason);
            throw;
        }
    }
}

void for_each_parameter(const Options &options, c10::function_ref<void(Update &, size_t)> formula) {
    options.require_like_parameters("self");
    options.require_like_parameters("grads");
    for_each_position(options.count("self"), [&](size_t index) {
        Update update(options, index);
        formula(update, index);
        update.map();
    });
}

void sgd(const Operator &op, Stack &stack) {
    const Options options(op, stack);
    const bool has_momentum = options["momentum"].toDouble() != 0;
    if (has_momentum) {
        options.require_like_parameters("momentum_buffer_list");
    }
    for_each_parameter(options, [&](Update &update, size_t) {
        const Expr parameter = update.read("self");
        Expr direction = update.with_decay(update.gradient(), parameter);
        if (has_momentum) {
            const Expr momentum = update.option("momentum");
            const Expr before = update.read("momentum_buffer_list");
            const Expr carried = before * momentum + direction * update.number(1 - options["dampening"].toDouble());
            const Expr after = where(update.scalar(options["is_first_step"].toBool(), c10::kBool), direction, carried);
            update.write("momentum_buffer_list", before, after);
            direction = options["nesterov"].toBool() ? direction + momentum * after : after;
        }
        update.write("self", parameter, parameter - update.option("lr") * direction);
    });
    finish(op, stack, {});
}

// Adam's step size, and the root of its second bias correction: once for a parameter, not for each of its elements.
std::pair<Tensor, Tensor> adam_factors(const Options &options, size_t index) {
    const c10::ScalarType type = wide_type_of(options.item("self", index));
    const Tensor step_size = new_tensor({}, type);
    const Tensor root = new_tensor({}, type);
    Pass pass;
    const Expr step = pass.load(only_element(options.item("state_steps", index)), type);
    const auto correction = [&](std::string_view beta) {
        return -expm1(step * pass.scalar(std::log(options[beta].toDouble()), type));
    };
    const c10::IValue &rate = options["lr"];
    const Expr lr =
        rate.isTensor() ? pass.load(only_element(rate.toTensor()), type) : pass.scalar(rate.toDouble(), type);
    pass.store(step_size, lr / correction("beta1"));
    pass.store(root, sqrt(correction("beta2")));
    pass.map();
    return {step_size, root};
}

template <bool DECOUPLES_DECAY> void adam(const Operator &op, Stack &stack) {
    const Options options(op, stack);
    const bool amsgrad = options["amsgrad"].toBool();
    options.require_like_parameters("exp_avgs");
    options.require_like_parameters("exp_avg_sqs");
    if (amsgrad) {
        options.require_like_parameters("max_exp_avg_sqs");
    }
    require(options.count("state_steps") == options.count("self"));
    for_each_parameter(options, [&](Update &update, size_t index) {
        const Expr parameter = update.read("self");
        const Expr gradient = DECOUPLES_DECAY ? update.gradient() : update.with_decay(update.gradient(), parameter);
        const auto average = [&](std::string_view list, std::string_view beta, Expr sample) {
            const Expr before = update.read(list);
            const Expr after = before * update.option(beta) + sample * update.number(1 - options[beta].toDouble());
            update.write(list, before, after);
            return after;
        };
        const Expr first_moment = average("exp_avgs", "beta1", gradient);
        Expr second_moment = average("exp_avg_sqs", "beta2", square(gradient));
        if (amsgrad) {
            const Expr before = update.read("max_exp_avg_sqs");
            second_moment = maximum(before, second_moment);
            update.write("max_exp_avg_sqs", before, second_moment);
        }
        const auto [step_size, root] = adam_factors(options, index);
        const Expr divisor = sqrt(second_moment) / update.load(root) + update.option("eps");
        const Expr decayed =
            DECOUPLES_DECAY ? parameter * (1 - update.option("lr") * update.option("weight_decay")) : parameter;
        update.write("self", parameter, decayed - update.load(step_size) * first_moment / divisor);
    });
    finish(op, stack, {});
}

void adagrad(const Operator &op, Stack &stack) {
    const Options options(op, stack);
    options.require_like_parameters("state_sums");
    require(options.count("state_steps") == options.count("self"));
    for_each_parameter(options, [&](Update &update, size_t index) {
        const Expr parameter = update.read("self");
        const Expr gradient = update.with_decay(update.gradient(), parameter);
        const Expr before = update.read("state_sums");
        const Expr after = before + square(gradient);
        const Expr step = update.load(only_element(options.item("state_steps", index))).cast(parameter.dtype());
        const Expr rate = update.option("lr") / (1 + (step - 1) * update.option("lr_decay"));
        update.write("state_sums", before, after);
        update.write("self", parameter, parameter - rate * gradient / (sqrt(after) + update.option("eps")));
    });
    finish(op, stack, {});
}

void check_and_unscale(at::TensorList gradients, const Tensor &found_inf, const Tensor &inverse_scale) {
    require(found_inf.scalar_type() == c10::kFloat && inverse_scale.scalar_type() == c10::kFloat);
    const Tensor found = only_element(found_inf);
    const Tensor factor = only_element(inverse_scale);
    std::ranges::for_each(gradients, require_floats);
    const Tensor flags = new_tensor({static_cast<int64_t>(gradients.size())}, c10::kBool);
    for (size_t index = 0; index < gradients.size(); ++index) {
        const at::DimVector ones(gradients[index].dim(), 1);
        Pass check;
        check.store(view_of(flags, ones, ones, index), !is_finite(check.load(gradients[index])));
        Reduction(gradients[index].sizes(), std::nullopt, true).run(check, OPDOCK_REDUCE_SUM);
    }
    for_each_position(gradients.size(), [&](size_t index) {
        Pass unscale;
        const Expr gradient = unscale.load(gradients[index]);
        unscale.store(gradients[index], gradient * unscale.load(factor).cast(gradient.dtype()));
        unscale.map();
    });
    found.masked_fill_(flags.any(), 1);
}

Tensor update_scale(const Tensor &self, const Tensor &growth_tracker, const Tensor &found_inf, double growth_factor,
                    double backoff_factor, int64_t growth_interval) {
    require(self.scalar_type() == c10::kFloat && growth_tracker.scalar_type() == c10::kInt);
    const Tensor scales = only_element(self);
    const Tensor streaks = only_element(growth_tracker);
    Pass pass;
    const Expr scale = pass.load(scales);
    const Expr streak = pass.load(streaks) + 1;
    const Expr overflowed = pass.load(only_element(found_inf), c10::kBool);
    const Expr is_due = streak == pass.scalar(growth_interval, streak);
    const Expr grown = scale * pass.scalar(growth_factor, scale);
    const Expr shrunk = scale * pass.scalar(backoff_factor, scale);
    pass.store(scales, where(overflowed, shrunk, where(is_due & is_finite(grown), grown, scale)));
    pass.store(streaks, where(overflowed | is_due, 0, streak));
    pass.map();
    return self;
}

} // namespace
} // namespace optimizers

void add_optimizer_rows(Table &table) {
    for (const std::string overload : {"", ".tensor_lr"}) {
        table.add("aten::_fused_sgd_" + overload, Lowering(optimizers::sgd));
        table.add("aten::_fused_adam_" + overload, Lowering(optimizers::adam<false>));
        table.add("aten::_fused_adamw_" + overload, Lowering(optimizers::adam<true>));
        table.add("aten::_fused_adagrad_" + overload, Lowering(optimizers::adagrad));
    }
    table.add("aten::_amp_foreach_non_finite_check_and_unscale_", optimizers::check_and_unscale);
    table.add("aten::_amp_update_scale_", optimizers::update_scale);
}

} // namespace opdock_torch

#include "lowering/table.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

namespace opdock_torch {
namespace {

bool is_differentiated_by_parts(const Operator &op) {
    return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
           !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

bool is_computed_by_parts(const Operator &op) {
    return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
           op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
}

// Whether `form` is the `out=` or in-place form of `functional`.
bool is_other_form(const Operator &form, const Operator &functional) {
    const auto same = [](const c10::Argument &a, const c10::Argument &b) {
        return a.name() == b.name() && *a.type() == *b.type();
    };
    std::vector<c10::Argument> inputs = form.schema().arguments();
    std::erase_if(inputs, [](const c10::Argument &argument) { return argument.is_out(); });
    const size_t results = form.schema().returns().size();
    for (size_t result = 0; result < results; ++result) {
        if (!argument_returned(form, result)) {
            return false;
        }
    }
    return results != 0 && results == functional.schema().returns().size() &&
           std::ranges::equal(inputs, functional.schema().arguments(), same);
}

// Declines if the argument `written` overlaps another. Many of the CPU's kernels refuse that, and what the others give
// depends on their loops.
void require_apart(std::span<const c10::IValue> arguments, size_t written, bool has_in_place_form, bool is_resized) {
    // Then `out=self` is that form, and torch's composites call it so.
    const bool is_in_place = has_in_place_form && arguments[0].isTensor() && arguments[0].is(arguments[written]);
    for (size_t index = is_in_place ? 1 : 0; index < arguments.size(); ++index) {
        for_each_tensor(arguments[index], [&](const at::Tensor &tensor) {
            const at::Tensor &out = arguments[written].toTensor();
            const at::MemOverlapStatus overlap = at::get_overlap_status(out, tensor);
            const bool is_apart = overlap == at::MemOverlapStatus::No || overlap == at::MemOverlapStatus::TooHard;
            require(index == written || tensor.numel() == 0 || (is_resized ? !out.is_alias_of(tensor) : is_apart));
        });
    }
}

// Runs an `out=` or in-place form: its functional form, and then a copy of each result.
void lower_through_functional(const Operator &functional, bool has_in_place_form, const Operator &op, Stack &stack) {
    const std::span<const c10::IValue> arguments = arguments_of(op, stack);
    const std::span<const c10::IValue> inputs = arguments.first(functional.schema().arguments().size());
    const bool is_in_place = inputs.size() == arguments.size();
    Stack results(inputs.begin(), inputs.end());
    run_lowerings(functional, results);
    for (size_t index = 0; index < results.size(); ++index) {
        const size_t written = *argument_returned(op, index);
        const at::Tensor &out = arguments[written].toTensor();
        const at::Tensor &result = results[index].toTensor();
        require(result.defined() && out.dtype() == result.dtype() && out.device() == result.device());
        require(!is_in_place || out.sizes() == result.sizes());
        require(at::has_internal_overlap(out) != at::MemOverlap::Yes);
        require_apart(arguments, written, has_in_place_form, out.sizes() != result.sizes());
    }
    for (size_t index = 0; index < results.size(); ++index) {
        const at::Tensor &out = arguments[*argument_returned(op, index)].toTensor();
        const at::Tensor result = results[index].toTensor();
        if (at::native::resize_output(out, result.sizes()) && result.is_non_overlapping_and_dense()) {
            out.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
        }
        results[index] = out.copy_(result);
    }
    finish(op, stack, std::move(results));
}

Operator find_operator(const std::string &name) {
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

} // namespace

Table::Table() {
    c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        const std::optional<Operator> op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
        // One with neither kernel is TorchScript's own, such as `aten::add.int`.
        const bool is_dense = op && (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_computed_by_parts(*op) ||
                                     op->hasKernelForDispatchKey(c10::DispatchKey::CUDA));
        if (is_dense && !is_differentiated_by_parts(*op)) {
            families_[std::string(family_of(*op))].push_back(*op);
        }
    }
}

void Table::add(const std::string &name, Lowering lowering) {
    rows_.push_back(find_operator(name));
    add_lowering(rows_.back(), std::move(lowering));
}

std::vector<Operator> Table::family(const std::string &name) const {
    const auto found = families_.find(name);
    return found == families_.end() ? std::vector<Operator>() : found->second;
}

void Table::add_other_forms() {
    for (const Operator &row : rows_) {
        if (row.schema().is_mutable()) {
            continue;
        }
        const std::vector<Operator> forms = family(std::string(family_of(row)));
        const bool has_in_place_form =
            std::ranges::any_of(forms, [](const Operator &form) { return form.schema().name().ends_with('_'); });
        for (const Operator &form : forms) {
            // Torch's own in-place form of a structured operator would only call `out=` with an overlap.
            const bool has_composite = form.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
            if (!has_lowering(form) && !has_composite && is_other_form(form, row)) {
                add_lowering(form, std::bind_front(lower_through_functional, row, has_in_place_form));
            }
        }
    }
}

void Table::check_argument_count(const std::string &name, size_t count) {
    const Operator op = find_operator(name);
    TORCH_CHECK(op.schema().arguments().size() == count, "opdock: a lowering has ", count, " parameters for ",
                op.schema());
}

} // namespace opdock_torch

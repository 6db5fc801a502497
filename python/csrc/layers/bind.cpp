// Fills the table with the rows of ../lowering, of this folder and of Python, for opdock/device/_lowerings.py.
#include "core/bindings.h"
#include "core/python_kernel.h"
#include "device/shapes.h"
#include "layers/rows.h"
#include "lowering/rows.h"

#include <pybind11/stl.h>

namespace opdock_torch {
namespace {

// A lowering that calls a Python function. The function is never released, since calls may come while Python exits.
Lowering in_python(pybind11::object function) {
    // It is only asked whether the CPU would take the call, which spares each function its own checks.
    const auto checks = std::make_shared<ShapeCache>(/*depends_on_data=*/true);
    return [kept = function.release(), checks](const Operator &op, Stack &stack) {
        const std::span<const c10::IValue> arguments = arguments_of(op, stack);
        const Aliasing aliasing = find_aliasing(op, arguments);
        const std::string complaint = checks->check_and_shape(op, arguments, aliasing.aliases).left_to_host;
        if (!complaint.empty()) {
            decline(complaint);
        }
        require(!aliasing.overlaps);
        if (!call_python_kernel(kept, op.schema(), stack)) {
            decline("the primitives do not take these arguments");
        }
    };
}

void add_lowerings(const std::map<std::string, pybind11::object> &python_rows) {
    Table table;
    add_activation_rows(table);
    add_arithmetic_rows(table);
    add_filling_rows(table);
    add_pointwise_loss_rows(table);
    add_optimizer_rows(table);
    add_product_rows(table);
    add_random_rows(table);
    add_reduction_rows(table);
    add_special_rows(table);
    add_layer_rows(table);
    for (const auto &[name, function] : python_rows) {
        table.add(name, in_python(function));
    }
    table.add_other_forms();
}

// For an adapter that lacks the primitives.
void add_named_lowerings(bool attention, bool rms_norm) {
    Table table;
    if (attention) {
        add_attention_rows(table);
    }
    if (rms_norm) {
        add_rms_norm_rows(table);
    }
}

} // namespace

void bind_lowering(pybind11::module_ &module) {
    module.def_submodule("lowering")
        .def("add", add_lowerings)
        .def("add_named", add_named_lowerings)
        .def("enable", enable_lowerings);
}

} // namespace opdock_torch

// Fills the table, for opdock/device/_lowerings.py.
#include "core/bindings.h"
#include "core/python_kernel.h"
#include "lowering/rows.h"

#include <pybind11/stl.h>

namespace opdock_torch {
namespace {

// The function is never released, since calls may come while Python exits.
Lowering in_python(pybind11::object function) {
    return [kept = function.release()](const Operator &op, Stack &stack) {
        if (!call_python_kernel(kept, op.schema(), stack)) {
            decline("the primitives do not take these arguments");
        }
    };
}

void add_lowerings(const std::map<std::string, pybind11::object> &python_rows) {
    Table table;
    add_copy_rows(table);
    for (const auto &[name, function] : python_rows) {
        table.add(name, in_python(function));
    }
    table.add_other_forms();
}

} // namespace

void bind_lowering(pybind11::module_ &module) {
    module.def_submodule("lowering").def("add", add_lowerings).def("enable", enable_lowerings);
}

} // namespace opdock_torch

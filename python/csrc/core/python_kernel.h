// A Python function as the kernel of a torch operator.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <pybind11/pybind11.h>

namespace opdock_torch {

// Takes Python's lock, calls `function` as Python would call the operator, and replaces the arguments on the stack with
// the results. Gives false, and leaves the stack alone, if the function returns `NotImplemented`.
bool call_python_kernel(pybind11::handle function, const c10::FunctionSchema &schema, torch::jit::Stack &stack);

} // namespace opdock_torch

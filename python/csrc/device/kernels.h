// The boxed kernels that torch's dispatcher calls for the device. opdock/device/_dispatch.py says which serves what.
#pragma once

#include "device/adapter_kernel.h"

namespace opdock_torch {

// Makes `run_operator` try this opdock operator first.
void take_over(const Operator &op, const opdock::Op &kernel, KernelMapping mapping);

// Makes `run_operator` compute an in-place or `out=` operator with the form that returns new tensors.
void run_through_functional(const Operator &op, const Operator &functional);

// Makes `run_operator` go straight to the host.
void force_to_host(const Operator &op);

// The adapter's kernel, else the primitives, else the host.
void run_operator(const Operator &op, Stack *stack);

// opdock's batch-norm operators, for `native_batch_norm` and its backward.
void run_batch_norm(const Operator &op, Stack *stack);
void run_batch_norm_backward(const Operator &op, Stack *stack);

// The CPU's own kernel, for an operator that only looks at sizes and strides.
void run_metadata_only(const Operator &op, Stack *stack);
void run_sparse_metadata_only(const Operator &op, Stack *stack);

void run_empty(const Operator &op, Stack *stack);
void run_empty_strided(const Operator &op, Stack *stack);
void run_resize(const Operator &op, Stack *stack);
void run_set_storage(const Operator &op, Stack *stack);
void run_set_empty(const Operator &op, Stack *stack);
void run_record_stream(const Operator &op, Stack *stack);
void run_can_set_data(const Operator &op, Stack *stack);

void run_copy_from(const Operator &op, Stack *stack);
void run_item(const Operator &op, Stack *stack);

// Autocast: to its 16-bit type, to f32, or to the widest type among the arguments.
void run_in_lower_precision(const Operator &op, Stack *stack);
void run_in_float(const Operator &op, Stack *stack);
void run_in_widest_type(const Operator &op, Stack *stack);

} // namespace opdock_torch

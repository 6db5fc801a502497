// Copies to, from and within the device.
#include "device/host_memory.h"
#include "device/kernels.h"
#include "device/lowered.h"
#include "device/mirror.h"
#include "device/runtime.h"
#include "device/transfer.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>

namespace opdock_torch {
namespace {

bool have_same_encoding(const at::Tensor &to, const at::Tensor &from) {
    return to.dtype() == from.dtype() && to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
}

// For tensors of one shape: whether each is a run of bytes without gaps, with its elements in the same order.
bool have_same_dense_layout(const at::Tensor &to, const at::Tensor &from) {
    return (to.is_contiguous() && from.is_contiguous()) ||
           (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
}

// For dense tensors.
bool share_bytes(const at::Tensor &to, const at::Tensor &from) {
    const bool same_allocation = to.device() == from.device() && to.storage().data() == from.storage().data();
    return same_allocation && first_byte(to) < first_byte(from) + from.nbytes() &&
           first_byte(from) < first_byte(to) + to.nbytes();
}

// For tensors of one shape.
bool are_same_view(const at::Tensor &to, const at::Tensor &from) {
    return to.is_alias_of(from) && have_same_encoding(to, from) && to.storage_offset() == from.storage_offset() &&
           to.strides() == from.strides();
}

// Whether it only moves a run of bytes.
bool is_plain_copy(const at::Tensor &to, const at::Tensor &from) {
    return have_same_encoding(to, from) && have_same_dense_layout(to, from) && !share_bytes(to, from);
}

bool is_between_devices(const at::Tensor &to, const at::Tensor &from) {
    return to.device() != from.device() && !to.is_cpu() && !from.is_cpu();
}

void copy_plainly(const at::Tensor &to, const at::Tensor &from, bool non_blocking) {
    const c10::Stream stream = queue_copy(to, from);
    if (to.device() == from.device()) {
        return;
    }
    const c10::Storage &host = to.is_cpu() ? to.storage() : from.storage();
    if (non_blocking && is_pinned(host.data())) {
        keep_until_done(host, stream);
    } else {
        synchronize(stream);
    }
}

void convert_on_host(const at::Tensor &to, const at::Tensor &from) {
    Mirror mirror;
    mirror.add(to, Use::Overwrite);
    mirror.add(from, Use::Read);
    mirror.fetch();
    mirror.host(to).copy_(mirror.host(from));
    mirror.write_back();
}

// The real and imaginary parts as they are stored, along a last dimension.
at::Tensor stored_parts(const at::Tensor &tensor) { return at::view_as_real(tensor.is_conj() ? tensor.conj() : tensor); }

// The primitives have no complex numbers.
void convert_to_complex(const at::Tensor &to, const at::Tensor &from) {
    const at::Tensor parts = stored_parts(to);
    if (!from.is_complex()) {
        parts.select(-1, 0).copy_(from);
        parts.select(-1, 1).zero_();
        return;
    }
    parts.copy_(stored_parts(from));
    if (to.is_conj() != from.is_conj()) {
        parts.select(-1, 1).neg_();
    }
}

// This is computation, which an adapter may take over and which counts as fallback otherwise.
void convert_on_device(const at::Tensor &to, const at::Tensor &from) {
    if (has_primitives() && to.is_complex() && !to.is_neg() && !from.is_neg() && !to.is_alias_of(from)) {
        return convert_to_complex(to, from);
    }
    static const Operator copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    Stack stack{to, from, false};
    run_operator(copy, &stack);
}

// Whether the device should move a view's elements to or from dense memory, so that its gaps are not transferred.
bool is_worth_packing(const at::Tensor &view) {
    return has_primitives() && view.is_privateuseone() && span_bytes(view) > view.nbytes() && !view.is_conj() &&
           !view.is_neg() && view.dim() < OPDOCK_MAX_DIMS - 1;
}

void copy_elements(const at::Tensor &to, const at::Tensor &from, bool non_blocking) {
    if (to.numel() == 0 || are_same_view(to, from)) {
        return;
    }
    if (is_plain_copy(to, from)) {
        if (!is_between_devices(to, from)) {
            copy_plainly(to, from, non_blocking);
        } else if (!copy_from_peer(to, from)) {
            convert_on_host(to, from);
        }
    } else if (to.device() == from.device()) {
        convert_on_device(to, from);
    } else if (is_worth_packing(from)) {
        const at::Tensor packed = at::empty_like(to, from.options());
        convert_on_device(packed, from);
        copy_elements(to, packed, non_blocking);
    } else if (is_worth_packing(to)) {
        const at::Tensor packed = at::empty_like(from, to.options());
        copy_elements(packed, from, non_blocking);
        convert_on_device(to, packed);
        if (!non_blocking) {
            synchronize(current_stream(to.device()));
        }
    } else {
        convert_on_host(to, from);
    }
}

} // namespace

void run_copy_from(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    const std::span<c10::IValue> arguments = arguments_of(op, *stack);
    const at::Tensor &source = arguments[0].toTensor();
    const at::Tensor &to = arguments[1].toTensor();
    const bool non_blocking = arguments[2].toBool();
    copy_elements(to, source.sizes() == to.sizes() ? source : source.expand(to.sizes()), non_blocking);
    finish(op, *stack, {to});
}

void run_item(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    stack->back() = stack->back().toTensor().cpu();
    op.callBoxed(stack);
}

} // namespace opdock_torch

// Copies to, from and within the device.
#include "device/kernels.h"
#include "device/memory.h"
#include "device/mirror.h"
#include "device/runtime.h"
#include "device/transfer.h"

namespace opdock_torch {
namespace {

// Whether the adapter's `copy` can do it.
bool is_plain_copy(const at::Tensor &to, const at::Tensor &from) {
    const bool same_layout = (to.is_contiguous() && from.is_contiguous()) ||
                             (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
    const bool overlap = to.device() == from.device() && to.storage().data() == from.storage().data() &&
                         first_byte(to) < first_byte(from) + from.nbytes() &&
                         first_byte(from) < first_byte(to) + to.nbytes();
    return to.dtype() == from.dtype() && to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg() &&
           to.numel() == from.numel() && same_layout && !overlap &&
           (to.device() == from.device() || to.is_cpu() || from.is_cpu());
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

// This is computation, which an adapter may take over and which counts as fallback otherwise.
void convert_on_device(const at::Tensor &to, const at::Tensor &from) {
    static const Operator copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    Stack stack{to, from, false};
    run_operator(copy, &stack);
}

} // namespace

void run_copy_from(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    const std::span<c10::IValue> arguments = arguments_of(op, *stack);
    const at::Tensor &source = arguments[0].toTensor(), to = arguments[1].toTensor();
    const at::Tensor from = source.sizes() == to.sizes() ? source : source.expand(to.sizes());
    const bool same_view = to.is_alias_of(from) && to.dtype() == from.dtype() && to.key_set() == from.key_set() &&
                           to.storage_offset() == from.storage_offset() && to.strides() == from.strides();
    if (to.numel() != 0 && !same_view) {
        if (is_plain_copy(to, from)) {
            copy_plainly(to, from, arguments[2].toBool());
        } else if (to.device() == from.device()) {
            convert_on_device(to, from);
        } else {
            convert_on_host(to, from);
        }
    }
    finish(op, *stack, {to});
}

void run_item(const Operator &op, Stack *stack) {
    const BelowAutograd below_autograd;
    stack->back() = stack->back().toTensor().cpu();
    op.callBoxed(stack);
}

} // namespace opdock_torch

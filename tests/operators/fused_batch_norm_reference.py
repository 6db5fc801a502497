"""What PyTorch's batch norm, addition and ReLU give in f64, and the fused operators as functions of a device."""

import math
from types import SimpleNamespace

import batch_norm_reference as bn
import torch
import torch.nn.functional as F

# The dimension of `[N, C, S]` whose elements share a byte of the mask.
CHANNELS, POSITIONS = 1, 2
MASK_FILLER = 0xA5


def pack(bits, dim):
    """The mask with these bits, as the header defines it."""
    bits = bits.reshape(*bits.shape[:2], math.prod(bits.shape[2:])).movedim(dim, -1)
    bits = F.pad(bits, [0, -bits.shape[-1] % 8]).unflatten(-1, [(bits.shape[-1] + 7) // 8, 8])
    return (bits.long() << torch.arange(8)).sum(-1).to(torch.uint8).movedim(-1, dim)


def before_relu(batch):
    weight, bias = (None if tensor is None else tensor.double() for tensor in (batch.weight, batch.bias))
    normalised = F.batch_norm(batch.x.double(), None, None, weight, bias, True, eps=bn.EPS)
    return normalised if batch.residual is None else normalised + batch.residual.double()


def is_near_zero(batch):
    """Where rounding may decide the mask's bit."""
    return before_relu(batch).abs() < 1e-3


def with_residual(batch, has_residual=True):
    """Adds a residual, and makes the gradients independent of the bits that rounding decides."""
    residual = torch.randn(batch.x.shape, generator=torch.Generator().manual_seed(1)).to(batch.x.dtype)
    batch = SimpleNamespace(**vars(batch) | {"residual": residual if has_residual else None})
    if batch.x.numel():
        batch.dy = batch.dy.masked_fill(is_near_zero(batch), 0)
    return batch


def rows_of(batch, start, stop):
    rows = bn.rows_of(batch, start, stop)
    rows.residual = None if batch.residual is None else batch.residual[start:stop]
    return rows


def reference(batch):
    summed = before_relu(batch).requires_grad_()
    output = summed.relu()
    (masked,) = torch.autograd.grad(output, summed, batch.dy.double())
    return bn.reference(SimpleNamespace(**vars(batch) | {"dy": masked})) | {"output": output.detach()}, masked


def assert_matches(actual, batch):
    expected, masked = reference(batch)
    bn.assert_matches(actual, expected, batch)
    if batch.residual is not None:
        torch.testing.assert_close(actual["grad_residual"].double(), masked, rtol=0, atol=0)


def assert_mask_matches(mask, batch, packing):
    undecided = pack(is_near_zero(batch), packing)
    assert torch.equal(mask | undecided, pack(~(before_relu(batch) <= 0), packing) | undecided)


def natural_mask(shape, packing):
    """Dense, with the packed dimension last in memory."""
    order = [0, 2, 1] if packing == CHANNELS else [0, 1, 2]
    return torch.empty_permuted(shape, order, dtype=torch.uint8).fill_(MASK_FILLER)


def strided_mask(shape, packing):
    """With gaps, and the samples last in memory."""
    memory = torch.full([2 * size + 1 for size in reversed(shape)], MASK_FILLER, dtype=torch.uint8)
    return memory[1::2, 1::2, 1::2].permute(2, 1, 0)


def step(device, batch, packing, layouts=(bn.contiguous,) * 4, make_mask=natural_mask, in_place=False, group=None):
    """One step of the whole layer. `layouts` arrange x, dy, the results, and the residual and its gradient."""
    tensors = bn.prepare(batch, layouts, bn.contiguous, in_place)
    has_residual = batch.residual is not None
    tensors["residual"] = layouts[3](batch.residual) if has_residual else None
    tensors["grad_residual"] = layouts[3](bn.blank(batch.x.shape, batch.x.dtype)) if has_residual else None
    mask = make_mask(pack(batch.x > 0, packing).shape, packing)
    call, x = bn.caller(device, tensors), tensors["output" if in_place else "input"]
    names = "residual weight bias running_mean running_var output mean invstd count"
    call("fused_batch_norm_forward", names, input=x, mask=mask, group=group, momentum=bn.MOMENTUM, eps=bn.EPS)
    names = "grad_output input weight mean invstd count grad_input grad_residual grad_weight grad_bias"
    call("fused_batch_norm_backward", names, mask=mask, group=group)
    results = bn.check_memory(tensors, batch, in_place) | {"mask": mask.clone()}
    memory = torch.empty(0, dtype=torch.uint8).set_(mask.fill_(MASK_FILLER).untyped_storage())
    assert (memory == MASK_FILLER).all(), "something was written outside the mask"
    return results

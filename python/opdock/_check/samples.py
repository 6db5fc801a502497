"""PyTorch's samples of its operators, and the calls that are made of each."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

DTYPES = {
    "f32": torch.float32,
    "i64": torch.int64,
    "bool": torch.bool,
    "f64": torch.float64,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
}


class Job(NamedTuple):
    """The first `sample_count` samples of an operator, which is named as in `op_db`."""

    operator: str
    dtype: str
    sample_count: int


@functools.cache
def operators() -> dict[str, Any]:
    """Each `OpInfo` by its name. Importing them takes seconds."""
    from torch.testing._internal import common_methods_invocations as infos

    foreach = [getattr(infos, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "reduce", "other")]
    return {info.full_name: info for info in itertools.chain(infos.op_db, *foreach)}


def supports(operator: str, dtype: str) -> bool:
    return operators()[operator].supports_dtype(DTYPES[dtype], "cpu")


def calls(job: Job, device: torch.device) -> Iterator[Callable[[], object]]:
    """Each sample forward and backward, then with gaps between its elements, and then in place."""
    info, dtype = operators()[job.operator], DTYPES[job.dtype]
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for sample in itertools.islice(
        info.sample_inputs(str(device), dtype, requires_grad=has_gradients), job.sample_count
    ):
        yield functools.partial(_forward_and_backward, info, sample)
        yield functools.partial(_with_gaps, info, sample)
        if info.inplace_variant and not sample.broadcasts_input:
            yield functools.partial(torch.no_grad()(info.inplace_variant), sample.input, *sample.args, **sample.kwargs)


def _with_gaps(info: Any, sample: Any) -> None:
    _forward_and_backward(info, sample.noncontiguous(), seed_step=2)


def _forward_and_backward(info: Any, sample: Any, seed_step: int = 1) -> None:
    outputs = _needing_gradients(info(sample.input, *sample.args, **sample.kwargs))
    inputs = _needing_gradients((sample.input, sample.args, sample.kwargs))
    if outputs and inputs:
        seeds = [torch.randn(*it.shape, seed_step).to(it.device, it.dtype)[..., 0] for it in outputs]
        torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def _needing_gradients(values: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor) and it.requires_grad]

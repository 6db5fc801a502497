"""FBGEMM's `fused_params`, which TorchRec passes on to the tables, in opdock's terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.embedding_sharding import USE_ONE_TBE_PER_TABLE

_OPTIMIZERS = {EmbOptimType.EXACT_SGD: "sgd", EmbOptimType.EXACT_ROWWISE_ADAGRAD: "rowwise_adagrad"}
_DTYPES = {SparseType.FP32: torch.float32, SparseType.FP16: torch.float16, SparseType.BF16: torch.bfloat16}
_BAD_INDEX_ACTIONS = {
    BoundsCheckMode.FATAL: "raise",
    BoundsCheckMode.V2_FATAL: "raise",
    BoundsCheckMode.NONE: "raise",
    BoundsCheckMode.WARNING: "warn",
    BoundsCheckMode.V2_WARNING: "warn",
    BoundsCheckMode.IGNORE: "replace",
    BoundsCheckMode.V2_IGNORE: "replace",
}

# These are FBGEMM's, except that it lets a bad index read row 0.
_DEFAULTS = {
    "optimizer": EmbOptimType.EXACT_SGD,
    "learning_rate": 0.01,
    "eps": 1e-8,
    "gradient_clipping": False,
    "max_gradient": 1.0,
    "stochastic_rounding": True,
    "output_dtype": SparseType.FP32,
    "bounds_check_mode": BoundsCheckMode.FATAL,
}

# What opdock lacks, each with the value that turns it off.
_ONLY_OFF = {
    "weight_decay": 0,
    "weight_decay_mode": WeightDecayMode.NONE,
    "max_norm": 0,
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
    "maximize": False,
    "lr_decay": 0,
    "initial_accumulator_value": 0,
    "prefetch_pipeline": False,
}

# TorchRec acts on these itself. `enforce_hbm` always holds, since a table lies wholly on its device.
_HANDLED_ELSEWHERE = {
    "embedding_table_index_type",
    "embedding_table_offset_type",
    "enforce_hbm",
    "_batch_key",
    USE_ONE_TBE_PER_TABLE,
}


@dataclass(frozen=True)
class Options:
    optimizer: str
    lr: float
    eps: float
    max_gradient: float | None
    stochastic_rounding: bool
    output_dtype: torch.dtype
    # "raise", or read row 0 instead: "warn" or "replace".
    on_bad_index: str


def parse(fused_params: Mapping[str, Any] | None, table: str) -> Options:
    """Raises `NotImplementedError`, naming the table and the parameter, for anything that opdock would not obey."""
    values = {**_DEFAULTS, **(fused_params or {})}
    optimizer = choose(_OPTIMIZERS, values["optimizer"], table, "optimizer")
    for name, value in values.items():
        if name in _ONLY_OFF:
            if value != _ONLY_OFF[name]:
                raise unsupported(table, f"{name}={value!r}", f"it can only be {_ONLY_OFF[name]}")
        elif name not in _DEFAULTS and name not in _HANDLED_ELSEWHERE:
            raise unsupported(table, f"the fused parameter {name!r}", f"it has {', '.join(_DEFAULTS)}")
    if values["gradient_clipping"] and not values["max_gradient"] > 0:
        raise ValueError(f"table {table!r}: max_gradient must be positive, got {values['max_gradient']}")
    return Options(
        optimizer=optimizer,
        lr=float(values["learning_rate"]),
        eps=float(values["eps"]),
        max_gradient=float(values["max_gradient"]) if values["gradient_clipping"] else None,
        stochastic_rounding=bool(values["stochastic_rounding"]),
        output_dtype=choose(_DTYPES, values["output_dtype"], table, "output_dtype"),
        on_bad_index=choose(_BAD_INDEX_ACTIONS, values["bounds_check_mode"], table, "bounds_check_mode"),
    )


def choose(choices: Mapping[Any, Any], value: Any, table: str, name: str) -> Any:
    """What `choices` has for `value`, which is the table's setting of `name`."""
    if value not in choices:
        raise unsupported(table, f"{name} {_spell(value)}", f"it has {', '.join(map(_spell, choices))}")
    return choices[value]


def unsupported(table: str, what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"table {table!r}: opdock does not support {what}; {advice}")


def _spell(value: Any) -> str:
    return f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)

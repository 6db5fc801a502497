"""For each primitive and composite, calls in which one size can grow. The data is f32."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from layers_support import ADAPTIVE, CAUSAL
from opdock_programs import REDUCTIONS, trace

# Operators in the order that they run, and the arguments of them all.
Workload = tuple[list[str], dict[str, Any]]

M = 1 << 20
NOISE = torch.rand(M + 1, generator=torch.Generator().manual_seed(0))


@dataclass
class Case:
    name: str
    grows: str
    workload: Callable[[int], Workload]
    # How many times the work there is at a scale of 10.
    work: float = 10


def noise(*shape: int) -> torch.Tensor:
    """Quicker than drawing each element."""
    count = math.prod(shape)
    return (NOISE.repeat(-(-count // len(NOISE)))[:count] if count > M else NOISE[:count].clone()).view(shape)


def with_gradients(operator: str, **arguments: Any) -> Workload:
    """Adds a `grad_NAME` for each f32 tensor that `operator`'s gradient may name."""
    names = arguments.keys() & {"input", "output", "weight", "bias", "query", "key", "value", "residual"}
    gradients = {f"grad_{name}": noise(*arguments[name].shape) for name in names}
    return [operator, f"{operator.removesuffix('_forward')}_backward"], arguments | gradients


def add(rows: int, columns: int, transposed: bool = False) -> Workload:
    inputs = [noise(columns, rows).t() if transposed else noise(rows, columns), noise(columns)]
    outputs = [torch.empty(rows, columns)]
    return ["map"], {"program": trace(lambda x, y: x + y, inputs, outputs), "inputs": inputs, "outputs": outputs}


def total(rows: int, columns: int, dimensions: int) -> Workload:
    inputs = [noise(rows, columns)]
    outputs = [torch.empty(1 if dimensions & 1 else rows, 1 if dimensions & 2 else columns)]
    arguments = {"program": trace(lambda x: x, inputs, outputs), "inputs": inputs, "outputs": outputs}
    return ["map_reduce"], arguments | {"reduction": REDUCTIONS["sum"], "dimensions": dimensions}


def product(rows: int, depth: int, columns: int) -> Workload:
    arguments = {"a": noise(rows, depth), "b": noise(depth, columns), "output": torch.empty(rows, columns)}
    return ["matmul"], arguments | {"alpha": 1.0}


def gather(count: int) -> Workload:
    indices = [torch.randint(50_000, (count, 1))]
    return ["gather"], {"input": noise(50_000, 1, 64), "indices": indices, "output": torch.empty(count, 64)}


def scatter(count: int, rows: int, width: int) -> Workload:
    arguments = {"input": noise(count, width), "indices": [torch.randint(rows, (count, 1))]}
    return ["scatter"], arguments | {"output": noise(rows, 1, width), "reduction": REDUCTIONS["sum"]}


def scan(lines: int, length: int) -> Workload:
    arguments = {"input": noise(lines, length), "output": torch.empty(lines, length)}
    return ["scan"], arguments | {"dimension": 1, "reduction": REDUCTIONS["sum"]}


def sort(lines: int, length: int, kept: int) -> Workload:
    outputs = {"values": torch.empty(lines, kept), "positions": torch.empty(lines, kept, dtype=torch.int64)}
    return ["sort"], {"input": noise(lines, length), "dimension": 1, **outputs}


def convolution(batch: int, channels: int, height: int, groups: int = 1) -> Workload:
    """3 by 3, with 64 output channels."""
    tensors = {"input": noise(batch, channels, height, 56), "output": torch.empty(batch, 64, height, 56)}
    window = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": groups}
    _, arguments = with_gradients("convolution", weight=noise(64, channels // groups, 3, 3), **tensors, **window)
    return ["convolution", "convolution_backward_input", "convolution_backward_weight"], arguments


def pool(operator: str, batch: int, height: int, adaptive: bool = False) -> Workload:
    """3 by 3 with a stride of 2, or to 7 by 7."""
    shape = [batch, 64, 7, 7] if adaptive else [batch, 64, height // 2, 56]
    window = {"window": [3, 3], "stride": [2, 2], "padding": [1, 1], "dilation": [1, 1]}
    tensors = {"output": torch.empty(shape), "positions": torch.empty(shape, dtype=torch.int64)}
    settings = {"flags": ADAPTIVE} if adaptive else window
    return with_gradients(operator, input=noise(batch, 64, height, 112), **tensors, **settings)


def softmax(rows: int, length: int) -> Workload:
    return with_gradients("softmax", input=noise(rows, length), output=torch.empty(rows, length), dimension=1)


def norm(operator: str, shape: list[int], statistics: list[int], **others: Any) -> Workload:
    saved = {name: torch.empty(statistics) for name in ("mean", "invstd", "invrms")}
    parameters = {"weight": noise(shape[1]), "bias": noise(shape[1]), "eps": 1e-5}
    return with_gradients(operator, input=noise(*shape), output=torch.empty(shape), **saved, **parameters, **others)


def batch_norm(batch: int, channels: int, is_fused: bool = False) -> Workload:
    shape, count = [batch, channels, 56, 56], torch.empty(1, dtype=torch.int64)
    if not is_fused:
        return norm("sync_batch_norm_forward", shape, [channels], count=count)
    mask = torch.empty(batch, channels, 56 * 56 // 8, dtype=torch.uint8)
    return norm("fused_batch_norm_forward", shape, [channels], count=count, mask=mask, residual=noise(*shape))


def attention(batch: int, heads: int, queries: int, keys: int, flags: int = 0) -> Workload:
    inputs = {name: noise(batch, heads, keys, 64) for name in ("key", "value")}
    outputs = {"output": torch.empty(batch, heads, queries, 64), "log_sum_exp": torch.empty(batch, heads, queries)}
    query = noise(batch, heads, queries, 64)
    return with_gradients("attention", query=query, **inputs, **outputs, scale=0.125, flags=flags)


def embeddings(tables: int = 4, rows: int = 50_000, bags: int = 512, length: int = 20, used_rows: int = 0) -> Workload:
    arguments = {
        "weights": [noise(rows, 64) for _ in range(tables)],
        "indices": torch.randint(used_rows or rows, (tables * bags * length,)),
        "offsets": torch.arange(tables * bags + 1) * length,
        "output": torch.empty(bags, tables * 64),
        "grad_output": noise(bags, tables * 64),
        "learning_rate": 1e-4,
    }
    return ["embedding_bags_forward", "embedding_bags_backward_apply"], arguments


def embedding_gradients(bags: int) -> Workload:
    _, arguments = embeddings(bags=bags)
    return ["embedding_bags_backward"], arguments | {"row_counts": torch.empty(4, dtype=torch.int64)}


def embedding_update(count: int) -> Workload:
    pieces = {"rows": [torch.randperm(200_000)[:count].sort().values], "gradients": [noise(count, 64)]}
    return ["embedding_bags_apply"], {"weights": [noise(200_000, 64)], "learning_rate": 1e-4, **pieces}


CASES = [
    Case("`map`", "Rows, from 4,096 of 1,024", lambda n: add(4096 * n, 1024)),
    Case("`map`, transposed", "The same", lambda n: add(4096 * n, 1024, transposed=True)),
    Case("`map_reduce` of all", "The same", lambda n: total(4096 * n, 1024, dimensions=3)),
    Case("`map_reduce` of columns", "The same", lambda n: total(4096 * n, 1024, dimensions=1)),
    Case("`matmul`", "Rows, from 512 x 768 x 768", lambda n: product(512 * n, 768, 768)),
    Case("`matmul`", "Depth, from 256 x 4,096 x 256", lambda n: product(256, 4096 * n, 256)),
    Case("`gather`", "Rows of 64, from 65,536", lambda n: gather(65536 * n)),
    Case("`scatter`", "The same", lambda n: scatter(65536 * n, 50_000, 64)),
    Case("`scatter` to 16 places", "Elements, from 2²⁰", lambda n: scatter(M * n, 16, 1)),
    Case("`scan`", "Lines of 1,024, from 2,048", lambda n: scan(2048 * n, 1024)),
    Case("`scan`", "One line, from 2²¹", lambda n: scan(1, 2 * M * n)),
    Case("`sort`", "Lines of 1,024, from 64", lambda n: sort(64 * n, 1024, 1024)),
    Case("`sort`", "One line, from 50,000", lambda n: sort(1, 50_000 * n, 50_000 * n), 10 * math.log(5e5, 5e4)),
    Case("`sort`, the first 50", "The same", lambda n: sort(1, 50_000 * n, 50)),
    Case("`convolution`", "Batch, from 2 x 64 x 56²", lambda n: convolution(2 * n, 64, 56)),
    Case("`convolution`", "Height", lambda n: convolution(2, 64, 56 * n)),
    Case("`convolution`", "Input channels", lambda n: convolution(2, 64 * n, 56)),
    Case("`convolution`, depthwise", "Batch", lambda n: convolution(2 * n, 64, 56, groups=64)),
    Case("`max_pool`", "Batch, from 2 x 64 x 112²", lambda n: pool("max_pool", 2 * n, 112)),
    Case("`max_pool`, adaptive", "Height, from 100", lambda n: pool("max_pool", 2, 100 * n, adaptive=True)),
    Case("`average_pool`", "Batch, from 2 x 64 x 112²", lambda n: pool("average_pool", 2 * n, 112)),
    Case("`average_pool`, adaptive", "Height, from 100", lambda n: pool("average_pool", 2, 100 * n, adaptive=True)),
    Case("`softmax`", "Rows, from 2,048 of 1,024", lambda n: softmax(2048 * n, 1024)),
    Case("`softmax`", "Length, from 64 of 32,768", lambda n: softmax(64, 32768 * n)),
    Case("`layer_norm`", "Rows, from 2,048 of 1,024", lambda n: norm("layer_norm", [2048 * n, 1024], [2048 * n])),
    Case("`rms_norm`", "Length, from 2,048 of 1,024", lambda n: norm("rms_norm", [2048, 1024 * n], [2048])),
    Case("`group_norm`", "Height, from 8 x 64 x 64²", lambda n: norm("group_norm", [8, 64, 64 * n, 64], [8, 32])),
    Case("`attention`", "Batch, from 8 heads of 256", lambda n: attention(n, 8, 256, 256)),
    Case("`attention`, causal", "Length, from 512", lambda n: attention(1, 1, 512 * n, 512 * n, CAUSAL), work=100),
    Case("`attention`, one query", "Keys, from 8 heads of 2,048", lambda n: attention(1, 8, 1, 2048 * n)),
    Case("Batch norm", "Batch, from 8 x 64 x 56²", lambda n: batch_norm(8 * n, 64)),
    Case("Batch norm", "Channels", lambda n: batch_norm(8, 64 * n)),
    Case("Fused batch norm", "Batch", lambda n: batch_norm(8 * n, 64, is_fused=True)),
    Case("Embedding step", "Bags of 20, from 512 in each of 4 tables", lambda n: embeddings(bags=512 * n)),
    Case("Embedding step", "Their length", lambda n: embeddings(length=20 * n)),
    Case("Embedding step", "Bags, all of one row", lambda n: embeddings(bags=512 * n, used_rows=1)),
    Case("Embedding step", "Tables, of 5,000 rows", lambda n: embeddings(tables=4 * n, rows=5000)),
    Case("Embedding step", "Rows, from 20,000", lambda n: embeddings(rows=20_000 * n), work=1),
    Case("`embedding_bags_backward`", "Bags", lambda n: embedding_gradients(512 * n)),
    Case("`embedding_bags_apply`", "Rows, from 16,384", lambda n: embedding_update(16384 * n)),
]

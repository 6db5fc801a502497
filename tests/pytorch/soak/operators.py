"""The steps of the random programs. Each is run twice with the same draws: on the device, and on the CPU.

Tensors that later steps use hold small whole numbers, so both sides stay equal without a wait after each step.
"""

import math
import random

import torch
import torch.nn.functional as F

BOUND = 4
SIZES = [1, 2, 3, 3, 4, 5, 8, 17, 33]
MOST_ELEMENTS = 4096


class Draw(random.Random):
    """Draws a step's arguments, on one side. `others` are the tensors that it may read."""

    def __init__(self, seed, device, dtypes, others, before_backward):
        super().__init__(seed)
        self.device, self.dtypes, self.others, self.before_backward = device, dtypes, others, before_backward
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))
        self.leaves = []

    def dim(self, x):
        return self.randrange(x.dim())

    def dtype(self):
        return self.choice(self.dtypes)

    def shape(self):
        shape = [self.choice(SIZES) for _ in range(self.randint(1, 4))]
        return shape if math.prod(shape) <= MOST_ELEMENTS else self.shape()

    def integers(self, least, end, shape):
        return torch.randint(least, end, tuple(shape), generator=self.generator)

    def upload(self, host):
        waits = self.random() < 0.1
        if self.device.type == "cpu":
            return host
        return host.to(self.device) if waits else host.pin_memory().to(self.device, non_blocking=True)

    def on_host(self, shape, dtype):
        return self.integers(*((0, 2) if dtype == torch.bool else (-BOUND, BOUND + 1)), shape).to(dtype)

    def new(self, shape, dtype):
        return self.upload(self.on_host(shape, dtype))

    def indices(self, end, shape):
        return self.upload(self.integers(0, end, shape))

    def distinct_indices(self, end):
        return self.upload(torch.tensor(self.sample(range(end), self.randint(1, min(end, 4)))))

    def beside(self, x, dtype=None):
        """A tensor that broadcasts to the shape of `x`: one of the program's, if one does."""
        fitting = [it for it in self.others if it.shape == x.shape[x.dim() - it.dim() :]]
        if fitting and self.random() < 0.7:
            return self.choice(fitting).to(dtype or x.dtype)
        return self.new([self.choice([size, size, 1]) for size in x.shape], dtype or x.dtype)

    def leaf(self, x):
        self.leaves.append(x.requires_grad_())
        return x

    def parameter(self, *shape):
        return self.leaf(self.new(shape, torch.float32) / BOUND)

    def input(self, x, *shape):
        """The elements of `x`, repeated to fill the shape."""
        count = math.prod(shape)
        return self.leaf(x.flatten().repeat(-(-count // x.numel()))[:count].view(shape).float())

    def image(self, x):
        image = self.input(x, self.randint(1, 3), 4, self.randint(3, 7), self.randint(3, 7))
        return image.contiguous(memory_format=self.choice([torch.contiguous_format, torch.channels_last]))


def number(x):
    return x.long() if x.dtype == torch.bool else x


def real(x):
    return x if x.is_floating_point() else x.float()


def matrix(x):
    return real(x).reshape(-1, x.shape[-1]) if x.dim() != 2 else real(x)


def bounded(x):
    """A new tensor, which later steps can use."""
    return x.clone() if x.dtype == torch.bool else x.clamp(-BOUND, BOUND)


def with_size(x, dim, size):
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]


def along(function):
    """For a step that needs a dimension more than once."""
    return lambda d, x: function(d, x, d.dim(x))


VIEWS = {
    "transpose": lambda d, x: x.transpose(d.dim(x), d.dim(x)),
    "permute": lambda d, x: x.permute(d.sample(range(x.dim()), x.dim())),
    "slice": along(lambda d, x, dim: torch.ops.aten.slice(x, dim, d.randrange(x.shape[dim]), None, d.randint(1, 3))),
    "select": along(lambda d, x, dim: x.select(dim, d.randrange(x.shape[dim]))),
    "unsqueeze": lambda d, x: x.unsqueeze(d.dim(x)),
    "diagonal": lambda d, x: x.diagonal() if x.dim() > 1 else x[:],
    "split": lambda d, x: x.chunk(2, d.dim(x))[-1],
}

# Their elements share memory, so they cannot be written.
OVERLAPPING_VIEWS = {
    "expand": lambda d, x: x.expand(d.randint(2, 3), *x.shape),
    "unfold": along(lambda d, x, dim: x.unfold(dim, min(2, x.shape[dim]), 1)),
}


def through_other_device(d, x):
    last = torch.device(x.device.type, torch.opdock.device_count() - 1) if x.is_opdock else x.device
    return x.to(last).to(x.device)


def grown(d, x):
    return x.flatten().clone().resize_(x.numel() + d.randint(1, 500))[: x.numel()]


def addmm(d, x):
    a, columns = matrix(x), d.choice(SIZES)
    return torch.addmm(d.new([columns], a.dtype), a, d.new([columns, a.shape[1]], a.dtype).t(), beta=2)


EXACT = {
    "upload": lambda d, x: d.new(d.shape(), d.dtype()),
    "upload strided": lambda d, x: d.on_host([*d.shape(), 2], d.dtype())[..., 1].to(x.device, d.dtype()),
    "round trip": lambda d, x: x.cpu().to(x.device),
    "other device": through_other_device,
    "full": lambda d, x: torch.full(d.shape(), d.randint(0, BOUND), dtype=d.dtype(), device=x.device),
    "arange": lambda d, x: torch.arange(-3, d.choice(SIZES), device=x.device),
    "resize_": grown,
    "to": lambda d, x: x.to(d.dtype()),
    "contiguous": lambda d, x: x.contiguous(),
    "add": lambda d, x: x + d.beside(x, d.dtype()),
    "sub": lambda d, x: torch.sub(number(x), d.beside(number(x)), alpha=2),
    "mul": lambda d, x: x * d.beside(x),
    "scalars": lambda d, x: x * d.randint(-2, 2) + d.randint(-2, 2),
    "remainder": lambda d, x: number(x) % 3,
    "floor_divide": lambda d, x: number(x) // 2,
    "relu": lambda d, x: number(x).relu(),
    "maximum": lambda d, x: torch.maximum(x, d.beside(x)),
    "lt": lambda d, x: x < d.beside(x),
    "where": lambda d, x: torch.where(d.beside(x, torch.bool), x, d.beside(x)),
    "sum": lambda d, x: x.sum(d.dim(x), keepdim=d.random() < 0.5),
    "amax": lambda d, x: x.amax(d.dim(x)),
    "argmin": lambda d, x: number(x).argmin(d.dim(x)),
    "any": lambda d, x: x.any(d.dim(x)),
    "cumsum": lambda d, x: x.cumsum(d.dim(x)),
    "sort": lambda d, x: x.sort(dim=d.dim(x), descending=d.random() < 0.5, stable=True)[d.randrange(2)],
    "topk": along(lambda d, x, dim: number(x).topk(d.randint(1, x.shape[dim]), dim).values),
    "mm": lambda d, x: matrix(x) @ d.new([x.shape[-1], d.choice(SIZES)], real(x).dtype),
    "addmm": addmm,
    "matmul": lambda d, x: real(x) @ d.new([2, *[1] * (x.dim() - 2), x.shape[-1], 3], real(x).dtype),
    "index_select": along(lambda d, x, dim: x.index_select(dim, d.indices(x.shape[dim], [d.randint(1, 6)]))),
    "gather": along(lambda d, x, dim: x.gather(dim, d.indices(x.shape[dim], with_size(x, dim, 3)))),
    "index": lambda d, x: x[..., d.indices(x.shape[-1], [2, 2])],
    "index from host": lambda d, x: x[d.integers(-len(x), len(x), [3])],
    "cat": lambda d, x: torch.cat([x, d.beside(x).expand_as(x)], d.dim(x)),
    "flip": lambda d, x: x.flip(d.dim(x)),
    "roll": lambda d, x: x.roll(d.randint(1, 3), d.dim(x)),
    "pad": lambda d, x: F.pad(x, (1, 2)),
}


def scatter_add(d, x, dim):
    shape = with_size(x, dim, 3)
    x.scatter_add_(dim, d.indices(x.shape[dim], shape), d.new(shape, x.dtype))


def index_put(d, x):
    rows = d.distinct_indices(len(x))
    x[rows] = d.new([len(rows), *x.shape[1:]], x.dtype)


def sum_into(d, x):
    torch.sum(d.new([3, *x.shape], x.dtype), 0, dtype=x.dtype, out=x)


def product_into(d, x):
    target = x[(0,) * (x.dim() - 2)] if x.dim() > 1 else x[None]
    a, b = d.new([target.shape[0], 3], real(x).dtype), d.new([3, target.shape[1]], real(x).dtype)
    if not x.is_floating_point():
        target.copy_(a @ b)
    elif d.random() < 0.5:
        torch.mm(a, b, out=target)
    else:
        target.addmm_(a, b)


WRITES = {
    "fill_": lambda d, x: x.fill_(d.randint(0, BOUND)),
    "copy_": lambda d, x: x.copy_(d.beside(x, d.dtype())),
    "copy_ from host": lambda d, x: x.copy_(d.on_host(x.shape, d.dtype())),
    "copy_ from pinned": lambda d, x: x.copy_(d.on_host(x.shape, x.dtype).pin_memory(), non_blocking=True),
    "add_": lambda d, x: x.add_(d.beside(x)),
    "add_ itself": lambda d, x: x.add_(x),
    "mul_": lambda d, x: x.mul_(d.beside(x)),
    "_foreach_add_": lambda d, x: torch._foreach_add_([x], [d.new(x.shape, x.dtype)]),
    "masked_fill_": lambda d, x: x.masked_fill_(d.beside(x, torch.bool), 1),
    "index_add_": along(
        lambda d, x, dim: x.index_add_(dim, d.indices(x.shape[dim], [4]), d.new(with_size(x, dim, 4), x.dtype))
    ),
    "scatter_add_": along(scatter_add),
    "index_put_": index_put,
    "add out=": lambda d, x: torch.add(d.new(x.shape, x.dtype), d.beside(x), out=x),
    "minimum out=": lambda d, x: torch.minimum(x, d.beside(x), out=x),
    "sum out=": sum_into,
    "mm out=": product_into,
}

# Their results are rounded, or have a shape that depends on the data. So they are only compared.
FINAL = {
    "exp": lambda d, x: [x.exp()],
    "tanh": lambda d, x: [torch.tanh(real(x), out=real(x).new_empty(0))],
    "div": lambda d, x: [x / (number(d.beside(x)).abs() + 1)],
    "var_mean": lambda d, x: torch.var_mean(real(x), d.dim(x), correction=0),
    "logsumexp": lambda d, x: [real(x).logsumexp(d.dim(x))],
    "max": lambda d, x: x.max(d.dim(x)),
    "nonzero": lambda d, x: [x.nonzero()],
    "mask": lambda d, x: [x[x > 0]],
    "unique": lambda d, x: x.long().unique(return_counts=True),
    "item": lambda d, x: [torch.tensor(x.sum().item())],
    "fft": lambda d, x: [torch.view_as_real(torch.fft.rfft(x.float()))],
}


def convolution(d, x):
    groups, taps = d.choice([1, 2, 4]), d.choice([1, 3])
    weight, bias = d.parameter(4, 4 // groups, taps, taps), d.parameter(4)
    return d.choice([F.conv2d, F.conv_transpose2d])(d.image(x), weight, bias, d.randint(1, 2), 1, groups=groups)


def batch_norm(d, x):
    mean, variance = d.new([4], torch.float32), d.new([4], torch.float32).abs()
    output = F.batch_norm(d.image(x), mean, variance, d.parameter(4), d.parameter(4), d.random() < 0.7, eps=0.1)
    return output + (mean + variance).view(4, 1, 1)


def attention(d, x):
    length = d.choice(SIZES)
    key, value = d.parameter(2, 2, length, 4), d.parameter(2, 2, length, 4)
    return F.scaled_dot_product_attention(d.input(x, 2, 2, length, 4), key, value, is_causal=d.random() < 0.5)


def perceptron(d, x):
    rows = d.input(x, d.choice(SIZES), 8)
    return F.gelu(F.linear(rows, d.parameter(8, 8), d.parameter(8))) + rows.sigmoid()


LAYERS = {
    "convolution": convolution,
    "max_pool": lambda d, x: F.max_pool2d(d.image(x), 3, 2, 1),
    "avg_pool": lambda d, x: F.avg_pool2d(d.image(x), 2, ceil_mode=True),
    "batch_norm": batch_norm,
    "group_norm": lambda d, x: F.group_norm(d.image(x), 2, d.parameter(4), d.parameter(4), 0.1),
    "layer_norm": lambda d, x: F.layer_norm(d.input(x, 5, 8), [8], d.parameter(8), d.parameter(8), 0.1),
    "rms_norm": lambda d, x: F.rms_norm(d.input(x, 5, 8), [8], d.parameter(8), 0.1),
    "softmax": lambda d, x: d.input(x, *x.shape).softmax(d.dim(x)),
    "attention": attention,
    "perceptron": perceptron,
    "cross_entropy": lambda d, x: F.cross_entropy(d.input(x, 6, 5), d.indices(5, [6])),
    "embedding": lambda d, x: F.embedding(d.indices(7, [2, 5]), d.input(x, 7, 4)),
    "embedding_bag": lambda d, x: F.embedding_bag(d.indices(7, [3, 4]), d.input(x, 7, 4)),
}


def with_backward(layer):
    def step(d, x):
        output = layer(d, x)
        d.before_backward(output)
        output.backward(d.new(output.shape, output.dtype))
        return [output.detach(), *(leaf.grad for leaf in d.leaves)]

    return step


FINAL |= {f"{name} and backward": with_backward(layer) for name, layer in LAYERS.items()}

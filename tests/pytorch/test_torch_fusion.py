"""`fuse_batchnorm_relu`: what it fuses, what it leaves alone, and that the model computes what it did."""

import copy
import pickle
import random
import re

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from opdock.nn import convert_sync_batchnorm, fuse_batchnorm_relu, unfuse_batchnorm_relu
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_release import needs_torchscript

pytestmark = pytest.mark.filterwarnings("error:opdock")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.other = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.relu, self.off, self.extra = nn.ReLU(inplace=True), nn.Identity(), None
        self.scale, self.seen = 2.0, []


class Block(Parts):
    def forward(self, x, shift=0):
        out = self.off(self.norm(self.linear(x)))
        out += self.other(x)
        out = self.relu(out)
        return self.scale * (out if self.extra is None else self.extra(out)) + shift


def model_with(forward):
    return type("Model", (Parts,), {"forward": forward})()


def fused_steps(output):
    """How many of opdock's layers are in the autograd graph."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [function for function, _ in node.next_functions]
    return sum("opdock" in node.name() for node in seen)


def step(model, input, **options):
    leaf = input.clone().requires_grad_()
    argument = leaf.clone()
    output = model(argument, **options)
    gradients = torch.autograd.grad(output.sin().sum(), [leaf, *model.parameters()], allow_unused=True)
    return output, argument, gradients, model.state_dict()


def assert_same(model, original, count, shape=(5, 3), **options):
    input = torch.randn(shape, dtype=torch.float64)
    actual = step(model.double(), input, **options)
    assert_close(actual, step(original.double(), input, **options), rtol=1e-6, atol=1e-6)
    assert fused_steps(actual[0]) == count


def fused_and_original(model):
    original = copy.deepcopy(model)
    return fuse_batchnorm_relu(model), original


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (
            lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 1, 1, 1], 4, width_per_group=2),
            16,
        ),
        (lambda: timm.create_model("resnet14t", num_classes=4, channels=(8, 8, 8, 8)), 15),
    ],
    ids=["torchvision", "timm"],
)
def test_a_resnet_trains_as_before(make, count):
    model = make()
    keys, parameters = list(model.state_dict()), list(map(id, model.parameters()))
    model, original = fused_and_original(model)
    assert list(model.state_dict()) == keys and list(map(id, model.parameters())) == parameters
    assert_same(model, original, count, (4, 3, 33, 33))
    with torch.no_grad():
        input = torch.randn(2, 3, 33, 33, dtype=torch.float64)
        assert_close(model.eval()(input), original.eval()(input))


@pytest.mark.parametrize("make", [torchvision.models.resnet50, lambda: timm.create_model("resnet50")])
def test_every_relu_of_resnet_50_is_fused(make):
    with torch.device("meta"):
        model = fuse_batchnorm_relu(make())
    assert sum(len(names.split(",")) for names in re.findall("fused with ReLU: (.*)", repr(model))) == 49


def changes_its_argument(self, x):
    x += 1
    return self.norm(x * 2).relu()


def adds_to_the_residual(self, x):
    x += self.norm(self.linear(x.clone()))
    return x.relu()


def changes_the_input_in_between(self, x):
    hidden = x.detach() * 2
    out = self.norm(hidden)
    return (out + self.relu(hidden.data)).relu()


def uses_the_norm_twice(self, x):
    out = self.norm(x)
    return out.relu() + out


def uses_the_sum_twice(self, x):
    out = self.norm(x) + x
    return out.relu() * out


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda self, x: F.relu(self.norm(x), inplace=True), 1),
        (lambda self, x: torch.relu(x + self.norm(x)), 1),
        (lambda self, x: self.norm(x).add_(x).relu_(), 1),
        (lambda self, x: self.relu(self.norm(x) + self.other(x)), 1),
        (lambda self, x: self.norm(self.norm(x).relu()).relu(), 2),
        (changes_its_argument, 1),
        (lambda self, x: self.relu(self.norm(x) + self.linear.bias), 0),
        (lambda self, x: self.relu(self.norm(x) + x.shape[0]), 0),
        (lambda self, x: self.relu(self.norm(x) + 1), 0),
        (lambda self, x: self.relu(torch.add(self.norm(x), x, alpha=2)), 0),
        (lambda self, x: self.relu(self.norm(self.linear(x)) + self.norm(x).tanh()), 0),
        (lambda self, x: self.relu(self.norm(self.linear(x)) + self.norm.running_mean.expand_as(x).clone()), 0),
        (lambda self, x: F.relu6(self.norm(x)), 0),
        (adds_to_the_residual, 0),
        (changes_the_input_in_between, 0),
        (uses_the_norm_twice, 0),
        (uses_the_sum_twice, 0),
    ],
)
def test_only_what_is_safe_is_fused(forward, count):
    assert_same(*fused_and_original(model_with(forward)), count)


def test_sequences_and_their_slices():
    layers = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
    model, original = fused_and_original(layers)
    assert_same(model, original, 2)
    assert_same(model[:3], original[:3], 0)


@pytest.mark.parametrize("hooked", ["norm", "off", "relu"])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_hook_sees_what_it_saw(hooked, is_early):
    model = Block()
    original = copy.deepcopy(model)
    if not is_early:
        fuse_batchnorm_relu(model)
    handles = [getattr(each, hooked).register_forward_hook(lambda *call: call[2] - 1) for each in (model, original)]
    assert_same(fuse_batchnorm_relu(model) if is_early else model, original, 0)
    for handle in handles:
        handle.remove()
    assert_same(model, original, 1)


def test_a_global_hook_sees_every_module():
    model, seen = fuse_batchnorm_relu(Block()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(5, 3))
    assert set(seen) == set(model.modules())


@pytest.mark.parametrize(
    ("name", "make"),
    [("scale", lambda: 3.0), ("extra", nn.Tanh), ("relu", nn.GELU), ("off", nn.Softsign), ("norm", nn.Identity)],
)
def test_later_changes_to_the_model_count(name, make):
    model, original = fused_and_original(Block())
    for each in model, original:
        setattr(each, name, make())
    assert_same(model, original, 0)


def test_other_arguments_and_modes_count():
    assert_same(*fused_and_original(Block()), 0, shift=1)
    model, original = fused_and_original(model_with(lambda self, x: self.norm(x).relu() * (1 + self.training)))
    assert_same(model, original, 1)
    assert_same(model.eval(), original.eval(), 0)


def test_torchs_refusals_stay():
    model = fuse_batchnorm_relu(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()))
    with pytest.raises(ValueError, match="2D or 3D"):
        model(torch.ones(2, 3, 2, 2))
    with pytest.raises(ValueError, match="more than 1 value"):
        model(torch.ones(1, 3))


def keeps_its_result(self, x):
    self.last = self.norm(x).relu()
    return self.last


def has_a_block(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.norm(x).relu()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.norm(x).relu() if x.sum() > 0 else x, "control flow"),
        (lambda self, x: self.norm(x if isinstance(x, torch.Tensor) else x[0]).relu(), "uses `isinstance`"),
        (lambda self, x: self.norm(x).relu() if random.random() < 2 else x, "random numbers"),
        (lambda self, x: self.norm(x).relu() * torch.is_grad_enabled(), "gradient mode"),
        (lambda self, x: self.norm(x).relu() * torch.ones(3), "a Tensor of its own"),
        (lambda self, x: self.seen.append(x) or self.norm(x).relu(), r"self\.seen, a list"),
        (lambda self, x: checkpoint(self.norm, x, use_reentrant=False).relu(), "checkpoint"),
        (lambda self, *xs: self.norm(xs[0]).relu(), "any number of arguments"),
        (keeps_its_result, "sets an attribute"),
        (has_a_block, "`with` block"),
    ],
)
def test_it_says_what_it_cannot_trace_and_fuses_the_rest(forward, reason):
    model = nn.Sequential(model_with(forward), Block())
    original = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=rf"Model\.forward: .*{reason}.* \(in 0\)"):
        fuse_batchnorm_relu(model)
    assert not model[0].seen
    assert_same(model, original, 1)


def test_copies_stay_fused_and_it_can_be_undone():
    model, original = fused_and_original(Block())
    assert isinstance(model, Block) and "fused with ReLU: norm" in repr(fuse_batchnorm_relu(model))
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(other, copy.deepcopy(original), 1)
    assert type(unfuse_batchnorm_relu(model)) is Block
    assert_same(model, original, 0)


@pytest.mark.parametrize("convert", [lambda model: model, convert_sync_batchnorm], ids=["plain", "sync"])
def test_it_compiles_as_one_graph(convert):
    model, original = fused_and_original(Block().double())
    graphs, input = [], torch.randn(5, 3, dtype=torch.float64)
    torch.compiler.reset()
    convert(model).compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    assert_close(step(model, input), step(original, input))
    assert ("fused_batch_norm_forward" in graphs[0]) == (convert is convert_sync_batchnorm)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, _: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, input: torch.jit.trace(model, input), marks=needs_torchscript),
        lambda model, input: torch.export.export(model, (input,)).module(),
    ],
    ids=["fx", "jit", "export"],
)
def test_other_tracers_see_the_original(trace):
    model, original = fused_and_original(Block().eval())
    input = torch.randn(5, 3)
    assert_close(trace(model, input)(input), original(input))

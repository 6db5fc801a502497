"""`torch.compile`, with its default backend, gives what eager mode does. These hold on any adapter."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import opdock
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_matches_cpu, fresh_dynamo, graphs_compiled, moved, outcome  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

MANUAL = Path(__file__).parents[4] / "docs" / "pytorch-compile.md"


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = self.out(attended.transpose(1, 2).flatten(2))
        return (x + hidden * torch.sigmoid(1.7 * hidden) / x.size(1)).log_softmax(-1)


def trained(model, batches, device, wrap=lambda it: it):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = wrap(model)
    for batch in batches:
        optimizer.zero_grad()
        run(batch.to(device)).square().mean().backward()
        optimizer.step()
    return moved(model.state_dict(), "cpu")


def test_training_with_dynamic_shapes(device):
    model, batches = Block(), [torch.randn(size, length, 8) for size, length in [(2, 5), (3, 7), (6, 9)]]
    actual = trained(model, batches, device, lambda it: torch.compile(it, dynamic=True, fullgraph=True))
    torch.testing.assert_close(actual, trained(model, batches, "cpu"))
    assert graphs_compiled() == 1


def test_the_manuals_recipe(device, adapter, capsys):
    recipe = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    exec(recipe.replace('"sim"', repr(str(adapter))), {})
    assert graphs_compiled() == 1
    assert ("fused(tanh, abs" in capsys.readouterr().out) == opdock._C.fusion.has_primitives()


def test_a_new_size_makes_the_graph_dynamic(device):
    def function(x, scale):
        return (x * scale - x.size(0)).sin().mean(0)

    compiled = torch.compile(function)
    for rows, scale in [(2, 0.5), (3, 0.25), (9, 1.5), (17, 3.5)]:
        assert_matches_cpu(function, [leaf(rows, 4), scale], device, compiled)
    assert graphs_compiled() == 2


def test_batch_norm_keeps_its_running_statistics(device):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten())
    batches = [torch.randn(3, 2, 6, 6).contiguous(memory_format=torch.channels_last) for _ in range(2)]
    actual = trained(model, batches, device, torch.compile)
    torch.testing.assert_close(actual, trained(model, batches, "cpu"))
    with torch.inference_mode():
        expected = model.eval()(batches[0])
        torch.testing.assert_close(torch.compile(model.to(device))(batches[0].to(device)).cpu(), expected)


def swap(a, b):
    kept = a * 2
    a.copy_(b)
    b.copy_(kept - 1)
    return a * b


def read_across_a_write(a, b):
    product = a @ b
    a.mul_(3).sub_(1)
    return product * a, a.t()


def write_from_own_transpose(a, b):
    a.copy_(a.t() * 2 - b)
    return a[0]


def write_through_views(a, b):
    a[1:].mul_(b[:-1]).sin_()
    c = a * b
    c.diagonal().zero_()
    return c, c[1], b.view(-1)


@pytest.mark.parametrize("function", [swap, read_across_a_write, write_from_own_transpose, write_through_views])
def test_writes_to_inputs(device, function):
    assert_matches_cpu(function, [torch.randn(3, 3), torch.randn(3, 3)], device)


def test_aliases_stay_aliases(device):
    def function(a, b):
        a.mul_(2).sub_(b)
        c = (a * b).cos()
        return c, c.t()[1], a[0], c.clone()

    def run(function, base):
        whole, column, row, separate = function(base[:2], base[1:].clone())
        column.fill_(5)
        row.neg_()
        return whole, separate, base, *function(base[:2], base[2:].expand(2, 3))

    base = torch.randn(3, 3)
    torch.testing.assert_close(moved(run(torch.compile(function), base.to(device)), "cpu"), run(function, base))


def test_autograd_notices_a_compiled_write(device):
    x = leaf(3).to(device) * 1
    saved = x.sin()
    with torch.no_grad():
        torch.compile(lambda it: it.mul_(2).sub_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_a_result_may_have_other_strides_than_the_traced_one(device):
    @torch.library.custom_op("compile_test::transposed", mutates_args=())
    def transposed(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).t().contiguous().t()

    transposed.register_fake(torch.empty_like)

    def function(x, double=transposed):
        return double(x).view(-1) * 3, double(x - 1).as_strided((2, 2), (1, 3)) * 3

    x = torch.randn(3, 4)
    actual = torch.compile(function, fullgraph=True)(x.to(device))
    torch.testing.assert_close(moved(actual, "cpu"), function(x, lambda it: it * 2))


def noisy(x):
    dropped = F.dropout(x.sin() * 2, 0.5)
    return dropped * torch.rand_like(x) - torch.randn(x.shape, device=x.device).exp() * torch.rand_like(x)


@pytest.mark.parametrize("function", [noisy, lambda x: checkpoint(noisy, x, use_reentrant=False)])
def test_random_numbers_are_those_of_eager_mode(device, function):
    def twice(function):
        torch.manual_seed(1)
        return [outcome(function, [x], device) for _ in range(2)]

    x = leaf(64)
    first, second = twice(torch.compile(function, fullgraph=True))
    torch.testing.assert_close([first, second], twice(noisy))
    assert not torch.equal(first[0][0], second[0][0])


def test_autocast_inside_and_around(device):
    def function(x, weight):
        product = x @ weight
        with torch.autocast(device.type, torch.float16):
            return product.tanh() * 2, (x @ weight).softmax(-1), (x @ weight).sin() - 1

    def under_autocast(function):
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(function)

    inputs, compiled = [leaf(3, 4), leaf(4, 5)], torch.compile(function, fullgraph=True)
    for wrap, dtype in [(under_autocast, torch.bfloat16), (lambda it: it, torch.float32)]:
        actual = outcome(wrap(compiled), inputs, device)
        assert [it.dtype for it in actual[0]] == [dtype, torch.float32, torch.float16]
        torch.testing.assert_close(actual, outcome(wrap(function), inputs, device), rtol=0.01, atol=0.01)
    assert not torch.is_autocast_enabled(device.type)


def test_graph_breaks_branches_and_tensors_on_the_cpu(device):
    def function(x):
        y = x.sin() * torch.tensor(3.0).sqrt()
        if y.sum().item() > -100:
            y = y[y > 0].exp() * 2
        return torch.cond(y.sum() > 0, lambda it: it.cos() * 2, lambda it: it.sin() - 1, [y]).cpu() * 2

    x = torch.randn(12)
    torch.testing.assert_close(torch.compile(function)(x.to(device)), function(x))


def test_a_function_may_use_streams(device):
    module = torch.get_device_module(device)

    def function(x, side):
        side.wait_stream(module.current_stream())
        with module.stream(side):
            y = x.sin() * 2
        module.current_stream().wait_stream(side)
        module.synchronize()
        return y.cos() * 3

    actual = torch.compile(function)(torch.ones(3, device=device), module.Stream())
    torch.testing.assert_close(actual.cpu(), (torch.ones(3).sin() * 2).cos() * 3)


def test_inductors_name_and_modes_are_accepted(device):
    def function(x):
        return x.sin() * 2

    assert_matches_cpu(function, [leaf(3)], device, torch.compile(function, backend="inductor", mode="reduce-overhead"))


def test_a_graph_without_the_device_goes_to_inductor(device, monkeypatch):
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda module, *_, **__: graphs.append(module) or module.forward)
    compiled = torch.compile(lambda x: x.sin() * 2)
    compiled(torch.ones(2, device=device))
    assert not graphs
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_a_fallback_is_reported_and_can_be_forbidden(device, new_fallbacks):
    compiled = torch.compile(lambda x: torch.fft.rfft(x.sin() * 2).real)
    x = torch.ones(4, device=device)
    compiled(x)
    assert new_fallbacks()["aten::_fft_r2c"] == 1
    with opdock.device.forbid_fallback("aten::_fft*"), pytest.raises(NotImplementedError, match="_fft_r2c"):
        compiled(x)


# It has a name of its own for the device, no compiler on its path, and an operator forced to the host.
FRESH_PROCESS = """
import sys, opdock, torch
device = opdock.register_device("sim", name="acme")
assert "torch._dynamo" not in sys.modules
x = torch.arange(4.0)
function = torch.compile(lambda x: (x * 2 - 1).sin().exp() * 3)
with opdock.device.profile() as profile:
    torch.testing.assert_close(function(x.to(device)).cpu(), (x * 2 - 1).sin().exp() * 3)
print(sorted((row.operator, row.route) for row in profile.operators))
"""


def test_a_fresh_process_needs_no_compiler_and_caches_nothing(tmp_path, monkeypatch):
    for name in ("PATH", "CC", "CXX", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("OPDOCK_SIM_PRIMITIVES", "1")
    monkeypatch.setenv("OPDOCK_FORCE_FALLBACK", "aten::sin.out")
    output = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], text=True)
    routes = [("aten::sin.out", "fallback"), ("fused(exp, mul)", "primitives"), ("fused(mul, sub)", "primitives")]
    assert output.strip() == str(routes)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

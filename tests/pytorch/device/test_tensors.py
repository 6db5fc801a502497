"""Storage, views and copies, and what the host fallback must preserve."""

import copy
import io
import pickle
import random
import re

import opdock
import pytest
import torch
from torch.testing import assert_close


def test_round_trip_of_every_dtype(device):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.cdouble]
    for dtype in [*dtypes, torch.float8_e4m3fn]:
        host = (torch.rand(3, 5) * 9).to(dtype)
        assert host.to(device).device == torch.device("opdock:0")
        assert host.to(device)[1:, ::2].cpu().tolist() == host[1:, ::2].tolist()
        assert host.to(device)[2, 3].item() == host[2, 3].item()
    assert "device='opdock:0'" in repr(torch.arange(3.0, device="opdock"))


def random_view(seed, tensor):
    """Of shape (2, 3), in a 6 by 8 tensor."""
    pick = random.Random(seed)
    if pick.random() < 0.5:
        tensor = tensor.t()
    row, column, row_step, column_step = (pick.randint(low, high) for low, high in [(0, 2), (0, 1), (1, 3), (1, 2)])
    return tensor[row::row_step, column::column_step][:2, :3]


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_through_views_match_the_cpu(device, seed):
    pick = random.Random(seed)
    hosts = [torch.randn(6, 8), torch.randn(6, 8), torch.randn(6, 8, dtype=torch.double)]
    devices = [host.to(device) for host in hosts]
    actions = [
        lambda to, source: to.copy_(source),
        lambda to, source: to.copy_(source.cpu()),
        lambda to, source: to.copy_(source[0]),
        lambda to, source: to.add_(source, alpha=0.5),
        lambda to, source: torch.sin(source.to(to.dtype), out=to),
        lambda to, source: to.masked_fill_(source > 0.5, -1.0),
        lambda to, _: to.mul_(to).clamp_(-2, 2),
        lambda to, _: to.fill_(0.25),
    ]
    for _ in range(60):
        action, (target, origin), views = pick.choice(actions), pick.sample(range(3), 2), pick.random()
        for tensors in hosts, devices:
            action(random_view(views, tensors[target]), random_view(views + 1, tensors[origin]))
        assert_close(devices[target].cpu(), hosts[target], atol=1e-5, rtol=1e-5)


def test_arguments_that_share_memory_still_do_on_the_host(device):
    data = torch.arange(8.0, device=device)
    torch.mul(data[:4], data[4:], out=data[:4])
    assert data.tolist() == [0, 5, 12, 21, 4, 5, 6, 7]
    torch.aminmax(torch.tensor([[1.0, 9], [3, 2]], device=device), dim=0, out=(data[0:4:2], data[1:4:2]))
    assert data.tolist() == [1, 3, 2, 9, 4, 5, 6, 7]
    for overlapping in (data[1:].copy_, data[1:].add_, lambda other: torch.add(other, other, out=data[1:])):
        with pytest.raises(RuntimeError, match="single memory location"):
            overlapping(data[:-1])
    assert data.tolist() == [1, 3, 2, 9, 4, 5, 6, 7]


def test_views_share_storage_and_results_keep_their_strides(device):
    base = torch.zeros(2, 4, 3, 2, device=device)
    for view in base.view(-1), base.unfold(1, 2, 1), base.permute(3, 0, 1, 2), torch.view_as_complex(base):
        assert view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
    assert base.is_set_to(base.detach()) and not base.is_set_to(base[1:])
    images = torch.randn(2, 4, 3, 2).to(device, memory_format=torch.channels_last)
    pooled = torch.nn.functional.max_pool2d(images, 1)
    assert pooled.stride() == images.sigmoid().stride() == images.relu().stride() == (24, 1, 8, 4)


def test_resizing_keeps_data_and_out_arguments_grow(device):
    data = torch.arange(4.0, device=device)
    alias = data[2:]
    assert data.resize_(100)[:4].tolist() == [0, 1, 2, 3] and alias.tolist() == [2, 3]
    for operation in torch.add, torch.mul:
        out = torch.empty(0, device=device)
        assert operation(alias, alias[:, None], out=out) is out
        assert_close(out.cpu(), operation(alias.cpu(), alias.cpu()[:, None]))
    assert torch.empty(0, device=device).set_(data.untyped_storage(), 1, (2,), (2,)).tolist() == [1, 3]
    assert alias.set_().numel() == 0 and alias.untyped_storage().device == device
    data.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        data.cpu()


def test_lazy_conjugation_and_negation(device):
    host = torch.randn(3, 3, dtype=torch.cfloat)
    data = host.to(device)
    for function in (lambda it: it.conj(), lambda it: it.conj().imag + 1, lambda it: it.mH @ it, lambda it: it.mH * 2):
        assert_close(function(data).cpu(), function(host))
    data.conj().copy_(host)
    assert_close(data.cpu(), host.conj())


def test_devices_do_not_mix(device):
    first, second = torch.ones(2, device=device), torch.ones(2, device="opdock:1")
    assert (second + first.to("opdock:1") * torch.tensor(2.0)).tolist() == [3, 3]
    assert first[torch.tensor([1])].device == device
    with torch.opdock.device(1):
        assert torch.empty(1, device="opdock").device == second.device and first.cos().device == device
    for other in second, torch.ones(2):
        for operation in torch.add, torch.dot:
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                operation(first, other)
    with pytest.raises(ValueError, match="there is no device opdock:2; the adapter has 2"):
        torch.ones(1, device="opdock:2")


@pytest.mark.parametrize("zipfile", [True, False])
def test_save_and_load(device, zipfile):
    base = torch.randn(4, 4, device="opdock:1")
    file = io.BytesIO()
    torch.save([base, base[1:, 2]], file, _use_new_zipfile_serialization=zipfile)
    weights_only = zipfile or torch.__version__ < "2.16"
    for location, expected in (None, base.device), ("cpu", torch.device("cpu")), (device, device):
        whole, part = torch.load(io.BytesIO(file.getvalue()), map_location=location, weights_only=weights_only)
        assert whole.device == expected and whole.tolist() == base.tolist()
        part.zero_()
        assert whole[1:, 2].tolist() == [0, 0, 0]
    for twin in copy.deepcopy(base), pickle.loads(pickle.dumps(base)):
        assert twin.device == base.device and twin.tolist() == base.tolist() and twin.data_ptr() != base.data_ptr()


def test_seeding(device):
    def draw():
        ones = torch.ones(50, device=device)
        return [torch.randn_like(ones).tolist(), torch.dropout(ones, 0.5, True).tolist(), ones.multinomial(3).tolist()]

    torch.manual_seed(7)
    cpu_state, first, state, second = torch.get_rng_state(), draw(), torch.opdock.get_rng_state(), draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert all(one != other for one, other in zip(first, second, strict=True)) and set(first[1]) == {0, 2}
    torch.manual_seed(7)
    with torch.random.fork_rng(devices=[0], device_type="opdock"):
        assert draw() == first
    assert draw() == first
    torch.rand(3, device="opdock:1")
    assert draw() == second
    torch.opdock.set_rng_state(state)
    assert draw() == second


@pytest.mark.without_primitives
def test_a_generator_gives_the_cpus_numbers(device):
    own = torch.Generator(device).manual_seed(3)
    expected = torch.rand(5, generator=torch.Generator().manual_seed(3))
    assert torch.rand(5, device=device, generator=own).tolist() == expected.tolist()


def test_a_generator_of_the_cpu_is_refused(device):
    with pytest.raises(RuntimeError, match="Expected an 'opdock' device type for generator"):
        torch.rand(5, device=device, generator=torch.Generator())


@pytest.mark.without_primitives
def test_fallbacks_are_counted_and_listed_by_cost(device, new_fallbacks):
    small, large = torch.ones(2).to(device), torch.randn(300, 300).to(device)
    assert new_fallbacks() == {} and opdock.device.fallback_report() == "No operator fell back to the host."
    small.sin(), small.sin()
    for _ in range(5):
        large.sort()
    rows = opdock.device.fallbacks()
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True) and rows[-1].seconds > 0
    lines = opdock.device.fallback_report().splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [[row.operator, str(row.calls)] for row in rows]
    assert "the adapter has no kernel for it" in lines[0]
    assert new_fallbacks() == {"aten::sin.out": 2, "aten::sort.values_stable": 5}


@pytest.mark.without_primitives
def test_forbidding_fallback_refuses_computation_but_not_transfers(device):
    data = torch.ones(2, 3, dtype=torch.double).to(device)
    with opdock.device.forbid_fallback():
        assert data.clone().t().cpu().sum() == 6 and data[1, 1].item() == 1
        for name, refused in [
            ("aten::sin.out", data.sin_),
            ("aten::copy_", data.t().contiguous),
            ("batch_norm", lambda: torch.batch_norm(data, None, None, None, None, True, 0.1, 1e-5, False)),
        ]:
            with pytest.raises(NotImplementedError, match=f"{name}.*fallback to the host is forbidden"):
                refused()
        with opdock.device.forbid_fallback("aten::s* , -aten::sum.*"):
            assert data.sum() == data.abs().sum() == 6
            with pytest.raises(NotImplementedError):
                data.sin()
        with pytest.raises(NotImplementedError):
            data.sum()
    assert data.sum() == 6


@pytest.mark.parametrize("patterns", ["*\r", "\t*\t", "1", "true", "aten::cos*\n, aten::sin*"])
@pytest.mark.without_primitives
def test_patterns_for_torchs_operators_are_read_like_any_others(device, patterns):
    data = torch.ones(1).to(device)
    with opdock.device.forbid_fallback(patterns), pytest.raises(NotImplementedError, match="forbidden"):
        data.sin()


def test_only_a_pattern_that_no_fallback_could_match_is_reported(device, capfd):
    with opdock.device.forbid_fallback("aten::conv*,aten::sin.out,aten::sinn.out,aten::linear"):
        pass
    assert re.findall('no operator matches "(.*)"', capfd.readouterr().err) == ["aten::sinn.out", "aten::linear"]


def test_what_the_device_cannot_hold_is_refused(device):
    with pytest.raises(NotImplementedError, match="only dense and sparse COO"):
        torch.eye(2, device=device).to_sparse_csr()

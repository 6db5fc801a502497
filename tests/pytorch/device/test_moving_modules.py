"""`Module.to` keeps each parameter, and changes only its data, as it does between the CPU and CUDA."""

import io

import pytest
import torch
from torch import nn
from torch_release import needs_torchscript


@pytest.fixture(params=["cpu to opdock:0", "opdock:0 to cpu", "opdock:0 to opdock:1"])
def move(request, device):
    """Where a module starts, and where it goes."""
    return [torch.device(name) for name in request.param.split(" to ")]


def test_tied_weights_stay_tied(move):
    start, end = move
    model = nn.Sequential(nn.Embedding(4, 2, device=start), nn.Linear(2, 4, bias=False, device=start))
    weight = model[1].weight = model[0].weight
    model.to(end, torch.double)
    assert model[0].weight is model[1].weight is weight and (weight.device, weight.dtype) == (end, torch.double)


def test_an_earlier_optimizer_and_earlier_hooks_still_work(move):
    start, end = move
    model = nn.Linear(1, 1, bias=False, device=start)
    nn.init.zeros_(model.weight)
    optimizer, hooked = torch.optim.SGD(model.parameters(), lr=1), []
    model.weight.register_hook(lambda gradient: gradient * 2)
    model.weight.register_post_accumulate_grad_hook(lambda weight: hooked.append(weight.grad.device))
    model.weight.note = "kept"
    # The gradient moves too, while a graph on the old device is still alive.
    old_output = model(torch.ones(1, device=start))
    old_output.backward()
    model.to(end)(torch.ones(1, device=end)).backward()
    optimizer.step()
    assert (model.weight.item(), hooked, model.weight.note) == (-4, [start, end], "kept")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_data_can_be_assigned(move, mode):
    start, end = move
    with mode():
        weight = nn.Parameter(torch.arange(3.0, device=start))
        weight.data = weight.data.to(end)
        assert weight.device == end and (weight * 2).tolist() == [0, 2, 4]


def test_data_of_another_kind_is_still_refused(device):
    dense = torch.ones(2, device=device)
    for other in torch.ones(2, device="meta"), torch.ones(2).to_sparse(), dense.to_sparse():
        for tensor, data in (dense, other), (other, dense):
            with pytest.raises(RuntimeError, match="incompatible tensor type"):
                tensor.data = data
    assert nn.Linear(1, 1, device="meta").to_empty(device=device).to("meta").weight.is_meta


def test_a_sparse_gradient_moves_with_its_parameter(move):
    start, end = move
    table = nn.Embedding(3, 1, sparse=True, device=start)
    weight = table.weight
    table(torch.tensor([1], device=start)).backward(torch.ones(1, 1, device=start))
    assert table.to(end).weight is weight and weight.grad.device == end
    assert weight.grad.to_dense().flatten().tolist() == [0, 1, 0]


def test_lazy_and_recurrent_modules_move(move):
    start, end = move
    lazy, recurrent = nn.LazyLinear(3, device=start), nn.GRU(3, 2, device=start)
    parameters = [*lazy.parameters(), *recurrent.parameters()]
    recurrent.to(end)(lazy.to(end)(torch.ones(2, 5, device=end)))[0].sum().backward()
    assert all(parameter.grad.device == end for parameter in parameters)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_a_loaded_torchscript_module_moves(move):
    start, end = move
    layer, file = nn.Linear(2, 1), io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location=start).to(end)
    assert loaded.weight.device == end
    torch.testing.assert_close(loaded(torch.ones(2, device=end)).cpu(), layer(torch.ones(2)))

"""Holds the package to every release under tests/compatibility. It is here because `torch.opdock` needs a device.

A release adds its own files, with `python test_compatibility.py FOLDER`.
"""

import copy
import dataclasses
import functools
import inspect
import sys
from pathlib import Path

import opdock
import opdock.lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.sim_only

RELEASES = sorted(path for path in (Path(__file__).parents[2] / "compatibility").iterdir() if path.is_dir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def named(name):
    package, *path = name.split(".")
    found = sys.modules[package]
    for part in path:
        fields = found.__dataclass_fields__ if dataclasses.is_dataclass(found) else {}
        found = fields.get(part) or getattr(found, part)
    return found


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def accepts_all_calls(now, released):
    """Whether `now` has each parameter of the text `released`, in its place and with its default."""
    before = signature_of(eval(f"lambda {released}: None")).parameters
    places = [[it for it in each.values() if it.kind < it.KEYWORD_ONLY] for each in (before, now.parameters)]
    added = [parameter for name, parameter in now.parameters.items() if name not in before]
    return (
        all(now.parameters.get(name) == parameter for name, parameter in before.items())
        and places[1][: len(places[0])] == places[0]
        and all(it.default is not it.empty or it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD) for it in added)
    )


def test_only_additions_pass():
    def passes(now):
        return accepts_all_calls(signature_of(eval(f"lambda {now}: None")), "a, b=1, *, c=2")

    assert all(map(passes, ["a, b=1, *, c=2", "a, b=1, new=0, *, also=0, c=2"]))
    changes = ["a, b=1", "x, b=1, *, c=2", "a, b=3, *, c=2", "a, new=0, b=1, *, c=2", "a, *, b=1, c=2"]
    assert not any(map(passes, [*changes, "a, b=1, *, c=2, required"]))


@each_release
def test_names_parameters_and_defaults_stay(device, release):
    for line in (release / "python_api.txt").read_text().splitlines():
        name, has_parameters, parameters = line.partition("(")
        if "::" in name:
            now = named(f"torch.ops.{name.replace('::', '.')}").default._schema
            assert now.is_backward_compatible_with(torch._C.parse_schema(line)), f"{line} has become {now}"
        elif has_parameters:
            now = signature_of(named(name))
            assert accepts_all_calls(now, parameters[:-1]), f"{line} has become {now}"
        else:
            named(name)


def make_model(release):
    bags = functools.partial(opdock.nn.TableBatchedEmbeddingBags, [(5, 2), (4, 3)], lr=0.25)
    adagrad = {"optimizer": "rowwise_adagrad"}
    layers = {
        "sgd": bags(),
        "adagrad": bags(**adagrad, stochastic_rounding=True, skip_bad_indices=True, dtype=torch.float16),
        "unfused": bags(**adagrad, fused=False),
        "made": opdock.nn.SyncBatchNorm(5),
        "converted": opdock.nn.convert_sync_batchnorm(nn.BatchNorm1d(5, momentum=None)),
        "reverted": opdock.nn.revert_sync_batchnorm(opdock.nn.SyncBatchNorm(5)),
    }
    if release.name != "1.0":
        layers["rectified"] = opdock.nn.BatchNormReLU(5)
        layers["fused"] = opdock.nn.fuse_batchnorm_relu(nn.Sequential(nn.BatchNorm1d(5), nn.ReLU()))
    return nn.ModuleDict(layers)


def make_optimizer(model):
    return torch.optim.SGD([it for name, it in model.named_parameters() if "tables" not in name], 0.25, 0.5)


def step(model, optimizer):
    indices, offsets = torch.tensor([0, 4, 4, 2, 1, 3, 0, 3]), torch.tensor([0, 2, 3, 4, 5, 6, 8])
    layers = list(model.values())
    pooled = sum(bags(indices, offsets) for bags in layers[:3])
    optimizer.zero_grad()
    sum(norm(pooled).add(pooled).sin().sum() for norm in layers[3:]).backward()
    optimizer.step()
    model["unfused"].step()


@each_release
@pytest.mark.parametrize("stored", ["state_dict", "pickled modules"])
def test_training_resumes_from_a_checkpoint(release, stored):
    checkpoint = torch.load(release / "checkpoint.pt")
    if stored == "state_dict":
        model = make_model(release)
        model.load_state_dict(checkpoint["model"])
    else:
        model = torch.load(release / "modules.pt", weights_only=False)
    optimizer = make_optimizer(model)
    optimizer.load_state_dict(checkpoint["optimizer"])
    step(model, optimizer)
    state = model.state_dict()
    for key, expected in checkpoint["a step later"].items():
        assert_close(state[key], expected, **({"rtol": 2e-3, "atol": 2e-3} if expected.is_floating_point() else {}))
    assert type(opdock.nn.revert_sync_batchnorm(model)["converted"]) is nn.BatchNorm1d


def api_lines(name, value):
    is_ours = getattr(value, "__module__", "").startswith("opdock")
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from api_lines(f"{name}.{member}", getattr(value, member))
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_"):
                yield from api_lines(f"{name}.{member}", method)
    else:
        yield f"{name}{signature_of(value)}" if is_ours else name
        for member in vars(value) if is_ours and inspect.isclass(value) else ():
            is_inherited = member != "forward" and hasattr(value.__base__, member)
            if not (member.startswith("_") or is_inherited):
                yield from api_lines(f"{name}.{member}", getattr(value, member))


def write_release(folder):
    opdock.register_device("cpu")
    modules = {"opdock": opdock, "opdock.lightning": opdock.lightning, "torch.opdock": torch.opdock}
    lines = [line for name, module in modules.items() for line in api_lines(name, module)]
    lines += [str(getattr(torch.ops.opdock, name).default._schema) for name in sorted(torch.ops.opdock)]
    (folder / "python_api.txt").write_text("\n".join(lines) + "\n")

    torch.manual_seed(0)
    optimizer = make_optimizer(model := make_model(folder))
    step(model, optimizer)
    torch.save(model, folder / "modules.pt")
    checkpoint = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    step(model, optimizer)
    torch.save(checkpoint | {"a step later": model.state_dict()}, folder / "checkpoint.pt")


if __name__ == "__main__":
    write_release(Path(sys.argv[1]))

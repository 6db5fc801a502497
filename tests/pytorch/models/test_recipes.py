"""Optimizers, clipping, dropout, checkpointing and mixed precision."""

import functools

import pytest
import torch
import zoo
from training import SGD, assert_same_run, train

# With the usual eps, Adam would turn the rounding noise in a gradient of zero into a full step.
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
MODELS = [pytest.param("gpt2", marks=pytest.mark.quick), "resnet", "llama", "bert", "lstm"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_with_clipping(device, name, optimizer, form):
    task = zoo.task(name)
    actual = train(task, device, functools.partial(optimizer, **form), clip=True)
    assert_same_run(actual, train(task, "cpu", optimizer, clip=True), 2e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.25), (torch.float16, 0.08)], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_follows_full_precision(device, name, dtype, tolerance, fused):
    task = zoo.task(name)
    optimizer = functools.partial(SGD, fused=fused)
    actual = train(task, device, optimizer, autocast=dtype, scale=dtype == torch.float16, clip=True)
    expected = train(task, "cpu", clip=True)
    assert_same_run(actual, expected, tolerance)
    with pytest.raises(AssertionError):
        assert_same_run(actual, expected, 1e-5)


@pytest.mark.parametrize("name", [pytest.param("gpt2", marks=pytest.mark.quick), "llama", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, name, reentrant):
    task = zoo.task(name, dropout=0.2)
    plain = train(task, device)
    task.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_run(train(task, device), plain, 1e-4)
    with pytest.raises(AssertionError):
        assert_same_run(train(zoo.task(name), device), plain, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "mixtral"])
def test_a_model_in_16_bits_learns(device, name, dtype):
    task = zoo.task(name, dropout=0.1)
    task.model.to(dtype)
    losses = train(task, device, ADAMW, steps=8).losses
    assert losses[-1] < 0.9 * losses[0]
